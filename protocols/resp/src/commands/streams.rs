//! A queue as a stream: adding, reading and deleting entries. `groups` has the consumer group.

use std::ops::RangeInclusive;
use std::sync::Arc;

use triq_core::{Delivery, MessageId, QueueInfo, QueueSpec, TAKE_MAX};

use super::{Command, CommandResult, is, keys, mq, strings, taking};
use crate::fields;
use crate::reply::{Error, Writer};
use crate::request::{Args, number};
use crate::state::{ConnectionState, Deadline};

pub(super) const BAD_ID: Error = Error::fixed("ERR Invalid stream ID specified as stream command argument");
const STREAMS_MAX: usize = 1024;

pub(super) const COMMANDS: &[Command] = &[
    Command::in_turn("xadd", -5, |state, args| Box::pin(add(state, args))),
    Command::alone("xlen", 2, |state, args| Box::pin(length(state, args))),
    Command::alone("xrange", -4, |state, args| Box::pin(range(state, args))),
    Command::alone("xread", -4, |state, args| Box::pin(read(state, args))),
    Command::alone("xdel", -3, |state, args| Box::pin(delete(state, args))),
    Command::alone("xtrim", -4, |state, args| Box::pin(trim(state, args))),
];

/// `ms-seq`, or `ms` alone with the given sequence. Parts that are larger than any queue gives out count as the largest.
fn parse_id(word: &[u8], sequence: u64) -> Result<(MessageId, bool), Error> {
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

pub(super) fn reply_bytes(entries: &[Delivery]) -> usize {
    entries.iter().map(|entry| 128 + entry.message.size()).sum()
}

pub(super) fn write_entries(out: &mut Writer, entries: &[Delivery]) {
    out.array(entries.len());
    entries.iter().for_each(|entry| fields::write_entry(out, entry));
}

/// The reply of `XREAD` and `XREADGROUP`.
pub(super) fn write_streams(out: &mut Writer, streams: &[(Arc<QueueInfo>, Vec<Delivery>)]) {
    match (streams.len(), out.resp3) {
        (0, _) => out.null_array(),
        (count, true) => out.map(count),
        (count, false) => out.array(count),
    }
    for (queue, entries) in streams {
        if !out.resp3 {
            out.array(2);
        }
        out.bulk(&queue.name);
        write_entries(out, entries);
    }
}

/// `MAXLEN | MINID [= | ~] threshold [LIMIT n]` at the start of the words: how many to keep, the lowest id to keep, and
/// the words after. Trimming is always exact, which `~` allows.
fn parse_trim(words: Args<'_>) -> Result<Option<(u64, MessageId, Args<'_>)>, Error> {
    let Some(strategy) = words.get(0).filter(|word| is(word, "maxlen") || is(word, "minid")) else { return Ok(None) };
    let words = words.skip(1 + usize::from(matches!(words.get(1), Some(b"=" | b"~"))));
    let threshold = words.get(0).ok_or(Error::SYNTAX)?;
    let rest = words.skip(if words.get(1).is_some_and(|word| is(word, "limit")) { 3 } else { 1 });
    if is(strategy, "minid") {
        return Ok(Some((u64::MAX, id(threshold)?, rest)));
    }
    let keep = u64::try_from(strings::integer(threshold)?)
        .map_err(|_| Error::fixed("ERR The MAXLEN argument must be >= 0."))?;
    Ok(Some((keep, MessageId::MIN, rest)))
}

/// An entry that is about to be added.
pub(super) struct Adding<'a> {
    pub queue: Arc<QueueInfo>,
    pub fields: Args<'a>,
    /// How many entries to keep afterwards, and the lowest id to keep.
    pub trim: Option<(u64, MessageId)>,
}

/// `XADD key [NOMKSTREAM] [MAXLEN | MINID …] * field value …`
async fn add(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let Some(Adding { queue, fields, trim }) = prepare_add(state, args).await? else { return Ok(()) };
    mq::push_fields(state, &queue.name, fields)?;
    if let Some((keep, below)) = trim {
        state.pipeline.ignore(state.client.trim(queue.id, keep, below));
    }
    Ok(())
}

