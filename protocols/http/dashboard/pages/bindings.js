// An exchange's bindings: listing, making and removing them.

import { href, path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, headerLines, text, when } from "../fields.js";
import { count } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { nameField } from "../name-fields.js";
import { badge, code, empty, named, rowAction, toast } from "../widgets.js";

/** @import { Binding, Exchange, View } from "../types.js" */

/** How a path spells the exchange that has no name. */
export const DEFAULT_EXCHANGE = "amq.default";

/** @type {Record<string, string>} */
const KEY_HINTS = {
  direct: "A message's key must be exactly this.",
  fanout: "A fanout exchange ignores it.",
  topic: "Words between dots. * is one word, and # is any number.",
  headers: "A headers exchange ignores it.",
  "x-consistent-hash": "The binding's weight, such as 1.",
};

/**
 * @param {string} vhost
 * @param {string} name
 */
export function exchangeLink(vhost, name) {
  return named(name || "(default)", href(vhost, "exchanges", name || DEFAULT_EXCHANGE));
}

/**
 * @param {string} vhost
 * @param {Exchange} exchange
 * @param {() => unknown} done
 */
export function openBinding(vhost, exchange, done) {
  const type = String(exchange.arguments["x-delayed-type"] ?? exchange.type);
  const kind = choice("kind", "To", { q: "A queue or stream", e: "An exchange" }, "q");
  const key = text("routing_key", "Routing Key", "", { hint: KEY_HINTS[type], attributes: { class: "mono" } });
  const destinations = {
    q: nameField("queue", "Queue", "v5/queues", vhost),
    e: nameField("exchange", "Exchange", "v5/exchanges", vhost),
  };
  const headers = headerLines("arguments", "Headers", "x-match: all", {
    hint: "One name: value on each line. With x-match: any, one of them is enough.",
    attributes: { rows: 3 },
  });
  const choices = Object.entries(destinations).map(([each, field]) =>
    when(kind, () => kind.read() === each, field.node),
  );
  openDialog("Add Binding", h("div", "fields", kind.node, key.node, choices, type === "headers" && headers.node), {
    label: "Bind",
    async run() {
      const destination = destinations[kind.read() === "q" ? "q" : "e"].read();
      const body = { routing_key: key.read(), arguments: type === "headers" ? headers.read() : {} };
      await request("POST", path`bindings/${vhost}/e/${exchange.name}/${kind.read()}/${destination}`, { body });
      toast(`Bound ${destination}`);
      done();
    },
  });
}

/**
 * @param {string} vhost
 * @param {Binding} binding
 * @param {() => unknown} done
 */
function unbind(vhost, { source, destination, destination_type: type, routing_key: key, properties_key }, done) {
  const question = [
    "Unbind ",
    h("strong", "", destination),
    " from ",
    h("strong", "", source),
    "? It gets no more messages by this binding, and those that match no other are dropped.",
  ];
  const route = () => path`bindings/${vhost}/e/${source}/${type[0]}/${destination}/${properties_key}`;
  return rowAction("Unbind", `${destination} from ${source}${key && ` by ${key}`}`, () =>
    confirmThen("Unbind", "Destination", question, () => request("DELETE", route()).then(done)),
  );
}

/**
 * @param {View} view
 * @param {string} name
 * @param {boolean} isIncoming Those from other exchanges to this one.
 * @param {() => unknown} changed
 */
export function bindingsList({ vhost, signal, mayChange }, name, isIncoming, changed) {
  /** @param {Binding} binding */
  const destination = ({ destination, destination_type }) =>
    destination_type === "queue"
      ? named(destination, href(vhost, "queues", destination))
      : h("div", "titled", exchangeLink(vhost, destination), badge("Exchange"));
  /** @param {Binding} binding */
  const key = ({ routing_key, is_topic_filter, arguments: given }) =>
    h(
      "div",
      "chips",
      code(routing_key),
      is_topic_filter && badge("The queue's topic filter"),
      Object.entries(given).map(([header, value]) => code(`${header}: ${JSON.stringify(value)}`)),
    );
  return pagedList(signal, {
    route: path`v5/exchange/${name}/bindings`,
    query: { vhost, incoming: isIncoming ? "true" : "" },
    noun: "binding",
    search: `Search by ${isIncoming ? "source" : "destination"} or key`,
    columns: [
      isIncoming
        ? ["From", (/** @type {Binding} */ binding) => exchangeLink(vhost, binding.source), "", "source"]
        : ["To", destination, "", "destination"],
      ["Key", key, "wrap", "routing_key"],
      !isIncoming && ["Messages", ({ depth }) => count(depth), "number"],
      mayChange &&
        name !== DEFAULT_EXCHANGE && [
          "Actions",
          (row) => !row.is_topic_filter && unbind(vhost, row, changed),
          "actions",
        ],
    ],
    whenEmpty: () =>
      isIncoming
        ? empty("exchanges", "No incoming bindings", "No other exchange passes messages on to this one.")
        : empty("exchanges", "No bindings", "No queue gets what is published to this exchange."),
    card: [isIncoming ? "Incoming Bindings" : "Bindings", null],
    prefix: isIncoming ? "incoming_" : "",
    limit: 20,
  });
}
