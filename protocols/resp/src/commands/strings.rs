//! Strings: small durable values that can be written in the same transaction as messages.

use bytes::Bytes;
use triq_core::{StoredString, StringTransaction, TransactionError};

use super::{Command, CommandResult, is, keys, ok, unsaved};
use crate::reply::Error;
use crate::request::{Args, number};
use crate::state::ConnectionState;

/// Each retry means that another client's write got in, so this is how many can race for one key.
pub(super) const TRIES: usize = 1000;

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("get", 2, |state, args| Box::pin(get(state, args))),
    Command::alone("mget", -2, |state, args| Box::pin(mget(state, args))),
    Command::alone("set", -3, |state, args| Box::pin(set(state, args))).joining_txn(),
    Command::alone("setex", 4, |state, args| Box::pin(set_expiring(state, args, 1000, "setex"))).joining_txn(),
    Command::alone("psetex", 4, |state, args| Box::pin(set_expiring(state, args, 1, "psetex"))).joining_txn(),
    Command::alone("setnx", 3, |state, args| Box::pin(set_if_absent(state, args))).joining_txn(),
    Command::alone("mset", -3, |state, args| Box::pin(set_many(state, args))).joining_txn(),
    Command::alone("getdel", 2, |state, args| Box::pin(get_and_delete(state, args))).joining_txn(),
    Command::alone("incr", 2, |state, args| Box::pin(add(state, args, Ok(1)))).joining_txn(),
    Command::alone("decr", 2, |state, args| Box::pin(add(state, args, Ok(-1)))).joining_txn(),
    Command::alone("incrby", 3, |state, args| Box::pin(add(state, args, integer(&args[1])))).joining_txn(),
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
pub(super) async fn read(state: &mut ConnectionState, key: &[u8]) -> Result<Option<StoredString>, Error> {
    let vhost = &state.client.identity().vhost;
    match &mut state.txn {
        Some(txn) if txn.guards_reads => Ok(state.broker.strings().get_in(&mut txn.writes, vhost, key).await?),
        Some(txn) if let Some(seen) = txn.writes.seen(vhost, key) => Ok(seen),
        _ => Ok(state.broker.strings().get(vhost, key).await?),
    }
}

