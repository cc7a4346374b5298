// Signing in and out, users and their permissions, and what a read-only user is offered.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

const PASSWORD = "a <b>long</b> pässword";

const signIn = (operator, name, password = PASSWORD) => operator.signIn(name, password);

story(
  "the first user closes the dashboard, and signing out revokes the token",
  { refusals: [401] },
  async (operator, triq) => {
    await operator.go("Users");
    await operator.press("Create");
    await operator.finish("Create", { Name: "boss", Password: PASSWORD });
    await signIn(operator, "boss", "wrong");
    await operator.page.getByRole("alert").waitFor();
    await signIn(operator, "boss");
    await eventually(() => operator.rows([0, 1], "Users"), [["boss", "Administrator"]]);

    await operator.page.reload();
    await operator.see("Administrator");
    const token = await operator.page.evaluate(() => sessionStorage.getItem("triq-token"));
    const status = async () =>
      (await fetch(`${triq.url}/api/whoami`, { headers: { authorization: `Bearer ${token}` } })).status;
    assert.equal(await status(), 200);
    await operator.press("Sign out");
    await operator.button("Sign In").waitFor();
    assert.equal(await status(), 401);
  },
);

const SIGNED_IN = { env: { TRIQ_ADMIN__PASSWORD: PASSWORD }, refusals: [400, 401, 403] };

story("a client's permissions and key are made and revoked", SIGNED_IN, async (operator, triq) => {
  await signIn(operator, "admin");
  await operator.go("Users");
  await operator.press("Create");
  await operator.finish("Create", { Name: "device", Password: PASSWORD });
  await operator.button("Edit device").waitFor();
  await operator.follow("Permissions");
  await operator.press("Set Permissions");
  await operator.fill({ User: "device", Write: "(" });
  await operator.pressInDialog("Save Changes");
  await eventually(async () => Boolean(await operator.errorOf("Write")), true);
  await operator.finish("Save Changes", { Write: "", "List Topics": true, "Write Topics": "up/${clientid}\n" });

  const account = { username: "device", password: PASSWORD };
  const device = await triq.mqtt("d1", account);
  await device.publishAsync("up/d1", "m", { qos: 1 });
  await assert.rejects(device.publishAsync("up/d2", "m", { qos: 1 }), { code: 0x87 });

  await operator.follow("API Keys");
  await operator.press("Create Key");
  await operator.fill({ Name: "fleet", "Acts As": "device", "Expires After Days": "1" });
  await operator.pressInDialog("Create");
  const shown = operator.page.getByRole("dialog", { name: "New API Key" }).locator("code");
  await shown.first().waitFor();
  const [username, password] = await shown.allTextContents();
  await operator.finish("Close");
  await triq.mqtt("d3", { username, password });
  await operator.press("Delete the key fleet");
  await operator.finish("Delete");
  await assert.rejects(triq.mqtt("d3", { username, password }));

  await operator.follow("Permissions");
  await operator.press("Revoke the permissions of device in /");
  await operator.finish("Revoke");
  await operator.follow("Users");
  await operator.press("Edit device");
  await operator.finish("Save Changes", { Role: "Read-only" });
  await eventually(
    () => operator.rows([0, 1], "Users"),
    [
      ["admin", "Administrator"],
      ["device", "Read-only"],
    ],
  );
  await operator.press("Delete device");
  await operator.finish("Delete");
  await assert.rejects(triq.mqtt("d2", account));
});

story(
  "a read-only user sees figures, but no way to change anything and no payload",
  SIGNED_IN,
  async (operator, triq) => {
    await triq.api("PUT", "users/watcher", { password: PASSWORD, role: "viewer" });
    await triq.createQueue("jobs");
    await triq.publish("$queue/jobs", "secret");
    await triq.api("PUT", "policies/%2F/bounded", { pattern: "x", definition: { "max-length": 1 } });
    await triq.api("PUT", "v5/mqtt/auto_subscribe", [{ topic: "a/1" }]);
    await triq.mqtt("worker", { username: "admin", password: PASSWORD });
    await triq.api("PUT", "users/device", { password: PASSWORD, role: "client" });
    await signIn(operator, "device");
    await operator.see("device is a client");
    await operator.press("Sign Out");
    await signIn(operator, "watcher");
    const offered = () =>
      operator.page
        .getByRole("main")
        .locator("button, :is(input:not([type=search]), select):enabled")
        .allTextContents();

    for (const [entry, shown] of [
      ["Clients", "worker"],
      ["Overview", "Queue Depth"],
      ["Nodes", "Running"],
      ["Exchanges", "amq.direct"],
      ["Virtual Hosts", "1 virtual host"],
      ["MQTT Settings", "Exclusive Subscription"],
      ["Auto Subscribe", "a/1"],
      ["Policies", "bounded"],
      ["Queues", "jobs"],
    ]) {
      await operator.go(entry);
      await operator.see(shown);
      assert.deepEqual(await offered(), [], entry);
    }
    await operator.follow("jobs");
    await operator.see("Where Messages Went");
    await operator.page.getByRole("region", { name: "Messages", exact: true }).getByRole("alert").waitFor();
    assert.deepEqual(await offered(), ["Browse From…", "Peek Again"]);
    assert.equal(await operator.page.getByRole("link", { name: "Users" }).count(), 0);
    assert.doesNotMatch(await operator.page.content(), /secret/);
  },
);

const WITH_SOURCES = {
  env: { ...SIGNED_IN.env, TRIQ_AUTHENTICATION: '[{mechanism = jwt, secret = "s"}, {mechanism = scram}]' },
};

story(
  "sources of sign-ins are listed, and a ban is made and lifted",
  { ...SIGNED_IN, ...WITH_SOURCES },
  async (operator, triq) => {
    const account = { username: "admin", password: PASSWORD };
    await assert.rejects(triq.mqtt("d1", { username: "device", password: "not.a.token" }));
    await signIn(operator, "admin");
    await operator.go("Users", "Sign-Ins");
    await eventually(
      () => operator.rows([1, 2], "Sources of Sign-Ins"),
      [
        ["a shared secret", "In force"],
        ["authentication.2", "Not in force"],
      ],
    );
    await eventually(() => operator.rows([0, 1], "Their Answers on This Node"), [["bad token", "1"]]);
    await eventually(() => operator.rows([0, 1], "Refused on This Node"), [["bad token", "1"]]);

    await operator.follow("Bans");
    await operator.press("Add Ban");
    await operator.finish("Ban", { Who: "<b>a/b</b>" });
    await eventually(() => operator.rows([0, 1], "Bans"), [["Client ID", "<b>a/b</b>"]]);
    await assert.rejects(triq.mqtt("<b>a/b</b>", account));
    await operator.press("Lift the ban of <b>a/b</b>");
    await operator.finish("Lift");
    await operator.see("No bans");
    await triq.mqtt("<b>a/b</b>", account);
  },
);
