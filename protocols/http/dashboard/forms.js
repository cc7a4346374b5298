// Submitting forms, putting errors beside their fields, and dialogs.

import { ApiError, messageOf } from "./api.js";
import { h, update } from "./dom.js";
import { button, notice } from "./widgets.js";

/** @import { Child } from "./dom.js" */

const INVALID = ":is(input, select, textarea):invalid";

/** Thrown when the answer to a question is no. The form stays as it is, and shows no error. */
class Declined extends Error {}

/**
 * @param {Element} field
 * @param {string} problem
 */
function blame(field, problem) {
  const control = field.querySelector("[aria-describedby]");
  field.querySelector(".error")?.replaceChildren(problem.charAt(0).toUpperCase() + problem.slice(1));
  control?.setAttribute("aria-invalid", "true");
  field.closest("details")?.setAttribute("open", "");
}

/** @param {Element} within */
function forgive(within) {
  within.querySelectorAll(".error").forEach((error) => error.replaceChildren());
  within.querySelectorAll("[aria-invalid]").forEach((control) => control.removeAttribute("aria-invalid"));
}

/**
 * The API says `limits.max_shard_message_count: …`, and at times names a section first.
 * @param {HTMLFormElement} form
 * @param {unknown} error
 */
function blameNamedField(form, error) {
  const message =
    error instanceof ApiError && error.code === "ALREADY_EXISTS" ? `name: ${error.message}` : messageOf(error);
  const fields = [...form.querySelectorAll("[data-field]")].filter((field) => !field.closest("[hidden]"));
  const named = [...message.matchAll(/([\w.[\]-]+): /gy)].flatMap((match) => {
    const names = match[1].split(".");
    const field = fields.findLast((field) => names.includes(field.getAttribute("data-field") ?? ""));
    return field ? [{ field, problem: message.slice(match.index + match[0].length) }] : [];
  });
  const closest = named.at(-1);
  if (closest) blame(closest.field, closest.problem);
  return closest !== undefined;
}

/**
 * @param {Child} content
 * @param {Child} footer It holds the submit button.
 * @param {() => Promise<unknown>} submit
 */
export function form(content, footer, submit) {
  const problem = h("div", "problem");
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (element.ariaBusy) return;
    forgive(element);
    update(problem);
    const invalid = /** @type {NodeListOf<HTMLInputElement>} */ (element.querySelectorAll(INVALID));
    invalid.forEach((control) => blame(control.closest(".field") ?? element, control.validationMessage));
    element.ariaBusy = "true";
    try {
      if (invalid.length === 0) await submit();
    } catch (error) {
      if (!(error instanceof Declined) && !blameNamedField(element, error))
        update(problem, notice("danger", messageOf(error)));
    }
    element.ariaBusy = null;
    problem.firstElementChild?.scrollIntoView({ block: "nearest" });
    /** @type {HTMLElement | null} */ (element.querySelector("[aria-invalid]"))?.focus();
  }
  /** @param {{ target: Element }} event */
  function oninput({ target }) {
    element.toggleAttribute("data-edited", true);
    forgive(target.closest(".field") ?? target);
  }
  const element = h(
    "form",
    { novalidate: true, onsubmit, oninput },
    h("div", "body", content),
    problem,
    h("footer", "", footer),
  );
  return element;
}

/**
 * Whether someone has typed into a form there.
 * @param {ParentNode} within
 */
export function hasInput(within) {
  return within.querySelector("form[data-edited]") !== null;
}

/**
 * @param {string} label
 * @param {string} [look]
 */
export function submitButton(label, look = "primary") {
  return h("button", { type: "submit", class: `button ${look}` }, label);
}

/**
 * @param {string} title
 * @param {Child} content
 * @param {{ label: string, run: () => Promise<unknown>, isDestructive?: boolean }} [action] It closes once this succeeds.
 */
export function openDialog(title, content, action) {
  const cancel = button(action ? "Cancel" : "Close", () => dialog.close());
  // So that a stray Enter destroys nothing.
  cancel.autofocus = !action || action.isDestructive === true;
  const footer = [cancel, action && submitButton(action.label, action.isDestructive ? "destroy" : "primary")];
  const body = form(content, footer, async () => {
    await action?.run();
    dialog.close();
  });
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, h("h2", "", title), body);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * Asks in the middle of submitting a form. It resolves on yes, and on no it takes the person back to the form.
 * @param {string} title
 * @param {Child} content
 * @param {string} label
 * @returns {Promise<void>}
 */
export function askFirst(title, content, label) {
  return new Promise((resolve, reject) => {
    const dialog = openDialog(title, content, { label, run: async () => resolve(), isDestructive: true });
    dialog.addEventListener("close", () => reject(new Declined()));
  });
}

/**
 * Asks before something that cannot be undone.
 * @param {string} verb
 * @param {string} kind
 * @param {Child} consequence
 * @param {() => Promise<unknown>} run
 */
export function confirmThen(verb, kind, consequence, run) {
  openDialog(`${verb} ${kind}`, h("p", "question", consequence), { label: verb, run, isDestructive: true });
}
