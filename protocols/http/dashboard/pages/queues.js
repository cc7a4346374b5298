// The list of a virtual host's queues, whichever protocol made them.

import { get, href } from "../api.js";
import { h } from "../dom.js";
import { DISPATCH, count, span } from "../format.js";
import { badge, button, code, empty, heading, rowAction, searchableList } from "../widgets.js";
import { confirmDelete, statusBadge } from "./queue-actions.js";
import { openQueueForm } from "./queue-form.js";
import { queuePage } from "./queue.js";

/** @import { Paged, Queue, View } from "../types.js" */

/** @param {View} view */
export function queuesPage(view) {
  if (view.path[0]) return queuePage(view, view.path[0]);
  const { vhost, mayChange } = view;
  /** @param {Queue} queue */
  const actions = (queue) => [
    rowAction("Edit", queue.name, () => openQueueForm(vhost, queue, list.refresh)),
    rowAction("Delete", queue.name, () => confirmDelete(vhost, queue, list.refresh)),
  ];
  /** @type {ReturnType<typeof searchableList>} */
  const list = searchableList(
    view.signal,
    "Search queues",
    (like_name, page) => /** @type {Promise<Paged<Queue>>} */ (get("v5/queues", { vhost, like_name, ...page })),
    [
      [
        "Name",
        (queue) =>
          h(
            "div",
            "titled",
            h("a", { class: "name", href: href(vhost, "queues", queue.name), title: queue.name }, queue.name),
            queue.group_of !== null && badge("Group"),
            statusBadge(queue),
          ),
      ],
      ["Topic Filter", (queue) => code(queue.topic_filter)],
      ["Dispatch", (queue) => DISPATCH[queue.dispatch_strategy].replace(" Subscriber", "")],
      ["Last Value", (queue) => (queue.is_lastvalue ? "Yes" : h("span", "muted", "No"))],
      [
        "Retention",
        ({ stats }) => (stats?.ttl_ms === null ? h("span", "muted", "Forever") : stats && span(stats.ttl_ms)),
      ],
      ["Ready", (queue) => count(queue.stats?.ready), "number"],
      ["Unacked", (queue) => count(queue.stats?.unacked), "number"],
      ["Consumers", (queue) => count(queue.stats?.consumers), "number"],
      mayChange && ["Actions", actions, "actions"],
    ],
    () =>
      empty("inbox", "No queues yet", [
        "Create one here, subscribe to ",
        code("$queue/name/topic"),
        " over MQTT, declare one over AMQP, or send ",
        code("MQ CREATE name"),
        ".",
      ]),
  );
  const settings = h("a", { class: "button", href: href(vhost, "settings", "queues") }, "Settings");
  const create = mayChange && button("Create", () => openQueueForm(vhost, null, list.refresh), "primary", "plus");
  return [heading("Queues", "MQTT, AMQP and RESP clients all share these.", settings, create), list.node];
}
