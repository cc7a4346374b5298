// A virtual host's exchanges: the list, one's own page, and creating and deleting them.

import { get, href, path, request } from "../api.js";
import { h, update } from "../dom.js";
import { choice, nodesOf, text, toggle, valuesOf, when } from "../fields.js";
import { count, plural } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { badge, button, card, code, empty, facts, heading, live, named, rowAction, tiles, toast } from "../widgets.js";
import { DEFAULT_EXCHANGE, bindingsList, exchangeLink, openBinding } from "./bindings.js";

/** @import { List } from "../list.js" */
/** @import { Exchange, View } from "../types.js" */

const DELAYED = "x-delayed-message";
const ROUTING_TYPES = {
  direct: "Direct",
  fanout: "Fanout",
  topic: "Topic",
  headers: "Headers",
  "x-consistent-hash": "Consistent hash",
};
/** @type {Record<string, string>} */
const TYPES = { ...ROUTING_TYPES, [DELAYED]: "Delayed" };

/** @param {Exchange} exchange */
function isBuiltIn({ name }) {
  return name === "" || name.startsWith("amq.");
}

/** @param {Exchange} exchange */
function traitsOf({ durable, auto_delete, internal }) {
  return [durable ? "Durable" : "Transient", auto_delete && "auto-delete", internal && "internal"]
    .filter(Boolean)
    .join(", ");
}

/**
 * @param {string} vhost
 * @param {() => unknown} done
 */
function openExchange(vhost, done) {
  const name = text("name", "Name", "", { attributes: { required: true } });
  const type = choice("type", "Type", TYPES, "direct");
  const routing = choice("x-delayed-type", "Then Routes As", ROUTING_TYPES, "direct");
  const alternate = text("alternate-exchange", "Alternate Exchange", "", { hint: "It takes what no binding matches." });
  const flags = [
    toggle("durable", "Durable", true, { hint: "It outlasts a restart." }),
    toggle("auto_delete", "Auto-delete", false, { hint: "It goes with its last binding." }),
    toggle("internal", "Internal", false, { hint: "Only other exchanges and dead letters reach it." }),
  ];
  const isDelayed = () => type.read() === DELAYED;
  const content = h(
    "div",
    "fields",
    nodesOf(name, type),
    when(type, isDelayed, routing.node),
    nodesOf(alternate, ...flags),
  );
  openDialog("Create Exchange", content, {
    label: "Create",
    async run() {
      const given = [...(isDelayed() ? [routing] : []), ...(alternate.read() ? [alternate] : [])];
      const body = { ...valuesOf([type, ...flags]), arguments: valuesOf(given) };
      // This changes none that exists, and is refused if that one differs.
      await request("PUT", path`exchanges/${vhost}/${name.read()}`, { body });
      toast(`Declared ${name.read()}`);
      done();
    },
  });
}

/**
 * @param {string} vhost
 * @param {Exchange} exchange
 * @param {() => unknown} done
 */
function confirmDelete(vhost, { name, bindings_from, bindings_to }, done) {
  const question = [
    "Delete ",
    h("strong", "", name),
    ` and its ${plural(bindings_from + bindings_to, "binding")}? Publishing to it then fails, and dead letters that go to it are lost.`,
  ];
  confirmThen("Delete", "Exchange", question, async () => {
    await request("DELETE", path`exchanges/${vhost}/${name}`);
    toast(`Deleted ${name}`);
    done();
  });
}

/**
 * @param {string} vhost
 * @param {Exchange} exchange
 */
function rulesCard(vhost, exchange) {
  const given = Object.entries(exchange.arguments).map(([key, value]) =>
    h("div", "", code(`${key}: ${JSON.stringify(value)}`)),
  );
  return card(
    "Rules",
    null,
    facts([
      ["Kind", traitsOf(exchange)],
      ["Unmatched go to", exchange.alternate !== null && exchangeLink(vhost, exchange.alternate)],
      ["Arguments", given.length > 0 && given],
      ["Policy", exchange.policy && h("a", { href: href(vhost, "policies") }, exchange.policy)],
    ]),
  );
}

/**
 * @param {View} view
 * @param {string} name
 */
function exchangePage(view, name) {
  const { vhost, signal, mayChange } = view;
  const [actions, below] = [h("div", "actions"), h("div", "stack")];
  /** @type {() => Promise<unknown>} */
  const refresh = () => Promise.all([figures, ...lists].map((part) => part.refresh()));
  const lists = (name === DEFAULT_EXCHANGE ? [false] : [false, true]).map((isIncoming) =>
    bindingsList(view, name, isIncoming, refresh),
  );
  const leave = () => (location.hash = href(vhost, "exchanges"));
  const figures = live(signal, async () => {
    /** @type {Exchange} */
    const exchange = await get(path`v5/exchange/${name}`, { vhost });
    update(
      actions,
      mayChange && [
        !isBuiltIn(exchange) && button("Delete", () => confirmDelete(vhost, exchange, leave), "danger"),
        exchange.name !== "" && button("Bind", () => openBinding(vhost, exchange, refresh), "primary", "plus"),
      ],
    );
    update(below, rulesCard(vhost, exchange));
    return tiles([
      ["Type", TYPES[exchange.type]],
      ["Bindings", count(exchange.bindings_from), `${count(exchange.bindings_to)} incoming`],
      ["Published", count(exchange.published), "By clients, since start-up"],
      ["Unrouted", count(exchange.unrouted), "Matched no queue and no subscriber"],
    ]);
  });
  return [
    heading(name, h("a", { href: href(vhost, "exchanges") }, "← All exchanges"), actions),
    figures.node,
    h(
      "div",
      "stack while-it-exists",
      lists.map((list) => list.node),
      below,
    ),
  ];
}

/** @param {View} view */
export function exchangesPage(view) {
  if (view.path[0]) return exchangePage(view, view.path[0]);
  const { vhost, mayChange } = view;
  /** @param {Exchange} exchange */
  const title = (exchange) =>
    h("div", "titled", exchangeLink(vhost, exchange.name), isBuiltIn(exchange) && badge("Built in"));
  /** @param {Exchange} exchange */
  const remove = (exchange) =>
    !isBuiltIn(exchange) && rowAction("Delete", exchange.name, () => confirmDelete(vhost, exchange, list.refresh));
  /** @type {List} */
  const list = pagedList(view.signal, {
    route: "v5/exchanges",
    query: { vhost },
    noun: "exchange",
    search: "Search by name or type",
    columns: [
      ["Name", title, "", "name"],
      ["Type", ({ type }) => TYPES[type], "", "type"],
      ["Kind", traitsOf],
      ["Policy", ({ policy }) => named(policy)],
      ["Bindings", (exchange) => count(exchange.bindings_from), "number", "bindings"],
      ["Published", (exchange) => count(exchange.published), "number", "published"],
      ["Unrouted", (exchange) => count(exchange.unrouted), "number", "unrouted"],
      mayChange && ["Actions", remove, "actions"],
    ],
    whenEmpty: () => empty("exchanges", "No exchanges", "Create one here, or declare one over AMQP."),
  });
  const create = mayChange && button("Create", () => openExchange(vhost, list.refresh), "primary", "plus");
  return [heading("Exchanges", "They route messages to queues. MQTT topics go through amq.topic.", create), list.node];
}
