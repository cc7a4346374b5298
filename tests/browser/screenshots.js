// Fills a broker with traffic, and saves every page in light and dark: `node screenshots.js FOLDER [SECONDS]`.

import { once } from "node:events";
import { connect } from "node:net";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { Triq, launchBrowser, openDashboard } from "./harness.js";

const [folder, seconds = 58] = process.argv.slice(2);
const viewport = { width: 1280, height: 780 };
const password = "only for the pictures";
const account = { username: "admin", password };

async function furnish(triq) {
  await triq.createQueue("orders", { topic_filter: "shop/orders/#", max_deliveries: 3, max_length: 100_000 });
  await triq.createQueue("invoices", { topic_filter: "shop/invoices", dispatch_strategy: "round_robin" });
  await triq.createQueue("emails", { data_retention_period: "infinity", dispatch_strategy: "least_inflight" });
  await triq.createQueue("device-state", { topic_filter: "devices/+/state", is_lastvalue: true });
  await triq.publish(
    "$queue/orders",
    ...[1, 2, 3].map((id) => JSON.stringify({ id: 7300 + id, item: "coffee", count: -id })),
  );
  for (let attempt = 0; attempt < 3; attempt++) {
    await triq.api("POST", "queues/%2F/orders/get", { count: 3, ackmode: "reject_requeue_true" });
  }
  await triq.api("PUT", "policies/%2F/bounded", {
    pattern: "^(emails|invoices)$",
    definition: { "max-length": 50_000, overflow: "reject-publish" },
  });
  await triq.api("PUT", "v5/mqtt/auto_subscribe", [{ topic: "devices/${clientid}/commands", qos: 1 }]);
  await triq.api("POST", "v5/publish", { topic: "shop/status", payload: '{"open": true}', retain: true });
  await triq.api("PUT", "users/devices", { password, role: "client" });
  await triq.api("PUT", "permissions/%2F/devices", {
    configure: "",
    write: "^orders$",
    read: "",
    topics: { write: ["devices/${username}/#"], read: ["devices/${username}/commands"] },
  });
  await triq.api("POST", "v5/users", { name: "support", password, role: "viewer" });
  await triq.api("PUT", "v5/permissions/support", { read: "^emails$", peek: ".*" });
  await triq.api("POST", "v5/vhosts", { name: "staging", description: "Reset every night", max_queues: 100 });
  await triq.api("PUT", "exchanges/%2F/shop", { type: "topic", durable: true });
  await triq.api("POST", "bindings/%2F/e/shop/q/invoices", { routing_key: "invoice.#" });
  await triq.api("POST", "bindings/%2F/e/amq.topic/e/shop", { routing_key: "legacy.#" });
  await triq.createQueue(`reports.${"quarterly-".repeat(9)}eu`, { topic_filter: `reports/${"region/".repeat(12)}#` });
  await triq.api("POST", "v5/api_key", { name: "autoscaler", role: "viewer" });
}

/** Returns what stops it. */
async function startTraffic(triq) {
  for (const [name, queue] of [
    ["packer-1", "orders"],
    ["packer-2", "orders"],
    ["twin", "device-state"],
  ]) {
    await (await triq.mqtt(name, account)).subscribeAsync(`$queue/${queue}`, { qos: 1 });
  }
  const stuck = await triq.mqtt("billing", { ...account, customHandleAcks: () => {} });
  await stuck.subscribeAsync("$queue/invoices", { qos: 1 });
  const shop = await triq.mqtt("storefront", account);
  const resp = connect(...triq.address("resp").split(":").reverse()).resume();
  await once(resp, "connect");
  resp.write(`AUTH admin "${password}"\r\nCLIENT SETNAME mailer\r\n`);
  let tick = 0;
  const timer = setInterval(() => {
    const wave = Math.sin(++tick / 40);
    for (let sent = 0; sent < 24 + 10 * wave + 8 * Math.random(); sent++) {
      shop.publish(sent % 3 ? "shop/orders/new" : `devices/${sent}/state`, `{"id": ${tick * 100 + sent}}`, { qos: 1 });
    }
    if (tick % 2) shop.publish("shop/invoices", `{"invoice": ${tick}, "currency": "EUR", "total": 12.5}`, { qos: 1 });
    resp.write("RPUSH emails welcome\r\n".repeat(9) + "LPOP emails\r\n".repeat(wave > 0 ? 3 : 14));
  }, 100);
  return () => {
    clearInterval(timer);
    resp.destroy();
  };
}

async function loseMessages(triq) {
  await triq.createQueue("thumbnails", { max_length: 1 });
  await triq.publish("$queue/thumbnails", "first", "second");
  const [till, sensor] = [await triq.mqtt("till-7", account), await triq.mqtt("d1", { username: "devices", password })];
  await till.publishAsync("shop/odrers/new", "m", { qos: 1 });
  await till.publishAsync("shop/invoices ", "m", { qos: 1 });
  await sensor.publishAsync("shop/status", "m", { qos: 1 }).catch(() => {});
  await triq.api("POST", "exchanges/%2F/shop/publish", { routing_key: "invoices.eu", payload: "m", properties: {} });
}

