// What each user may do in each virtual host.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, longText, nodesOf, text, toggle, valuesOf, when } from "../fields.js";
import { confirmThen, openDialog } from "../forms.js";
import { button, card, code, empty, rowAction, table, toast } from "../widgets.js";

/** @import { Permission } from "../types.js" */
/** @typedef {{ permissions: Permission[], users: string[], vhosts: string[] }} Known */

/** @param {Permission["topics"]} topics */
function topicFields(topics) {
  const listed = toggle("topics", "List Topics", Boolean(topics), {
    hint: "Otherwise the user has on every topic the rights that it has on the exchange amq.topic.",
  });
  /** @type {(name: "write" | "read", label: string) => ReturnType<typeof longText>} */
  const filters = (name, label) => {
    const attributes = { rows: 2, placeholder: "devices/${username}/#" };
    return longText(`topics-${name}`, label, topics?.[name].join("\n") ?? "", {
      attributes,
      hint: "One MQTT filter on each line.",
    });
  };
  const lists = [filters("write", "Write Topics"), filters("read", "Read Topics")];
  function read() {
    const [write, read] = lists.map((list) => list.read().split("\n").filter(Boolean));
    return listed.read() ? { write, read } : null;
  }
  return { nodes: [listed.node, when(listed, listed.read, nodesOf(...lists))], read };
}

/**
 * @param {Permission | null} permission `null` for a new one.
 * @param {Known} known
 * @param {() => unknown} done
 */
function openPermission(permission, { permissions, users, vhosts }, done) {
  /** @type {(name: "user" | "vhost", label: string, names: string[]) => ReturnType<typeof choice>} */
  const pick = (name, label, names) => {
    const choices = Object.fromEntries((permission ? [permission[name]] : names).map((each) => [each, each]));
    return choice(name, label, choices, "", { attributes: { disabled: permission !== null } });
  };
  /** @type {(name: "configure" | "write" | "read", label: string, hint: string) => ReturnType<typeof text>} */
  const pattern = (name, label, hint) =>
    text(name, label, permission?.[name] ?? "", { hint, attributes: { class: "mono", placeholder: "Nothing" } });
  const [user, vhost] = [pick("user", "User", users), pick("vhost", "Virtual Host", vhosts)];
  const patterns = [
    pattern("configure", "Configure", "Create, change and delete."),
    pattern("write", "Write", "Send to."),
    pattern("read", "Read", "Consume, peek at and purge."),
  ];
  const topics = topicFields(permission?.topics);
  const about =
    "These are regular expressions for the names of queues and exchanges: .* allows all. They and the topics may hold ${username} and ${clientid}.";
  const content = h(
    "div",
    "fields",
    nodesOf(user, vhost),
    h("p", "muted wide", about),
    nodesOf(...patterns),
    topics.nodes,
  );
  openDialog("Set Permissions", content, {
    label: "Save Changes",
    async run() {
      const exists = permissions.some((other) => other.user === user.read() && other.vhost === vhost.read());
      if (exists && !permission) throw new Error("user: it has permissions in this virtual host already");
      const body = { ...valuesOf(patterns), topics: topics.read() };
      await request("PUT", path`permissions/${vhost.read()}/${user.read()}`, { body });
      toast(`Saved the permissions of ${user.read()}`);
      done();
    },
  });
}

/**
 * @param {Known} known
 * @param {() => unknown} changed
 */
export function permissionsCard(known, changed) {
  /** @param {Permission} permission */
  function actions(permission) {
    const subject = `the permissions of ${permission.user} in ${permission.vhost}`;
    const revoke = () => request("DELETE", path`permissions/${permission.vhost}/${permission.user}`).then(changed);
    const question = `Revoke ${subject}? Its connections there are closed.`;
    return [
      rowAction("Edit", subject, () => openPermission(permission, known, changed)),
      rowAction("Revoke", subject, () => confirmThen("Revoke", "Permissions", question, revoke)),
    ];
  }
  /** @type {(permission: Permission, right: "write" | "read") => Node} */
  const rights = (permission, right) => {
    const topics = permission.topics?.[right].map((filter) =>
      h("span", "", h("span", "muted", "topic "), code(filter)),
    );
    return h("div", "chips", (permission[right] || !topics?.length) && code(permission[right]), topics);
  };
  /** @type {import("../widgets.js").Column<Permission>[]} */
  const columns = [
    ["User", ({ user }) => h("span", { class: "name", title: user }, user)],
    ["Virtual host", ({ vhost }) => code(vhost)],
    ["Configure", ({ configure }) => code(configure)],
    ["Write", (permission) => rights(permission, "write")],
    ["Read", (permission) => rights(permission, "read")],
    ["Actions", actions, "actions"],
  ];
  const none = empty(
    "policies",
    "No permissions",
    "Administrators need none. Others need them in each virtual host that they use.",
  );
  const add = button("Set Permissions", () => openPermission(null, known, changed));
  return card("Permissions", add, table(known.permissions, columns, none));
}
