//! What a stream says about itself and its groups: `XPENDING` and `XINFO`.

use std::collections::BTreeMap;
use std::sync::Arc;

use triq_core::{Claim, ClaimFilter, MessageId, QueueId, QueueInfo, Right, TAKE_MAX};

use super::{Command, CommandResult, groups, is, keys, streams, strings};
use crate::fields;
use crate::reply::Error;
use crate::request::Args;
use crate::state::ConnectionState;

/// Stands for whoever claimed with `MQ POP`, which names no consumer.
const UNNAMED: &str = "__mq_default";

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("xpending", -3, |state, args| Box::pin(pending(state, args))),
    Command::group(
        "xinfo",
        &[
            Command::alone("stream", 3, |state, args| Box::pin(stream_info(state, args))),
            Command::alone("groups", 3, |state, args| Box::pin(groups_info(state, args))),
            Command::alone("consumers", 4, |state, args| Box::pin(consumers_info(state, args))),
        ],
    ),
];

/// A queue's claims, a page at a time.
pub(super) struct Pages(QueueId, ClaimFilter);

impl Pages {
    /// Those of one consumer, or all.
    pub(super) fn of(queue: &QueueInfo, claimant: Option<Arc<str>>) -> Self {
        Self(queue.id, ClaimFilter { ids: MessageId::MIN..=MessageId::MAX, max: TAKE_MAX, claimant, idle_ms: 0 })
    }

    pub(super) async fn next(&mut self, state: &mut ConnectionState) -> Result<Option<Vec<Claim>>, Error> {
        let page = state.broker.queues().claims(self.0, self.1.clone()).await?;
        let Some(last) = page.last() else { return Ok(None) };
        self.1.ids = last.id.next()..=*self.1.ids.end();
        Ok(Some(page))
    }
}

#[derive(Default)]
struct Summary {
    count: u64,
    first_and_last: Option<(MessageId, MessageId)>,
    /// For each consumer, the number of its claims and the age of the latest.
    consumers: BTreeMap<Arc<str>, (u64, u64)>,
}

impl Summary {
    /// With the consumers that were made by name, and have nothing pending.
    fn with_listed(mut self, group: &QueueInfo) -> Self {
        for name in group.spec.listed_consumers() {
            self.consumers.entry(name.into()).or_default();
        }
        self
    }
}

async fn summarise(state: &mut ConnectionState, queue: &QueueInfo) -> Result<Summary, Error> {
    let (mut summary, mut pages) = (Summary::default(), Pages::of(queue, None));
    while let Some(page) = pages.next(state).await? {
        for claim in page {
            summary.count += 1;
            summary.first_and_last.get_or_insert((claim.id, claim.id)).1 = claim.id;
            let (count, idle_ms) =
                summary.consumers.entry(claim.claimant.unwrap_or_else(|| UNNAMED.into())).or_insert((0, u64::MAX));
            (*count, *idle_ms) = (*count + 1, claim.idle_ms.min(*idle_ms));
        }
    }
    Ok(summary)
}

/// `XPENDING key group [[IDLE ms] start end count [consumer]]`
async fn pending(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let queue = groups::queue_of_group(state, &args[0], &args[1], "").await?;
    if args.len() > 2 {
        return list(state, &queue, args.skip(2)).await;
    }
    let summary = summarise(state, &queue).await?;
    let out = state.pipeline.reply();
    out.array(4);
    out.count(summary.count);
    let Some((first, last)) = summary.first_and_last else {
        (0..2).for_each(|_| out.null());
        out.null_array();
        return Ok(());
    };
    [first, last].into_iter().for_each(|id| out.id(id));
    out.array(summary.consumers.len());
    for (name, (count, _)) in summary.consumers {
        out.array(2);
        out.bulk(&*name);
        out.bulk(count.to_string());
    }
    Ok(())
}

async fn list(state: &mut ConnectionState, queue: &QueueInfo, words: Args<'_>) -> CommandResult {
    let (idle_ms, words) = match words.get(1).filter(|_| is(&words[0], "idle")) {
        Some(idle) => (strings::integer(idle)?.max(0).unsigned_abs(), words.skip(2)),
        None => (0, words),
    };
    if !(3..=4).contains(&words.len()) {
        return Err(Error::SYNTAX);
    }
    let (ids, max) = (streams::id_range(&words[0], &words[1])?, strings::integer(&words[2])?.max(0) as usize);
    let claimant = words.get(3).map(groups::consumer_name).transpose()?;
    let mut pages = Pages(queue.id, ClaimFilter { ids, max: max.min(TAKE_MAX as usize) as u32, claimant, idle_ms });
    let mut claims = Vec::new();
    while claims.len() < max
        && let Some(page) = pages.next(state).await?
    {
        claims.extend(page);
        Error::check_reply_size(128 * claims.len())?;
    }
    claims.truncate(max);
    let out = state.pipeline.reply();
    out.array(claims.len());
    for claim in claims {
        out.array(4);
        out.id(claim.id);
        out.bulk(claim.claimant.as_deref().unwrap_or(UNNAMED));
        out.count(claim.idle_ms);
        out.count(claim.attempts.into());
    }
    Ok(())
}

