//! `XGROUP`, and finding the queue that a group reads.
//!
//! A queue is its own one group, from which an acknowledged entry is gone. Each group of a stream is a queue of its own.
//! What a queue cannot do turns it into a stream.

use std::sync::Arc;

use triq_core::{CLAIMANT_BYTES_MAX, DeleteIf, MessageId, QueueInfo, QueueSpec, Settlement, StreamStart, UsageError};

use super::{Command, CommandResult, adding, is, keys, ok, pending, streams, strings};
use crate::reply::{Error, echo};
use crate::request::Args;
use crate::state::ConnectionState;

pub(super) const COMMANDS: &[Command] = &[Command::group(
    "xgroup",
    &[
        Command::alone("create", -5, |state, args| Box::pin(create(state, args))),
        Command::alone("setid", -5, |state, args| Box::pin(move_group(state, args))),
        Command::alone("destroy", 4, |state, args| Box::pin(destroy(state, args))),
        Command::alone("createconsumer", 5, |state, args| Box::pin(create_consumer(state, args))),
        Command::alone("delconsumer", 5, |state, args| Box::pin(delete_consumer(state, args))),
        Command::ahead("help", 2, help),
    ],
)];

const HELP: [&str; 6] = [
    "XGROUP <subcommand> <key> <group> [<arg> ...]. Subcommands are:",
    "CREATE <key> <group> <id|$> [MKSTREAM]: make a group that starts after the id.",
    "SETID <key> <group> <id|$>: have the group go on after the id.",
    "DESTROY <key> <group>: remove the group.",
    "CREATECONSUMER <key> <group> <consumer>: list a consumer before it has read anything.",
    "DELCONSUMER <key> <group> <consumer>: remove a consumer, and return its pending entries to the group.",
];

fn help(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let out = state.pipeline.reply();
    out.array(HELP.len());
    HELP.into_iter().for_each(|line| out.status(line));
    Ok(())
}

/// The queue whose claims are the group's pending entries.
pub(super) fn find(state: &ConnectionState, key: &Arc<QueueInfo>, group: &[u8]) -> Option<Arc<QueueInfo>> {
    let group = str::from_utf8(group).ok()?;
    match key.spec.is_stream() {
        true => state.broker.streams().group(key, group),
        false => (key.spec.group() == Some(group)).then(|| key.clone()),
    }
}

/// As [`find`]. `context` ends the error's text.
pub(super) async fn queue_of_group(
    state: &mut ConnectionState,
    key: &[u8],
    group: &[u8],
    context: &str,
) -> Result<Arc<QueueInfo>, Error> {
    let missing =
        || Error(format!("NOGROUP No such key '{}' or consumer group '{}'{context}", echo(key), echo(group)).into());
    keys::queue_to_read(state, key).await?.and_then(|queue| find(state, &queue, group)).ok_or_else(missing)
}

pub(super) fn consumer_name(word: &[u8]) -> Result<Arc<str>, Error> {
    let name = str::from_utf8(word).ok().filter(|name| name.len() <= CLAIMANT_BYTES_MAX);
    name.map(Arc::from).ok_or(Error::fixed("ERR a consumer's name must be UTF-8, and at most 255 bytes"))
}

fn needs_key() -> Error {
    let advice =
        "Note that for CREATE you may want to use the MKSTREAM option to create an empty stream automatically.";
    Error::because(format_args!("The XGROUP subcommand requires the key to exist. {advice}"))
}

/// The group that a subcommand's first two words name.
async fn existing(state: &mut ConnectionState, args: Args<'_>) -> Result<Arc<QueueInfo>, Error> {
    let queue = keys::queue_to_read(state, &args[0]).await?.ok_or_else(needs_key)?;
    find(state, &queue, &args[1]).ok_or_else(|| {
        let (group, key) = (echo(&args[1]), echo(&args[0]));
        Error(format!("NOGROUP No such consumer group '{group}' for key name '{key}'").into())
    })
}

pub(super) fn start(word: &[u8]) -> Result<StreamStart, Error> {
    Ok(match word {
        b"$" => StreamStart::Next,
        b"-" => StreamStart::First,
        id => StreamStart::After(streams::id(id)?),
    })
}

