// Policies: limits laid on every queue whose name matches.

import { get, messageOf, path, request } from "../api.js";
import { h, update } from "../dom.js";
import { choice, longText, nodesOf, number, text, valuesOf } from "../fields.js";
import { count, plural } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { button, code, empty, heading, named, rowAction, toast } from "../widgets.js";
import { review } from "./review.js";

/** @import { Field } from "../fields.js" */
/** @import { List } from "../list.js" */
/** @import { Policy, PolicyMatches, View } from "../types.js" */

/** @type {Record<string, string>} */
const APPLY_TO = {
  queues: "Queues",
  exchanges: "Exchanges",
  all: "Queues and exchanges",
  classic_queues: "Classic queues",
  quorum_queues: "Quorum queues",
  streams: "Streams",
};
const TYPING_PAUSE_MS = 250;
const KEYS =
  "max-length, max-length-bytes, overflow, message-ttl, expires, delivery-limit, consumer-timeout, dead-letter-exchange, dead-letter-routing-key, alternate-exchange, max-age, dedup-window, delayed-retry-type, delayed-retry-min, delayed-retry-max";

/** @param {string} json */
function readDefinition(json) {
  try {
    const definition = JSON.parse(json);
    if (definition?.constructor === Object) return definition;
  } catch {
    // It is reported below, with what is JSON but no object.
  }
  throw new Error('definition: must be a JSON object, such as {"max-length": 1000}');
}

/** @param {PolicyMatches} matches */
function describeMatches({ count: total, outranked, queues, problem }) {
  if (problem) return h("p", "hint", "The pattern is not a regular expression yet.");
  const names = queues.map(({ name, outranked_by }) => code(outranked_by ? `${name} (keeps ${outranked_by})` : name));
  const others = outranked > 0 ? `, of which ${count(outranked)} keep a policy that ranks higher` : "";
  return [
    h("p", "hint", total > 0 ? `It matches ${plural(total, "queue")}${others}.` : "It matches no queue yet."),
    h("div", "chips", names, total > names.length && h("span", "hint", `and ${count(total - names.length)} more`)),
  ];
}

/**
 * The queues that the fields match, as they are typed.
 * @param {string} vhost
 * @param {Field<unknown>[]} fields
 */
function matchesView(vhost, fields) {
  const node = h("div", { class: "field wide", role: "status", "aria-label": "Matching queues" });
  let [latest, timer] = [0, 0];
  async function draw() {
    const [mine, values] = [++latest, valuesOf(fields)];
    const body = { ...values, priority: Math.trunc(Number(values.priority)) };
    const asked = values.pattern ? request("POST", "v5/preview/matches", { query: { vhost }, body }) : null;
    const drawn = await asked?.then(describeMatches, (error) => h("p", "hint", messageOf(error)));
    if (mine === latest) update(node, drawn);
  }
  for (const field of fields) {
    field.node.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(draw, TYPING_PAUSE_MS);
    });
  }
  draw();
  return node;
}

/**
 * @param {string} vhost
 * @param {Policy | null} policy `null` for a new one.
 * @param {() => unknown} done
 */
function openPolicy(vhost, policy, done) {
  const name = text("name", "Name", policy?.name ?? "", { attributes: { required: true, disabled: policy !== null } });
  const fields = [
    text("pattern", "Pattern", policy?.pattern ?? "", {
      hint: "A regular expression for names.",
      attributes: { required: true, class: "mono", placeholder: "^orders\\." },
    }),
    choice("apply-to", "Apply To", APPLY_TO, policy?.["apply-to"] ?? "queues"),
    number("priority", "Priority", policy?.priority ?? 0, {
      hint: "Only the highest that matches applies.",
      attributes: { min: null },
    }),
  ];
  const definition = longText("definition", "Definition", policy ? JSON.stringify(policy.definition, null, 2) : "", {
    hint: `JSON, with any of ${KEYS}.`,
    attributes: { required: true, placeholder: '{"max-length": 1000, "overflow": "reject-publish"}' },
  });
  const content = h("div", "fields", nodesOf(name, ...fields), matchesView(vhost, [name, ...fields]), definition.node);
  openDialog(policy ? "Edit Policy" : "Create Policy", content, {
    label: policy ? "Save Changes" : "Create",
    async run() {
      if (![...fields, definition].some((field) => field.isChanged())) return toast("Nothing was changed");
      const body = { ...valuesOf(fields), definition: readDefinition(definition.read()) };
      /** @type {Policy[]} */
      const others = policy ? [] : await get(path`policies/${vhost}`);
      if (others.some((other) => other.name === name.read())) throw new Error("name: a policy has this name already");
      const change = { query: { vhost }, body };
      const { has_effect } = await review(policy ? "Save" : "Create", path`policy/${name.read()}`, change);
      await request("PUT", path`policies/${vhost}/${name.read()}`, { body });
      toast(
        has_effect ? `Saved ${name.read()}` : `No effect yet: ${name.read()} is stored, and changes no queue's rules`,
      );
      done();
    },
  });
}

/** @param {View} view */
export function policiesPage({ signal, vhost, mayChange }) {
  /** @param {Policy} policy */
  function actions(policy) {
    const question = [
      "Delete ",
      h("strong", "", policy.name),
      "? Its queues lose its limits, or get those of the next policy that matches.",
    ];
    const remove = () =>
      confirmThen("Delete", "Policy", question, async () => {
        await review("Delete", path`policy/${policy.name}/delete`, { query: { vhost } });
        await request("DELETE", path`policies/${vhost}/${policy.name}`).then(list.refresh);
      });
    return [
      rowAction("Edit", policy.name, () => openPolicy(vhost, policy, list.refresh)),
      rowAction("Delete", policy.name, remove),
    ];
  }
  /** @type {List} */
  const list = pagedList(signal, {
    route: path`policies/${vhost}`,
    searchedIn: (/** @type {Policy} */ policy) =>
      [policy.name, policy.pattern, ...Object.keys(policy.definition)].join(),
    noun: "policy",
    search: "Search by name, pattern or setting",
    columns: [
      ["Name", ({ name }) => named(name), "", "name"],
      ["Pattern", ({ pattern }) => code(pattern)],
      ["Applies to", (policy) => APPLY_TO[policy["apply-to"]]],
      [
        "Definition",
        ({ definition }) =>
          h(
            "div",
            "chips",
            Object.entries(definition).map(([key, value]) => code(`${key}: ${JSON.stringify(value)}`)),
          ),
        "wrap",
      ],
      ["Priority", ({ priority }) => priority, "number", "priority"],
      mayChange && ["Actions", actions, "actions"],
    ],
    whenEmpty: () =>
      empty(
        "policies",
        "No policies",
        "A policy sets length limits, TTLs and dead-lettering on every queue whose name matches.",
      ),
  });
  const create = mayChange && button("Create", () => openPolicy(vhost, null, list.refresh), "primary", "plus");
  return [
    heading("Policies", "They hold for matching queues at once, whichever protocol made them.", create),
    list.node,
  ];
}
