//! A queue as a list that is pushed at one end and popped at the other.
//!
//! The first push fixes which end is which. An element is a message's body, and popping it acknowledges it.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use triq_core::{
    Address, Answer, Broker, Delivery, Hold, ListEnd, MessageId, Parts, Protocol, PublishOptions, QueueError, QueueId,
    QueueInfo, QueueSpec, Settlement, TAKE_MAX, Take, Ticket,
};

use super::list_reads::{self, ListRead};
use super::{Command, CommandResult, keys, strings, taking};
use crate::reply::Error;
use crate::request::{Args, number};
use crate::state::{ConnectionState, Deadline, Woken};

const KEYS_MAX: usize = 1024;
/// How long, and how often, a push waits for a list that is being removed to be gone, so that it can make it again.
pub(super) const REMAKE_PAUSE: Duration = Duration::from_millis(10);
pub(super) const REMAKE_TRIES: usize = 500;
const NOT_A_QUEUE: Error = Error::fixed("ERR a list here is first-in, first-out: push at one end and pop at the other");

pub(super) const COMMANDS: &[Command] = &[
    Command::in_turn("lpush", -3, |state, args| Box::pin(push(state, args, ListEnd::Left))),
    Command::in_turn("rpush", -3, |state, args| Box::pin(push(state, args, ListEnd::Right))),
    Command::in_turn("lpop", -2, |state, args| Box::pin(pop(state, args, ListEnd::Left))),
    Command::in_turn("rpop", -2, |state, args| Box::pin(pop(state, args, ListEnd::Right))),
    Command::in_turn("blpop", -3, |state, args| Box::pin(pop_blocking(state, args, ListEnd::Left))),
    Command::in_turn("brpop", -3, |state, args| Box::pin(pop_blocking(state, args, ListEnd::Right))),
    Command::alone("llen", 2, |state, args| Box::pin(length(state, args))),
    Command::alone("lrange", 4, |state, args| Box::pin(range(state, args))),
];

async fn ready(state: &mut ConnectionState, queue: &QueueInfo) -> Result<u64, Error> {
    state.client.flush().await;
    Ok(keys::or_empty(state.broker.queues().inspect(queue.id).await)?.ready.count)
}

pub(super) fn has_newest_first(queue: &QueueInfo) -> bool {
    queue.spec.push_end() == Some(ListEnd::Left)
}

pub(super) async fn queue_to_push(
    state: &mut ConnectionState,
    key: &[u8],
    end: ListEnd,
) -> Result<Arc<QueueInfo>, Error> {
    let queue = match state.queue(key) {
        Some(queue) => queue,
        None => keys::queue_to_write(state, key, QueueSpec::list(end)).await?,
    };
    if queue.spec.push_end() != Some(end) {
        state.client.flush().await;
        state.broker.queues().set_push_end(&queue, end).await?;
    }
    Ok(queue)
}

pub(super) fn element<'a>(list: &'a QueueInfo, from: &'a str, body: &'a [u8]) -> Parts<'a> {
    Parts::new(Protocol::Resp, Address::Queue(&list.name), from, body)
}

/// `LPUSH key element …` and `RPUSH key element …`
async fn push(state: &mut ConnectionState, args: Args<'_>, end: ListEnd) -> CommandResult {
    let mut tries = 0;
    loop {
        let queue = queue_to_push(state, &args[0], end).await?;
        for body in args.skip(1).iter() {
            state.client.publish(&element(&queue, &state.from, body), PublishOptions::CONFIRMED)?;
            state.pipeline.check_confirmation();
        }
        let (ticket, pushed) = (state.client.count_ready(queue.id), args.len() as u64 - 1);
        // An emptied list may be making way for another queue just now, and then it has taken none of the elements.
        let heard = match state.broker.queues().is_short_of_room(&queue.vhost) {
            true => Box::pin(state.block(&[ticket], None, None)).await,
            false => Woken::GaveUp,
        };
        tries += 1;
        if matches!(heard, Woken::Answer(_, Err(QueueError::Gone))) && tries < REMAKE_TRIES {
            tokio::time::sleep(REMAKE_PAUSE).await;
            continue;
        }
        reply_with_length(state, ticket, pushed, 0);
        if let Woken::Answer(_, answer) = heard {
            state.pipeline.answered(ticket, answer);
        }
        return Ok(());
    }
}

