// Messages that are not due yet: those in a queue, and those under `$delayed/` or in a delayed exchange.

import { get, path, request } from "../api.js";
import { h } from "../dom.js";
import { moment, roughSpan, size } from "../format.js";
import { confirmThen } from "../forms.js";
import { Pager, button, card, code, empty, heading, live, rowAction, table, toast } from "../widgets.js";
import { openMessage, preview } from "./messages.js";

/** @import { Delayed, Paged, Scheduled, View } from "../types.js" */

/** @param {string} time */
function dueAt(time) {
  return [moment(time), h("p", "hint", `In ${roughSpan(Date.parse(time) - Date.now())}`)];
}

/**
 * @param {string} vhost
 * @param {string} route That of one message.
 * @param {string} topic
 * @param {() => unknown} done
 */
function sendAndCancel(vhost, route, topic, done) {
  async function send() {
    await request("POST", `${route}/send`, { query: { vhost } }).finally(done);
    toast("Sent the message");
  }
  const question = ["Discard this delayed message for ", h("strong", "", topic), "? This cannot be undone."];
  const cancel = () =>
    confirmThen("Discard", "Message", question, async () => {
      await request("DELETE", route, { query: { vhost } }).finally(done);
      toast("Cancelled the message");
    });
  return [rowAction("Send Now", topic, send), rowAction("Cancel", topic, cancel)];
}

/**
 * It is empty until `show` is told that the queue may have some. Its rows move only when it is asked to look again,
 * so that a click is never for another message than was meant.
 * @param {View} view
 * @param {string} name
 * @param {() => unknown} changed
 */
export function scheduledCard({ vhost, signal, mayChange }, name, changed) {
  const pager = new Pager(10);
  /** @param {Scheduled} message */
  const actions = (message) => [
    rowAction("View", message.id, () => openMessage(vhost, message)),
    mayChange && sendAndCancel(vhost, path`v5/queue/${name}/delayed/${message.id}`, message.topic, changed),
  ];
  /** @type {ReturnType<typeof live>} */
  const list = live(
    signal,
    async () => {
      if (!node.hasChildNodes()) return null;
      /** @type {Paged<Scheduled>} */
      const page = await get(path`v5/queue/${name}/delayed`, { vhost, ...pager.query });
      return h(
        "div",
        "",
        table(
          page.data,
          [
            ["Due", (message) => dueAt(message.due_at)],
            ["Topic", (message) => code(message.topic)],
            ["Payload", preview],
            ["Size", (message) => size(message.payload_bytes), "number"],
            ["", actions, "actions"],
          ],
          empty("delayed", "No delayed messages", "Those that wait out a back-off are among the queue's messages."),
        ),
        pager.controls(page, list.refresh),
      );
    },
    { repeats: false },
  );
  const node = h("div", "stack");
  /** @param {boolean} mayHaveSome */
  function show(mayHaveSome) {
    if (!mayHaveSome || node.hasChildNodes()) return;
    node.append(card("Delayed Messages", button("Look Again", list.refresh), list.node));
    list.refresh();
  }
  return { node, show, refresh: list.refresh };
}

/** @param {View} view */
export function delayedPage({ vhost, signal, mayChange }) {
  const pager = new Pager(50);
  /** @param {Delayed} message */
  const actions = ({ node, msgid, topic }) =>
    sendAndCancel(vhost, path`v5/mqtt/delayed/messages/${node}/${msgid}`, topic, list.refresh);
  /** @type {ReturnType<typeof live>} */
  const list = live(
    signal,
    async () => {
      /** @type {Paged<Delayed>} */
      const page = await get("v5/mqtt/delayed/messages", { vhost, ...pager.query });
      return h(
        "div",
        "",
        table(
          page.data,
          [
            ["Due", (message) => dueAt(message.expected_at)],
            ["Topic", (message) => code(message.topic)],
            ["Exchange", (message) => code(message.exchange)],
            ["Publisher", (message) => code(message.from_clientid)],
            ["Size", (message) => size(message.size), "number"],
            mayChange && ["Actions", actions, "actions"],
          ],
          empty("delayed", "No delayed messages", [
            "Publish to ",
            code("$delayed/60/topic"),
            " over MQTT, or to an exchange of the type ",
            code("x-delayed-message"),
            ".",
          ]),
        ),
        pager.controls(page, list.refresh),
      );
    },
    { repeats: false },
  );
  const about = "These are routed when they are due. Those that wait in a queue are on its page.";
  return [heading("Delayed Messages", about, button("Refresh", list.refresh)), h("section", "card", list.node)];
}
