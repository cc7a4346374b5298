//! [`Monitor`]: what an operator asks of every node at once: how it is doing, who is connected, and who consumes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ranking::QueueQuery;
use crate::admin::queues::Queues;
use crate::catalog::access::Access;
use crate::catalog::definitions::QueueInfo;
use crate::client::reports::{ReportSubject, Reports};
use crate::model::exchange_traffic::ExchangeTraffic;
use crate::model::ids::{ClientId, MessageId, NodeId, QueueId};
use crate::model::message::Protocol;
use crate::model::settings::Settings;
use crate::model::stats::{QueueStats, StallCause};
use crate::model::time::Timestamp;
use crate::routing::connections::{ConnectionFilter, ConnectionInfo, ConnectionOrder};
use crate::runtime::alarms::Resources;
use crate::runtime::ledger::ConsumerInfo;
use crate::runtime::meters::Traffic;
use crate::runtime::services::Services;
use crate::store::layout;
use crate::system::process::ProcessStatus;

const CALL: &str = "survey";
const PROCESS_CALL: &str = "survey.process";
/// How many of its stalled queues a node names.
const STALLED_NAMED_MAX: usize = 20;
/// How many of one connection's consumers it names.
const CONSUMED_NAMED_MAX: usize = 1000;

/// Over the queues that one node owns, without the internal ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueTotals {
    pub queues: u64,
    pub ready: u64,
    pub unacked: u64,
    pub delayed: u64,
    pub bytes: u64,
    pub consumers: u64,
    pub stalled: u64,
}

impl QueueTotals {
    /// Of one queue.
    pub(super) fn of(stats: &QueueStats, now: Timestamp, settings: &Settings) -> Self {
        Self {
            queues: 1,
            ready: stats.ready.count,
            unacked: stats.unacked.count,
            delayed: stats.delayed.count,
            bytes: stats.total().bytes,
            consumers: stats.consumers.into(),
            stalled: stats.stall(now, settings).is_some().into(),
        }
    }

    /// What a stream keeps waits for nobody. Its groups count what they have still to read.
    pub(super) fn unless_kept_by(self, queue: &QueueInfo) -> Self {
        Self { ready: if queue.spec.is_stream() { 0 } else { self.ready }, ..self }
    }

    pub(super) fn add(&mut self, other: Self) {
        *self = [*self, other].into_iter().sum();
    }
}

impl std::iter::Sum for QueueTotals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, one| Self {
            queues: sum.queues + one.queues,
            ready: sum.ready + one.ready,
            unacked: sum.unacked + one.unacked,
            delayed: sum.delayed + one.delayed,
            bytes: sum.bytes + one.bytes,
            consumers: sum.consumers + one.consumers,
            stalled: sum.stalled + one.stalled,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub started: Timestamp,
    /// Why it takes no clients, if it does not.
    pub unready: Option<String>,
    /// What it is short of.
    pub alarm: Option<String>,
    pub resources: Resources,
    /// In the order of [`Protocol::ALL`].
    pub traffic: [Traffic; Protocol::ALL.len()],
    pub queues: QueueTotals,
    /// Those that have been stalled longest, each with the messages in it.
    pub stalled: Vec<(Timestamp, QueueId, StallCause, u64)>,
}

/// How this node stands with the store and the other nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    pub store: bool,
    pub members: usize,
    /// The other members that it has a link to.
    pub linked: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Question {
    Status,
    Connections(ConnectionFilter, ConnectionOrder, bool),
    Consumers(QueueId),
    SubscriberCounts { vhost: String, topics: Vec<Vec<u8>> },
    SubscribedTopics { vhost: String, prefix: Vec<u8>, max: usize },
    ConnectionCount(String),
    Queues(QueueQuery),
    VhostTotals,
    Holders(QueueId, Vec<MessageId>),
    ConsumedBy(ClientId),
    ExchangeTraffic(String),
}

/// Asks the nodes about themselves. It checks no rights, so the caller must check its own holder's role.
#[derive(Clone, Copy)]
pub struct Monitor<'a> {
    pub(super) services: &'a Services,
}

impl<'a> Monitor<'a> {
    pub(super) fn new(services: &'a Services) -> Self {
        Self { services }
    }

    /// Of every member, or `None` for one that did not answer.
    pub async fn node_statuses(self) -> Vec<(NodeId, Option<NodeStatus>)> {
        let mut answers = self.survey::<NodeStatus>(&Question::Status).await;
        let mut answer_of = |id| answers.extract_if(.., |(node, _)| *node == id).next().map(|(_, status)| status);
        self.services.catalog.read().nodes().map(|node| (node.id, answer_of(node.id))).collect()
    }

