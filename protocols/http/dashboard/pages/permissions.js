// What each user may do in each virtual host.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { changesOf, choice, longText, nodesOf, text, toggle, when } from "../fields.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { nameField } from "../name-fields.js";
import { button, code, empty, named, rowAction, toast } from "../widgets.js";

/** @import { List } from "../list.js" */
/** @import { Permission, View } from "../types.js" */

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
    const [write, read] = lists.map((list) =>
      list
        .read()
        .split("\n")
        .map((line) => line.trim())
        .filter(Boolean),
    );
    return listed.read() ? { write, read } : null;
  }
  const isChanged = () => [listed, ...lists].some((field) => field.isChanged());
  return { nodes: [listed.node, when(listed, listed.read, nodesOf(...lists))], read, isChanged };
}

/**
 * @param {View} view
 * @param {Permission | null} permission `null` for a new one.
 * @param {() => unknown} done
 */
function openPermission(view, permission, done) {
  const attributes = { disabled: permission !== null };
  const user = permission
    ? text("user", "User", permission.user, { attributes })
    : nameField("user", "User", "v5/users");
  const vhosts = Object.fromEntries((permission ? [permission.vhost] : view.vhosts).map((each) => [each, each]));
  const vhost = choice("vhost", "Virtual Host", vhosts, view.vhost, { attributes });
  /** @type {(name: "configure" | "write" | "read" | "peek", label: string, hint: string) => ReturnType<typeof text>} */
  const pattern = (name, label, hint) =>
    text(name, label, permission?.[name] ?? "", { hint, attributes: { class: "mono", placeholder: "Nothing" } });
  const patterns = [
    pattern("configure", "Configure", "Create, change and delete."),
    pattern("write", "Write", "Send to."),
    pattern("read", "Read", "Consume and purge, and peek at."),
    pattern("peek", "Peek", "See payloads, and change nothing."),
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
      const changes = { ...changesOf(patterns), topics: topics.isChanged() ? topics.read() : undefined };
      const [route, body] = [
        path`v5/permissions/${permission?.user ?? user.read()}`,
        { ...changes, revision: permission?.revision },
      ];
      await request("PUT", route, { query: { vhost: vhost.read() }, body }).finally(done);
      toast(`Saved the permissions of ${user.read()}`);
    },
  });
}

/** @param {View} view */
export function permissionsList(view) {
  /** @param {Permission} permission */
  function actions(permission) {
    const subject = `the permissions of ${permission.user} in ${permission.vhost}`;
    const revoke = () => request("DELETE", path`permissions/${permission.vhost}/${permission.user}`).then(list.refresh);
    const question = `Revoke ${subject}? Its connections there are closed.`;
    return [
      rowAction("Edit", subject, () => openPermission(view, permission, list.refresh)),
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
  /** @type {List} */
  const list = pagedList(view.signal, {
    route: "v5/permissions",
    noun: "permission",
    search: "Search by user or virtual host",
    columns: [
      ["User", (/** @type {Permission} */ { user }) => named(user), "", "user"],
      ["Virtual host", ({ vhost }) => code(vhost), "", "vhost"],
      ["Configure", ({ configure }) => code(configure)],
      ["Write", (permission) => rights(permission, "write")],
      ["Read", (permission) => rights(permission, "read")],
      ["Peek", ({ peek }) => code(peek)],
      ["Actions", actions, "actions"],
    ],
    whenEmpty: () =>
      empty(
        "policies",
        "No permissions",
        "Administrators need none. Others need them in each virtual host that they use.",
      ),
    card: ["Permissions", button("Set Permissions", () => openPermission(view, null, list.refresh), "primary")],
  });
  return list.node;
}