/// Returns whether `MKSTREAM` is among them. `ENTRIESREAD` helps Redis to work out a lag, which is always known here.
fn parse_options(mut words: Args<'_>) -> Result<bool, Error> {
    let mut may_make = false;
    while let Some(option) = words.get(0) {
        match words.get(1).filter(|_| is(option, "entriesread")) {
            Some(count) if strings::integer(count)? < -1 => {
                return Err(Error::fixed("ERR value for ENTRIESREAD must be positive or -1"));
            }
            Some(_) => words = words.skip(2),
            None if is(option, "mkstream") => (may_make, words) = (true, words.skip(1)),
            None => return Err(Error::SYNTAX),
        }
    }
    Ok(may_make)
}

/// `XGROUP CREATE key group id [MKSTREAM] [ENTRIESREAD n]`
async fn create(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let group =
        str::from_utf8(&args[1]).ok().filter(|name| name.len() <= 255).ok_or(Error::fixed("ERR invalid group name"))?;
    let (start, may_make) = (start(&args[2])?, parse_options(args.skip(3))?);
    let mut queue = match keys::queue_to_read(state, &args[0]).await? {
        Some(queue) => queue,
        None if may_make => keys::queue_to_write(state, &args[0], adding::new_spec(state)).await?,
        None => return Err(needs_key()),
    };
    if !queue.spec.is_stream() {
        let after = match start {
            StreamStart::After(id) => id,
            StreamStart::First => MessageId::MIN,
            _ => MessageId::MAX,
        };
        match state.broker.queues().create_group(&queue, group, after).await {
            // Another client may have made a stream of it meanwhile, which needs more than the group's name.
            Ok(()) if state.queue(&args[0]).is_none_or(|now| find(state, &now, &args[1]).is_some()) => {
                return ok(state);
            }
            Ok(()) | Err(UsageError::HasOtherGroup(_) | UsageError::WouldSkipMessages) => {}
            Err(error) => return Err(error.into()),
        }
        queue = state.broker.streams().convert(&queue, None).await?;
    }
    state.broker.streams().create_group(&queue, group, start, QueueSpec::default()).await?;
    ok(state)
}

/// `XGROUP SETID key group id [ENTRIESREAD n]`
async fn move_group(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let start = start(&args[2])?;
    if parse_options(args.skip(3))? {
        return Err(Error::SYNTAX);
    }
    let mut group = existing(state, args).await?;
    if group.name.as_bytes() == &args[0] {
        state.broker.streams().convert(&group, None).await?;
        group = existing(state, args).await?;
    }
    state.broker.streams().move_group(&group, start).await?;
    ok(state)
}

/// `XGROUP DESTROY key group`. In a queue, what was pending becomes ready again.
async fn destroy(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let queue = keys::queue_to_read(state, &args[0]).await?;
    let was_removed = match queue.and_then(|queue| find(state, &queue, &args[1])) {
        Some(group) if group.name.as_bytes() != &args[0] => {
            keys::or_empty(state.broker.queues().delete(group.id, DeleteIf::default()).await.map(|_| true))?
        }
        Some(queue) if state.broker.queues().remove_group(&queue, queue.spec.group().unwrap_or_default()).await? => {
            release_claims(state, &queue, None).await?;
            true
        }
        _ => false,
    };
    state.pipeline.reply().count(was_removed.into());
    Ok(())
}

/// `XGROUP CREATECONSUMER key group consumer`
async fn create_consumer(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (group, consumer) = (existing(state, args).await?, consumer_name(&args[2])?);
    let has_pending = pending::Pages::of(&group, Some(consumer.clone())).next(state).await?.is_some();
    let was_listed = state.broker.queues().list_consumer(&group, &consumer, true).await?;
    state.pipeline.reply().count((!has_pending && !was_listed).into());
    Ok(())
}

/// `XGROUP DELCONSUMER key group consumer`. What it had pending becomes ready again.
async fn delete_consumer(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (group, consumer) = (existing(state, args).await?, consumer_name(&args[2])?);
    state.broker.queues().list_consumer(&group, &consumer, false).await?;
    let released = release_claims(state, &group, Some(consumer)).await?;
    state.pipeline.reply().count(released);
    Ok(())
}

/// Returns the pending entries of one consumer, or of all, to the queue, and says how many they were.
async fn release_claims(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    consumer: Option<Arc<str>>,
) -> Result<u64, Error> {
    let (mut pages, mut released) = (pending::Pages::of(queue, consumer), 0);
    while let Some(page) = pages.next(state).await? {
        let ids: Vec<_> = page.iter().filter(|claim| claim.claimant.is_some()).map(|claim| claim.id).collect();
        released += ids.len() as u64;
        state.pipeline.ignore(state.client.settle_claims(queue.id, ids, Settlement::Interrupted));
    }
    state.client.flush().await;
    Ok(released)
}
