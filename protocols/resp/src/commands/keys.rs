//! The one space of keys that queues and strings share.

use std::sync::Arc;

use triq_core::{Alarm, DeleteIf, QueueError, QueueInfo, QueueSpec, StoredString, string_position};

use super::strings::{self, Edit};
use super::{Command, Outcome, is, lists};
use crate::glob;
use crate::reply::Error;
use crate::request::{Args, number};
use crate::session::Session;

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("del", -2, |session, args| Box::pin(delete(session, args))).joining_txn(),
    Command::alone("unlink", -2, |session, args| Box::pin(delete(session, args))).joining_txn(),
    Command::alone("exists", -2, |session, args| Box::pin(exists(session, args))),
    Command::alone("type", 2, |session, args| Box::pin(type_of(session, args))),
    Command::alone("expire", 3, |session, args| Box::pin(expire(session, args, 1000))).joining_txn(),
    Command::alone("pexpire", 3, |session, args| Box::pin(expire(session, args, 1))).joining_txn(),
    Command::alone("ttl", 2, |session, args| Box::pin(ttl(session, args, 1000))),
    Command::alone("pttl", 2, |session, args| Box::pin(ttl(session, args, 1))),
    Command::alone("scan", -2, |session, args| Box::pin(scan(session, args))),
];

/// The error for a queue command on a key that names no queue.
pub(crate) async fn why_no_queue(session: &mut Session, key: &[u8]) -> Error {
    strings::read(session, key)
        .await
        .map_or_else(|error| error, |found| found.map_or(Error::NO_QUEUE, |_| Error::WRONG_TYPE))
}

/// The queue for a command that treats a missing one as empty.
pub(super) async fn queue_to_read(session: &mut Session, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
    match session.unlocked_queue(key)? {
        None if strings::read(session, key).await?.is_some() => Err(Error::WRONG_TYPE),
        queue => Ok(queue),
    }
}

/// The queue for a command that makes a missing one.
pub(super) async fn queue_to_write(
    session: &mut Session,
    key: &[u8],
    spec: QueueSpec,
) -> Result<Arc<QueueInfo>, Error> {
    if let Some(queue) = session.queue(key) {
        return Ok(queue);
    }
    queue_to_read(session, key).await?;
    let (name, vhost) = (str::from_utf8(key).map_err(|_| Error::BAD_NAME)?, &session.client.identity().vhost);
    Ok(session.broker.declare_queue(vhost, name, spec).await?.queue)
}

/// As in Redis, a list with nothing in it is no key.
pub(super) async fn visible_queue(session: &mut Session, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
    let Some(queue) = session.queue(key) else { return Ok(None) };
    let is_hidden =
        lists::was_made_as_list(&queue) && or_empty(session.broker.inspect(queue.id).await)?.total().count == 0;
    Ok((!is_hidden).then_some(queue))
}

/// A queue that was deleted just now reads as empty.
pub(super) fn or_empty<T: Default>(outcome: Result<T, QueueError>) -> Result<T, Error> {
    outcome.or_else(|error| if error == QueueError::Gone { Ok(T::default()) } else { Err(error.into()) })
}

/// Redis lets a string replace anything. Here that could destroy messages, so only an empty list gives way.
pub(super) async fn make_way_for_string(session: &mut Session, key: &[u8]) -> Outcome {
    // It is refused and not held back, since the connection may be a consumer's.
    if session.broker.alarm() == Some(Alarm::Disk) {
        return Err(Error::fixed("OOM command not allowed when free disk < 'limits.free_disk'."));
    }
    let Some(queue) = session.queue(key) else { return Ok(()) };
    let conditions = DeleteIf { unused: true, empty: true };
    match lists::was_made_as_list(&queue)
        && session.txn.is_none()
        && session.broker.delete_queue(queue.id, conditions).await.is_ok()
    {
        true => Ok(()),
        false => Err(Error::WRONG_TYPE),
    }
}

async fn delete(session: &mut Session, args: Args<'_>) -> Outcome {
    if session.txn.is_some() && args.iter().any(|key| session.queue(key).is_some()) {
        return Err(Error::fixed("ERR a queue cannot be deleted inside TXN"));
    }
    let mut deleted = 0;
    for key in args.iter() {
        let mut existed = visible_queue(session, key).await?.is_some();
        if let Some(queue) = session.unlocked_queue(key)? {
            or_empty(session.broker.delete_queue(queue.id, DeleteIf::default()).await)?;
        }
        // Another protocol may have made a queue under a string's name.
        existed |=
            strings::edit(session, key, |old| Ok(old.map_or((Edit::Keep, false), |_| (Edit::Write(None), true))))
                .await?;
        deleted += u64::from(existed);
    }
    session.pipeline.reply().count(deleted);
    Ok(())
}

