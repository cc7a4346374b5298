// The whole broker at a glance: what is wrong, how much is waiting, and how fast it moves.

import { withQuery } from "../address.js";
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
  named,
  notice,
  protocolBadge,
  table,
  tiles,
} from "../widgets.js";
import { openPublishToTopic } from "./publish.js";
import { holdsDeadLetters } from "./queue-actions.js";

/** @import { ClusterNode, Deepest, Overview, View } from "../types.js" */

const STALLED_SHOWN = 10;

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

/** @param {{ vhost: string, name: string }} queue */
function queueLink({ vhost, name }) {
  return [named(name, href(vhost, "queues", name)), vhost !== "/" && h("p", "hint", `In ${vhost}`)];
}

/**
 * How many there are, and the way to the list of them.
 * @param {string} vhost
 * @param {string} condition
 * @param {string} total
 */
function listLink(vhost, condition, total) {
  return h("a", { href: withQuery(href(vhost, "queues"), { condition, sort: "depth", sort_reverse: "true" }) }, total);
}

/**
 * @param {string} title
 * @param {Deepest} deepest
 * @param {[vhost: string, condition: string]} list
 * @param {Node} whenEmpty
 */
function deepestCard(title, { first, totals }, list, whenEmpty) {
  const messages = totals.ready + totals.unacked + totals.delayed;
  return card(
    title,
    messages > 0 && listLink(...list, `${count(messages)} in ${plural(totals.queues, "queue")}`),
    table(
      first,
      [
        ["Queue", queueLink],
        ["Messages", (queue) => count(queue.depth), "number"],
      ],
      whenEmpty,
    ),
  );
}

/**
 * @param {string} vhost
 * @param {Overview} overview
 */
function stalledCard(vhost, { stalled, totals }) {
  return card(
    "Needs Attention",
    totals.stalled > 0 && listLink(vhost, "stalled", `${plural(totals.stalled, "queue")} stalled`),
    table(
      stalled.toSorted((a, b) => a.stall.since.localeCompare(b.stall.since)).slice(0, STALLED_SHOWN),
      [
        ["Queue", queueLink],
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
        ["Unacked", count(totals.unacked), `${count(totals.delayed)} delayed`],
        ["Queues", count(totals.queues), `${count(totals.stalled)} stalled`],
        [
          "Connections",
          count(PROTOCOLS.reduce((sum, name) => sum + protocols[name].connections, 0)),
          plural(totals.consumers, "consumer"),
        ],
        ["Nodes", count(nodes.length), `${nodes.filter((node) => node.node_status === "running").length} running`],
      ]),
      h("div", "columns", flow.draw(), depth.draw()),
      h("div", "columns", protocolsCard(overview), stalledCard(view.vhost, overview)),
      h(
        "div",
        "columns",
        deepestCard(
          "Deepest Queues",
          overview.deepest,
          [view.vhost, "not_empty"],
          empty("inbox", "Every queue is empty", "Those with most messages appear here."),
        ),
        deepestCard(
          "Dead Letters",
          overview.dead_letters,
          [view.vhost, "dead_letters"],
          empty("inbox", "No dead letters", "Queues appear here while failed messages wait in them."),
        ),
      ),
    ];
  });
  const publish = view.mayChange && button("Publish", () => openPublishToTopic(view.vhost, figures.refresh));
  return [heading("Overview", "All nodes and virtual hosts, live.", publish), figures.node];
}