async function furnishStreams(triq) {
  await triq.api("POST", "v5/streams", {
    name: "events",
    topic_filter: "events/#",
    is_lastvalue: false,
    max_length: 50,
  });
  await triq.createQueue("payouts", { topic_filter: "events/#", order_key: "message.topic", dedup_window: "5m" });
  await triq.api("POST", "v5/stream/events/groups", { name: "audit", from: "first" });
  for (const [shop, orders] of Object.entries({ berlin: 40, lisbon: 12, oslo: 3 })) {
    await triq.publish(`events/${shop}`, ...Array.from({ length: orders }, (_, order) => `{"order": ${order}}`));
  }
  await triq.api("POST", "v5/stream/events/groups", { name: "billing", from: 45 });
  await triq.publish("$delayed/3600/events/oslo", "reminder");
  const properties = { user_properties: { "x-opt-delivery-delay": "7200000" } };
  await triq.api("POST", "v5/publish", { topic: "$queue/payouts", payload: '{"retry": true}', properties });
}

const triq = await Triq.start({ TRIQ_ADMIN__PASSWORD: password, TRIQ_MONITORING__STALLED_AFTER: "5s" });
const browser = await launchBrowser();
let stopTraffic;
try {
  const { page, close } = await openDashboard(browser, triq, { viewport });
  async function save(name, heightMax = Infinity) {
    await page.waitForFunction(() => document.querySelector("h1") && !document.querySelector(".loading"));
    await page.setViewportSize(viewport);
    await page.setViewportSize({
      ...viewport,
      height: Math.min(heightMax, await page.evaluate(() => document.documentElement.scrollHeight)),
    });
    for (const colorScheme of ["light", "dark"]) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: join(folder, `${name}-${colorScheme}.png`) });
    }
  }
  async function visit(address, name = address.replace(/\W+/g, "-")) {
    const left = await page.waitForSelector("main");
    await page.goto(`${triq.url}/#/${address}`);
    await left.waitForElementState("hidden");
    await save(name);
  }
  await save("sign-in");
  await page.getByLabel("Username").fill("admin");
  await page.getByLabel("Password").fill(password);
  await page.keyboard.press("Enter");
  await page.getByRole("heading", { name: "Overview" }).waitFor();
  await visit("queues", "queues-empty");
  await furnish(triq);
  stopTraffic = await startTraffic(triq);
  await page.reload();
  await visit("", "overview");
  await sleep(seconds * 1000);
  await save("overview");
  const pages = "clients clients/sessions retained nodes settings settings/queues auto-subscribe policies users queues";
  const more =
    "users/permissions users/keys users/bans users/sign-ins vhosts exchanges exchanges/shop exchanges/amq.topic";
  for (const address of `${more} ${pages}`.split(" ")) await visit(address);
  await page.getByRole("button", { name: "Create" }).click();
  await page.keyboard.press("Enter");
  await save("create-queue");
  await visit("queues/invoices");
  await sleep(6000);
  await save("queues-invoices");
  await visit("queues/orders::mq:dlq");
  await page.getByRole("button", { name: "View" }).first().click();
  await save("message");
  const [mailer] = (await triq.api("GET", "v5/connections?search=mailer")).data;
  await visit(`clients/connections/${mailer.id}`, "connection");
  for (const [address, label, name] of [
    ["exchanges", "Create", "create-exchange"],
    ["exchanges/shop", "Bind", "bind"],
    ["vhosts", "Delete staging", "delete-vhost"],
    ["users", "Edit support", "edit-user"],
    ["users/permissions", "Set Permissions", "set-permissions"],
  ]) {
    await visit(address);
    await page.getByRole("button", { name: label, exact: true }).click();
    await save(name);
  }
  await loseMessages(triq);
  await visit("trace");
  await visit("trace/live?topic=shop/%23", "trace-live");
  await page.getByRole("button", { name: "Start Trace" }).click();
  await page.getByRole("cell", { name: "Delivered" }).first().waitFor();
  await save("trace-live", viewport.height);
  await visit("trace/route?exchange=amq.topic&key=shop.orders.new", "trace-route");
  await page.getByLabel("Routing Key").fill("shop.invoices ");
  await page.keyboard.press("Enter");
  await page.getByRole("region", { name: "Near Misses" }).waitFor();
  await save("trace-near-miss");
  await furnishStreams(triq);
  for (const address of "streams streams/events queues/events::billing queues/payouts delayed".split(" ")) {
    await visit(address);
  }
  await visit("streams/events", "streams-events");
  await page.getByRole("button", { name: "Create Group" }).click();
  await page.getByLabel("Start At").selectOption("time");
  await save("create-group");
  await visit("streams");
  await page.getByRole("button", { name: "Create" }).click();
  await page.getByLabel("Drop Duplicates").check();
  await save("create-stream");
  console.log((await close()).join("\n"));
} finally {
  stopTraffic?.();
  await browser.close();
  await triq.stop();
}
