// The fields that choose a place in a stream or a queue.

import { choice, number, text, when } from "../fields.js";

const PLACES = {
  first: "The oldest message",
  time: "A time",
  offset: "An offset",
  id: "A message's ID",
  last: "The newest message",
  next: "The next message to arrive",
};

/** An hour ago, as a field for a local time takes it. */
function anHourAgo() {
  const then = new Date(Date.now() - 3_600_000);
  return new Date(then.getTime() - then.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

/**
 * `read` gives the place as the API's `from`.
 * @param {string} label
 * @param {(keyof typeof PLACES)[]} [without]
 */
export function startFields(label, without = []) {
  const places = Object.entries(PLACES).filter(([place]) => !without.some((unwanted) => unwanted === place));
  const kind = choice("from", label, Object.fromEntries(places), "first");
  const time = text("time", "Time", anHourAgo(), {
    hint: "In your own time zone.",
    attributes: { type: "datetime-local", step: 1, required: true, min: "1970-01-02T00:00", max: "9999-01-01T00:00" },
  });
  const offset = number("offset", "Offset", 0, {
    hint: "One outside the stream means its nearer end.",
    attributes: { max: Number.MAX_SAFE_INTEGER },
  });
  const id = text("id", "ID", "", {
    hint: "If that message is gone, the next one.",
    attributes: { required: true, class: "mono", pattern: "\\s*\\d+-\\d+\\s*", placeholder: "1769860800000-0" },
  });
  function read() {
    if (kind.read() === "id") return id.read().trim();
    if (kind.read() === "time") return new Date(time.read()).toISOString();
    return kind.read() === "offset" ? String(offset.read()) : kind.read();
  }
  const details = [
    when(kind, () => kind.read() === "time", time.node),
    when(kind, () => kind.read() === "offset", offset.node),
    when(kind, () => kind.read() === "id", id.node),
  ];
  return { nodes: [kind.node, ...details], read };
}