/// Answers a push with the count that `ticket` brings, less the elements that `later` pushes have added already.
pub(super) fn reply_with_length(state: &mut ConnectionState, ticket: Ticket, pushed: u64, later: u64) {
    state.pipeline.reply_on_answer(ticket, 0, move |out, answer| {
        // Redis counts elements that a blocked client takes at once.
        out.count(if let Answer::Count(ready) = answer? { ready.saturating_sub(later).max(pushed) } else { pushed });
        Ok(())
    });
}

/// `None` for a missing key. An empty list may be popped at either end.
async fn queue_to_pop(state: &mut ConnectionState, key: &[u8], end: ListEnd) -> Result<Option<Arc<QueueInfo>>, Error> {
    match keys::queue_to_consume(state, key).await? {
        Some(queue) if queue.spec.push_end() == Some(end) => {
            if ready(state, &queue).await? > 0 {
                Err(NOT_A_QUEUE)
            } else {
                Ok(None)
            }
        }
        queue => Ok(queue),
    }
}

/// A popped element is claimed first, so that a crash before the acknowledgement is stored repeats it and does not lose
/// it.
fn popping(max: u32) -> Take {
    Take { max, hold: Hold::Claim { timeout_ms: None, claimant: None }, wait: false }
}

/// `LPOP key [count]` and `RPOP key [count]`
async fn pop(state: &mut ConnectionState, args: Args<'_>, end: ListEnd) -> CommandResult {
    if args.len() > 2 {
        return Err(Error::arity(if end == ListEnd::Left { "lpop" } else { "rpop" }));
    }
    let count = args
        .get(1)
        .map(|word| number::<u64>(word).ok_or(Error::fixed("ERR value is out of range, must be positive")))
        .transpose()?;
    let max = count.unwrap_or(1).min(TAKE_MAX.into()) as u32;
    let write = move |out: &mut crate::reply::Writer, found: &[triq_core::Delivery], left: u64| {
        match count {
            None if found.is_empty() => out.null(),
            Some(_) if found.is_empty() && left == 0 => out.null_array(),
            Some(_) => out.array(found.len()),
            None => {}
        }
        found.iter().for_each(|delivery| out.bulk(delivery.parts().body));
        Ok(())
    };
    let Some(queue) = queue_to_pop(state, &args[0], end).await? else {
        return write(state.pipeline.reply(), &[], 0);
    };
    let ticket = state.client.take(queue.id, popping(max));
    state.consuming.insert(ticket, queue.id);
    state.pipeline.reply_on_answer(ticket, max as usize, move |out, answer| match keys::or_empty(answer.map(Some))? {
        Some(Answer::Messages(found, left)) => write(out, &found, left),
        _ => write(out, &[], 0),
    });
    Ok(())
}

pub(super) fn timeout(seconds: &[u8]) -> Result<Deadline, Error> {
    let seconds = number::<f64>(seconds).filter(|seconds| seconds.is_finite());
    match seconds.ok_or(Error::fixed("ERR timeout is not a float or out of range"))? {
        ..0.0 => Err(Error::fixed("ERR timeout is negative")),
        seconds => Ok(Deadline::after_ms((seconds * 1000.0).ceil() as u64)),
    }
}

/// Claims an element from the first of the lists that has one, or else from the first that gets one.
pub(super) async fn claim_first(
    state: &mut ConnectionState,
    keys: &[&[u8]],
    end: ListEnd,
    until: Deadline,
) -> Result<Option<(Arc<QueueInfo>, Delivery)>, Error> {
    loop {
        let (mut watch, mut queues) = (state.watch(keys.iter().copied()), Vec::new());
        for key in keys {
            // An empty list that is pushed at this end cannot be taken from, and its next push changes no definition.
            if let Some(queue) = state.queue(key).filter(|queue| queue.spec.push_end() == Some(end)) {
                watch.arrivals.push((queue.id, taking::last_id(state, &queue).await?));
            }
            let Some(queue) = queue_to_pop(state, key, end).await? else { continue };
            // With one key, waiting does the same.
            if keys.len() > 1
                && let Some(element) = taking::take_unless_gone(state, &queue, &popping(1)).await?.pop()
            {
                return Ok(Some((queue, element)));
            }
            queues.push(queue);
        }
        if let Some((place, mut found)) = taking::take_first(state, &queues, &popping(1), until, Some(watch)).await? {
            return Ok(found.pop().map(|element| (queues.swap_remove(place), element)));
        }
        if !taking::should_go_on(state, until) {
            return Ok(None);
        }
    }
}

