//! The one space of keys that queues and strings share.

use std::sync::Arc;

use triq_core::{DeleteIf, QueueError, QueueInfo, QueueSpec, StoredString};

use super::strings::{self, Edit};
use super::{Command, CommandResult, list_edits};
use crate::reply::Error;
use crate::request::Args;
use crate::state::ConnectionState;

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("del", -2, |state, args| Box::pin(delete(state, args))).joining_txn(),
    Command::alone("unlink", -2, |state, args| Box::pin(delete(state, args))).joining_txn(),
    Command::alone("exists", -2, |state, args| Box::pin(exists(state, args))),
    Command::alone("type", 2, |state, args| Box::pin(type_of(state, args))),
    Command::alone("expire", 3, |state, args| Box::pin(expire(state, args, 1000))).joining_txn(),
    Command::alone("pexpire", 3, |state, args| Box::pin(expire(state, args, 1))).joining_txn(),
    Command::alone("ttl", 2, |state, args| Box::pin(ttl(state, args, 1000))),
    Command::alone("pttl", 2, |state, args| Box::pin(ttl(state, args, 1))),
    Command::alone("persist", 2, |state, args| Box::pin(persist(state, args))).joining_txn(),
];

/// The error for a queue command on a key that names no queue.
pub(crate) async fn why_no_queue(state: &mut ConnectionState, key: &[u8]) -> Error {
    strings::read(state, key)
        .await
        .map_or_else(|error| error, |found| found.map_or(Error::NO_QUEUE, |_| Error::WRONG_TYPE))
}

/// The queue for a command that treats a missing one as empty.
pub(super) async fn queue_to_read(state: &mut ConnectionState, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
    match state.unlocked_queue(key)? {
        None if strings::read(state, key).await?.is_some() => Err(Error::WRONG_TYPE),
        queue => Ok(queue),
    }
}

/// What a command for queues works on. A queue that has become a stream stands for its first group.
pub(super) fn as_queue(state: &ConnectionState, queue: Arc<QueueInfo>) -> Result<Arc<QueueInfo>, Error> {
    const STREAM: Error =
        Error::fixed("WRONGTYPE the key is a stream: read it with XREAD, or use a group, <key>::<group>");
    if !queue.spec.is_stream() {
        return Ok(queue);
    }
    Some(state.broker.queues().as_queue(queue)).filter(|queue| !queue.spec.is_stream()).ok_or(STREAM)
}

/// As [`queue_to_read`], for a command that works on what is ready or claimed.
pub(super) async fn queue_to_consume(state: &mut ConnectionState, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
    queue_to_read(state, key).await?.map(|queue| as_queue(state, queue)).transpose()
}

/// The queue for a command that makes a missing one.
pub(super) async fn queue_to_write(
    state: &mut ConnectionState,
    key: &[u8],
    spec: QueueSpec,
) -> Result<Arc<QueueInfo>, Error> {
    if let Some(queue) = state.queue(key) {
        return Ok(queue);
    }
    queue_to_read(state, key).await?;
    let (name, vhost) = (str::from_utf8(key).map_err(|_| Error::BAD_NAME)?, &state.client.identity().vhost);
    Ok(state.broker.queues().declare(vhost, name, spec).await?.queue)
}

fn is_list(queue: &QueueInfo) -> bool {
    queue.spec.was_made_as_list() && !queue.spec.is_stream()
}

/// As in Redis, a list with nothing in it is no key.
pub(super) async fn visible_queue(state: &mut ConnectionState, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
    let Some(queue) = state.queue(key) else { return Ok(None) };
    let is_hidden = is_list(&queue) && or_empty(state.broker.queues().inspect(queue.id).await)?.total().count == 0;
    Ok((!is_hidden).then_some(queue))
}

/// A queue that was deleted just now reads as empty.
pub(super) fn or_empty<T: Default>(outcome: Result<T, QueueError>) -> Result<T, Error> {
    outcome.or_else(|error| if error == QueueError::Gone { Ok(T::default()) } else { Err(error.into()) })
}

