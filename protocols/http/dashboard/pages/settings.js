// The MQTT and queue settings. A change is stored, holds on every node, and overrides the configuration file.

import { get, href, messageOf, request } from "../api.js";
import { h } from "../dom.js";
import { changesOf, choice, duration, limit, nodesOf, number, toggle, valuesOf, when } from "../fields.js";
import { exactSize, spanMs } from "../format.js";
import { form, hasInput, submitButton } from "../forms.js";
import { button, heading, notice, tabs } from "../widgets.js";
import { DEFAULT_FIELDS, basicFields } from "./queue-form.js";
import { review, saveChanges } from "./review.js";
import { settingsWarnings } from "./rules.js";

/** @import { Child } from "../dom.js" */
/** @import { QueueSettings, View } from "../types.js" */
/** @typedef {{ groups: Node[], changes: () => Record<string, unknown> }} Panel */

/**
 * Each tab as it was left, by user and section, so that what was typed and not saved is there on coming back.
 * @type {Map<string, HTMLElement>}
 */
const drafts = new Map();

const PICKS = {
  random: "Random",
  local: "Local Priority",
  hash_clientid: "Hash of Client ID",
  hash_topic: "Hash of Topic",
};
const SHARING = {
  round_robin: "Round Robin",
  round_robin_per_group: "Round Robin per Group",
  sticky: "Sticky",
  ...PICKS,
};

/**
 * @param {string} title
 * @param {string} about
 * @param {Child[]} fields
 */
function group(title, about, ...fields) {
  return h("section", "group", h("div", "", h("h2", "", title), h("p", "muted", about)), h("div", "fields", ...fields));
}

/**
 * @param {Record<string, string | number | boolean>} now
 * @returns {Panel}
 */
function mqttPanel(now) {
  /** @type {(name: string, label: string, hint: string) => ReturnType<typeof toggle>} */
  const flag = (name, label, hint) => toggle(name, label, now[name] === true, { hint });
  /** @type {(name: string, label: string) => ReturnType<typeof number>} */
  const amount = (name, label) => number(name, label, Number(now[name]), { attributes: { step: "any" } });
  /** @type {(name: string, label: string, example: string) => ReturnType<typeof limit>} */
  const bound = (name, label, example) => limit(name, label, String(now[name]), { example });
  const shared = flag(
    "shared_subscription",
    "Shared Subscription",
    "The subscribers of $share/<group>/<topic> share its messages.",
  );
  const strategy = choice(
    "shared_subscription_strategy",
    "Shared Subscription Strategy",
    SHARING,
    String(now.shared_subscription_strategy),
    { hint: "How a group balances its load." },
  );
  const pick = choice(
    "shared_subscription_initial_sticky_pick",
    "Initial Sticky Pick",
    PICKS,
    String(now.shared_subscription_initial_sticky_pick),
  );
  const features = [
    flag(
      "exclusive_subscription",
      "Exclusive Subscription",
      "Only one client at a time may subscribe to $exclusive/<topic>.",
    ),
    flag("wildcard_subscription", "Wildcard Subscription", "Filters may hold + and #."),
    flag("retain_available", "Retained Messages", "A topic's last retained message is kept for later subscribers."),
  ];
  const expiry = String(now.session_expiry_interval);
  const sessions = [
    duration("session_expiry_interval", "Session Expiry Interval", expiry === "infinity" ? expiry : spanMs(expiry), {
      none: "never",
      hint: "For clients before MQTT 5.",
    }),
    amount("max_inflight", "Max Inflight"),
    bound("max_mqueue_len", "Max Message Queue Length", "100000"),
    bound("max_sessions", "Max Persistent Sessions", "10000000"),
    bound("max_subscriptions", "Max Subscriptions", "1000"),
  ];
  const packetBytes = now.max_packet_size;
  const connections = [
    duration("idle_timeout", "Idle Timeout", spanMs(String(now.idle_timeout))),
    limit("max_packet_size", "Max Packet Size", typeof packetBytes === "number" ? exactSize(packetBytes) : "infinity", {
      example: "1MB",
    }),
    amount("max_qos_allowed", "Max QoS"),
    amount("receive_maximum", "Receive Maximum"),
    amount("max_clientid_len", "Max Client ID Length"),
    amount("max_topic_alias", "Max Topic Alias"),
    bound("server_keepalive", "Server Keep Alive in Seconds", "60"),
    amount("keepalive_multiplier", "Keep Alive Multiplier"),
  ];
  return {
    groups: [
      group(
        "Subscriptions",
        "What clients may subscribe to.",
        nodesOf(shared, strategy),
        when(strategy, () => strategy.read() === "sticky", pick.node),
        nodesOf(...features),
      ),
      group("Sessions", "What the broker keeps for each client.", nodesOf(...sessions)),
      group("Connections", "These reach clients as they next connect.", nodesOf(...connections)),
    ],
    changes: () => changesOf([shared, strategy, pick, ...features, ...sessions, ...connections]),
  };
}

