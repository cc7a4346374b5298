// Naming something that exists, where a menu of all would be too long or too easy to get wrong.

import { get } from "./api.js";
import { h, update } from "./dom.js";
import { text } from "./fields.js";
import { openDialog } from "./forms.js";
import { afterTyping } from "./list.js";
import { notice } from "./widgets.js";

/** @import { Child } from "./dom.js" */
/** @import { Paged } from "./types.js" */

const SUGGESTIONS_MAX = 20;

/**
 * A field that starts empty, and suggests the names that a list finds for what is typed.
 * @param {string} name
 * @param {string} label
 * @param {string} route
 * @param {string} [vhost]
 */
export function nameField(name, label, route, vhost) {
  const suggestions = h("datalist", { id: `names-${name}-${route}` });
  async function suggest() {
    const search = field.read();
    /** @type {Paged<{ name: string }> | null} */
    const found = await get(route, { vhost, search, limit: SUGGESTIONS_MAX }).catch(() => null);
    if (search === field.read())
      update(
        suggestions,
        found?.data.map(({ name }) => h("option", { value: name })),
      );
  }
  const attributes = { required: true, list: suggestions.id, placeholder: "Type to search" };
  const field = text(name, label, "", { attributes });
  field.node.addEventListener("input", afterTyping(suggest));
  field.node.append(suggestions);
  return field;
}

/**
 * Asks for the name to be typed, before a deletion that has more to it than most.
 * @param {string} title
 * @param {string} name
 * @param {[headline: string, detail: Child]} consequence
 * @param {() => Promise<unknown>} run
 */
export function confirmByName(title, name, consequence, run) {
  const typed = text("confirmation", "Name", "", {
    hint: ["Type ", h("strong", "", name), " to confirm."],
    attributes: { required: true },
  });
  openDialog(title, h("div", "stack question", notice("warning", ...consequence), typed.node), {
    label: "Delete",
    isDestructive: true,
    run() {
      if (typed.read().trim() !== name.trim()) throw new Error("confirmation: that is not its name");
      return run();
    },
  });
}
