//! `MQ`: pushing to a queue, claiming from it, and settling the claims.

use triq_core::{
    Address, Answer, Confirmation, Hold, MessageId, PublishOptions, QueueError, Routed, Settlement, TAKE_MAX,
    TOPIC_AS_QUEUE_PREFIX, Take, dead_letter_queue_name,
};

use super::{Command, Outcome, create, is};
use crate::fields::{self, Scratch};
use crate::reply::{Error, Writer};
use crate::request::{Args, number};
use crate::session::Session;

pub(super) const COMMANDS: &[Command] = &[Command::group(
    "mq",
    &[
        Command::ahead("push", -5, push),
        Command::ahead("pop", -3, pop),
        Command::ahead("ack", -4, |session, args| settle(session, args, Settlement::Ack)),
        Command::ahead("nack", -4, |session, args| settle(session, args, Settlement::Retry)),
        Command::alone("create", -3, |session, args| Box::pin(create::create(session, args))),
        Command::alone("dlqlen", 3, |session, args| Box::pin(dead_letter_count(session, args))),
    ],
)];

pub(super) fn arity(subcommand: &str) -> Error {
    Error::arity(&format!("MQ {}", subcommand.to_ascii_uppercase()))
}

/// `MQ PUSH key field value [field value …]`
fn push(session: &mut Session, args: Args<'_>) -> Outcome {
    if args.len().is_multiple_of(2) {
        return Err(arity("push"));
    }
    let name = str::from_utf8(&args[0]).map_err(|_| Error::NO_QUEUE)?;
    let mut scratch = Scratch::default();
    let parts = fields::to_parts(Address::Queue(name), &session.from, args.skip(1), &mut scratch);
    session.client.publish(&parts, PublishOptions::CONFIRMED).map_err(Error::because)?;
    let is_topic = name.starts_with(TOPIC_AS_QUEUE_PREFIX);
    session.pipeline.reply_on_confirmation(if is_topic { write_id_on_topic } else { write_id });
    Ok(())
}

fn write_id(out: &mut Writer, confirmation: Confirmation) -> Outcome {
    let Routed::Queue(id) = confirmation.verdict()? else { return Err(Error::NO_QUEUE) };
    out.id(id);
    Ok(())
}

/// A reply address that is a topic need not lead to any queue, and then the message has no id but `0-0`.
fn write_id_on_topic(out: &mut Writer, confirmation: Confirmation) -> Outcome {
    confirmation.verdict()?;
    out.id(confirmation.id.unwrap_or(MessageId::MIN));
    Ok(())
}

/// `MQ POP key [COUNT n]`
fn pop(session: &mut Session, args: Args<'_>) -> Outcome {
    if args.len().is_multiple_of(2) {
        return Err(arity("pop"));
    }
    let mut max = 1;
    for (option, value) in args.skip(1).pairs() {
        if !is(option, "count") {
            return Err(arity("pop"));
        }
        let count = number::<u64>(value).filter(|count| *count > 0);
        max = count.ok_or(Error::fixed("ERR invalid COUNT value"))?.min(TAKE_MAX.into()) as u32;
    }
    let queue = session.unlocked_queue(&args[0])?.ok_or(Error::NO_QUEUE)?;
    let take = Take { max, hold: Hold::Claim { timeout_ms: None, claimant: None }, wait: false };
    let ticket = session.client.take(queue.id, take);
    session.pipeline.reply_on_answer(ticket, max as usize, write_entries);
    Ok(())
}

fn write_entries(out: &mut Writer, answer: Result<Answer, QueueError>) -> Outcome {
    let found = if let Answer::Messages(found, _) = answer? { found } else { Vec::new() };
    out.array(found.len());
    found.iter().for_each(|delivery| fields::write_entry(out, delivery));
    Ok(())
}

/// `MQ ACK key id [id …]` and `MQ NACK key id [id …]`
fn settle(session: &mut Session, args: Args<'_>, settlement: Settlement) -> Outcome {
    let mut ids = Vec::with_capacity(args.len() - 1);
    for word in args.skip(1).iter() {
        ids.extend(message_id(word)?);
    }
    match session.unlocked_queue(&args[0])? {
        Some(queue) => {
            let ticket = session.client.settle_claims(queue.id, ids, settlement);
            session.pipeline.reply_on_answer(ticket, 0, write_count);
        }
        None => session.pipeline.reply().count(0),
    }
    Ok(())
}

/// `None` for an id that is well formed, but that no queue gives out.
fn message_id(word: &[u8]) -> Result<Option<MessageId>, Error> {
    let dash = word.iter().position(|byte| *byte == b'-');
    let halves = dash.and_then(|dash| Some((number(&word[..dash])?, number(&word[dash + 1..])?)));
    let (ms, sequence) = halves.ok_or(Error::fixed("ERR invalid message ID format"))?;
    Ok(MessageId::new(ms, sequence))
}

fn write_count(out: &mut Writer, answer: Result<Answer, QueueError>) -> Outcome {
    out.count(match answer {
        Ok(Answer::Count(count)) => count,
        Ok(_) | Err(QueueError::Gone) => 0,
        Err(error) => return Err(error.into()),
    });
    Ok(())
}

/// `MQ DLQLEN key`
async fn dead_letter_count(session: &mut Session, args: Args<'_>) -> Outcome {
    let name = str::from_utf8(&args[0]).map(dead_letter_queue_name).ok();
    let count = match name.and_then(|name| session.queue(name.as_bytes())) {
        Some(queue) => session.broker.inspect(queue.id).await.map(|stats| stats.total().count),
        None => Ok(0),
    };
    write_count(session.pipeline.reply(), count.map(Answer::Count))
}
