// The dashboard shows what is in force, and asks before it loses messages or stores what cannot work.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

const depthOf = async (triq, name) => (await triq.api("GET", `v5/queue/${name}`)).depth;

/** Presses a form's button, and answers the question that follows, which must say `expected`. */
async function answer(operator, button, expected, reply) {
  await operator.page.getByRole("button", { name: button, exact: true }).last().click();
  const question = operator.page.getByRole("dialog", { name: /^Before You/ });
  assert.match(await question.innerText(), expected);
  await question.getByRole("button", { name: reply, exact: true }).click();
  await question.waitFor({ state: "detached" });
}

story(
  "the value in force is shown with its source, and an edit says what it does",
  { refusals: [400] },
  async (operator, triq) => {
    await triq.createQueue("plain", { data_retention_period: "infinity" });
    await triq.api("PUT", "queues/%2F/jobs", { arguments: { "x-delivery-limit": 2, "x-message-ttl": 3_600_000 } });
    await triq.api("PUT", "policies/%2F/cap", { pattern: "^jobs$", definition: { "max-length": 7 } });
    await triq.publish("$queue/jobs", "a", "b", "c", "d", "e");
    await operator.go("Queues");
    await operator.page.getByRole("row", { name: /^jobs.*1 hour/ }).waitFor();
    await operator.page.getByRole("row", { name: /^plain.*7 days/ }).waitFor();
    await operator.press("Edit plain");
    await operator.see("In force: 7 days, from the setting mq.regular_queue_retention_period.");
    await operator.finish("Save Changes");
    await operator.see("Nothing was changed");

    await operator.follow("jobs");
    const rules = await operator.page.getByRole("region", { name: "Rules" }).innerText();
    assert.match(rules, /1 hour\s+From the argument x-message-ttl[^]*7 messages\s+From the policy cap/);
    const edit = async (length) => {
      await operator.press("Edit");
      await operator.page.getByText("Length limits, retries and dead letters").click();
      await operator.fill({ "Set Max Length": true, "Max Length": length });
    };
    await edit("10,000");
    await operator.see("In force: 3, from the argument x-delivery-limit.");
    await answer(operator, "Save Changes", /does not hold, because the policy cap decides/, "Save Anyway");
    await operator.see("No effect: the rules in force for jobs are as they were");
    assert.equal((await triq.api("GET", "v5/queue/jobs")).max_length, 10_000);

    await edit("ten");
    await operator.pressInDialog("Save Changes");
    await eventually(() => operator.errorOf("Max Length"), 'Must be a whole number of 0 or more, not "ten"');
    await operator.fill({ "Max Length": "2" });
    await answer(operator, "Save Changes", /removes 3 waiting messages/, "Cancel");
    assert.deepEqual([await operator.field("Max Length").inputValue(), await depthOf(triq, "jobs")], ["2", 5]);
    await answer(operator, "Save Changes", /removes 3 waiting messages/, "Save Anyway");
    await operator.see("Saved jobs");
    await eventually(() => depthOf(triq, "jobs"), 2);
  },
);

