//! EMQX's `/stats`, `/metrics` and `/prometheus/stats`: those of its figures that triq has, under its names.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;
use triq_core::session::{SessionDetails, Source};
use triq_core::{Broker, NodeId, Protocol};

use super::Error;
use super::extract::{Query, Running};
use super::status::node_name;
use crate::prometheus::Page;
use crate::{Shared, merged};

/// Counting reads every session and retained message, so its result serves this many times as long as it took.
const CENSUS_REUSE: u32 = 20;

type Counts = BTreeMap<&'static str, u64>;

#[derive(Default)]
pub(crate) struct Figures {
    by_node: BTreeMap<NodeId, Counts>,
    /// Those that are the same on every node, and so are not summed.
    shared: Counts,
}

/// The last count of sessions, with the time until which it serves.
pub(crate) type Census = tokio::sync::Mutex<Option<(Instant, Arc<Figures>)>>;

impl Figures {
    /// Of one node, or else of all together.
    fn of(&self, only: Option<NodeId>) -> Counts {
        let mut sums = self.shared.clone();
        let nodes = self.by_node.iter().filter(|(node, _)| only.is_none_or(|only| only == **node));
        nodes.flat_map(|(_, counts)| counts).for_each(|(name, count)| *sums.entry(name).or_default() += count);
        sums
    }

    fn answer(&self, asked: Asked) -> Json<Value> {
        let row = |node: &NodeId| merged(json!({ "node": node_name(*node) }), json!(self.of(Some(*node))));
        Json(if asked.aggregate { json!(self.of(None)) } else { self.by_node.keys().map(row).collect() })
    }
}

fn session_counts(is_connected: bool, sources: &[&Source]) -> [(&'static str, u64); 7] {
    let (all, shared) = (sources.len(), sources.iter().filter(|source| matches!(source, Source::Group { .. })).count());
    [
        ("connections.count", 1),
        ("channels.count", 1),
        ("sessions.count", 1),
        ("live_connections.count", is_connected.into()),
        ("subscriptions.count", all as u64),
        ("subscribers.count", (all - shared) as u64),
        ("subscriptions.shared.count", shared as u64),
    ]
}

/// A session without a connection is on no node. It is counted on the first, so that the nodes' figures add up.
async fn count_sessions(broker: &Broker) -> Result<Figures, Error> {
    let (nodes, vhosts): (Vec<NodeId>, Vec<String>) = {
        let definitions = broker.definitions();
        (definitions.nodes().map(|node| node.id).collect(), definitions.vhosts().map(String::from).collect())
    };
    let zeros = Counts::from(session_counts(false, &[]).map(|(name, _)| (name, 0)));
    let mut by_node: BTreeMap<NodeId, Counts> = nodes.iter().map(|node| (*node, zeros.clone())).collect();
    let (mut topics, mut retained, mut sessions) = (0, 0, 0);
    for vhost in vhosts {
        // Their hashes, since there may be millions.
        let (mut filters, hasher, mut after) = (HashSet::new(), RandomState::new(), None);
        loop {
            let page = broker.mqtt_sessions().page(&vhost, after.as_deref(), usize::MAX).await?;
            for SessionDetails { info, .. } in broker.mqtt_sessions().describe_all(&vhost, page.sessions).await? {
                let sources: Vec<&Source> = info.subscriptions.values().map(|it| &it.source).collect();
                filters.extend(sources.iter().filter_map(|source| source.filter()).map(|it| hasher.hash_one(it)));
                let node = info.node.or(nodes.first().copied()).unwrap_or(broker.node_id());
                let counts = by_node.entry(node).or_insert_with(|| zeros.clone());
                for (name, count) in session_counts(info.node.is_some(), &sources) {
                    *counts.entry(name).or_default() += count;
                }
                sessions += 1;
            }
            after = page.next;
            if after.is_none() {
                break;
            }
        }
        topics += filters.len() as u64;
        let mut after = None;
        loop {
            let (found, next) = broker.retained_messages().page(&vhost, None, after.as_deref()).await?;
            (retained, after) = (retained + found.len() as u64, next);
            if after.is_none() {
                break;
            }
        }
    }
    let shared = [("topics.count", topics), ("retained.count", retained), ("cluster_sessions.count", sessions)];
    Ok(Figures { by_node, shared: shared.into() })
}

/// The count is made with the broker's own handle, since every viewer is given the same one.
async fn census(shared: &Shared) -> Result<Arc<Figures>, Error> {
    let mut last = shared.census.lock().await;
    let began = Instant::now();
    if let Some((_, figures)) = last.as_ref().filter(|(until, _)| began < *until) {
        return Ok(figures.clone());
    }
    let figures = Arc::new(count_sessions(&shared.broker().map_err(Error::unavailable)?).await?);
    *last = Some((began + began.elapsed() * CENSUS_REUSE, figures.clone()));
    Ok(figures)
}

async fn count_messages(broker: &Broker) -> Figures {
    let statuses = broker.monitor().node_statuses().await.into_iter();
    let by_node = statuses.filter_map(|(node, status)| {
        let traffic = status?.traffic[Protocol::Mqtt as usize];
        let counts = [
            ("messages.received", traffic.published),
            ("messages.publish", traffic.published),
            ("messages.sent", traffic.delivered),
            ("messages.delivered", traffic.delivered),
            ("messages.dropped.no_subscribers", traffic.unrouted),
        ];
        Some((node, counts.into()))
    });
    Figures { by_node: by_node.collect(), shared: Counts::new() }
}

#[derive(Deserialize)]
pub(super) struct Asked {
    #[serde(default)]
    aggregate: bool,
}

pub(super) async fn stats(State(shared): State<Shared>, Query(asked): Query<Asked>) -> Result<Json<Value>, Error> {
    Ok(census(&shared).await?.answer(asked))
}

pub(super) async fn metrics(Running(broker): Running, Query(asked): Query<Asked>) -> Json<Value> {
    count_messages(&broker).await.answer(asked)
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Mode {
    #[default]
    Node,
    AllNodesAggregated,
    AllNodesUnaggregated,
}

#[derive(Deserialize)]
pub(super) struct Scrape {
    #[serde(default)]
    mode: Mode,
}

pub(super) async fn prometheus(
    State(shared): State<Shared>,
    Running(broker): Running,
    Query(Scrape { mode }): Query<Scrape>,
) -> Result<Response, Error> {
    let (sessions, messages, mut page) = (census(&shared).await?, count_messages(&broker).await, Page::default());
    for (kind, figures) in [("gauge", &*sessions), ("counter", &messages)] {
        let label = |node: &NodeId| format!("{{node=\"{}\"}}", node_name(*node));
        let series: Vec<(String, Counts)> = match mode {
            Mode::Node => vec![(String::new(), figures.of(Some(broker.node_id())))],
            Mode::AllNodesAggregated => vec![(String::new(), figures.of(None))],
            Mode::AllNodesUnaggregated => figures.by_node.keys().map(|it| (label(it), figures.of(Some(*it)))).collect(),
        };
        for name in figures.of(None).into_keys() {
            let samples = series.iter().filter_map(|(labels, counts)| Some((labels, *counts.get(name)? as f64)));
            page.family_of(kind, &format!("emqx_{}", name.replace('.', "_")), &format!("EMQX's {name}."), samples);
        }
    }
    Ok(page.into_response())
}
