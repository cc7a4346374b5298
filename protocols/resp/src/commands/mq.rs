//! `MQ`: pushing to a queue, claiming from it, and settling the claims.

use std::sync::Arc;

use triq_core::{
    Address, Answer, Client, Confirmation, DELAY_HEADER, DELIVERY_TIME_HEADER, Hold, Marks, MessageId, Parts,
    PublishOptions, QueueError, QueueInfo, Routed, Settlement, TAKE_MAX, TOPIC_AS_QUEUE_PREFIX, Take,
};

use super::delayed::Change;
use super::{Command, CommandResult, create, delayed, is, keys, manage, streams, taking, trigger, txn};
use crate::fields::{self, Scratch};
use crate::reply::{Error, Writer, verdict};
use crate::request::{Args, number};
use crate::state::{ConnectionState, Deadline};

pub(super) const COMMANDS: &[Command] = &[Command::group(
    "mq",
    &[
        Command::ahead("push", -5, push),
        Command::in_turn("pop", -3, |state, args| Box::pin(pop(state, args))),
        Command::ahead("ack", -4, |state, args| settle(state, args, Settlement::Ack)),
        Command::ahead("nack", -4, |state, args| settle(state, args, Settlement::Retry)),
        Command::ahead("publish", -5, txn::publish).joining_txn(),
        Command::alone("create", -3, |state, args| Box::pin(create::create(state, args))),
        Command::alone("trigger", -4, |state, args| Box::pin(trigger::trigger(state, args))),
        Command::alone("extend", -4, |state, args| Box::pin(manage::extend(state, args))),
        Command::alone("peek", -3, |state, args| Box::pin(manage::peek(state, args))),
        Command::alone("info", 3, |state, args| Box::pin(manage::info(state, args))),
        Command::alone("dlqlen", 3, |state, args| Box::pin(manage::dead_letter_count(state, args))),
        Command::alone("redrive", -3, |state, args| Box::pin(manage::redrive(state, args))),
        Command::alone("delayed", -3, |state, args| Box::pin(delayed::list(state, args))),
        Command::alone("cancel", -4, |state, args| Box::pin(delayed::change(state, args, Change::Cancel))),
        Command::alone("sendnow", -4, |state, args| Box::pin(delayed::change(state, args, Change::SendNow))),
        Command::ahead("help", 2, manage::help),
    ],
)];

pub(super) fn arity(subcommand: &str) -> Error {
    Error::arity(&format!("MQ {}", subcommand.to_ascii_uppercase()))
}

/// `MQ PUSH key field value [field value …]`
fn push(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if args.len().is_multiple_of(2) {
        return Err(arity("push"));
    }
    push_fields(state, str::from_utf8(&args[0]).map_err(|_| Error::NO_QUEUE)?, args.skip(1), Marks::default())
}

pub(super) fn push_fields(state: &mut ConnectionState, name: &str, fields: Args<'_>, marks: Marks) -> CommandResult {
    let mut scratch = Scratch::default();
    let parts = fields::to_parts(Address::Queue(name), &state.from, fields, &mut scratch);
    let accepted = state.client.publish_marked(&parts, PublishOptions::CONFIRMED, marks)?;
    let (write, outcome): (crate::pipeline::OnConfirmation, _) = match name.starts_with(TOPIC_AS_QUEUE_PREFIX) {
        true => (write_id_on_topic, Ok(())),
        false if accepted.matched => (write_id, Ok(())),
        false => (|_, _| Ok(()), Err(Error::NO_QUEUE)),
    };
    state.pipeline.reply_on_confirmation(write);
    outcome
}

/// A failed commit cannot say what is wrong with a message, so one that is for a transaction is checked first.
pub(super) fn check_for_transaction(by: &Client, queue: Option<&QueueInfo>, parts: &Parts<'_>) -> CommandResult {
    let is_delayed = [DELAY_HEADER, DELIVERY_TIME_HEADER].iter().any(|name| parts.header(name.as_bytes()).is_some());
    if is_delayed || queue.is_some_and(|queue| queue.spec.group_of().is_some()) {
        by.check_publish(parts, &[])?;
        by.objection_to(parts, Marks::default()).map_or(Ok(()), Err)?;
    }
    Ok(())
}

