//! Reading a stream, or a queue as one, and the ids and replies that all stream commands share.

use std::ops::RangeInclusive;

use triq_core::{Delivery, MessageId, QueueInfo, TAKE_MAX};

use super::{Command, CommandResult, claiming, is, keys, mq, strings, taking};
use crate::fields;
use crate::reply::{Error, Writer};
use crate::request::{Args, number};
use crate::state::{ConnectionState, Deadline};

pub(super) const BAD_ID: Error = Error::fixed("ERR Invalid stream ID specified as stream command argument");
pub(super) const KEY_GONE: Error = Error::fixed("UNBLOCKED the stream key no longer exists");
const STREAMS_MAX: usize = 1024;

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("xlen", 2, |state, args| Box::pin(length(state, args))),
    Command::alone("xrange", -4, |state, args| Box::pin(range(state, args, false))),
    Command::alone("xrevrange", -4, |state, args| Box::pin(range(state, args, true))),
    Command::alone("xread", -4, |state, args| Box::pin(read(state, args))),
];

/// `ms-seq`, or `ms` alone with the given sequence. Parts that are larger than any queue gives out count as the largest.
/// Also returns whether the id is exactly as written.
pub(super) fn parse_id(word: &[u8], sequence: u64) -> Result<(MessageId, bool), Error> {
    let mut halves = word.splitn(2, |byte| *byte == b'-').map(number::<u64>);
    let (ms, sequence) =
        (halves.next().flatten().ok_or(BAD_ID)?, halves.next().map_or(Some(sequence), |half| half).ok_or(BAD_ID)?);
    let exact = MessageId::new(ms, sequence);
    Ok((exact.or(MessageId::new(ms, MessageId::MAX.sequence())).unwrap_or(MessageId::MAX), exact.is_some()))
}

pub(super) fn id(word: &[u8]) -> Result<MessageId, Error> {
    Ok(parse_id(word, 0)?.0)
}

/// Parses entry ids, and leaves out those that no queue could have given out.
pub(super) fn ids(words: Args<'_>) -> Result<Vec<MessageId>, Error> {
    words.iter().filter_map(|word| parse_id(word, 0).map(|(id, exact)| exact.then_some(id)).transpose()).collect()
}

pub(super) fn range_start(word: &[u8]) -> Result<MessageId, Error> {
    match word {
        b"-" => Ok(MessageId::MIN),
        b"+" => Ok(MessageId::MAX),
        [b'(', after @ ..] => Ok(id(after)?.next()),
        _ => parse_id(word, 0).map(|(id, exact)| if exact { id } else { id.next() }),
    }
}

pub(super) fn id_range(start: &[u8], end: &[u8]) -> Result<RangeInclusive<MessageId>, Error> {
    let end = match end {
        b"-" => MessageId::MIN,
        b"+" => MessageId::MAX,
        [b'(', before @ ..] => parse_id(before, u64::MAX).map(|(id, exact)| if exact { id.previous() } else { id })?,
        _ => parse_id(end, u64::MAX)?.0,
    };
    Ok(range_start(start)?..=end)
}

pub(super) fn reply_bytes<'a>(entries: impl IntoIterator<Item = &'a Delivery>) -> usize {
    entries.into_iter().map(|entry| 128 + entry.message.size()).sum()
}

pub(super) fn write_entries(out: &mut Writer, entries: &[Delivery]) {
    out.array(entries.len());
    entries.iter().for_each(|entry| fields::write_entry(out, entry));
}

/// Starts the reply of `XREAD` or `XREADGROUP`. Each stream is then [`begin_stream`] and its entries.
pub(super) fn begin_streams(out: &mut Writer, count: usize) {
    match (count, out.resp3) {
        (0, _) => out.null_array(),
        (count, true) => out.map(count),
        (count, false) => out.array(count),
    }
}

