//! [`Policy`]: limits that an operator lays on every queue whose name matches, whichever protocol made it.

use std::collections::BTreeMap;
use std::sync::Arc;

use fancy_regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::spec::check_name;
use crate::{NAME_BYTES_MAX, Overflow, QueueSpec, SpecError};

/// Patterns are matched while the definitions are locked, so what one may cost is bounded. One that gives up on a name
/// does not match it.
const PATTERN_BYTES_MAX: usize = 1024;
const COMPILED_BYTES_MAX: usize = 1 << 20;
const BACKTRACKS_MAX: usize = 10_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ApplyTo {
    #[default]
    All,
    Queues,
    Exchanges,
    /// These go by the type that a queue was declared with, so that imported policies pick the queues they did before.
    ClassicQueues,
    QuorumQueues,
    Streams,
}

impl ApplyTo {
    fn covers_queue(self, spec: &QueueSpec) -> bool {
        let is_quorum = spec.arguments.get("x-queue-type").is_some_and(|kind| kind == "quorum");
        match self {
            Self::All | Self::Queues => true,
            Self::ClassicQueues => !is_quorum,
            Self::QuorumQueues => is_quorum,
            Self::Exchanges | Self::Streams => false,
        }
    }
}

/// Only one applies to a queue or exchange: that of the highest priority, and of those the first by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub vhost: String,
    pub name: String,
    /// A regular expression, which may match anywhere in a name.
    pub pattern: String,
    pub apply_to: ApplyTo,
    pub priority: i64,
    pub definition: BTreeMap<String, Value>,
}

/// What a policy's definition says.
#[derive(Debug, Default)]
pub(crate) struct PolicyRules {
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Option<Overflow>,
    pub message_ttl_ms: Option<u64>,
    pub expires_ms: Option<u64>,
    pub dead_letter_exchange: Option<String>,
    pub dead_letter_routing_key: Option<String>,
    pub delivery_limit: Option<u32>,
    pub consumer_timeout_ms: Option<u64>,
    pub alternate_exchange: Option<String>,
}

impl PolicyRules {
    fn set(&mut self, key: &str, value: &Value) -> Result<(), &'static str> {
        let count = || value.as_u64().map(Some).ok_or("must be an integer of at least 0");
        let positive = || value.as_u64().filter(|ms| *ms > 0).map(Some).ok_or("must be an integer of at least 1");
        let name = || {
            let name = value.as_str().filter(|name| name.len() <= NAME_BYTES_MAX);
            name.map(|name| Some(name.into())).ok_or("must be a string of at most 255 bytes")
        };
        match key {
            "max-length" => self.max_length = count()?,
            "max-length-bytes" => self.max_length_bytes = count()?,
            "overflow" => {
                let overflow = value.as_str().and_then(Overflow::from_name);
                self.overflow = Some(overflow.ok_or("must be drop-head, reject-publish or reject-publish-dlx")?);
            }
            "message-ttl" => self.message_ttl_ms = count()?,
            "expires" => self.expires_ms = positive()?,
            "dead-letter-exchange" => self.dead_letter_exchange = name()?,
            "dead-letter-routing-key" => self.dead_letter_routing_key = name()?,
            // RabbitMQ writes "no limit" so.
            "delivery-limit" if value == -1 => {}
            "delivery-limit" => self.delivery_limit = count()?.map(|limit| limit.try_into().unwrap_or(u32::MAX)),
            "consumer-timeout" => self.consumer_timeout_ms = positive()?,
            "alternate-exchange" => self.alternate_exchange = name()?,
            // These choose how RabbitMQ replicates and stores a queue. Here the store sees to both.
            "queue-mode" => {}
            _ if key.starts_with("ha-") => {}
            _ => return Err("is not a known key"),
        }
        Ok(())
    }
}

/// A policy that has been checked, ready to be matched.
#[derive(Debug)]
pub(crate) struct Compiled {
    pub policy: Arc<Policy>,
    pub rules: PolicyRules,
    pattern: Regex,
}

impl Policy {
    pub fn check(&self) -> Result<(), SpecError> {
        self.clone().compile().map(drop)
    }

    pub(super) fn compile(self) -> Result<Compiled, SpecError> {
        check_name(&self.name)?;
        if self.pattern.len() > PATTERN_BYTES_MAX {
            return Err(SpecError::new("pattern", "is over 1024 bytes"));
        }
        if self.definition.is_empty() {
            return Err(SpecError::new("definition", "is empty"));
        }
        let mut builder = RegexBuilder::new(&self.pattern);
        let pattern = builder.backtrack_limit(BACKTRACKS_MAX).delegate_size_limit(COMPILED_BYTES_MAX).build();
        let pattern = pattern.map_err(|error| SpecError::new("pattern", error))?;
        let mut rules = PolicyRules::default();
        for (key, value) in &self.definition {
            rules.set(key, value).map_err(|problem| SpecError::new("definition", format!("'{key}' {problem}")))?;
        }
        Ok(Compiled { policy: Arc::new(self), rules, pattern })
    }
}

/// Those of one virtual host, in the order in which they win.
#[derive(Default)]
pub(super) struct Policies(Vec<Arc<Compiled>>);

impl Policies {
    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.0.iter().map(|compiled| &compiled.policy)
    }

    pub(super) fn put(&mut self, policy: Policy) {
        self.remove(&policy.name);
        let name = policy.name.clone();
        match policy.compile() {
            Ok(compiled) => self.0.push(Arc::new(compiled)),
            Err(error) => tracing::warn!(policy = ?name, %error, "a stored policy is not valid for this version"),
        }
        self.0.sort_by(|a, b| b.policy.priority.cmp(&a.policy.priority).then(a.policy.name.cmp(&b.policy.name)));
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.0.retain(|compiled| compiled.policy.name != name);
    }

    pub(super) fn for_queue(&self, name: &str, spec: &QueueSpec) -> Option<&Arc<Compiled>> {
        self.winner(name, |apply_to| !spec.internal && apply_to.covers_queue(spec))
    }

    pub(super) fn for_exchange(&self, name: &str) -> Option<&Arc<Compiled>> {
        self.winner(name, |apply_to| matches!(apply_to, ApplyTo::All | ApplyTo::Exchanges))
    }

    fn winner(&self, name: &str, covers: impl Fn(ApplyTo) -> bool) -> Option<&Arc<Compiled>> {
        self.0.iter().find(|each| covers(each.policy.apply_to) && each.pattern.is_match(name).unwrap_or(false))
    }
}
