//! Messages, queues, routing and the cluster: everything of triq that no wire protocol owns.
//!
//! An adapter holds a [`Broker`] and makes one [`Client`] for each connection. It changes definitions (queues,
//! exchanges, bindings, settings) through the broker, and moves messages through the client. It never sees the store,
//! and never needs to know which node owns a queue.
//!
//! Inside, each queue is a state machine without I/O or a clock (`queue`), driven on one node by its owner task
//! (`broker::owner`). Each node reaches it through a port (`broker::port`), by batches that can cross a network
//! (`command`). `docs/architecture.md` has the whole map.

pub mod access;
mod broker;
mod client;
mod cluster;
mod definitions;
mod model;
mod queue;
pub mod session;
mod store;
mod system;
#[cfg(feature = "testing")]
pub mod testing;

pub use access::{Credentials, Denied, Door, Right, Role, SignInError};
pub use broker::survey::{ConnectionFilter, ConnectionInfo, ConsumerInfo, NodeStatus, QueueTotals, Reach, Resources};
pub use broker::topics::TopicFilter;
pub use broker::traffic::Traffic;
pub use broker::{
    Alarm, Broker, BrokerOptions, Declared, DefineError, DeleteIf, RECORD_KEY_BYTES_MAX, Reached, Record, RecordPage,
    StartError, Stopped, StoredString, StringTransaction, TRANSACTION_BYTES_MAX, Transaction, TransactionError,
    string_position,
};
pub use client::{
    Accepted, Answer, Client, Closing, Confirmation, ConsumeOptions, Event, PublishOptions, Routed, SubscribeOptions,
    Ticket, TopicMessage, WindowId,
};
pub use cluster::{ClusterOptions, Frame, LINK_VERSION, Link, Network};
pub use definitions::{
    ApplyTo, Binding, Definitions, Exchange, ExchangeKind, Import, Matching, NodeRecord, Policy, QueueInfo, RouteError,
    Target,
};
pub use model::command::{
    CLAIMANT_BYTES_MAX, Claim, ClaimFilter, Delivery, Hold, QueueError, Reclaim, Refusal, Settlement, TAKE_MAX, Take,
};
pub use model::entry::{Death, History};
pub use model::identity::{DEFAULT_VHOST, Identity};
pub use model::ids::{ClientId, ConsumerId, MessageId, NodeId, QueueId};
pub use model::key_expression::{KeyExpression, KeyExpressionError};
pub use model::message::{Address, Header, Message, Parts, Protocol, TOPIC_AS_QUEUE_PREFIX, TOPIC_EXCHANGE};
pub use model::rules::{DeadLetterTarget, GroupRules, Rules, dead_letter_queue_name};
pub use model::settings::{
    AmqpSettings, AutoCreate, AutoSubscribe, AutoSubscription, BackoffFields, DelayedSettings, FieldError, Limit,
    MonitoringSettings, MqSettings, MqttSettings, QueueExpiry, QueueFields, Settings, ShardLimits, Sharing, Size, Span,
};
pub use model::spec::{Backoff, Dispatch, NAME_BYTES_MAX, Overflow, QueueSpec, SpecError, StandsFor, Trigger};
pub use model::stats::{Counters, QueueStats, Reason, StallCause, Standstill, Tally};
pub use model::text::decode_text;
pub use model::throttle::Throttle;
pub use model::time::Timestamp;
pub use model::topic;
pub use store::layout::FORMAT_VERSION;
pub use system::clock::Clock;
pub use system::wire::{Transfer, Wire};
