// What the API answers, as far as the dashboard reads it. The OpenAPI document has the whole of each.

export type Protocol = "mqtt" | "amqp" | "resp" | "http";
export type Limit = number | "infinity";

export interface Paged<T> {
  data: T[];
  meta: Meta;
}

export interface Meta {
  hasnext: boolean;
  count?: number;
  cursor?: string;
  totals?: Totals;
  searched?: number;
  sorted?: number;
  unreachable?: string[];
}

export interface Me {
  name: string | null;
  role: string;
  rights: string[];
  open: boolean;
  version: string;
  vhosts: string[];
}

export interface Stall {
  since: string;
  cause: string;
  explanation: string;
}

export interface QueueStats {
  ready: number;
  unacked: number;
  delayed: number;
  bytes: number;
  consumers: number;
  arrived: number;
  delivered: number;
  acknowledged: number;
  removed: Record<string, number>;
  dead_letters_lost: number;
  ttl_ms: number | null;
  oldest_at: string | null;
  stall: Stall | null;
}

export interface QueueFields {
  key_expression?: string;
  dispatch_strategy: string;
  data_retention_period: Limit;
  limits: { max_shard_message_count: Limit; max_shard_message_bytes: Limit };
  shards: number;
  max_deliveries: Limit;
  backoff: { first_delay: number; max_delay: number } | null;
  max_length: Limit;
  max_length_bytes: Limit;
  overflow: string;
  dead_letter_exchange: string | null;
  dead_letter_routing_key: string | null;
}

export interface Deduplication {
  dedup_window: number | null;
  dedup_key: string | null;
}

export interface RuleSource {
  kind: "queue" | "argument" | "policy" | "setting";
  name: string | null;
}

export interface Warning {
  field: string;
  message: string;
}

export interface Explained {
  sources: Record<string, RuleSource | undefined>;
  warnings: Warning[];
}

export interface Preview {
  has_effect: boolean;
  removed: number;
  may_dead_letter: number;
  expiring: number;
  from_sessions: number;
  queue_count: number;
  queues: { vhost: string; name: string; removed: number; expiring: number }[];
  uncounted: number;
  warnings: Warning[];
}

export interface PolicyMatches {
  count: number;
  outranked: number;
  queues: { name: string; outranked_by: string | null }[];
  problem: string | null;
}

export interface Queue extends QueueFields, Deduplication {
  name: string;
  topic_filter: string | null;
  is_lastvalue: boolean;
  sender_headers: boolean;
  order_key: string | null;
  is_stream: boolean;
  group_of: string | null;
  holds_dead_letters?: boolean;
  depth: number | null;
  stats: QueueStats | null;
}

export interface Connection {
  id: string;
  node: string;
  protocol: Protocol;
  vhost: string;
  name: string | null;
  username: string | null;
  peer: string | null;
}

export interface Source {
  kind: "queue" | "stream" | "topic" | "channel" | "pattern";
  name: string;
  state: string;
  unacked: number | null;
}

export interface ConnectionDetails extends Connection {
  sources: Source[];
}

export interface QueueDetails extends Queue, Explained {
  node: string | null;
  durable: boolean;
  auto_delete: boolean;
  exclusive: boolean;
  policy: string | null;
  rules: {
    ttl_ms: number | null;
    expires_ms: number | null;
    max_length: number | null;
    max_length_bytes: number | null;
    overflow: string;
    max_deliveries: number | null;
    ack_timeout_ms: number;
    retry_delay_ms: number | null;
    retry_delay_max_ms: number | null;
    consumer_timeout_ms: number | null;
    max_priority: number;
    dedup_window_ms: number | null;
    single_active_consumer: boolean;
  };
  dead_letters: { exchange: string | null; routing_key: string | null; queue: string | null } | null;
  bindings: { exchange: string; key: string }[];
  consumers_by_protocol: Record<Protocol, number>;
  consumers: (Connection & { attached: boolean; unacked: number; room: number })[];
}

export interface Message {
  id: string;
  arrived_at: string;
  expires_at: string | null;
  protocol: Protocol;
  from: string;
  topic: string;
  priority: number;
  attempts: number;
  content_type: string | null;
  correlation_id: string | null;
  reply_to: string | null;
  headers: { name: string; value: string }[];
  payload: string;
  payload_encoding: "plain" | "base64";
  payload_bytes: number;
  truncated: boolean;
  deaths: { queue: string; reason: string; count: number; time: string }[];
}

export interface QueueMessage extends Message {
  key: string | null;
  state: string;
  holder: Connection | null;
  claimant: string | null;
  retry_at: string | null;
}

export interface Scheduled extends Message {
  due_at: string;
}

export interface Delayed {
  msgid: string;
  node: string;
  expected_at: string;
  topic: string;
  exchange: string;
  from_clientid: string;
  size: number;
}

export interface Key {
  key: string;
  messages: number;
  since: string;
}

export interface Keys {
  count: number;
  busiest: Key[];
  blocked: Key[];
}

type StreamFields = "key_expression" | "data_retention_period" | "limits" | "max_length" | "max_length_bytes";

export interface Stream extends Pick<QueueFields, StreamFields>, Deduplication, Explained {
  name: string;
  topic_filter: string | null;
  is_lastvalue: boolean;
  sender_headers: boolean;
  group_count: number;
  rules: {
    max_age_ms: number | null;
    max_length: number | null;
    max_length_bytes: number | null;
    dedup_window_ms: number | null;
    policy: string | null;
    node: string | null;
  };
  stats: {
    length: number;
    bytes: number;
    removed: Record<string, number>;
    oldest_at: string | null;
    first_offset?: number | null;
    next_offset?: number;
  } | null;
}

