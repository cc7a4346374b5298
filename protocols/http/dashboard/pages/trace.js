// The Trace page: the sample of lost messages, and live traffic.

import { Place } from "../address.js";
import { get, href } from "../api.js";
import { h, update } from "../dom.js";
import { nodesOf, text } from "../fields.js";
import { count, moment, plural, since, size } from "../format.js";
import { form, submitButton } from "../forms.js";
import { pagedList } from "../list.js";
import { badge, button, card, empty, heading, live, notice, table, tabs } from "../widgets.js";
import { preview } from "./messages.js";
import { eventBadge, reasonOf, receivers, searchedIn, sender, sentTo, silenceNotices } from "./trace-events.js";
import { routeHref, routeTab } from "./trace-route.js";

/** @import { Field } from "../fields.js" */
/** @import { TraceEvent, TracePage, View } from "../types.js" */

const SHOWN_EVENTS = 200;
/** The broker ends a trace that has not been asked for this long, as happens while the tab is hidden. */
const LAPSE_MS = 10_000;
const CLOCK = new Intl.DateTimeFormat(undefined, {
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  fractionalSecondDigits: 3,
  hourCycle: "h23",
});

/** @param {TraceEvent} event */
function lastSeen({ time, since: first, node }) {
  return [
    h("span", { title: `${moment(time)} on ${node}` }, `${since(time)} ago`),
    first && first !== time && h("p", "hint", `First ${since(first)} ago`),
  ];
}

/** @param {View} view */
function lostTab({ vhost, signal }) {
  const silence = h("div", "stack");
  /** @param {TraceEvent} event */
  const explain = ({ event, message }) =>
    event === "unrouted" && message && h("a", { class: "row-action", href: routeHref(vhost, message) }, "Explain");
  const list = pagedList(signal, {
    route: "v5/trace/losses",
    /** @returns {Promise<TraceEvent[]>} */
    async readAll(route, { event }) {
      /** @type {TracePage} */
      const page = await get(route, { vhost });
      update(silence, silenceNotices(page.silent_nodes, "The messages that were lost there are missing here."));
      return page.events.filter((each) => !event || each.event === event).reverse();
    },
    searchedIn,
    noun: "sample",
    search: "Search by address, client or reason",
    filters: { event: { "": "All", unrouted: "Unrouted", refused: "Refused", dropped: "Dropped" } },
    columns: [
      ["Last seen", lastSeen],
      ["Event", eventBadge],
      ["Reason", reasonOf, "wrap"],
      ["Sent to", sentTo],
      ["From", sender],
      ["Meant for", (event) => receivers(vhost, event)],
      ["", explain, "actions"],
    ],
    whenEmpty: () =>
      empty("trace", "No lost messages", "No node has seen one unrouted, refused or dropped since it started."),
  });
  return [silence, list.node];
}

/** @param {TraceEvent} event */
function payloadOf({ message }) {
  if (!message) return h("span", "muted", "–");
  const { payload, payload_encoding, payload_bytes } = message;
  return [
    payload === null ? h("span", "muted", "Not shown") : preview({ payload, payload_encoding }),
    h("p", "hint", size(payload_bytes)),
  ];
}

/**
 * @param {string} vhost
 * @param {TraceEvent[]} events
 */
function liveTable(vhost, events) {
  return table(
    events,
    [
      ["Time", ({ time, node }) => h("span", { class: "number", title: `On ${node}` }, CLOCK.format(new Date(time)))],
      ["Event", eventBadge],
      events.some(({ reason }) => reason) && ["Reason", reasonOf, "wrap"],
      ["Sent to", sentTo],
      ["From", sender],
      ["To", (event) => receivers(vhost, event)],
      ["Payload", payloadOf],
    ],
    empty("trace", "No events yet", "No message that meets the conditions has been seen since the start."),
  );
}

/**
 * Shows the newest events of a trace that has been started, until it is stopped or the page is left.
 * @param {View} view
 * @param {Record<string, string | undefined>} query The trace's id and filter.
 */
function follow({ vhost, signal }, query) {
  const [stopping, state] = [new AbortController(), h("div", "actions")];
  /** @type {TraceEvent[]} */
  let events = [];
  let [seen, missed, askedAt, hasLapsed] = [0, 0, Date.now(), false];
  function stop() {
    stopping.abort();
    update(state, badge("Stopped"));
  }
  update(state, badge("Tracing", "good"), button("Stop", stop));
  const feed = live(AbortSignal.any([signal, stopping.signal]), async () => {
    const asking = Date.now();
    /** @type {TracePage} */
    const page = await get("v5/trace", query);
    hasLapsed ||= asking - askedAt >= LAPSE_MS;
    [seen, missed, askedAt] = [seen + page.events.length, missed + page.missed, asking];
    events = [...page.events.reverse(), ...events].slice(0, SHOWN_EVENTS);
    const gaps = [
      ...silenceNotices(page.silent_nodes, "Its traffic is missing here."),
      missed > 0 && notice("warning", `${plural(missed, "event")} came too fast`, "A narrower trace misses fewer."),
      hasLapsed && notice("info", "The trace has a gap", "It pauses while this tab is hidden or the broker is away."),
    ];
    const total = `${plural(seen, "event")}${seen > events.length ? `, of which these are the last ${count(events.length)}` : ""}`;
    const footer = seen > 0 && h("p", "pager muted", total);
    return h("div", "", h("div", "stack problem", gaps), liveTable(vhost, events), footer);
  });
  return { node: card("Events", state, feed.node), stop };
}

/** @param {View} view */
function liveTab(view) {
  const [place, result] = [new Place(view.signal), h("div", "stack")];
  /** @type {(name: string, label: string, placeholder: string) => Field<string>} */
  const condition = (name, label, placeholder) => text(name, label, place.get(name), { attributes: { placeholder } });
  const conditions = [
    condition("topic", "Topic Filter", "Any, or such as shop/#"),
    condition("exchange", "Exchange", "Any"),
    condition("queue", "Queue", "Any"),
    condition("client", "Client", "Any, or an ID, name or user"),
  ];
  /** @type {string | undefined} A node runs few traces at once, so each start takes the place of the last. */
  let trace;
  let stop = () => {};
  async function start() {
    const filter = Object.fromEntries(conditions.map((field) => [field.name, field.read()]));
    stop();
    /** @type {TracePage} */
    const started = await get("v5/trace", { ...filter, vhost: view.vhost, trace });
    trace = started.trace;
    place.set(filter);
    const following = follow(view, { ...filter, vhost: view.vhost, trace });
    stop = following.stop;
    result.replaceChildren(following.node);
  }
  const about = h("p", "hint", "Payloads are shown only to a user who may look at those messages anyway.");
  const fields = h("div", "fields across", nodesOf(...conditions));
  return [h("section", "card inquiry", form(fields, [submitButton("Start Trace"), about], start)), result];
}

/** @param {View} view */
export function tracePage(view) {
  const tab = ["live", "route"].includes(view.path[0]) ? view.path[0] : "";
  return [
    heading("Trace", "Where messages go, on every node. Nothing is consumed."),
    tabs([
      ["Lost Messages", href(view.vhost, "trace"), tab === ""],
      ["Live Traffic", href(view.vhost, "trace", "live"), tab === "live"],
      ["Where Would This Go?", href(view.vhost, "trace", "route"), tab === "route"],
    ]),
    ...(tab === "live" ? liveTab : tab === "route" ? routeTab : lostTab)(view),
  ];
}
