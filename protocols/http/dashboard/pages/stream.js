// One stream: how much it keeps, how far its groups have got, and what is in it.

import { get, href, path } from "../api.js";
import { h, update } from "../dom.js";
import { bounds, count, reasonName, since, size, span } from "../format.js";
import { button, card, code, facts, heading, live, notice, tiles } from "../widgets.js";
import { openPublishToQueue } from "./publish.js";
import { dedupWindow, warningNotices, withSource } from "./rules.js";
import { confirmDeleteStream, openStreamForm } from "./stream-form.js";
import { groupsCard, retentionWarning } from "./stream-groups.js";
import { logCard } from "./stream-log.js";

/** @import { Group, Stream, View } from "../types.js" */

/** @param {Stream} stream */
export function retentionOf({ rules }) {
  const limits = [
    rules.max_age_ms !== null && span(rules.max_age_ms),
    bounds(rules.max_length, rules.max_length_bytes),
  ];
  return limits.filter(Boolean).join(" or ") || "Forever";
}

/**
 * @param {string} vhost
 * @param {Stream} stream
 */
function rulesCard(vhost, stream) {
  const { rules, sources, limits } = stream;
  const retention = [
    withSource(vhost, rules.max_age_ms !== null && span(rules.max_age_ms), sources.max_age_ms),
    withSource(vhost, bounds(rules.max_length, null), sources.max_length),
    withSource(vhost, bounds(null, rules.max_length_bytes), sources.max_length_bytes),
  ].filter(Boolean);
  const removed = Object.entries(stream.stats?.removed ?? {}).filter(([, total]) => total > 0);
  return card(
    "Rules",
    null,
    facts([
      ["Topic filter", stream.topic_filter && code(stream.topic_filter)],
      [stream.is_lastvalue ? "Last value by" : "Key", stream.key_expression && code(stream.key_expression)],
      ["Sender headers", stream.sender_headers && "Yes"],
      ["Retention", retention.length > 0 ? retention.map((limit) => h("div", "", limit)) : retentionOf(stream)],
      ["Shard limit", bounds(limits.max_shard_message_count, limits.max_shard_message_bytes)],
      ["De-duplication", dedupWindow(vhost, stream)],
      ["Duplicates known by", stream.dedup_key && code(stream.dedup_key)],
      [
        "Removed",
        removed.length > 0 && removed.map(([why, total]) => h("div", "", `${reasonName(why)}: ${count(total)}`)),
      ],
      ["Policy", rules.policy && h("a", { href: href(vhost, "policies") }, rules.policy)],
      ["Node", code(rules.node)],
    ]),
  );
}

/**
 * @param {View} view
 * @param {string} name
 */
export function streamPage(view, name) {
  const { vhost, signal } = view;
  const [actions, below, log] = [h("div", "actions"), h("div", "stack"), logCard(view, name)];
  const refresh = () => Promise.all([figures.refresh(), log.refresh()]);
  const leave = () => (location.hash = href(vhost, "streams"));
  /** @type {ReturnType<typeof live>} */
  const figures = live(signal, async () => {
    /** @type {Stream} */
    const stream = await get(path`v5/stream/${name}`, { vhost });
    /** @type {Group[]} */
    const groups = await get(path`v5/stream/${name}/groups`, { vhost });
    const { stats } = stream;
    update(
      actions,
      view.mayChange && [
        button("Delete", () => confirmDeleteStream(vhost, stream, leave), "danger"),
        button("Edit", () => openStreamForm(vhost, stream, refresh)),
        button("Publish", () => openPublishToQueue(vhost, name, refresh), "primary"),
      ],
    );
    update(below, rulesCard(vhost, stream));
    const silence = notice("danger", "The stream does not answer", "Its node or the store is unreachable. See Nodes.");
    return [
      h("div", "stack", stats ? retentionWarning(groups) : silence, warningNotices(stream.warnings)),
      tiles([
        ["Messages", count(stats?.length)],
        ["Size", size(stats?.bytes)],
        ["Oldest", stats?.oldest_at ? since(stats.oldest_at) : "–"],
        ["First offset", count(stats?.first_offset)],
        ["Next offset", count(stats?.next_offset)],
      ]),
      groupsCard(view, name, groups, figures.refresh),
    ];
  });
  const back = h("a", { href: href(vhost, "streams") }, "← All streams");
  return [heading(name, back, actions), figures.node, h("div", "stack while-it-exists", log.node, below)];
}
