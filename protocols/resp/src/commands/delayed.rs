//! The `MQ` subcommands for messages that are not due yet: `DELAYED`, `CANCEL` and `SENDNOW`.
//!
//! The key `$delayed`, unless a queue has that name, stands for the messages that are only routed when they are due.

use triq_core::{DelayedId, MessageId, TAKE_MAX};

use super::{CommandResult, is, manage, mq, streams};
use crate::fields;
use crate::reply::Error;
use crate::request::Args;
use crate::state::ConnectionState;

const COUNT_DEFAULT: u32 = 100;

fn is_for_unrouted(state: &ConnectionState, key: &[u8]) -> bool {
    key == b"$delayed" && state.queue(key).is_none()
}

fn unrouted_id(word: &[u8]) -> Result<DelayedId, Error> {
    str::from_utf8(word).ok().and_then(DelayedId::parse).ok_or(Error::fixed("ERR invalid message ID format"))
}

/// `MQ DELAYED key [AFTER id] [COUNT n]`
pub(super) async fn list(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if args.len().is_multiple_of(2) {
        return Err(mq::arity("delayed"));
    }
    let (mut after, mut max) = (None, COUNT_DEFAULT);
    for (option, value) in args.skip(1).pairs() {
        match option {
            _ if is(option, "after") => after = Some(value),
            _ if is(option, "count") => max = mq::count(value)?.min(TAKE_MAX.into()) as u32,
            _ => return Err(mq::arity("delayed")),
        }
    }
    if is_for_unrouted(state, &args[0]) {
        return list_unrouted(state, after.map(unrouted_id).transpose()?, max as usize).await;
    }
    let from = after.map(streams::id).transpose()?.map_or(MessageId::MIN, MessageId::next);
    let queue = manage::existing(state, &args[0]).await?;
    let waiting = state.broker.queues().scheduled(queue.id, from, max).await?;
    let out = state.pipeline.reply();
    out.array(waiting.len());
    for message in waiting {
        out.array(3);
        out.id(message.delivery.id);
        fields::write_fields(out, &message.delivery.message.parts());
        out.count(message.due.0);
    }
    Ok(())
}

/// In place of its fields, each has where it goes and how large it is.
async fn list_unrouted(state: &mut ConnectionState, mut after: Option<DelayedId>, max: usize) -> CommandResult {
    let mut waiting = Vec::new();
    loop {
        let page = state.broker.delayed_messages().page(&state.client.identity().vhost, after).await?;
        waiting.extend(page.messages.into_iter().take(max - waiting.len()));
        after = page.next;
        if after.is_none() || waiting.len() == max {
            break;
        }
    }
    let out = state.pipeline.reply();
    out.array(waiting.len());
    for delayed in waiting {
        let (address, size) = (delayed.message.parts().address, delayed.body_bytes.to_string());
        out.array(3);
        out.bulk(delayed.id.to_string());
        out.array(6);
        let (exchange, topic) = (address.exchange_and_key().0.as_bytes(), address.topic());
        [&b"exchange"[..], exchange, b"topic", &topic, b"size", size.as_bytes()]
            .into_iter()
            .for_each(|it| out.bulk(it));
        out.count(delayed.due.0);
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub(super) enum Change {
    Cancel,
    SendNow,
}

/// `MQ CANCEL key id [id …]` and `MQ SENDNOW key id [id …]`
pub(super) async fn change(state: &mut ConnectionState, args: Args<'_>, change: Change) -> CommandResult {
    let mut found = 0;
    if is_for_unrouted(state, &args[0]) {
        let (waiting, vhost) = (state.broker.delayed_messages(), &state.client.identity().vhost);
        for id in args.skip(1).iter().map(unrouted_id).collect::<Result<Vec<_>, _>>()? {
            found += u64::from(match change {
                Change::Cancel => waiting.cancel(vhost, id).await?,
                Change::SendNow => waiting.send_now(vhost, id).await?,
            });
        }
    } else {
        let (ids, queue) = (mq::message_ids(args.skip(1).iter())?, manage::existing(state, &args[0]).await?);
        found = match change {
            Change::Cancel => state.broker.queues().cancel_scheduled(queue.id, ids).await?,
            Change::SendNow => state.broker.queues().send_scheduled_now(queue.id, ids).await?,
        };
    }
    state.pipeline.reply().count(found);
    Ok(())
}
