// The dialog that creates or edits a queue, and the fields that it shares with the auto-creation settings.

import { get, path } from "../api.js";
import { h } from "../dom.js";
import { changesOf, choice, duration, limit, nodesOf, number, text, toggle, valuesOf, when } from "../fields.js";
import { DISPATCH, OVERFLOW, bounds, count, exactSize, span } from "../format.js";
import { openDialog } from "../forms.js";
import { dedupFields, orderKeyField } from "./queue-options.js";
import { createOrSave } from "./review.js";
import { decidedBy } from "./rules.js";

/** @import { Limit, QueueDetails, QueueFields, Stream } from "../types.js" */

/** @type {QueueFields} */
export const DEFAULT_FIELDS = {
  key_expression: "message.from",
  dispatch_strategy: "random",
  data_retention_period: 7 * 86_400_000,
  limits: { max_shard_message_count: "infinity", max_shard_message_bytes: "infinity" },
  shards: 1,
  max_deliveries: "infinity",
  backoff: null,
  max_length: "infinity",
  max_length_bytes: "infinity",
  overflow: "drop-head",
  dead_letter_exchange: null,
  dead_letter_routing_key: null,
};

/** @param {Limit} bytes */
function sizeLimit(bytes) {
  return bytes === "infinity" ? bytes : exactSize(bytes);
}

/**
 * @param {QueueDetails | Stream | null} now `null` for something new.
 * @param {{ example: string, hint?: string }} messages
 * @param {string} bytesExample
 */
export function lengthFields(now, messages, bytesExample) {
  return [
    limit("max_length", "Max Length", now?.max_length ?? "infinity", {
      ...messages,
      ...decidedBy(bounds(now?.rules.max_length ?? null, null), now?.sources.max_length),
    }),
    limit("max_length_bytes", "Max Length in Bytes", sizeLimit(now?.max_length_bytes ?? "infinity"), {
      example: bytesExample,
      ...decidedBy(bounds(null, now?.rules.max_length_bytes ?? null), now?.sources.max_length_bytes),
    }),
  ];
}

/**
 * @param {QueueFields} queue
 * @param {QueueDetails | null} [now] The same queue, if it exists.
 */
export function basicFields(queue, now) {
  return {
    key: text("key_expression", "Queue Key Expression", queue.key_expression ?? "message.from", {
      hint: "A Variform expression. The default is the publisher's client ID. A message without a key is discarded.",
      attributes: { required: true, class: "mono" },
    }),
    dispatch: choice("dispatch_strategy", "Dispatch Strategy", DISPATCH, queue.dispatch_strategy),
    retention: duration("data_retention_period", "Data Retention Period", queue.data_retention_period, {
      none: "forever",
      ...decidedBy(span(now?.rules.ttl_ms ?? 0), now?.sources.ttl_ms),
    }),
    limits: [
      limit("max_shard_message_count", "Max Shard Message Count", queue.limits.max_shard_message_count, {
        example: "10000",
      }),
      limit("max_shard_message_bytes", "Max Shard Message Bytes", sizeLimit(queue.limits.max_shard_message_bytes), {
        example: "200MB",
      }),
    ],
  };
}

/** @param {QueueDetails | null} now */
function overflowField(now) {
  const source = now?.sources.overflow;
  if (!now || source?.kind !== "policy") return choice("overflow", "When Full", OVERFLOW, now?.overflow ?? "drop-head");
  // To the API, `drop-head` is what a queue has until it states another, so only the others can override a policy.
  const offered = Object.entries(OVERFLOW).filter(([mode]) => mode !== "drop-head" || mode === now.rules.overflow);
  const inForce = decidedBy(OVERFLOW[now.rules.overflow].toLowerCase(), source);
  return choice("overflow", "When Full", Object.fromEntries(offered), now.rules.overflow, inForce);
}

