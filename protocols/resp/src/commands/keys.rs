//! The one space of keys that queues and strings share.

use std::sync::Arc;

use triq_core::{DeleteIf, QueueError, QueueInfo, QueueSpec, StoredString, string_position};

use super::strings::{self, Edit};
use super::{Command, CommandResult, is};
use crate::glob;
use crate::reply::Error;
use crate::request::{Args, number};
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
    Command::alone("scan", -2, |state, args| Box::pin(scan(state, args))),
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

/// As in Redis, a list with nothing in it is no key.
pub(super) async fn visible_queue(state: &mut ConnectionState, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
    let Some(queue) = state.queue(key) else { return Ok(None) };
    let is_hidden =
        queue.spec.was_made_as_list() && or_empty(state.broker.queues().inspect(queue.id).await)?.total().count == 0;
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
    match queue.spec.was_made_as_list()
        && state.txn.is_none()
        && state.broker.queues().delete(queue.id, conditions).await.is_ok()
    {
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
            or_empty(state.broker.queues().delete(queue.id, DeleteIf::default()).await)?;
        }
        // Another protocol may have made a queue under a string's name.
        existed |=
            strings::edit(state, key, |old| Ok(old.map_or((Edit::Keep, false), |_| (Edit::Write(None), true)))).await?;
        deleted += u64::from(existed);
    }
    state.pipeline.reply().count(deleted);
    Ok(())
}

fn queue_type(queue: &QueueInfo) -> &'static str {
    if queue.spec.was_made_as_list() { "list" } else { "stream" }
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

/// `SCAN cursor [MATCH pattern] [COUNT n] [TYPE type]`. Keys come in the order of their hashes, and a cursor is a hash.
async fn scan(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let from: u64 = number(&args[0]).ok_or(Error::fixed("ERR invalid cursor"))?;
    let (mut pattern, mut count, mut kind) = (&b"*"[..], 10, None);
    for (option, value) in args.skip(1).pairs() {
        match option {
            _ if is(option, "match") => pattern = value,
            _ if is(option, "type") => kind = Some(value),
            _ if is(option, "count") => count = strings::integer(value)?.min(1000),
            _ => return Err(Error::SYNTAX),
        }
    }
    if count < 1 || args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    let vhost = &state.client.identity().vhost;
    let (mut names, next) = state.broker.strings().names(vhost, from, count as usize).await?;
    // The store has the strings in order, up to `next`. The queues in that stretch are merged in.
    let definitions = state.broker.definitions();
    let mut queues: Vec<(u64, &Arc<QueueInfo>)> = (definitions.queues().filter(|queue| queue.vhost == *vhost))
        .map(|queue| (string_position(queue.name.as_bytes()), queue))
        .filter(|(position, _)| *position >= from && next.is_none_or(|next| *position < next))
        .filter(|(_, queue)| state.broker.may_see(vhost, queue.name.as_bytes()))
        .collect();
    let positions = names.iter().map(|name| string_position(name)).chain(queues.iter().map(|(position, _)| *position));
    let next = cursor_after(positions.collect(), count as usize).or(next);
    let in_page = |position| next.is_none_or(|next| position < next);
    names.retain(|name| in_page(string_position(name)) && kind.is_none_or(|kind| is(kind, "string")));
    queues.retain(|(position, queue)| in_page(*position) && kind.is_none_or(|kind| is(kind, queue_type(queue))));
    let queues: Vec<Arc<QueueInfo>> = queues.into_iter().map(|(_, queue)| queue.clone()).collect();
    drop(definitions);
    names.retain(|name| glob::matches(pattern, name));
    for queue in queues.into_iter().filter(|queue| glob::matches(pattern, queue.name.as_bytes())) {
        names.extend(visible_queue(state, queue.name.as_bytes()).await?.map(|queue| queue.name.clone().into()));
    }
    let out = state.pipeline.reply();
    out.array(2);
    out.bulk(next.unwrap_or(0).to_string());
    out.array(names.len());
    names.iter().for_each(|name| out.bulk(name));
    Ok(())
}

/// The cursor that follows the lowest `count` positions, if there are more. Keys with equal positions stay together.
fn cursor_after(mut positions: Vec<u64>, count: usize) -> Option<u64> {
    (positions.len() > count).then(|| positions.select_nth_unstable(count - 1).1.checked_add(1))?
}
