// Streams and their groups, order by key, de-duplication and delayed messages.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";

import { eventually } from "./harness.js";
import { story } from "./story.js";

story("a stream is browsed from a time, and a group is made and moved", { refusals: [400] }, async (operator, triq) => {
  await operator.go("Streams");
  await operator.see("No streams yet");
  await operator.press("Create");
  await operator.fill({ Name: "events", "Topic Filter": "e/#", "Key Expression": "no(" });
  await operator.pressInDialog("Create");
  await eventually(async () => Boolean(await operator.errorOf("Key Expression")), true);
  await operator.finish("Create", { "Key Expression": "message.topic", "Set Max Length": true, "Max Length": "5" });
  await triq.publish("e/1", "a", "b", "c");
  // The field for a time goes by whole seconds.
  const between = new Date(Math.ceil((Date.now() + 1) / 1000) * 1000);
  await sleep(between - Date.now() + 20);
  await triq.publish("e/<b>2</b>", "d", "e");
  await eventually(() => operator.rows([0, 2, 3, 5]), [["events", "No", "5 messages", "5"]]);

  await operator.follow("events");
  const payloads = async () => (await operator.rows([5], "Messages")).join("");
  await eventually(payloads, "abcde");
  await operator.press("Browse From…");
  const local = new Date(between - between.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
  await operator.finish("Browse", { "Start At": "A time", Time: local.replace(/:00$/, "") });
  await eventually(payloads, "de");
  assert.deepEqual((await operator.rows([0, 4], "Messages"))[0], ["3", "e/<b>2</b>"]);

  await operator.press("Create Group");
  await operator.finish("Create", { Name: "audit", "Order Key": "message.topic" });
  const groups = () => operator.rows([0, 1, 2, 6], "Groups");
  await operator.see("Retention is about to overtake audit");
  await triq.publish("e/1", "f");
  await eventually(groups, [["audit", "100%", "5", "1"]]);
  await operator.press("Move audit");
  await operator.finish("Move", { "Move To": "An offset", Offset: "4" });
  await eventually(groups, [["audit", "40%", "2", "1"]]);

  await operator.follow("audit");
  await eventually(() => operator.rows([3], "Messages"), [["e"], ["f"]]);
  await operator.press("Edit");
  await operator.finish("Save Changes", { "Dispatch Strategy": "Least Inflight Subscriber" });
  await operator.see("Least Inflight Subscriber");
  await operator.follow("events");
  await operator.press("Delete audit");
  await operator.finish("Delete");
  await operator.see("No groups");
  await operator.press("Edit");
  await operator.finish("Save Changes", { "Drop Duplicates": true });
  await operator.see("Within 5 minutes");
  await operator.page.goto(`${triq.url}/#/queues/events`);
  await operator.see("← All streams");
  await operator.press("Delete");
  await operator.finish("Delete");
  await operator.see("No streams yet");
});

story("a queue shows its keys and duplicates, and its delayed messages are managed", {}, async (operator, triq) => {
  await operator.go("Queues");
  await operator.press("Create");
  await operator.finish("Create", {
    Name: "jobs",
    "Topic Filter": "j/#",
    "Last Value Semantics": false,
    "Order Key": "message.topic",
    "Drop Duplicates": true,
    "De-duplication Key": "message.payload",
  });
  await triq.publish("j/stuck", "1", "2", "2");
  await triq.publish("j/busy", "3", "4", "5");
  const worker = await triq.mqtt("worker", { properties: { receiveMaximum: 1 }, customHandleAcks: () => {} });
  await worker.subscribeAsync("$queue/jobs", { qos: 1 });
  const properties = { user_properties: { "x-opt-delivery-delay": "3600000" } };
  for (const name of ["soon", "never"]) {
    await triq.api("POST", "v5/publish", { topic: `j/${name}`, payload: name, properties });
  }

  await operator.follow("jobs");
  await eventually(async () => (await operator.rows([0, 1], "Busiest Keys"))[0], ["j/busy", "3"]);
  await eventually(async () => (await operator.rows([0], "Longest-Blocked Keys"))[0], ["j/stuck"]);
  await eventually(() => operator.rows([2], "Delayed Messages"), [["soon"], ["never"]]);
  await operator.press("Cancel j/never");
  await operator.finish("Discard");
  await operator.press("Send Now j/soon");
  await operator.see("No delayed messages");
  await eventually(async () => (await operator.rows([3], "Messages")).at(-1), ["soon"]);
  assert.equal(Object.fromEntries(await operator.rows([0, 2], "Where Messages Went")).Duplicate, "1");
});

story("messages under $delayed/ are cancelled and sent", {}, async (operator, triq) => {
  const listener = await triq.mqtt("listener");
  await listener.subscribeAsync("t/#", { qos: 1 });
  await triq.publish("$delayed/3600/t/never", "never");
  await triq.publish("$delayed/7200/t/soon", "soon");
  await operator.go("Delayed Messages");
  await eventually(() => operator.rows([1]), [["t/never"], ["t/soon"]]);
  await operator.press("Cancel t/never");
  await operator.finish("Discard");
  await operator.press("Send Now t/soon");
  await eventually(() => listener.received, ["soon"]);
  await operator.press("Refresh");
  await operator.see("No delayed messages");
});
