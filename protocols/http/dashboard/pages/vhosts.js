// Virtual hosts, with what each holds and its limits.

import { get, href, path, request } from "../api.js";
import { h } from "../dom.js";
import { nodesOf, number, text, valuesOf } from "../fields.js";
import { count, plural, size } from "../format.js";
import { openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { confirmByName } from "../name-fields.js";
import { button, empty, heading, named, rowAction, toast } from "../widgets.js";

/** @import { Field } from "../fields.js" */
/** @import { List } from "../list.js" */
/** @import { Vhost, View } from "../types.js" */

/**
 * @param {string} name
 * @param {Field<string>} description
 * @param {Field<number | null>[]} limits
 */
async function saveChanges(name, description, limits) {
  // This fails if the virtual host has been deleted meanwhile, where the next would bring it back.
  await get(path`vhost-limits/${name}`);
  if (description.isChanged()) await request("PUT", path`vhosts/${name}`, { body: valuesOf([description]) });
  for (const limit of limits.filter((limit) => limit.isChanged())) {
    const route = path`vhost-limits/${name}/${limit.name.replace("_", "-")}`;
    await request("PUT", route, { body: { value: limit.read() ?? -1 } });
  }
}

/**
 * @param {Vhost | null} vhost `null` for a new one.
 * @param {() => unknown} done
 */
function openVhost(vhost, done) {
  const name = text("name", "Name", vhost?.name ?? "", { attributes: { required: true, disabled: vhost !== null } });
  const description = text("description", "Description", vhost?.description ?? "");
  const options = { hint: "A lower limit removes none.", attributes: { required: false, placeholder: "No limit" } };
  const limits = [
    number("max_queues", "Max Queues", vhost?.max_queues ?? null, options),
    number("max_connections", "Max Connections", vhost?.max_connections ?? null, options),
  ];
  openDialog(`${vhost ? "Edit" : "Create"} Virtual Host`, h("div", "fields", nodesOf(name, description, ...limits)), {
    label: vhost ? "Save Changes" : "Create",
    async run() {
      if (vhost) await saveChanges(vhost.name, description, limits);
      else await request("POST", "v5/vhosts", { body: valuesOf([name, description, ...limits]) });
      toast(`Saved ${name.read()}`);
      done();
    },
  });
}

/**
 * @param {Vhost} vhost
 * @param {() => unknown} done
 */
function confirmDelete({ name, totals, connections }, done) {
  const messages = plural(totals.ready + totals.unacked + totals.delayed, "message");
  const rest = `Its streams, exchanges, sessions, retained messages and permissions go too, and ${plural(connections, "connection")} will be closed. This cannot be undone.`;
  confirmByName(
    "Delete Virtual Host",
    name,
    [`This deletes ${plural(totals.queues, "queue")} with ${messages}`, rest],
    async () => {
      await request("DELETE", path`vhosts/${name}`);
      toast(`Deleted ${name}`);
      done();
    },
  );
}

/**
 * @param {number} used
 * @param {number | null} limit
 */
function usage(used, limit) {
  return [count(used), limit !== null && h("span", "muted", ` of ${count(limit)}`)];
}

/** @param {View} view */
export function vhostsPage({ signal, vhost: current, mayChange, reopen }) {
  /** @param {Vhost} vhost */
  function actions(vhost) {
    const gone = vhost.name === current ? () => (location.hash = href("/", "vhosts")) : reopen;
    return [
      rowAction("Edit", vhost.name, () => openVhost(vhost, list.refresh)),
      vhost.name !== "/" && rowAction("Delete", vhost.name, () => confirmDelete(vhost, gone)),
    ];
  }
  /** @type {List} */
  const list = pagedList(signal, {
    route: "v5/vhosts",
    noun: "virtual host",
    search: "Search by name or description",
    columns: [
      ["Name", (/** @type {Vhost} */ { name }) => named(name, href(name, "queues")), "", "name"],
      ["Description", ({ description }) => description, "wrap"],
      ["Queues", (vhost) => usage(vhost.totals.queues, vhost.max_queues), "number", "queues"],
      ["Ready", ({ totals }) => count(totals.ready), "number", "ready"],
      ["Unacked", ({ totals }) => count(totals.unacked), "number", "unacked"],
      ["Size", ({ totals }) => size(totals.bytes), "number", "bytes"],
      ["Connections", (vhost) => usage(vhost.connections, vhost.max_connections), "number", "connections"],
      mayChange && ["Actions", actions, "actions"],
    ],
    whenEmpty: () => empty("vhosts", "No virtual hosts", "Create one here."),
  });
  const create = mayChange && button("Create", () => openVhost(null, reopen), "primary", "plus");
  return [heading("Virtual Hosts", "Each has its own queues, exchanges, topics and permissions.", create), list.node];
}
