// Who is connected over any protocol, and what each consumes.

import { get, href, path, request } from "../api.js";
import { h, update } from "../dom.js";
import { count, words } from "../format.js";
import { confirmThen } from "../forms.js";
import { pagedList } from "../list.js";
import {
  button,
  card,
  code,
  empty,
  facts,
  heading,
  live,
  named,
  protocolBadge,
  rowAction,
  table,
  toast,
} from "../widgets.js";

/** @import { List } from "../list.js" */
/** @import { Connection, ConnectionDetails, Source, View } from "../types.js" */

/** @type {Record<string, string>} */
const STATES = { waiting: "Waiting in a read", polling: "Has taken from it" };

/** @param {Connection} connection */
function labelOf({ id, name, peer }) {
  return name ?? peer ?? id;
}

/**
 * @param {Connection} connection
 * @param {() => unknown} done
 */
function confirmClose(connection, done) {
  const question = [
    "Close the connection of ",
    h("strong", "", labelOf(connection)),
    "? What it has not acknowledged goes back to its queues, and it may connect again.",
  ];
  confirmThen("Disconnect", "Client", question, async () => {
    await request("DELETE", path`v5/connections/${connection.id}`);
    toast(`Disconnected ${labelOf(connection)}`);
    done();
  });
}

/** @param {View} view */
export function connectionsList({ signal, vhost, mayChange }) {
  /** @param {Connection} connection */
  const title = ({ id, name }) => named(name || "(no name)", href(vhost, "clients", "connections", id));
  /** @param {Connection} connection */
  const close = (connection) =>
    rowAction("Disconnect", labelOf(connection), () => confirmClose(connection, list.refresh));
  /** @type {List} */
  const list = pagedList(signal, {
    route: "v5/connections",
    query: { vhost },
    noun: "connection",
    search: "Search by name, user or address",
    filters: { protocol: { "": "All", mqtt: "MQTT", amqp: "AMQP", resp: "RESP" } },
    columns: [
      ["Protocol", (/** @type {Connection} */ connection) => protocolBadge(connection.protocol), "", "protocol"],
      ["Name", title, "", "name"],
      ["User", ({ username }) => named(username), "", "username"],
      ["Address", (connection) => code(connection.peer), "", "peer"],
      ["Node", (connection) => code(connection.node), "", "id"],
      mayChange && ["Actions", close, "actions"],
    ],
    whenEmpty: () => empty("clients", "Nobody is connected", "MQTT, AMQP and RESP clients of every node appear here."),
  });
  return list.node;
}

/** @param {ConnectionDetails} connection */
function sourcesCard({ vhost, sources }) {
  /** @param {Source} source */
  const title = ({ kind, name }) =>
    kind === "queue" || kind === "stream" ? named(name, href(vhost, `${kind}s`, name)) : code(name);
  return card(
    "Consumes",
    null,
    table(
      sources,
      [
        ["Kind", ({ kind }) => words(kind)],
        ["Name", title],
        ["State", ({ state }) => STATES[state] ?? words(state)],
        ["Unacked", ({ unacked }) => count(unacked), "number"],
      ],
      empty("inbox", "Nothing", "It has no consumer and no subscription, and has taken from no queue."),
    ),
  );
}

/**
 * @param {View} view
 * @param {string} id
 */
export function connectionPage({ signal, vhost, mayChange }, id) {
  const [title, actions] = [h("span", "", "Connection"), h("div", "actions")];
  const leave = () => (location.hash = href(vhost, "clients"));
  const details = live(signal, async () => {
    /** @type {ConnectionDetails} */
    const connection = await get(path`v5/connections/${id}`);
    update(title, labelOf(connection));
    update(actions, mayChange && button("Disconnect", () => confirmClose(connection, leave), "danger"));
    const about = facts([
      ["Protocol", protocolBadge(connection.protocol)],
      ["User", connection.username],
      ["Address", code(connection.peer)],
      ["Virtual host", code(connection.vhost)],
      ["Node", code(connection.node)],
    ]);
    return [sourcesCard(connection), card("Connection", null, about)];
  });
  return [heading(title, h("a", { href: href(vhost, "clients") }, "← All clients"), actions), details.node];
}
