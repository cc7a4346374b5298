// "Where would this go?": the route that a message would take, and what it would only just miss.

import { Place, withQuery } from "../address.js";
import { href, request } from "../api.js";
import { h, update } from "../dom.js";
import { choice, exactText, headerLines, nodesOf, when } from "../fields.js";
import { count, plural, words } from "../format.js";
import { form, submitButton } from "../forms.js";
import { badge, card, code, facts, named, notice, table } from "../widgets.js";
import { DEFAULT_EXCHANGE, exchangeLink } from "./bindings.js";
import { addressOf, silenceNotices, spelled } from "./trace-events.js";

/** @import { Field } from "../fields.js" */
/** @import { NearMiss, Route, RouteBinding, TracedMessage, View } from "../types.js" */

const KINDS = { topic: "A topic", exchange: "An exchange", queue: "A queue, by its name" };

/**
 * The address of the tab, as it explains this message's route.
 * @param {string} vhost
 * @param {TracedMessage} message
 */
export function routeHref(vhost, message) {
  return withQuery(href(vhost, "trace", "route"), addressOf(message));
}

/** @param {RouteBinding} binding */
function destinationOf({ vhost, destination, destination_type }) {
  return destination_type === "queue"
    ? named(destination, href(vhost, "queues", destination))
    : h("div", "titled", exchangeLink(vhost, destination), badge("Exchange"));
}

/** @param {RouteBinding} binding */
function keyOf({ key, arguments: given }) {
  const headers = Object.entries(given).map(([header, value]) => code(`${header}: ${JSON.stringify(value)}`));
  return h("div", "chips", (key !== "" || headers.length === 0) && spelled(key), headers);
}

/**
 * @param {string} vhost
 * @param {Route} route
 */
function destinationsCard(vhost, { error, queues, queue_count, subscriptions, persistent_sessions }) {
  if (error) return notice("danger", "It would be refused", `${words(error)}.`);
  if (queue_count === 0 && subscriptions.length === 0 && !persistent_sessions) {
    return notice("warning", "It would go nowhere", "No queue and no subscriber matches it.");
  }
  const links = queues.map((queue) => named(queue, href(vhost, "queues", queue)));
  const unlisted = queue_count > queues.length && h("span", "muted", `and ${count(queue_count - queues.length)} more`);
  return card(
    "It Would Go To",
    null,
    facts([
      [plural(queue_count, "queue"), queue_count > 0 && h("div", "names", links, unlisted)],
      ["Subscriptions", subscriptions.length > 0 && h("div", "chips", subscriptions.map(code))],
      ["Sessions", persistent_sessions && "A persistent MQTT session collects it."],
    ]),
  );
}

/**
 * @param {string} vhost
 * @param {Route} route
 */
function wayCard(vhost, { bindings, alternates }) {
  const steps = [
    ...alternates.map(({ exchange, alternate }) => ({
      from: exchange,
      by: h("span", "muted", "No binding matches"),
      to: h("div", "titled", exchangeLink(vhost, alternate), badge("Alternate exchange")),
    })),
    ...bindings.map((binding) => ({ from: binding.exchange, by: keyOf(binding), to: destinationOf(binding) })),
  ];
  return (
    steps.length > 0 &&
    card(
      "On the Way",
      null,
      table(steps, [
        ["Exchange", ({ from }) => exchangeLink(vhost, from)],
        ["Key", ({ by }) => by, "wrap"],
        ["To", ({ to }) => to],
      ]),
    )
  );
}

/**
 * @param {string} vhost
 * @param {NearMiss[]} misses
 */
function nearMissesCard(vhost, misses) {
  /** @param {NearMiss} miss */
  function whereItIs({ kind, name, binding, vhost: own = binding?.vhost ?? vhost }) {
    const elsewhere = own !== vhost && h("p", "hint", `In the virtual host ${own}`);
    if (binding)
      return [h("div", "titled", exchangeLink(own, binding.exchange), "→", destinationOf(binding)), elsewhere];
    return kind === "subscription" ? "A client's" : [named(name, href(own, `${kind}s`, name)), elsewhere];
  }
  return (
    misses.length > 0 &&
    card(
      "Near Misses",
      null,
      table(misses, [
        ["Kind", ({ kind }) => words(kind)],
        ["Key or name", ({ name, binding }) => (binding ? keyOf(binding) : spelled(name)), "wrap"],
        ["Where", whereItIs],
        ["Why it misses", ({ explanation }) => explanation, "wrap"],
      ]),
    )
  );
}

/** @param {View} view */
export function routeTab({ vhost, signal }) {
  const [place, result] = [new Place(signal), h("div", "stack")];
  const asked = Object.keys(KINDS).find((name) => place.get(name));
  const kind = choice("kind", "Publish To", KINDS, asked ?? "topic", { hint: "Spaces count here, as in a message." });
  /** @type {(name: string, label: string, required?: boolean) => Field<string>} */
  const part = (name, label, required = true) =>
    exactText(name, label, place.get(name), { attributes: { required, class: "mono" } });
  const [topic, queue] = [part("topic", "Topic"), part("queue", "Queue")];
  const [exchange, key] = [part("exchange", "Exchange"), part("key", "Routing Key", false)];
  const headers = headerLines("headers", "Headers", "", {
    hint: "One on each line, for an exchange that routes by them.",
    attributes: { rows: 2, placeholder: "name: value" },
  });
  /** @type {Record<string, Field<string>[]>} */
  const parts = { topic: [topic], exchange: [exchange, key], queue: [queue] };
  function address() {
    if (kind.read() === "topic") return { topic: topic.read() };
    if (kind.read() === "queue") return { exchange: DEFAULT_EXCHANGE, routing_key: queue.read() };
    return { exchange: exchange.read(), routing_key: key.read() };
  }
  async function explain() {
    update(result);
    const body = { ...address(), headers: headers.read() };
    /** @type {Route} */
    const route = await request("POST", "v5/trace/route", { query: { vhost }, body });
    const given = parts[kind.read()].map((field) => [field.name, field.read()]);
    place.set({ topic: "", exchange: "", key: "", queue: "", ...Object.fromEntries(given) });
    update(
      result,
      silenceNotices(route.silent_nodes, "The subscriptions of its clients are missing here."),
      destinationsCard(vhost, route),
      wayCard(vhost, route),
      nearMissesCard(vhost, route.near_misses),
    );
  }
  const groups = Object.entries(parts).map(([name, fields]) =>
    when(kind, () => kind.read() === name, nodesOf(...fields)),
  );
  const about = h("p", "hint", "Nothing is sent, and no queue is asked whether it is full.");
  const question = form(
    h("div", "fields address", kind.node, groups, headers.node),
    [submitButton("Explain"), about],
    explain,
  );
  if (asked) queueMicrotask(() => question.requestSubmit());
  return [h("section", "card inquiry", question), result];
}
