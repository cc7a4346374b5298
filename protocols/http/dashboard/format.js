// Numbers, sizes, times and names as people read them.

/** @type {[string, number, string][]} */
export const TIME_UNITS = [
  ["d", 86_400_000, "day"],
  ["h", 3_600_000, "hour"],
  ["m", 60_000, "minute"],
  ["s", 1000, "second"],
  ["ms", 1, "millisecond"],
];
const SIZE_UNITS = ["B", "KB", "MB", "GB", "TB"];

/** @type {Record<string, string>} */
export const DISPATCH = { random: "Random", round_robin: "Round Robin", least_inflight: "Least Inflight Subscriber" };

/** @type {Record<string, string>} */
export const OVERFLOW = {
  "drop-head": "Drop the oldest",
  "reject-publish": "Refuse the new message",
  "reject-publish-dlx": "Refuse and dead-letter it",
};

/** @type {Record<string, [title: string, meaning: string]>} */
export const REASONS = {
  rejected: ["Rejected", "A consumer gave it up for good"],
  delivery_limit: ["Delivery limit", "It failed on every delivery allowed"],
  expired: ["Expired", "Its retention, TTL or own expiry ran out"],
  maxlen: ["Over the length limit", "Dropped to make room"],
  superseded: ["Superseded", "A newer message had its key"],
  shard_limit: ["Over a shard limit", "Trimmed by GC"],
  purged: ["Purged", "The queue was emptied"],
  deleted: ["Deleted", "Removed or cancelled by its id, or trimmed"],
  redriven: ["Redriven", "Sent back to the queue that it died in"],
  refused: ["Refused", "Never got in: the queue was full"],
  no_key: ["No key", "Never got in: it had no last-value key"],
  duplicate: ["Duplicate", "Never got in: its ID was stored within the window"],
  overtaken: ["Overtaken", "It left the stream before this group had finished with it"],
};

/**
 * The one name of a reason for which messages are removed.
 * @param {string} reason
 */
export function reasonName(reason) {
  return REASONS[reason]?.[0] ?? words(reason);
}

/** @type {Record<string, string>} */
export const ROLES = { client: "Client", viewer: "Read-only", administrator: "Administrator" };

/** @type {Record<string, string>} */
const RIGHTS = { configure: "delete", write: "send", read: "consume, purge" };

/**
 * A viewer is only read-only while its permissions let it change nothing.
 * @param {{ role: string, rights: string[] }} holder
 */
export function roleTitle({ role, rights }) {
  const changes = role === "viewer" ? rights.map((right) => RIGHTS[right]) : [];
  return changes.length > 0 ? `Viewer, can ${changes.join(", ")}` : ROLES[role];
}

/** @param {number | null | undefined} value */
export function count(value) {
  return value?.toLocaleString("en") ?? "–";
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function plural(value, noun) {
  return `${count(value)} ${value === 1 ? noun : `${noun.replace(/cy$/, "cie")}s`}`;
}

/** @param {number} value */
export function compact(value) {
  return value.toLocaleString("en", {
    notation: "compact",
    maximumFractionDigits: value >= 100 && value < 1000 ? 0 : 1,
  });
}

/** @param {number | null | undefined} bytes */
export function size(bytes) {
  if (typeof bytes !== "number") return "–";
  const power = Math.max(
    0,
    SIZE_UNITS.findLastIndex((_, power) => bytes >= 1024 ** power),
  );
  return `${(bytes / 1024 ** power).toLocaleString("en", { maximumFractionDigits: 1 })} ${SIZE_UNITS[power]}`;
}

/**
 * Limits of count and size. What is no number is no limit.
 * @param {number | string | null} messages
 * @param {number | string | null} bytes
 */
export function bounds(messages, bytes) {
  const limits = [
    typeof messages === "number" && plural(messages, "message"),
    typeof bytes === "number" && size(bytes),
  ];
  return limits.filter(Boolean).join(" or ");
}

/**
 * As a field takes it: `200MB`.
 * @param {number} bytes
 */
export function exactSize(bytes) {
  const power = SIZE_UNITS.findLastIndex((_, power) => bytes % 1024 ** power === 0);
  return bytes > 0 && power > 0 ? `${bytes / 1024 ** power}${SIZE_UNITS[power]}` : String(bytes);
}

/**
 * The largest unit that it is a whole number of.
 * @param {number} ms
 */
export function exactUnit(ms) {
  return TIME_UNITS.find(([, unitMs]) => ms % unitMs === 0) ?? TIME_UNITS[4];
}

/** @param {number} ms */
export function span(ms) {
  const [, unitMs, name] = exactUnit(ms);
  return plural(ms / unitMs, name);
}

/**
 * Reads what the settings hold, such as `1h30m`.
 * @param {string} text
 */
export function spanMs(text) {
  const units = new Map([...TIME_UNITS.map(([unit, ms]) => /** @type {const} */ ([unit, ms]))]);
  units.set("w", 7 * 86_400_000).set("f", 14 * 86_400_000);
  const parts = [...text.toLowerCase().matchAll(/([\d.]+)\s*([a-z]*)/g)];
  return Math.round(parts.reduce((ms, [, number, unit]) => ms + Number(number) * (units.get(unit) ?? 1), 0));
}

/**
 * Rounded down to its largest unit.
 * @param {number} ms
 */
export function roughSpan(ms) {
  const [unit, unitMs] = TIME_UNITS.slice(0, 3).find(([, unitMs]) => ms >= unitMs) ?? TIME_UNITS[3];
  return `${Math.floor(Math.max(0, ms) / unitMs)} ${unit === "m" ? "min" : unit}`;
}

/** @param {string} time */
export function since(time) {
  return roughSpan(Date.now() - Date.parse(time));
}

/** @param {string} time */
export function moment(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
}

/**
 * `no_consumers` as `No consumers`.
 * @param {string} name
 */
export function words(name) {
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}
