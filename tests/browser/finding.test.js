// What the lists tell of messages, clients, exchanges and virtual hosts.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

const times = (count, text) => Array.from({ length: count }, (_, number) => `${text}${number}`);
const STUCK = { properties: { receiveMaximum: 1 }, customHandleAcks: () => {} };

story("a message shows its key and holder, and a dead letter out of view is redriven", {}, async (operator, triq) => {
  await triq.createQueue("parked", { topic_filter: "p/#", order_key: "message.topic" });
  await triq.createQueue("jobs", { dead_letter_exchange: "", dead_letter_routing_key: "parked" });
  await (await triq.mqtt("worker", STUCK)).subscribeAsync("$queue/parked", { qos: 1 });
  await triq.publish("p/a", "first");
  await triq.publish("p/b", ...times(11, "m"));
  await triq.publish("$queue/jobs", "failed");
  await triq.api("POST", "queues/%2F/jobs/get", { ackmode: "reject_requeue_false" });
  await eventually(async () => (await triq.api("GET", "v5/queue/parked")).depth, 13);

  await operator.go("Queues", "parked");
  await eventually(
    async () => (await operator.rows([3, 5, 6, 7], "Messages")).slice(0, 2),
    [
      ["first", "0", "Held by worker", "p/a"],
      ["m0", "0", "Ready", "p/b"],
    ],
  );
  assert.ok(!(await operator.rows([3], "Messages")).flat().includes("failed"));
  await operator.press("Redrive");
  await operator.finish("Redrive");
  await eventually(async () => (await triq.api("GET", "v5/queue/jobs")).depth, 1);
  await operator.follow("worker");
  await eventually(() => operator.rows([1, 2, 3], "Consumes"), [["parked", "Consuming", "1"]]);
});

story(
  "clients are found by name, protocol and state, with what they consume and have lost",
  { env: { TRIQ_MQTT__MAX_MQUEUE_LEN: "200" } },
  async (operator, triq) => {
    const away = await triq.mqtt("Away", { clean: false, properties: { sessionExpiryInterval: 600 } });
    await away.subscribeAsync("$share/g/work", { qos: 1 });
    await away.endAsync();
    await (await triq.mqtt("slow", STUCK)).subscribeAsync("news", { qos: 1 });
    await triq.publish("work", ...times(137, "w"));
    await triq.publish("news", "held");
    await eventually(async () => (await triq.api("GET", "v5/clients/slow")).inflight_cnt, 1);
    await triq.publish("news", ...times(590, "n"));
    await triq.createQueue("mail");
    const resp = await triq.resp();
    await resp.send(["CLIENT", "SETNAME", "Mailer-1"], ["RPOP", "mail"]);
    resp.write(["PSUBSCRIBE", "alerts.*"]);

    await operator.go("Clients");
    await operator.see("2 connections");
    await operator.choose("RESP");
    await eventually(() => operator.rows([0, 1]), [["RESP", "Mailer-1"]]);
    await operator.choose("All");
    await operator.search(" mailer ");
    await operator.see("1 connection");
    await operator.follow("Mailer-1");
    await eventually(
      () => operator.rows([0, 1, 2], "Consumes"),
      [
        ["Queue", "mail", "Has taken from it"],
        ["Pattern", "alerts.*", "Subscribed"],
      ],
    );

    await operator.go("Clients", "MQTT Sessions");
    await operator.choose("Waiting");
    await eventually(
      () => operator.rows([0, 5, 6]),
      [
        ["slow", "200", "390"],
        ["Away", "137", "0"],
      ],
    );
    await operator.choose("Offline");
    await eventually(() => operator.rows([0, 1]), [["Away", "Offline"]]);
    await operator.see("137 shared");
  },
);

story("long names and topics are told apart, and leave the buttons in view", {}, async (operator, triq) => {
  const { page } = operator;
  const [names, topics] = [times(2, "q".repeat(250)), times(2, `plant/${"x".repeat(3000)}/`)];
  for (const [at, name] of names.entries()) {
    await triq.createQueue(name, { topic_filter: topics[at] });
    await triq.api("POST", "v5/publish", { topic: topics[at], payload: "m", retain: true });
    await triq.api("PUT", `exchanges/%2F/${name}`, { type: "fanout" });
    await triq.mqtt(name, { username: name });
  }
  await page.setViewportSize({ width: 1024, height: 768 });
  for (const entry of ["Queues", "Exchanges", "Clients", "Retained Messages"]) {
    await operator.go(entry);
    await operator.search(entry === "Retained Messages" ? " PLANT/x" : "QQQ");
    await eventually(async () => (await operator.rows([0])).length, 2);
    const seen = await page.locator("tbody tr").evaluateAll((rows) =>
      rows.map((row) => {
        const [name, button] = [row.querySelector(".name"), row.querySelector("button:last-child")];
        return [
          name.innerText.at(-1),
          name.scrollWidth <= name.clientWidth,
          button.getBoundingClientRect().right <= innerWidth,
        ];
      }),
    );
    assert.deepEqual(
      seen,
      [
        ["0", true, true],
        ["1", true, true],
      ],
      entry,
    );
  }
  await operator.search("plant/+/1");
  await operator.see("1 message");

  await page.setViewportSize({ width: 1280, height: 768 });
  await operator.go("Queues");
  await operator.see("2 queues");
  const hiddenWidth = () => page.locator(".table").evaluate((table) => table.scrollWidth - table.clientWidth);
  assert.equal(await hiddenWidth(), 0, "the counts are in view too");

  for (const [priority, name] of ["other", ...names].entries()) {
    await triq.api("PUT", `policies/%2F/${name}`, { pattern: "x", priority, definition: { "max-length": 9 } });
  }
  await operator.go("Policies");
  await operator.choose("Priority");
  await operator.search(" QQQ");
  await eventually(() => operator.rows([0]), [[names[1]], [names[0]]]);
  await operator.see("2 policies");
});

