// Users and their roles, with their permissions and keys. Only administrators may list them.

import { get, path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, nodesOf, text } from "../fields.js";
import { ROLES } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { badge, button, card, empty, heading, live, notice, rowAction, table, toast } from "../widgets.js";
import { keysCard } from "./api-keys.js";
import { bansCard } from "./bans.js";
import { permissionsCard } from "./permissions.js";
import { sourcesCards } from "./sign-in-sources.js";

/** @import { ApiKey, BanPage, Permission, SignInSources, User, View } from "../types.js" */

/** An imported fleet would be too much for one page. */
const USERS_MAX = 500;

/**
 * @param {User | null} user `null` for a new one.
 * @param {User[]} all
 * @param {() => unknown} done
 */
function openUser(user, all, done) {
  const isFirst = all.length === 0;
  const name = text("name", "Name", user?.name ?? "", { attributes: { required: true, disabled: user !== null } });
  const password = text("password", "Password", "", {
    attributes: { type: "password", autocomplete: "new-password", required: !user, placeholder: user && "Unchanged" },
  });
  const role = choice("role", "Role", ROLES, user?.role ?? (isFirst ? "administrator" : "client"), {
    hint: "A client has only its permissions. A read-only user also sees this dashboard. An administrator may do anything.",
    attributes: { disabled: isFirst },
  });
  role.node.classList.add("wide");
  const warning =
    isFirst &&
    notice(
      "warning",
      "Everyone must sign in from then on",
      "That includes this browser, and clients of every protocol.",
    );
  openDialog(
    user ? "Edit User" : "Create User",
    h("div", "stack", warning, h("div", "fields", nodesOf(name, password, role))),
    {
      label: user ? "Save Changes" : "Create",
      async run() {
        if (!user && all.some((other) => other.name === name.read()))
          throw new Error("name: a user has this name already");
        await request("PUT", path`users/${name.read()}`, {
          body: { role: role.read(), password: password.read() || undefined },
        });
        toast(`Saved ${name.read()}`);
        done();
      },
    },
  );
}

/**
 * @param {User[]} users
 * @param {() => unknown} changed
 */
function usersCard(users, changed) {
  /** @param {User} user */
  function actions(user) {
    const question = [
      "Delete ",
      h("strong", "", user.name),
      "? Its permissions and keys go too, and its connections are closed.",
    ];
    const remove = () => request("DELETE", path`users/${user.name}`).then(changed);
    return [
      rowAction("Edit", user.name, () => openUser(user, users, changed)),
      rowAction("Delete", user.name, () => confirmThen("Delete", "User", question, remove)),
    ];
  }
  /** @type {import("../widgets.js").Column<User>[]} */
  const columns = [
    ["Name", ({ name }) => h("span", { class: "name", title: name }, name)],
    ["Role", ({ role }) => badge(ROLES[role], role === "administrator" ? "info" : "")],
    ["Tags", ({ tags }) => tags.join(", ")],
    ["Actions", actions, "actions"],
  ];
  const none = empty(
    "users",
    "No users",
    "Until there is one, clients get in without signing in. Start with an administrator.",
  );
  const create = button("Create", () => openUser(null, users, changed), "primary", "plus");
  return card("Users", create, table(users, columns, none));
}

/** @param {View} view */
export function usersPage({ signal, vhosts }) {
  /** @type {ReturnType<typeof live>} */
  const list = live(signal, async () => {
    /** @type {[{ items: User[], total_count: number }, ApiKey[], SignInSources, BanPage]} */
    const [{ items: users, total_count: count }, keys, sources, bans] = await Promise.all([
      get("users", { page: 1, page_size: USERS_MAX }),
      get("v5/api_key"),
      get("v5/sign_in_sources"),
      get("v5/banned"),
    ]);
    /** @type {Permission[] | null} */
    const permissions = count > users.length ? null : await get("permissions");
    const some = `These are the first ${users.length} of ${count} users`;
    const names = users.map((user) => user.name);
    const more = [
      permissions && permissionsCard({ permissions, users: names, vhosts }, list.refresh),
      keysCard(keys, names, list.refresh),
    ];
    return [
      !permissions && notice("warning", some, "The command triq user reaches them all, and their permissions."),
      usersCard(users, list.refresh),
      users.length > 0 && more,
      sourcesCards(sources),
      bansCard(bans, list.refresh),
    ];
  });
  return [heading("Users", "One set for MQTT, AMQP, RESP and HTTP."), list.node];
}
