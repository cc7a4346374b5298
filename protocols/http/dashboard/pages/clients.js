// Who is connected over any protocol, and the MQTT sessions, which may outlive their connections.

import { get, href, path, request } from "../api.js";
import { h } from "../dom.js";
import { count, words } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import {
  badge,
  code,
  empty,
  heading,
  protocolBadge,
  rowAction,
  searchableList,
  table,
  tabs,
  toast,
} from "../widgets.js";

/** @import { Connection, Paged, Session, SubscriptionRule, View } from "../types.js" */

/** @type {Record<number, string>} */
const VERSIONS = { 3: "3.1", 4: "3.1.1", 5: "5.0" };

/** @param {View} view */
function connections({ signal, vhost, mayChange }) {
  /** @param {Connection} connection */
  function close({ id, name, peer }) {
    const label = name ?? peer ?? id;
    const question = [
      "Close the connection of ",
      h("strong", "", label),
      "? What it has not acknowledged goes back to its queues, and it may connect again.",
    ];
    return rowAction("Disconnect", label, () =>
      confirmThen("Disconnect", "Client", question, async () => {
        await request("DELETE", path`v5/connections/${id}`);
        toast(`Disconnected ${label}`);
        list.refresh();
      }),
    );
  }
  /** @type {ReturnType<typeof searchableList>} */
  const list = searchableList(
    signal,
    "Search by name, user or address",
    (search, page) => /** @type {Promise<Paged<Connection>>} */ (get("v5/connections", { vhost, search, ...page })),
    [
      ["Protocol", (connection) => protocolBadge(connection.protocol)],
      ["Name", ({ name }) => (name ? h("span", { class: "name", title: name }, name) : code(null))],
      ["User", ({ username }) => username ?? code(null)],
      ["Address", (connection) => code(connection.peer)],
      ["Node", (connection) => code(connection.node)],
      mayChange && ["Actions", close, "actions"],
    ],
    () => empty("clients", "Nobody is connected", "MQTT, AMQP and RESP clients of every node appear here."),
  );
  return list.node;
}

/**
 * @param {string} vhost
 * @param {string} id
 */
async function openSubscriptions(vhost, id) {
  /** @type {(SubscriptionRule & { state: string })[]} */
  const subscriptions = await get(path`v5/clients/${id}/subscriptions`, { vhost });
  openDialog(
    "Subscriptions",
    table(
      subscriptions,
      [
        ["Topic", ({ topic }) => code(topic)],
        ["QoS", ({ qos }) => qos, "number"],
        ["State", ({ state }) => words(state)],
      ],
      empty("inbox", "No subscriptions", "This session has subscribed to nothing."),
    ),
  );
}

/** @param {View} view */
function sessions({ signal, vhost, mayChange }) {
  /** @param {Session} session */
  function actions({ clientid }) {
    const question = [
      "End the session of ",
      h("strong", "", clientid),
      "? Its subscriptions and the messages waiting for it are lost.",
    ];
    const end = () =>
      confirmThen("End", "Session", question, async () => {
        await request("DELETE", path`v5/clients/${clientid}`, { query: { vhost } });
        toast(`Ended the session of ${clientid}`);
        list.refresh();
      });
    return [
      rowAction("Subscriptions", `of ${clientid}`, () => openSubscriptions(vhost, clientid)),
      mayChange && rowAction("End", clientid, end),
    ];
  }
  /** @type {ReturnType<typeof searchableList>} */
  const list = searchableList(
    signal,
    "Search by client ID",
    (like_clientid, page) =>
      /** @type {Promise<Paged<Session>>} */ (get("v5/clients", { vhost, like_clientid, ...page })),
    [
      ["Client ID", ({ clientid }) => h("span", { class: "name", title: clientid }, clientid)],
      ["State", ({ connected }) => (connected ? badge("Connected", "good") : badge("Offline"))],
      [
        "Session",
        (session) => `${session.is_persistent ? "Persistent" : "Clean"}, MQTT ${VERSIONS[session.proto_ver]}`,
      ],
      ["Subscriptions", (session) => count(session.subscriptions_cnt), "number"],
      ["In flight", (session) => count(session.inflight_cnt), "number"],
      ["Waiting", (session) => count(session.mqueue_len), "number"],
      ["Dropped", (session) => count(session.mqueue_dropped), "number"],
      ["Actions", actions, "actions"],
    ],
    () => empty("clients", "No MQTT sessions", "A persistent session stays here while its client is away."),
  );
  return list.node;
}

/** @param {View} view */
export function clientsPage(view) {
  const isSessions = view.path[0] === "sessions";
  return [
    heading("Clients", "On every node."),
    tabs([
      ["Connections", href(view.vhost, "clients"), !isSessions],
      ["MQTT Sessions", href(view.vhost, "clients", "sessions"), isSessions],
    ]),
    isSessions ? sessions(view) : connections(view),
  ];
}