story("a name that a client has given a stray space is shown in quotation marks", {}, async (operator, triq) => {
  for (const name of ["jobs", "jobs%20"]) await triq.api("PUT", `queues/%2F/${name}`, { durable: true });
  await operator.go("Queues");
  const shown = () =>
    operator.page
      .locator("td .name")
      .evaluateAll((names) => names.map((name) => [name.innerText, getComputedStyle(name, "::after").content]));
  await eventually(shown, [
    ["jobs", "none"],
    ["jobs ", '"”" / ""'],
  ]);
});

story("an exchange is created, bound, unbound and deleted", { refusals: [404] }, async (operator, triq) => {
  const send = (routing_key) =>
    triq.api("POST", "exchanges/%2F/shop%2Fevents/publish", { routing_key, payload: "m", properties: {} });
  await triq.createQueue("eu");
  await operator.go("Exchanges");
  await operator.press("Create");
  await operator.finish("Create", { Name: "shop/events", Type: "Topic" });
  await operator.follow("shop/events");
  await operator.press("Bind");
  await operator.fill({ Queue: "ue", "Routing Key": "eu.#" });
  await operator.pressInDialog("Bind");
  await operator.dialog.getByRole("alert").waitFor();
  await operator.finish("Bind", { Queue: "eu" });
  await operator.press("Bind");
  await operator.finish("Bind", { To: "An exchange", Exchange: "amq.headers" });
  assert.equal((await send("eu.fr")).routed, true);
  await eventually(
    () => operator.rows([0, 1, 2], "Bindings"),
    [
      ["eu", "eu.#", "1"],
      ["amq.headers", "–", "–"],
    ],
  );
  await operator.press("Unbind eu from shop/events by eu.#");
  await operator.finish("Unbind");
  assert.equal((await send("eu.fr")).routed, false);

  await operator.follow("amq.headers");
  await eventually(() => operator.rows([0], "Incoming Bindings"), [["shop/events"]]);
  await operator.press("Bind");
  await operator.finish("Bind", { Queue: "eu", Headers: "x-match: any\n at : 10:30\n" });
  const [binding] = await triq.api("GET", "exchanges/%2F/amq.headers/bindings/source");
  assert.deepEqual(binding.arguments, { "x-match": "any", at: "10:30" });
  await operator.go("Exchanges");
  await operator.search("SHOP");
  await eventually(() => operator.rows([0, 1, 4, 5, 6]), [["shop/events", "Topic", "1", "2", "1"]]);
  await operator.press("Delete shop/events");
  await operator.see("and its 1 binding?");
  await operator.finish("Delete");
  await operator.see("No match");
});

story("a virtual host is created, limited and deleted", { refusals: [400] }, async (operator, triq) => {
  await operator.go("Virtual Hosts");
  await operator.press("Create");
  await operator.fill({ Name: "/", Description: "The shop", "Max Queues": "5" });
  await operator.pressInDialog("Create");
  await eventually(() => operator.errorOf("Name"), "Virtual host already exists");
  await operator.finish("Create", { Name: "shop" });
  await triq.api("PUT", "queues/shop/orders", { durable: true });
  await triq.api("POST", "v5/publish?vhost=shop", { topic: "$queue/orders", payload: "m", qos: 1 });
  const shop = async () => (await operator.rows([0, 1, 2, 3, 6]))[1];
  await eventually(shop, ["shop", "The shop", "1 of 5", "1", "0"]);
  assert.deepEqual(await operator.field("Virtual host").locator("option").allTextContents(), ["/", "shop"]);

  await operator.press("Edit shop");
  await triq.api("PUT", "vhosts/shop", { description: "Changed meanwhile" });
  await operator.finish("Save Changes", { "Max Queues": "", "Max Connections": "9" });
  await eventually(shop, ["shop", "Changed meanwhile", "1", "1", "0 of 9"]);
  await operator.press("Delete shop");
  await operator.see("This deletes 1 queue with 1 message");
  await operator.finish("Delete", { Name: "shop" });
  await eventually(() => operator.rows([0]), [["/"]]);
});
