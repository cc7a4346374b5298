// The dialogs that publish one message, to a queue or to a topic.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { choice, longText, nodesOf, text, toggle } from "../fields.js";
import { openDialog } from "../forms.js";
import { toast } from "../widgets.js";

export const QOS = { 0: "0: at most once", 1: "1: at least once", 2: "2: exactly once" };

function contentFields() {
  const payload = longText("payload", "Payload", "");
  const encoding = choice("payload_encoding", "Written As", { plain: "Text", base64: "Base64" }, "plain");
  const type = text("content_type", "Content Type", "", { attributes: { placeholder: "application/json" } });
  const headers = longText("headers", "Headers", "", {
    attributes: { rows: 2, placeholder: "name: value" },
    hint: "One on each line. MQTT sees them as user properties.",
  });
  function read() {
    const pairs = headers
      .read()
      .split("\n")
      .filter((line) => line.trim())
      .map((line) => {
        const colon = line.indexOf(":");
        if (colon < 1) throw new Error("headers: each line must be a name, a colon and a value");
        return [line.slice(0, colon).trim(), line.slice(colon + 1).trim()];
      });
    return {
      payload: payload.read(),
      isBase64: encoding.read() === "base64",
      content_type: type.read() || undefined,
      headers: Object.fromEntries(pairs),
    };
  }
  return { nodes: nodesOf(payload, encoding, type, headers), read };
}

/**
 * By the default exchange, which reaches a queue whatever `$queue/` is set to mean.
 * @param {string} vhost
 * @param {string} name
 * @param {() => unknown} done
 */
export function openPublishToQueue(vhost, name, done) {
  const content = contentFields();
  openDialog("Publish to Queue", h("div", "fields", content.nodes), {
    label: "Publish",
    async run() {
      const { payload, isBase64, content_type, headers } = content.read();
      const body = {
        routing_key: name,
        payload,
        payload_encoding: isBase64 ? "base64" : "string",
        properties: { content_type, headers, delivery_mode: 2 },
      };
      /** @type {{ routed: boolean }} */
      const { routed } = await request("POST", path`exchanges/${vhost}/amq.default/publish`, { body });
      if (!routed) throw new Error("The queue no longer exists.");
      toast(`Published to ${name}`);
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
  const retain = toggle("retain", "Retain", isRetained, { hint: "Later subscribers get it too." });
  const content = contentFields();
  openDialog("Publish to Topic", h("div", "fields", nodesOf(topic, qos), content.nodes, retain.node), {
    label: "Publish",
    async run() {
      const { payload, isBase64, content_type, headers } = content.read();
      const body = {
        topic: topic.read(),
        qos: Number(qos.read()),
        retain: retain.read(),
        payload,
        payload_encoding: isBase64 ? "base64" : "plain",
        properties: { content_type, user_properties: headers },
      };
      /** @type {{ id?: string }} */
      const { id } = await request("POST", "v5/publish", { query: { vhost }, body });
      toast(id || body.retain ? `Published to ${body.topic}` : `No queue and no subscriber matches ${body.topic}`);
      done();
    },
  });
}
