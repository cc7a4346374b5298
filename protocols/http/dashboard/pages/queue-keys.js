// The keys that stand out in a queue with order by key.

import { ApiError, get, path } from "../api.js";
import { h } from "../dom.js";
import { count, plural, since } from "../format.js";
import { card, code, empty, table } from "../widgets.js";

/** @import { Keys } from "../types.js" */

/**
 * Keys are taken from messages, so someone who may not read those gets no cards.
 * @param {string} vhost
 * @param {string} name
 */
export async function keysCards(vhost, name) {
  const keys = await /** @type {Promise<Keys>} */ (get(path`v5/queue/${name}/keys`, { vhost })).catch((error) => {
    if (!(error instanceof ApiError && error.status === 403)) throw error;
  });
  if (!keys) return null;
  /** @type {(rows: Keys["busiest"], whenEmpty: Node) => Node} */
  const list = (rows, whenEmpty) =>
    table(
      rows,
      [
        ["Key", (row) => code(row.key)],
        ["Messages", (row) => count(row.messages), "number"],
        ["No Progress For", (row) => since(row.since), "number"],
      ],
      whenEmpty,
    );
  return h(
    "div",
    "columns",
    card(
      "Busiest Keys",
      h("span", "muted", `${plural(keys.count, "key")} with messages`),
      list(keys.busiest, empty("inbox", "No keys", "No message with a key is in the queue.")),
    ),
    card(
      "Longest-Blocked Keys",
      null,
      list(keys.blocked, empty("inbox", "None is blocked", "No message waits behind one that is out.")),
    ),
  );
}
