//! Virtual hosts, with what each holds. The routes in RabbitMQ's shape change and delete them.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{DefineError, VhostOptions};

use super::Error;
use super::extract::{Body, Query, Running};
use super::listing::{Key, Listing};
use super::paging::{Paging, note_unreachable};
use crate::merged;

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    Name,
    Queues,
    Ready,
    Unacked,
    Bytes,
    Connections,
}

pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Query(listing): Query<Listing<Column>>,
) -> Result<Json<Value>, Error> {
    let (all_totals, definitions) = (broker.monitor().vhost_totals().await, broker.definitions());
    let totals = |name: &str| all_totals.get(name).copied().unwrap_or_default();
    let mut all: Vec<_> =
        definitions.vhosts().filter_map(|name| Some((name, definitions.vhost_options(name)?))).collect();
    all.retain(|(name, options)| listing.search.is_in_any([name, options.description.as_str()]));
    all.sort_unstable_by_key(|(name, _)| *name);
    let key = |(name, _): (&str, &VhostOptions), column| match column {
        Column::Name => Key::text(name),
        Column::Queues => Key::Number(totals(name).queues.queues),
        Column::Ready => Key::Number(totals(name).queues.ready),
        Column::Unacked => Key::Number(totals(name).queues.unacked),
        Column::Bytes => Key::Number(totals(name).queues.bytes),
        Column::Connections => Key::Number(totals(name).connections),
    };
    let reply = listing.reply(paging, all, key, |(name, options)| {
        let totals = totals(name);
        merged(json!(options), json!({"name": name, "totals": totals.queues, "connections": totals.connections}))
    });
    Ok(note_unreachable(reply?, &broker))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewVhost {
    name: String,
    #[serde(default)]
    description: String,
    max_connections: Option<u64>,
    max_queues: Option<u64>,
}

/// Unlike RabbitMQ's PUT, it never changes one that exists.
pub(super) async fn create(Running(broker): Running, Body(new): Body<NewVhost>) -> Result<StatusCode, Error> {
    let mut options = VhostOptions::default();
    (options.description, options.max_connections, options.max_queues) =
        (new.description, new.max_connections, new.max_queues);
    options.check().map_err(DefineError::from)?;
    if !broker.topology().add_vhost(&new.name).await? {
        return Err(Error::already_exists("Virtual host already exists"));
    }
    broker.topology().set_vhost(&new.name, move |old| old.clone_from(&options)).await?;
    Ok(StatusCode::NO_CONTENT)
}
