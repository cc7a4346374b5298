// The dialogs that create, edit and delete a stream.

import { path, request } from "../api.js";
import { h } from "../dom.js";
import { changesOf, duration, nodesOf, text, toggle } from "../fields.js";
import { plural, span } from "../format.js";
import { confirmThen, openDialog } from "../forms.js";
import { toast } from "../widgets.js";
import { lengthFields } from "./queue-form.js";
import { dedupFields } from "./queue-options.js";
import { createOrSave } from "./review.js";
import { decidedBy } from "./rules.js";

/** @import { Stream } from "../types.js" */

/**
 * @param {string} vhost
 * @param {Stream | null} stream `null` for a new one.
 * @param {() => unknown} done
 */
export function openStreamForm(vhost, stream, done) {
  const fixed = { disabled: stream !== null };
  const name = text("name", "Name", stream?.name ?? "", {
    hint: !stream && "Letters, digits, underscores, hyphens and dots.",
    attributes: { required: true, ...fixed },
  });
  const filter = text("topic_filter", "Topic Filter", stream?.topic_filter ?? "", {
    hint: "Leave it empty to collect no topic.",
    attributes: { placeholder: "t/#", class: "mono" },
  });
  const lastValue = toggle("is_lastvalue", "Last Value Semantics", stream?.is_lastvalue ?? false, {
    hint: "Only the newest message of each key is kept. Fixed once the stream exists.",
    attributes: fixed,
  });
  const plain = [
    duration("data_retention_period", "Data Retention Period", stream?.data_retention_period ?? "infinity", {
      none: "not set",
      hint: "A stream with no limit at all gets the default of the settings.",
      ...decidedBy(span(stream?.rules.max_age_ms ?? 0), stream?.sources.max_age_ms),
    }),
    text("key_expression", "Key Expression", stream ? (stream.key_expression ?? "") : "message.from", {
      hint: "A Variform expression, whose value is kept with each message.",
      attributes: { required: !stream || stream.key_expression !== undefined, class: "mono" },
    }),
    ...lengthFields(stream, { example: "1000000" }, "10GB"),
  ];
  const dedup = dedupFields(stream);
  const content = h("div", "fields", nodesOf(name, filter, ...plain, lastValue), dedup.nodes);
  openDialog(stream ? "Edit Stream" : "Create Stream", content, {
    label: stream ? "Save Changes" : "Create",
    async run() {
      const body = {
        ...changesOf([name, ...plain]),
        ...((!stream || filter.isChanged()) && { topic_filter: filter.read() || null }),
        ...(!stream && { is_lastvalue: lastValue.read() }),
        ...dedup.changes(),
      };
      await createOrSave("stream", vhost, { name: name.read(), isNew: !stream }, body);
      done();
    },
  });
}

/**
 * @param {string} vhost
 * @param {Stream} stream
 * @param {() => unknown} done
 */
export function confirmDeleteStream(vhost, { name, stats, group_count }, done) {
  const contents = `${stats ? plural(stats.length, "message") : "messages"} and ${plural(group_count, "group")}`;
  const question = ["Delete ", h("strong", "", name), ` with its ${contents}? This cannot be undone.`];
  confirmThen("Delete", "Stream", question, async () => {
    await request("DELETE", path`v5/stream/${name}`, { query: { vhost } });
    toast(`Deleted ${name}`);
    done();
  });
}