pub(super) fn begin_stream(out: &mut Writer, key: &[u8]) {
    if !out.resp3 {
        out.array(2);
    }
    out.bulk(key);
}

async fn length(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let length = match keys::queue_to_read(state, &args[0]).await? {
        Some(queue) => keys::or_empty(state.broker.queues().inspect(queue.id).await)?.total().count,
        None => 0,
    };
    state.pipeline.reply().count(length);
    Ok(())
}

pub(super) async fn entries(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    ids: RangeInclusive<MessageId>,
    max: u64,
) -> Result<Vec<Delivery>, Error> {
    let (mut all, mut from, mut bytes) = (Vec::<Delivery>::new(), *ids.start(), 0);
    while (all.len() as u64) < max && from <= *ids.end() {
        let wanted = (max - all.len() as u64).min(TAKE_MAX.into()) as u32;
        // A read to the end of a stream is a replay, which must not take the memory and turns of the stream's owner.
        let page = if queue.spec.is_stream() && *ids.end() == MessageId::MAX {
            let read = keys::or_empty(state.broker.streams().read(queue.id, from, wanted).await)?;
            read.into_iter().map(|message| message.delivery).collect()
        } else {
            keys::or_empty(state.broker.queues().peek(queue.id, from..=*ids.end(), wanted).await)?
        };
        let Some(last) = page.last() else { break };
        let is_last = last.id == MessageId::MAX;
        from = last.id.next();
        bytes += reply_bytes(&page);
        Error::check_reply_size(bytes)?;
        all.extend(page);
        if is_last {
            break;
        }
    }
    Ok(all)
}

/// As [`entries`], from the other end: the newest comes first.
pub(super) async fn newest_entries(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    mut ids: RangeInclusive<MessageId>,
    max: u64,
) -> Result<Vec<Delivery>, Error> {
    let (mut all, mut bytes) = (Vec::<Delivery>::new(), 0);
    while (all.len() as u64) < max && !ids.is_empty() {
        let wanted = (max - all.len() as u64).min(TAKE_MAX.into()) as u32;
        let page = keys::or_empty(state.broker.queues().peek_newest(queue.id, ids.clone(), wanted, false).await)?;
        let Some(oldest) = page.first() else { break };
        ids = *ids.start()..=oldest.id.previous();
        bytes += reply_bytes(&page);
        Error::check_reply_size(bytes)?;
        all.extend(page.into_iter().rev());
    }
    Ok(all)
}

/// `XRANGE key start end [COUNT n]` and `XREVRANGE key end start [COUNT n]`
async fn range(state: &mut ConnectionState, args: Args<'_>, is_reversed: bool) -> CommandResult {
    let ids = if is_reversed { id_range(&args[2], &args[1]) } else { id_range(&args[1], &args[2]) }?;
    let max = match args.len() {
        3 => u64::MAX,
        5 if is(&args[3], "count") => strings::integer(&args[4])?.max(0).unsigned_abs(),
        _ => return Err(Error::SYNTAX),
    };
    let found = match keys::queue_to_read(state, &args[0]).await? {
        Some(_) if max == 0 => None,
        Some(queue) if is_reversed => Some(newest_entries(state, &queue, ids, max).await?),
        Some(queue) => Some(entries(state, &queue, ids, max).await?),
        None => Some(Vec::new()),
    };
    match found {
        Some(found) => write_entries(state.pipeline.reply(), &found),
        None => state.pipeline.reply().null_array(),
    }
    Ok(())
}

