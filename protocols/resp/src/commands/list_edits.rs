//! Removing and moving a list's elements: `LREM`, `LTRIM`, and `LMOVE` with its older forms.

use std::ops::RangeInclusive;

use triq_core::{
    Address, Answer, Broker, Delivery, ListEnd, MessageId, Parts, QueueInfo, Settlement, TAKE_MAX, Transaction,
    TransactionError,
};

use super::lists::{self, Walk};
use super::{Command, CommandResult, is, keys, ok, strings};
use crate::reply::Error;
use crate::request::Args;
use crate::state::{ConnectionState, Deadline};

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("lrem", 4, |state, args| Box::pin(remove(state, args))),
    Command::alone("ltrim", 4, |state, args| Box::pin(trim(state, args))),
    Command::alone("lmove", 5, |state, args| Box::pin(move_element(state, args, None, false))),
    Command::alone("blmove", 6, |state, args| Box::pin(move_element(state, args, None, true))),
    Command::alone("rpoplpush", 3, |state, args| Box::pin(move_element(state, args, RIGHT_TO_LEFT, false))),
    Command::alone("brpoplpush", 4, |state, args| Box::pin(move_element(state, args, RIGHT_TO_LEFT, true))),
];

const RIGHT_TO_LEFT: Option<[ListEnd; 2]> = Some([ListEnd::Right, ListEnd::Left]);

/// `LREM key count element`
async fn remove(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let count = strings::integer(&args[1])?;
    let (max, mut removed) = (if count == 0 { u64::MAX } else { count.unsigned_abs() }, 0);
    if let Some(queue) = keys::queue_to_consume(state, &args[0]).await? {
        let mut walk =
            Walk::new(&queue, lists::has_newest_first(&queue) == (count >= 0), MessageId::MIN..=MessageId::MAX);
        let queues = state.broker.queues();
        while removed < max
            && let Some(page) = walk.next(&state.broker, TAKE_MAX).await?
        {
            let mut equal = page.iter().filter(|element| *element.parts().body == args[2]).map(|element| element.id);
            // Another client may have taken some of them meanwhile. Later ones then take their place.
            while let ids = equal.by_ref().take((max - removed).min(TAKE_MAX.into()) as usize).collect::<Vec<_>>()
                && !ids.is_empty()
            {
                removed += keys::or_empty(queues.delete_ready(queue.id, ids).await)?;
            }
        }
    }
    state.pipeline.reply().count(removed);
    Ok(())
}

/// An index into a list, as the distance from the element that it counts from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    FromOldest(u64),
    FromNewest(u64),
}

impl Place {
    fn of(index: i64, queue: &QueueInfo) -> Self {
        let distance = if index < 0 { index + 1 } else { index }.unsigned_abs();
        if lists::has_newest_first(queue) == (index >= 0) {
            Self::FromNewest(distance)
        } else {
            Self::FromOldest(distance)
        }
    }

    /// `None` if the list, up to the id `last`, is not that long.
    async fn id(self, broker: &Broker, queue: &QueueInfo, last: MessageId) -> Result<Option<MessageId>, Error> {
        let (Self::FromOldest(distance) | Self::FromNewest(distance)) = self;
        let (distance, is_from_newest) =
            (distance.min(i64::MAX as u64 - 1) as i64, matches!(self, Self::FromNewest(_)));
        let found = Walk::new(queue, is_from_newest, MessageId::MIN..=last).read(broker, distance..=distance).await?;
        Ok(found.first().map(|element| element.id))
    }
}

