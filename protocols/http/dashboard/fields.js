// The fields of forms. Each is named as the API names it, which is how an error finds its field.

import { h } from "./dom.js";
import { TIME_UNITS, exactUnit } from "./format.js";

/** @import { Attributes, Child } from "./dom.js" */

/**
 * @template T
 * @typedef {{ name: string, node: HTMLElement, read: () => T, isChanged: () => boolean }} Field
 */
/** @typedef {{ hint?: Child, attributes?: Attributes }} Options */

let lastId = 0;

/**
 * @template T
 * @param {string} name
 * @param {string} label
 * @param {HTMLElement} control What the label is for.
 * @param {() => T} read
 * @param {{ hint?: Child, look?: string, row?: Child }} options `row` holds the control, with what stands beside it.
 * @returns {Field<T>}
 */
function field(name, label, control, read, { hint, look = "", row = control }) {
  const id = `field-${++lastId}`;
  control.id = id;
  control.setAttribute("aria-describedby", `${id}-error ${id}-hint`);
  const notes = [
    h("p", { class: "error", id: `${id}-error` }),
    hint && h("p", { class: "hint", id: `${id}-hint` }, hint),
  ];
  const node = h("div", { class: `field ${look}`, "data-field": name }, h("label", { for: id }, label), row, notes);
  const first = JSON.stringify(read());
  return { name, node, read, isChanged: () => JSON.stringify(read()) !== first };
}

/**
 * Spaces around what is typed are dropped, since nobody would see them later. A value that was there already keeps its
 * own, and so does what someone signs in with.
 * @param {string} name
 * @param {string} label
 * @param {string} value
 * @param {Options} [options]
 */
export function text(name, label, value, { hint, attributes } = {}) {
  const input = h("input", { type: "text", value, spellcheck: "false", autocomplete: "off", ...attributes });
  const isExact = () => input.value === value || input.type === "password" || input.autocomplete === "username";
  const read = () => (isExact() ? input.value : input.value.trim());
  // So that a required field with nothing but spaces counts as empty.
  input.addEventListener("change", () => (input.value = read()));
  return field(name, label, input, read, { hint });
}

/**
 * For a question about a text, where a stray space may be the very answer.
 * @param {string} name
 * @param {string} label
 * @param {string} value
 * @param {Options} [options]
 */
export function exactText(name, label, value, { hint, attributes } = {}) {
  const input = h("input", { type: "text", value, spellcheck: "false", autocomplete: "off", ...attributes });
  return field(name, label, input, () => input.value, { hint });
}

/**
 * @param {string} name
 * @param {string} label
 * @param {string} value
 * @param {Options} [options]
 */
export function longText(name, label, value, { hint, attributes } = {}) {
  const area = h("textarea", { rows: 5, spellcheck: "false", ...attributes }, value);
  return field(name, label, area, () => area.value, { hint, look: "wide" });
}

/**
 * Headers, written as `name: value` on a line each.
 * @param {string} name
 * @param {string} label
 * @param {string} value
 * @param {Options} [options]
 * @returns {Field<Record<string, string>>}
 */
export function headerLines(name, label, value, options) {
  const lines = longText(name, label, value, options);
  /** @param {string} line */
  function pair(line) {
    const colon = line.indexOf(":");
    if (colon < 1) throw new Error(`${name}: each line must be a name, a colon and a value`);
    return [line.slice(0, colon).trim(), line.slice(colon + 1).trim()];
  }
  const written = () => lines.read().split("\n");
  return {
    ...lines,
    read: () =>
      Object.fromEntries(
        written()
          .filter((line) => line.trim())
          .map(pair),
      ),
  };
}

/**
 * Reads as `null` when it is empty, which only an optional one may be.
 * @param {string} name
 * @param {string} label
 * @param {number | null} value
 * @param {Options} [options]
 */
export function number(name, label, value, { hint, attributes } = {}) {
  const input = h("input", { type: "number", value, min: 0, required: true, ...attributes });
  return field(name, label, input, () => (input.value === "" ? null : input.valueAsNumber), { hint });
}

/**
 * @param {Record<string, string>} choices Labels by value.
 * @param {string} value
 * @param {Attributes} [attributes]
 */
