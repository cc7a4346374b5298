// Two Socket.IO servers that share a Redis adapter. The arguments are the broker's URL and the adapter's function.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import * as adapters from "@socket.io/redis-adapter";
import { createClient } from "redis";
import { Server } from "socket.io";
import { io } from "socket.io-client";

const [url, adapter] = process.argv.slice(2);

/**
 * Starts a server with one client, which is in the room "hall".
 * @param {string} name
 */
async function start(name) {
  const publisher = createClient({ url });
  const subscriber = publisher.duplicate();
  await Promise.all([publisher.connect(), subscriber.connect()]);
  const http = createServer().listen(0, "127.0.0.1");
  await once(http, "listening");
  const server = new Server(http, { adapter: adapters[adapter](publisher, subscriber) });
  const client = io(`http://127.0.0.1:${http.address().port}`, { transports: ["websocket"] });
  const [socket] = await once(server, "connection");
  socket.data.name = name;
  await socket.join("hall");
  // The adapter does not wait for its subscriptions.
  await subscriber.ping();
  return { server, client };
}

const [a, b] = [await start("a"), await start("b")];

const heard = [a, b].map(({ client }) => new Promise((resolve) => client.once("news", resolve)));
a.server.to("hall").emit("news", Buffer.from([0, 255]));
assert.deepEqual(await Promise.all(heard), [Buffer.from([0, 255]), Buffer.from([0, 255])]);

for (const { server } of [a, b]) {
  const sockets = await server.in("hall").fetchSockets();
  assert.deepEqual(sockets.map((socket) => socket.data.name).sort(), ["a", "b"]);
}

b.server.on("question", (answer) => answer("from b"));
assert.deepEqual(await a.server.serverSideEmitWithAck("question"), ["from b"]);

process.exit(0);