async fn existing(state: &mut ConnectionState, key: &[u8]) -> Result<Arc<QueueInfo>, Error> {
    keys::queue_to_read(state, key).await?.ok_or(Error::NO_KEY)
}

/// `XINFO STREAM key`
async fn stream_info(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let queue = existing(state, &args[0]).await?;
    let stats = state.broker.queues().inspect(queue.id).await?;
    let first = streams::entries(state, &queue, MessageId::MIN..=MessageId::MAX, 1).await?.pop();
    let last = streams::newest_entries(state, &queue, MessageId::MIN..=MessageId::MAX, 1).await?.pop();
    let (added, groups) = match queue.spec.is_stream() {
        true => (
            state.broker.streams().info(queue.id).await?.entries_added,
            state.broker.streams().groups(queue.id).len() as u64,
        ),
        false => (stats.counters.arrived, queue.spec.group().is_some().into()),
    };
    let out = state.pipeline.reply();
    out.map(7);
    for (name, count) in [("length", stats.total().count), ("entries-added", added), ("groups", groups)] {
        out.bulk(name);
        out.count(count);
    }
    for (name, id) in [
        ("last-generated-id", stats.last_id),
        ("recorded-first-entry-id", first.as_ref().map_or(MessageId::MIN, |first| first.id)),
    ] {
        out.bulk(name);
        out.id(id);
    }
    for (name, entry) in [("first-entry", first), ("last-entry", last)] {
        out.bulk(name);
        match entry {
            Some(entry) => fields::write_entry(out, &entry),
            None => out.null(),
        }
    }
    Ok(())
}

struct Progress {
    summary: Summary,
    last_delivered: MessageId,
    entries_read: u64,
    lag: u64,
}

/// `group` is a stream's group, or a queue that is its own.
async fn progress(state: &mut ConnectionState, group: &QueueInfo) -> Result<Progress, Error> {
    let summary = summarise(state, group).await?.with_listed(group);
    if group.spec.group_of().is_some() {
        let info = state.broker.streams().group_info(group.id).await?;
        return Ok(Progress {
            summary,
            last_delivered: info.last_delivered,
            entries_read: info.entries_read,
            lag: info.lag,
        });
    }
    let stats = state.broker.queues().inspect(group.id).await?;
    let next = state.broker.queues().peek_ready(group.id, MessageId::MIN..=MessageId::MAX, 1).await?.pop();
    let last_delivered =
        next.map_or(stats.last_id, |_| summary.first_and_last.map_or(MessageId::MIN, |(_, last)| last));
    let (entries_read, lag) = (stats.counters.delivered, stats.ready.count + stats.delayed.count);
    Ok(Progress { summary, last_delivered, entries_read, lag })
}

/// `XINFO GROUPS key`. It leaves out the groups that the user has no right on.
async fn groups_info(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (queue, mut all) = (existing(state, &args[0]).await?, BTreeMap::new());
    state.broker.check_queue(Right::Read, queue.id)?;
    if let Some(name) = queue.spec.group().filter(|_| !queue.spec.is_stream()) {
        all.insert(name.to_owned(), progress(state, &queue).await?);
    }
    for group in state.broker.streams().groups(queue.id) {
        if group.spec.is_first_group() || state.broker.may_see(&group.vhost, group.name.as_bytes()) {
            all.insert(group.group_name().unwrap_or_default().into(), progress(state, &group).await?);
        }
    }
    let out = state.pipeline.reply();
    out.array(all.len());
    for (name, Progress { summary, last_delivered, entries_read, lag }) in all {
        out.map(6);
        ["name", &name].into_iter().for_each(|word| out.bulk(word));
        for (name, count) in [("consumers", summary.consumers.len() as u64), ("pending", summary.count)] {
            out.bulk(name);
            out.count(count);
        }
        out.bulk("last-delivered-id");
        out.id(last_delivered);
        for (name, count) in [("entries-read", entries_read), ("lag", lag)] {
            out.bulk(name);
            out.count(count);
        }
    }
    Ok(())
}

/// `XINFO CONSUMERS key group`. A consumer exists while it has pending entries, or if `XGROUP CREATECONSUMER` made it.
async fn consumers_info(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let queue = groups::queue_of_group(state, &args[0], &args[1], "").await?;
    let summary = summarise(state, &queue).await?.with_listed(&queue);
    let out = state.pipeline.reply();
    out.array(summary.consumers.len());
    for (consumer, (count, idle_ms)) in summary.consumers {
        out.map(4);
        ["name", &consumer].into_iter().for_each(|word| out.bulk(word));
        for (name, value) in [("pending", count), ("idle", idle_ms), ("inactive", idle_ms)] {
            out.bulk(name);
            out.count(value);
        }
    }
    Ok(())
}
