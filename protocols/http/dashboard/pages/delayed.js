// Messages that are not due yet: those in a queue, and those under `$delayed/` or in a delayed exchange.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { moment, roughSpan, size } from "../format.js";
import { confirmThen } from "../forms.js";
import { pagedList } from "../list.js";
import { button, code, empty, heading, rowAction, toast } from "../widgets.js";
import { SEARCH_LABEL, openMessage, preview } from "./messages.js";

/** @import { List } from "../list.js" */
/** @import { Delayed, Scheduled, View } from "../types.js" */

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
  /** @param {Scheduled} message */
  const actions = (message) => [
    rowAction("View", message.id, () => openMessage(vhost, message)),
    mayChange && sendAndCancel(vhost, path`v5/queue/${name}/delayed/${message.id}`, message.topic, changed),
  ];
  const node = h("div", "stack");
  /** @type {List | undefined} */
  let list;
  const refresh = () => list?.refresh();
  /** @param {boolean} mayHaveSome */
  function show(mayHaveSome) {
    if (!mayHaveSome || list) return;
    list = pagedList(signal, {
      route: path`v5/queue/${name}/delayed`,
      query: { vhost },
      noun: "message",
      search: SEARCH_LABEL,
      columns: [
        ["Due", (/** @type {Scheduled} */ message) => dueAt(message.due_at)],
        ["Topic", (message) => code(message.topic)],
        ["Payload", preview],
        ["Size", (message) => size(message.payload_bytes), "number"],
        ["", actions, "actions"],
      ],
      whenEmpty: () =>
        empty("delayed", "No delayed messages", "Those that wait out a back-off are among the queue's messages."),
      card: ["Delayed Messages", button("Look Again", refresh)],
      prefix: "delayed_",
      limit: 10,
      repeats: false,
    });
    node.append(list.node);
  }
  return { node, show, refresh };
}

/** @param {View} view */
export function delayedPage({ vhost, signal, mayChange }) {
  /** @param {Delayed} message */
  const actions = ({ node, msgid, topic }) =>
    sendAndCancel(vhost, path`v5/mqtt/delayed/messages/${node}/${msgid}`, topic, list.refresh);
  /** @type {List} */
  const list = pagedList(signal, {
    route: "v5/mqtt/delayed/messages",
    query: { vhost },
    noun: "message",
    search: "Search by topic, exchange or publisher",
    columns: [
      ["Due", (/** @type {Delayed} */ message) => dueAt(message.expected_at)],
      ["Topic", (message) => code(message.topic)],
      ["Exchange", (message) => code(message.exchange)],
      ["Publisher", (message) => code(message.from_clientid)],
      ["Size", (message) => size(message.size), "number"],
      mayChange && ["Actions", actions, "actions"],
    ],
    whenEmpty: () =>
      empty("delayed", "No delayed messages", [
        "Publish to ",
        code("$delayed/60/topic"),
        " over MQTT, or to an exchange of the type ",
        code("x-delayed-message"),
        ".",
      ]),
    repeats: false,
  });
  const about = "These are routed when they are due. Those that wait in a queue are on its page.";
  return [heading("Delayed Messages", about, button("Refresh", list.refresh)), list.node];
}
