// Retained MQTT messages.

import { get, path, request } from "../api.js";
import { h } from "../dom.js";
import { moment, size } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { pagedList } from "../list.js";
import { button, code, empty, facts, heading, named, rowAction, toast } from "../widgets.js";
import { payloadBlock } from "./messages.js";
import { openPublishToTopic } from "./publish.js";

/** @import { List } from "../list.js" */
/** @import { Retained, View } from "../types.js" */

const SHOWN_CHARACTERS = 64 << 10;

/**
 * `null` if it is not UTF-8.
 * @param {string} base64
 */
function asText(base64) {
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(
      Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0)),
    );
  } catch {
    return null;
  }
}

/**
 * @param {string} vhost
 * @param {string} topic
 */
async function openRetained(vhost, topic) {
  /** @type {Required<Retained>} */
  const message = await get(path`v5/mqtt/retainer/message/${topic}`, { vhost });
  const text = asText(message.payload);
  const whole = text ?? message.payload;
  const notes = [
    "Payload",
    size(message.size),
    text === null && "as Base64",
    whole.length > SHOWN_CHARACTERS && "only its start",
  ];
  const about = facts([
    ["Topic", h("code", "", topic)],
    ["Published", moment(message.publish_at)],
    ["By", code(message.from_clientid)],
    ["QoS", String(message.qos)],
  ]);
  openDialog(
    "Retained Message",
    h("div", "stack", about, payloadBlock(whole.slice(0, SHOWN_CHARACTERS), notes.filter(Boolean).join(" · "))),
  );
}

/** @param {View} view */
export function retainedPage({ signal, vhost, mayChange }) {
  /** @param {Retained} message */
  function actions({ topic }) {
    const remove = () =>
      confirmThen(
        "Delete",
        "Retained Message",
        ["Delete the retained message of ", h("strong", "", topic), "?"],
        async () => {
          await request("DELETE", path`v5/mqtt/retainer/message/${topic}`, { query: { vhost } });
          toast(`Deleted the retained message of ${topic}`);
          list.refresh();
        },
      );
    return [
      rowAction("View", topic, () => openRetained(vhost, topic)),
      mayChange && rowAction("Delete", topic, remove),
    ];
  }
  // Counting them reads them all, which is too much to do every few seconds.
  /** @type {List} */
  const list = pagedList(signal, {
    route: "v5/mqtt/retainer/messages",
    query: { vhost },
    adapt: ({ search, ...rest }) => ({ ...rest, [/[+#]/.test(String(search)) ? "topic" : "search"]: search }),
    noun: "message",
    search: "Search, or give a filter such as sensors/#",
    columns: [
      ["Topic", (/** @type {Retained} */ message) => named(message.topic), "", "topic"],
      ["Publisher", (message) => code(message.from_clientid)],
      ["Published", (message) => moment(message.publish_at), "", "publish_at"],
      ["QoS", (message) => message.qos, "number"],
      ["Size", (message) => size(message.size), "number", "size"],
      ["Actions", actions, "actions"],
    ],
    whenEmpty: () =>
      empty(
        "retained",
        "No retained messages",
        "Publish with the retain flag, and later subscribers of the topic get that message.",
      ),
    repeats: false,
  });
  const publish = mayChange && button("Publish", () => openPublishToTopic(vhost, list.refresh, true), "primary");
  return [
    heading("Retained Messages", "The last retained message of each topic.", button("Refresh", list.refresh), publish),
    list.node,
  ];
}
