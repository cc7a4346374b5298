// A list that the broker searches, filters, sorts and pages.

import { Place } from "./address.js";
import { get } from "./api.js";
import { h, update } from "./dom.js";
import { count, plural } from "./format.js";
import { button, card, empty, live, notice, plainHeader, table } from "./widgets.js";

/** @import { Values } from "./address.js" */
/** @import { Query } from "./api.js" */
/** @import { Child } from "./dom.js" */
/** @import { Meta, Paged } from "./types.js" */
/** @import { Column, Header } from "./widgets.js" */

const TYPING_PAUSE_MS = 200;
const FIRST_PAGE = { page: "", cursors: "" };

/**
 * @template T
 * @typedef {object} ListOptions
 * @property {string} route
 * @property {(row: T) => string} [searchedIn] For a short list that the route gives whole. It is searched and sorted here.
 * @property {(route: string, query: Query) => Promise<T[]>} [readAll] For such a list, if its route needs more than a plain GET.
 * @property {string} noun What it lists, for the total.
 * @property {string} search The label of its search box.
 * @property {Column<T>[] | ((rows: T[]) => Column<T>[])} columns
 * @property {() => Node} whenEmpty
 * @property {Query} [query] What the user chooses takes the place of these.
 * @property {(query: Query) => Query} [adapt] Has the last word on a request.
 * @property {Record<string, Record<string, string>>} [filters] For each parameter, the labels of its values.
 * @property {Values} [resets] What a change of filter also sets.
 * @property {(meta: Meta) => Child[]} [summary] What follows the total.
 * @property {[title: string, actions: Child]} [card] For one that is not the whole page.
 * @property {string} [prefix] Of its parameters in the address, on a page with several lists.
 * @property {number} [limit]
 * @property {boolean} [repeats]
 */

/**
 * Calls `act` once the typing has paused.
 * @param {() => unknown} act
 */
export function afterTyping(act) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(act, TYPING_PAUSE_MS);
  };
}

/**
 * Where a list has got to. A route goes by page or by cursor, and `cursors` has that of each page after the first.
 * @param {Place} place
 */
function position(place) {
  const cursors = place.get("cursors").split(",").filter(Boolean);
  return { cursors, page: cursors.length > 0 ? cursors.length + 1 : Math.max(1, parseInt(place.get("page")) || 1) };
}

/**
 * @param {Place} place
 * @param {Meta} meta
 * @param {number} limit
 * @param {(values: Values) => unknown} go
 */
function pager(place, meta, limit, go) {
  const { cursors, page } = position(place);
  if (!meta.hasnext && page === 1) return null;
  /** @type {(label: string, isPossible: boolean, values: Values) => Node} */
  const turn = (label, isPossible, values) =>
    Object.assign(
      button(label, () => go(values)),
      { disabled: !isPossible },
    );
  const pages = meta.count === undefined ? "" : ` of ${count(Math.ceil(meta.count / limit))}`;
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    h("span", "muted", `Page ${count(page)}${pages}`),
    turn("Previous", page > 1, cursors.length > 0 ? { cursors: cursors.slice(0, -1).join() } : { page: page - 1 }),
    turn("Next", meta.hasnext, meta.cursor ? { cursors: [...cursors, meta.cursor].join() } : { page: page + 1 }),
  );
}

/**
 * @param {Meta} meta
 * @param {string} noun
 */
function totals({ count: all, searched, sorted, hasnext }, noun) {
  return [
    all !== undefined && plural(all, noun),
    sorted !== undefined && `sorted among the first ${count(sorted)}`,
    searched !== undefined && `Searched ${plural(searched, noun)}${hasnext ? ", and Next goes on" : ", to the end"}`,
  ];
}

/**
 * What the broker does for a long list.
 * @template T
 * @param {T[]} rows
 * @param {(row: T) => string} searchedIn
 * @param {Query} query
 * @returns {Paged<T>}
 */
function pageOf(rows, searchedIn, { search = "", sort, sort_reverse, page, limit }) {
  const found = rows.filter((row) => searchedIn(row).toLowerCase().includes(String(search).toLowerCase()));
  /** @param {T} row */
  const key = (row) => Reflect.get(Object(row), String(sort));
  if (sort) found.sort((a, b) => (typeof key(a) === "number" ? key(a) - key(b) : String(key(a)).localeCompare(key(b))));
  if (sort_reverse) found.reverse();
  const end = Number(page) * Number(limit);
  return { data: found.slice(end - Number(limit), end), meta: { count: found.length, hasnext: found.length > end } };
}

