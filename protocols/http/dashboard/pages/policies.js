// Policies: limits laid on every queue whose name matches.

import { get, path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, longText, nodesOf, number, text, valuesOf } from "../fields.js";
import { confirmThen, openDialog } from "../forms.js";
import { button, code, empty, heading, live, rowAction, table, toast } from "../widgets.js";

/** @import { Policy, View } from "../types.js" */

/** @type {Record<string, string>} */
const APPLY_TO = {
  queues: "Queues",
  exchanges: "Exchanges",
  all: "Queues and exchanges",
  classic_queues: "Classic queues",
  quorum_queues: "Quorum queues",
  streams: "Streams",
};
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
    hint: `JSON, with any of ${KEYS}. A lower limit trims queues at once.`,
    attributes: { required: true, placeholder: '{"max-length": 1000, "overflow": "reject-publish"}' },
  });
  openDialog(policy ? "Edit Policy" : "Create Policy", h("div", "fields", nodesOf(name, ...fields, definition)), {
    label: policy ? "Save Changes" : "Create",
    async run() {
      const body = { ...valuesOf(fields), definition: readDefinition(definition.read()) };
      /** @type {Policy[]} */
      const others = policy ? [] : await get(path`policies/${vhost}`);
      if (others.some((other) => other.name === name.read())) throw new Error("name: a policy has this name already");
      await request("PUT", path`policies/${vhost}/${name.read()}`, { body });
      toast(`Saved ${name.read()}`);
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
      confirmThen("Delete", "Policy", question, () =>
        request("DELETE", path`policies/${vhost}/${policy.name}`).then(list.refresh),
      );
    return [
      rowAction("Edit", policy.name, () => openPolicy(vhost, policy, list.refresh)),
      rowAction("Delete", policy.name, remove),
    ];
  }
  /** @type {ReturnType<typeof live>} */
  const list = live(signal, async () =>
    table(
      /** @type {Policy[]} */ (await get(path`policies/${vhost}`)),
      [
        ["Name", ({ name }) => h("span", { class: "name", title: name }, name)],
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
        ["Priority", ({ priority }) => priority, "number"],
        mayChange && ["Actions", actions, "actions"],
      ],
      empty(
        "policies",
        "No policies",
        "A policy sets length limits, TTLs and dead-lettering on every queue whose name matches.",
      ),
    ),
  );
  const create = mayChange && button("Create", () => openPolicy(vhost, null, list.refresh), "primary", "plus");
  return [
    heading("Policies", "They hold for matching queues at once, whichever protocol made them.", create),
    h("section", "card", list.node),
  ];
}
