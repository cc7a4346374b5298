// The cells of a traced event, which the sample of lost messages and a live trace share.

import { href } from "../api.js";
import { h } from "../dom.js";
import { REASONS, count, reasonName, words } from "../format.js";
import { badge, code, named, notice } from "../widgets.js";

/** @import { TraceEvent, TracedMessage } from "../types.js" */

/** @type {Record<string, string>} */
const TONES = {
  published: "info",
  delivered: "good",
  dead_lettered: "warning",
  unrouted: "warning",
  refused: "danger",
  dropped: "danger",
};

/**
 * The reasons that are not a queue's.
 * @type {Record<string, string>}
 */
const MEANINGS = {
  dead_letter: "The broker sent it on from a queue",
  denied: "Its sender has no permission",
  no_exchange: "There is no such exchange",
  internal_exchange: "Clients cannot publish there",
  bad_destination: "Its $queue/ or $delayed/ prefix is not valid",
  transaction: "Its transaction did not commit",
  unavailable: "The queue did not answer",
  slow_subscriber: "Too many were waiting for the client",
  session_full: "Too many were waiting for the session",
};

/**
 * An address, with a mark if it has a space where nobody would see one.
 * @param {string} text
 */
export function spelled(text) {
  return h("div", "titled", code(text), text !== text.trim() && badge("Stray space", "warning"));
}

/**
 * @param {string[]} nodes
 * @param {string} consequence
 */
export function silenceNotices(nodes, consequence) {
  return nodes.map((node) => notice("warning", `${node} does not answer`, consequence));
}

/**
 * A message's address in its sender's terms.
 * @param {TracedMessage} message
 * @returns {{ topic: string } | { queue: string } | { exchange: string, key: string }}
 */
export function addressOf({ protocol, topic, exchange, routing_key: key }) {
  if (topic !== null && protocol !== "amqp") return { topic };
  return exchange === "" ? { queue: key } : { exchange, key };
}

/** @param {TraceEvent} event */
export function eventBadge({ event }) {
  return badge(words(event), TONES[event]);
}

/** @param {TraceEvent} event */
export function reasonOf({ event, reason, queues }) {
  if (!reason) return event === "unrouted" ? "No queue or subscriber" : code(null);
  // A subscriber can refuse a message too, which has nothing to do with a full queue.
  const meaning = MEANINGS[reason] ?? (queues.length > 0 && REASONS[reason]?.[1]);
  return [reasonName(reason), meaning && h("p", "hint", meaning)];
}

/** @param {TraceEvent} event */
export function sentTo({ message }) {
  if (!message) return h("span", { class: "muted", title: "The message was only on disk" }, "Not known");
  const address = addressOf(message);
  if ("topic" in address) return [spelled(address.topic), h("p", "hint", "Topic")];
  if ("queue" in address) return [spelled(address.queue), h("p", "hint", "Queue")];
  return [spelled(address.key), h("div", "hint titled", "Exchange", spelled(address.exchange))];
}

/**
 * Whether the event's client is the message's receiver. Otherwise it is the sender.
 * @param {TraceEvent} event
 */
function isAtReceiver({ event }) {
  return event === "delivered" || event === "dropped";
}

/** @param {TraceEvent} event */
export function sender(event) {
  const client = isAtReceiver(event) ? null : event.client;
  const details = [event.message?.protocol.toUpperCase(), client?.username].filter(Boolean).join(" · ");
  return [named(client?.name ?? event.message?.from ?? null), details && h("p", "hint", details)];
}

/**
 * @param {string} vhost
 * @param {TraceEvent} event
 */
export function receivers(vhost, event) {
  const { queues, queue_count, subscribers, client } = event;
  const hasLeft = ["delivered", "dead_lettered"].includes(event.event);
  const all = [
    client && isAtReceiver(event) && named(client.name),
    ...queues.map((queue) => [hasLeft && h("span", "muted", "from "), named(queue, href(vhost, "queues", queue))]),
    queue_count > queues.length && h("span", "muted", `and ${count(queue_count - queues.length)} more`),
    subscribers > 0 && "Subscribers",
  ].filter(Boolean);
  return all.length > 0 ? all.map((each) => h("div", "", each)) : code(null);
}

/** @param {TraceEvent} event */
export function searchedIn({ reason, message, queues, client }) {
  const address = [message?.topic, message?.exchange, message?.routing_key, message?.from];
  return [reason, reason && reasonName(reason), ...address, ...queues, client?.name, client?.username].join("\n");
}