export function menu(choices, value, attributes = {}) {
  const options = Object.entries(choices).map(([each, label]) =>
    h("option", { value: each, selected: each === value }, label),
  );
  return h("select", attributes, options);
}

/**
 * @param {string} name
 * @param {string} label
 * @param {Record<string, string>} choices
 * @param {string} value
 * @param {Options} [options]
 */
export function choice(name, label, choices, value, { hint, attributes } = {}) {
  const select = menu(choices, value, attributes);
  return field(name, label, select, () => select.value, { hint });
}

/**
 * @param {string} name
 * @param {string} label
 * @param {boolean} checked
 * @param {Options} [options]
 */
export function toggle(name, label, checked, { hint, attributes } = {}) {
  const input = h("input", { type: "checkbox", role: "switch", checked, ...attributes });
  return field(name, label, input, () => input.checked, { hint, look: "toggle wide" });
}

/**
 * A number and a unit, read as `7d`.
 * @param {string} name
 * @param {string} label
 * @param {number | "infinity"} ms
 * @param {{ hint?: Child, none?: string }} [options] `none` labels the choice that reads as `infinity`, if it is offered.
 */
export function duration(name, label, ms, { hint, none } = {}) {
  const [unit, unitMs] = ms === "infinity" ? [ms, 1] : exactUnit(ms);
  const value = ms === "infinity" ? null : ms / unitMs;
  const amount = h("input", { type: "number", min: 0, step: "any", required: true, value, disabled: value === null });
  const choices = Object.fromEntries(TIME_UNITS.map(([unit, , name]) => [unit, `${name}s`]));
  const onchange = () => (amount.disabled = units.value === "infinity");
  /** @type {HTMLSelectElement} */
  const units = menu(none ? { ...choices, infinity: none } : choices, unit, {
    "aria-label": `Unit of ${label}`,
    onchange,
  });
  const read = () => (units.value === "infinity" ? units.value : amount.valueAsNumber + units.value);
  return field(name, label, amount, read, { hint, row: h("div", "joined", amount, units) });
}

/**
 * A switch, and a number or a size. Off reads as `infinity`.
 * @param {string} name
 * @param {string} label
 * @param {number | string} value
 * @param {{ hint?: Child, example: string, none?: string }} options `none` is shown while it is off.
 */
export function limit(name, label, value, { hint, example, none = "No limit" }) {
  const checked = value !== "infinity";
  const input = h("input", { type: "text", required: true, autocomplete: "off", value: checked ? value : "" });
  const follow = () => Object.assign(input, { disabled: !on.checked, placeholder: on.checked ? example : none });
  /** @type {HTMLInputElement} */
  const on = h("input", { type: "checkbox", role: "switch", checked, "aria-label": `Set ${label}`, onchange: follow });
  follow();
  function typed() {
    const written = input.value.trim();
    // The pages write numbers with commas.
    return /^(\d+|\d{1,3}(,\d{3})+)$/.test(written) ? Number(written.replaceAll(",", "")) : written;
  }
  return field(name, label, input, () => (on.checked ? typed() : "infinity"), {
    hint,
    row: h("div", "joined", on, input),
  });
}

/**
 * Fields that are shown and checked only while a condition on the rest of the form holds.
 * @param {Field<unknown>} decider
 * @param {() => boolean} holds
 * @param {Child[]} content
 */
export function when(decider, holds, ...content) {
  const group = h("fieldset", "fields wide", ...content);
  const follow = () => (group.hidden = group.disabled = !holds());
  decider.node.addEventListener("change", follow);
  follow();
  return group;
}

/**
 * @param {Field<unknown>[]} fields
 * @returns {Record<string, unknown>}
 */
export function valuesOf(fields) {
  return Object.fromEntries(fields.map((field) => [field.name, field.read()]));
}

/**
 * Sending only these leaves alone what someone else has changed meanwhile, and what a configuration file sets.
 * @param {Field<unknown>[]} fields
 */
export function changesOf(fields) {
  return valuesOf(fields.filter((field) => field.isChanged()));
}

/** @param {{ node: Node }[]} fields */
export function nodesOf(...fields) {
  return fields.map((field) => field.node);
}
