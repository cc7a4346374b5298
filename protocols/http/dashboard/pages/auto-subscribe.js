// The subscriptions that every MQTT client gets when it connects.

import { get, request } from "../api.js";
import { h } from "../dom.js";
import { choice, nodesOf, text, toggle } from "../fields.js";
import { confirmThen, openDialog } from "../forms.js";
import { button, empty, heading, live, rowAction, table, toast } from "../widgets.js";
import { QOS } from "./publish.js";
import { review } from "./review.js";
import { settingsWarnings } from "./rules.js";

/** @import { SubscriptionRule, View } from "../types.js" */

const ROUTE = "v5/mqtt/auto_subscribe";
/** @type {Record<number, string>} */
const RETAIN_HANDLING = { 0: "Send retained messages", 1: "Only to a new subscription", 2: "Do not send them" };

/**
 * The API replaces the whole list, so this starts from the latest.
 * @param {SubscriptionRule | null} old
 * @param {SubscriptionRule | null} next
 */
async function replaceRule(old, next) {
  /** @type {SubscriptionRule[]} */
  const rules = await get(ROUTE);
  if (next && next.topic !== old?.topic && rules.some((rule) => rule.topic === next.topic))
    throw new Error("topic: it has a rule already");
  const at = rules.findIndex((rule) => rule.topic === old?.topic);
  const topics = rules.toSpliced(at < 0 ? rules.length : at, 1, ...(next ? [next] : []));
  if (next) await review(old ? "Save" : "Add", "settings", { body: { auto_subscribe: { topics } } });
  await request("PUT", ROUTE, { body: topics });
}

/**
 * @param {SubscriptionRule | null} rule `null` for a new one.
 * @param {() => unknown} done
 */
function openRule(rule, done) {
  const topic = text("topic", "Topic", rule?.topic ?? "", {
    hint: "It may hold ${clientid}, ${username}, ${host} and ${port}.",
    attributes: { required: true, class: "mono", placeholder: "devices/${clientid}/commands" },
  });
  topic.node.classList.add("wide");
  const qos = choice("qos", "QoS", QOS, String(rule?.qos ?? 0));
  const rh = choice("rh", "Retain Handling", RETAIN_HANDLING, String(rule?.rh ?? 0));
  const nl = toggle("nl", "No Local", rule?.nl === 1, { hint: "A client does not get its own messages." });
  const rap = toggle("rap", "Retain as Published", rule?.rap === 1, { hint: "Messages keep their retain flag." });
  openDialog(rule ? "Edit Rule" : "Add Rule", h("div", "fields", nodesOf(topic, qos, rh, nl, rap)), {
    label: rule ? "Save Changes" : "Add",
    async run() {
      if (![topic, qos, rh, nl, rap].some((field) => field.isChanged())) return toast("Nothing was changed");
      await replaceRule(rule, {
        topic: topic.read(),
        qos: Number(qos.read()),
        rh: Number(rh.read()),
        nl: Number(nl.read()),
        rap: Number(rap.read()),
      });
      toast("Saved the rule. Clients get it as they next connect");
      done();
    },
  });
}

/** @param {View} view */
export function autoSubscribePage({ signal, mayChange }) {
  /** @param {SubscriptionRule} rule */
  function actions(rule) {
    const question = [
      "Delete the rule for ",
      h("strong", "", rule.topic),
      "? Clients keep the subscriptions that they have.",
    ];
    const remove = () => confirmThen("Delete", "Rule", question, () => replaceRule(rule, null).then(list.refresh));
    return [rowAction("Edit", rule.topic, () => openRule(rule, list.refresh)), rowAction("Delete", rule.topic, remove)];
  }
  /** @type {ReturnType<typeof live>} */
  const list = live(signal, async () => [
    h("div", "stack", await settingsWarnings("auto_subscribe.")),
    h(
      "section",
      "card",
      table(
        /** @type {SubscriptionRule[]} */ (await get(ROUTE)),
        [
          ["Topic", ({ topic }) => h("span", { class: "name", title: topic }, topic)],
          ["QoS", ({ qos }) => qos],
          ["No Local", ({ nl }) => (nl ? "Yes" : "No")],
          ["Retain as Published", ({ rap }) => (rap ? "Yes" : "No")],
          ["Retain Handling", ({ rh }) => RETAIN_HANDLING[rh]],
          mayChange && ["Actions", actions, "actions"],
        ],
        empty("rules", "No rules", "Add one, and every MQTT client is subscribed to its topic as it connects."),
      ),
    ),
  ]);
  const add = mayChange && button("Add", () => openRule(null, list.refresh), "primary", "plus");
  return [heading("Auto Subscribe", "Automatic subscriptions for every MQTT client.", add), list.node];
}