/// Reads a string and changes it, with no other write between. Inside `TXN`, such a write fails the commit instead.
pub(super) async fn edit<T>(
    state: &mut ConnectionState,
    key: &[u8],
    decide: impl Fn(Option<StoredString>) -> Result<(Edit, T), Error>,
) -> Result<T, Error> {
    let (broker, vhost) = (&state.broker, &state.client.identity().vhost);
    for _ in 0..TRIES {
        let mut own = StringTransaction::default();
        let writes = state.txn.as_mut().map_or(&mut own, |txn| &mut txn.writes);
        let (edit, result) = decide(broker.strings().get_in(writes, vhost, key).await?)?;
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

/// Outside a transaction, it shares a commit with the `SET`s around it.
async fn overwrite_one(state: &mut ConnectionState, key: &[u8], string: StoredString) -> CommandResult {
    if state.txn.is_some() || state.multi.is_running() {
        return overwrite(state, [(key, string)]).await;
    }
    unsaved::add(state, key, string).await;
    Ok(())
}

/// Sets all the strings in one commit.
async fn overwrite<'k>(
    state: &mut ConnectionState,
    strings: impl IntoIterator<Item = (&'k [u8], StoredString)>,
) -> CommandResult {
    let mut own = StringTransaction::default();
    let writes = state.txn.as_mut().map_or(&mut own, |txn| &mut txn.writes);
    strings
        .into_iter()
        .try_for_each(|(key, string)| writes.write(&state.client.identity().vhost, key, Some(string)))?;
    if !own.transaction.is_empty() {
        state.broker.commit(own.transaction).await?;
    }
    ok(state)
}

fn write_value(state: &mut ConnectionState, string: Option<StoredString>) {
    match string {
        Some(string) => state.pipeline.reply().bulk(string.value),
        None => state.pipeline.reply().null(),
    }
}

async fn get(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if keys::visible_queue(state, &args[0]).await?.is_some() {
        return Err(Error::WRONG_TYPE);
    }
    let string = read(state, &args[0]).await?;
    write_value(state, string);
    Ok(())
}

async fn get_and_delete(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if keys::visible_queue(state, &args[0]).await?.is_some() {
        return Err(Error::WRONG_TYPE);
    }
    let string = edit(state, &args[0], |old| Ok((old.as_ref().map_or(Edit::Keep, |_| Edit::Write(None)), old))).await?;
    write_value(state, string);
    Ok(())
}

async fn mget(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (mut strings, mut bytes) = (Vec::with_capacity(args.len()), 0);
    for key in args.iter() {
        let string: &Option<StoredString> = strings.push_mut(read(state, key).await?);
        bytes += string.as_ref().map_or(0, |string| string.value.len());
        Error::check_reply_size(bytes)?;
    }
    state.pipeline.reply().array(strings.len());
    strings.into_iter().for_each(|string| write_value(state, string));
    Ok(())
}

fn expiring(
    state: &ConnectionState,
    value: &[u8],
    ttl: Option<(&[u8], i64)>,
    command: &str,
) -> Result<StoredString, Error> {
    let invalid = || Error::because(format_args!("invalid expire time in '{command}' command"));
    let ms = |(word, unit): (&[u8], i64)| integer(word)?.checked_mul(unit).filter(|ms| *ms > 0).ok_or_else(invalid);
    let expires_at = ttl.map(ms).transpose()?.map(|ms| state.broker.now().plus(ms.unsigned_abs()));
    Ok(StoredString { value: Bytes::copy_from_slice(value), expires_at })
}

/// `SET key value [NX | XX] [EX seconds | PX ms | KEEPTTL]`
async fn set(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (mut options, mut must_exist, mut ttl, mut keeps_ttl) = (args.skip(2), None, None, false);
    while let Some(option) = options.get(0) {
        let unit = [("ex", 1000), ("px", 1)].into_iter().find(|(name, _)| is(option, name)).map(|(_, unit)| unit);
        let condition =
            [("nx", false), ("xx", true)].into_iter().find(|(name, _)| is(option, name)).map(|(_, exists)| exists);
        match (unit, condition, options.get(1)) {
            (Some(unit), _, Some(word)) if ttl.is_none() && !keeps_ttl => {
                (ttl, options) = (Some((word, unit)), options.skip(2));
            }
            (_, Some(exists), _) if must_exist != Some(!exists) => {
                (must_exist, options) = (Some(exists), options.skip(1))
            }
            _ if is(option, "keepttl") && ttl.is_none() => (keeps_ttl, options) = (true, options.skip(1)),
            _ if ["get", "exat", "pxat"].iter().any(|name| is(option, name)) => {
                return Err(Error::fixed("ERR SET takes only the options NX, XX, EX, PX and KEEPTTL"));
            }
            _ => return Err(Error::SYNTAX),
        }
    }
    let string = expiring(state, &args[1], ttl, "set")?;
    keys::make_way_for_string(state, &args[0]).await?;
    if must_exist.is_none() && !keeps_ttl {
        return overwrite_one(state, &args[0], string).await;
    }
    unsaved::save(state).await;
    let decide = |old: Option<StoredString>| {
        if must_exist.is_some_and(|must_exist| old.is_some() != must_exist) {
            return Ok((Edit::Keep, false));
        }
        let expires_at = if keeps_ttl { old.and_then(|old| old.expires_at) } else { string.expires_at };
        Ok((Edit::Write(Some(StoredString { expires_at, ..string.clone() })), true))
    };
    if !edit(state, &args[0], decide).await? {
        state.pipeline.reply().null();
        return Ok(());
    }
    ok(state)
}

/// `SETEX key seconds value` and `PSETEX key ms value`
async fn set_expiring(state: &mut ConnectionState, args: Args<'_>, unit: i64, command: &str) -> CommandResult {
    let string = expiring(state, &args[2], Some((&args[1], unit)), command)?;
    keys::make_way_for_string(state, &args[0]).await?;
    overwrite_one(state, &args[0], string).await
}

fn lasting(value: &[u8]) -> StoredString {
    StoredString { value: Bytes::copy_from_slice(value), expires_at: None }
}

/// `SETNX key value`
async fn set_if_absent(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let mut count = 0;
    if keys::visible_queue(state, &args[0]).await?.is_none() {
        keys::make_way_for_string(state, &args[0]).await?;
        let new = || (Edit::Write(Some(lasting(&args[1]))), 1);
        count = edit(state, &args[0], |old| Ok(old.map_or_else(new, |_| (Edit::Keep, 0)))).await?;
    }
    state.pipeline.reply().count(count);
    Ok(())
}

/// `MSET key value [key value …]`
async fn set_many(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if !args.len().is_multiple_of(2) {
        return Err(Error::arity("mset"));
    }
    for (key, _) in args.pairs() {
        keys::make_way_for_string(state, key).await?;
    }
    overwrite(state, args.pairs().map(|(key, value)| (key, lasting(value))).collect::<Vec<_>>()).await
}

async fn add(state: &mut ConnectionState, args: Args<'_>, amount: Result<i64, Error>) -> CommandResult {
    let amount = amount?;
    keys::make_way_for_string(state, &args[0]).await?;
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
    let sum = edit(state, &args[0], decide).await?;
    state.pipeline.reply().integer(sum);
    Ok(())
}
