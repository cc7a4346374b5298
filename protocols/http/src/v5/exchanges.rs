//! Lists of exchanges and bindings, with their counts. The routes in RabbitMQ's shape make and delete them.

use std::sync::Arc;

use axum::Json;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Binding, Broker, Definitions, Exchange, ExchangeTraffic, Matching, QueueInfo, Target};

use super::Error;
use super::extract::{Name, Query, Running, Vhost};
use super::listing::{Key, Listing};
use super::paging::{Paging, note_unreachable};
use super::queues::{INSPECTED_AT_ONCE, inspect};
use crate::management::{bindings, exchanges};
use crate::merged;

/// As the management API lists them: the default exchange has one for each queue.
fn bindings_from(definitions: &Definitions, Exchange { vhost, name, .. }: &Exchange) -> usize {
    match name.as_str() {
        "" => definitions.queues().filter(|queue| queue.vhost == *vhost).count(),
        _ => definitions.bindings_from(vhost, name).filter(|it| bindings::is_visible(definitions, it)).count(),
    }
}

fn describe(definitions: &Definitions, exchange: &Exchange, traffic: ExchangeTraffic) -> Value {
    let Exchange { vhost, name, alternate, .. } = exchange;
    let policy = definitions.exchange_policy(vhost, name);
    let more = json!({
        "policy": policy.map(|policy| &policy.name),
        "alternate": alternate.as_deref().or_else(|| policy?.definition.get("alternate-exchange")?.as_str()),
        "bindings_from": bindings_from(definitions, exchange),
        "bindings_to": definitions.bindings_to(vhost, &Target::Exchange(name.clone())).count(),
    });
    merged(merged(exchanges::definition(exchange), more), json!(traffic))
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    Name,
    Type,
    Bindings,
    Published,
    Unrouted,
}

pub(super) async fn list(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Query(paging): Query<Paging>,
    Query(listing): Query<Listing<Column>>,
) -> Result<Json<Value>, Error> {
    let (all_traffic, definitions) = (broker.monitor().exchange_traffic(&vhost).await, broker.definitions());
    let traffic = |exchange: &Exchange| all_traffic.get(&exchange.name).copied().unwrap_or_default();
    let mut all = exchanges::all(&definitions, &vhost);
    all.retain(|exchange| listing.search.is_in_any([&exchange.name, exchange.type_name()]));
    all.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    let key = |exchange: &Exchange, column| match column {
        Column::Name => Key::text(&exchange.name),
        Column::Type => Key::text(exchange.type_name()),
        Column::Bindings => Key::Number(bindings_from(&definitions, exchange) as u64),
        Column::Published => Key::Number(traffic(exchange).published),
        Column::Unrouted => Key::Number(traffic(exchange).unrouted),
    };
    let reply = listing.reply(paging, &all, key, |exchange| describe(&definitions, exchange, traffic(exchange)))?;
    Ok(note_unreachable(reply, &broker))
}

fn find(broker: &Broker, vhost: &str, name: &str) -> Result<Exchange, Error> {
    let found = match exchanges::from_path(name) {
        "" => Some(exchanges::default(vhost)),
        name => broker.definitions().exchange(vhost, name).cloned(),
    };
    found.ok_or_else(|| Error::not_found("Exchange not found"))
}

pub(super) async fn show(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(name): Name,
) -> Result<Json<Value>, Error> {
    let exchange = find(&broker, &vhost, &name)?;
    let traffic = broker.monitor().exchange_traffic(&vhost).await.remove(&exchange.name);
    Ok(Json(describe(&broker.definitions(), &exchange, traffic.unwrap_or_default())))
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum BindingColumn {
    Source,
    Destination,
    RoutingKey,
}

#[derive(Deserialize)]
pub(super) struct Direction {
    /// Those from other exchanges to this one.
    #[serde(default)]
    incoming: bool,
}

fn destination(binding: &Binding) -> &str {
    let (Target::Queue(name) | Target::Exchange(name)) = &binding.target;
    name
}

/// With the messages in its queue, if it leads to one.
async fn describe_binding(broker: &Broker, binding: &Binding) -> Value {
    let queue =
        if let Target::Queue(name) = &binding.target { broker.queues().get(&binding.vhost, name) } else { None };
    let is_in_reach = |queue: &Arc<QueueInfo>| {
        broker.definitions().owner_of(queue).is_some_and(|owner| !broker.monitor().unlinked().contains(&owner))
    };
    let stats = if let Some(queue) = queue.filter(is_in_reach) { inspect(broker, &queue).await } else { None };
    let more = json!({
        "is_topic_filter": binding.matching == Matching::Filter,
        "depth": stats.map(|stats| stats.total().count),
    });
    merged(bindings::row(binding), more)
}

pub(super) async fn list_bindings(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(name): Name,
    Query(paging): Query<Paging>,
    Query(listing): Query<Listing<BindingColumn>>,
    Query(Direction { incoming }): Query<Direction>,
) -> Result<Json<Value>, Error> {
    let (name, mut selection) = (find(&broker, &vhost, &name)?.name, listing.selection(paging)?);
    let all =
        if incoming { bindings::to_exchange(&broker, &vhost, name) } else { bindings::from(&broker, &vhost, &name) };
    for binding in &all {
        let (other_end, key) =
            (if incoming { &binding.source } else { destination(binding) }, bindings::routing_key(binding));
        let sort_key = |column| match column {
            BindingColumn::Source => Key::text(&binding.source),
            BindingColumn::Destination => Key::text(destination(binding)),
            BindingColumn::RoutingKey => Key::text(&key),
        };
        if listing.search.is_in_any([other_end, &key, &binding.key]) {
            selection.offer(sort_key, || binding);
        }
    }
    let (page, count) = selection.finish();
    let rows: Vec<_> = page.into_iter().map(|binding| describe_binding(&broker, binding)).collect();
    Ok(paging.reply(stream::iter(rows).buffered(INSPECTED_AT_ONCE).collect().await, count))
}
