//! [`SharedQueues`]: the counts of the queues that sessions share with others, by `$share` or by `$queue`.

use std::collections::{BTreeSet, HashMap};

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use triq_core::session::{SessionInfo, SubscriptionInfo};
use triq_core::{Broker, QueueId, QueueStats, Reason};

use super::queues::INSPECTED_AT_ONCE;

/// How many queues are asked for one page of sessions.
const SHARED_QUEUES_MAX: usize = 10_000;
const DROPPED_FOR: [Reason; 2] = [Reason::MaxLength, Reason::Expired];

fn waiting(stats: &QueueStats) -> u64 {
    stats.ready.count + stats.delayed.count
}

pub(super) struct SharedQueues<'a> {
    broker: &'a Broker,
    vhost: &'a str,
    stats: HashMap<QueueId, QueueStats>,
}

impl<'a> SharedQueues<'a> {
    pub(super) async fn of(broker: &'a Broker, vhost: &'a str, sessions: Vec<&SessionInfo>) -> Self {
        let mut shared = Self { broker, vhost, stats: HashMap::new() };
        let ids: BTreeSet<QueueId> =
            sessions.into_iter().flat_map(|it| shared.ids(it.subscriptions.values())).collect();
        let ask = |id| async move { Some((id, broker.queues().inspect(id).await.ok()?)) };
        let asked: Vec<_> = ids.into_iter().take(SHARED_QUEUES_MAX).map(ask).collect();
        let answers: Vec<_> = stream::iter(asked).buffer_unordered(INSPECTED_AT_ONCE).collect().await;
        shared.stats.extend(answers.into_iter().flatten());
        shared
    }

    fn ids<'s>(&self, subscriptions: impl IntoIterator<Item = &'s SubscriptionInfo>) -> BTreeSet<QueueId> {
        let sessions = self.broker.mqtt_sessions();
        subscriptions.into_iter().filter_map(|it| sessions.shared_queue(self.vhost, &it.source)).collect()
    }

    /// The messages that wait for these subscriptions, in the queues that gave counts.
    pub(super) fn waiting<'s>(&self, subscriptions: impl IntoIterator<Item = &'s SubscriptionInfo>) -> u64 {
        self.ids(subscriptions).iter().filter_map(|id| self.stats.get(id)).map(waiting).sum()
    }

    /// What waits for these subscriptions, and what has been dropped there. Both are `null` if a queue gave no counts.
    pub(super) fn figures<'s>(&self, subscriptions: impl IntoIterator<Item = &'s SubscriptionInfo>) -> Value {
        let all: Option<Vec<_>> = self.ids(subscriptions).iter().map(|id| self.stats.get(id)).collect();
        let sum = |of: fn(&QueueStats) -> u64| all.as_ref().map(|all| all.iter().map(|stats| of(stats)).sum::<u64>());
        json!({
            "shared_len": sum(waiting),
            "shared_dropped": sum(|stats| DROPPED_FOR.iter().map(|why| stats.counters.removed(*why)).sum()),
        })
    }
}
