//! A stream's one consumer group. Its pending entries are the queue's claims, and an acknowledged entry is gone.

use std::sync::Arc;

use triq_core::{
    Answer, CLAIMANT_BYTES_MAX, Claim, ClaimFilter, Delivery, Hold, MessageId, QueueInfo, QueueSpec, Reclaim,
    Settlement, TAKE_MAX, Take,
};

use super::streams::{self, Reading};
use super::taking::Taken;
use super::{Command, CommandResult, is, keys, mq, ok, pending, strings, taking};
use crate::reply::{Error, Writer, echo};
use crate::request::Args;
use crate::state::{ConnectionState, Deadline};

/// As in Redis, a group's claim stays until someone settles it or takes it over.
const NEVER_LAPSES: Option<u64> = Some(u64::MAX);

pub(super) const COMMANDS: &[Command] = &[
    Command::in_turn("xreadgroup", -7, |state, args| Box::pin(read(state, args))),
    Command::in_turn("xack", -4, |state, args| Box::pin(acknowledge(state, args))),
    Command::group(
        "xgroup",
        &[
            Command::alone("create", -5, |state, args| Box::pin(create(state, args))),
            Command::alone("destroy", 4, |state, args| Box::pin(destroy(state, args))),
            Command::alone("delconsumer", 5, |state, args| Box::pin(delete_consumer(state, args))),
        ],
    ),
    Command::alone("xclaim", -6, |state, args| Box::pin(claim(state, args))),
    Command::alone("xautoclaim", -6, |state, args| Box::pin(auto_claim(state, args))),
];

fn has_group(queue: &QueueInfo, group: &[u8]) -> bool {
    queue.spec.group().is_some_and(|own| own.as_bytes() == group)
}

/// `context` ends the error's text.
pub(super) async fn queue_of_group(
    state: &mut ConnectionState,
    key: &[u8],
    group: &[u8],
    context: &str,
) -> Result<Arc<QueueInfo>, Error> {
    let missing =
        || Error(format!("NOGROUP No such key '{}' or consumer group '{}'{context}", echo(key), echo(group)).into());
    keys::queue_to_read(state, key).await?.filter(|queue| has_group(queue, group)).ok_or_else(missing)
}

pub(super) fn consumer_name(word: &[u8]) -> Result<Arc<str>, Error> {
    let name = str::from_utf8(word).ok().filter(|name| name.len() <= CLAIMANT_BYTES_MAX);
    name.map(Arc::from).ok_or(Error::fixed("ERR a consumer's name must be UTF-8, and at most 64 bytes"))
}

fn needs_key() -> Error {
    let advice =
        "Note that for CREATE you may want to use the MKSTREAM option to create an empty stream automatically.";
    Error::because(format_args!("The XGROUP subcommand requires the key to exist. {advice}"))
}

/// `XGROUP CREATE key group id [MKSTREAM]`
async fn create(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let group =
        str::from_utf8(&args[1]).ok().filter(|name| name.len() <= 255).ok_or(Error::fixed("ERR invalid group name"))?;
    let after = if args[2] == *b"$" { MessageId::MAX } else { streams::id(&args[2])? };
    let queue = match (keys::queue_to_read(state, &args[0]).await?, args.get(3)) {
        (_, Some(option)) if !is(option, "mkstream") || args.len() > 4 => return Err(Error::SYNTAX),
        (Some(queue), _) => queue,
        (None, Some(_)) => keys::queue_to_write(state, &args[0], QueueSpec::default()).await?,
        (None, None) => return Err(needs_key()),
    };
    state.broker.queues().create_group(&queue, group, after).await?;
    ok(state)
}

/// `XGROUP DESTROY key group`. What was pending becomes ready again.
async fn destroy(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let queue = keys::queue_to_read(state, &args[0]).await?.filter(|queue| has_group(queue, &args[1]));
    let group = queue.as_ref().and_then(|queue| Some((queue, queue.spec.group()?)));
    let mut was_removed = false;
    if let Some((queue, group)) = group
        && state.broker.queues().remove_group(queue, group).await?
    {
        was_removed = true;
        release_claims(state, queue, None).await?;
    }
    state.pipeline.reply().count(was_removed.into());
    Ok(())
}

