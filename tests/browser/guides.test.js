// Each dashboard procedure of EMQX's guides to queues and to subscriptions, with what it must do for MQTT clients.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

const DAY_MS = 86_400_000;
const LISTED = [0, 1, 2, 3, 4];

story(
  "a queue is created with every field, listed, edited and deleted",
  { refusals: [400] },
  async (operator, triq) => {
    await operator.go("Queues");
    await operator.see("No queues yet");
    await operator.press("Create");
    assert.equal(await operator.field("Queue Key Expression").inputValue(), "message.from");
    assert.equal(await operator.field("Dispatch Strategy").inputValue(), "random");

    for (const [label, wrong, right, error] of [
      ["Name", "my queue", "my_queue", /^Must be 1 to 255 letters/],
      ["Topic Filter", "t/#/1", "t/+", /#/],
      ["Queue Key Expression", "concat(", "message.topic", /./],
    ]) {
      await operator.fill({ [label]: wrong });
      await operator.pressInDialog("Create");
      await eventually(async () => error.test((await operator.errorOf(label)) ?? ""), true);
      await operator.fill({ [label]: right });
      assert.equal(await operator.errorOf(label), null);
    }
    await operator.fill({ "Set Max Shard Message Bytes": true, "Max Shard Message Bytes": "plenty" });
    await operator.pressInDialog("Create");
    await eventually(async () => /is not a size/.test(await operator.errorOf("Max Shard Message Bytes")), true);
    await operator.page.getByText("Length limits, retries and dead letters").click();
    await triq.createQueue("failed");
    await operator.finish("Create", {
      "Dispatch Strategy": "Least Inflight Subscriber",
      "Data Retention Period": "36",
      "Unit of Data Retention Period": "hours",
      "Set Max Shard Message Count": true,
      "Max Shard Message Count": "10000",
      "Max Shard Message Bytes": "200MB",
      "Sender Headers": true,
      "Set Max Length": true,
      "Max Length": "50",
      "Set Max Length in Bytes": true,
      "Max Length in Bytes": "1KB",
      "When Full": "Refuse the new message",
      Shards: "4",
      "Set Max Deliveries": true,
      "Max Deliveries": "5",
      "Back Off Between Attempts": true,
      "First Delay": "2",
      "Send Dead Letters to an Exchange": true,
      "Dead-Letter Routing Key": "failed",
    });
    await triq.api("DELETE", "v5/queue/failed");
    const stored = async () => ({ ...(await triq.api("GET", "v5/queue/my_queue")), stats: null });
    const created = {
      name: "my_queue",
      topic_filter: "t/+",
      is_lastvalue: true,
      sender_headers: true,
      key_expression: "message.topic",
      dispatch_strategy: "least_inflight",
      data_retention_period: 1.5 * DAY_MS,
      limits: { max_shard_message_count: 10_000, max_shard_message_bytes: 200 << 20 },
      max_length: 50,
      max_length_bytes: 1024,
      overflow: "reject-publish",
      shards: 4,
      max_deliveries: 5,
      backoff: { first_delay: 2000, max_delay: 60_000 },
      dead_letter_exchange: "",
      dead_letter_routing_key: "failed",
      order_key: null,
      dedup_window: null,
      dedup_key: null,
      is_stream: false,
      group_of: null,
      depth: 0,
      stats: null,
    };
    assert.deepEqual(await stored(), created);
    await eventually(() => operator.rows(LISTED), [["my_queue", "t/+", "Least Inflight", "Yes", "36 hours"]]);

    await operator.press("Create");
    await operator.fill({ Name: "my_queue" });
    await operator.pressInDialog("Create");
    await eventually(() => operator.errorOf("Name"), "Message queue already exists");
    await operator.finish("Create", { Name: "regular", "Last Value Semantics": false });

    await operator.press("Edit my_queue");
    assert.equal(await operator.field("Max Shard Message Bytes").inputValue(), "200MB");
    assert.ok(await operator.field("Last Value Semantics").isDisabled());
    await operator.finish("Save Changes", { "Dispatch Strategy": "Round Robin", "Set Max Shard Message Count": false });
    const limits = { ...created.limits, max_shard_message_count: "infinity" };
    assert.deepEqual(await stored(), { ...created, dispatch_strategy: "round_robin", limits });

    // Enter alone does not delete it.
    await operator.press("Delete my_queue");
    await operator.dialog.waitFor();
    await operator.page.keyboard.press("Enter");
    await operator.dialog.waitFor({ state: "hidden" });
    await stored();
    await operator.press("Delete my_queue");
    await operator.finish("Delete");
    await eventually(() => operator.rows(LISTED), [["regular", "–", "Random", "No", "7 days"]]);
  },
);

story("subscriptions create last-value queues, then regular ones, then none", {}, async (operator, triq) => {
  const client = await triq.mqtt("subscriber");
  await operator.go("MQTT Settings", "Queues");
  assert.ok(await operator.field("Enable Auto Create Queue").isChecked());
  assert.equal(await operator.field("Auto Create Queue Type").inputValue(), "lastvalue");
  await operator.saveSettings({
    "Queue Key Expression": "message.topic",
    "Dispatch Strategy": "Round Robin",
    "Data Retention Period": "2",
  });
  await client.subscribeAsync("$queue/my_queue/test");
  await operator.saveSettings({
    "Auto Create Queue Type": "Regular Queue",
    "Dispatch Strategy": "Random",
    "Data Retention Period": "3",
  });
  await client.subscribeAsync("$queue/plain/a/#");
  await operator.saveSettings({ "Enable Auto Create Queue": false });
  await client.subscribeAsync("$queue/never/b");

  await operator.go("Queues");
  await eventually(
    () => operator.rows(LISTED),
    [
      ["my_queue", "test", "Round Robin", "Yes", "2 days"],
      ["plain", "a/#", "Random", "No", "3 days"],
    ],
  );
  assert.equal((await triq.api("GET", "v5/queue/my_queue")).key_expression, "message.topic");
});

story("the queue settings are reached from the list, and take effect", { refusals: [400] }, async (operator, triq) => {
  await operator.go("Queues");
  await operator.follow("Settings");
  assert.ok(
    (await operator.field("Enable Queues").isChecked()) && (await operator.field("Enable Queues").isDisabled()),
  );
  const before = await triq.api("GET", "v5/queues/config");
  await operator.fill({ "GC Interval": "0", "Queue Key Expression": "message.from" });
  await operator.press("Save Changes");
  await eventually(() => operator.errorOf("GC Interval"), "Must be at least 1ms");
  await operator.fill({ "GC Interval": "2", "Queue Key Expression": "nope(" });
  await operator.press("Save Changes");
  await eventually(async () => Boolean(await operator.errorOf("Queue Key Expression")), true);
  await operator.saveSettings({
    "Queue Key Expression": "message.from",
    "Max Queue Count": "0",
    "Regular Queue Retention Period": "1",
    "Find Queue Retry Interval": "500",
    "Unit of Find Queue Retry Interval": "milliseconds",
  });
  const changed = {
    max_queue_count: 0,
    gc_interval: "2h",
    regular_queue_retention_period: "1d",
    find_queue_retry_interval: "500ms",
  };
  assert.deepEqual(await triq.api("GET", "v5/queues/config"), { ...before, ...changed });

  await operator.go("Queues");
  await operator.press("Create");
  await operator.fill({ Name: "one_too_many" });
  await operator.pressInDialog("Create");
  await operator.see("Max queue count reached");
});

story("a group's load is balanced as it is set", {}, async (operator, triq) => {
  const members = [await triq.mqtt("sub1"), await triq.mqtt("sub2")];
  const publisher = await triq.mqtt("pub");
  for (const member of members) await member.subscribeAsync("$share/g/t", { qos: 1 });
  await operator.go("MQTT Settings");
  for (const [strategy, stored, shares] of [
    ["Sticky", "sticky", [0, 6]],
    ["Round Robin", "round_robin", [3, 3]],
    ["Hash of Topic", "hash_topic", [0, 6]],
    ["Local Priority", "local"],
    ["Random", "random"],
  ]) {
    await operator.saveSettings({ "Shared Subscription Strategy": strategy });
    assert.equal((await triq.api("GET", "v5/configs/mqtt")).shared_subscription_strategy, stored);
    if (!shares) continue;
    members.forEach((member) => (member.received = []));
    for (let sent = 0; sent < 6; sent++) await publisher.publishAsync("t", "m", { qos: 1 });
    await eventually(() => members.map((member) => member.received.length).sort(), shares);
  }
});

story("the exclusive switch lets one client have a topic", {}, async (operator, triq) => {
  const [first, second] = [await triq.mqtt("sub1"), await triq.mqtt("sub2")];
  await assert.rejects(first.subscribeAsync("$exclusive/t/1"));
  await operator.go("MQTT Settings");
  await operator.saveSettings({ "Exclusive Subscription": true });
  await first.subscribeAsync("$exclusive/t/1");
  await assert.rejects(second.subscribeAsync("$exclusive/t/1"), /Quota exceeded/);
  await second.subscribeAsync("t/1");
});

story("an auto-subscribe rule is added, edited and deleted", { refusals: [400] }, async (operator, triq) => {
  await operator.go("Auto Subscribe");
  await operator.press("Add");
  await operator.fill({ Topic: "a/${nope}" });
  await operator.pressInDialog("Add");
  await eventually(async () => /placeholders/.test(await operator.errorOf("Topic")), true);
  await operator.finish("Add", { Topic: "a/1", QoS: "1: at least once", "No Local": true });
  const subscriber = await triq.mqtt("sub");
  await eventually(async () => (await triq.api("GET", "v5/clients/sub/subscriptions")).length, 1);
  await (await triq.mqtt("pub")).publishAsync("a/1", "hello", { qos: 1 });
  await eventually(() => subscriber.received, ["hello"]);

  await operator.press("Add");
  await operator.finish("Add", { Topic: "b" });
  await operator.press("Edit a/1");
  await operator.finish("Save Changes", { Topic: "a/${clientid}", "Retain Handling": "Do not send them" });
  await operator.press("Delete b");
  await operator.finish("Delete");
  assert.deepEqual(await triq.api("GET", "v5/mqtt/auto_subscribe"), [
    { topic: "a/${clientid}", qos: 1, nl: 1, rap: 0, rh: 2 },
  ]);
});
