// The members of the cluster.

import { get } from "../api.js";
import { h } from "../dom.js";
import { count, roughSpan, size, words } from "../format.js";
import { badge, bar, code, heading, live, table } from "../widgets.js";

/** @import { ClusterNode, View } from "../types.js" */

/** @param {ClusterNode} node */
function status({ node_status, alarm, problem }) {
  if (alarm) return badge(`Low on ${alarm}`, "danger");
  const tone = { running: "good", draining: "warning" }[node_status] ?? "danger";
  return [badge(words(node_status), tone), problem && h("p", "hint", problem)];
}

/** @param {ClusterNode} node */
function memory({ memory_used: used, memory_limit: limit }) {
  if (!used || !limit) return size(used);
  return h(
    "div",
    { title: "Publishers are held back at the limit" },
    size(used),
    h("span", "muted", ` of ${size(limit)}`),
    bar(used / limit, ""),
  );
}

/** @param {View} view */
export function nodesPage({ signal }) {
  const list = live(signal, async () =>
    table(/** @type {ClusterNode[]} */ (await get("v5/nodes")), [
      ["Node", ({ node, address }) => [code(node), h("p", "hint", address || "Runs alone")]],
      ["Status", status, "wrap"],
      ["Version", (node) => node.version],
      ["Uptime", ({ uptime }) => uptime !== undefined && roughSpan(uptime)],
      ["Memory", memory],
      ["Disk free", (node) => size(node.disk_free), "number"],
      ["Connections", (node) => count(node.connections), "number"],
      ["Queues", (node) => count(node.totals?.queues), "number"],
    ]),
  );
  return [
    heading("Nodes", "Any node serves any client. Each queue is owned by one at a time."),
    h("section", "card", list.node),
  ];
}
