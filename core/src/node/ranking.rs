//! Filtering, sorting and summing the queues of all nodes by their counts.
//!
//! Each node goes through the counts that it keeps of its own queues, which loads none, and sends only its best.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::monitor::{Monitor, Question, QueueTotals};
use crate::catalog::definitions::{DeadEnds, Definitions, QueueInfo};
use crate::model::ids::{IdMap, NodeId, QueueId};
use crate::model::search::Search;
use crate::model::stats::QueueStats;
use crate::model::time::Timestamp;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueQuery {
    /// `None` is all.
    pub vhost: Option<String>,
    /// Streams, in place of queues and groups.
    pub streams: bool,
    /// In the name or the topic filter.
    pub search: Search,
    pub condition: Option<QueueCondition>,
    pub order: QueueOrder,
    pub is_reversed: bool,
    /// How many to name. The rest are only summed.
    pub max: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QueueCondition {
    NotEmpty,
    NoConsumers,
    Stalled,
    DeadLetters,
    /// Its owner gives no counts.
    Unavailable,
}

/// The lowest come first, and equal ones go by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QueueOrder {
    #[default]
    Name,
    Depth,
    Ready,
    Unacked,
    Consumers,
    Bytes,
    /// That of the oldest ready message.
    Age,
}

#[derive(Debug)]
#[non_exhaustive]
pub struct QueueRanking {
    pub first: Vec<(Arc<QueueInfo>, QueueRank)>,
    /// Over all that match.
    pub totals: QueueTotals,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueueRank {
    id: QueueId,
    /// The figure that it was sorted by.
    pub value: u64,
    pub holds_dead_letters: bool,
    /// If not, asking the queue for its counts would only wait for its owner.
    pub has_answering_owner: bool,
}

/// What a virtual host holds, on all nodes that answer.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VhostTotals {
    pub queues: QueueTotals,
    pub connections: u64,
}

/// One node's part of a [`QueueRanking`].
pub(super) type Share = (Vec<QueueRank>, QueueTotals);

impl QueueOrder {
    fn value(self, stats: &QueueStats, now: Timestamp) -> u64 {
        match self {
            Self::Name => 0,
            Self::Depth => stats.total().count,
            Self::Ready => stats.ready.count,
            Self::Unacked => stats.unacked.count,
            Self::Consumers => stats.consumers.into(),
            Self::Bytes => stats.total().bytes,
            Self::Age => stats.oldest.map_or(0, |oldest| now.ms_since(oldest)),
        }
    }
}

impl QueueQuery {
    fn names(&self, queue: &QueueInfo) -> bool {
        self.vhost.as_ref().is_none_or(|vhost| *vhost == queue.vhost)
            && self.streams == queue.spec.is_stream()
            && self.search.is_in_any([&queue.name].into_iter().chain(&queue.spec.topic_filter))
    }

    fn keep_first(&self, found: &mut Vec<(&Arc<QueueInfo>, QueueRank)>) {
        let compare = |(a, of_a): &(&Arc<QueueInfo>, QueueRank), (b, of_b): &(&Arc<QueueInfo>, QueueRank)| {
            let (by_value, by_name) = (of_a.value.cmp(&of_b.value), (&a.name, a.id).cmp(&(&b.name, b.id)));
            match (self.is_reversed, self.order) {
                (false, _) => by_value.then(by_name),
                (true, QueueOrder::Name) => by_name.reverse(),
                (true, _) => by_value.reverse().then(by_name),
            }
        };
        if found.len() > self.max {
            found.select_nth_unstable_by(self.max, compare);
            found.truncate(self.max);
        }
        found.sort_unstable_by(compare);
    }
}

