//! What is defined, as it is stored. Definitions are JSON, so a later version can add a field without a migration.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_128;

use super::policy::Policy;
use super::vhost::VhostOptions;
use crate::catalog::access::{Ban, UserRecord};
use crate::model::ids::{NodeId, QueueId};
use crate::model::message::TOPIC_EXCHANGE;
use crate::model::spec::QueueSpec;
use crate::store::kinds::DefinitionKind;
use crate::store::layout::{self, Key};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    Put(Definition),
    Remove(Definition),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Definition {
    Setting {
        key: String,
        value: Value,
    },
    Node(NodeRecord),
    Vhost(String),
    Policy(Policy),
    Exchange(Exchange),
    Queue(Box<QueueRecord>),
    Binding(Binding),
    User(Box<UserRecord>),
    /// A virtual host with options. It is stored in place of [`Self::Vhost`], and removed as that.
    VhostWith {
        name: String,
        options: VhostOptions,
    },
    Ban(Box<Ban>),
}

impl Definition {
    pub(crate) fn key(&self) -> Key {
        let kind = layout::definitions_of;
        match self {
            Self::Setting { key, .. } => kind(DefinitionKind::Setting).bytes(key.as_bytes()),
            Self::Node(node) => kind(DefinitionKind::Node).number(node.id.0),
            Self::Vhost(name) | Self::VhostWith { name, .. } => kind(DefinitionKind::Vhost).bytes(name.as_bytes()),
            Self::Policy(policy) => kind(DefinitionKind::Policy).bytes(&digest(&(&policy.vhost, &policy.name))),
            Self::Exchange(exchange) => {
                kind(DefinitionKind::Exchange).bytes(&digest(&(&exchange.vhost, &exchange.name)))
            }
            Self::Queue(queue) => kind(DefinitionKind::Queue).number(queue.id.0),
            Self::Binding(b) => kind(DefinitionKind::Binding).bytes(&digest(&(
                &b.vhost,
                &b.source,
                &b.target,
                &b.key,
                b.matching,
                &b.arguments,
            ))),
            Self::User(record) => kind(DefinitionKind::User).bytes(record.user.name.as_bytes()),
            // No user's name has a colon.
            Self::Ban(ban) => kind(DefinitionKind::User).bytes(&[b":", &digest(&(ban.kind, &ban.who))[..]].concat()),
        }
    }
}

pub(crate) fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("definitions always encode")
}

fn digest(identity: &impl Serialize) -> [u8; 16] {
    xxh3_128(&to_json(identity)).to_be_bytes()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub id: NodeId,
    /// Where other nodes reach it. Empty for a broker that runs alone.
    pub address: String,
    /// The version of the definitions that added it. Of two nodes, the later one dials.
    pub joined: u64,
    /// It is about to stop, and gives its queues to the others.
    pub draining: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct QueueRecord {
    pub id: QueueId,
    pub vhost: String,
    pub name: String,
    pub spec: QueueSpec,
    /// The format that it was written in. Format 1 did not say.
    #[serde(default)]
    pub format: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExchangeKind {
    Direct,
    Fanout,
    Topic,
    Headers,
}

impl ExchangeKind {
    pub const ALL: [Self; 4] = [Self::Direct, Self::Fanout, Self::Topic, Self::Headers];

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exchange {
    pub vhost: String,
    pub name: String,
    pub kind: ExchangeKind,
    pub durable: bool,
    /// It goes with the last binding from it.
    pub auto_delete: bool,
    /// Only other exchanges and dead-lettering may send to it.
    pub internal: bool,
    /// Takes what this exchange has no binding for.
    pub alternate: Option<String>,
    /// As declared, kept to be shown and compared.
    pub arguments: BTreeMap<String, Value>,
}

impl Exchange {
    pub fn new(vhost: &str, name: &str, kind: ExchangeKind) -> Self {
        Self {
            vhost: vhost.into(),
            name: name.into(),
            kind,
            durable: true,
            auto_delete: false,
            internal: false,
            alternate: None,
            arguments: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Queue(String),
    Exchange(String),
}

/// How a binding's key is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Matching {
    /// As this kind of exchange does, which must be the source's kind.
    Key(ExchangeKind),
    /// As a topic filter.
    Filter,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Binding {
    pub vhost: String,
    /// An exchange.
    pub source: String,
    pub target: Target,
    pub key: String,
    pub matching: Matching,
    /// What a headers exchange matches on, with `x-match`. Elsewhere they only tell bindings apart.
    pub arguments: BTreeMap<String, Value>,
}

impl Binding {
    /// Sends a queue the messages on the topics that a filter matches.
    pub fn filter(vhost: &str, queue: &str, filter: &str) -> Self {
        Self {
            vhost: vhost.into(),
            source: TOPIC_EXCHANGE.into(),
            target: Target::Queue(queue.into()),
            key: filter.into(),
            matching: Matching::Filter,
            arguments: BTreeMap::new(),
        }
    }
}