/// Redis lets a string replace anything. Here that could destroy messages, so only an empty list gives way.
pub(super) async fn make_way_for_string(state: &mut ConnectionState, key: &[u8]) -> CommandResult {
    if state.broker.strings().check_room().is_err() {
        return Err(Error::fixed("OOM command not allowed when free disk < 'limits.free_disk'."));
    }
    let Some(queue) = state.queue(key) else { return Ok(()) };
    let conditions = DeleteIf { unused: true, empty: true };
    match is_list(&queue) && state.txn.is_none() && state.broker.queues().delete(queue.id, conditions).await.is_ok() {
        true => Ok(()),
        false => Err(Error::WRONG_TYPE),
    }
}

async fn delete(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if state.txn.is_some() && args.iter().any(|key| state.queue(key).is_some()) {
        return Err(Error::fixed("ERR a queue cannot be deleted inside TXN"));
    }
    let mut deleted = 0;
    for key in args.iter() {
        let mut existed = visible_queue(state, key).await?.is_some();
        if let Some(queue) = state.unlocked_queue(key)? {
            match state.multi.list_reads.take_all(key).filter(|_| is_list(&queue)) {
                Some(ids) => {
                    list_edits::delete_elements(&state.broker, &queue, &ids).await?;
                    existed = !ids.is_empty();
                }
                None => _ = or_empty(state.broker.queues().delete(queue.id, DeleteIf::default()).await)?,
            }
        }
        // Another protocol may have made a queue under a string's name.
        existed |=
            strings::edit(state, key, |old| Ok(old.map_or((Edit::Keep, false), |_| (Edit::Write(None), true)))).await?;
        deleted += u64::from(existed);
    }
    state.pipeline.reply().count(deleted);
    Ok(())
}

pub(super) fn queue_type(queue: &QueueInfo) -> &'static str {
    if is_list(queue) { "list" } else { "stream" }
}

async fn type_name(state: &mut ConnectionState, key: &[u8]) -> Result<Option<&'static str>, Error> {
    match visible_queue(state, key).await? {
        Some(queue) => Ok(Some(queue_type(&queue))),
        None => Ok(strings::read(state, key).await?.map(|_| "string")),
    }
}

async fn exists(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let mut found = 0;
    for key in args.iter() {
        found += u64::from(type_name(state, key).await?.is_some());
    }
    state.pipeline.reply().count(found);
    Ok(())
}

async fn type_of(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let name = type_name(state, &args[0]).await?;
    state.pipeline.reply().status(name.unwrap_or("none"));
    Ok(())
}

/// `EXPIRE key seconds` and `PEXPIRE key ms`
async fn expire(state: &mut ConnectionState, args: Args<'_>, unit: i64) -> CommandResult {
    let ms = strings::integer(&args[1])?
        .checked_mul(unit)
        .ok_or(Error::fixed("ERR invalid expire time in 'expire' command"))?;
    if visible_queue(state, &args[0]).await?.is_some() {
        return Err(Error::fixed("ERR a queue cannot be given a deadline; MQ CREATE with TTL expires its messages"));
    }
    let expires_at = (ms > 0).then(|| state.broker.now().plus(ms.unsigned_abs()));
    let changed = |old: StoredString| (Edit::Write(expires_at.map(|_| StoredString { expires_at, ..old })), 1);
    let count = strings::edit(state, &args[0], |old| Ok(old.map_or((Edit::Keep, 0), changed))).await?;
    state.pipeline.reply().count(count);
    Ok(())
}

/// `TTL key` and `PTTL key`
async fn ttl(state: &mut ConnectionState, args: Args<'_>, unit: u64) -> CommandResult {
    let expiry = match visible_queue(state, &args[0]).await? {
        Some(_) => Some(None),
        None => strings::read(state, &args[0]).await?.map(|string| string.expires_at),
    };
    match expiry {
        Some(Some(at)) => state.pipeline.reply().count((at.ms_since(state.broker.now()) + unit / 2) / unit),
        Some(None) => state.pipeline.reply().integer(-1),
        None => state.pipeline.reply().integer(-2),
    }
    Ok(())
}

async fn persist(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let changed = |old: StoredString| (Edit::Write(Some(StoredString { expires_at: None, ..old })), 1);
    let decide =
        |old: Option<StoredString>| Ok(old.filter(|old| old.expires_at.is_some()).map_or((Edit::Keep, 0), changed));
    let count = strings::edit(state, &args[0], decide).await?;
    state.pipeline.reply().count(count);
    Ok(())
}
