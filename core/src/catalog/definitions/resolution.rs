//! Working out the rules in force for a queue, from its declaration, its policy and the settings.

use std::sync::Arc;

use super::policy::Compiled;
use super::{Definitions, Exchange, QueueInfo};
use crate::model::ids::QueueId;
use crate::model::options::ExtendedRules;
use crate::model::rule_sources::RuleSources;
use crate::model::rules::{PolicyRules, Rules};
use crate::model::spec::QueueSpec;

impl Definitions {
    /// Where each of the queue's rules comes from.
    pub fn rule_sources(&self, queue: &QueueInfo) -> RuleSources {
        let policy = self.rules_of_policy(queue);
        RuleSources::trace(&queue.spec, policy, &queue.rules, &ExtendedRules::resolve(&queue.spec, policy))
    }

    /// Whether a setting, or what the policies give an exchange, is not as in `other`.
    pub(crate) fn differs_beyond_queues(&self, other: &Self) -> bool {
        let alternate_differs =
            |it: &Exchange| self.alternate_of(&it.vhost, &it.name) != other.alternate_of(&it.vhost, &it.name);
        (&self.settings, &self.extended) != (&other.settings, &other.extended)
            || self.vhosts.values().flat_map(|vhost| vhost.exchanges.values()).any(alternate_differs)
    }

    /// What the policy says that has gone into the queue's rules.
    pub(super) fn rules_of_policy(&self, queue: &QueueInfo) -> &PolicyRules {
        rules_of(queue.policy.as_ref().and_then(|policy| self.vhosts.get(&policy.vhost)?.policies.named(&policy.name)))
    }

    /// What a queue of this description is under these definitions.
    pub(crate) fn queue_info(&self, id: QueueId, vhost: String, name: String, spec: QueueSpec) -> Arc<QueueInfo> {
        self.resolve_queue(id, vhost, name, spec).0
    }

    pub(super) fn resolve_queue(
        &self,
        id: QueueId,
        vhost: String,
        name: String,
        spec: QueueSpec,
    ) -> (Arc<QueueInfo>, ExtendedRules) {
        let (found, rules) = self.resolve(&vhost, &name, &spec);
        let (policy, extended) = (found.map(|it| it.policy.clone()), ExtendedRules::resolve(&spec, rules_of(found)));
        // Where there are very many queues, most have the same rules as one that was made just before.
        let alike = self.queues.range(..id).rev().take(4).find(|(_, earlier)| *earlier.rules == rules);
        let rules = alike.map_or_else(|| Arc::new(rules), |(_, earlier)| earlier.rules.clone());
        (Arc::new(QueueInfo { id, vhost, name, spec, policy, rules }), extended)
    }

    pub(super) fn set_extended_rules(&mut self, queue: QueueId, rules: ExtendedRules) {
        self.stream_count =
            self.stream_count + u64::from(rules.is_stream) - u64::from(self.extended_rules(queue).is_stream);
        if rules == ExtendedRules::default() {
            self.extended_rules.remove(&queue);
        } else {
            self.extended_rules.insert(queue, Arc::new(rules));
        }
    }

    /// Follows a change of settings or policies. Returns the queues whose rules or policy have changed.
    pub(super) fn resolve_rules(&mut self) -> Vec<QueueId> {
        match self.base_extended.overridden(&self.base_settings, &self.overrides) {
            Ok((settings, extended)) => (self.settings, self.extended) = (Arc::new(settings), Arc::new(extended)),
            Err(error) => tracing::warn!(%error, "a stored setting is not valid for this version, so none is applied"),
        }
        for vhost in self.vhosts.values_mut() {
            vhost.exchanges.keys().cloned().collect::<Vec<_>>().into_iter().for_each(|name| vhost.match_exchange(name));
        }
        let is_stale = |queue: &&Arc<QueueInfo>| {
            let (found, rules) = self.resolve(&queue.vhost, &queue.name, &queue.spec);
            found.map(|it| &it.policy) != queue.policy.as_ref() || rules != *queue.rules
        };
        let stale: Vec<_> = self.queues.values().filter(is_stale).cloned().collect();
        for queue in &stale {
            self.put_queue(queue.id, queue.vhost.clone(), queue.name.clone(), queue.spec.clone());
        }
        stale.iter().map(|queue| queue.id).collect()
    }

    fn resolve(&self, vhost: &str, name: &str, spec: &QueueSpec) -> (Option<&Arc<Compiled>>, Rules) {
        let found = self.vhosts.get(vhost).and_then(|vhost| vhost.policies.for_queue(name, spec));
        (found, Rules::resolve(spec, rules_of(found), &self.settings, &self.extended))
    }
}

fn rules_of(policy: Option<&Arc<Compiled>>) -> &PolicyRules {
    static NONE: std::sync::LazyLock<PolicyRules> = std::sync::LazyLock::new(PolicyRules::default);
    policy.map_or(&NONE, |found| &found.rules)
}
