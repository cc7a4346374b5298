// A stream's groups: how far behind each is, and creating, moving and deleting them.

import { href, path, request } from "../api.js";
import { h } from "../dom.js";
import { changesOf, limit, nodesOf, text } from "../fields.js";
import { count, plural, since } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { badge, bar, button, card, code, empty, notice, rowAction, table, toast } from "../widgets.js";
import { orderKeyField } from "./queue-options.js";
import { review } from "./review.js";
import { startFields } from "./stream-start.js";

/** @import { Group, View } from "../types.js" */

/** Where the alert for Prometheus starts too. */
const NEAR_RETENTION = 0.8;

/** @param {Group} group */
function isNearRetention({ stats }) {
  return stats !== null && stats.retention_used > NEAR_RETENTION;
}

/** @param {Group[]} groups */
export function retentionWarning(groups) {
  const near = groups.filter(isNearRetention);
  return (
    near.length > 0 &&
    notice(
      "warning",
      `Retention is about to overtake ${near.length === 1 ? near[0].name : plural(near.length, "group")}`,
      "A group loses what it has not read by then. Add consumers, lengthen the retention, or move the group.",
    )
  );
}

/**
 * @param {string} vhost
 * @param {string} stream
 * @param {() => unknown} done
 */
function openGroupForm(vhost, stream, done) {
  const name = text("name", "Name", "", {
    hint: "Letters, digits, underscores, hyphens and dots.",
    attributes: { required: true },
  });
  const [start, order] = [startFields("Start At"), orderKeyField(null, true)];
  const deliveries = limit("max_deliveries", "Max Deliveries", "infinity", {
    example: "5",
    hint: "The group's own page has its other rules.",
  });
  openDialog("Create Group", h("div", "fields", name.node, start.nodes, nodesOf(order, deliveries)), {
    label: "Create",
    async run() {
      const body = { ...changesOf([name, order, deliveries]), from: start.read() };
      // To a review, a group is a queue with the same order key.
      const asQueue = { ...changesOf([name, order]), topic_filter: null };
      if (order.isChanged()) await review("Create", "queues", { query: { vhost }, body: asQueue });
      await request("POST", path`v5/stream/${stream}/groups`, { query: { vhost }, body });
      toast(`Created ${name.read()}`);
      done();
    },
  });
}

/**
 * @param {string} vhost
 * @param {string} stream
 * @param {string} name
 * @param {() => unknown} done
 */
function openMove(vhost, stream, name, done) {
  const start = startFields("Move To");
  const about = h(
    "p",
    "question wide",
    h("strong", "", name),
    " skips what it has not delivered before this place, and gets all from there on as new.",
  );
  openDialog("Move Group", h("div", "fields", about, start.nodes), {
    label: "Move",
    isDestructive: true,
    async run() {
      const body = { from: start.read() };
      await request("POST", path`v5/stream/${stream}/groups/${name}/move`, { query: { vhost }, body });
      toast(`Moved ${name}`);
      done();
    },
  });
}

/**
 * @param {View} view
 * @param {string} stream
 * @param {Group[]} groups
 * @param {() => unknown} changed
 */
export function groupsCard({ vhost, mayChange }, stream, groups, changed) {
  /** @param {Group} group */
  function actions({ name }) {
    const question = ["Delete ", h("strong", "", name), " and its position? The stream keeps its messages."];
    const remove = () =>
      confirmThen("Delete", "Group", question, () =>
        request("DELETE", path`v5/stream/${stream}/groups/${name}`, { query: { vhost } }).then(changed),
      );
    return [rowAction("Move", name, () => openMove(vhost, stream, name, changed)), rowAction("Delete", name, remove)];
  }
  /** @param {Group} group */
  const title = ({ name, queue, stats }) =>
    h(
      "div",
      "titled",
      h("a", { class: "name", href: href(vhost, "queues", queue), title: queue }, name),
      stats ? stats.stall && badge("Stalled", "warning") : badge("Unavailable", "danger"),
    );
  /** @param {Group} group */
  const retention = (group) =>
    group.stats && [
      h("span", "", `${Math.round(group.stats.retention_used * 100)}%`),
      bar(group.stats.retention_used, isNearRetention(group) ? "warning" : ""),
    ];
  return card(
    "Groups",
    mayChange && button("Create Group", () => openGroupForm(vhost, stream, changed), "", "plus"),
    table(
      groups,
      [
        ["Name", title],
        ["Retention Used", retention],
        ["Lag", ({ stats }) => count(stats?.lag), "number"],
        ["Oldest Unread", ({ stats }) => (stats?.oldest_at ? since(stats.oldest_at) : code(null)), "number"],
        ["Unacked", ({ stats }) => count(stats?.unacked), "number"],
        ["Consumers", ({ stats }) => count(stats?.consumers), "number"],
        ["Overtaken", ({ stats }) => count(stats?.overtaken), "number"],
        mayChange && ["Actions", actions, "actions"],
      ],
      empty("queues", "No groups", "A group is a queue over this stream, with retries and dead letters of its own."),
    ),
  );
}
