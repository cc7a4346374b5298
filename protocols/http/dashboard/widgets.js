// The parts that pages are made of.

import { ApiError, messageOf } from "./api.js";
import { h, icon, svg, update } from "./dom.js";
import { ROLES, roleTitle } from "./format.js";

/** @import { Child, Icon } from "./dom.js" */
/** @import { Protocol } from "./types.js" */

const REFRESH_MS = 2000;
const TOAST_MS = 5000;
/** Every name fits in this. A topic may have 65,535 bytes. */
const SHOWN_CHARACTERS = 256;
/** A name of up to this length stays on one line, however narrow its table is. */
const UNBROKEN_CHARACTERS = 18;

/** @type {Protocol[]} */
export const PROTOCOLS = ["mqtt", "amqp", "resp", "http"];

/**
 * @param {Child} title
 * @param {Child} subtitle
 * @param {Child[]} actions
 */
export function heading(title, subtitle, ...actions) {
  const text = h("div", "", h("h1", { tabindex: -1 }, title), h("p", "muted", subtitle));
  return h("header", "heading", text, h("div", "actions", actions.flat(2)));
}

/**
 * @param {string} label
 * @param {() => unknown} act
 * @param {"" | "primary" | "danger"} [look]
 * @param {Icon} [symbol]
 */
export function button(label, act, look = "", symbol) {
  const onclick = () =>
    Promise.resolve()
      .then(act)
      .catch((error) => toast(messageOf(error), "danger"));
  return h("button", { type: "button", class: `button ${look}`, onclick }, symbol && icon(symbol), label);
}

/**
 * A button in a row. A screen reader hears which row.
 * @param {string} label
 * @param {string} subject
 * @param {() => unknown} act
 */
export function rowAction(label, subject, act) {
  const element = button(label, act);
  element.className = "row-action";
  element.ariaLabel = `${label} ${subject}`;
  return element;
}

/**
 * @param {string} title
 * @param {Child} aside
 * @param {Child[]} content
 */
export function card(title, aside, ...content) {
  const head = h("header", "", h("h2", "", title), h("div", "actions", aside));
  return h("section", { class: "card", "aria-label": title }, head, ...content);
}

/**
 * @param {string} text
 * @param {string} [tone]
 */
export function badge(text, tone = "") {
  return h("span", `badge ${tone}`, text);
}

/** @param {{ role: string, rights: string[] }} holder */
export function roleBadge(holder) {
  const title = roleTitle(holder);
  return badge(title, holder.role === "administrator" ? "info" : title === ROLES[holder.role] ? "" : "warning");
}

/** @param {Protocol} protocol */
export function protocolBadge(protocol) {
  return h("span", `protocol ${protocol}`, protocol.toUpperCase());
}

/**
 * Long texts mostly differ near an end, so it is the middle that goes.
 * @param {string} text
 */
function shortened(text) {
  const half = SHOWN_CHARACTERS / 2;
  return text.length > SHOWN_CHARACTERS ? `${text.slice(0, half)} … ${text.slice(-half)}` : text;
}

/**
 * The classes of a name or a topic.
 * @param {string} text
 */
function looksOf(text) {
  return [text.length > UNBROKEN_CHARACTERS && "long", text !== text.trim() && "spaced"].filter(Boolean).join(" ");
}

/** @param {string | null | undefined} text */
export function code(text) {
  return text ? h("code", { class: looksOf(text) || null, title: text }, shortened(text)) : h("span", "muted", "–");
}

/**
 * A name in a table, which wraps if it is long.
 * @param {string | null} name
 * @param {string} [href]
 */
export function named(name, href) {
  return name
    ? h(href ? "a" : "span", { class: `name ${looksOf(name)}`, href, title: name }, shortened(name))
    : code(null);
}

/** @param {[label: string, value: string, note?: Child][]} figures */
export function tiles(figures) {
  /** @param {(typeof figures)[0]} figure */
  const tile = ([label, value, note]) => h("div", "", h("dt", "", label), h("dd", "", value), h("dd", "note", note));
  return h("dl", "tiles", figures.map(tile));
}

/** @param {[string, Child][]} rows Those without a value are left out. */
export function facts(rows) {
  const present = rows.filter(([, value]) => value);
  return h(
    "dl",
    "facts",
    present.map(([name, value]) => [h("dt", "", name), h("dd", "", value)]),
  );
}