    /// Of every member that answers.
    pub async fn process_statuses(self) -> Vec<(NodeId, ProcessStatus)> {
        self.services.calls.ask_all(PROCESS_CALL, &()).await
    }

    /// How many connections count towards the virtual host's limit, on all nodes.
    pub(super) async fn connection_count(self, vhost: &str) -> u64 {
        self.survey::<u64>(&Question::ConnectionCount(vhost.into())).await.iter().map(|(_, count)| count).sum()
    }

    /// The first that match, by node and then oldest first, and how many match in all.
    pub async fn connections(self, filter: ConnectionFilter) -> (Vec<ConnectionInfo>, usize) {
        self.connections_by(filter, ConnectionOrder::Id, false).await
    }

    /// As [`Self::connections`], in another order.
    pub async fn connections_by(
        self,
        filter: ConnectionFilter,
        order: ConnectionOrder,
        is_reversed: bool,
    ) -> (Vec<ConnectionInfo>, usize) {
        let (max, question) = (filter.max, Question::Connections(filter, order, is_reversed));
        let answers = self.survey::<(Vec<ConnectionInfo>, usize)>(&question).await;
        let count = answers.iter().map(|(_, (_, count))| count).sum();
        let mut found = answers.into_iter().flat_map(|(_, (found, _))| found).collect();
        order.keep_first(&mut found, max, is_reversed);
        (found, count)
    }

    /// By name, of each exchange that has had any, on all nodes.
    pub async fn exchange_traffic(self, vhost: &str) -> BTreeMap<String, ExchangeTraffic> {
        let answers = self.survey::<Vec<(String, ExchangeTraffic)>>(&Question::ExchangeTraffic(vhost.into())).await;
        let mut sums = BTreeMap::<String, ExchangeTraffic>::new();
        answers.into_iter().flat_map(|(_, all)| all).for_each(|(name, it)| sums.entry(name).or_default().add(it));
        sums
    }

    /// The connections that hold these messages of a queue, on all nodes.
    pub async fn holders(self, queue: QueueId, ids: Vec<MessageId>) -> BTreeMap<MessageId, ConnectionInfo> {
        let answers = self.survey::<Vec<(MessageId, ConnectionInfo)>>(&Question::Holders(queue, ids)).await;
        answers.into_iter().flat_map(|(_, held)| held).collect()
    }

    /// The queues that a connection consumes or waits for, and, without a consumer, the last few that it has taken from.
    pub async fn consumed_by(self, client: ClientId) -> Vec<(QueueId, Option<ConsumerInfo>)> {
        let answer = self.services.calls.call(client.node, CALL, layout::encode(&Question::ConsumedBy(client))).await;
        answer.and_then(|answer| postcard::from_bytes(&answer).ok()).unwrap_or_default()
    }

    /// On all nodes. Claims belong to no connection, so their makers are not among them.
    pub async fn consumers(self, queue: QueueId) -> Vec<ConsumerInfo> {
        let answers = self.survey::<Vec<ConsumerInfo>>(&Question::Consumers(queue)).await;
        let mut all: Vec<_> = answers.into_iter().flat_map(|(_, consumers)| consumers).collect();
        all.sort_by_key(|consumer| consumer.connection.id);
        all
    }

    /// For each topic, the subscriptions without a queue that name it without wildcards, on all nodes.
    pub async fn subscriber_counts(self, vhost: String, topics: Vec<Vec<u8>>) -> Vec<u64> {
        let mut sums = vec![0; topics.len()];
        for (_, counts) in self.survey::<Vec<u64>>(&Question::SubscriberCounts { vhost, topics }).await {
            sums.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
        }
        sums
    }

    /// The topics with this prefix whose [`Self::subscriber_counts`] are not 0, in order. `None` if a node has more than
    /// `max`, or more than 8 MiB of them.
    pub async fn subscribed_topics(self, vhost: String, prefix: Vec<u8>, max: usize) -> Option<Vec<Vec<u8>>> {
        let mut all = BTreeSet::new();
        for (_, topics) in self.survey::<Option<Vec<Vec<u8>>>>(&Question::SubscribedTopics { vhost, prefix, max }).await
        {
            all.extend(topics?);
        }
        Some(all.into_iter().collect())
    }

    /// The other members that this node has no link to, and so cannot ask.
    pub fn unlinked(self) -> Vec<NodeId> {
        let mut nodes = self.services.catalog.members();
        nodes.retain(|node| *node != self.services.local.id() && !self.services.links.is_linked(*node));
        nodes
    }

