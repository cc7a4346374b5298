// The list of a virtual host's streams, whichever protocol made them.

import { get, href } from "../api.js";
import { h } from "../dom.js";
import { count, since, size } from "../format.js";
import { badge, button, code, empty, heading, rowAction, searchableList } from "../widgets.js";
import { confirmDeleteStream, openStreamForm } from "./stream-form.js";
import { retentionOf, streamPage } from "./stream.js";

/** @import { Paged, Stream, View } from "../types.js" */

/** @param {View} view */
export function streamsPage(view) {
  if (view.path[0]) return streamPage(view, view.path[0]);
  const { vhost, mayChange } = view;
  /** @param {Stream} stream */
  const actions = (stream) => [
    rowAction("Edit", stream.name, () => openStreamForm(vhost, stream, list.refresh)),
    rowAction("Delete", stream.name, () => confirmDeleteStream(vhost, stream, list.refresh)),
  ];
  /** @type {ReturnType<typeof searchableList>} */
  const list = searchableList(
    view.signal,
    "Search streams",
    (like_name, page) => /** @type {Promise<Paged<Stream>>} */ (get("v5/streams", { vhost, like_name, ...page })),
    [
      [
        "Name",
        ({ name, stats }) =>
          h(
            "div",
            "titled",
            h("a", { class: "name", href: href(vhost, "streams", name), title: name }, name),
            !stats && badge("Unavailable", "danger"),
          ),
      ],
      ["Topic Filter", (stream) => code(stream.topic_filter)],
      ["Last Value", (stream) => (stream.is_lastvalue ? "Yes" : h("span", "muted", "No"))],
      ["Retention", retentionOf],
      ["Oldest", ({ stats }) => (stats?.oldest_at ? since(stats.oldest_at) : code(null)), "number"],
      ["Messages", (stream) => count(stream.stats?.length), "number"],
      ["Size", (stream) => size(stream.stats?.bytes), "number"],
      ["Groups", (stream) => count(stream.group_count), "number"],
      mayChange && ["Actions", actions, "actions"],
    ],
    () =>
      empty("streams", "No streams yet", [
        "Create one here, subscribe to ",
        code("$stream/name/topic"),
        " over MQTT, declare one over AMQP, or send ",
        code("MQ CREATE name TYPE stream"),
        ".",
      ]),
  );
  const create = mayChange && button("Create", () => openStreamForm(vhost, null, list.refresh), "primary", "plus");
  return [heading("Streams", "Logs that keep their messages, whoever has read them.", create), list.node];
}
