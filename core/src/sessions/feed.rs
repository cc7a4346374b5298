//! [`Feed`]: the messages that a session's shard has sent to its connection, and the connection's word on them.
//!
//! The shard sends what it has in memory. Of the rest it sends only the positions, and the connection reads the packs.
//! So a long backlog costs the shard, and the other sessions in it, no reads.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use futures_util::future::try_join_all;
use triq_storage::{PageLimit, StoreError};

use super::receiving::count_dropped;
use crate::model::entry::Content;
use crate::model::message::Message;
use crate::model::shard::{Collected, Flow, Run, ShardId, Tenure};
use crate::model::time::Timestamp;
use crate::routing::mailbox::Mailbox;
use crate::runtime::services::Services;
use crate::runtime::shard_ports::{FeedBox, FeedItem};
use crate::shard::{Packed, StoredBody};
use crate::store::layout;
use crate::store::shard_keys::ShardKeys;

const PACKS_AT_ONCE: PageLimit = PageLimit { entries: 64, bytes: 64 << 10 };
const BODIES_AT_ONCE: usize = 16;

enum Coming {
    Message(u64, Timestamp, Content),
    Stored(Range<u64>),
}

pub(super) struct Feed {
    services: Arc<Services>,
    shard: ShardId,
    tenure: Tenure,
    arrivals: Arc<FeedBox>,
    window: u32,
    generation: u32,
    must_start: bool,
    /// The position after the last that the shard has sent.
    next: u64,
    coming: VecDeque<Coming>,
    /// What the last read of packs had beyond the positions that had been sent.
    ahead: VecDeque<(u64, Packed)>,
    /// The positions that were taken and are not finished, in rising order.
    unfinished: VecDeque<u64>,
    /// How many are coming or unfinished, and how many were finished since the shard was last told.
    held: u32,
    freed: u32,
}

impl Feed {
    pub(super) fn new(
        services: &Arc<Services>,
        (shard, tenure): (ShardId, Tenure),
        mailbox: Arc<Mailbox>,
        floor: u64,
        window: u32,
    ) -> Self {
        Self {
            arrivals: services.shard_ports.open_feed(shard, mailbox),
            services: services.clone(),
            shard,
            tenure,
            window,
            generation: 0,
            must_start: true,
            next: floor,
            coming: VecDeque::new(),
            ahead: VecDeque::new(),
            unfinished: VecDeque::new(),
            held: 0,
            freed: 0,
        }
    }

    pub(super) fn tenure(&self) -> Tenure {
        self.tenure
    }

    /// The position after the last message that was taken.
    pub(super) fn taken_until(&self) -> u64 {
        match self.coming.front() {
            Some(Coming::Message(position, ..) | Coming::Stored(Range { start: position, .. })) => *position,
            None => self.next,
        }
    }

    /// All before this position are finished.
    pub(super) fn floor(&self) -> u64 {
        self.unfinished.front().copied().unwrap_or_else(|| self.taken_until())
    }

    fn take_arrivals(&mut self) {
        for item in self.arrivals.take() {
            match item {
                FeedItem::Restart => self.must_start = true,
                FeedItem::Run { generation, .. } if generation != self.generation || self.must_start => {}
                // A link has come back, and its restart is still on the way.
                FeedItem::Run { follows, .. } if follows != self.next => self.must_start = true,
                FeedItem::Run { first, run, .. } => {
                    let count = match run {
                        Run::Recent(messages) => {
                            let at = |(it, position): (&Arc<Collected>, u64)| {
                                Coming::Message(position, it.arrived, it.content.clone())
                            };
                            self.coming.extend(messages.iter().zip(first..).map(at));
                            messages.len() as u32
                        }
                        Run::Stored(count) => {
                            self.coming.push_back(Coming::Stored(first..first + u64::from(count)));
                            count
                        }
                    };
                    (self.next, self.held) = (first + u64::from(count), self.held + count);
                }
            }
        }
    }

    /// The next message, with its position and when it arrived. `None` too while it has to be [`Self::read`].
    pub(super) fn peek(&mut self) -> Option<(u64, Timestamp, &Message)> {
        self.take_arrivals();
        match self.coming.front()? {
            Coming::Message(position, arrived, Content::Inline(message)) => Some((*position, *arrived, message)),
            _ => None,
        }
    }