impl Monitor<'_> {
    /// The queues of a node that does not answer are among them, without counts.
    pub async fn rank_queues(self, query: &QueueQuery) -> QueueRanking {
        let answers = self.survey::<Share>(&Question::Queues(query.clone())).await;
        let definitions = self.services.catalog.snapshot();
        let is_silent = |owner| answers.iter().all(|(node, _)| Some(*node) != owner);
        let has_silent = definitions.nodes().any(|node| is_silent(Some(node.id)));
        let unanswered = has_silent.then(|| self.rank(&definitions, query, is_silent, None));
        let shares = || answers.iter().map(|(_, share)| share).chain(&unanswered);
        let ranks = shares().flat_map(|(ranks, _)| ranks);
        let mut found = ranks.filter_map(|rank| Some((definitions.queue_by_id(rank.id)?, *rank))).collect();
        query.keep_first(&mut found);
        QueueRanking {
            first: found.into_iter().map(|(queue, rank)| (queue.clone(), rank)).collect(),
            totals: shares().map(|(_, totals)| *totals).sum(),
        }
    }

    /// By name. One that has no queue and no connection is left out.
    pub async fn vhost_totals(self) -> BTreeMap<String, VhostTotals> {
        let mut sums = BTreeMap::<String, VhostTotals>::new();
        let answers = self.survey::<BTreeMap<String, VhostTotals>>(&Question::VhostTotals).await;
        for (vhost, totals) in answers.into_iter().flat_map(|(_, all)| all) {
            let sum = sums.entry(vhost).or_default();
            sum.queues.add(totals.queues);
            sum.connections += totals.connections;
        }
        sums
    }

    pub(super) fn rank_own_queues(self, query: &QueueQuery) -> Share {
        let (own, stats) = (Some(self.services.local.id()), self.services.owned.stats().into_iter().collect());
        self.rank(&self.services.catalog.snapshot(), query, |owner| owner == own, Some(&stats))
    }

    pub(super) fn own_vhost_totals(self) -> BTreeMap<String, VhostTotals> {
        let (definitions, now) = (self.services.catalog.snapshot(), self.services.local.now());
        let connected =
            |vhost| VhostTotals { connections: self.services.connections.count_in(vhost), ..Default::default() };
        let mut all: BTreeMap<String, _> = definitions.vhosts().map(|vhost| (vhost.into(), connected(vhost))).collect();
        for (id, stats) in self.services.owned.stats() {
            if let Some(queue) = definitions.queue_by_id(id).filter(|queue| !queue.spec.internal)
                && let Some(totals) = all.get_mut(&queue.vhost)
            {
                totals.queues.add(QueueTotals::of(&stats, now, definitions.settings()).unless_kept_by(queue));
            }
        }
        all.retain(|_, totals| totals.connections + totals.queues.queues > 0);
        all
    }

    /// Of the queues whose owners pass the test. `stats` is `None` for owners that have not answered.
    fn rank(
        self,
        definitions: &Definitions,
        query: &QueueQuery,
        is_asked: impl Fn(Option<NodeId>) -> bool,
        stats: Option<&IdMap<QueueId, QueueStats>>,
    ) -> Share {
        let (now, dead_ends, has_answering_owner) =
            (self.services.local.now(), DeadEnds::of(definitions), stats.is_some());
        let (mut found, mut sum) = (Vec::new(), QueueTotals::default());
        for queue in definitions.queues().filter(|queue| query.names(queue) && is_asked(definitions.owner_of(queue))) {
            let stats = stats.and_then(|all| all.get(&queue.id));
            let totals = QueueTotals::of(stats.unwrap_or(&QueueStats::default()), now, definitions.settings());
            let holds_dead_letters = stats.is_some_and(|stats| dead_ends.holds_dead_letters(queue, stats));
            let is_wanted = query.condition.is_none_or(|condition| match condition {
                QueueCondition::NotEmpty => stats.is_some_and(|stats| stats.total().count > 0),
                QueueCondition::NoConsumers => stats.is_some_and(|stats| stats.consumers == 0),
                QueueCondition::Stalled => totals.stalled > 0,
                QueueCondition::DeadLetters => holds_dead_letters,
                QueueCondition::Unavailable => stats.is_none(),
            });
            if is_wanted {
                let value = stats.map_or(0, |stats| query.order.value(stats, now));
                found.push((queue, QueueRank { id: queue.id, value, holds_dead_letters, has_answering_owner }));
                sum.add(totals);
            }
        }
        query.keep_first(&mut found);
        (found.into_iter().map(|(_, rank)| rank).collect(), sum)
    }
}
