// The rules in force, as pages and forms show them: where each comes from, and what is wrong with them.

import { get, href } from "../api.js";
import { h } from "../dom.js";
import { span } from "../format.js";
import { code, notice } from "../widgets.js";

/** @import { Child } from "../dom.js" */
/** @import { QueueDetails, RuleSource, Stream, Warning } from "../types.js" */

/**
 * A rule on a page, with its source unless that is the queue's own field.
 * @param {string} vhost
 * @param {Child} value
 * @param {RuleSource | undefined} source
 */
export function withSource(vhost, value, source) {
  if (!value || !source?.name) return value;
  const name = source.kind === "policy" ? h("a", { href: href(vhost, "policies") }, source.name) : code(source.name);
  return h("div", "", value, h("p", "hint", `From the ${source.kind} `, name));
}

/**
 * @param {string} vhost
 * @param {QueueDetails | Stream} queue
 */
export function dedupWindow(vhost, { rules, sources }) {
  return withSource(
    vhost,
    rules.dedup_window_ms !== null && `Within ${span(rules.dedup_window_ms)}`,
    sources.dedup_window_ms,
  );
}

/**
 * The options of a field whose rule something else may decide. The field itself holds only the queue's own value.
 * @param {string | false | undefined} inForce
 * @param {RuleSource | undefined} source
 * @returns {{ hint?: Child, none?: string }}
 */
export function decidedBy(inForce, source) {
  if (!source?.name) return {};
  return {
    hint: h("strong", "", `In force: ${inForce}, from the ${source.kind} ${source.name}.`),
    none: "Not set here",
  };
}

/** @param {Warning[]} warnings */
export function warningNotices(warnings) {
  return warnings.map(({ message }) => notice("warning", message));
}

/**
 * What cannot work in some of the settings.
 * @param {string} prefix Of their keys.
 */
export async function settingsWarnings(prefix) {
  /** @type {Warning[]} */
  const all = await get("v5/configs/warnings");
  return warningNotices(all.filter(({ field }) => field.startsWith(prefix)));
}
