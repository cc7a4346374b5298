// The dialog that creates or edits a queue, and the fields that it shares with the auto-creation settings.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { changesOf, choice, duration, limit, nodesOf, number, text, toggle, valuesOf, when } from "../fields.js";
import { DISPATCH, OVERFLOW, exactSize } from "../format.js";
import { openDialog } from "../forms.js";
import { toast } from "../widgets.js";
import { dedupFields, orderKeyField } from "./queue-options.js";

/** @import { Limit, Queue, QueueFields } from "../types.js" */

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
export function sizeLimit(bytes) {
  return bytes === "infinity" ? bytes : exactSize(bytes);
}

/** @param {QueueFields} queue */
export function basicFields(queue) {
  return {
    key: text("key_expression", "Queue Key Expression", queue.key_expression ?? "message.from", {
      hint: "A Variform expression. The default is the publisher's client ID. A message without a key is discarded.",
      attributes: { required: true, class: "mono" },
    }),
    dispatch: choice("dispatch_strategy", "Dispatch Strategy", DISPATCH, queue.dispatch_strategy),
    retention: duration("data_retention_period", "Data Retention Period", queue.data_retention_period, {
      none: "forever",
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

/**
 * @param {QueueFields} queue
 * @param {boolean} isNew
 */
function advancedFields(queue, isNew) {
  const plain = [
    limit("max_length", "Max Length", queue.max_length, { example: "100000", hint: "Ready messages. It is exact." }),
    limit("max_length_bytes", "Max Length in Bytes", sizeLimit(queue.max_length_bytes), { example: "1GB" }),
    choice("overflow", "When Full", OVERFLOW, queue.overflow),
    number("shards", "Shards", queue.shards, {
      hint: "Fixed once the queue exists.",
      attributes: { min: 1, max: 256, disabled: !isNew },
    }),
    limit("max_deliveries", "Max Deliveries", queue.max_deliveries, {
      example: "5",
      hint: "After these, a message is a dead letter.",
    }),
  ];
  const backs = toggle("backoff", "Back Off Between Attempts", queue.backoff !== null, {
    hint: "The delay doubles with each attempt.",
  });
  const delays = [
    duration("first_delay", "First Delay", queue.backoff?.first_delay ?? 1000),
    duration("max_delay", "Longest Delay", queue.backoff?.max_delay ?? 60_000),
  ];
  const routes = toggle("routes", "Send Dead Letters to an Exchange", queue.dead_letter_exchange !== null, {
    hint: "Otherwise a queue with Max Deliveries keeps them in <name>::mq:dlq.",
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
 * @param {Queue | null} queue `null` for a new one.
 * @param {() => unknown} done
 */
export function openQueueForm(vhost, queue, done) {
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
  const { key, dispatch, retention, limits } = basicFields(queue ?? DEFAULT_FIELDS);
  key.node.classList.add("wide");
  const advanced = advancedFields(queue ?? DEFAULT_FIELDS, !queue);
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
        limits: changesOf(limits),
        ...changesOf([senderHeaders]),
        ...dedup.changes(),
        ...advanced.changes(),
      };
      await request(queue ? "PUT" : "POST", queue ? path`v5/queue/${queue.name}` : "v5/queues", {
        query: { vhost },
        body,
      });
      toast(`${queue ? "Saved" : "Created"} ${name.read()}`);
      done();
    },
  });
}