    /// Moves past the message that [`Self::peek`] gave. Call [`Self::finish`] for it, now or later.
    pub(super) fn take(&mut self) {
        self.unfinished.push_back(self.taken_until());
        self.coming.pop_front();
    }

    pub(super) fn finish(&mut self, position: u64) {
        if let Ok(place) = self.unfinished.binary_search(&position) {
            self.unfinished.remove(place);
            self.free(1);
        }
    }

    fn free(&mut self, count: u32) {
        (self.held, self.freed) = (self.held - count, self.freed + count);
    }

    /// Tells the shard what has been finished.
    pub(super) fn flush(&mut self) {
        let (freed, must_start) = (std::mem::take(&mut self.freed), std::mem::take(&mut self.must_start));
        if freed > 0 || must_start {
            self.generation += u32::from(must_start);
            let (tenure, generation, floor) = (self.tenure, self.generation, self.floor());
            let credit = if must_start { self.window.saturating_sub(self.held) } else { freed };
            let flow = Flow { tenure, generation, start: must_start.then_some(self.next), floor, credit };
            self.services.shard_ports.send_flow(self.shard, flow);
        }
    }

    pub(super) fn wants_read(&mut self) -> bool {
        self.peek().is_none() && !self.coming.is_empty()
    }

    /// Makes one step towards having the next message in memory. What the store lacks, the session's limit has dropped.
    pub(super) async fn read(&mut self) -> Result<(), StoreError> {
        match self.coming.front() {
            Some(Coming::Stored(positions)) => self.read_packs(positions.clone()).await,
            Some(Coming::Message(position, arrived, content)) => {
                let (position, arrived, message) = (*position, *arrived, self.services.blobs.fetch(content).await?);
                self.coming.pop_front();
                match message {
                    Some(message) => {
                        self.coming.push_front(Coming::Message(position, arrived, Content::Inline(message)))
                    }
                    None => {
                        count_dropped("session_full");
                        self.free(1);
                    }
                }
                Ok(())
            }
            None => Ok(()),
        }
    }

    async fn read_packs(&mut self, wanted: Range<u64>) -> Result<(), StoreError> {
        let (storage, keys) = (&self.services.storage, ShardKeys(self.shard));
        self.ahead.retain(|(position, _)| *position >= wanted.start);
        if self.ahead.is_empty() {
            let packs = keys.packs(self.tenure.slot);
            let page =
                storage.scan(packs.clone().number(wanted.start).into()..packs.range().end, PACKS_AT_ONCE).await?;
            for (key, pack) in &page.entries {
                let (end, pack): (u64, Vec<Packed>) = (layout::number_at(key, 0)? + 1, layout::decode(key, pack)?);
                let positions = end.saturating_sub(pack.len() as u64)..end;
                self.ahead.extend(positions.zip(pack).filter(|(position, _)| *position >= wanted.start));
            }
        }
        let (mut bodies, mut some) = (0, Vec::new());
        while bodies < BODIES_AT_ONCE
            && let Some((position, packed)) = self.ahead.pop_front_if(|(position, _)| *position < wanted.end)
        {
            bodies += usize::from(matches!(packed, Packed::Shared(_)));
            some.push((position, packed));
        }
        let read_until = some.last().map_or(wanted.end, |(last, _)| last + 1);
        let unpack = |(position, packed)| async move {
            let message = |arrived, content| Coming::Message(position, arrived, content);
            let key = match packed {
                Packed::Own(arrived, own) => return Ok(Some(message(arrived, Content::Inline(own)))),
                Packed::Shared(number) => keys.body(number),
            };
            let body = storage.get(&key).await?.map(|body| layout::decode::<StoredBody>(&key, &body)).transpose()?;
            Ok::<_, StoreError>(body.map(|body| message(body.arrived, body.content)))
        };
        let found: Vec<Coming> = try_join_all(some.into_iter().map(unpack)).await?.into_iter().flatten().collect();
        self.free((read_until - wanted.start) as u32 - found.len() as u32);
        self.coming.pop_front();
        let rest = (read_until < wanted.end).then_some(Coming::Stored(read_until..wanted.end));
        found.into_iter().chain(rest).rev().for_each(|coming| self.coming.push_front(coming));
        Ok(())
    }

    pub(super) fn shrink(&mut self) {
        self.coming.shrink_to_fit();
        self.ahead.shrink_to_fit();
        self.unfinished.shrink_to_fit();
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.services.shard_ports.close_feed(self.shard, self.tenure.client.serial);
    }
}
