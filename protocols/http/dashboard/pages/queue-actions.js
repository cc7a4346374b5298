// What the list and a queue's own page share: its status, and deleting, purging and redriving it.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { number } from "../fields.js";
import { count, plural } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { badge, toast } from "../widgets.js";

/** @import { Queue, Stall } from "../types.js" */

/**
 * Dead letters wait for a person, so having no consumer is no fault of their queue.
 * @param {string} name
 * @param {Stall | null} stall
 */
export function holdsDeadLetters(name, stall) {
  return name.endsWith("::mq:dlq") && (!stall || stall.cause === "no_consumers");
}

/** @param {Queue} queue */
export function statusBadge({ name, stats, depth }) {
  if (!stats) return badge("Unavailable", "danger");
  if (depth && holdsDeadLetters(name, stats.stall)) return badge("Dead letters", "danger");
  return stats.stall && badge("Stalled", "warning");
}

/**
 * @param {string} vhost
 * @param {Queue} queue
 * @param {() => unknown} done
 */
export function confirmDelete(vhost, { name, depth, group_of }, done) {
  const messages = depth === null ? "all its messages" : `its ${plural(depth, "message")}`;
  const contents = group_of === null ? messages : "its position in the stream";
  confirmThen(
    "Delete",
    "Queue",
    ["Delete ", h("strong", "", name), ` and ${contents}? This cannot be undone.`],
    async () => {
      await request("DELETE", path`v5/queue/${name}`, { query: { vhost } });
      toast(`Deleted ${name}`);
      done();
    },
  );
}

/**
 * @param {string} vhost
 * @param {string} name
 * @param {() => unknown} done
 */
export function confirmPurge(vhost, name, done) {
  const question = [
    "Remove every waiting message from ",
    h("strong", "", name),
    "? Those that consumers hold stay. This cannot be undone.",
  ];
  confirmThen("Purge", "Queue", question, async () => {
    /** @type {{ purged: number }} */
    const { purged } = await request("DELETE", path`v5/queue/${name}/messages`, { query: { vhost } });
    toast(`Purged ${plural(purged, "message")}`);
    done();
  });
}

/**
 * @param {string} vhost
 * @param {string} name
 * @param {() => unknown} done
 */
export function openRedrive(vhost, name, done) {
  const limit = number("limit", "At Most", null, { attributes: { required: false, min: 1, placeholder: "All" } });
  const about = h(
    "p",
    "question",
    "Each dead letter in ",
    h("strong", "", name),
    " goes back to the queue that it died in, with fresh attempts. One stays here if its queue is gone or full, or if its last-value key has a newer message.",
  );
  openDialog("Redrive Dead Letters", h("div", "stack", about, limit.node), {
    label: "Redrive",
    async run() {
      /** @type {{ moved: number, remaining: number }} */
      const { moved, remaining } = await request("POST", path`v5/queue/${name}/redrive`, {
        query: { vhost },
        body: { limit: limit.read() ?? undefined },
      });
      toast(`Redrove ${plural(moved, "message")}${remaining > 0 ? `, leaving ${count(remaining)}` : ""}`);
      done();
    },
  });
}