fn queue_type(queue: &QueueInfo) -> &'static str {
    if lists::was_made_as_list(queue) { "list" } else { "stream" }
}

async fn type_name(session: &mut Session, key: &[u8]) -> Result<Option<&'static str>, Error> {
    match visible_queue(session, key).await? {
        Some(queue) => Ok(Some(queue_type(&queue))),
        None => Ok(strings::read(session, key).await?.map(|_| "string")),
    }
}

async fn exists(session: &mut Session, args: Args<'_>) -> Outcome {
    let mut found = 0;
    for key in args.iter() {
        found += u64::from(type_name(session, key).await?.is_some());
    }
    session.pipeline.reply().count(found);
    Ok(())
}

async fn type_of(session: &mut Session, args: Args<'_>) -> Outcome {
    let name = type_name(session, &args[0]).await?;
    session.pipeline.reply().status(name.unwrap_or("none"));
    Ok(())
}

/// `EXPIRE key seconds` and `PEXPIRE key ms`
async fn expire(session: &mut Session, args: Args<'_>, unit: i64) -> Outcome {
    let ms = strings::integer(&args[1])?
        .checked_mul(unit)
        .ok_or(Error::fixed("ERR invalid expire time in 'expire' command"))?;
    if visible_queue(session, &args[0]).await?.is_some() {
        return Err(Error::fixed("ERR a queue cannot be given a deadline; MQ CREATE with TTL expires its messages"));
    }
    let expires_at = (ms > 0).then(|| session.broker.now().plus(ms.unsigned_abs()));
    let changed = |old: StoredString| (Edit::Write(expires_at.map(|_| StoredString { expires_at, ..old })), 1);
    let count = strings::edit(session, &args[0], |old| Ok(old.map_or((Edit::Keep, 0), changed))).await?;
    session.pipeline.reply().count(count);
    Ok(())
}

/// `TTL key` and `PTTL key`
async fn ttl(session: &mut Session, args: Args<'_>, unit: u64) -> Outcome {
    let expiry = match visible_queue(session, &args[0]).await? {
        Some(_) => Some(None),
        None => strings::read(session, &args[0]).await?.map(|string| string.expires_at),
    };
    match expiry {
        Some(Some(at)) => session.pipeline.reply().count((at.ms_since(session.broker.now()) + unit / 2) / unit),
        Some(None) => session.pipeline.reply().integer(-1),
        None => session.pipeline.reply().integer(-2),
    }
    Ok(())
}

/// `SCAN cursor [MATCH pattern] [COUNT n] [TYPE type]`. Keys come in the order of their hashes, and a cursor is a hash.
async fn scan(session: &mut Session, args: Args<'_>) -> Outcome {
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
    let vhost = &session.client.identity().vhost;
    let (mut names, next) = session.broker.string_names(vhost, from, count as usize).await?;
    names.retain(|_| kind.is_none_or(|kind| is(kind, "string")));
    let in_page = |name: &str| {
        string_position(name.as_bytes()) >= from && next.is_none_or(|next| string_position(name.as_bytes()) < next)
    };
    let wanted = |queue: &&Arc<QueueInfo>| {
        queue.vhost == *vhost
            && in_page(&queue.name)
            && session.broker.may_see(vhost, queue.name.as_bytes())
            && kind.is_none_or(|kind| is(kind, queue_type(queue)))
    };
    let queues: Vec<Arc<QueueInfo>> = session.broker.definitions().queues().filter(wanted).cloned().collect();
    names.retain(|name| glob::matches(pattern, name));
    for queue in queues.into_iter().filter(|queue| glob::matches(pattern, queue.name.as_bytes())) {
        names.extend(visible_queue(session, queue.name.as_bytes()).await?.map(|queue| queue.name.clone().into()));
    }
    let out = session.pipeline.reply();
    out.array(2);
    out.bulk(next.unwrap_or(0).to_string());
    out.array(names.len());
    names.iter().for_each(|name| out.bulk(name));
    Ok(())
}