/// The options of `XREAD` and `XREADGROUP`.
pub(super) struct Reading<'a> {
    pub max: u64,
    pub until: Option<Deadline>,
    pub no_ack: bool,
    /// Entries that have been pending for this long are taken over before new ones are read.
    pub claim_ms: Option<u64>,
    /// Each key with the id to read after.
    pub streams: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Reading<'a> {
    pub(super) fn parse(mut words: Args<'a>, command: &str, new_entries: char) -> Result<Self, Error> {
        let mut reading = Self { max: u64::MAX, until: None, no_ack: false, claim_ms: None, streams: Vec::new() };
        loop {
            match (words.get(0).ok_or(Error::SYNTAX)?, words.get(1).ok_or(Error::SYNTAX)?) {
                (option, _) if is(option, "streams") => break,
                (option, _) if is(option, "noack") && command == "xreadgroup" => {
                    (reading.no_ack, words) = (true, words.skip(1))
                }
                (option, value) if is(option, "count") => {
                    (reading.max, words) = (
                        u64::try_from(strings::integer(value)?).ok().filter(|max| *max > 0).unwrap_or(u64::MAX),
                        words.skip(2),
                    );
                }
                (option, value) if is(option, "claim") && command == "xreadgroup" => {
                    (reading.claim_ms, words) = (Some(claiming::idle_ms(value, "XREADGROUP")?), words.skip(2))
                }
                (option, value) if is(option, "block") => {
                    (reading.until, words) = (Some(mq::deadline(value)?), words.skip(2))
                }
                _ => return Err(Error::SYNTAX),
            }
        }
        let words = words.skip(1);
        if words.len() > 2 * STREAMS_MAX {
            return Err(Error::fixed("ERR a command can wait on at most 1024 keys"));
        } else if !words.len().is_multiple_of(2) {
            let problem = format!("for each stream key an ID or '{new_entries}' must be specified.");
            return Err(Error::because(format_args!("Unbalanced '{command}' list of streams: {problem}")));
        }
        reading.streams = words.iter().zip(words.skip(words.len() / 2).iter()).collect();
        Ok(reading)
    }
}

/// `XREAD [COUNT n] [BLOCK ms] STREAMS key … id …`
async fn read(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let reading = Reading::parse(args, "xread", '$')?;
    let (mut starts, mut logs) = (Vec::new(), Vec::new());
    state.streams_read.clear();
    for (key, after) in &reading.streams {
        let queue = keys::queue_to_read(state, key).await?;
        state.streams_read.extend(queue.as_ref().map(|queue| queue.id));
        logs.extend(queue.as_ref().filter(|queue| queue.spec.is_stream()).map(|stream| stream.id));
        let last = match (queue, *after) {
            (Some(queue), b"$") => taking::last_id(state, &queue).await?,
            (Some(queue), b"+") => {
                let newest = newest_entries(state, &queue, MessageId::MIN..=MessageId::MAX, 1).await?.pop();
                newest.map_or(MessageId::MIN, |newest| newest.id.previous())
            }
            (None, b"$" | b"+") => MessageId::MIN,
            (_, after) => id(after)?,
        };
        starts.push((*key, last.next()));
    }
    let (mut found, mut bytes) = (Vec::new(), 0);
    loop {
        let mut watch = state.watch(starts.iter().map(|(key, _)| *key));
        for (key, from) in &starts {
            let Some(queue) = state.queue(key) else { continue };
            if reading.until.is_some() && found.is_empty() {
                watch.arrivals.push((queue.id, taking::last_id(state, &queue).await?.max(from.previous())));
            }
            let entries = entries(state, &queue, *from..=MessageId::MAX, reading.max).await?;
            bytes += reply_bytes(&entries);
            Error::check_reply_size(bytes)?;
            found.extend((!entries.is_empty()).then_some((*key, entries)));
        }
        match reading.until.filter(|until| found.is_empty() && taking::should_go_on(state, *until)) {
            Some(until) => taking::wait_for(state, watch, until).await?,
            None => break,
        }
        if logs.iter().any(|stream| state.broker.queues().by_id(*stream).is_none()) {
            return Err(KEY_GONE);
        }
    }
    let out = state.pipeline.reply();
    begin_streams(out, found.len());
    for (key, entries) in found {
        begin_stream(out, key);
        write_entries(out, &entries);
    }
    Ok(())
}
