// The list of a virtual host's queues, whichever protocol made them.

import { href } from "../api.js";
import { h } from "../dom.js";
import { DISPATCH, count, size, span } from "../format.js";
import { pagedList } from "../list.js";
import { badge, button, code, empty, heading, named, rowAction } from "../widgets.js";
import { confirmDelete, statusBadge } from "./queue-actions.js";
import { openQueueForm } from "./queue-form.js";
import { queuePage } from "./queue.js";

/** @import { List } from "../list.js" */
/** @import { Meta, Queue, View } from "../types.js" */

const CONDITIONS = {
  "": "All",
  not_empty: "Not empty",
  no_consumers: "No consumers",
  stalled: "Stalled",
  dead_letters: "Dead letters",
  unavailable: "Unavailable",
};

/** @param {Meta} meta */
function summary({ totals }) {
  return totals ? [`${count(totals.ready)} ready`, `${count(totals.unacked)} unacked`, size(totals.bytes)] : [];
}

/** @param {View} view */
export function queuesPage(view) {
  if (view.path[0]) return queuePage(view, view.path[0]);
  const { vhost, mayChange } = view;
  /** @param {Queue} queue */
  const actions = (queue) => [
    rowAction("Edit", queue.name, () => openQueueForm(vhost, queue, list.refresh)),
    rowAction("Delete", queue.name, () => confirmDelete(vhost, queue, list.refresh)),
  ];
  /** @type {List} */
  const list = pagedList(view.signal, {
    route: "v5/queues",
    query: { vhost, sort: "name" },
    noun: "queue",
    search: "Search by name or topic filter",
    filters: { condition: CONDITIONS },
    summary,
    columns: [
      [
        "Name",
        (/** @type {Queue} */ queue) =>
          h(
            "div",
            "titled",
            named(queue.name, href(vhost, "queues", queue.name)),
            queue.group_of !== null && badge("Group"),
            queue.holds_dead_letters ? badge("Dead letters", "danger") : statusBadge(queue),
          ),
        "",
        "name",
      ],
      ["Topic Filter", (queue) => code(queue.topic_filter)],
      ["Dispatch", (queue) => DISPATCH[queue.dispatch_strategy].replace(" Subscriber", "")],
      ["Last Value", (queue) => (queue.is_lastvalue ? "Yes" : h("span", "muted", "No"))],
      [
        "Retention",
        ({ stats }) => (stats?.ttl_ms === null ? h("span", "muted", "Forever") : stats && span(stats.ttl_ms)),
      ],
      ["Ready", (queue) => count(queue.stats?.ready), "number", "ready"],
      ["Unacked", (queue) => count(queue.stats?.unacked), "number", "unacked"],
      ["Consumers", (queue) => count(queue.stats?.consumers), "number", "consumers"],
      mayChange && ["Actions", actions, "actions"],
    ],
    whenEmpty: () =>
      empty("inbox", "No queues yet", [
        "Create one here, subscribe to ",
        code("$queue/name/topic"),
        " over MQTT, declare one over AMQP, or send ",
        code("MQ CREATE name"),
        ".",
      ]),
  });
  const settings = h("a", { class: "button", href: href(vhost, "settings", "queues") }, "Settings");
  const create = mayChange && button("Create", () => openQueueForm(vhost, null, list.refresh), "primary", "plus");
  return [heading("Queues", "MQTT, AMQP and RESP clients all share these.", settings, create), list.node];
}
