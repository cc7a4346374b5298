// The page of clients, and its MQTT sessions, which may outlive their connections.

import { get, href, path, request } from "../api.js";
import { h } from "../dom.js";
import { count, words } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { badge, code, empty, heading, named, rowAction, table, tabs, toast } from "../widgets.js";
import { connectionPage, connectionsList } from "./connections.js";

/** @import { List } from "../list.js" */
/** @import { Session, Shared, SubscriptionRule, View } from "../types.js" */

/** @type {Record<number, string>} */
const VERSIONS = { 3: "3.1", 4: "3.1.1", 5: "5.0" };

/**
 * A session's own messages, together with those of the groups and queues that it shares.
 * @param {number} own
 * @param {number | null} shared `null` if one of those does not answer.
 */
function withShared(own, shared) {
  return [
    count(own + (shared ?? 0)),
    shared !== 0 && h("p", "hint", `${shared === null ? "Unknown" : count(shared)} shared`),
  ];
}

/**
 * @param {string} vhost
 * @param {string} id
 */
async function openSubscriptions(vhost, id) {
  /** @type {(SubscriptionRule & Shared & { state: string })[]} */
  const subscriptions = await get(path`v5/clients/${id}/subscriptions`, { vhost });
  openDialog(
    "Subscriptions",
    table(
      subscriptions,
      [
        ["Topic", ({ topic }) => code(topic)],
        ["QoS", ({ qos }) => qos, "number"],
        ["State", ({ state }) => words(state)],
        ["Shared, waiting", ({ shared_len }) => count(shared_len), "number"],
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
  /** @type {List} */
  const list = pagedList(signal, {
    route: "v5/clients",
    query: { vhost },
    noun: "session",
    search: "Search by client ID, user or address",
    filters: { conn_state: { "": "All", connected: "Connected", disconnected: "Offline" } },
    columns: [
      ["Client ID", (/** @type {Session} */ session) => named(session.clientid), "", "clientid"],
      ["State", ({ connected }) => (connected ? badge("Connected", "good") : badge("Offline"))],
      [
        "Session",
        (session) => `${session.is_persistent ? "Persistent" : "Clean"}, MQTT ${VERSIONS[session.proto_ver]}`,
      ],
      ["Subscriptions", (session) => count(session.subscriptions_cnt), "number"],
      ["In flight", (session) => count(session.inflight_cnt), "number", "inflight"],
      ["Waiting", (session) => withShared(session.mqueue_len, session.shared_len), "number", "waiting"],
      ["Dropped", (session) => withShared(session.mqueue_dropped, session.shared_dropped), "number", "dropped"],
      ["Actions", actions, "actions"],
    ],
    whenEmpty: () => empty("clients", "No MQTT sessions", "A persistent session stays here while its client is away."),
  });
  return list.node;
}

/** @param {View} view */
export function clientsPage(view) {
  if (view.path[0] === "connections" && view.path[1]) return connectionPage(view, view.path[1]);
  const isSessions = view.path[0] === "sessions";
  return [
    heading("Clients", "On every node."),
    tabs([
      ["Connections", href(view.vhost, "clients"), !isSessions],
      ["MQTT Sessions", href(view.vhost, "clients", "sessions"), isSessions],
    ]),
    isSessions ? sessions(view) : connectionsList(view),
  ];
}
