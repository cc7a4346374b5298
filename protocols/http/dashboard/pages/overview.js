// The whole broker at a glance: what is wrong, how much is waiting, and how fast it moves.

import { get, href } from "../api.js";
import { Chart, Rates } from "../chart.js";
import { h } from "../dom.js";
import { compact, count, plural, since, size, words } from "../format.js";
import {
  PROTOCOLS,
  badge,
  button,
  card,
  empty,
  heading,
  live,
  notice,
  protocolBadge,
  table,
  tiles,
} from "../widgets.js";
import { openPublishToTopic } from "./publish.js";
import { holdsDeadLetters } from "./queue-actions.js";

/** @import { ClusterNode, Overview, View } from "../types.js" */

// These outlive the page, so that coming back to it keeps the history.
const rates = new Rates();
const flow = new Chart("Message Rates", ["Published", "Delivered"], "/s");
const depth = new Chart("Queue Depth", ["Ready", "Unacked"]);
/** @type {number[] | undefined} Published and delivered, for each protocol in turn. */
let latest;

/** @param {Overview} overview */
function record({ nodes, totals }) {
  /** @type {Map<string, number[]>} */
  const counts = new Map();
  for (const { node, protocols } of nodes) {
    if (protocols)
      counts.set(
        node,
        PROTOCOLS.flatMap((name) => [protocols[name].published, protocols[name].delivered]),
      );
  }
  const now = rates.observe(counts);
  if (now) flow.add([0, 1].map((kind) => PROTOCOLS.reduce((sum, _, at) => sum + now[2 * at + kind], 0)));
  latest = now ?? latest;
  depth.add([totals.ready, totals.unacked]);
}

/** @param {ClusterNode} node */
function trouble({ node, node_status, alarm, problem }) {
  if (node_status === "unreachable")
    return notice("danger", `${node} does not answer`, "Its queues and clients are missing from these figures.");
  if (alarm)
    return notice("danger", `${node} is low on ${alarm}`, "Its publishers are held back until there is room again.");
  return problem ? notice("warning", `${node} takes no clients`, problem) : null;
}

/** @param {Overview} overview */
function protocolsCard({ protocols }) {
  /** @type {(protocol: (typeof PROTOCOLS)[0], kind: number) => string} */
  const rate = (protocol, kind) => (latest ? `${compact(latest[2 * PROTOCOLS.indexOf(protocol) + kind])}/s` : "–");
  return card(
    "Protocols",
    null,
    table(PROTOCOLS, [
      ["Protocol", protocolBadge],
      ["Connections", (name) => count(protocols[name].connections), "number"],
      ["Published", (name) => rate(name, 0), "number"],
      ["Delivered", (name) => rate(name, 1), "number"],
      [
        "Unrouted",
        (name) =>
          h(
            "span",
            { title: "Messages that matched no queue and no subscriber, since start-up" },
            count(protocols[name].unrouted),
          ),
        "number",
      ],
    ]),
  );
}

/** @param {Overview} overview */
function stalledCard({ stalled, totals }) {
  const more = totals.stalled > stalled.length && h("span", "muted", `${stalled.length} of ${count(totals.stalled)}`);
  return card(
    "Needs Attention",
    more,
    table(
      stalled,
      [
        [
          "Queue",
          ({ vhost, name }) =>
            h("a", { class: "name", href: href(vhost, "queues", name), title: `${name} in ${vhost}` }, name),
        ],
        [
          "Likely cause",
          ({ name, stall }) =>
            holdsDeadLetters(name, stall) ? badge("Dead letters", "danger") : badge(words(stall.cause), "warning"),
        ],
        ["Messages", (queue) => count(queue.depth), "number"],
        ["For", ({ stall }) => since(stall.since), "number"],
      ],
      empty(
        "overview",
        "No queue is stalled",
        "A queue appears here when messages wait in it and none is being finished.",
      ),
    ),
  );
}

/** @param {View} view */
export function overviewPage(view) {
  const figures = live(view.signal, async () => {
    /** @type {Overview} */
    const overview = await get("v5/overview");
    const { totals, protocols, nodes } = overview;
    record(overview);
    return [
      h("div", "stack", nodes.map(trouble)),
      tiles([
        ["Ready", count(totals.ready), `${size(totals.bytes)} in queues`],
        ["Unacked", count(totals.unacked), `${count(totals.delayed)} backing off`],
        ["Queues", count(totals.queues), `${count(totals.stalled)} stalled`],
        [
          "Connections",
          count(PROTOCOLS.reduce((sum, name) => sum + protocols[name].connections, 0)),
          plural(totals.consumers, "consumer"),
        ],
        ["Nodes", count(nodes.length), `${nodes.filter((node) => node.node_status === "running").length} running`],
      ]),
      h("div", "columns", flow.draw(), depth.draw()),
      h("div", "columns", protocolsCard(overview), stalledCard(overview)),
    ];
  });
  const publish = view.mayChange && button("Publish", () => openPublishToTopic(view.vhost, figures.refresh));
  return [heading("Overview", "All nodes and virtual hosts, live.", publish), figures.node];
}
