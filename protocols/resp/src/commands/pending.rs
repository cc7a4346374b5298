//! What a stream says about itself and its group: `XPENDING` and `XINFO`.

use std::collections::BTreeMap;
use std::sync::Arc;

use triq_core::{Claim, ClaimFilter, MessageId, QueueId, QueueInfo, TAKE_MAX};

use super::{Command, Outcome, groups, is, keys, streams, strings};
use crate::fields;
use crate::reply::Error;
use crate::request::Args;
use crate::session::Session;

/// Stands for whoever claimed with `MQ POP`, which names no consumer.
const UNNAMED: &str = "__mq_default";

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("xpending", -3, |session, args| Box::pin(pending(session, args))),
    Command::group(
        "xinfo",
        &[
            Command::alone("stream", 3, |session, args| Box::pin(stream_info(session, args))),
            Command::alone("groups", 3, |session, args| Box::pin(groups_info(session, args))),
            Command::alone("consumers", 4, |session, args| Box::pin(consumers_info(session, args))),
        ],
    ),
];

/// A queue's claims, a page at a time.
pub(super) struct Pages(QueueId, ClaimFilter);

impl Pages {
    pub(super) fn all(queue: &QueueInfo) -> Self {
        Self(queue.id, ClaimFilter { ids: MessageId::MIN..=MessageId::MAX, max: TAKE_MAX, claimant: None, idle_ms: 0 })
    }

    pub(super) async fn next(&mut self, session: &mut Session) -> Result<Option<Vec<Claim>>, Error> {
        let page = session.broker.claims(self.0, self.1.clone()).await?;
        let Some(last) = page.last() else { return Ok(None) };
        self.1.ids = last.id.next()..=*self.1.ids.end();
        Ok(Some(page))
    }
}

#[derive(Default)]
struct Summary {
    count: u64,
    first_and_last: Option<(MessageId, MessageId)>,
    /// Each with how many it has, and how long ago its latest was made.
    consumers: BTreeMap<Arc<str>, (u64, u64)>,
}

async fn summarise(session: &mut Session, queue: &QueueInfo) -> Result<Summary, Error> {
    let (mut summary, mut pages) = (Summary::default(), Pages::all(queue));
    while let Some(page) = pages.next(session).await? {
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
async fn pending(session: &mut Session, args: Args<'_>) -> Outcome {
    let queue = groups::queue_of_group(session, &args[0], &args[1], "").await?;
    if args.len() > 2 {
        return list(session, &queue, args.skip(2)).await;
    }
    let summary = summarise(session, &queue).await?;
    let out = session.pipeline.reply();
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

async fn list(session: &mut Session, queue: &QueueInfo, words: Args<'_>) -> Outcome {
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
        && let Some(page) = pages.next(session).await?
    {
        claims.extend(page);
        Error::check_reply_size(128 * claims.len())?;
    }
    claims.truncate(max);
    let out = session.pipeline.reply();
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

async fn existing(session: &mut Session, key: &[u8]) -> Result<Arc<QueueInfo>, Error> {
    keys::queue_to_read(session, key).await?.ok_or(Error::fixed("ERR no such key"))
}

/// `XINFO STREAM key`
async fn stream_info(session: &mut Session, args: Args<'_>) -> Outcome {
    let queue = existing(session, &args[0]).await?;
    let stats = session.broker.inspect(queue.id).await?;
    let first = streams::entries(session, &queue, MessageId::MIN..=MessageId::MAX, 1).await?.pop();
    let last = streams::entries(session, &queue, stats.last_id..=MessageId::MAX, 1).await?.pop();
    let out = session.pipeline.reply();
    out.map(7);
    let groups = groups::group_of(&queue).is_some().into();
    for (name, count) in
        [("length", stats.total().count), ("entries-added", stats.counters.arrived), ("groups", groups)]
    {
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

/// `XINFO GROUPS key`
async fn groups_info(session: &mut Session, args: Args<'_>) -> Outcome {
    let queue = existing(session, &args[0]).await?;
    let (stats, summary) = (session.broker.inspect(queue.id).await?, summarise(session, &queue).await?);
    let next = session.broker.peek_ready(queue.id, MessageId::MIN..=MessageId::MAX, 1).await?.pop();
    let (out, group) = (session.pipeline.reply(), groups::group_of(&queue));
    out.array(group.is_some().into());
    let Some(group) = group else { return Ok(()) };
    out.map(6);
    ["name", group].into_iter().for_each(|word| out.bulk(word));
    for (name, count) in [("consumers", summary.consumers.len() as u64), ("pending", summary.count)] {
        out.bulk(name);
        out.count(count);
    }
    out.bulk("last-delivered-id");
    out.id(next.map_or(stats.last_id, |_| summary.first_and_last.map_or(MessageId::MIN, |(_, last)| last)));
    for (name, count) in [("entries-read", stats.counters.delivered), ("lag", stats.ready.count + stats.delayed.count)]
    {
        out.bulk(name);
        out.count(count);
    }
    Ok(())
}

/// `XINFO CONSUMERS key group`. A consumer exists while it has pending entries.
async fn consumers_info(session: &mut Session, args: Args<'_>) -> Outcome {
    let queue = groups::queue_of_group(session, &args[0], &args[1], "").await?;
    let summary = summarise(session, &queue).await?;
    let out = session.pipeline.reply();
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
