// Asking the broker what a change would do, and the operator whether that is meant.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { askFirst } from "../forms.js";
import { notice, table, toast } from "../widgets.js";
import { warningNotices } from "./rules.js";

/** @import { Query } from "../api.js" */
/** @import { Preview } from "../types.js" */

/** @param {Preview} preview */
function lossNotices({ removed, may_dead_letter, expiring, from_sessions, uncounted }) {
  const fate =
    may_dead_letter > 0
      ? `Up to ${count(may_dead_letter)} of them become dead letters.`
      : "They are not kept as dead letters. This cannot be undone.";
  const unused = "Nothing consumes these queues, and they expire unless they are used.";
  const late = "Each drops its oldest at its next message or connection.";
  return [
    removed > 0 && notice("danger", `This removes ${plural(removed, "waiting message")}`, fate),
    expiring > 0 && notice("danger", `This can delete queues that hold ${plural(expiring, "message")}`, unused),
    from_sessions > 0 && notice("danger", `MQTT sessions lose ${plural(from_sessions, "waiting message")}`, late),
    uncounted > 0 &&
      notice("danger", `${plural(uncounted, "queue")} could not be counted`, "Lower limits may remove messages there."),
  ].filter((each) => each !== false);
}

/** @param {Preview} preview */
function queuesAtStake({ queues, queue_count }) {
  const more = queue_count - queues.length;
  const rows = table(queues, [
    ["Queue", ({ name, vhost }) => h("span", { class: "name", title: `${name} in ${vhost}` }, name)],
    ["Messages", ({ removed, expiring }) => count(removed + expiring), "number"],
  ]);
  return (
    queues.length > 0 && h("div", "", h("div", "card", rows), more > 0 && h("p", "hint", `And ${count(more)} more.`))
  );
}

/**
 * Resolves once the change may be made: at once, unless it would lose messages or cannot do what it says.
 * @param {string} verb That of the form's button.
 * @param {string} route What follows `/api/v5/preview/`.
 * @param {{ query?: Query, body?: unknown }} change
 */
export async function review(verb, route, change) {
  /** @type {Preview} */
  const preview = await request("POST", `v5/preview/${route}`, change);
  const notices = [...lossNotices(preview), ...warningNotices(preview.warnings)];
  if (notices.length > 0) {
    await askFirst(`Before You ${verb}`, h("div", "stack question", notices, queuesAtStake(preview)), `${verb} Anyway`);
  }
  return preview;
}

/**
 * Makes an edit after its review, and says what came of it.
 * @param {string} subject
 * @param {Record<string, unknown>} changes
 * @param {() => Promise<Preview>} reviewed
 * @param {() => Promise<unknown>} store
 */
export async function saveChanges(subject, changes, reviewed, store) {
  if (Object.keys(changes).length === 0) return toast("Nothing was changed");
  const { has_effect } = await reviewed();
  await store();
  toast(has_effect ? `Saved ${subject}` : `No effect: the rules in force for ${subject} are as they were`);
}

/**
 * Creates a queue or a stream, or edits the one that exists.
 * @param {"queue" | "stream"} kind
 * @param {string} vhost
 * @param {{ name: string, isNew: boolean }} subject
 * @param {Record<string, unknown>} body
 */
export async function createOrSave(kind, vhost, { name, isNew }, body) {
  const change = { query: { vhost }, body };
  if (!isNew) {
    const reviewed = () => review("Save", path`queue/${name}`, change);
    return saveChanges(name, body, reviewed, () => request("PUT", path`v5/${kind}/${name}`, change));
  }
  await review("Create", `${kind}s`, change);
  await request("POST", `v5/${kind}s`, change);
  toast(`Created ${name}`);
}
