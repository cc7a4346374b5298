// Changes to users that could let the wrong people in, or shut the right ones out.

import assert from "node:assert/strict";

import { eventually } from "./harness.js";
import { story } from "./story.js";

const password = "a long password";
const SIGNED_IN = { env: { TRIQ_ADMIN__PASSWORD: password }, refusals: [400, 401, 409] };

story(
  "a dialog that was left open undoes nobody's change, and the last user goes only by name",
  SIGNED_IN,
  async (operator, triq) => {
    const roles = async () => (await triq.api("GET", "users")).map(({ name, role }) => `${name}: ${role}`);
    async function isRefused(label, values, problem) {
      await operator.fill(values);
      await operator.pressInDialog(label);
      await operator.dialog.getByText(problem).waitFor();
      await operator.finish("Cancel");
    }
    await triq.api("PUT", "users/ops", { password, role: "administrator" });
    await triq.api("PUT", "permissions/%2F/ops", { configure: ".*", write: ".*", read: ".*" });
    await operator.signIn("admin", password);
    await operator.go("Users", "Permissions");
    await operator.press("Edit the permissions of ops in /");
    await triq.api("DELETE", "permissions/%2F/ops");
    await isRefused("Save Changes", { Write: "^jobs$" }, "Someone else has changed");
    assert.deepEqual(await triq.api("GET", "permissions"), []);
    await operator.press("Set Permissions");
    assert.equal(await operator.field("User").inputValue(), "");
    await isRefused("Save Changes", { User: "nobody" }, "No user has this name");
    await operator.follow("API Keys");
    await operator.press("Create Key");
    assert.equal(await operator.field("Acts As").inputValue(), "");
    await isRefused("Create", { Name: "key" }, "fill out this field");

    await operator.follow("Users");
    await operator.press("Edit ops");
    await triq.api("PUT", "users/ops", { role: "client" });
    await isRefused("Save Changes", { Password: "another" }, "Someone else has changed");
    assert.deepEqual(await roles(), ["admin: administrator", "ops: client"]);
    await operator.press("Edit ops");
    await triq.api("DELETE", "users/ops");
    await isRefused("Save Changes", { Password: "another" }, "Someone else has changed");
    assert.deepEqual(await roles(), ["admin: administrator"]);
    await operator.press("Create");
    await triq.api("PUT", "users/ops", { password, role: "viewer" });
    await isRefused("Create", { Name: "ops", Password: "another", Role: "Administrator" }, "has this name already");
    assert.deepEqual(await roles(), ["admin: administrator", "ops: viewer"]);

    await operator.button("Edit ops").waitFor();
    await operator.press("Delete admin");
    await triq.api("DELETE", "users/ops");
    await isRefused("Delete", {}, "is the last one");
    await operator.button("Edit ops").waitFor({ state: "detached" });
    await operator.press("Delete admin");
    await operator.see("Without a user, nobody has to sign in");
    await operator.fill({ Name: "root" });
    await operator.pressInDialog("Delete");
    await eventually(() => operator.errorOf("Name"), "That is not its name");
    await operator.finish("Delete", { Name: "admin" });
    await operator.see("No sign-in");
  },
);

story(
  "a viewer who may only peek is read-only, and one who may read is not called so",
  SIGNED_IN,
  async (operator, triq) => {
    await triq.createQueue("jobs");
    await triq.publish("$queue/jobs", "the payload");
    await triq.api("PUT", "users/audit", { password, role: "viewer" });
    await triq.api("PUT", "permissions/%2F/audit", { configure: "", write: "", read: ".*" });
    await operator.signIn("admin", password);
    await operator.go("Users");
    await eventually(async () => (await operator.rows([1]))[1], ["Viewer, can consume, purge"]);
    await operator.follow("Permissions");
    await operator.press("Edit the permissions of audit in /");
    await operator.finish("Save Changes", { Read: "", Peek: ".*" });
    await operator.go("Overview");
    await operator.press("Sign out");

    await operator.signIn("audit", password);
    await operator.see("Read-only");
    await operator.go("Queues", "jobs");
    await eventually(() => operator.rows([3], "Messages"), [["the payload"]]);
    const headers = { authorization: `Basic ${btoa(`audit:${password}`)}` };
    assert.equal((await fetch(`${triq.url}/api/v5/queue/jobs/messages`, { method: "DELETE", headers })).status, 403);
  },
);

story(
  "a user of other virtual hosts connects to its only one, or to the one chosen",
  SIGNED_IN,
  async (operator, triq) => {
    const grant = async (vhost) => {
      await triq.api("PUT", `vhosts/${vhost}`);
      await triq.api("PUT", `permissions/${vhost}/till`, { configure: "", write: ".*", read: "" });
    };
    const home = async () => (await operator.rows([2]))[1];
    const connect = (id) => triq.mqtt(id, { username: "till", password });
    async function vhostOfNew(id) {
      const client = await connect(id);
      const { data } = await triq.api("GET", `v5/connections?search=${id}`);
      await client.endAsync();
      return data.map(({ vhost }) => vhost);
    }
    await triq.api("PUT", "users/till", { password });
    await grant("shop");
    assert.deepEqual(await vhostOfNew("first"), ["shop"]);
    await grant("depot");
    assert.deepEqual(await vhostOfNew("second"), ["shop"]);
    await triq.api("DELETE", "permissions/shop/till");
    await assert.rejects(connect("third"));
    await operator.signIn("admin", password);
    await operator.go("Users");
    await eventually(home, ["Cannot connect"]);
    await operator.see("No permissions in shop");
    await operator.press("Edit till");
    await operator.finish("Save Changes", { "Default Virtual Host": "depot" });
    await eventually(home, ["depot"]);
    assert.deepEqual(await vhostOfNew("third"), ["depot"]);
  },
);
