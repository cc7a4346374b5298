// Peeking at a queue's messages.

import { href, path } from "../api.js";
import { h } from "../dom.js";
import { count, moment, plural, reasonName, roughSpan, since, size, words } from "../format.js";
import { openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { badge, button, code, empty, facts, named, protocolBadge, rowAction } from "../widgets.js";
import { openRedrive } from "./queue-actions.js";
import { startFields } from "./stream-start.js";

/** @import { List, ListOptions } from "../list.js" */
/** @import { Message, QueueMessage, View } from "../types.js" */
/** @import { Column } from "../widgets.js" */

export const SEARCH_LABEL = "Search 10,000 messages at a time";
const PREVIEW_CHARACTERS = 120;

/**
 * @param {string} text
 * @param {string} caption
 */
export function payloadBlock(text, caption) {
  return h("figure", "payload", h("figcaption", "caption", caption), h("pre", { tabindex: 0 }, text));
}

/** @param {{ payload: string, payload_encoding: string | null }} message */
export function preview({ payload, payload_encoding }) {
  if (payload_encoding === "base64") return badge("Binary");
  return h("span", "preview mono", payload.slice(0, PREVIEW_CHARACTERS));
}

/**
 * Who has the message, or what it waits for.
 * @param {string} vhost
 * @param {Partial<QueueMessage>} message
 */
function progress(vhost, { state, holder, claimant, retry_at }) {
  if (holder) return ["Held by ", named(holder.name ?? holder.peer, href(vhost, "clients", "connections", holder.id))];
  if (claimant) return ["Claimed by ", named(claimant)];
  if (retry_at) return `Retry in ${roughSpan(Date.parse(retry_at) - Date.now())}`;
  return state && h("span", state === "ready" ? "muted" : "", words(state));
}

/**
 * @param {string} vhost
 * @param {Message & Partial<QueueMessage>} message
 */
export function openMessage(vhost, message) {
  const deaths = message.deaths.map(({ queue, reason, count, time }) =>
    h(
      "div",
      "",
      `${reasonName(reason)} in `,
      h("a", { href: href(vhost, "queues", queue) }, queue),
      `, ${plural(count, "time")}, from ${moment(time)}`,
    ),
  );
  const notes = [
    "Payload",
    size(message.payload_bytes),
    message.payload_encoding === "base64" && "as Base64",
    message.truncated && "only its start",
  ];
  openDialog(
    "Message",
    h(
      "div",
      "stack",
      facts([
        ["ID", code(message.id)],
        ["Arrived", moment(message.arrived_at)],
        ["Expires", message.expires_at && moment(message.expires_at)],
        ["Published over", protocolBadge(message.protocol)],
        ["By", code(message.from)],
        ["Topic", h("code", "", message.topic)],
        ["Key", message.key && code(message.key)],
        ["State", progress(vhost, message)],
        ["Priority", message.priority],
        ["Failed attempts", message.attempts],
        ["Content type", message.content_type],
        ["Correlation", message.correlation_id],
        ["Reply to", message.reply_to],
        [
          "Headers",
          message.headers.length > 0 && message.headers.map(({ name, value }) => h("div", "", code(name), " ", value)),
        ],
        ["Died", deaths.length > 0 && deaths],
      ]),
      payloadBlock(message.payload, notes.filter(Boolean).join(" · ")),
    ),
  );
}

/**
 * The messages of a queue or a stream, from any place. It does not refresh itself: messages would move while they are
 * being read, and a peek may read much from the store.
 * @template T
 * @param {View} view
 * @param {"Queue" | "Stream"} kind
 * @param {Pick<ListOptions<T>, "route" | "columns" | "whenEmpty"> & { actions: (Node | false)[] }} options
 */
export function messageList({ vhost, signal }, kind, { actions, ...options }) {
  function openStart() {
    const start = startFields("Start At", kind === "Queue" ? ["next", "offset"] : ["next"]);
    openDialog(`Browse ${kind}`, h("div", "fields", start.nodes), {
      label: "Browse",
      run() {
        const from = start.read();
        const isAnEnd = from === "first" || from === "last";
        return list.restart({ from: isAnEnd ? "" : from, newest_first: from === "last" ? "true" : "" });
      },
    });
  }
  function start() {
    const from = list.place.get("from");
    return [from && `From ${from.includes("T") ? moment(from) : from}`];
  }
  /** @type {List} */
  const list = pagedList(signal, {
    ...options,
    query: { vhost },
    noun: "message",
    search: SEARCH_LABEL,
    filters: { newest_first: { "": "Oldest first", true: "Newest first" } },
    resets: { from: "" },
    summary: start,
    card: ["Messages", [button("Browse From…", openStart), ...actions]],
    limit: 10,
    repeats: false,
  });
  return list;
}

/**
 * @param {View} view
 * @param {string} name
 * @param {() => unknown} changed
 */
export function messagesCard(view, name, changed) {
  const { vhost, mayChange } = view;
  const refresh = () => list.restart();
  const redrive = () => openRedrive(vhost, name, () => Promise.all([refresh(), changed()]));
  /**
   * One that was redriven keeps its history, and is back where it died.
   * @param {Message} message
   */
  const isDead = ({ deaths }) => deaths.length > 0 && deaths[0].queue !== name;
  /** @type {(rows: QueueMessage[]) => Column<QueueMessage>[]} */
  const columns = (rows) => [
    ["Age", ({ id, arrived_at: at }) => [h("span", { title: moment(at) }, since(at)), h("p", "hint", id)]],
    ["Via", (message) => protocolBadge(message.protocol)],
    ["Topic", (message) => code(message.topic)],
    ["Payload", preview],
    ["Size", (message) => size(message.payload_bytes), "number"],
    ["Attempts", (message) => count(message.attempts), "number"],
    ["State", (message) => progress(vhost, message)],
    rows.some(({ key }) => key !== null) && ["Key", (message) => code(message.key)],
    rows.some(isDead) && ["Died of", (row) => isDead(row) && badge(reasonName(row.deaths[0].reason), "danger")],
    ["", (message) => rowAction("View", message.id, () => openMessage(vhost, message)), "actions"],
  ];
  /** @type {List} */
  const list = messageList(view, "Queue", {
    route: path`v5/queue/${name}/messages`,
    columns,
    whenEmpty: () =>
      empty("inbox", "No messages", "There was none at the last look. Looking takes nothing, and spends no attempt."),
    // Any queue may have dead letters, wherever in it they are.
    actions: [button("Peek Again", refresh), mayChange && button("Redrive", redrive)],
  });
  return { node: list.node, refresh };
}