story("a policy, a stream's limit and a setting say what they would remove", {}, async (operator, triq) => {
  await triq.createQueue("pay.eu", { max_deliveries: 1 });
  await triq.api("POST", "v5/streams", { name: "log", topic_filter: "t", is_lastvalue: false });
  await triq.publish("$queue/pay.eu", "a", "b", "c", "d", "e");
  await triq.publish("t", "a", "b", "c");
  await triq.api("POST", "queues/%2F/pay.eu/get", { count: 2, ackmode: "reject_requeue_false" });
  await eventually(async () => (await triq.api("GET", "v5/queues?like_name=dlq")).data[0]?.depth, 2);

  await operator.go("Policies");
  await operator.press("Create");
  await operator.fill({ Name: "cap", Pattern: "^pay\\.", Definition: '{"max-length": 1}' });
  const matches = operator.page.getByRole("status", { name: "Matching queues" });
  await matches.getByText("It matches 2 queues.").waitFor();
  assert.deepEqual(await matches.locator("code").allInnerTexts(), ["pay.eu::mq:dlq", "pay.eu"]);
  await answer(operator, "Create", /removes 3 waiting messages[^]*also limits pay\.eu::mq:dlq/, "Create Anyway");
  await operator.see("Saved cap");
  await eventually(async () => (await triq.api("GET", "v5/queue/pay.eu")).stats.dead_letters_lost, 3);
  await operator.go("Queues", "pay.eu");
  await operator.see("3 dead letters lost so far");

  await operator.go("Streams");
  await operator.press("Edit log");
  await operator.fill({ "Set Max Length": true, "Max Length": "1" });
  await answer(operator, "Save Changes", /removes 2 waiting messages/, "Cancel");
  await operator.finish("Cancel");

  await operator.go("MQTT Settings", "Queues");
  await operator.fill({
    "Regular Queue Retention Period": "1",
    "Unit of Regular Queue Retention Period": "milliseconds",
  });
  await answer(operator, "Save Changes", /removes 1 waiting message[^]*pay\.eu/, "Cancel");
  assert.equal(await depthOf(triq, "pay.eu"), 1);
});

story("what cannot work is named, and a publish says what it did", {}, async (operator, triq) => {
  await operator.go("Queues");
  await operator.press("Create");
  await operator.page.getByText("Length limits, retries and dead letters").click();
  await operator.fill({
    Name: " latest ",
    "Topic Filter": "t/1 ",
    "Queue Key Expression": "message.clientid",
    "Send Dead Letters to an Exchange": true,
    "Dead-Letter Exchange": "typo",
  });
  await answer(operator, "Create", /No message has message\.clientid[^]*no exchange "typo"/, "Create Anyway");
  await operator.follow("latest");
  await operator.see('Dead letters are lost: there is no exchange "typo".');
  assert.equal((await triq.api("GET", "v5/queue/latest")).topic_filter, "t/1");

  await triq.api("POST", "v5/publish", { topic: "kept", payload: "old", retain: true });
  await operator.go("Retained Messages");
  await operator.press("Publish");
  await operator.fill({ Topic: "t/1", Payload: "m", Retain: false });
  await operator.pressInDialog("Publish");
  await operator.dialog.getByText("latest discarded it for want of a key.").waitFor();
  await operator.finish("Publish", { Topic: "kept", Payload: "", Retain: true });
  await operator.see("The empty payload cleared the topic's retained message.");

  await operator.go("Auto Subscribe");
  await operator.press("Add");
  await operator.fill({ Topic: "$exclusive/a" });
  await answer(operator, "Add", /cannot work: exclusive subscriptions are off/, "Add Anyway");
  await operator.page.getByRole("main").getByText("The auto-subscribe rule $exclusive/a cannot work").waitFor();
});

story(
  "a form's input outlasts another tab and the end of a sign-in",
  { env: { TRIQ_ADMIN__PASSWORD: "a long password" }, refusals: [401] },
  async (operator, triq) => {
    await operator.fill({ Username: "admin", Password: "a long password" });
    await operator.press("Sign In");
    await operator.go("MQTT Settings");
    await operator.fill({ "Max Inflight": "77" });
    await operator.follow("Queues");
    await operator.follow("General");
    await operator.see("These changes are not saved yet");
    assert.equal(await operator.field("Max Inflight").inputValue(), "77");
    await operator.press("Reset");
    await eventually(() => operator.field("Max Inflight").inputValue(), "1024");

    await operator.go("Queues");
    await operator.press("Create");
    await operator.fill({ Name: "typed" });
    const token = await operator.page.evaluate(() => sessionStorage.getItem("triq-token"));
    await fetch(`${triq.url}/api/v5/logout`, { method: "POST", headers: { authorization: `Bearer ${token}` } });
    await operator.fill({ Password: "a long password" });
    await operator.press("Sign In");
    await operator.page.getByRole("dialog", { name: "Sign In Again" }).waitFor({ state: "detached" });
    await operator.finish("Create");
    assert.equal(await depthOf(triq, "typed"), 0);
  },
);

