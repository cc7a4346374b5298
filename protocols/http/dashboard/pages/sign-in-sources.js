// The sources of sign-ins that the configuration names, and what they have answered on this node.

import { badge, card, table } from "../widgets.js";

/** @import { SignInSource, SignInSources } from "../types.js" */

/** @param {SignInSources} found */
export function sourcesCards({ sources, outcomes }) {
  /** @type {import("../widgets.js").Column<SignInSource>[]} */
  const columns = [
    ["Mechanism", ({ mechanism }) => mechanism],
    ["Source", ({ detail }) => detail],
    ["State", ({ problem }) => (problem ? badge("Not in force", "warning") : badge("In force", "info"))],
    ["Why", ({ problem }) => problem ?? ""],
  ];
  /** @type {import("../widgets.js").Column<[string, number]>[]} */
  const counts = [
    ["Outcome", ([outcome]) => outcome.replaceAll("_", " ")],
    ["Sign-ins", ([, count]) => count.toLocaleString()],
  ];
  const seen = Object.entries(outcomes);
  return [
    sources.length > 0 && card("Sources of Sign-Ins", null, table(sources, columns)),
    seen.length > 0 && card("Their Answers on This Node", null, table(seen, counts)),
  ];
}
