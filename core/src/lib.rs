//! Messages, queues, routing and the cluster: everything of triq that no wire protocol owns.
//!
//! An adapter holds a [`Broker`] and makes one [`Client`] for each connection. It moves messages through the client,
//! and does everything else through the broker's handles, such as [`Queues`] and [`Topology`]. It never sees the store,
//! and never needs to know which node owns a queue.
//!
//! Inside, the crate is a stack of layers, and each imports only from those before it: `model`, `system`, `store`,
//! `queue`, `catalog`, `cluster`, `routing`, `runtime`, `txn`, `client`, `admin`, `sessions`, `node`. This file only
//! chooses what is public, and no module imports through it. `docs/architecture.md` has the whole map.

mod admin;
mod catalog;
mod client;
mod cluster;
mod model;
mod node;
mod queue;
mod routing;
mod runtime;
mod sessions;
mod shard;
mod store;
mod system;
#[cfg(feature = "testing")]
pub mod testing;
mod txn;

/// Users, their permissions, and signing in.
pub mod access {
    pub use crate::catalog::access::*;
    pub use crate::model::authorizer::*;
    pub use crate::model::rights::{Denied, Right, Role};
    pub use crate::model::sources::*;
    #[allow(deprecated)]
    pub use crate::node::deprecated::Door;
}

/// Clients that are known by a name of their own, and whose subscriptions may outlive their connections.
pub mod session {
    #[allow(deprecated)]
    pub use crate::node::deprecated::start;
    pub use crate::sessions::*;
}

#[allow(deprecated)]
pub use access::Door;
pub use access::{Credentials, Denied, ListenerInfo, Right, Role, SignInError};
pub use admin::delayed::{DelayedId, DelayedMessage, DelayedMessages, DelayedPage};
pub use admin::explain::{Candidate, NearMiss, RouteExplanation};
pub use admin::losses::Loss;
pub use admin::preview::{Preview, Proposal};
pub use admin::queues::{Declared, DeleteIf, Queues};
pub use admin::streams::{DeleteMode, Deletion, GroupInfo, StreamInfo, Streams, UNNAMED_GROUP};
pub use admin::topology::Topology;
pub use admin::traces::Traces;
pub use admin::usage::UsageError;
pub use admin::users::Users;
pub use catalog::definitions::{
    ApplyTo, Binding, DefineError, Definitions, Exchange, ExchangeKind, Import, ImportExtras, Matching, NodeRecord,
    Policy, PolicyMatch, QueueInfo, RouteError, Target, TooManyConnections, VhostOptions,
};
pub use client::reports::{ReportSubject, Reporter};
pub use client::{
    Accepted, Answer, Client, Confirmation, ConsumeOptions, Event, PublishOptions, Routed, StreamFilter, WindowId,
};
pub use cluster::{ClusterOptions, Frame, LINK_VERSION, Link, Network};
pub use model::client_events::Departure;
pub use model::command::{
    CLAIMANT_BYTES_MAX, Claim, ClaimFilter, Delivery, Hold, Objection, QueueError, Reclaim, Refusal, Settlement,
    TAKE_MAX, Take,
};
pub use model::details::{KeyBacklog, MessageDetails, Progress, QueueDetails, ScheduledMessage};
pub use model::entry::{Death, History};
pub use model::exchange_traffic::ExchangeTraffic;
pub use model::identity::{DEFAULT_VHOST, Identity};
pub use model::ids::{ClientId, ConsumerId, MessageId, NodeId, QueueId};
pub use model::key_expression::{KeyExpression, KeyExpressionError};
pub use model::marks::{DELAY_HEADER, DELAY_MS_MAX, DELIVERY_TIME_HEADER, Marks, WANTED_ID_MAX, WantedId};
pub use model::message::{Address, Header, Message, Parts, Protocol, TOPIC_AS_QUEUE_PREFIX, TOPIC_EXCHANGE};
pub use model::near_miss::Miss;
pub use model::options::{DECLARED_ARGUMENTS, DEDUP_HEADER, DEDUP_IDS_MAX, DEDUP_WINDOW_MS_MAX, ExtendedRules};
pub use model::plain_words::in_plain_words;
pub use model::rule_sources::{RuleSource, RuleSources};
pub use model::rules::{
    DeadLetterTarget, GroupRules, Rules, dead_letter_queue_name, is_dead_letter_queue_name, is_storage_tuning,
};
pub use model::search::Search;
pub use model::sender_headers::{SENDER_HEADERS, is_sender_header};
pub use model::settings::{
    AmqpSettings, AutoCreate, AutoSubscribe, AutoSubscription, BackoffFields, DelayedSettings, ExtendedMqSettings,
    ExtendedMqttSettings, ExtendedSettings, FieldError, Limit, ManagementSettings, MonitoringSettings, MqSettings,
    MqttSettings, QueueExpiry, QueueFields, RespSettings, Settings, ShardLimits, Sharing, Size, Span, StreamSettings,
};
pub use model::spec::{Backoff, Dispatch, NAME_BYTES_MAX, Overflow, QueueSpec, SpecError, StandsFor, Trigger};
pub use model::stats::{Counters, QueueStats, Reason, StallCause, Standstill, Tally};
pub use model::stream::{STREAM_GROUPS_MAX, StreamMessage, StreamPlace, StreamStart, age_in_ms, group_queue_name};
pub use model::text::decode_text;
pub use model::throttle::Throttle;
pub use model::time::Timestamp;
pub use model::topic;
pub use model::trace::{TraceEvent, TraceFilter, TraceKind, TracePage, TracedClient, TracedMessage};
pub use model::usage::ListEnd;
pub use node::broker::Broker;
pub use node::lifecycle::{BrokerOptions, StartError};
pub use node::monitor::{Monitor, NodeStatus, QueueTotals, Reach};
pub use node::ranking::{QueueCondition, QueueOrder, QueueQuery, QueueRank, QueueRanking, VhostTotals};
pub use routing::connections::{ConnectionFilter, ConnectionInfo, ConnectionOrder};
pub use routing::mailbox::{Closing, Ticket};
pub use routing::subscribers::{SubscribeOptions, TopicFilter};
pub use routing::topic_buffers::TopicMessage;
pub use runtime::alarms::{Alarm, Resources};
pub use runtime::ledger::ConsumerInfo;
pub use runtime::meters::Traffic;
pub use sessions::Attendance;
pub use store::backup::{Backup, CheckedBackup, RestoreError};
pub use store::layout::FORMAT_VERSION;
pub use store::records::{RECORD_KEY_BYTES_MAX, Record, RecordPage};
pub use system::clock::Clock;
pub use system::local::Stopped;
pub use system::process::ProcessStatus;
pub use system::wire::{CloseProbe, DeferredInput, InputAllowance, Reservation, Transfer, Wire, WireOptions};
pub use txn::records::ApplicationRecords;
pub use txn::strings::{StoredString, StringTransaction, Strings, string_position};
pub use txn::transaction::{Committed, Reached, TRANSACTION_BYTES_MAX, Transaction, TransactionError};
