//! Consuming over HTTP: a take claims messages, and a later request settles them. Neither needs the same connection.

use std::time::Duration;

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Answer, Broker, Client, Event, Hold, Identity, Protocol, QueueInfo, Settlement, TAKE_MAX, Take};

use super::Error;
use super::extract::{Body, Queue, Running};
use super::messages::{describe, read_id, unless_stream};
use crate::client::wait_for;

/// Below the time after which proxies usually give a request up.
const WAIT_MS_MAX: u64 = 20_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Wanted {
    limit: Option<u32>,
    #[serde(default)]
    wait_ms: u64,
}

fn client(broker: &Broker, queue: &QueueInfo) -> Result<Client, Error> {
    match queue.is_locked_against(None) {
        true => Err(Error::bad_request("The queue is exclusive to the connection that declared it")),
        false => Ok(broker.client(Identity { vhost: queue.vhost.clone(), ..Identity::new(Protocol::Http) })),
    }
}

async fn answer(client: &mut Client) -> Result<Answer, Error> {
    Ok(wait_for(client, |event| if let Event::Answer(_, answer) = event { Some(answer) } else { None }).await?)
}

pub(super) async fn take(
    Running(broker): Running,
    Queue(queue): Queue,
    Body(Wanted { limit, wait_ms }): Body<Wanted>,
) -> Result<Json<Value>, Error> {
    let max = limit.unwrap_or(1);
    if !(1..=TAKE_MAX).contains(&max) {
        return Err(Error::field("limit", format_args!("must be from 1 to {TAKE_MAX}")));
    }
    if wait_ms > WAIT_MS_MAX {
        return Err(Error::field("wait_ms", format_args!("must be at most {WAIT_MS_MAX}")));
    }
    let queue = unless_stream(broker.queues().as_queue(queue), "consumed")?;
    let mut client = client(&broker, &queue)?;
    let hold = Hold::Claim { timeout_ms: None, claimant: Some("http_api".into()) };
    let ticket = client.take(queue.id, Take { max, hold, wait: wait_ms > 0 });
    client.flush().await;
    let answered = match tokio::time::timeout(Duration::from_millis(wait_ms), answer(&mut client)).await {
        Ok(answered) => answered,
        // It may have found something at the last moment, so its answer is still needed.
        Err(_) => {
            client.stop_waiting(ticket);
            answer(&mut client).await
        }
    };
    let found = if let Answer::Messages(found, _) = answered? { found } else { Vec::new() };
    let data = Value::from_iter(found.iter().map(|delivery| describe(delivery, usize::MAX)));
    Ok(Json(json!({"data": data, "meta": {"hasnext": false}})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Settle {
    ids: Vec<String>,
    outcome: Outcome,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Ack,
    Retry,
    Reject,
    Release,
}

pub(super) async fn settle(
    Running(broker): Running,
    Queue(queue): Queue,
    Body(Settle { ids, outcome }): Body<Settle>,
) -> Result<Json<Value>, Error> {
    let ids = ids.iter().map(|id| read_id(id)).collect::<Option<Vec<_>>>().filter(|ids| ids.len() <= TAKE_MAX as usize);
    let ids = ids.ok_or_else(|| Error::field("ids", format_args!("must be at most {TAKE_MAX} ids of messages")))?;
    let settlement = match outcome {
        Outcome::Ack => Settlement::Ack,
        Outcome::Retry => Settlement::Retry,
        Outcome::Reject => Settlement::Reject,
        Outcome::Release => Settlement::Interrupted,
    };
    let queue = unless_stream(broker.queues().as_queue(queue), "consumed")?;
    let mut client = client(&broker, &queue)?;
    client.settle_claims(queue.id, ids, settlement);
    let settled = if let Answer::Count(count) = answer(&mut client).await? { count } else { 0 };
    Ok(Json(json!({"settled": settled})))
}