/// `LTRIM key start stop`. It goes by ids and not by the list's length, which other clients may be changing.
async fn trim(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let indexes = [strings::integer(&args[1])?, strings::integer(&args[2])?];
    let Some(queue) = keys::queue_to_consume(state, &args[0]).await? else { return ok(state) };
    if let Some(ids) = state.multi.list_reads.take_trimmed(&args[0], indexes) {
        delete_elements(&state.broker, &queue, &ids).await?;
        return ok(state);
    }
    let [start, stop] = indexes.map(|index| Place::of(index, &queue));
    let (oldest_kept, newest_kept) = if lists::has_newest_first(&queue) { (stop, start) } else { (start, stop) };
    let (broker, queues) = (&state.broker, state.broker.queues());
    // What is pushed from now on stays.
    let last = keys::or_empty(queues.inspect(queue.id).await)?.last_id;
    let newer_from = match newest_kept {
        Place::FromNewest(0) => None,
        Place::FromNewest(_) => {
            Some(newest_kept.id(broker, &queue, last).await?.map_or(MessageId::MIN, MessageId::next))
        }
        Place::FromOldest(_) => newest_kept.id(broker, &queue, last).await?.map(MessageId::next),
    };
    match oldest_kept {
        Place::FromOldest(0) => {}
        Place::FromOldest(_) => {
            let older_until = oldest_kept.id(broker, &queue, last).await?.map_or(last, MessageId::previous);
            delete_ready(broker, &queue, MessageId::MIN..=older_until).await?;
        }
        // A capped list comes here after every push, so the queue counts, and nothing is read.
        Place::FromNewest(distance) => drop(keys::or_empty(queues.trim(queue.id, distance + 1, MessageId::MIN).await)?),
    }
    if let Some(from) = newer_from {
        delete_ready(broker, &queue, from..=last).await?;
    }
    ok(state)
}

async fn delete_ready(broker: &Broker, queue: &QueueInfo, ids: RangeInclusive<MessageId>) -> CommandResult {
    let mut walk = Walk::new(queue, false, ids);
    while let Some(page) = walk.next(broker, TAKE_MAX).await? {
        delete_elements(broker, queue, &page.iter().map(|element| element.id).collect::<Vec<_>>()).await?;
    }
    Ok(())
}

pub(super) async fn delete_elements(broker: &Broker, queue: &QueueInfo, ids: &[MessageId]) -> CommandResult {
    for ids in ids.chunks(TAKE_MAX as usize) {
        keys::or_empty(broker.queues().delete_ready(queue.id, ids.into()).await)?;
    }
    Ok(())
}

fn list_end(word: &[u8]) -> Result<ListEnd, Error> {
    let ends = [("left", ListEnd::Left), ("right", ListEnd::Right)];
    ends.into_iter().find(|(name, _)| is(word, name)).map(|(_, end)| end).ok_or(Error::SYNTAX)
}

/// `LMOVE source destination end end`, or `RPOPLPUSH source destination`, which implies its `ends`. The forms that block
/// end with their time-out.
async fn move_element(
    state: &mut ConnectionState,
    args: Args<'_>,
    ends: Option<[ListEnd; 2]>,
    blocks: bool,
) -> CommandResult {
    let [from, to] = match ends {
        Some(ends) => ends,
        None => [list_end(&args[2])?, list_end(&args[3])?],
    };
    let until = if blocks { lists::timeout(&args[args.len() - 1])? } else { Deadline::now() };
    let Some((source, element)) = lists::claim_first(state, &[&args[0]], from, until).await? else {
        let out = state.pipeline.reply();
        if blocks && !state.multi.is_running() {
            out.null_array()
        } else {
            out.null()
        }
        return Ok(());
    };
    let moved = commit_move(state, &source, &element, &args[1], to).await;
    if moved.is_ok() {
        state.pipeline.reply().bulk(element.parts().body);
    }
    let settlement = if moved.is_ok() { Settlement::Ack } else { Settlement::Unsent };
    state.settle_without_reply(source.id, &Answer::Messages(vec![element], 0), settlement);
    moved
}

async fn commit_move(
    state: &mut ConnectionState,
    source: &QueueInfo,
    element: &Delivery,
    destination: &[u8],
    end: ListEnd,
) -> CommandResult {
    for _ in 0..lists::REMAKE_TRIES {
        let destination = lists::queue_to_push(state, destination, end).await?;
        let parts = Parts { address: Address::Queue(&destination.name), native: &[], ..element.parts() };
        let mut transaction = Transaction::default();
        transaction.move_claim(&state.client, source.id, element.id, &parts)?;
        state.client.flush().await;
        match state.broker.commit(transaction).await {
            // The destination is being removed.
            Err(TransactionError::Conflict) => tokio::time::sleep(lists::REMAKE_PAUSE).await,
            outcome => return Ok(outcome.map(drop)?),
        }
    }
    Err(TransactionError::Conflict.into())
}