/**
 * @param {number} share From 0 to 1.
 * @param {string} tone
 */
export function bar(share, tone) {
  const width = `${share > 0 ? Math.max(1.5, Math.min(100, share * 100)) : 0}%`;
  return svg("svg", { class: `bar ${tone}`, "aria-hidden": "true" }, svg("rect", { width, height: "100%", rx: 3 }));
}

/**
 * @param {"warning" | "danger" | "info"} tone
 * @param {Child} title
 * @param {Child} [text]
 */
export function notice(tone, title, text) {
  const body = h("div", "", h("strong", "", title), text && h("p", "", text));
  return h(
    "div",
    { class: `notice ${tone}`, role: tone === "danger" ? "alert" : "note" },
    icon(tone === "info" ? tone : "warning"),
    body,
  );
}

/**
 * @param {Icon} symbol
 * @param {string} title
 * @param {Child} text
 */
export function empty(symbol, title, text) {
  return h("div", "empty", icon(symbol), h("strong", "", title), h("p", "", text));
}

/** @typedef {"" | "number" | "actions" | "wrap"} Look */
/** @typedef {(title: string, look: Look, sort?: string) => Node} Header */

/** @type {Header} */
export const plainHeader = (title, look) => h("th", { scope: "col", class: look || null }, title);

/**
 * `sort` is what the API calls the column, if it can sort by it.
 * @template T
 * @typedef {[title: string, cell: (row: T) => Child, look?: Look, sort?: string] | false} Column
 */

/**
 * @template T
 * @param {T[]} rows
 * @param {Column<T>[]} columns
 * @param {Node} [whenEmpty]
 * @param {Header} [header]
 */
export function table(rows, columns, whenEmpty, header = plainHeader) {
  if (rows.length === 0 && whenEmpty) return whenEmpty;
  const shown = columns.filter((column) => column !== false);
  const head = h(
    "tr",
    "",
    shown.map(([title, , look, sort]) => header(title, look ?? "", sort)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      "",
      shown.map(([, cell, look]) => h("td", look ?? "", cell(row))),
    ),
  );
  return h("div", "table", h("table", "", h("thead", "", head), h("tbody", "", body)));
}

/** @param {[label: string, href: string, isCurrent: boolean][]} links */
export function tabs(links) {
  return h(
    "nav",
    "tabs",
    links.map(([label, href, isCurrent]) => h("a", { href, "aria-current": isCurrent && "page" }, label)),
  );
}

/**
 * @param {string} text
 * @param {"" | "danger"} [tone]
 */
export function toast(text, tone = "") {
  const element = h("div", `toast ${tone}`, text);
  document.getElementById("toasts")?.append(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/**
 * An element that draws itself, and again every two seconds while it can be seen. A failure is shown above what it drew
 * last, unless the thing is gone or forbidden.
 * @param {AbortSignal} signal
 * @param {() => Promise<Child>} draw
 * @param {{ repeats?: boolean }} [options]
 */
export function live(signal, draw, { repeats = true } = {}) {
  const [problem, content] = [h("div", "problem"), h("div", "stack", h("p", "loading", "Loading…"))];
  let [latest, timer] = [0, 0];
  const tick = () => {
    if (document.hidden && !signal.aborted) timer = setTimeout(tick, REFRESH_MS);
    else refresh();
  };
  async function refresh() {
    if (signal.aborted) return;
    clearTimeout(timer);
    const mine = ++latest;
    const outcome = await draw().then(
      (drawn) => ({ drawn }),
      (/** @type {unknown} */ error) => ({ error }),
    );
    if (mine !== latest) return;
    if ("drawn" in outcome) {
      update(problem);
      update(content, outcome.drawn);
    } else {
      const isFinal = outcome.error instanceof ApiError && [400, 403, 404].includes(outcome.error.status);
      update(
        problem,
        notice(
          "danger",
          messageOf(outcome.error),
          repeats && !isFinal && "Trying again. What is shown may be out of date.",
        ),
      );
      if (isFinal || content.querySelector(":scope > .loading")) update(content);
    }
    if (repeats) timer = setTimeout(tick, REFRESH_MS);
  }
  queueMicrotask(refresh);
  return { node: h("div", "live", problem, content), refresh };
}