/// `BLPOP key … seconds` and `BRPOP key … seconds`
async fn pop_blocking(state: &mut ConnectionState, args: Args<'_>, end: ListEnd) -> CommandResult {
    let until = timeout(&args[args.len() - 1])?;
    if args.len() - 1 > KEYS_MAX {
        return Err(Error::fixed("ERR a command can wait on at most 1024 keys"));
    }
    let keys: Vec<&[u8]> = args.iter().take(args.len() - 1).collect();
    let Some((queue, element)) = claim_first(state, &keys, end, until).await? else {
        state.pipeline.reply().null_array();
        return Ok(());
    };
    let out = state.pipeline.reply();
    out.array(2);
    // The key may be that of a stream, which stands for its first group.
    out.bulk(queue.spec.group_of().filter(|_| !keys.contains(&queue.name.as_bytes())).unwrap_or(&queue.name));
    out.bulk(element.parts().body);
    state.settle_without_reply(queue.id, &Answer::Messages(vec![element], 0), Settlement::Ack);
    Ok(())
}

async fn length(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let length = match keys::queue_to_consume(state, &args[0]).await? {
        Some(queue) => ready(state, &queue).await?,
        None => 0,
    };
    state.pipeline.reply().count(length);
    Ok(())
}

/// `LRANGE key start stop`. It reads from whichever end of the list is nearer to the elements asked for.
async fn range(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let bounds = [strings::integer(&args[1])?, strings::integer(&args[2])?];
    let (mut elements, mut read) = (Vec::new(), ListRead::default());
    if let Some(queue) = keys::queue_to_consume(state, &args[0]).await? {
        state.client.flush().await;
        let stats = keys::or_empty(state.broker.queues().inspect(queue.id).await)?;
        (read.length, read.indexes) = (stats.ready.count, list_reads::indexes(bounds, stats.ready.count));
        let (start, stop) = (read.indexes.start as i64, read.indexes.end as i64 - 1);
        let (length, newest_first) = (read.length as i64, has_newest_first(&queue));
        let (first, last) = if newest_first { (length - 1 - stop, length - 1 - start) } else { (start, stop) };
        let is_from_newest = length - 1 - first < last;
        let places = if is_from_newest { length - 1 - last..=length - 1 - first } else { first..=last };
        // What has been pushed since the count must not shift the places.
        elements =
            Walk::new(&queue, is_from_newest, MessageId::MIN..=stats.last_id).read(&state.broker, places).await?;
        if newest_first != is_from_newest {
            elements.reverse();
        }
    }
    if state.multi.is_running() {
        state.multi.list_reads.note(&args[0], ListRead { ids: elements.iter().map(|it| it.id).collect(), ..read });
    }
    let out = state.pipeline.reply();
    out.array(elements.len());
    elements.iter().for_each(|element| out.bulk(element.parts().body));
    Ok(())
}

/// Reads a list's elements a page at a time, from the oldest or from the newest.
pub(super) struct Walk {
    queue: QueueId,
    is_from_newest: bool,
    ids: RangeInclusive<MessageId>,
}

impl Walk {
    pub(super) fn new(queue: &QueueInfo, is_from_newest: bool, ids: RangeInclusive<MessageId>) -> Self {
        Self { queue: queue.id, is_from_newest, ids }
    }

    /// Nearest first.
    pub(super) async fn next(&mut self, broker: &Broker, max: u32) -> Result<Option<Vec<Delivery>>, Error> {
        if self.ids.is_empty() {
            return Ok(None);
        }
        let mut page = keys::or_empty(match self.is_from_newest {
            true => broker.queues().peek_newest(self.queue, self.ids.clone(), max, true).await,
            false => broker.queues().peek_ready(self.queue, self.ids.clone(), max).await,
        })?;
        if self.is_from_newest {
            page.reverse();
        }
        let Some(farthest) = page.last().map(|element| element.id) else { return Ok(None) };
        self.ids = match self.is_from_newest {
            true => *self.ids.start()..=farthest.previous(),
            false => farthest.next()..=*self.ids.end(),
        };
        Ok(Some(page))
    }

    /// The elements at these distances from where the walk starts, nearest first.
    pub(super) async fn read(mut self, broker: &Broker, places: RangeInclusive<i64>) -> Result<Vec<Delivery>, Error> {
        let (mut elements, mut place, mut bytes) = (Vec::new(), 0, 0);
        while !places.is_empty()
            && place <= *places.end()
            && let Some(page) = self.next(broker, (places.end() + 1 - place).min(TAKE_MAX.into()) as u32).await?
        {
            for element in page {
                if places.contains(&place) {
                    bytes += 64 + element.message.size();
                    elements.push(element);
                }
                place += 1;
            }
            Error::check_reply_size(bytes)?;
        }
        Ok(elements)
    }
}
