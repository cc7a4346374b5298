//! Working in a group: `XREADGROUP`, `XACK`, `XCLAIM` and `XAUTOCLAIM`. Its pending entries are its queue's claims.

use std::cmp::Reverse;
use std::sync::Arc;

use triq_core::{
    Answer, Claim, ClaimFilter, Delivery, Hold, MessageId, QueueInfo, Reclaim, Settlement, TAKE_MAX, Take,
};

use super::groups::{self, consumer_name, queue_of_group};
use super::streams::{self, Reading};
use super::taking::Taken;
use super::{Command, CommandResult, is, keys, mq, strings, taking};
use crate::fields;
use crate::reply::{Error, Writer};
use crate::request::Args;
use crate::state::{ConnectionState, Deadline};

/// As in Redis, a group's claim stays until someone settles it or takes it over.
const NEVER_LAPSES: Option<u64> = Some(u64::MAX);
/// Nothing announces that an entry has been idle for long enough, so a blocked read with `CLAIM` looks again: four times
/// in that span, within these bounds.
const LOOK_AGAIN_MS: (u64, u64) = (50, 1000);

pub(super) const COMMANDS: &[Command] = &[
    Command::in_turn("xreadgroup", -7, |state, args| Box::pin(read(state, args))),
    Command::in_turn("xack", -4, |state, args| Box::pin(acknowledge(state, args))),
    Command::alone("xclaim", -6, |state, args| Box::pin(claim(state, args))),
    Command::alone("xautoclaim", -6, |state, args| Box::pin(auto_claim(state, args))),
];

/// One of the keys of an `XREADGROUP`.
struct Source<'a> {
    key: &'a [u8],
    group: Arc<QueueInfo>,
    /// For a read of the consumer's own pending entries.
    after: Option<MessageId>,
}

/// What was read from one [`Source`].
#[derive(Default)]
struct Found {
    /// The entries that were taken over, each with its claim until then.
    claimed: Vec<(Delivery, Claim)>,
    entries: Vec<Delivery>,
}

