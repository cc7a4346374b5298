// The page's address. It also holds where each list has got to, so that Back, a reload and a shared link keep the place.

/** @typedef {Record<string, string | number>} Values */

/** @param {string} hash */
function split(hash) {
  const [path, query] = hash.replace(/^#\/?/, "").split("?");
  return { path, query: new URLSearchParams(query) };
}

export function readAddress() {
  const { path, query } = split(location.hash);
  const vhost = query.get("vhost") ?? "/";
  try {
    return { vhost, segments: path.split("/").map(decodeURIComponent) };
  } catch {
    return { vhost, segments: [path] };
  }
}

/**
 * An address with these parameters. An empty value removes one.
 * @param {string} hash
 * @param {Values} values
 */
export function withQuery(hash, values) {
  const { path, query } = split(hash);
  for (const [name, value] of Object.entries(values)) {
    if (value) query.set(name, String(value));
    else query.delete(name);
  }
  return `#/${path}${query.size > 0 ? `?${query}` : ""}`;
}

/** One list's parameters in the address. */
export class Place {
  #hash = location.hash;

  /**
   * @param {AbortSignal} signal Once the page is left, the address is another's.
   * @param {string} [prefix] For a page with several lists.
   */
  constructor(signal, prefix = "") {
    this.signal = signal;
    this.prefix = prefix;
  }

  /** @param {string} name */
  get(name) {
    return split(this.#hash).query.get(this.prefix + name) ?? "";
  }

  /** @param {Values} values */
  href(values) {
    const prefixed = Object.entries(values).map(([name, value]) => [this.prefix + name, value]);
    return withQuery(location.hash, Object.fromEntries(prefixed));
  }

  /** @param {Values} values */
  set(values) {
    if (this.signal.aborted || split(location.hash).path !== split(this.#hash).path) return;
    this.#hash = this.href(values);
    history.replaceState(history.state, "", this.#hash);
  }
}

/** @type {{ plain: string, hash: string, state: unknown } | undefined} The list that was last left for one of its rows. */
let above;
/** @type {unknown} */
let stateAtClick;

/** Call it before a link is followed. */
export function noteScroll() {
  stateAtClick = { scroll: scrollY };
  history.replaceState(stateAtClick, "");
}

/**
 * Has a link from a row's page up to its list find the list as it was left, as Back does.
 * @param {string} oldHash
 */
export function resumeList(oldHash) {
  const [from, to] = [split(oldHash), split(location.hash)];
  if (to.path.startsWith(`${from.path}/`)) {
    const plain = withQuery(`#/${from.path}`, { vhost: from.query.get("vhost") ?? "" });
    above = { plain, hash: oldHash, state: stateAtClick };
  } else if (from.path.startsWith(`${to.path}/`) && location.hash === above?.plain) {
    history.replaceState(above.state, "", above.hash);
  }
}

/**
 * Scrolls to where the page was left, once it has grown enough for that.
 * @param {Element} page
 * @param {AbortSignal} signal
 */
export function restoreScroll(page, signal) {
  const wanted = history.state?.scroll ?? 0;
  const observer = new ResizeObserver(() => {
    if (document.documentElement.scrollHeight - innerHeight < wanted) return;
    scrollTo(0, wanted);
    observer.disconnect();
  });
  scrollTo(0, 0);
  observer.observe(page);
  signal.addEventListener("abort", () => observer.disconnect());
}
