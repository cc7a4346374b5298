// Finding out where a message went: the sample of lost ones, live traffic, and a route with its near misses.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

const toExchange = (triq, exchange, routing_key) =>
  triq.api("POST", `exchanges/%2F/${exchange}/publish`, { routing_key, payload: "m", properties: {} });

story("lost messages are listed with address, sender and reason, and explained", {}, async (operator, triq) => {
  await triq.createQueue("orders", { topic_filter: "shop/+/orders" });
  await triq.createQueue("short", { max_length: 1 });
  await triq.createQueue("full", { max_length: 0, overflow: "reject-publish" });
  await operator.go("Trace");
  await operator.see("No lost messages");

  const till = await triq.mqtt("till-1");
  const sampled = async () => (await triq.api("GET", "v5/trace/losses")).events.length;
  await till.publishAsync("$queue/short", "old", { qos: 1 });
  await till.publishAsync("$queue/short", "new", { qos: 1 });
  await eventually(sampled, 1);
  await assert.rejects(till.publishAsync("$queue/full", "m", { qos: 1 }));
  await eventually(sampled, 2);
  await till.publishAsync("shop/eu/orders ", "m", { qos: 1 });
  await eventually(
    async () => (await operator.rows([1, 2, 3, 4, 5])).sort(),
    [
      ["Dropped", "Over the length limit", "short", "till-1", "short"],
      ["Refused", "Refused", "full", "till-1", "full"],
      ["Unrouted", "No queue or subscriber", "shop/eu/orders ", "till-1", "–"],
    ],
  );
  await operator.see("Stray space");
  await operator.choose("Refused");
  await eventually(() => operator.rows([3]), [["full"]]);
  await operator.choose("All");
  await operator.search(" SHOP/eu");
  await eventually(() => operator.rows([1]), [["Unrouted"]]);

  await operator.follow("Explain");
  await operator.see("It would go nowhere");
  assert.equal(await operator.field("Topic").inputValue(), "shop/eu/orders ");
  assert.deepEqual(await operator.rows([0, 1, 3], "Near Misses"), [
    ["Binding", "shop/+/orders", "They differ in spaces."],
  ]);
  await operator.page.goBack();
  await eventually(() => operator.rows([1]), [["Unrouted"]]);
});

story(
  "live traffic is followed by each condition, and nothing is taken",
  { refusals: [400] },
  async (operator, triq) => {
    await triq.createQueue("orders", { topic_filter: "shop/#" });
    await triq.createQueue("mail");
    await triq.api("POST", "bindings/%2F/e/amq.direct/q/mail", { routing_key: "welcome" });
    const [till, screen] = [await triq.mqtt("till"), await triq.mqtt("screen")];
    await screen.subscribeAsync("news", { qos: 1 });
    await operator.go("Trace", "Live Traffic");
    await operator.fill({ "Topic Filter": "a/#/b" });
    await operator.press("Start Trace");
    await eventually(async () => Boolean(await operator.errorOf("Topic Filter")), true);

    async function start(conditions) {
      await operator.fill({ "Topic Filter": "", Exchange: "", Queue: "", Client: "", ...conditions });
      await operator.press("Start Trace");
      await operator.see("No events yet");
    }
    for (const [conditions, expected] of [
      [{ "Topic Filter": "shop/+" }, ["Published", "shop/eu", "orders", "an order"]],
      [{ Exchange: "amq.direct" }, ["Published", "welcome", "mail", "m"]],
      [{ Queue: "orders" }, ["Published", "shop/eu", "orders", "an order"]],
      [{ Client: "screen" }, ["Delivered", "news", "screen", "a headline"]],
    ]) {
      await start(conditions);
      await till.publishAsync("shop/eu", "an order", { qos: 1 });
      await till.publishAsync("news", "a headline", { qos: 1 });
      await toExchange(triq, "amq.direct", "welcome");
      await eventually(() => operator.rows([1, 2, 4, 5], "Events"), [expected]);
    }
    assert.equal((await triq.api("GET", "v5/queue/orders")).stats.ready, 4);

    await start({ Queue: "mail" });
    await (await triq.resp()).send(["RPUSH", "mail", ...Array.from({ length: 2500 }, (_, number) => `m${number}`)]);
    await operator.see("of which these are the last 200");
    await operator.see("came too fast");
    assert.equal((await operator.rows([0], "Events")).length, 200);

    assert.equal(await operator.page.getByText("The trace has a gap").count(), 0);
    await operator.page.clock.setSystemTime(Date.now() + 60_000);
    await operator.see("The trace has a gap");

    await operator.press("Stop");
    await operator.see("Stopped");
    await assert.rejects(operator.page.waitForRequest(/v5\/trace/, { timeout: 3000 }), /Timeout/);
    await operator.page.reload();
    assert.equal(await operator.field("Queue").inputValue(), "mail");
  },
);

