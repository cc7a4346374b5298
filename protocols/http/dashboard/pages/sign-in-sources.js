// The sources of sign-ins that the configuration names, what they have answered on this node, and why it has refused
// sign-ins.

import { get } from "../api.js";
import { badge, card, empty, live, table } from "../widgets.js";

/** @import { SignInSource, SignInSources, View } from "../types.js" */

/** @param {SignInSources} found */
function cards({ sources, outcomes, refusals }) {
  /** @type {import("../widgets.js").Column<SignInSource>[]} */
  const columns = [
    ["Mechanism", ({ mechanism }) => mechanism],
    ["Source", ({ detail }) => detail, "wrap"],
    ["State", ({ problem }) => (problem ? badge("Not in force", "warning") : badge("In force", "info"))],
    ["Why", ({ problem }) => problem ?? "", "wrap"],
  ];
  /** @type {import("../widgets.js").Column<[string, number]>[]} */
  const counts = [
    ["Outcome", ([outcome]) => outcome.replaceAll("_", " ")],
    ["Sign-ins", ([, count]) => count.toLocaleString()],
  ];
  const [seen, refused] = [Object.entries(outcomes), Object.entries(refusals)];
  return [
    card(
      "Sources of Sign-Ins",
      null,
      table(sources, columns, empty("users", "No sources", "Only stored users can sign in.")),
    ),
    seen.length > 0 && card("Their Answers on This Node", null, table(seen, counts)),
    refused.length > 0 && card("Refused on This Node", null, table(refused, counts)),
  ];
}

/** @param {View} view */
export function sourcesCards({ signal }) {
  return live(signal, async () => cards(await get("v5/sign_in_sources"))).node;
}
