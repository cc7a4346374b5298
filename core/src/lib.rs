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
mod blob;
mod broker;
mod client;
mod clock;
mod cluster;
mod command;
mod definitions;
mod entry;
mod ids;
mod key_expression;
mod layout;
mod message;
mod queue;
mod rules;
pub mod session;
mod settings;
mod spec;
mod stats;
#[cfg(feature = "testing")]
pub mod testing;
mod text;
mod throttle;
pub mod topic;
mod trie;
mod wire;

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
    Accepted, Answer, Client, Closing, Confirmation, ConsumeOptions, Event, Identity, PublishOptions, Routed,
    SubscribeOptions, Ticket, TopicMessage, WindowId,
};
pub use clock::{Clock, Timestamp};
pub use cluster::{ClusterOptions, Frame, LINK_VERSION, Link, Network};
pub use command::{
    CLAIMANT_BYTES_MAX, Claim, ClaimFilter, Delivery, Hold, QueueError, Reclaim, Refusal, Settlement, TAKE_MAX, Take,
};
pub use definitions::{
    ApplyTo, Binding, DEFAULT_VHOST, Definitions, Exchange, ExchangeKind, Import, Matching, NodeRecord, Policy,
    QueueInfo, RouteError, TOPIC_EXCHANGE, Target,
};
pub use entry::{Death, History};
pub use ids::{ClientId, ConsumerId, MessageId, NodeId, QueueId};
pub use key_expression::{KeyExpression, KeyExpressionError};
pub use layout::FORMAT_VERSION;
pub use message::{Address, Header, Message, Parts, Protocol, TOPIC_AS_QUEUE_PREFIX};
pub use rules::{DeadLetterTarget, GroupRules, Rules, dead_letter_queue_name};
pub use settings::{
    AmqpSettings, AutoCreate, AutoSubscribe, AutoSubscription, BackoffFields, DelayedSettings, FieldError, Limit,
    MonitoringSettings, MqSettings, MqttSettings, QueueExpiry, QueueFields, Settings, ShardLimits, Sharing, Size, Span,
};
pub use spec::{Backoff, Dispatch, NAME_BYTES_MAX, Overflow, QueueSpec, SpecError, StandsFor, Trigger};
pub use stats::{Counters, QueueStats, Reason, StallCause, Standstill, Tally};
pub use text::decode_text;
pub use throttle::Throttle;
pub use wire::{Transfer, Wire};