export interface StreamMessage extends Message {
  offset: number;
  key: string | null;
}

export interface Group {
  name: string;
  queue: string;
  stats: {
    lag: number;
    unacked: number;
    consumers: number;
    oldest_at: string | null;
    overtaken: number;
    retention_used: number;
    stall: Stall | null;
  } | null;
}

export interface Traffic {
  connections: number;
  published: number;
  unrouted: number;
  delivered: number;
}

export type Totals = Record<"queues" | "ready" | "unacked" | "delayed" | "bytes" | "consumers" | "stalled", number>;

export interface ClusterNode {
  node: string;
  node_status: string;
  address: string;
  version?: string;
  uptime?: number;
  problem?: string | null;
  alarm?: string | null;
  connections?: number;
  memory_used?: number | null;
  memory_limit?: number | null;
  disk_free?: number | null;
  disk_free_limit?: number | null;
  protocols?: Record<Protocol, Traffic>;
  totals?: Totals;
}

export interface Deepest {
  first: { vhost: string; name: string; depth: number }[];
  totals: Totals;
}

export interface Overview {
  version: string;
  vhosts: string[];
  protocols: Record<Protocol, Traffic>;
  totals: Totals;
  nodes: ClusterNode[];
  stalled: { vhost: string; name: string; depth: number; stall: Stall }[];
  deepest: Deepest;
  dead_letters: Deepest;
}

export interface Exchange {
  name: string;
  type: string;
  durable: boolean;
  auto_delete: boolean;
  internal: boolean;
  arguments: Record<string, unknown>;
  policy: string | null;
  alternate: string | null;
  bindings_from: number;
  bindings_to: number;
  published: number;
  unrouted: number;
}

export interface Binding {
  source: string;
  destination: string;
  destination_type: "queue" | "exchange";
  routing_key: string;
  arguments: Record<string, unknown>;
  properties_key: string;
  is_topic_filter: boolean;
  depth: number | null;
}

export interface Vhost {
  name: string;
  description: string;
  max_queues: number | null;
  max_connections: number | null;
  totals: Totals;
  connections: number;
}

export interface Shared {
  shared_len: number | null;
  shared_dropped: number | null;
}

export interface Session extends Shared {
  clientid: string;
  username: string | null;
  connected: boolean;
  proto_ver: number;
  is_persistent: boolean;
  subscriptions_cnt: number;
  inflight_cnt: number;
  mqueue_len: number;
  mqueue_dropped: number;
}

export interface SubscriptionRule {
  topic: string;
  qos: number;
  nl: number;
  rap: number;
  rh: number;
}

export interface Retained {
  topic: string;
  qos: number;
  publish_at: string;
  from_clientid: string;
  size: number;
  payload?: string;
}

export interface Policy {
  name: string;
  pattern: string;
  "apply-to": string;
  priority: number;
  definition: Record<string, unknown>;
}

export interface QueueSettings {
  enable: boolean;
  max_queue_count: number;
  gc_interval: string;
  regular_queue_retention_period: string;
  find_queue_retry_interval: string;
  unload_after: string;
  queue_expiry: string;
  auto_create: { regular: QueueFields | false; lastvalue: QueueFields | false };
}

export interface User {
  name: string;
  role: string;
  rights: string[];
  tags: string[];
  default_vhost: string | null;
  vhosts: string[];
  connects_to: string | null;
  is_last: boolean;
  revision: string;
}

export interface Permission {
  user: string;
  vhost: string;
  configure: string;
  write: string;
  read: string;
  peek: string;
  revision: string;
  topics?: { write: string[]; read: string[] } | null;
}

export interface SignInSource {
  mechanism: string;
  detail: string;
  problem: string | null;
}

export interface SignInSources {
  sources: SignInSource[];
  outcomes: Record<string, number>;
  refusals: Record<string, number>;
}

export interface Ban {
  as: string;
  who: string;
  reason: string;
  until: string;
}

export interface ApiKey {
  name: string;
  api_key: string;
  user: string;
  role: string;
  rights: string[];
  expired_at: string;
  expired: boolean;
}

export interface TracedMessage {
  protocol: Protocol;
  exchange: string;
  routing_key: string;
  topic: string | null;
  from: string;
  /** `null` in the sample of lost messages, and for a user who may not look at it. */
  payload: string | null;
  payload_encoding: string | null;
  payload_bytes: number;
}

export interface TraceEvent {
  time: string;
  since: string | null;
  node: string;
  event: string;
  reason: string | null;
  message: TracedMessage | null;
  queues: string[];
  queue_count: number;
  subscribers: number;
  client: { name: string; username: string | null } | null;
}

export interface TracePage {
  trace?: string;
  events: TraceEvent[];
  missed: number;
  silent_nodes: string[];
}

export interface RouteBinding {
  vhost: string;
  exchange: string;
  key: string;
  arguments: Record<string, unknown>;
  destination_type: "queue" | "exchange";
  destination: string;
}

export interface NearMiss {
  kind: "binding" | "subscription" | "queue" | "exchange";
  name: string;
  vhost?: string;
  binding?: RouteBinding;
  explanation: string;
}

export interface Route {
  error: string | null;
  bindings: RouteBinding[];
  alternates: { exchange: string; alternate: string }[];
  queues: string[];
  queue_count: number;
  subscriptions: string[];
  persistent_sessions: boolean;
  near_misses: NearMiss[];
  silent_nodes: string[];
}

/** What a page is opened with. */
export interface View {
  /** The rest of its path. */
  path: string[];
  vhost: string;
  vhosts: string[];
  me: Me;
  mayChange: boolean;
  /** Aborted when the page is left. */
  signal: AbortSignal;
  /** Draws the frame and the page afresh. */
  reopen: () => unknown;
}