/** @param {QueueDetails | null} now `null` for a new queue. */
function advancedFields(now) {
  const [queue, rules, sources] = [now ?? DEFAULT_FIELDS, now?.rules, now?.sources];
  const plain = [
    ...lengthFields(now, { example: "100000", hint: "Ready messages. It is exact." }, "1GB"),
    overflowField(now),
    number("shards", "Shards", queue.shards, {
      hint: "Fixed once the queue exists.",
      attributes: { min: 1, max: 256, disabled: now !== null },
    }),
    limit("max_deliveries", "Max Deliveries", queue.max_deliveries, {
      example: "5",
      hint: "After these, a message is a dead letter.",
      ...decidedBy(count(rules?.max_deliveries), sources?.max_deliveries),
    }),
  ];
  const backs = toggle("backoff", "Back Off Between Attempts", queue.backoff !== null, {
    hint: "The delay doubles with each attempt.",
    ...decidedBy(`${span(rules?.retry_delay_ms ?? 0)} at first`, sources?.retry_delay_ms),
  });
  const delays = [
    duration("first_delay", "First Delay", queue.backoff?.first_delay ?? 1000),
    duration("max_delay", "Longest Delay", queue.backoff?.max_delay ?? 60_000),
  ];
  const routes = toggle("routes", "Send Dead Letters to an Exchange", queue.dead_letter_exchange !== null, {
    hint: "Otherwise a queue with Max Deliveries keeps them in <name>::mq:dlq.",
    ...decidedBy(`the exchange ${now?.dead_letters?.exchange || "(default)"}`, sources?.dead_letters),
  });
  const exchange = text("dead_letter_exchange", "Dead-Letter Exchange", queue.dead_letter_exchange ?? "", {
    attributes: { placeholder: "The default exchange" },
  });
  const key = text("dead_letter_routing_key", "Dead-Letter Routing Key", queue.dead_letter_routing_key ?? "", {
    attributes: { placeholder: "The message's own" },
  });
  const node = h(
    "details",
    "wide",
    h("summary", "", "Length limits, retries and dead letters"),
    h(
      "div",
      "fields",
      nodesOf(...plain, backs),
      when(backs, backs.read, nodesOf(...delays)),
      routes.node,
      when(routes, routes.read, nodesOf(exchange, key)),
    ),
  );
  function changes() {
    const changed = changesOf(plain);
    if ([backs, ...delays].some((field) => field.isChanged())) changed.backoff = backs.read() ? valuesOf(delays) : null;
    if ([routes, exchange, key].some((field) => field.isChanged())) {
      changed.dead_letter_exchange = routes.read() ? exchange.read() : null;
      changed.dead_letter_routing_key = (routes.read() && key.read()) || null;
    }
    return changed;
  }
  return { node, changes };
}

/**
 * @param {string} vhost
 * @param {{ name: string } | null} existing `null` for a new one.
 * @param {() => unknown} done
 */
export async function openQueueForm(vhost, existing, done) {
  /** @type {QueueDetails | null} */
  const queue = existing && (await get(path`v5/queue/${existing.name}/details`, { vhost }));
  const fixed = { disabled: queue !== null };
  const name = text("name", "Name", queue?.name ?? "", {
    hint: !queue && "Letters, digits, underscores, hyphens and dots.",
    attributes: { required: true, ...fixed },
  });
  const filter = text("topic_filter", "Topic Filter", queue?.topic_filter ?? "", {
    hint: "Leave it empty to collect no topic.",
    attributes: { placeholder: "t/1", class: "mono" },
  });
  const lastValue = toggle("is_lastvalue", "Last Value Semantics", queue?.is_lastvalue ?? true, {
    hint: "A new message replaces the waiting one with the same key. Fixed once the queue exists.",
    attributes: fixed,
  });
  const senderHeaders = toggle("sender_headers", "Sender Headers", queue?.sender_headers ?? false, {
    hint: "Each message names its sender's client ID and user. Fixed once the queue exists.",
    attributes: fixed,
  });
  const { key, dispatch, retention, limits } = basicFields(queue ?? DEFAULT_FIELDS, queue);
  key.node.classList.add("wide");
  const advanced = advancedFields(queue);
  const [order, dedup] = [orderKeyField(queue?.order_key ?? null, !queue), dedupFields(queue)];
  order.node.classList.add("wide");
  // What comes in is for a group's stream to decide.
  const isGroup = Boolean(queue?.group_of);
  const content = h(
    "div",
    "fields",
    nodesOf(...(isGroup ? [name, dispatch, retention] : [name, filter, dispatch, retention, lastValue])),
    when(lastValue, lastValue.read, key.node),
    when(lastValue, () => !lastValue.read(), order.node),
    !isGroup && [...nodesOf(...limits, senderHeaders), ...dedup.nodes],
    advanced.node,
  );
  openDialog(queue ? "Edit Queue" : "Create Queue", content, {
    label: queue ? "Save Changes" : "Create",
    async run() {
      const body = {
        ...changesOf([name, lastValue, dispatch, retention, lastValue.read() ? key : order]),
        ...((!queue || filter.isChanged()) && { topic_filter: filter.read() || null }),
        ...(limits.some((field) => field.isChanged()) && { limits: changesOf(limits) }),
        ...changesOf([senderHeaders]),
        ...dedup.changes(),
        ...advanced.changes(),
      };
      await createOrSave("queue", vhost, { name: name.read(), isNew: !queue }, body);
      done();
    },
  });
}
