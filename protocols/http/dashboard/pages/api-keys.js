// API keys, each of which acts as one user.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { nodesOf, number, text, toggle } from "../fields.js";
import { moment } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { nameField } from "../name-fields.js";
import { badge, button, code, empty, facts, named, notice, roleBadge, rowAction } from "../widgets.js";

/** @import { List } from "../list.js" */
/** @import { ApiKey, View } from "../types.js" */

/** @param {() => unknown} done */
function openKey(done) {
  const name = text("name", "Name", "", { attributes: { required: true } });
  const user = nameField("user", "Acts As", "v5/users");
  const days = number("expired_at", "Expires After Days", null, {
    attributes: { required: false, min: 1, max: 36_500, placeholder: "Never" },
  });
  const readOnly = toggle("role", "Read-only", false, { hint: "For the key of an administrator." });
  openDialog("Create API Key", h("div", "fields", nodesOf(name, user, days, readOnly)), {
    label: "Create",
    async run() {
      const lifeMs = (days.read() ?? 0) * 86_400_000;
      const expired_at = lifeMs > 0 ? new Date(Date.now() + lifeMs).toISOString() : "infinity";
      const body = { name: name.read(), user: user.read(), expired_at, role: readOnly.read() ? "viewer" : undefined };
      /** @type {ApiKey & { api_secret: string }} */
      const made = await request("POST", "v5/api_key", { body });
      const warning = notice(
        "warning",
        "The secret is shown only now",
        "The two serve as a user name and password on any protocol.",
      );
      openDialog(
        "New API Key",
        h(
          "div",
          "stack",
          warning,
          facts([
            ["Key", code(made.api_key)],
            ["Secret", code(made.api_secret)],
          ]),
        ),
      );
      done();
    },
  });
}

/** @param {View} view */
export function keysList({ signal }) {
  /** @param {ApiKey} key */
  function remove({ name }) {
    const question = ["Delete ", h("strong", "", name), "? Connections that use it are closed."];
    return rowAction("Delete", `the key ${name}`, () =>
      confirmThen("Delete", "API Key", question, () => request("DELETE", path`v5/api_key/${name}`).then(list.refresh)),
    );
  }
  /** @param {ApiKey} key */
  const expiry = ({ expired, expired_at: at }) =>
    expired ? badge("Expired", "danger") : at === "infinity" ? "Never" : moment(at);
  /** @type {List} */
  const list = pagedList(signal, {
    route: "v5/api_keys",
    noun: "key",
    search: "Search by name, key or user",
    columns: [
      ["Name", (/** @type {ApiKey} */ key) => named(key.name), "", "name"],
      ["Key", (key) => code(key.api_key)],
      ["Acts as", (key) => h("div", "titled", named(key.user), roleBadge(key)), "", "user"],
      ["Expires", expiry, "", "expired_at"],
      ["Actions", remove, "actions"],
    ],
    whenEmpty: () => empty("rules", "No API keys", "A key lets a program act as a user without that user's password."),
    card: ["API Keys", button("Create Key", () => openKey(list.refresh), "primary")],
  });
  return list.node;
}
