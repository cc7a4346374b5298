//! [`Policy`]: limits that an operator lays on every queue whose name matches, whichever protocol made it.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use fancy_regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Definitions, QueueInfo};
use crate::model::rules::PolicyRules;
use crate::model::spec::{QueueSpec, SpecError, check_name};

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
        let is_quorum = spec.is_quorum();
        match self {
            Self::All | Self::Queues => true,
            Self::ClassicQueues => !is_quorum && !spec.is_declared_stream(),
            Self::QuorumQueues => is_quorum,
            Self::Streams => spec.is_stream(),
            Self::Exchanges => false,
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
        let pattern = compile_pattern(&self.pattern)?;
        if self.definition.is_empty() {
            return Err(SpecError::new("definition", "is empty"));
        }
        let mut rules = PolicyRules::default();
        for (key, value) in &self.definition {
            rules.set(key, value).map_err(|problem| SpecError::new("definition", format!("'{key}' {problem}")))?;
        }
        Ok(Compiled { policy: Arc::new(self), rules, pattern })
    }

    /// Of two that match, the lesser applies.
    fn rank(&self) -> (Reverse<i64>, &str) {
        (Reverse(self.priority), &self.name)
    }
}

fn compile_pattern(pattern: &str) -> Result<Regex, SpecError> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err(SpecError::new("pattern", "is over 1024 bytes"));
    }
    let mut builder = RegexBuilder::new(pattern);
    let compiled = builder.backtrack_limit(BACKTRACKS_MAX).delegate_size_limit(COMPILED_BYTES_MAX).build();
    compiled.map_err(|error| SpecError::new("pattern", error))
}

fn matches_queue(apply_to: ApplyTo, pattern: &Regex, name: &str, spec: &QueueSpec) -> bool {
    !spec.internal && apply_to.covers_queue(spec) && pattern.is_match(spec.familiar_name(name)).unwrap_or(false)
}

/// A queue that a policy's pattern matches.
#[derive(Debug)]
#[non_exhaustive]
pub struct PolicyMatch {
    pub queue: Arc<QueueInfo>,
    /// The policy that applies to the queue instead.
    pub outranked_by: Option<Arc<Policy>>,
}

impl Definitions {
    /// The queues that a policy would match, oldest first. It need not be stored, and its definition is not read.
    pub fn queues_matching(&self, policy: &Policy) -> Result<Vec<PolicyMatch>, SpecError> {
        let pattern = compile_pattern(&policy.pattern)?;
        let others = self.vhosts.get(&policy.vhost).into_iter().flat_map(|vhost| &vhost.policies.0);
        let higher: Vec<_> =
            others.filter(|other| other.policy.name != policy.name && other.policy.rank() < policy.rank()).collect();
        let matched = self.queues().filter(|queue| {
            queue.vhost == policy.vhost && matches_queue(policy.apply_to, &pattern, &queue.name, &queue.spec)
        });
        let describe = |queue: &Arc<QueueInfo>| {
            let winner = higher.iter().find(|other| other.matches_queue(&queue.name, &queue.spec));
            PolicyMatch { queue: queue.clone(), outranked_by: winner.map(|other| other.policy.clone()) }
        };
        Ok(matched.map(describe).collect())
    }
}

impl Compiled {
    fn matches_queue(&self, name: &str, spec: &QueueSpec) -> bool {
        matches_queue(self.policy.apply_to, &self.pattern, name, spec)
    }
}

/// The policies of one virtual host, in the order in which they win.
#[derive(Clone, Default)]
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
        self.0.sort_by(|a, b| a.policy.rank().cmp(&b.policy.rank()));
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.0.retain(|compiled| compiled.policy.name != name);
    }

    pub(super) fn named(&self, name: &str) -> Option<&Arc<Compiled>> {
        self.0.iter().find(|each| each.policy.name == name)
    }

    pub(super) fn for_queue(&self, name: &str, spec: &QueueSpec) -> Option<&Arc<Compiled>> {
        self.0.iter().find(|each| each.matches_queue(name, spec))
    }

    pub(super) fn for_exchange(&self, name: &str) -> Option<&Arc<Compiled>> {
        let mut covering =
            self.0.iter().filter(|each| matches!(each.policy.apply_to, ApplyTo::All | ApplyTo::Exchanges));
        covering.find(|each| each.pattern.is_match(name).unwrap_or(false))
    }
}
