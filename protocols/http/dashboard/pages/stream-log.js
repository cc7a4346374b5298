// Browsing a stream's messages.

import { path } from "../api.js";
import { count, moment, size } from "../format.js";
import { button, code, empty, protocolBadge, rowAction } from "../widgets.js";
import { messageList, openMessage, preview } from "./messages.js";

/** @import { List } from "../list.js" */
/** @import { StreamMessage, View } from "../types.js" */

/**
 * @param {View} view
 * @param {string} name
 */
export function logCard(view, name) {
  /** @type {List} */
  const list = messageList(view, "Stream", {
    route: path`v5/stream/${name}/messages`,
    columns: [
      ["Offset", (/** @type {StreamMessage} */ message) => count(message.offset)],
      ["Arrived", (message) => moment(message.arrived_at)],
      ["Via", (message) => protocolBadge(message.protocol)],
      ["Topic", (message) => code(message.topic)],
      ["Key", (message) => code(message.key)],
      ["Payload", preview],
      ["Size", (message) => size(message.payload_bytes), "number"],
      ["", (message) => rowAction("View", message.id, () => openMessage(view.vhost, message)), "actions"],
    ],
    whenEmpty: () => empty("inbox", "No messages", "The stream had nothing from there on at the last look."),
    actions: [button("Read Again", () => list.refresh())],
  });
  return list;
}