/// `XGROUP DELCONSUMER key group consumer`. What it had pending becomes ready again.
async fn delete_consumer(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let queue = keys::queue_to_read(state, &args[0]).await?.ok_or_else(needs_key)?;
    if !has_group(&queue, &args[1]) {
        let (group, key) = (echo(&args[1]), echo(&args[0]));
        return Err(Error(format!("NOGROUP No such consumer group '{group}' for key name '{key}'").into()));
    }
    let released = release_claims(state, &queue, Some(consumer_name(&args[2])?)).await?;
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

/// Waits for new entries in any of the streams, for as long as each of them has the group.
async fn wait_for_entries(
    state: &mut ConnectionState,
    queues: &[Arc<QueueInfo>],
    group: &[u8],
    take: &Take,
    until: Deadline,
) -> Result<Option<Taken>, Error> {
    let check = |state: &ConnectionState| {
        queues.iter().try_for_each(|queue| match state.broker.queues().by_id(queue.id) {
            None => Err(Error::fixed("UNBLOCKED the stream key no longer exists")),
            Some(queue) if has_group(&queue, group) => Ok(()),
            Some(_) => Err(Error::fixed("NOGROUP the consumer group this client was blocked on no longer exists")),
        })
    };
    loop {
        let watch = state.watch(queues.iter().map(|queue| queue.name.as_bytes()));
        check(state)?;
        let taken = taking::take_first(state, queues, take, until, Some(watch)).await?;
        if let Err(error) = check(state) {
            if let Some((place, entries)) = taken {
                state.settle_without_reply(queues[place].id, &Answer::Messages(entries, 0), Settlement::Unsent);
            }
            return Err(error);
        }
        if taken.is_some() || !taking::should_go_on(state, until) {
            return Ok(taken);
        }
    }
}

/// `XREADGROUP GROUP group consumer [COUNT n] [BLOCK ms] [NOACK] STREAMS key … id …`
async fn read(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if !is(&args[0], "group") {
        return Err(Error::SYNTAX);
    }
    let (consumer, reading) = (consumer_name(&args[2])?, Reading::parse(args.skip(3), "xreadgroup", '>')?);
    let max = reading.max.min(TAKE_MAX.into()) as u32;
    let timeout_ms = NEVER_LAPSES.filter(|_| !reading.no_ack);
    let take = Take { max, hold: Hold::Claim { timeout_ms, claimant: Some(consumer.clone()) }, wait: false };
    let mut streams = Vec::new();
    for (key, after) in &reading.streams {
        let queue = queue_of_group(state, key, &args[1], " in XREADGROUP with GROUP option").await?;
        streams.push((queue, (*after != b">").then(|| streams::id(after)).transpose()?));
    }
    let (mut found, mut new, mut bytes) = (Vec::new(), Vec::new(), 0);
    for (queue, after) in &streams {
        let entries = match after {
            Some(after) => read_pending(state, queue, &consumer, after.next(), max).await?,
            // With only one stream, the blocking read below takes these entries too.
            None if reading.until.is_some() && streams.len() == 1 => Vec::new(),
            None => taking::take_now(state, queue, &take).await?,
        };
        bytes += streams::reply_bytes(&entries);
        new.extend((after.is_none() && !entries.is_empty()).then_some(found.len()));
        found.extend((after.is_some() || !entries.is_empty()).then(|| (queue.clone(), entries)));
        // What is claimed must be answered, so the other streams are left for the next call.
        if Error::check_reply_size(bytes).is_err() {
            break;
        }
    }
    if let Some(until) = reading.until.filter(|_| found.is_empty()) {
        let mut queues: Vec<Arc<QueueInfo>> = streams.into_iter().map(|(queue, _)| queue).collect();
        if let Some((place, entries)) = wait_for_entries(state, &queues, &args[1], &take, until).await? {
            new.push(found.len());
            found.push((queues.swap_remove(place), entries));
        }
    }
    // NOACK entries are acknowledged only now, since an error on a later stream would have kept them from the client.
    for (queue, entries) in new.into_iter().filter(|_| reading.no_ack).map(|place| &found[place]) {
        state.settle_without_reply(queue.id, &Answer::Messages(entries.clone(), 0), Settlement::Ack);
    }
    streams::write_streams(state.pipeline.reply(), &found);
    Ok(())
}

/// Reading one's own pending entries delivers them again.
async fn read_pending(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    consumer: &Arc<str>,
    from: MessageId,
    max: u32,
) -> Result<Vec<Delivery>, Error> {
    state.client.flush().await;
    let filter = ClaimFilter { ids: from..=MessageId::MAX, max, claimant: Some(consumer.clone()), idle_ms: 0 };
    let claims = state.broker.queues().claims(queue.id, filter).await?;
    reclaim(state, queue, ids_of(&claims), 0, consumer.clone(), false).await
}

fn ids_of(claims: &[Claim]) -> Vec<MessageId> {
    claims.iter().map(|claim| claim.id).collect()
}

async fn reclaim(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    ids: Vec<MessageId>,
    idle_ms: u64,
    claimant: Arc<str>,
    just_ids: bool,
) -> Result<Vec<Delivery>, Error> {
    let reclaim = Reclaim { ids, idle_ms, claimant, timeout_ms: NEVER_LAPSES, spends_attempt: !just_ids };
    Ok(state.broker.queues().reclaim(queue.id, reclaim).await?)
}

/// `XACK key group id …`
async fn acknowledge(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let ids = streams::ids(args.skip(2))?;
    let queue = keys::queue_to_read(state, &args[0]).await?.filter(|queue| has_group(queue, &args[1]));
    mq::settle_ids(state, queue, ids, Settlement::Ack);
    Ok(())
}

fn write_claimed(out: &mut Writer, entries: &[Delivery], just_ids: bool) {
    if !just_ids {
        return streams::write_entries(out, entries);
    }
    out.array(entries.len());
    entries.iter().for_each(|entry| out.id(entry.id));
}

fn idle_ms(word: &[u8], command: &str) -> Result<u64, Error> {
    let invalid = |_| Error::because(format_args!("Invalid min-idle-time argument for {command}"));
    Ok(strings::integer(word).map_err(invalid)?.max(0).unsigned_abs())
}

/// `XCLAIM key group consumer min-idle-ms id … [JUSTID]`
async fn claim(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let queue = queue_of_group(state, &args[0], &args[1], "").await?;
    let just_ids = is(&args[args.len() - 1], "justid");
    let words = args.skip(4).iter().take(args.len() - 4 - usize::from(just_ids));
    let ids = words.map(streams::id).collect::<Result<Vec<_>, _>>().ok().filter(|ids| ids.len() <= TAKE_MAX as usize);
    let ids = ids.ok_or(Error::fixed("ERR XCLAIM takes up to 1000 ids, and no option but JUSTID"))?;
    let entries = reclaim(state, &queue, ids, idle_ms(&args[3], "XCLAIM")?, consumer_name(&args[2])?, just_ids).await?;
    write_claimed(state.pipeline.reply(), &entries, just_ids);
    Ok(())
}

/// `XAUTOCLAIM key group consumer min-idle-ms start [COUNT n] [JUSTID]`
async fn auto_claim(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (idle_ms, from) = (idle_ms(&args[3], "XAUTOCLAIM")?, streams::range_start(&args[4])?);
    let (mut options, mut max, mut just_ids) = (args.skip(5), 100, false);
    while let Some(option) = options.get(0) {
        match options.get(1).filter(|_| is(option, "count")) {
            Some(count) => {
                let count = strings::integer(count)
                    .ok()
                    .filter(|count| *count > 0)
                    .ok_or(Error::fixed("ERR COUNT must be > 0"))?;
                (max, options) = (count.min(i64::from(TAKE_MAX) - 1) as usize, options.skip(2));
            }
            None if is(option, "justid") => (just_ids, options) = (true, options.skip(1)),
            None => return Err(Error::SYNTAX),
        }
    }
    let queue = queue_of_group(state, &args[0], &args[1], "").await?;
    let filter = ClaimFilter { ids: from..=MessageId::MAX, max: max as u32 + 1, claimant: None, idle_ms };
    let mut ids = ids_of(&state.broker.queues().claims(queue.id, filter).await?);
    let next = if ids.len() > max { ids.pop() } else { None };
    let entries = reclaim(state, &queue, ids, idle_ms, consumer_name(&args[2])?, just_ids).await?;
    let out = state.pipeline.reply();
    out.array(3);
    out.id(next.unwrap_or(MessageId::MIN));
    write_claimed(out, &entries, just_ids);
    // Deleting an entry ends its claim, so there are never pending ones that are gone.
    out.array(0);
    Ok(())
}