story("a route is explained for an address just as it is typed", { refusals: [400] }, async (operator, triq) => {
  await triq.createQueue("thumbs");
  await triq.createQueue("rest");
  await triq.api("PUT", "exchanges/%2F/jobs", { type: "direct", arguments: { "alternate-exchange": "amq.fanout" } });
  await triq.api("POST", "bindings/%2F/e/jobs/q/thumbs", { routing_key: "resize" });
  await triq.api("POST", "bindings/%2F/e/amq.fanout/q/rest", {});
  await triq.api("POST", "bindings/%2F/e/amq.match/q/thumbs", { arguments: { kind: "png" } });
  await (await triq.mqtt("screen")).subscribeAsync("news/#");
  const explain = async (values) => {
    await operator.fill(values);
    await operator.press("Explain");
  };
  const destinations = () =>
    operator.page.getByRole("region", { name: "It Would Go To" }).locator("dd").allInnerTexts();
  await operator.go("Trace", "Where Would This Go?");
  await explain({ Topic: "news/+" });
  await eventually(() => operator.errorOf("Topic"), "Must be the topic of one message, without + or #");
  await explain({ Topic: "news/eu" });
  await eventually(destinations, ["news/#"]);

  await explain({ "Publish To": "An exchange", Exchange: "jobs", "Routing Key": "resize" });
  await eventually(() => operator.rows([0, 1, 2], "On the Way"), [["jobs", "resize", "thumbs"]]);
  await explain({ "Routing Key": " resize" });
  const isMissedForItsSpace = async () => {
    await eventually(destinations, ["rest"]);
    assert.deepEqual(await operator.rows([0, 2], "On the Way"), [
      ["jobs", "amq.fanout"],
      ["amq.fanout", "rest"],
    ]);
    assert.deepEqual(await operator.rows([1, 3], "Near Misses"), [["resize", "They differ in spaces."]]);
  };
  await isMissedForItsSpace();
  await operator.page.reload();
  await isMissedForItsSpace();

  await explain({ Exchange: "Jobs" });
  await operator.see("It would be refused");
  assert.deepEqual((await operator.rows([0, 1], "Near Misses"))[0], ["Exchange", "jobs"]);
  await explain({ Exchange: "amq.match", Headers: "kind" });
  await eventually(() => operator.errorOf("Headers"), "Each line must be a name, a colon and a value");
  await explain({ Headers: "kind: png" });
  await eventually(destinations, ["thumbs"]);
  await explain({ "Publish To": "A queue, by its name", Queue: "thumb" });
  await eventually(() => operator.rows([0, 1], "Near Misses"), [["Queue", "thumbs"]]);
  assert.equal((await triq.api("GET", "v5/queue/thumbs")).depth, 0);
});

const password = "a long password";

story(
  "a viewer's trace shows only the payloads that it may peek at, and markup stays text",
  { env: { TRIQ_ADMIN__PASSWORD: password }, refusals: [401] },
  async (operator, triq) => {
    const markup = `<img src=x onerror=alert(1)>"'&amp;%2F?`;
    await triq.createQueue("open", { topic_filter: markup });
    await triq.createQueue("closed", { topic_filter: "closed" });
    await triq.api("PUT", "users/audit", { password, role: "viewer" });
    await triq.api("PUT", "v5/permissions/audit", { peek: "^open$" });
    const client = await triq.mqtt(markup, { username: "admin", password });
    const hasNoMarkup = async () => assert.equal(await operator.page.locator("main img").count(), 0);
    await operator.signIn("audit", password);
    await operator.go("Trace", "Live Traffic");
    await operator.press("Start Trace");
    await operator.see("No events yet");
    await client.publishAsync(markup, markup, { qos: 1 });
    await client.publishAsync("closed", "a secret", { qos: 1 });
    await eventually(
      () => operator.rows([2, 3, 5], "Events"),
      [
        ["closed", markup, "Not shown"],
        [markup, markup, markup],
      ],
    );
    assert.doesNotMatch(await operator.page.content(), /a secret/);
    await hasNoMarkup();

    await client.publishAsync(`${markup} `, "m", { qos: 1 });
    await operator.follow("Lost Messages");
    await eventually(() => operator.rows([3, 4]), [[`${markup} `, markup]]);
    await hasNoMarkup();
    await operator.follow("Explain");
    await eventually(() => operator.rows([1], "Near Misses"), [[markup]]);
    await hasNoMarkup();
  },
);
