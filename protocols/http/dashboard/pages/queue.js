// One queue: how it is doing, what is in it, who consumes it, and where its messages went.

import { get, href, path } from "../api.js";
import { Chart, Rates } from "../chart.js";
import { h, update } from "../dom.js";
import { DISPATCH, OVERFLOW, REASONS, bounds, count, plural, reasonName, since, size, span, words } from "../format.js";
import {
  PROTOCOLS,
  bar,
  button,
  card,
  code,
  empty,
  facts,
  heading,
  live,
  notice,
  protocolBadge,
  table,
  tiles,
} from "../widgets.js";
import { scheduledCard } from "./delayed.js";
import { messagesCard } from "./messages.js";
import { openPublishToQueue } from "./publish.js";
import { confirmDelete, confirmPurge, holdsDeadLetters } from "./queue-actions.js";
import { openQueueForm } from "./queue-form.js";
import { keysView } from "./queue-keys.js";
import { dedupWindow, warningNotices, withSource } from "./rules.js";

/** @import { QueueDetails, QueueStats, View } from "../types.js" */

/** @param {QueueDetails} queue */
function warning({ name, stats, depth }) {
  if (!stats) return notice("danger", "The queue does not answer", "Its node or the store is unreachable. See Nodes.");
  if (depth && holdsDeadLetters(name, stats.stall)) {
    return notice(
      "info",
      `${plural(depth, "dead letter")} waiting`,
      "Open one to see why it failed, and redrive them once the cause is fixed.",
    );
  }
  return (
    stats.stall &&
    notice(
      "warning",
      `No progress for ${since(stats.stall.since)}: ${words(stats.stall.cause).toLowerCase()}`,
      stats.stall.explanation,
    )
  );
}

/** @param {QueueStats | null} stats */
function lostLetters(stats) {
  const why = "They had nowhere to go, or the queue that they went to refused or dropped them. The log says which.";
  return stats?.dead_letters_lost
    ? notice("info", `${plural(stats.dead_letters_lost, "dead letter")} lost so far`, why)
    : null;
}

/** @param {QueueStats} stats */
function outcomesCard(stats) {
  const removed = Object.entries(stats.removed)
    .filter(([, total]) => total > 0)
    .map(([reason, total]) => ({ title: reasonName(reason), meaning: REASONS[reason]?.[1], total, tone: "warning" }));
  const rows = [
    { title: "Acknowledged", meaning: "A consumer finished with it", total: stats.acknowledged, tone: "good" },
    {
      title: "Still here",
      meaning: "Ready, unacked or delayed",
      total: stats.ready + stats.unacked + stats.delayed,
      tone: "",
    },
    ...removed.sort((a, b) => b.total - a.total),
  ];
  const all = Math.max(
    1,
    rows.reduce((sum, row) => sum + row.total, 0),
  );
  return card(
    "Where Messages Went",
    h("span", "muted", `${count(stats.arrived)} arrived`),
    table(rows, [
      ["Outcome", ({ title, meaning }) => [title, h("p", "hint", meaning)], "wrap"],
      ["Share", ({ total, tone }) => bar(total / all, tone)],
      ["Messages", ({ total }) => count(total), "number"],
    ]),
  );
}

/** @param {QueueDetails} queue */
function consumersCard({ consumers, consumers_by_protocol: counts, name }) {
  const present = PROTOCOLS.filter((protocol) => counts[protocol] > 0);
  return card(
    "Consumers",
    present.map((protocol) => h("span", "tally", protocolBadge(protocol), h("b", "", count(counts[protocol])))),
    table(
      consumers,
      [
        ["Protocol", (consumer) => protocolBadge(consumer.protocol)],
        ["Client", (consumer) => h("span", "name", consumer.name ?? consumer.id)],
        ["User", (consumer) => consumer.username ?? code(null)],
        ["Address", (consumer) => code(consumer.peer)],
        [
          "State",
          ({ attached, room }) =>
            attached ? (room > 0 ? "Has room" : "No room") : room > 0 ? "Waiting in a read" : "Holding what it took",
        ],
        ["Unacked", (consumer) => count(consumer.unacked), "number"],
      ],
      empty("clients", "No consumers", [
        "Subscribe to ",
        code(`$queue/${name.replace(/[%/+#]/g, encodeURIComponent)}`),
        " or consume it over AMQP. Clients that poll with ",
        code("MQ POP"),
        " are not listed.",
      ]),
    ),
  );
}

/**
 * @param {string} vhost
 * @param {QueueDetails} queue
 */
