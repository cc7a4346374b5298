//! Lists of queues and streams that are searched, filtered or sorted by their counts.

use std::sync::Arc;

use axum::Json;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Broker, QueueCondition, QueueInfo, QueueOrder, QueueQuery, QueueRank, QueueStats, Search};

use super::Error;
use super::paging::{Paging, note_unreachable};
use super::queues::{INSPECTED_AT_ONCE, inspect};
use crate::merged;

/// How many queues each of the overview's lists names.
const OVERVIEW_ROWS: usize = 10;

#[derive(Default, PartialEq, Deserialize)]
pub(super) struct Ranked {
    search: Option<Search>,
    condition: Option<QueueCondition>,
    sort: Option<QueueOrder>,
    sort_reverse: Option<bool>,
}

impl Ranked {
    /// `None` for a plain list by name, for which no node has to be asked.
    pub(super) fn query(self, vhost: &str, streams: bool) -> Option<QueueQuery> {
        let (is_plain, mut query) = (self == Self::default(), QueueQuery::default());
        (query.vhost, query.streams) = (Some(vhost.into()), streams);
        (query.search, query.condition) = (self.search.unwrap_or_default(), self.condition);
        (query.order, query.is_reversed) = (self.sort.unwrap_or_default(), self.sort_reverse.unwrap_or_default());
        (!is_plain).then_some(query)
    }
}

pub(super) async fn page(
    broker: &Broker,
    paging: Paging,
    mut query: QueueQuery,
    describe: fn(&Broker, &QueueInfo, Option<QueueStats>) -> Value,
) -> Result<Json<Value>, Error> {
    let range = paging.range()?;
    query.max = range.end;
    let ranking = broker.monitor().rank_queues(&query).await;
    let row = |(queue, rank): (Arc<QueueInfo>, QueueRank)| async move {
        let stats = if rank.has_answering_owner { inspect(broker, &queue).await } else { None };
        merged(describe(broker, &queue, stats), json!({"holds_dead_letters": rank.holds_dead_letters}))
    };
    let rows: Vec<_> = ranking.first.into_iter().skip(range.start).map(row).collect();
    let data = stream::iter(rows).buffered(INSPECTED_AT_ONCE).collect().await;
    let mut reply = paging.reply(data, ranking.totals.queues as usize);
    reply["meta"]["totals"] = json!(ranking.totals);
    Ok(note_unreachable(reply, broker))
}

/// Over all virtual hosts: the queues in this condition that have most messages, and the sums of all that are in it.
pub(super) async fn deepest(broker: &Broker, condition: QueueCondition) -> Value {
    let mut query = QueueQuery::default();
    (query.condition, query.order, query.is_reversed) = (Some(condition), QueueOrder::Depth, true);
    query.max = OVERVIEW_ROWS;
    let ranking = broker.monitor().rank_queues(&query).await;
    let rows = ranking.first.iter();
    let rows = rows.map(|(queue, rank)| json!({"vhost": queue.vhost, "name": queue.name, "depth": rank.value}));
    json!({"first": Value::from_iter(rows), "totals": ranking.totals})
}
