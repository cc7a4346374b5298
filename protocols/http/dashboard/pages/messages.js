// Peeking at a queue's messages.

import { get, href, path } from "../api.js";
import { h, update } from "../dom.js";
import { count, moment, plural, reasonName, since, size } from "../format.js";
import { openDialog } from "../forms.js";
import { Pager, badge, button, card, code, empty, facts, live, protocolBadge, rowAction, table } from "../widgets.js";
import { openRedrive } from "./queue-actions.js";

/** @import { Message, Paged, View } from "../types.js" */

const PREVIEW_CHARACTERS = 120;

/**
 * @param {string} text
 * @param {string} caption
 */
export function payloadBlock(text, caption) {
  return h("figure", "payload", h("figcaption", "caption", caption), h("pre", { tabindex: 0 }, text));
}

/** @param {Message} message */
export function preview({ payload, payload_encoding }) {
  if (payload_encoding === "base64") return badge("Binary");
  return h("span", "preview mono", payload.slice(0, PREVIEW_CHARACTERS));
}

/**
 * @param {string} vhost
 * @param {Message} message
 */
export function openMessage(vhost, message) {
  const deaths = message.deaths.map(({ queue, reason, count, time }) =>
    h(
      "div",
      "",
      `${reasonName(reason)} in `,
      h("a", { href: href(vhost, "queues", queue) }, queue),
      `, ${plural(count, "time")}, from ${moment(time)}`,
    ),
  );
  const notes = [
    "Payload",
    size(message.payload_bytes),
    message.payload_encoding === "base64" && "as Base64",
    message.truncated && "only its start",
  ];
  openDialog(
    "Message",
    h(
      "div",
      "stack",
      facts([
        ["ID", code(message.id)],
        ["Arrived", moment(message.arrived_at)],
        ["Expires", message.expires_at && moment(message.expires_at)],
        ["Published over", protocolBadge(message.protocol)],
        ["By", code(message.from)],
        ["Topic", code(message.topic)],
        ["Priority", message.priority],
        ["Failed attempts", message.attempts],
        ["Content type", message.content_type],
        ["Correlation", message.correlation_id],
        ["Reply to", message.reply_to],
        [
          "Headers",
          message.headers.length > 0 && message.headers.map(({ name, value }) => h("div", "", code(name), " ", value)),
        ],
        ["Died", deaths.length > 0 && deaths],
      ]),
      payloadBlock(message.payload, notes.filter(Boolean).join(" · ")),
    ),
  );
}

/**
 * It does not refresh itself: messages would move while they are being read, and a peek may read much from the store.
 * @param {View} view
 * @param {string} name
 * @param {() => unknown} changed
 */
export function messagesCard({ vhost, signal, mayChange }, name, changed) {
  const [pager, actions] = [new Pager(10), h("div", "actions")];
  function refresh() {
    pager.reset();
    return list.refresh();
  }
  const redrive = () => openRedrive(vhost, name, () => Promise.all([refresh(), changed()]));
  /** @type {ReturnType<typeof live>} */
  const list = live(
    signal,
    async () => {
      /** @type {Paged<Message>} */
      const page = await get(path`v5/queue/${name}/messages`, { vhost, ...pager.query });
      // One that was redriven keeps its history, and is back where it died.
      const hasDead = page.data.some(({ deaths }) => deaths.length > 0 && deaths[0].queue !== name);
      update(actions, mayChange && hasDead && button("Redrive", redrive, "primary"));
      return h(
        "div",
        "",
        table(
          page.data,
          [
            ["Age", (message) => h("span", { title: moment(message.arrived_at) }, since(message.arrived_at))],
            ["Via", (message) => protocolBadge(message.protocol)],
            ["Topic", (message) => code(message.topic)],
            ["Payload", preview],
            hasDead && ["Died of", ({ deaths }) => deaths[0] && badge(reasonName(deaths[0].reason), "danger")],
            ["Size", (message) => size(message.payload_bytes), "number"],
            !hasDead && ["Attempts", (message) => count(message.attempts), "number"],
            ["", (message) => rowAction("View", message.id, () => openMessage(vhost, message)), "actions"],
          ],
          empty(
            "inbox",
            "No messages",
            "The queue was empty at the last look. Looking takes nothing, and spends no attempt.",
          ),
        ),
        pager.controls(page, list.refresh),
      );
    },
    { repeats: false },
  );
  return { node: card("Messages", [button("Peek Again", refresh), actions], list.node), refresh };
}