function rulesCard(vhost, queue) {
  const { rules, sources, dead_letters: dead, limits } = queue;
  const bindings = queue.bindings.filter(({ exchange, key }) => exchange !== "amq.topic" || key !== queue.topic_filter);
  const isBounded = rules.max_length !== null || rules.max_length_bytes !== null;
  const retry =
    rules.retry_delay_ms !== null &&
    `${span(rules.retry_delay_ms)}, ${queue.backoff ? "doubling" : "growing"} up to ${span(rules.retry_delay_max_ms ?? 0)}`;
  const deliveries = rules.max_deliveries === null ? "No limit" : `At most ${count(rules.max_deliveries)}`;
  const timeout = rules.consumer_timeout_ms !== null && span(rules.consumer_timeout_ms);
  const deadLetters = dead?.queue
    ? h("a", { href: href(vhost, "queues", dead.queue) }, dead.queue)
    : dead && [
        "The exchange ",
        code(dead.exchange || "(default)"),
        dead.routing_key && " with the key ",
        dead.routing_key && code(dead.routing_key),
      ];
  const unlimited = queue.group_of ? "Until consumed, or gone from the stream" : "Until consumed";
  const traits = [
    queue.durable ? "Durable" : "In memory only",
    queue.auto_delete && "auto-delete",
    queue.exclusive && "exclusive",
    rules.single_active_consumer && "single active consumer",
  ];
  return card(
    "Rules",
    null,
    facts([
      ["Kind", traits.filter(Boolean).join(", ")],
      ["Group of", queue.group_of && h("a", { href: href(vhost, "streams", queue.group_of) }, queue.group_of)],
      ["Topic filter", queue.topic_filter && code(queue.topic_filter)],
      [
        "Bindings",
        bindings.length > 0 && bindings.map(({ exchange, key }) => h("div", "", code(exchange), " ", code(key))),
      ],
      ["Last value by", queue.key_expression && code(queue.key_expression)],
      ["In order by", queue.order_key && code(queue.order_key)],
      ["De-duplication", dedupWindow(vhost, queue)],
      ["Duplicates known by", queue.dedup_key && code(queue.dedup_key)],
      ["Sender headers", queue.sender_headers && "Yes"],
      ["Dispatch", DISPATCH[queue.dispatch_strategy]],
      ["Priorities", rules.max_priority > 0 && `0 to ${rules.max_priority}`],
      ["Messages live", withSource(vhost, rules.ttl_ms === null ? unlimited : span(rules.ttl_ms), sources.ttl_ms)],
      ["Length limit", withSource(vhost, bounds(rules.max_length, null), sources.max_length)],
      ["Size limit", withSource(vhost, bounds(null, rules.max_length_bytes), sources.max_length_bytes)],
      ["When full", withSource(vhost, isBounded && OVERFLOW[rules.overflow], sources.overflow)],
      ["Shard limit", bounds(limits.max_shard_message_count, limits.max_shard_message_bytes)],
      ["Deliveries", withSource(vhost, deliveries, sources.max_deliveries)],
      ["Back-off", withSource(vhost, retry, sources.retry_delay_ms)],
      ["Ack time-out", withSource(vhost, timeout, sources.consumer_timeout_ms)],
      ["Dead letters", withSource(vhost, deadLetters ?? "Not kept", sources.dead_letters)],
      [
        "Expires",
        withSource(vhost, rules.expires_ms !== null && `After ${span(rules.expires_ms)} unused`, sources.expires_ms),
      ],
      ["Policy", queue.policy && h("a", { href: href(vhost, "policies") }, queue.policy)],
      ["Node", code(queue.node)],
    ]),
  );
}

/**
 * @param {View} view
 * @param {string} name
 */
export function queuePage(view, name) {
  const { vhost, signal } = view;
  const rates = new Rates();
  const flow = new Chart("Message Rates", ["In", "Out", "Acked"], "/s");
  const depth = new Chart("Depth", ["Ready", "Unacked"]);
  const [actions, below] = [h("div", "actions"), h("div", "stack")];
  const messages = messagesCard(view, name, () => figures.refresh());
  const drawKeys = keysView(vhost, name);
  const scheduled = scheduledCard(view, name, () => refresh());
  /** @type {() => Promise<unknown>} */
  const refresh = () => Promise.all([figures.refresh(), messages.refresh(), scheduled.refresh()]);
  /** @type {ReturnType<typeof live>} */
  const figures = live(signal, async () => {
    /** @type {QueueDetails} */
    const queue = await get(path`v5/queue/${name}/details`, { vhost });
    if (queue.is_stream && !signal.aborted) location.replace(href(vhost, "streams", name));
    const { stats } = queue;
    const keys = stats && queue.order_key ? await drawKeys() : null;
    if (stats) {
      scheduled.show(stats.delayed > 0);
      const now = rates.observe(new Map([[name, [stats.arrived, stats.delivered, stats.acknowledged]]]));
      if (now) flow.add(now);
      depth.add([stats.ready, stats.unacked]);
    }
    update(
      actions,
      view.mayChange && [
        button("Delete", () => confirmDelete(vhost, queue, () => (location.hash = href(vhost, "queues"))), "danger"),
        button("Purge", () => confirmPurge(vhost, name, refresh), "danger"),
        button("Edit", () => openQueueForm(vhost, queue, refresh)),
        !queue.group_of && button("Publish", () => openPublishToQueue(vhost, name, refresh), "primary"),
      ],
    );
    update(
      below,
      keys,
      consumersCard(queue),
      h("div", "columns", stats && outcomesCard(stats), rulesCard(vhost, queue)),
    );
    return [
      h("div", "stack", warning(queue), lostLetters(stats), warningNotices(queue.warnings)),
      tiles([
        ["Ready", count(stats?.ready)],
        ["Unacked", count(stats?.unacked)],
        ["Delayed", count(stats?.delayed)],
        ["Oldest ready", stats?.oldest_at ? since(stats.oldest_at) : "–"],
        ["Size", size(stats?.bytes)],
      ]),
      h("div", "columns", flow.draw(), depth.draw()),
    ];
  });
  const back = h("a", { href: href(vhost, "queues") }, "← All queues");
  return [
    heading(name, back, actions),
    figures.node,
    h("div", "stack while-it-exists", messages.node, scheduled.node, below),
  ];
}
