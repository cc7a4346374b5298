// Users and their roles, and the tabs for their permissions, keys and bans. Only administrators may list them.

import { href, path, request } from "../api.js";
import { h } from "../dom.js";
import { changesOf, choice, nodesOf, text, valuesOf } from "../fields.js";
import { ROLES } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { confirmByName } from "../name-fields.js";
import { badge, button, code, empty, heading, named, notice, roleBadge, rowAction, tabs, toast } from "../widgets.js";
import { keysList } from "./api-keys.js";
import { bansList } from "./bans.js";
import { permissionsList } from "./permissions.js";
import { sourcesCards } from "./sign-in-sources.js";

/** @import { List } from "../list.js" */
/** @import { User, View } from "../types.js" */

/**
 * @param {View} view
 * @param {User | null} user `null` for a new one.
 * @param {() => unknown} done
 */
function openUser({ me, vhosts }, user, done) {
  const name = text("name", "Name", user?.name ?? "", { attributes: { required: true, disabled: user !== null } });
  const password = text("password", "Password", "", {
    attributes: { type: "password", autocomplete: "new-password", required: !user, placeholder: user && "Unchanged" },
  });
  const role = choice("role", "Role", ROLES, user?.role ?? (me.open ? "administrator" : "client"), {
    hint: "A client has only its permissions. A read-only user also sees this dashboard, and changes only what its permissions allow. An administrator may do anything.",
    attributes: { disabled: me.open },
  });
  const homes = [...vhosts, user?.default_vhost ?? ""].filter(Boolean).map((each) => [each, each]);
  const home = choice(
    "default_vhost",
    "Default Virtual Host",
    { "": "Automatic", ...Object.fromEntries(homes) },
    user?.default_vhost ?? "",
    {
      hint: "For MQTT and RESP, which name none. Automatic is /, or the only one in which a client has permissions.",
    },
  );
  const warning =
    me.open &&
    notice(
      "warning",
      "Everyone must sign in from then on",
      "That includes this browser, and clients of every protocol.",
    );
  openDialog(
    user ? "Edit User" : "Create User",
    h("div", "stack", warning, h("div", "fields", nodesOf(name, password, role, home))),
    {
      label: user ? "Save Changes" : "Create",
      async run() {
        const fields = user
          ? { revision: user.revision, ...changesOf([password, role]) }
          : valuesOf([name, password, role]);
        const body = { ...fields, default_vhost: home.isChanged() ? home.read() || null : undefined };
        // After a refusal too, so that the list shows what the other change was.
        await request(user ? "PUT" : "POST", user ? path`v5/users/${user.name}` : "v5/users", { body }).finally(done);
        toast(`Saved ${name.read()}`);
      },
    },
  );
}

/**
 * @param {View} view
 * @param {User} user
 * @param {() => unknown} done
 */
function confirmDelete({ reopen }, { name, is_last }, done) {
  const route = path`v5/users/${name}`;
  if (is_last) {
    const detail =
      "Anyone on the broker's machine then gets in as an administrator, on every protocol. So does anyone who can reach it, if it runs with --allow-anonymous. Without that, remote clients are shut out.";
    return confirmByName("Delete the Last User", name, ["Without a user, nobody has to sign in", detail], () =>
      request("DELETE", route, { query: { even_if_last: "true" } }).then(reopen),
    );
  }
  const question = [
    "Delete ",
    h("strong", "", name),
    "? Its permissions and keys go too, and its connections are closed.",
  ];
  confirmThen("Delete", "User", question, () => request("DELETE", route).then(done));
}

/** @param {User} user */
function homeOf({ connects_to, vhosts, default_vhost }) {
  if (connects_to !== null) return code(connects_to);
  if (vhosts.length === 0) return h("span", "muted", "No permissions");
  return [
    badge("Cannot connect", "warning"),
    h("p", "hint", default_vhost ? `No permissions in ${default_vhost}` : "Set its default virtual host"),
  ];
}

/** @param {View} view */
function usersList(view) {
  /** @param {User} user */
  const actions = (user) => [
    rowAction("Edit", user.name, () => openUser(view, user, list.refresh)),
    rowAction("Delete", user.name, () => confirmDelete(view, user, list.refresh)),
  ];
  /** @type {List} */
  const list = pagedList(view.signal, {
    route: "v5/users",
    noun: "user",
    search: "Search by name or tag",
    filters: { role: { "": "All", administrator: "Administrators", viewer: "Viewers", client: "Clients" } },
    columns: [
      ["Name", (/** @type {User} */ user) => named(user.name), "", "name"],
      ["Role", roleBadge, "", "role"],
      ["MQTT and RESP go to", homeOf],
      ["Tags", ({ tags }) => tags.join(", "), "wrap"],
      ["Actions", actions, "actions"],
    ],
    whenEmpty: () =>
      empty("users", "No users", "Until there is one, clients get in without signing in. Start with an administrator."),
    card: ["Users", button("Create", () => openUser(view, null, list.refresh), "primary", "plus")],
  });
  return list.node;
}

/** @type {[path: string, label: string, content: (view: View) => Node][]} */
const TABS = [
  ["", "Users", usersList],
  ["permissions", "Permissions", permissionsList],
  ["keys", "API Keys", keysList],
  ["bans", "Bans", bansList],
  ["sign-ins", "Sign-Ins", sourcesCards],
];

/** @param {View} view */
export function usersPage(view) {
  const current = TABS.find(([path]) => path === view.path[0]) ?? TABS[0];
  return [
    heading("Users", "One set for MQTT, AMQP, RESP and HTTP."),
    tabs(TABS.map((tab) => [tab[1], href(view.vhost, "users", ...[tab[0]].filter(Boolean)), tab === current])),
    current[2](view),
  ];
}