/**
 * @param {QueueSettings} now
 * @returns {Panel}
 */
function queuePanel(now) {
  const general = [
    toggle("enable", "Enable Queues", now.enable, {
      hint: "MQTT reads $queue/ as a queue. Turning it off takes mq.enable = false in the configuration file.",
      attributes: { disabled: now.enable },
    }),
    number("max_queue_count", "Max Queue Count", now.max_queue_count),
    duration("gc_interval", "GC Interval", spanMs(now.gc_interval)),
    duration(
      "regular_queue_retention_period",
      "Regular Queue Retention Period",
      spanMs(now.regular_queue_retention_period),
      { hint: "Not for queues made over AMQP or RESP." },
    ),
    duration("find_queue_retry_interval", "Find Queue Retry Interval", spanMs(now.find_queue_retry_interval)),
    duration("unload_after", "Unload After", now.unload_after === "infinity" ? "infinity" : spanMs(now.unload_after), {
      none: "never",
      hint: "A queue that is unused for this long leaves memory until it is needed.",
    }),
    choice(
      "queue_expiry",
      "Queue Expiry",
      { when_unused: "When unused", when_empty: "When unused and empty" },
      now.queue_expiry,
      { hint: "For queues that were declared with an expiry." },
    ),
  ];
  const template = now.auto_create.regular || now.auto_create.lastvalue;
  const creates = toggle("auto_create", "Enable Auto Create Queue", template !== false);
  const kinds = { lastvalue: "Last Value Semantics Queue", regular: "Regular Queue" };
  const kind = choice("kind", "Auto Create Queue Type", kinds, now.auto_create.regular ? "regular" : "lastvalue");
  const { key, dispatch, retention, limits } = basicFields(template || DEFAULT_FIELDS);
  const isLastValue = () => kind.read() === "lastvalue";
  key.node.classList.add("wide");
  function changes() {
    const changed = changesOf(general);
    if ([creates, kind, key, dispatch, retention, ...limits].some((field) => field.isChanged())) {
      // The template's other fields, which only the file or the API can set, are kept.
      const fields = {
        ...template,
        ...valuesOf([dispatch, retention]),
        limits: valuesOf(limits),
        key_expression: isLastValue() ? key.read() : undefined,
      };
      changed.auto_create = { regular: false, lastvalue: false, ...(creates.read() && { [kind.read()]: fields }) };
    }
    return changed;
  }
  return {
    groups: [
      group("Queues", "For all queues, in every virtual host.", nodesOf(...general)),
      group(
        "Auto Create",
        "What a subscription to $queue/<name>/<topic_filter> makes when the queue is missing.",
        creates.node,
        when(
          creates,
          creates.read,
          kind.node,
          when(kind, isLastValue, key.node),
          nodesOf(dispatch, retention, ...limits),
        ),
      ),
    ],
    changes,
  };
}

/**
 * @param {"mq" | "mqtt"} section
 * @param {boolean} mayChange
 */
function settingsForm(section, mayChange) {
  const route = section === "mq" ? "v5/queues/config" : "v5/configs/mqtt";
  const host = h("div", "stack", h("section", "card", h("p", "loading", "Loading…")));
  async function load() {
    const panel = section === "mq" ? queuePanel(await get(route)) : mqttPanel(await get(route));
    const footer = mayChange && [
      h("span", "muted", "A change holds on every node at once, and overrides the configuration file."),
      h("div", "actions", button("Reset", load), submitButton("Save Changes")),
    ];
    const fields = form(h("fieldset", { disabled: !mayChange }, panel.groups), footer, async () => {
      const body = panel.changes();
      const reviewed = () => review("Save", "settings", { body: { [section]: body } });
      await saveChanges("the settings", body, reviewed, () => request("PUT", route, { body }));
      await load();
      /** @type {HTMLElement | null} */ (host.querySelector("[type=submit]"))?.focus();
    });
    host.replaceChildren(...(await settingsWarnings(`${section}.`)), h("section", "card settings", fields));
  }
  load().catch((error) => host.replaceChildren(notice("danger", messageOf(error))));
  return host;
}

/** @param {View} view */
export function settingsPage({ path, vhost, me, mayChange }) {
  const isQueues = path[0] === "queues";
  const section = isQueues ? "mq" : "mqtt";
  const key = JSON.stringify([me.name, me.role, section]);
  const left = drafts.get(key);
  const host = left && hasInput(left) ? left : settingsForm(section, mayChange);
  drafts.set(key, host);
  if (host === left && !host.querySelector(":scope > .info")) {
    host.prepend(notice("info", "These changes are not saved yet", "Reset shows the settings that are in force."));
  }
  return [
    heading("MQTT Settings", "No restart is needed."),
    tabs([
      ["General", href(vhost, "settings"), !isQueues],
      ["Queues", href(vhost, "settings", "queues"), isQueues],
    ]),
    host,
  ];
}
