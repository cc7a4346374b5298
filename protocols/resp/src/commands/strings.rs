//! Strings: small durable values that can be written in the same transaction as messages.

use bytes::Bytes;
use triq_core::{StoredString, StringTransaction, TransactionError};

use super::{Command, Outcome, is, keys, ok};
use crate::reply::Error;
use crate::request::{Args, number};
use crate::session::Session;

/// Each retry means that another client's write got in, so this is how many can race for one key.
const TRIES: usize = 1000;

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("get", 2, |session, args| Box::pin(get(session, args))),
    Command::alone("mget", -2, |session, args| Box::pin(mget(session, args))),
    Command::alone("set", -3, |session, args| Box::pin(set(session, args))).joining_txn(),
    Command::alone("setex", 4, |session, args| Box::pin(setex(session, args))).joining_txn(),
    Command::alone("incr", 2, |session, args| Box::pin(add(session, args, Ok(1)))).joining_txn(),
    Command::alone("decr", 2, |session, args| Box::pin(add(session, args, Ok(-1)))).joining_txn(),
    Command::alone("incrby", 3, |session, args| Box::pin(add(session, args, integer(&args[1])))).joining_txn(),
];

/// Redis takes only the form that it would print itself.
pub(super) fn integer(word: &[u8]) -> Result<i64, Error> {
    number::<i64>(word)
        .filter(|value| itoa::Buffer::new().format(*value).as_bytes() == word)
        .ok_or(Error::NOT_AN_INTEGER)
}

/// What an edit does to a string.
pub(super) enum Edit {
    Keep,
    Write(Option<StoredString>),
}

/// The string as this connection sees it, which inside `TXN` includes its own writes.
pub(super) async fn read(session: &mut Session, key: &[u8]) -> Result<Option<StoredString>, Error> {
    let vhost = &session.client.identity().vhost;
    match session.txn.as_ref().and_then(|txn| txn.writes.seen(vhost, key)) {
        Some(seen) => Ok(seen),
        None => Ok(session.broker.string(vhost, key).await?),
    }
}

/// Reads a string and changes it, with no other write between. Inside `TXN`, such a write fails the commit instead.
pub(super) async fn edit<T>(
    session: &mut Session,
    key: &[u8],
    decide: impl Fn(Option<StoredString>) -> Result<(Edit, T), Error>,
) -> Result<T, Error> {
    let (broker, vhost) = (&session.broker, &session.client.identity().vhost);
    for _ in 0..TRIES {
        let mut own = StringTransaction::default();
        let writes = session.txn.as_mut().map_or(&mut own, |txn| &mut txn.writes);
        let (edit, result) = decide(writes.read(broker, vhost, key).await?)?;
        if let Edit::Write(string) = edit {
            writes.write(vhost, key, string)?;
        }
        if own.transaction.is_empty() {
            return Ok(result);
        }
        match broker.commit(own.transaction).await {
            Err(TransactionError::Conflict) => {}
            outcome => return outcome.map(|_| result).map_err(Error::from),
        }
    }
    Err(TransactionError::Conflict.into())
}

async fn overwrite(session: &mut Session, key: &[u8], string: StoredString) -> Outcome {
    let mut own = StringTransaction::default();
    let writes = session.txn.as_mut().map_or(&mut own, |txn| &mut txn.writes);
    writes.write(&session.client.identity().vhost, key, Some(string))?;
    if !own.transaction.is_empty() {
        session.broker.commit(own.transaction).await?;
    }
    ok(session)
}

fn write_value(session: &mut Session, string: Option<StoredString>) {
    match string {
        Some(string) => session.pipeline.reply().bulk(string.value),
        None => session.pipeline.reply().null(),
    }
}

async fn get(session: &mut Session, args: Args<'_>) -> Outcome {
    if keys::visible_queue(session, &args[0]).await?.is_some() {
        return Err(Error::WRONG_TYPE);
    }
    let string = read(session, &args[0]).await?;
    write_value(session, string);
    Ok(())
}

