// The real binary on loopback, a page of headless Chromium on it, and MQTT clients.
//
// TRIQ_BIN names the binary, and CHROMIUM the browser if it is not on PATH. With TRIQ_LIVE=1 the dashboard's files come
// from the source folder, so that a change to them needs no build.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync } from "node:fs";
import { connect } from "node:net";
import { tmpdir } from "node:os";
import { delimiter, join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { setTimeout as sleep } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";

import mqtt from "mqtt";
import { chromium } from "playwright-core";

import { Contract } from "./contract.js";

const PATIENCE_MS = 30_000;
const BINARY = resolve(process.env.TRIQ_BIN ?? join(import.meta.dirname, "../../target/debug/triq-under-test"));
const DASHBOARD = join(import.meta.dirname, "../../protocols/http/dashboard");

/** Asks until the answer is `expected`. */
export async function eventually(ask, expected) {
  const deadline = Date.now() + PATIENCE_MS;
  for (;;) {
    const seen = await ask();
    if (isDeepStrictEqual(seen, expected) || Date.now() > deadline) return assert.deepEqual(seen, expected);
    await sleep(30);
  }
}

export function launchBrowser() {
  const onPath = process.env.PATH.split(delimiter).map((folder) => join(folder, "chromium"));
  const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
  assert.ok(executablePath, "install chromium, or set CHROMIUM");
  // Playwright turns the browser's own traffic off. With these, what is left of it cannot leave the machine.
  const args = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"];
  return chromium.launch({ executablePath, args });
}

export class Triq {
  #clients = [];
  #sockets = [];

  #spawn(args, env) {
    this.folder = mkdtempSync(join(tmpdir(), "triq-"));
    this.process = spawn(BINARY, args, { cwd: this.folder, env });
    this.ended = once(this.process, "exit");
    this.log = "";
    this.process.stderr.on("data", (text) => (this.log += text));
  }

  /** Three nodes in one process, on a store in memory. All that follows talks to the first. */
  static async startCluster() {
    const triq = new Triq();
    triq.#spawn(["cluster-under-test"], {});
    const { value: line } = await createInterface(triq.process.stdout)[Symbol.asyncIterator]().next();
    assert.ok(line, `only triq-under-test runs a cluster: ${triq.log}`);
    triq.nodes = JSON.parse(line);
    triq.url = `http://${triq.address("http")}`;
    triq.headers = { "content-type": "application/json" };
    return triq;
  }

  /** `isolate` takes a node's links and leaves it a member. After `crash`, the others evict it. */
  harm(how, node) {
    this.process.stdin.write(`${how} ${node}\n`);
  }

  static async start(env = {}) {
    const triq = new Triq();
    const listeners = ["mqtt", "resp", "amqp", "http"].flatMap((name) => [`--${name}`, "127.0.0.1:0"]);
    triq.#spawn(["serve", ...listeners], env);
    triq.process.stdout.resume();
    await eventually(() => triq.log.includes(" ready ") || triq.log, true);
    triq.url = `http://${triq.address("http")}`;
    await eventually(async () => (await fetch(`${triq.url}/readyz`)).status, 200);
    const password = env.TRIQ_ADMIN__PASSWORD;
    triq.headers = {
      "content-type": "application/json",
      ...(password && { authorization: `Basic ${Buffer.from(`admin:${password}`).toString("base64")}` }),
    };
    return triq;
  }

  address(listener) {
    return this.nodes?.[0][listener] ?? this.log.match(new RegExp(`listening for ${listener} on (\\S+)`))[1];
  }

  /** `route` follows `/api/`. It must succeed. */
  async api(method, route, body) {
    const response = await fetch(`${this.url}/api/${route}`, {
      method,
      headers: this.headers,
      body: JSON.stringify(body),
    });
    const text = await response.text();
    assert.ok(response.ok, `${method} ${route}: ${response.status} ${text}`);
    return text && JSON.parse(text);
  }

  /** A regular queue that collects no topic. */
  createQueue(name, fields = {}) {
    return this.api("POST", "v5/queues", { name, topic_filter: null, is_lastvalue: false, ...fields });
  }

  publish(topic, ...payloads) {
    return this.api(
      "POST",
      "v5/publish/bulk",
      payloads.map((payload) => ({ topic, payload, qos: 1 })),
    );
  }

  /** An MQTT 5 client, with the payloads that it has got in `received`. */
  async mqtt(clientId, options = {}) {
    const client = mqtt.connect(`mqtt://${this.address("mqtt")}`, {
      clientId,
      protocolVersion: 5,
      reconnectPeriod: 0,
      ...options,
    });
    client.received = [];
    client.on("message", (_, payload) => client.received.push(payload.toString()));
    this.#clients.push(client);
    await once(client, "connect");
    return client;
  }

  /** A RESP connection. `send` takes commands as arrays of words, and waits for as many lines as there are commands. */
  async resp() {
    const socket = connect(...this.address("resp").split(":").reverse());
    const lines = createInterface(socket)[Symbol.asyncIterator]();
    this.#sockets.push(socket);
    const encode = (words) =>
      `*${words.length}\r\n${words.map((it) => `$${Buffer.byteLength(it)}\r\n${it}\r\n`).join("")}`;
    const write = (...commands) => socket.write(commands.map(encode).join(""));
    async function send(...commands) {
      write(...commands);
      for (const [name] of commands) assert.doesNotMatch((await lines.next()).value, /^-/, name);
    }
    await once(socket, "connect");
    return { write, send };
  }

  async stop() {
    this.#sockets.forEach((socket) => socket.destroy());
    // A client that is cut off reports it, and an error that nobody listens for is thrown.
    this.#clients.forEach((client) => client.on("error", () => {}).end(true));
    this.process.kill("SIGKILL");
    await this.ended;
    rmSync(this.folder, { recursive: true, force: true });
    assert.doesNotMatch(this.log, /panicked at/);
  }
}

/**
 * A page on the dashboard, and what has gone wrong in it: console errors, which include those of the content security
 * policy; exceptions; requests to elsewhere; and requests or answers that the OpenAPI document does not describe.
 */
export async function openDashboard(browser, triq, options = {}) {
  const context = await browser.newContext({ viewport: { width: 1360, height: 860 }, ...options });
  const [page, faults, checks] = [await context.newPage(), [], []];
  const contract = new Contract(await triq.api("GET", "v5/openapi.json"));
  page.setDefaultTimeout(PATIENCE_MS);
  await page.addInitScript(() =>
    addEventListener("securitypolicyviolation", (event) => console.error(event.violatedDirective)),
  );
  page.on("console", (message) => ["error", "warning"].includes(message.type()) && faults.push(message.text()));
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("request", (request) => request.url().startsWith(`${triq.url}/`) || faults.push(request.url()));
  page.on("response", (response) => {
    const [request, path] = [response.request(), new URL(response.url()).pathname];
    const check = (text) =>
      faults.push(...contract.check(request.method(), path, request.postData(), response.status(), text));
    // The body is gone if the page has been left.
    if (path.startsWith("/api/")) checks.push(response.text().then(check, () => {}));
  });
  if (process.env.TRIQ_LIVE) {
    await context.route("**/assets/**", (route) =>
      route.fulfill({ path: join(DASHBOARD, route.request().url().split("/assets/")[1]) }),
    );
  }
  await page.goto(triq.url);
  async function close() {
    await context.close();
    await Promise.all(checks);
    return faults;
  }
  return { page, close };
}