story("an edit does not lock out the client that declared the queue", {}, async (operator, triq) => {
  // This route compares a declaration just as queue.declare does.
  const declare = (length, exchange) =>
    triq.api("PUT", "queues/%2F/jobs", {
      durable: true,
      arguments: { "x-max-length": length, "x-dead-letter-exchange": exchange },
    });
  await triq.createQueue("dead");
  await triq.api("POST", "bindings/%2F/e/amq.fanout/q/dead", {});
  await declare(5, "amq.direct");
  await operator.go("Queues", "jobs");
  await operator.press("Edit");
  await operator.page.getByText("Length limits, retries and dead letters").click();
  await operator.finish("Save Changes", { "Max Length": "9", "Dead-Letter Exchange": "amq.fanout" });

  await declare(5, "amq.direct");
  await assert.rejects(declare(7, "amq.direct"), /inequivalent arg/);
  const { max_length, dead_letter_exchange } = await triq.api("GET", "v5/queue/jobs");
  assert.deepEqual([max_length, dead_letter_exchange], [9, "amq.fanout"]);
});

story("a redrive replaces no newer value, and pushes nothing out of a full queue", {}, async (operator, triq) => {
  for (const [name, rules, dead, good, told, kept] of [
    ["latest", { is_lastvalue: true }, ["stale"], ["fresh"], "Redrove 0 messages, leaving 1", ["fresh"]],
    ["short", { max_length: 3 }, ["d1", "d2"], ["g1", "g2"], "Redrove 1 message, leaving 1", ["g1", "g2", "d1"]],
  ]) {
    await triq.createQueue(name, { max_deliveries: 1, ...rules });
    await triq.publish(`$queue/${name}`, ...dead);
    await triq.api("POST", `queues/%2F/${name}/get`, { count: dead.length, ackmode: "reject_requeue_false" });
    await eventually(async () => (await triq.api("GET", `v5/queues?search=${name}::`)).data[0]?.depth, dead.length);
    await triq.publish(`$queue/${name}`, ...good);

    await operator.go("Queues", `${name}::mq:dlq`);
    await operator.press("Redrive");
    await operator.finish("Redrive");
    await operator.see(told);
    await eventually(() => depthOf(triq, name), kept.length);
    await operator.go("Queues", name);
    await eventually(async () => (await operator.rows([3], "Messages")).flat(), kept);
  }
});

story(
  "a queue that only delays its messages is not stalled, and what it passes on is no dead letter",
  { env: { TRIQ_MONITORING__STALLED_AFTER: "1ms" } },
  async (operator, triq) => {
    await triq.createQueue("tasks");
    for (const ttl of [3_600_000, 1]) {
      const onward = { "x-message-ttl": ttl, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "tasks" };
      await triq.api("PUT", `queues/%2F/delay-${ttl}`, { durable: true, arguments: onward });
      await triq.publish(`$queue/delay-${ttl}`, "task");
    }
    await eventually(() => operator.rows([0, 2], "Needs Attention"), [["tasks", "1"]]);
    await operator.see("2 in 2 queues");
    await operator.see("No dead letters");
  },
);

story("a subscription made at the queue limit works once the limit is raised", {}, async (operator, triq) => {
  await triq.api("PUT", "v5/queues/config", { max_queue_count: 0, find_queue_retry_interval: "50ms" });
  const worker = await triq.mqtt("worker");
  await worker.subscribeAsync("$queue/late/t", { qos: 1 });
  await operator.go("Queues");
  await operator.see("No queues");
  await operator.follow("Settings");
  await operator.saveSettings({ "Max Queue Count": "1" });
  await operator.go("Queues", "late");
  await eventually(() => operator.rows([1], "Consumers"), [["worker"]]);
  await triq.publish("t", "m");
  await eventually(() => worker.received, ["m"]);
});
