// The fields of order by key and de-duplication, which the forms of queues, streams and groups share.

import { duration, nodesOf, text, toggle, when } from "../fields.js";
import { span } from "../format.js";
import { decidedBy } from "./rules.js";

/** @import { QueueDetails, Stream } from "../types.js" */

/**
 * @param {string | null} expression
 * @param {boolean} isNew
 */
export function orderKeyField(expression, isNew) {
  return text("order_key", "Order Key", expression ?? "", {
    hint: "A key expression, such as message.from. One message of each key is out at a time. Fixed at creation.",
    attributes: { class: "mono", placeholder: "No order by key", disabled: !isNew },
  });
}

/** @param {QueueDetails | Stream | null} now `null` for something new. */
export function dedupFields(now) {
  const isOn = toggle("dedup", "Drop Duplicates", Boolean(now?.dedup_window), {
    hint: "A message whose ID was stored within the window is confirmed and dropped.",
    ...decidedBy(`within ${span(now?.rules.dedup_window_ms ?? 0)}`, now?.sources.dedup_window_ms),
  });
  const period = duration("dedup_window", "De-duplication Window", now?.dedup_window ?? 300_000);
  const key = text("dedup_key", "De-duplication Key", now?.dedup_key ?? "", {
    hint: "A key expression. By default, message_id or the header x-deduplication-header.",
    attributes: { class: "mono", placeholder: "The sender's ID for it" },
  });
  function changes() {
    if (![isOn, period, key].some((field) => field.isChanged())) return {};
    return { dedup_window: isOn.read() ? period.read() : null, dedup_key: (isOn.read() && key.read()) || null };
  }
  return { nodes: [isOn.node, when(isOn, isOn.read, nodesOf(period, key))], changes };
}