async fn mget(session: &mut Session, args: Args<'_>) -> Outcome {
    let (mut strings, mut bytes) = (Vec::with_capacity(args.len()), 0);
    for key in args.iter() {
        let string: &Option<StoredString> = strings.push_mut(read(session, key).await?);
        bytes += string.as_ref().map_or(0, |string| string.value.len());
        Error::check_reply_size(bytes)?;
    }
    session.pipeline.reply().array(strings.len());
    strings.into_iter().for_each(|string| write_value(session, string));
    Ok(())
}

fn expiring(session: &Session, value: &[u8], ttl: Option<(&[u8], i64)>, command: &str) -> Result<StoredString, Error> {
    let invalid = || Error::because(format_args!("invalid expire time in '{command}' command"));
    let ms = |(word, unit): (&[u8], i64)| integer(word)?.checked_mul(unit).filter(|ms| *ms > 0).ok_or_else(invalid);
    let expires_at = ttl.map(ms).transpose()?.map(|ms| session.broker.now().plus(ms.unsigned_abs()));
    Ok(StoredString { value: Bytes::copy_from_slice(value), expires_at })
}

/// `SET key value [NX | XX] [EX seconds | PX ms]`
async fn set(session: &mut Session, args: Args<'_>) -> Outcome {
    let (mut options, mut must_exist, mut ttl) = (args.skip(2), None, None);
    while let Some(option) = options.get(0) {
        let unit = [("ex", 1000), ("px", 1)].into_iter().find(|(name, _)| is(option, name)).map(|(_, unit)| unit);
        let condition =
            [("nx", false), ("xx", true)].into_iter().find(|(name, _)| is(option, name)).map(|(_, exists)| exists);
        match (unit, condition, options.get(1)) {
            (Some(unit), _, Some(word)) if ttl.is_none() => (ttl, options) = (Some((word, unit)), options.skip(2)),
            (_, Some(exists), _) if must_exist != Some(!exists) => {
                (must_exist, options) = (Some(exists), options.skip(1))
            }
            _ if ["get", "keepttl", "exat", "pxat"].iter().any(|name| is(option, name)) => {
                return Err(Error::fixed("ERR SET takes only the options NX, XX, EX and PX"));
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let string = expiring(session, &args[1], ttl, "set")?;
    keys::make_way_for_string(session, &args[0]).await?;
    let Some(must_exist) = must_exist else { return overwrite(session, &args[0], string).await };
    let decide = |old: Option<StoredString>| {
        Ok(if old.is_some() == must_exist { (Edit::Write(Some(string.clone())), true) } else { (Edit::Keep, false) })
    };
    if !edit(session, &args[0], decide).await? {
        session.pipeline.reply().null();
        return Ok(());
    }
    ok(session)
}

/// `SETEX key seconds value`
async fn setex(session: &mut Session, args: Args<'_>) -> Outcome {
    let string = expiring(session, &args[2], Some((&args[1], 1000)), "setex")?;
    keys::make_way_for_string(session, &args[0]).await?;
    overwrite(session, &args[0], string).await
}

async fn add(session: &mut Session, args: Args<'_>, amount: Result<i64, Error>) -> Outcome {
    let amount = amount?;
    keys::make_way_for_string(session, &args[0]).await?;
    let decide = |old: Option<StoredString>| {
        let before = old.as_ref().map_or(Ok(0), |old| integer(&old.value))?;
        let sum = before.checked_add(amount).ok_or(Error::fixed("ERR increment or decrement would overflow"))?;
        Ok((
            Edit::Write(Some(StoredString {
                value: sum.to_string().into(),
                expires_at: old.and_then(|old| old.expires_at),
            })),
            sum,
        ))
    };
    let sum = edit(session, &args[0], decide).await?;
    session.pipeline.reply().integer(sum);
    Ok(())
}
