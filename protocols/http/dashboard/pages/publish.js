// The dialogs that publish one message, to a queue or to a topic.

import { request } from "../api.js";
import { h } from "../dom.js";
import { choice, headerLines, longText, nodesOf, text, toggle } from "../fields.js";
import { openDialog } from "../forms.js";
import { toast } from "../widgets.js";

export const QOS = { 0: "0: at most once", 1: "1: at least once", 2: "2: exactly once" };

function contentFields() {
  const payload = longText("payload", "Payload", "");
  const encoding = choice("payload_encoding", "Written As", { plain: "Text", base64: "Base64" }, "plain");
  const type = text("content_type", "Content Type", "", { attributes: { placeholder: "application/json" } });
  const headers = headerLines("headers", "Headers", "", {
    attributes: { rows: 2, placeholder: "name: value" },
    hint: "One on each line. MQTT sees them as user properties.",
  });
  function read() {
    return {
      payload: payload.read(),
      payload_encoding: encoding.read(),
      properties: { content_type: type.read() || undefined, user_properties: headers.read() },
    };
  }
  return { nodes: nodesOf(payload, encoding, type, headers), read };
}

/**
 * Says what the message did. If that is nothing, the dialog stays open.
 * @param {string} vhost
 * @param {Record<string, unknown>} message
 */
async function publish(vhost, message) {
  /** @type {{ explanation: string, has_effect: boolean }} */
  const answer = await request("POST", "v5/publish", { query: { vhost }, body: { ...message, explain: true } });
  if (!answer.has_effect) throw new Error(answer.explanation);
  toast(answer.explanation);
}

/**
 * @param {string} vhost
 * @param {string} name
 * @param {() => unknown} done
 */
export function openPublishToQueue(vhost, name, done) {
  const content = contentFields();
  openDialog("Publish to Queue", h("div", "fields", content.nodes), {
    label: "Publish",
    async run() {
      await publish(vhost, { queue: name, qos: 1, ...content.read() });
      done();
    },
  });
}

/**
 * @param {string} vhost
 * @param {() => unknown} done
 * @param {boolean} [isRetained]
 */
export function openPublishToTopic(vhost, done, isRetained = false) {
  const topic = text("topic", "Topic", "", { attributes: { required: true, class: "mono", placeholder: "t/1" } });
  const qos = choice("qos", "QoS", QOS, "1");
  const retain = toggle("retain", "Retain", isRetained, {
    hint: "Later subscribers get it too. An empty payload clears the topic's retained message.",
  });
  const content = contentFields();
  openDialog("Publish to Topic", h("div", "fields", nodesOf(topic, qos), content.nodes, retain.node), {
    label: "Publish",
    async run() {
      await publish(vhost, { topic: topic.read(), qos: Number(qos.read()), retain: retain.read(), ...content.read() });
      done();
    },
  });
}
