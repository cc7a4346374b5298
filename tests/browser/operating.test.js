// What the dashboard does beyond EMQX's guides.

import assert from "node:assert/strict";

import { Validator } from "@seriousme/openapi-schema-validator";

import { eventually } from "./harness.js";
import { story } from "./story.js";

story("a message is published, traced to its dead letter, redriven and purged", {}, async (operator, triq) => {
  await triq.createQueue("jobs", { max_deliveries: 1 });
  await operator.go("Queues", "jobs");
  await operator.press("Publish");
  await operator.finish("Publish", { Payload: "resize", Headers: "size: 10:10" });
  await eventually(() => operator.rows([3], "Messages"), [["resize"]]);
  await triq.api("POST", "queues/%2F/jobs/get", { ackmode: "reject_requeue_true" });
  const outcomes = () => operator.rows([0, 2], "Where Messages Went").then(Object.fromEntries);
  await eventually(outcomes, { Acknowledged: "0", "Still here": "0", "Delivery limit": "1" });
  await eventually(async () => (await triq.api("GET", "v5/queues?like_name=dlq")).data[0]?.depth, 1);

  await operator.follow("jobs::mq:dlq");
  await operator.see("1 dead letter waiting");
  await operator.page.getByRole("button", { name: "View" }).click();
  assert.match(await operator.dialog.innerText(), /size 10:10[^]*Delivery limit in jobs, 1 time[^]*resize/);
  await operator.page.keyboard.press("Escape");
  await operator.press("Redrive");
  await operator.finish("Redrive");
  await operator.see("Redrove 1 message");
  await operator.see("No messages");

  await operator.go("Queues", "jobs");
  await eventually(() => operator.rows([3, 5], "Messages"), [["resize", "0"]]);
  await operator.press("Purge");
  await operator.finish("Purge");
  await eventually(outcomes, { Acknowledged: "0", "Still here": "0", "Delivery limit": "1", Purged: "1" });
});

story(
  "a stall is shown with its cause and its consumer, who can be disconnected",
  { env: { TRIQ_MONITORING__STALLED_AFTER: "1ms" } },
  async (operator, triq) => {
    await triq.createQueue("stuck");
    const worker = await triq.mqtt("worker", { properties: { receiveMaximum: 2 }, customHandleAcks: () => {} });
    await worker.subscribeAsync("$queue/stuck", { qos: 1 });
    await triq.publish("$queue/stuck", ...Array.from({ length: 12 }, (_, number) => `m${number}`));

    await eventually(() => operator.rows([0, 1, 2], "Needs Attention"), [["stuck", "Not acknowledging", "12"]]);
    await operator.page.getByRole("img", { name: "Ready: 10 Unacked: 2" }).waitFor();
    await operator.page.getByRole("img", { name: /^Published: [\d.]+\/s/ }).waitFor();
    await operator.follow("stuck");
    await operator.see("acknowledge none");
    assert.deepEqual(await operator.rows([0, 1, 4, 5], "Consumers"), [["MQTT", "worker", "No room", "2"]]);
    await operator.press("Next");
    await eventually(() => operator.rows([3], "Messages"), [["m10"], ["m11"]]);

    await operator.go("Clients", "MQTT Sessions");
    await operator.press("Subscriptions of worker");
    await operator.dialog.getByText("$queue/stuck").waitFor();
    await operator.finish("Close");
    await operator.follow("Connections");
    await operator.press("Disconnect worker");
    await operator.finish("Disconnect");
    await operator.see("Nobody is connected");
    await operator.go("Queues", "stuck");
    await operator.see("Nothing is consuming this queue.");
    await operator.go("Nodes");
    await eventually(() => operator.rows([1, 7]), [["Running", "1"]]);
  },
);

