// The dashboard's entry: signing in, the frame around the pages, and finding the page for an address.

import { noteScroll, readAddress, restoreScroll, resumeList } from "./address.js";
import { ApiError, get, href, messageOf, request, token } from "./api.js";
import { h, icon } from "./dom.js";
import { menu, nodesOf, text, valuesOf } from "./fields.js";
import { roleTitle } from "./format.js";
import { form, submitButton } from "./forms.js";
import { autoSubscribePage } from "./pages/auto-subscribe.js";
import { clientsPage } from "./pages/clients.js";
import { delayedPage } from "./pages/delayed.js";
import { exchangesPage } from "./pages/exchanges.js";
import { nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { policiesPage } from "./pages/policies.js";
import { queuesPage } from "./pages/queues.js";
import { retainedPage } from "./pages/retained.js";
import { settingsPage } from "./pages/settings.js";
import { streamsPage } from "./pages/streams.js";
import { tracePage } from "./pages/trace.js";
import { usersPage } from "./pages/users.js";
import { signInAgain } from "./sign-in-again.js";
import { vhostsPage } from "./pages/vhosts.js";
import { button, empty, notice, toast } from "./widgets.js";

/** @import { Child, Icon } from "./dom.js" */
/** @import { Me, View } from "./types.js" */
/** @typedef {[path: string, title: string, icon: Icon, page: (view: View) => Child]} Entry */

const THEME = "triq-theme";
const RETRY_MS = 2000;

/** @type {Entry[]} */
const BROKER = [
  ["", "Overview", "overview", overviewPage],
  ["queues", "Queues", "queues", queuesPage],
  ["streams", "Streams", "streams", streamsPage],
  ["exchanges", "Exchanges", "exchanges", exchangesPage],
  ["clients", "Clients", "clients", clientsPage],
  ["retained", "Retained Messages", "retained", retainedPage],
  ["delayed", "Delayed Messages", "delayed", delayedPage],
  ["trace", "Trace", "trace", tracePage],
  ["nodes", "Nodes", "nodes", nodesPage],
];
/** @type {Entry[]} */
const MANAGEMENT = [
  ["settings", "MQTT Settings", "settings", settingsPage],
  ["auto-subscribe", "Auto Subscribe", "rules", autoSubscribePage],
  ["policies", "Policies", "policies", policiesPage],
  ["vhosts", "Virtual Hosts", "vhosts", vhostsPage],
  ["users", "Users", "users", usersPage],
];

let leaving = new AbortController();
/** @type {string | null} */
let username = null;

/** Stops all that the current screen does, and returns the signal of the next. */
function leave() {
  leaving.abort();
  leaving = new AbortController();
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
  return leaving.signal;
}

/**
 * @param {string} title
 * @param {Node[]} content
 */
function show(title, ...content) {
  document.title = `${title} · triq`;
  document.getElementById("app")?.replaceChildren(...content);
}

function brand() {
  return h("div", "brand", h("img", { src: "assets/logo.svg", alt: "" }), "triq");
}

function switchTheme() {
  const root = document.documentElement;
  const current = root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  root.dataset.theme = current === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

function showSignIn() {
  if (document.querySelector(".gate form")) return;
  leave();
  token.set(null);
  const fields = [
    text("username", "Username", "", { attributes: { required: true, autocomplete: "username" } }),
    text("password", "Password", "", {
      attributes: { required: true, type: "password", autocomplete: "current-password" },
    }),
  ];
  const signIn = form(nodesOf(...fields), submitButton("Sign In"), async () => {
    /** @type {{ token: string }} */
    const granted = await request("POST", "v5/login", { body: valuesOf(fields) });
    token.set(granted.token);
    await route();
  });
  show("Sign in", h("main", "gate", brand(), h("section", "card", h("h1", "", "Sign in"), signIn)));
  signIn.querySelector("input")?.focus();
}

async function signOut() {
  leave();
  await request("POST", "v5/logout").catch((error) =>
    toast(`The token was not revoked: ${messageOf(error)}`, "danger"),
  );
  showSignIn();
}

/**
 * @param {View} view
 * @param {string} section
 */
function sidebar({ me, vhost, vhosts, mayChange }, section) {
  /** @param {Entry} entry */
  const link = ([path, title, symbol]) =>
    h("a", { href: href(vhost, path), "aria-current": path === section && "page" }, icon(symbol), title);
  /** @type {(label: string, symbol: Icon, onclick: () => unknown) => Node} */
  const tool = (label, symbol, onclick) =>
    h("button", { class: "tool", title: label, "aria-label": label, onclick }, icon(symbol));
  /** @type {HTMLSelectElement} */
  const picker = menu(Object.fromEntries([...vhosts, vhost].map((name) => [name, name])), vhost, {
    "aria-label": "Virtual host",
    onchange: () => (location.hash = href(picker.value, section)),
  });
  const who = me.open ? [h("strong", "", "No sign-in"), "No user exists"] : [h("strong", "", me.name), roleTitle(me)];
  return h(
    "aside",
    "sidebar",
    h("header", "", brand(), h("span", "muted", me.version)),
    picker.length > 1 && h("div", "vhost", h("span", "caption", "Virtual host"), picker),
    h(
      "nav",
      { "aria-label": "Main" },
      BROKER.map(link),
      h("span", "caption", "Management"),
      MANAGEMENT.filter(([path]) => mayChange || path !== "users").map(link),
    ),
    h(
      "footer",
      "",
      h("div", "who", who),
      tool("Switch between light and dark", "theme", switchTheme),
      !me.open && tool("Sign out", "leave", signOut),
    ),
  );
}

async function route() {
  const [signal, isFirst] = [leave(), !document.querySelector(".sidebar")];
  /** @type {Me} */
  let me;
  try {
    me = await get("v5/me");
  } catch (error) {
    if (signal.aborted || (error instanceof ApiError && error.status === 401)) return;
    show("Waiting", h("main", "gate", brand(), notice("warning", messageOf(error), "Trying again.")));
    setTimeout(() => signal.aborted || route(), RETRY_MS);
    return;
  }
  username = me.name;
  if (me.role === "client" && !signal.aborted) {
    const refusal = notice(
      "info",
      `${me.name} is a client`,
      "The dashboard is for administrators and read-only users.",
    );
    return show("No access", h("main", "gate", brand(), refusal, button("Sign Out", signOut)));
  }
  if (signal.aborted) return;
  const {
    vhost,
    segments: [section, ...path],
  } = readAddress();
  const view = { path, vhost, vhosts: me.vhosts, me, mayChange: me.role === "administrator", signal, reopen: route };
  const entry = [...BROKER, ...MANAGEMENT].find(([known]) => known === section);
  const main = h("main", "page", entry?.[3](view) ?? empty("inbox", "No such page", "Choose one from the menu."));
  const skip = h(
    "button",
    { class: "skip button", onclick: () => main.querySelector("h1")?.focus() },
    "Skip to content",
  );
  show(
    ["queues", "streams", "exchanges"].includes(section) && path[0] ? path[0] : (entry?.[1] ?? "Not found"),
    skip,
    sidebar(view, section),
    main,
  );
  restoreScroll(main, signal);
  if (!isFirst) main.querySelector("h1")?.focus({ preventScroll: true });
}

history.scrollRestoration = "manual";
addEventListener("click", ({ target }) => target instanceof Element && target.closest("a") && noteScroll(), true);
addEventListener("hashchange", ({ oldURL }) => {
  resumeList(new URL(oldURL).hash);
  route();
});
addEventListener("signedout", () => signInAgain(username, showSignIn));
addEventListener("keydown", (event) => {
  if (event.key !== "/" || document.querySelector("dialog, :is(input, textarea, select):focus")) return;
  const search = /** @type {HTMLElement | null} */ (document.querySelector("[type=search]"));
  if (search) event.preventDefault();
  search?.focus();
});
const theme = localStorage.getItem(THEME);
if (theme) document.documentElement.dataset.theme = theme;
route();
