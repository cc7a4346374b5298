// The client ids, users and addresses that are kept out.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, nodesOf, text } from "../fields.js";
import { moment } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { button, empty, named, rowAction } from "../widgets.js";

/** @import { List } from "../list.js" */
/** @import { Ban, View } from "../types.js" */

/** @type {Record<string, string>} */
const KINDS = { clientid: "Client ID", username: "User", peerhost: "Address" };

/** @param {() => unknown} done */
function openBan(done) {
  const kind = choice("as", "Kind", KINDS, "clientid");
  const who = text("who", "Who", "", { attributes: { required: true } });
  const reason = text("reason", "Reason", "");
  openDialog("Add Ban", h("div", "fields", nodesOf(kind, who, reason)), {
    label: "Ban",
    async run() {
      await request("POST", "v5/banned", { body: { as: kind.read(), who: who.read(), reason: reason.read() } });
      done();
    },
  });
}

/** @param {View} view */
export function bansList({ signal }) {
  /** @param {Ban} ban */
  function lift({ as, who }) {
    const question = ["Let ", h("strong", "", who), " in again?"];
    return rowAction("Lift", `the ban of ${who}`, () =>
      confirmThen("Lift", "Ban", question, () => request("DELETE", path`v5/banned/${as}/${who}`).then(list.refresh)),
    );
  }
  /** @type {List} */
  const list = pagedList(signal, {
    route: "v5/banned",
    noun: "ban",
    search: "Search by who or why",
    columns: [
      ["Kind", (/** @type {Ban} */ ban) => KINDS[ban.as]],
      ["Who", ({ who }) => named(who), "", "who"],
      ["Reason", ({ reason }) => reason, "wrap"],
      ["Until", ({ until }) => (until === "infinity" ? "No end" : moment(until)), "", "until"],
      ["Actions", lift, "actions"],
    ],
    whenEmpty: () =>
      empty("rules", "No bans", "A ban keeps out a client id, a user or an address, whatever its credentials."),
    card: ["Bans", button("Add Ban", () => openBan(list.refresh), "primary")],
  });
  return list.node;
}
