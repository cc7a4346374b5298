// The parts that pages are made of.

import { ApiError, messageOf } from "./api.js";
import { h, icon, svg, update } from "./dom.js";
import { count } from "./format.js";

/** @import { Child, Icon } from "./dom.js" */
/** @import { Paged, Protocol } from "./types.js" */

const REFRESH_MS = 2000;
const TOAST_MS = 5000;
const TYPING_PAUSE_MS = 200;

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

/** @param {Protocol} protocol */
export function protocolBadge(protocol) {
  return h("span", `protocol ${protocol}`, protocol.toUpperCase());
}

/** @param {string | null | undefined} text */
export function code(text) {
  return text ? h("code", { title: text }, text) : h("span", "muted", "–");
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

/**
 * @template T
 * @typedef {[title: string, cell: (row: T) => Child, look?: "number" | "actions" | "wrap"] | false} Column
 */

/**
 * @template T
 * @param {T[]} rows
 * @param {Column<T>[]} columns
 * @param {Node} [whenEmpty]
 */
export function table(rows, columns, whenEmpty) {
  if (rows.length === 0 && whenEmpty) return whenEmpty;
  const shown = columns.filter((column) => column !== false);
  const head = h(
    "tr",
    "",
    shown.map(([title, , look]) => h("th", { scope: "col", class: look }, title)),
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

/** Where a list has got to. It serves routes that go by page and those that go by cursor. */
export class Pager {
  /** @type {(string | undefined)[]} The cursor of each page after the first. */
  #cursors = [];

  /** @param {number} limit */
  constructor(limit) {
    this.limit = limit;
  }

  get query() {
    const cursor = this.#cursors.at(-1);
    return cursor ? { limit: this.limit, cursor } : { limit: this.limit, page: this.#cursors.length + 1 };
  }

  reset() {
    this.#cursors = [];
  }

  /**
   * @param {Paged<unknown>} page
   * @param {() => unknown} refresh
   */
  controls({ meta }, refresh) {
    if (!meta.hasnext && this.#cursors.length === 0) return null;
    const shown = [...this.#cursors];
    /** @type {(label: string, cursors: typeof shown, isPossible: boolean) => Node} */
    const turn = (label, cursors, isPossible) => {
      const element = button(label, () => {
        this.#cursors = cursors;
        return refresh();
      });
      element.disabled = !isPossible;
      return element;
    };
    const total = meta.count === undefined ? "" : ` · ${count(meta.count)} in all`;
    return h(
      "nav",
      { class: "pager", "aria-label": "Pages" },
      h("span", "muted", `Page ${shown.length + 1}${total}`),
      turn("Previous", shown.slice(0, -1), shown.length > 0),
      turn("Next", [...shown, meta.cursor], meta.hasnext),
    );
  }
}

/**
 * `/` moves the focus to it.
 * @param {string} label
 * @param {() => void} changed
 */
export function searchBox(label, changed) {
  let timer = 0;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(changed, TYPING_PAUSE_MS);
  };
  return h("input", { type: "search", placeholder: label, "aria-label": label, "aria-keyshortcuts": "/", oninput });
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

/**
 * A live list of a route that has pages and a search.
 * @template T
 * @param {AbortSignal} signal
 * @param {string} searchLabel
 * @param {(search: string, page: Pager["query"]) => Promise<Paged<T>>} load
 * @param {Column<T>[]} columns
 * @param {() => Node} whenEmpty
 * @param {{ repeats?: boolean }} [options]
 */
export function searchableList(signal, searchLabel, load, columns, whenEmpty, options) {
  const pager = new Pager(50);
  const search = searchBox(searchLabel, () => {
    pager.reset();
    list.refresh();
  });
  /** @type {ReturnType<typeof live>} */
  const list = live(
    signal,
    async () => {
      const page = await load(search.value, pager.query);
      const nothing = search.value ? empty("inbox", "No match", "Nothing here matches the search.") : whenEmpty();
      return h("div", "", table(page.data, columns, nothing), pager.controls(page, list.refresh));
    },
    options,
  );
  return { node: h("section", "card", h("header", "", search), list.node), refresh: list.refresh };
}
