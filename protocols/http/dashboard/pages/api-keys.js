// API keys, each of which acts as one user.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, nodesOf, number, text, toggle } from "../fields.js";
import { ROLES, moment } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { badge, button, card, code, empty, facts, notice, rowAction, table } from "../widgets.js";

/** @import { ApiKey } from "../types.js" */

/**
 * @param {string[]} users
 * @param {() => unknown} done
 */
function openKey(users, done) {
  const name = text("name", "Name", "", { attributes: { required: true } });
  const user = choice("user", "Acts As", Object.fromEntries(users.map((each) => [each, each])), users[0]);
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

/**
 * @param {ApiKey[]} keys
 * @param {string[]} users
 * @param {() => unknown} changed
 */
export function keysCard(keys, users, changed) {
  /** @param {ApiKey} key */
  function remove({ name }) {
    const question = ["Delete ", h("strong", "", name), "? Connections that use it are closed."];
    return rowAction("Delete", `the key ${name}`, () =>
      confirmThen("Delete", "API Key", question, () => request("DELETE", path`v5/api_key/${name}`).then(changed)),
    );
  }
  return card(
    "API Keys",
    button("Create Key", () => openKey(users, changed)),
    table(
      keys,
      [
        ["Name", ({ name }) => h("span", { class: "name", title: name }, name)],
        ["Key", (key) => code(key.api_key)],
        ["Acts as", ({ user, role }) => [user, " ", badge(ROLES[role])]],
        [
          "Expires",
          ({ expired, expired_at: at }) =>
            expired ? badge("Expired", "danger") : at === "infinity" ? "Never" : moment(at),
        ],
        ["Actions", remove, "actions"],
      ],
      empty("rules", "No API keys", "A key lets a program act as a user without that user's password."),
    ),
  );
}
