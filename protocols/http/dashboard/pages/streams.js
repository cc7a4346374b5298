// The list of a virtual host's streams, whichever protocol made them.

import { href } from "../api.js";
import { h } from "../dom.js";
import { count, plural, since, size } from "../format.js";
import { pagedList } from "../list.js";
import { badge, button, code, empty, heading, named, rowAction } from "../widgets.js";
import { confirmDeleteStream, openStreamForm } from "./stream-form.js";
import { retentionOf, streamPage } from "./stream.js";

/** @import { List } from "../list.js" */
/** @import { Stream, View } from "../types.js" */

/** @param {View} view */
export function streamsPage(view) {
  if (view.path[0]) return streamPage(view, view.path[0]);
  const { vhost, mayChange } = view;
  /** @param {Stream} stream */
  const actions = (stream) => [
    rowAction("Edit", stream.name, () => openStreamForm(vhost, stream, list.refresh)),
    rowAction("Delete", stream.name, () => confirmDeleteStream(vhost, stream, list.refresh)),
  ];
  /** @param {Stream} stream */
  const title = ({ name, stats }) =>
    h("div", "titled", named(name, href(vhost, "streams", name)), !stats && badge("Unavailable", "danger"));
  /** @type {List} */
  const list = pagedList(view.signal, {
    route: "v5/streams",
    query: { vhost, sort: "name" },
    noun: "stream",
    search: "Search by name or topic filter",
    filters: { condition: { "": "All", not_empty: "Not empty", unavailable: "Unavailable" } },
    summary: ({ totals }) => (totals ? [plural(totals.ready, "message"), size(totals.bytes)] : []),
    columns: [
      ["Name", title, "", "name"],
      ["Topic Filter", (stream) => code(stream.topic_filter)],
      ["Last Value", (stream) => (stream.is_lastvalue ? "Yes" : h("span", "muted", "No"))],
      ["Retention", retentionOf],
      ["Oldest", ({ stats }) => (stats?.oldest_at ? since(stats.oldest_at) : code(null)), "number", "age"],
      ["Messages", (stream) => count(stream.stats?.length), "number", "depth"],
      ["Size", (stream) => size(stream.stats?.bytes), "number", "bytes"],
      ["Groups", (stream) => count(stream.group_count), "number"],
      mayChange && ["Actions", actions, "actions"],
    ],
    whenEmpty: () =>
      empty("streams", "No streams yet", [
        "Create one here, subscribe to ",
        code("$stream/name/topic"),
        " over MQTT, declare one over AMQP, or send ",
        code("MQ CREATE name TYPE stream"),
        ".",
      ]),
  });
  const create = mayChange && button("Create", () => openStreamForm(vhost, null, list.refresh), "primary", "plus");
  return [heading("Streams", "Logs that keep their messages, whoever has read them.", create), list.node];
}