fn write_id(out: &mut Writer, confirmation: Confirmation) -> CommandResult {
    let Routed::Queue(id) = verdict(confirmation)? else { return Err(Error::NO_QUEUE) };
    out.id(id);
    Ok(())
}

/// A reply address that is a topic need not lead to any queue, and then the message has no id but `0-0`.
fn write_id_on_topic(out: &mut Writer, confirmation: Confirmation) -> CommandResult {
    verdict(confirmation)?;
    out.id(confirmation.id.unwrap_or(MessageId::MIN));
    Ok(())
}

pub(super) fn count(word: &[u8]) -> Result<u64, Error> {
    number(word).filter(|count| *count > 0).ok_or(Error::fixed("ERR invalid COUNT value"))
}

/// The value of a `BLOCK` option.
pub(super) fn deadline(word: &[u8]) -> Result<Deadline, Error> {
    let ms = number::<i64>(word).ok_or(Error::fixed("ERR timeout is not an integer or out of range"))?;
    u64::try_from(ms).map(Deadline::after_ms).map_err(|_| Error::fixed("ERR timeout is negative"))
}

/// `MQ POP key [COUNT n] [BLOCK ms]`
async fn pop(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if args.len().is_multiple_of(2) {
        return Err(arity("pop"));
    }
    let (mut max, mut until) = (1, None);
    for (option, value) in args.skip(1).pairs() {
        match option {
            _ if is(option, "count") => max = count(value)?.min(TAKE_MAX.into()) as u32,
            _ if is(option, "block") => until = Some(deadline(value)?),
            _ => return Err(arity("pop")),
        }
    }
    let queue = keys::queue_to_consume(state, &args[0]).await?.ok_or(Error::NO_QUEUE)?;
    let take = Take { max, hold: Hold::Claim { timeout_ms: None, claimant: None }, wait: false };
    match until {
        Some(until) => {
            let taken = taking::take_first(state, &[queue], &take, until, None).await?;
            streams::write_entries(state.pipeline.reply(), &taken.unwrap_or_default().1);
        }
        None => state.pipeline.reply_on_answer(state.client.take(queue.id, take), max as usize, write_taken),
    }
    Ok(())
}

fn write_taken(out: &mut Writer, answer: Result<Answer, QueueError>) -> CommandResult {
    streams::write_entries(out, &if let Answer::Messages(found, _) = answer? { found } else { Vec::new() });
    Ok(())
}

/// `MQ ACK key id [id …]` and `MQ NACK key id [id …]`
fn settle(state: &mut ConnectionState, args: Args<'_>, settlement: Settlement) -> CommandResult {
    let ids = message_ids(args.skip(1).iter())?;
    settle_ids(state, state.unlocked_queue(&args[0])?, ids, settlement);
    Ok(())
}

pub(super) fn settle_ids(
    state: &mut ConnectionState,
    queue: Option<Arc<QueueInfo>>,
    ids: Vec<MessageId>,
    settlement: Settlement,
) {
    let Some(queue) = queue else { return state.pipeline.reply().count(0) };
    state.pipeline.reply_on_answer(state.client.settle_claims(queue.id, ids, settlement), 0, |out, answer| {
        out.count(keys::or_empty(answer.map(|answer| if let Answer::Count(count) = answer { count } else { 0 }))?);
        Ok(())
    });
}

/// Leaves out ids that are well formed, but that no queue gives out.
pub(super) fn message_ids<'a>(words: impl Iterator<Item = &'a [u8]>) -> Result<Vec<MessageId>, Error> {
    let mut ids = Vec::with_capacity(words.size_hint().0);
    for word in words {
        let dash = word.iter().position(|byte| *byte == b'-');
        let halves = dash.and_then(|dash| Some((number(&word[..dash])?, number(&word[dash + 1..])?)));
        let (ms, sequence) = halves.ok_or(Error::fixed("ERR invalid message ID format"))?;
        ids.extend(MessageId::new(ms, sequence));
    }
    Ok(ids)
}