/// Waits for new entries in any of the streams, for as long as each of them has the group.
async fn wait_for_entries(
    state: &mut ConnectionState,
    sources: &[Source<'_>],
    group: &[u8],
    take: &Take,
    until: Deadline,
) -> Result<Option<Taken>, Error> {
    // A queue may become a stream meanwhile, and then goes on as that stream's first group.
    let check = |state: &ConnectionState| {
        sources.iter().try_for_each(|source| match state.queue(source.key) {
            None => Err(streams::KEY_GONE),
            Some(queue)
                if state.broker.queues().by_id(source.group.id).and(groups::find(state, &queue, group)).is_some() =>
            {
                Ok(())
            }
            Some(_) => Err(Error::fixed("NOGROUP the consumer group this client was blocked on no longer exists")),
        })
    };
    let queues: Vec<_> = sources.iter().map(|source| source.group.clone()).collect();
    loop {
        let watch = state.watch(sources.iter().map(|source| source.key));
        check(state)?;
        let taken = taking::take_first(state, &queues, take, until, Some(watch)).await?;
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

/// `XREADGROUP GROUP group consumer [COUNT n] [BLOCK ms] [CLAIM min-idle-ms] [NOACK] STREAMS key … id …`
async fn read(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if !is(&args[0], "group") {
        return Err(Error::SYNTAX);
    }
    let (consumer, reading) = (consumer_name(&args[2])?, Reading::parse(args.skip(3), "xreadgroup", '>')?);
    let max = reading.max.min(TAKE_MAX.into()) as u32;
    let timeout_ms = NEVER_LAPSES.filter(|_| !reading.no_ack);
    let take = Take { max, hold: Hold::Claim { timeout_ms, claimant: Some(consumer.clone()) }, wait: false };
    let mut sources = Vec::new();
    for &(key, after) in &reading.streams {
        let group = queue_of_group(state, key, &args[1], " in XREADGROUP with GROUP option").await?;
        sources.push(Source { key, group, after: (after != b">").then(|| streams::id(after)).transpose()? });
    }
    let mut found = Vec::new();
    loop {
        // With only one stream, the blocking read below takes its new entries too.
        if reading.until.is_none() || reading.claim_ms.is_some() || sources.len() > 1 || sources[0].after.is_some() {
            found = read_now(state, &sources, &consumer, &take, reading.claim_ms).await?;
        }
        let Some(until) = reading.until.filter(|_| found.is_empty()) else { break };
        let look_again =
            reading.claim_ms.map(|ms| Deadline::after_ms((ms / 4).clamp(LOOK_AGAIN_MS.0, LOOK_AGAIN_MS.1)));
        let pause = look_again.filter(|soon| until.0.is_none() || soon.0 < until.0).unwrap_or(until);
        let taken = wait_for_entries(state, &sources, &args[1], &take, pause).await?;
        found.extend(taken.map(|(place, entries)| (place, Found { claimed: Vec::new(), entries })));
        if !found.is_empty() || !taking::should_go_on(state, until) {
            break;
        }
    }
    // NOACK entries are acknowledged only now, since an error on a later stream would have kept them from the client.
    for (place, found) in found.iter().filter(|(place, _)| reading.no_ack && sources[*place].after.is_none()) {
        let entries = Answer::Messages(found.entries.clone(), 0);
        state.settle_without_reply(sources[*place].group.id, &entries, Settlement::Ack);
    }
    let out = state.pipeline.reply();
    streams::begin_streams(out, found.len());
    for (place, found) in found {
        streams::begin_stream(out, sources[place].key);
        match reading.claim_ms.filter(|_| sources[place].after.is_none()) {
            Some(_) => write_with_claims(out, &found),
            None => streams::write_entries(out, &found.entries),
        }
    }
    Ok(())
}

/// What the sources have now, each with its place among them.
async fn read_now(
    state: &mut ConnectionState,
    sources: &[Source<'_>],
    consumer: &Arc<str>,
    take: &Take,
    claim_ms: Option<u64>,
) -> Result<Vec<(usize, Found)>, Error> {
    let (mut all, mut bytes) = (Vec::new(), 0);
    for (place, Source { group, after, .. }) in sources.iter().enumerate() {
        let mut found = Found::default();
        if let (Some(idle_ms), None) = (claim_ms, after) {
            found.claimed = take_over_idle(state, group, consumer, idle_ms, take.max).await?;
        }
        found.entries = match (after, take.max - found.claimed.len() as u32) {
            (Some(after), max) => read_pending(state, group, consumer, after.next(), max).await?,
            (None, 0) => Vec::new(),
            (None, max) => taking::take_now(state, group, &Take { max, ..take.clone() }).await?,
        };
        bytes += streams::reply_bytes(found.entries.iter().chain(found.claimed.iter().map(|(entry, _)| entry)));
        if after.is_some() || !found.entries.is_empty() || !found.claimed.is_empty() {
            all.push((place, found));
        }
        // What is claimed must be answered, so the other streams are left for the next call.
        if Error::check_reply_size(bytes).is_err() {
            break;
        }
    }
    Ok(all)
}

/// Of the first [`TAKE_MAX`] entries that are idle enough, it takes those that have been so for longest.
async fn take_over_idle(
    state: &mut ConnectionState,
    group: &QueueInfo,
    consumer: &Arc<str>,
    idle_ms: u64,
    max: u32,
) -> Result<Vec<(Delivery, Claim)>, Error> {
    state.client.flush().await;
    let filter = ClaimFilter { ids: MessageId::MIN..=MessageId::MAX, max: TAKE_MAX, claimant: None, idle_ms };
    let mut claims = keys::or_empty(state.broker.queues().claims(group.id, filter).await)?;
    if claims.is_empty() {
        return Ok(Vec::new());
    }
    claims.sort_by_key(|claim| Reverse(claim.idle_ms));
    claims.truncate(max as usize);
    let mut entries = reclaim(state, group, ids_of(&claims), idle_ms, consumer.clone(), false).await?;
    entries.sort_unstable_by_key(|entry| entry.id);
    let entry_of = |claim: &Claim| Some(entries[entries.binary_search_by_key(&claim.id, |it| it.id).ok()?].clone());
    Ok(claims.into_iter().filter_map(|claim| Some((entry_of(&claim)?, claim))).collect())
}

/// Each entry also has how long it was idle and how often it was delivered, which are 0 for a new one.
fn write_with_claims(out: &mut Writer, Found { claimed, entries }: &Found) {
    out.array(claimed.len() + entries.len());
    let claimed = claimed.iter().map(|(entry, claim)| (entry, claim.idle_ms, claim.attempts));
    for (entry, idle_ms, attempts) in claimed.chain(entries.iter().map(|entry| (entry, 0, entry.earlier_attempts))) {
        out.array(4);
        out.id(entry.id);
        fields::write_fields(out, &entry.message.parts());
        out.count(idle_ms);
        out.count(attempts.into());
    }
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
    let queue = keys::queue_to_read(state, &args[0]).await?.and_then(|queue| groups::find(state, &queue, &args[1]));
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

pub(super) fn idle_ms(word: &[u8], command: &str) -> Result<u64, Error> {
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
    // The claim on an entry that is gone has ended without a word.
    out.array(0);
    Ok(())
}
