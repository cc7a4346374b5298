// The keys that stand out in a queue with order by key.

import { ApiError, get, path } from "../api.js";
import { h } from "../dom.js";
import { count, plural, since } from "../format.js";
import { card, code, empty, table } from "../widgets.js";

/** @import { Keys } from "../types.js" */

/** The queue goes through all its keys for an answer, so each thousand of them adds this to the time that one serves. */
const REUSE_MS_FOR_A_THOUSAND = 50;

/**
 * A function that draws the cards. Keys are taken from messages, so someone who may not read those gets none.
 * @param {string} vhost
 * @param {string} name
 */
export function keysView(vhost, name) {
  /** @type {Keys | null} */
  let keys = null;
  let servesUntil = 0;
  return async () => {
    if (Date.now() >= servesUntil) {
      keys = await /** @type {Promise<Keys>} */ (get(path`v5/queue/${name}/keys`, { vhost })).catch((error) => {
        if (error instanceof ApiError && error.status === 403) return null;
        throw error;
      });
      servesUntil = keys ? Date.now() + (keys.count / 1000) * REUSE_MS_FOR_A_THOUSAND : Infinity;
    }
    return keys && keysCards(keys);
  };
}

/** @param {Keys} keys */
function keysCards(keys) {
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
