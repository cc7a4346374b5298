// Finding things among thousands of queues, messages and users.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

const numbers = (count, from = 0) => Array.from({ length: count }, (_, at) => from + at);
const padded = (number) => String(number).padStart(4, "0");
const STALLS = { env: { TRIQ_MONITORING__STALLED_AFTER: "1ms" } };

story("one queue is found among 3,000, and one message among its 200,000", STALLS, async (operator, triq) => {
  const { page } = operator;
  const queue = (name, args) => ({ name, vhost: "/", durable: true, arguments: args });
  await triq.api("POST", "definitions", {
    queues: [
      ...numbers(2998).map((number) => queue(`Shop.${padded(number)}`)),
      queue("payments", { "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "z-failed" }),
      queue("z-failed"),
    ],
  });
  const resp = await triq.resp();
  const fill = (from) =>
    resp.send(
      ...numbers(100).map((at) => ["RPUSH", "Shop.2400", ...numbers(1000, from + at * 1000).map((n) => `Order-${n}.`)]),
    );
  await resp.send(...numbers(30).map((number) => ["RPUSH", `Shop.${padded(number)}`, "a", "b"]), [
    "RPUSH",
    "payments",
    "bad",
  ]);
  await fill(0);
  // The second half arrives in a later second, so that a time can name its start.
  const half = Math.ceil((Date.now() + 1) / 1000) * 1000;
  await eventually(() => Date.now() >= half, true);
  await fill(100_000);
  await triq.api("POST", "queues/%2F/payments/get", { ackmode: "reject_requeue_false" });

  await eventually(async () => (await operator.rows([0, 1], "Deepest Queues"))[0], ["Shop.2400", "200,000"]);
  await eventually(() => operator.rows([0, 1], "Dead Letters"), [["z-failed", "1"]]);
  assert.ok(!(await operator.rows([0], "Needs Attention")).flat().includes("z-failed"));
  await operator.follow("1 in 1 queue");
  await eventually(() => operator.rows([0, 5]), [["z-failed", "1"]]);

  const first = async (columns, card) => (await operator.rows(columns, card))[0];
  await operator.go("Queues");
  await operator.see("3,000 queues · 200,061 ready");
  await operator.choose("Ready");
  await eventually(() => first([0, 5]), ["Shop.2400", "200,000"]);
  await operator.choose("Stalled");
  await operator.see("32 queues");
  await operator.choose("All");
  await operator.search("  sHOP.24 ");
  await operator.see("100 queues · 200,000 ready");
  await operator.press("Next");
  await eventually(() => first([0]), ["Shop.2450"]);

  const isAsLeft = async () => {
    await eventually(() => first([0]), ["Shop.2450"]);
    await eventually(() => page.evaluate(() => scrollY > 500), true);
    assert.equal(await page.getByRole("searchbox").inputValue(), "sHOP.24");
  };
  await operator.follow("Shop.2499");
  await page.goBack();
  await isAsLeft();
  await operator.follow("Shop.2499");
  await operator.follow("← All queues");
  await isAsLeft();
  await operator.press("Previous");
  await operator.follow("Shop.2400");

  const shows = (number) => eventually(() => first([3], "Messages"), [`Order-${number}.`]);
  const browse = async (values) => {
    await operator.press("Browse From…");
    await operator.finish("Browse", values);
  };
  await shows(0);
  await operator.choose("Newest first");
  await shows(199_999);
  await operator.press("Next");
  await shows(199_989);
  await page.reload();
  await shows(199_989);
  const local = new Date(half - new Date(half).getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
  await browse({ "Start At": "A time", Time: local.replace(/:00$/, "") });
  await shows(100_000);

  await operator.search(" order-115000. ");
  await operator.see("Searched 10,000 messages, and Next goes on");
  await operator.see("No match");
  await operator.press("Next");
  await shows(115_000);
  const id = await page.getByRole("region", { name: "Messages", exact: true }).locator("td .hint").textContent();
  await operator.search("");
  await shows(100_000);
  await browse({ "Start At": "A message's ID", ID: id });
  await shows(115_000);
  await operator.press("Next");
  await shows(115_010);
});

const PASSWORD = "a long password";
const SIGNED_IN = { env: { TRIQ_ADMIN__PASSWORD: PASSWORD }, refusals: [401] };

story("one user is found among 2,000, and given a permission", SIGNED_IN, async (operator, triq) => {
  const names = numbers(1999).map((number) => `Device-${padded(number)}`);
  await triq.api("POST", "definitions", {
    users: names.map((name, at) => ({ name, password_hash: "", tags: at === 1500 ? ["monitoring"] : [] })),
    permissions: names.slice(1).map((user) => ({ user, vhost: "/", configure: "", write: ".*", read: "" })),
  });
  await operator.signIn("admin", PASSWORD);
  await operator.go("Users");
  await operator.see("2,000 users");
  assert.equal((await operator.rows([0])).length, 50);
  await operator.choose("Viewers");
  await eventually(() => operator.rows([0, 1]), [["Device-1500", "Viewer, can send"]]);
  await operator.choose("All");
  await operator.choose("Name");
  await eventually(async () => (await operator.rows([0]))[0], ["admin"]);
  await operator.choose("Name");
  await eventually(async () => (await operator.rows([0]))[0], ["Device-1998"]);
  await operator.search(" device-0000");
  await eventually(() => operator.rows([0, 2]), [["Device-0000", "No permissions"]]);

  await operator.follow("Permissions");
  await operator.see("1,998 permissions");
  await operator.press("Set Permissions");
  await operator.fill({ User: "vice-000" });
  const suggested = () => operator.dialog.locator("datalist option").evaluateAll((all) => all.map((it) => it.value));
  await eventually(suggested, names.slice(0, 10));
  await operator.finish("Save Changes", { User: "Device-0000", Peek: "^jobs$" });
  await operator.search("DEVICE-0000");
  await eventually(() => operator.rows([0, 5]), [["Device-0000", "^jobs$"]]);
});
