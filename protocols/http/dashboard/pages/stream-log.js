// Browsing a stream's messages from a time or an offset.

import { get, path } from "../api.js";
import { h } from "../dom.js";
import { count, moment, size } from "../format.js";
import { openDialog } from "../forms.js";
import { Pager, button, card, code, empty, live, protocolBadge, rowAction, table } from "../widgets.js";
import { openMessage, preview } from "./messages.js";
import { startFields } from "./stream-start.js";

/** @import { Paged, StreamMessage, View } from "../types.js" */

/**
 * As a queue's messages, it does not refresh itself.
 * @param {View} view
 * @param {string} name
 */
export function logCard({ vhost, signal }, name) {
  const pager = new Pager(10);
  let from = "first";
  /** @type {ReturnType<typeof live>} */
  const list = live(
    signal,
    async () => {
      /** @type {Paged<StreamMessage>} */
      const page = await get(path`v5/stream/${name}/messages`, { vhost, from, ...pager.query });
      return h(
        "div",
        "",
        table(
          page.data,
          [
            ["Offset", (message) => count(message.offset)],
            ["Arrived", (message) => moment(message.arrived_at)],
            ["Via", (message) => protocolBadge(message.protocol)],
            ["Topic", (message) => code(message.topic)],
            ["Key", (message) => code(message.key)],
            ["Payload", preview],
            ["Size", (message) => size(message.payload_bytes), "number"],
            ["", (message) => rowAction("View", message.id, () => openMessage(vhost, message)), "actions"],
          ],
          empty("inbox", "No messages", "The stream had nothing from there on at the last look."),
        ),
        pager.controls(page, list.refresh),
      );
    },
    { repeats: false },
  );
  function openStart() {
    const start = startFields("Start At");
    openDialog("Browse Stream", h("div", "fields", start.nodes), {
      label: "Browse",
      run() {
        from = start.read();
        pager.reset();
        return list.refresh();
      },
    });
  }
  const actions = [button("Read Again", list.refresh), button("Browse From…", openStart)];
  return { node: card("Messages", actions, list.node), refresh: list.refresh };
}