/// Checks an `XADD`, and makes its queue. With `None`, there is nothing to add and it has been answered.
pub(super) async fn prepare_add<'a>(state: &mut ConnectionState, args: Args<'a>) -> Result<Option<Adding<'a>>, Error> {
    let may_make = !is(&args[1], "nomkstream");
    let options = args.skip(if may_make { 1 } else { 2 });
    let trim = parse_trim(options)?;
    let words = trim.map_or(options, |(.., rest)| rest);
    if words.len() < 3 || words.len().is_multiple_of(2) {
        return Err(Error::arity("xadd"));
    } else if words[0] != *b"*" {
        id(words[0].strip_suffix(b"-*").unwrap_or(&words[0]))?;
        return Err(Error::fixed("ERR a queue gives out its own ids: use *"));
    }
    let queue = match state.queue(&args[0]) {
        Some(queue) => queue,
        None if may_make => keys::queue_to_write(state, &args[0], QueueSpec::default()).await?,
        None => {
            keys::queue_to_read(state, &args[0]).await?;
            state.pipeline.reply().null();
            return Ok(None);
        }
    };
    if trim.is_some() {
        // Nobody waits for the trim's answer, so its refusal would go unseen.
        state.broker.check_queue(triq_core::Right::Read, queue.id)?;
    }
    Ok(Some(Adding { queue, fields: words.skip(1), trim: trim.map(|(keep, below, _)| (keep, below)) }))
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
        let page = keys::or_empty(state.broker.queues().peek(queue.id, from..=*ids.end(), wanted).await)?;
        let Some(last) = page.last() else { break };
        from = last.id.next();
        bytes += reply_bytes(&page);
        Error::check_reply_size(bytes)?;
        all.extend(page);
    }
    Ok(all)
}

/// `XRANGE key start end [COUNT n]`
async fn range(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let ids = id_range(&args[1], &args[2])?;
    let max = match args.len() {
        3 => u64::MAX,
        5 if is(&args[3], "count") => strings::integer(&args[4])?.max(0).unsigned_abs(),
        _ => return Err(Error::SYNTAX),
    };
    let found = match keys::queue_to_read(state, &args[0]).await? {
        Some(_) if max == 0 => None,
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
    /// Each key with the id to read after.
    pub streams: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Reading<'a> {
    pub(super) fn parse(mut words: Args<'a>, command: &str, new_entries: char) -> Result<Self, Error> {
        let mut reading = Self { max: u64::MAX, until: None, no_ack: false, streams: Vec::new() };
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
    let mut starts = Vec::new();
    for (key, after) in &reading.streams {
        let last = match (keys::queue_to_read(state, key).await?, *after) {
            (Some(queue), b"$") => taking::last_id(state, &queue).await?,
            (None, b"$") => MessageId::MIN,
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
            found.extend((!entries.is_empty()).then_some((queue, entries)));
        }
        match reading.until.filter(|until| found.is_empty() && taking::should_go_on(state, *until)) {
            Some(until) => taking::wait_for(state, watch, until).await?,
            None => break,
        }
    }
    write_streams(state.pipeline.reply(), &found);
    Ok(())
}

/// `XDEL key id …`
async fn delete(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let deleted = match keys::queue_to_read(state, &args[0]).await? {
        Some(queue) => keys::or_empty(state.broker.queues().delete_messages(queue.id, ids(args.skip(1))?).await)?,
        None => 0,
    };
    state.pipeline.reply().count(deleted);
    Ok(())
}

/// `XTRIM key MAXLEN | MINID …`
async fn trim(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (keep, below, _) = parse_trim(args.skip(1))?.filter(|(.., rest)| rest.len() == 0).ok_or(Error::SYNTAX)?;
    let trimmed = match keys::queue_to_read(state, &args[0]).await? {
        Some(queue) => keys::or_empty(state.broker.queues().trim(queue.id, keep, below).await)?,
        None => 0,
    };
    state.pipeline.reply().count(trimmed);
    Ok(())
}
