//! Moving dead letters back to the queues that they died in.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};

use super::queues::Queues;
use crate::catalog::definitions::QueueInfo;
use crate::model::command::{Delivery, Op, QueueError, Reply, Returning, TAKE_MAX};
use crate::model::entry::{Content, KeyHash};
use crate::model::ids::{MessageId, QueueId};
use crate::model::rights::Right;

/// For how many last-value keys a redrive knows the newest dead letter, at about 40 bytes each. Of a further key, the
/// oldest goes first.
const KEYS_MAX: usize = 250_000;

type Newest = HashMap<(QueueId, KeyHash), MessageId>;

/// Some dead letters, each with the queue that it would go back to.
struct Page {
    letters: Vec<(QueueId, Returning)>,
    /// The last id that was looked at.
    through: MessageId,
}

impl Queues<'_> {
    /// Moves up to `max` ready dead letters back to the queues that they last died in, each in one commit and with fresh
    /// attempts. Those whose queue is gone or full stay, and so do those whose last-value key has a newer message, there
    /// or among the dead letters. Returns how many were moved.
    pub async fn redrive(self, queue: &QueueInfo, max: u64) -> Result<u64, QueueError> {
        // What dies again meanwhile is not moved again.
        let last = self.inspect(queue.id).await?.last_id;
        let (mut from, mut moved, mut newest) = (MessageId::MIN, 0, None);
        while moved < max
            && let Some(Page { letters, through }) = self.dead_letters(queue, from..=last).await?
        {
            if newest.is_none() && letters.iter().any(|(_, letter)| letter.key.is_some()) {
                newest = Some(self.newest_of_each_key(queue, from..=last).await?);
            }
            from = through.next();
            let (mut by_origin, mut keys) = (BTreeMap::<QueueId, Vec<Returning>>::new(), HashSet::default());
            for (to, letter) in letters {
                let is_current = |key| {
                    let known = newest.as_ref().and_then(|newest| newest.get(&(to, key)));
                    known.is_none_or(|id| *id == letter.id) && keys.insert((to, key))
                };
                if letter.key.is_none_or(is_current) {
                    by_origin.entry(to).or_default().push(letter);
                }
            }
            by_origin.keys().try_for_each(|origin| self.check(Right::Write, *origin))?;
            for (to, letters) in by_origin {
                moved += self.move_back(queue.id, to, letters, max - moved).await?;
            }
        }
        Ok(moved)
    }

    async fn move_back(self, from: QueueId, to: QueueId, letters: Vec<Returning>, max: u64) -> Result<u64, QueueError> {
        let ports = &self.services.ports;
        let mut ids = match ports.ask(to, Op::WouldTakeBack(letters)).await {
            Ok(Reply::Ids(ids)) => ids,
            // Going on would move later letters ahead of these.
            Err(error @ QueueError::Unavailable) => return Err(error),
            _ => return Ok(0),
        };
        ids.truncate(max.try_into().unwrap_or(usize::MAX));
        if ids.is_empty() {
            return Ok(0);
        }
        let moved = ports.ask(from, Op::Move { ids, to }).await?.count();
        // The next page is checked against a queue that has taken these in.
        ports.ask(to, Op::AbsorbWaiting).await?;
        Ok(moved)
    }

    async fn newest_of_each_key(self, queue: &QueueInfo, ids: RangeInclusive<MessageId>) -> Result<Newest, QueueError> {
        let (mut newest, (mut from, last)) = (Newest::default(), ids.into_inner());
        while let Some(Page { letters, through }) = self.dead_letters(queue, from..=last).await? {
            from = through.next();
            for (key, id) in letters.into_iter().filter_map(|(to, letter)| Some(((to, letter.key?), letter.id))) {
                if newest.len() < KEYS_MAX || newest.contains_key(&key) {
                    newest.insert(key, id);
                }
            }
        }
        Ok(newest)
    }

    /// `None` if no ready message has an id in `ids`.
    async fn dead_letters(self, queue: &QueueInfo, ids: RangeInclusive<MessageId>) -> Result<Option<Page>, QueueError> {
        let peek = Op::Peek { ids, max: TAKE_MAX, only_ready: true };
        let Reply::Messages(found, _) = self.ask_to_read(queue.id, peek).await? else { return Ok(None) };
        let Some(through) = found.last().map(|last| last.id) else { return Ok(None) };
        let mut letters = Vec::new();
        for letter in &found {
            letters.extend(self.way_back(queue, letter).await?);
        }
        Ok(Some(Page { letters, through }))
    }

    async fn way_back(
        self,
        queue: &QueueInfo,
        letter: &Delivery<Content>,
    ) -> Result<Option<(QueueId, Returning)>, QueueError> {
        let Some(history) = &letter.history else { return Ok(None) };
        // One that was redriven keeps its history, and is where it belongs.
        let death = history.deaths.first().filter(|death| death.queue != queue.name);
        let Some(origin) = death.and_then(|death| self.get(&queue.vhost, &death.queue)) else { return Ok(None) };
        let plain = Returning { id: letter.id, bytes: letter.message.body_bytes(), key: None, shard: 0 };
        if origin.rules.last_value.is_none() && origin.rules.shards == 1 {
            return Ok(Some((origin.id, plain)));
        }
        let message = self.services.blobs.fetch(&letter.message).await.map_err(|_| QueueError::Unavailable)?;
        let entry = message.and_then(|message| self.services.forwarder.redriven_entry(&origin, &message, history));
        // An order key replaces nothing.
        let is_last_value = origin.rules.last_value.is_some();
        Ok(entry.map(|it| (origin.id, Returning { key: it.key.filter(|_| is_last_value), shard: it.shard, ..plain })))
    }
}
