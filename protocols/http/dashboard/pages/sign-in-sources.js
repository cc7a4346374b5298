// The sources of sign-ins that the configuration names, what they have answered on this node, and why it has refused
// sign-ins.

import { badge, card, table } from "../widgets.js";

/** @import { SignInSource, SignInSources } from "../types.js" */

/** @param {SignInSources} found */
export function sourcesCards({ sources, outcomes, refusals }) {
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
  const [seen, refused] = [Object.entries(outcomes), Object.entries(refusals)];
  return [
    sources.length > 0 && card("Sources of Sign-Ins", null, table(sources, columns)),
    seen.length > 0 && card("Their Answers on This Node", null, table(seen, counts)),
    refused.length > 0 && card("Refused on This Node", null, table(refused, counts)),
  ];
}
