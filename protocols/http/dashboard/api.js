// Requests to the broker, and the token that signs them.

const TOKEN = "triq-token";
const PATIENCE_MS = 60_000;

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if there was no answer.
   * @param {string} [code]
   */
  constructor(message, status, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** It lasts as long as the tab. No cookie is used, so no other site can make a request that carries it. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  /** @param {string | null} value */
  set: (value) => (value === null ? sessionStorage.removeItem(TOKEN) : sessionStorage.setItem(TOKEN, value)),
};

let signedIn = Promise.resolve();

/**
 * Holds back all requests but that of signing in, which would only be refused meanwhile.
 * @param {Promise<void>} signingIn
 */
export function holdRequests(signingIn) {
  signedIn = signingIn;
}

/**
 * A tag for paths, which encodes the names in them.
 * @param {TemplateStringsArray} parts
 * @param {string[]} names
 */
export function path(parts, ...names) {
  // A browser resolves these even when they are encoded, and the request would go to something else.
  if (names.some((name) => name === "." || name === "..")) {
    throw new ApiError('A browser cannot address the names "." and "..". Use the command line.', 0);
  }
  return String.raw(parts, ...names.map(encodeURIComponent));
}

/** @typedef {Record<string, string | number | undefined>} Query */

/**
 * @template T
 * @param {string} method
 * @param {string} route What follows `/api/`.
 * @param {{ query?: Query, body?: unknown }} [options] Empty parameters are left out.
 * @returns {Promise<T>}
 */
export async function request(method, route, { query = {}, body } = {}) {
  if (route !== "v5/login") await signedIn;
  // Relative, so that a proxy may serve the dashboard under a prefix.
  const url = new URL(`api/${route}`, document.baseURI);
  for (const [name, value] of Object.entries(query)) if (value) url.searchParams.set(name, String(value));
  // The first keeps the browser's own sign-in dialog away.
  const headers = new Headers({ "X-Requested-With": "triq", "Content-Type": "application/json" });
  const sent = token.get();
  if (sent) headers.set("Authorization", `Bearer ${sent}`);
  const signal = method === "GET" ? AbortSignal.timeout(PATIENCE_MS) : null;
  const response = await fetch(url, { method, headers, body: JSON.stringify(body), signal }).catch(() => {
    throw new ApiError("The broker does not answer.", 0);
  });
  const answer = response.status === 204 || response.status === 201 ? null : await response.json().catch(() => null);
  if (response.ok) return answer;
  if (response.status === 401 && sent === token.get()) dispatchEvent(new Event("signedout"));
  // A publish has a code for its message.
  const message = answer?.explanation ?? answer?.message ?? answer?.reason ?? `The broker answered ${response.status}.`;
  throw new ApiError(message, response.status, answer?.code);
}

/**
 * @template T
 * @param {string} route
 * @param {Query} [query]
 * @returns {Promise<T>}
 */
export function get(route, query) {
  return request("GET", route, { query });
}

/**
 * The address of a page.
 * @param {string} vhost
 * @param {string[]} segments
 */
export function href(vhost, ...segments) {
  return `#/${segments.map(encodeURIComponent).join("/")}${vhost === "/" ? "" : `?${new URLSearchParams({ vhost })}`}`;
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}
