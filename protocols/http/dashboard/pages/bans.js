// The client ids, users and addresses that are kept out.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, nodesOf, text } from "../fields.js";
import { moment } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { button, card, empty, rowAction, table } from "../widgets.js";

/** @import { Ban, BanPage } from "../types.js" */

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

/**
 * @param {BanPage} bans
 * @param {() => unknown} changed
 */
export function bansCard({ data, meta }, changed) {
  /** @param {Ban} ban */
  function lift({ as, who }) {
    const question = ["Let ", h("strong", "", who), " in again?"];
    return rowAction("Lift", `the ban of ${who}`, () =>
      confirmThen("Lift", "Ban", question, () => request("DELETE", path`v5/banned/${as}/${who}`).then(changed)),
    );
  }
  return card(
    meta.count > data.length ? `Bans (${data.length} of ${meta.count})` : "Bans",
    button("Add Ban", () => openBan(changed)),
    table(
      data,
      [
        ["Kind", ({ as }) => KINDS[as]],
        ["Who", ({ who }) => h("span", { class: "name", title: who }, who)],
        ["Reason", ({ reason }) => reason],
        ["Until", ({ until }) => (until === "infinity" ? "No end" : moment(until))],
        ["Actions", lift, "actions"],
      ],
      empty("rules", "No bans", "A ban keeps out a client id, a user or an address, whatever its credentials."),
    ),
  );
}