story("a policy bounds the queues of its own virtual host", { refusals: [400] }, async (operator, triq) => {
  await triq.api("PUT", "vhosts/shop%2F1");
  await triq.api("PUT", "queues/shop%2F1/orders", { durable: true });
  await triq.createQueue("elsewhere");
  await operator.go("Policies");
  const left = await operator.page.waitForSelector("main");
  await operator.fill({ "Virtual host": "shop/1" });
  await left.waitForElementState("hidden");
  await operator.press("Create");
  await operator.fill({ Name: "bounded", Pattern: "(", Definition: '{"max-length": 7}' });
  await operator.pressInDialog("Create");
  await eventually(async () => Boolean(await operator.errorOf("Pattern")), true);
  await operator.fill({ Pattern: "^ord", Definition: '{"max-length": "many"}' });
  await operator.pressInDialog("Create");
  await eventually(async () => Boolean(await operator.errorOf("Definition")), true);
  await operator.finish("Create", { Definition: '{"max-length": 7}' });

  await operator.go("Queues");
  await eventually(() => operator.rows([0]), [["orders"]]);
  await operator.follow("orders");
  const rules = operator.page.getByRole("region", { name: "Rules" });
  await eventually(async () => /7 messages[^]*When full\s+Drop the oldest/.test(await rules.innerText()), true);
  await operator.follow("bounded");
  await operator.press("Delete bounded");
  await operator.finish("Delete");
  await operator.see("No policies");
});

story("markup in names and payloads stays text", {}, async (operator, triq) => {
  const markup = `<img src=x onerror=alert(1)>"'&amp;%2F?`;
  const [name, payload] = [`${markup}#</a>`, `<script>alert(2)</script>${markup}`];
  await triq.api("PUT", `queues/%2F/${encodeURIComponent(name)}`, { durable: true });
  await triq.api("PUT", `policies/%2F/${encodeURIComponent(name)}`, {
    pattern: "<img",
    definition: { "dead-letter-exchange": name },
  });
  const client = await triq.mqtt(name);
  const properties = { userProperties: { [markup]: markup }, contentType: markup };
  await client.publishAsync(`$queue/${encodeURIComponent(name)}`, payload, { qos: 1, properties });
  const showsAsText = async (text) => {
    await operator.see(text);
    assert.equal(await operator.page.locator("body script, img:not(.brand img)").count(), 0);
  };

  for (const entry of ["Clients", "Policies", "Queues"]) {
    await operator.go(entry);
    await showsAsText(name);
  }
  await operator.follow(name);
  assert.equal(await operator.page.title(), `${name} · triq`);
  await operator.page.getByRole("button", { name: "View" }).click();
  await showsAsText(payload);
  assert.equal(await operator.dialog.locator("pre").textContent(), payload);
  await operator.finish("Close");

  await operator.go("Retained Messages");
  await operator.press("Publish");
  await operator.finish("Publish", { Topic: `a/../${markup}`, Payload: payload });
  await operator.press(`View a/../${markup}`);
  await showsAsText(payload);
  await operator.finish("Close");
  await operator.press(`Delete a/../${markup}`);
  await operator.finish("Delete");
  await operator.see("No retained messages");

  await operator.go("Queues");
  await operator.press(`Delete ${name}`);
  await operator.finish("Delete");
  await showsAsText(`Deleted ${name}`);
});

story("the keyboard alone creates and finds a queue, and a refresh keeps the focus", {}, async (operator, triq) => {
  const { page } = operator;
  const focused = () => page.evaluate(() => document.activeElement.ariaLabel ?? document.activeElement.textContent);
  async function tabTo(name) {
    for (let presses = 0; presses < 30 && (await focused()) !== name; presses++) await page.keyboard.press("Tab");
    assert.equal(await focused(), name);
  }
  await operator.see("Queue Depth");
  await tabTo("Queues");
  await page.keyboard.press("Enter");
  await operator.see("No queues yet");
  await tabTo("Create");
  await page.keyboard.press("Enter");
  await operator.dialog.waitFor();
  await page.keyboard.type("typed\n");
  await triq.createQueue("other");
  await eventually(() => operator.rows([0]), [["other"], ["typed"]]);
  await page.keyboard.type("/typ");
  await eventually(() => operator.rows([0]), [["typed"]]);
  await tabTo("Edit typed");
  await triq.publish("$queue/typed", "m");
  await eventually(() => operator.rows([5]), [["1"]]);
  assert.equal(await focused(), "Edit typed");

  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  const light = await background();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await background(), light);
  await operator.press("Switch between light and dark");
  await page.reload();
  assert.equal(await background(), light);
});

story("the page forbids foreign code, and the OpenAPI document is valid", {}, async (_, triq) => {
  const policy = (await fetch(triq.url)).headers.get("content-security-policy");
  assert.match(policy, /^default-src 'none'; script-src 'self'; style-src 'self';.*frame-ancestors 'none'/);
  assert.deepEqual(await new Validator().validate(await triq.api("GET", "v5/openapi.json")), { valid: true });
});
