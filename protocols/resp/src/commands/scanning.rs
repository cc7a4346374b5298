//! Listing keys: `SCAN`, `KEYS` and `DBSIZE`.

use std::sync::Arc;

use bytes::Bytes;
use triq_core::{QueueInfo, string_position};

use super::keys::{queue_type, visible_queue};
use super::{Command, CommandResult, is, strings};
use crate::glob;
use crate::reply::Error;
use crate::request::{Args, number};
use crate::state::ConnectionState;

const PAGE_KEYS_MAX: usize = 1000;

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("scan", -2, |state, args| Box::pin(scan(state, args))),
    Command::alone("keys", 2, |state, args| Box::pin(keys(state, args))),
    Command::alone("dbsize", 1, |state, _| Box::pin(size(state))),
];

/// `SCAN cursor [MATCH pattern] [COUNT n] [TYPE type]`. Keys come in the order of their hashes, and a cursor is a hash.
async fn scan(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let from: u64 = number(&args[0]).ok_or(Error::fixed("ERR invalid cursor"))?;
    let (mut pattern, mut count, mut kind) = (&b"*"[..], 10, None);
    for (option, value) in args.skip(1).pairs() {
        match option {
            _ if is(option, "match") => pattern = value,
            _ if is(option, "type") => kind = Some(value),
            _ if is(option, "count") => count = strings::integer(value)?.min(PAGE_KEYS_MAX as i64),
            _ => return Err(Error::SYNTAX),
        }
    }
    if count < 1 || args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    let (names, next) = page(state, from, count as usize, pattern, kind).await?;
    let out = state.pipeline.reply();
    out.array(2);
    out.bulk(next.unwrap_or(0).to_string());
    out.array(names.len());
    names.iter().for_each(|name| out.bulk(name));
    Ok(())
}

/// `KEYS pattern`
async fn keys(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (mut all, mut cursor, mut bytes) = (Vec::new(), Some(0), 0);
    while let Some(from) = cursor {
        let (names, next) = page(state, from, PAGE_KEYS_MAX, &args[0], None).await?;
        bytes += names.iter().map(|name| size_of::<Bytes>() + name.len()).sum::<usize>();
        Error::check_reply_size(bytes)?;
        all.extend(names);
        cursor = next;
    }
    let out = state.pipeline.reply();
    out.array(all.len());
    all.iter().for_each(|name| out.bulk(name));
    Ok(())
}

async fn size(state: &mut ConnectionState) -> CommandResult {
    let (mut count, mut cursor) = (0, Some(0));
    while let Some(from) = cursor {
        let (names, next) = page(state, from, PAGE_KEYS_MAX, b"*", None).await?;
        (count, cursor) = (count + names.len() as u64, next);
    }
    state.pipeline.reply().count(count);
    Ok(())
}

/// Looks at `count` keys from a cursor on. Returns those of the pattern and type, and the next cursor.
async fn page(
    state: &mut ConnectionState,
    from: u64,
    count: usize,
    pattern: &[u8],
    kind: Option<&[u8]>,
) -> Result<(Vec<Bytes>, Option<u64>), Error> {
    let vhost = &state.client.identity().vhost;
    let (mut names, next) = state.broker.strings().names(vhost, from, count).await?;
    // The store has the strings in order, up to `next`. The queues in that stretch are merged in.
    let definitions = state.broker.definitions();
    let mut queues: Vec<(u64, &Arc<QueueInfo>)> = (definitions.queues().filter(|queue| queue.vhost == *vhost))
        .map(|queue| (string_position(queue.name.as_bytes()), queue))
        .filter(|(position, _)| *position >= from && next.is_none_or(|next| *position < next))
        .filter(|(_, queue)| state.broker.may_see(vhost, queue.name.as_bytes()))
        .collect();
    let positions = names.iter().map(|name| string_position(name)).chain(queues.iter().map(|(position, _)| *position));
    let next = cursor_after(positions.collect(), count).or(next);
    let in_page = |position| next.is_none_or(|next| position < next);
    names.retain(|name| in_page(string_position(name)) && kind.is_none_or(|kind| is(kind, "string")));
    // As in Redis, a group is no key, though commands may name it.
    queues.retain(|(_, queue)| queue.spec.group_of().is_none());
    queues.retain(|(position, queue)| in_page(*position) && kind.is_none_or(|kind| is(kind, queue_type(queue))));
    let queues: Vec<Arc<QueueInfo>> = queues.into_iter().map(|(_, queue)| queue.clone()).collect();
    drop(definitions);
    names.retain(|name| glob::matches(pattern, name));
    for queue in queues.into_iter().filter(|queue| glob::matches(pattern, queue.name.as_bytes())) {
        names.extend(visible_queue(state, queue.name.as_bytes()).await?.map(|queue| queue.name.clone().into()));
    }
    Ok((names, next))
}

/// The cursor that follows the lowest `count` positions, if there are more. Keys with equal positions stay together.
fn cursor_after(mut positions: Vec<u64>, count: usize) -> Option<u64> {
    (positions.len() > count).then(|| positions.select_nth_unstable(count - 1).1.checked_add(1))?
}