    pub fn reach(self) -> Reach {
        let members = self.services.catalog.read().nodes().count();
        let store = self.services.storage.trouble().is_none();
        Reach { store, members, linked: self.services.links.linked() }
    }

    /// How the connections that have a [`crate::Reporter`] describe themselves, on all nodes.
    pub async fn reports(self, subject: ReportSubject) -> Vec<Value> {
        Reports::collect(&self.services.calls, subject).await
    }

    /// As [`Self::reports`], of one connection.
    pub async fn report_of(self, client: ClientId, subject: ReportSubject) -> Vec<Value> {
        Reports::collect_one(&self.services.calls, client, subject).await
    }

    pub(super) async fn survey<T: DeserializeOwned>(self, question: &Question) -> Vec<(NodeId, T)> {
        self.services.calls.ask_linked(CALL, question).await
    }

    fn answer(self, question: &[u8]) -> Option<Bytes> {
        Some(match postcard::from_bytes(question).ok()? {
            Question::Status => layout::encode(&self.status()),
            Question::Connections(filter, order, is_reversed) => {
                layout::encode(&self.services.connections.find(&filter, order, is_reversed))
            }
            Question::Queues(query) => layout::encode(&self.rank_own_queues(&query)),
            Question::ExchangeTraffic(vhost) => {
                layout::encode(&self.services.catalog.snapshot().exchange_traffic(&vhost))
            }
            Question::VhostTotals => layout::encode(&self.own_vhost_totals()),
            Question::Holders(queue, ids) => layout::encode(&self.services.ports.holders(queue, &ids)),
            Question::ConsumedBy(client) => layout::encode(&self.consumed_here_by(client)),
            Question::ConnectionCount(vhost) => layout::encode(&self.services.connections.count_in(&vhost)),
            Question::Consumers(queue) => layout::encode(&self.services.ports.consumers(queue)),
            Question::SubscriberCounts { vhost, topics } => {
                layout::encode(&self.services.subscribers.count_exact(&vhost, &topics))
            }
            Question::SubscribedTopics { vhost, prefix, max } => {
                layout::encode(&self.services.subscribers.exact_topics(&vhost, &prefix, max))
            }
        })
    }

    fn consumed_here_by(self, client: ClientId) -> Vec<(QueueId, Option<ConsumerInfo>)> {
        let consumers = self.services.ports.consumers_of(client).take(CONSUMED_NAMED_MAX);
        let mut all: Vec<_> = consumers.map(|(queue, consumer)| (queue, Some(consumer))).collect();
        let mut polled = self.services.connections.polled_by(client);
        polled.retain(|queue| all.iter().all(|(consumed, _)| consumed != queue));
        all.extend(polled.into_iter().map(|queue| (queue, None)));
        all
    }

    fn status(self) -> NodeStatus {
        let (now, settings) = (self.services.local.now(), self.services.catalog.settings());
        let (mut queues, mut stalled) = (QueueTotals::default(), Vec::new());
        for (queue, stats) in
            Queues::new(self.services, &Access::Own).owned().iter().filter(|(queue, _)| !queue.spec.internal)
        {
            queues.add(QueueTotals::of(stats, now, &settings).unless_kept_by(queue));
            let stall = stats.stall(now, &settings);
            stalled.extend(stall.map(|stall| (stall.since, queue.id, stall.cause, stats.total().count)));
        }
        stalled.sort_unstable_by_key(|(since, queue, ..)| (*since, *queue));
        stalled.truncate(STALLED_NAMED_MAX);
        NodeStatus {
            version: env!("CARGO_PKG_VERSION").into(),
            started: self.services.local.started(),
            unready: self.services.unready_reason(),
            alarm: self.services.alarms.raised().map(|alarm| alarm.name().into()),
            resources: self.services.alarms.resources(),
            traffic: Protocol::ALL.map(|protocol| self.services.meters.of(protocol).read()),
            queues,
            stalled,
        }
    }
}

/// Has this node answer the others' questions.
pub(super) fn serve(services: &Arc<Services>) {
    services.calls.serve(PROCESS_CALL, |_| async {
        tokio::task::spawn_blocking(ProcessStatus::read).await.ok().map(|status| layout::encode(&status))
    });
    let weak = Arc::downgrade(services);
    services.calls.serve(CALL, move |question| {
        std::future::ready(weak.upgrade().and_then(|services| Monitor::new(&services).answer(&question)))
    });
}
