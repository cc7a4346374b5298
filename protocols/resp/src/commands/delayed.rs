//! The `MQ` subcommands for messages that are not due yet: `DELAYED`, `CANCEL` and `SENDNOW`.

use triq_core::{MessageId, TAKE_MAX};

use super::{CommandResult, is, manage, mq, streams};
use crate::fields;
use crate::request::Args;
use crate::state::ConnectionState;

const COUNT_DEFAULT: u32 = 100;

/// `MQ DELAYED key [AFTER id] [COUNT n]`
pub(super) async fn list(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if args.len().is_multiple_of(2) {
        return Err(mq::arity("delayed"));
    }
    let (mut from, mut max) = (MessageId::MIN, COUNT_DEFAULT);
    for (option, value) in args.skip(1).pairs() {
        match option {
            _ if is(option, "after") => from = streams::id(value)?.next(),
            _ if is(option, "count") => max = mq::count(value)?.min(TAKE_MAX.into()) as u32,
            _ => return Err(mq::arity("delayed")),
        }
    }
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

/// `MQ CANCEL key id [id …]`
pub(super) async fn cancel(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (ids, queue) = (mq::message_ids(args.skip(1).iter())?, manage::existing(state, &args[0]).await?);
    let cancelled = state.broker.queues().cancel_scheduled(queue.id, ids).await?;
    state.pipeline.reply().count(cancelled);
    Ok(())
}

/// `MQ SENDNOW key id [id …]`
pub(super) async fn send_now(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (ids, queue) = (mq::message_ids(args.skip(1).iter())?, manage::existing(state, &args[0]).await?);
    let sent = state.broker.queues().send_scheduled_now(queue.id, ids).await?;
    state.pipeline.reply().count(sent);
    Ok(())
}