/**
 * @template T
 * @param {AbortSignal} signal
 * @param {ListOptions<T>} options
 */
export function pagedList(signal, options) {
  const {
    route,
    searchedIn,
    filters = {},
    limit = 50,
    adapt = (query) => query,
    readAll = (route) => get(route),
  } = options;
  const [place, choices, summary] = [new Place(signal, options.prefix), h("div", "choices"), h("span", "muted total")];
  /** @param {Values} values */
  function go(values) {
    place.set(values);
    return list.refresh();
  }
  /** @param {Values} values */
  const restart = (values = {}) => go({ ...FIRST_PAGE, ...values });
  /** @type {(label: Child, values: Values, isCurrent?: boolean) => Node} */
  const link = (label, values, isCurrent) => {
    /** @param {Event} event */
    function onclick(event) {
      event.preventDefault();
      restart(values);
    }
    return h(
      "a",
      { href: place.href({ ...FIRST_PAGE, ...values }), "aria-current": isCurrent && "true", onclick },
      label,
    );
  };
  /** @type {Header} */
  const header = (title, look, sort) => {
    if (!sort) return plainHeader(title, look);
    const [isSorted, isReversed] = [(place.get("sort") || options.query?.sort) === sort, place.get("sort_reverse")];
    // Of numbers, one looks for the largest.
    const sort_reverse = (isSorted ? !isReversed : look === "number") ? "true" : "";
    const order = isSorted && (isReversed ? "descending" : "ascending");
    return h("th", { scope: "col", class: look || null, "aria-sort": order }, link(title, { sort, sort_reverse }));
  };
  /** @type {HTMLInputElement} */
  const search = h("input", {
    type: "search",
    value: place.get("search"),
    placeholder: options.search,
    "aria-label": options.search,
    "aria-keyshortcuts": "/",
    oninput: afterTyping(() => restart({ search: search.value.trim() })),
  });
  /** @returns {Promise<Child>} */
  async function draw() {
    const names = ["search", "sort", "sort_reverse", "from", ...Object.keys(filters)];
    const chosen = Object.fromEntries(names.map((name) => [name, place.get(name)]).filter(([, value]) => value));
    const { cursors, page } = position(place);
    update(
      choices,
      Object.entries(filters).flatMap(([name, labels]) =>
        Object.entries(labels).map(([value, label]) =>
          link(label, { ...options.resets, [name]: value }, place.get(name) === value),
        ),
      ),
    );
    const where = cursors.length > 0 ? { cursor: cursors.at(-1) } : { page };
    const query = adapt({ ...options.query, ...chosen, ...where, limit });
    /** @type {Paged<T>} */
    const { data, meta } = searchedIn
      ? pageOf(await readAll(route, query), searchedIn, query)
      : await get(route, query);
    if (data.length === 0 && page > 1 && meta.count !== undefined && !signal.aborted) {
      queueMicrotask(() => go({ page: Math.min(page - 1, Math.ceil(Number(meta.count) / limit)) }));
    }
    update(summary, [...totals(meta, options.noun), ...(options.summary?.(meta) ?? [])].filter(Boolean).join(" · "));
    const isNarrowed = Boolean(chosen.search) || (meta.count === 0 && Object.keys(filters).some((it) => chosen[it]));
    const why = meta.hasnext ? "There is none in this part. Next searches on." : "Nothing here matches.";
    const nothing = isNarrowed ? empty("inbox", "No match", why) : options.whenEmpty();
    const columns = Array.isArray(options.columns) ? options.columns : options.columns(data);
    const gaps = meta.unreachable?.map((node) =>
      notice("warning", `${node} does not answer`, "Its clients and the counts of its queues are missing here."),
    );
    return h(
      "div",
      "",
      h("div", "stack problem", gaps),
      table(data, columns, nothing, header),
      pager(place, meta, limit, go),
    );
  }
  const list = live(signal, draw, { repeats: options.repeats });
  const tools = h("header", "tools", search, choices, summary);
  const node = options.card ? card(...options.card, tools, list.node) : h("section", "card", tools, list.node);
  return { node, place, refresh: list.refresh, restart };
}

/** @typedef {{ node: HTMLElement, place: Place, refresh: () => Promise<void>, restart: (values?: Values) => Promise<void> }} List */
