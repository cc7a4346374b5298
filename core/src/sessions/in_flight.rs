//! [`InFlight`]: the messages that a session has been sent and has not finished with, by packet id.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::client::{Client, WindowId};
use crate::model::command::Settlement;
use crate::model::ids::{ConsumerId, MessageId};

/// What has to be told when an exchange ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Topic,
    Queue(ConsumerId, MessageId),
    /// The queue of a group of subscribers.
    Group(ConsumerId, MessageId),
    /// The session's shard, which gives the message at this position again if the connection ends first.
    Own(u64),
    /// As `Own`, on an earlier connection. It has not come again yet.
    Earlier(u64),
    /// A kept message of an earlier connection, which has not been sent again yet.
    Kept,
    /// Nothing, but it still takes a place in the window.
    Orphan,
}

/// What the client has to send next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Awaiting {
    Acknowledgement,
    Receipt,
    Completion,
}

/// What a persistent session stores of its messages in flight. The order of these fields is part of the stored format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedInFlight {
    /// Each with its position, if its shard has the message.
    pub flights: Vec<(u16, Awaiting, Option<u64>)>,
    /// The client has had the messages before this position, but for those among the flights that it has to answer.
    pub finished_until: u64,
    pub last_packet_id: u16,
}

pub(super) struct InFlight {
    pub window: WindowId,
    size: u32,
    includes_topics: bool,
    by_packet_id: HashMap<u16, (Awaiting, Origin)>,
    last_packet_id: u16,
    orphans: u32,
    earlier: BTreeMap<u64, u16>,
    /// As in [`SavedInFlight`], on earlier connections.
    finished_until: u64,
    /// Messages at or after `finished_until` that the client has answered before they came again.
    answered_early: Vec<u64>,
    /// The positions whose exchanges have ended, for the session's feed to be told.
    pub finished: Vec<u64>,
    /// Packet ids to tell the client to let go of.
    pub releases: VecDeque<u16>,
    /// An offer at QoS 0, which is settled once the adapter has had the chance to refuse it.
    offered: Option<Origin>,
    /// An exactly-once exchange has moved on.
    pub must_be_saved: bool,
}

impl InFlight {
    pub(super) fn new(client: &mut Client, size: u32) -> Self {
        Self {
            window: client.open_window(Some(size)),
            size,
            includes_topics: false,
            by_packet_id: HashMap::default(),
            last_packet_id: 0,
            orphans: 0,
            earlier: BTreeMap::new(),
            finished_until: 0,
            answered_early: Vec::new(),
            finished: Vec::new(),
            releases: VecDeque::new(),
            offered: None,
            must_be_saved: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_packet_id.len()
    }

    pub(super) fn size(&self) -> u32 {
        self.size
    }

    /// Not from the start, as topics then keep a share of the window that a queue would have to ask back.
    pub(super) fn include_topic_messages(&mut self, client: &mut Client) {
        if !std::mem::replace(&mut self.includes_topics, true) {
            client.limit_topic_messages(self.window);
        }
    }

    /// Returns the packet id, which is 0 at QoS 0. The window is less than half of all packet ids, so one is always free.
    pub(super) fn begin(&mut self, qos: u8, origin: Origin) -> u16 {
        if qos == 0 {
            self.offered = Some(origin);
            return 0;
        }
        loop {
            self.last_packet_id = self.last_packet_id.checked_add(1).unwrap_or(1);
            if let std::collections::hash_map::Entry::Vacant(free) = self.by_packet_id.entry(self.last_packet_id) {
                free.insert((if qos == 1 { Awaiting::Acknowledgement } else { Awaiting::Receipt }, origin));
                self.must_be_saved |= qos == 2;
                return self.last_packet_id;
            }
        }
    }

    pub(super) fn finish_offer(&mut self, client: &mut Client) {
        self.end(client, 0, Settlement::Ack);
    }

    pub(super) fn awaiting(&self, packet_id: u16) -> Option<Awaiting> {
        self.by_packet_id.get(&packet_id).map(|(awaiting, _)| *awaiting)
    }

    pub(super) fn origin(&self, packet_id: u16) -> Option<Origin> {
        self.by_packet_id.get(&packet_id).map(|(_, origin)| *origin)
    }

    pub(super) fn end(&mut self, client: &mut Client, packet_id: u16, settlement: Settlement) {
        let origin = match if packet_id == 0 { None } else { self.by_packet_id.remove(&packet_id) } {
            Some((_, origin)) => origin,
            None => match self.offered.take_if(|_| packet_id == 0) {
                // At QoS 0 a topic message has no place in the window.
                Some(Origin::Topic) | None => return,
                Some(Origin::Own(position)) => return self.finished.push(position),
                Some(origin) => origin,
            },
        };
        match origin {
            Origin::Topic => client.settle_topic_message(),
            Origin::Own(position) => {
                client.settle_topic_message();
                self.finished.push(position);
            }
            Origin::Queue(consumer, message) | Origin::Group(consumer, message) => {
                client.settle(consumer, message, settlement)
            }
            Origin::Earlier(position) => self.answer_early(position),
            Origin::Kept => {}
            Origin::Orphan => self.count_orphans(client, -1),
        }
    }

    fn answer_early(&mut self, position: u64) {
        self.earlier.remove(&position);
        self.answered_early.extend((position >= self.finished_until).then_some(position));
    }

    /// The client has the message, so it must never be sent again.
    pub(super) fn mark_received(&mut self, client: &mut Client, packet_id: u16) {
        let Some((awaiting @ Awaiting::Receipt, origin)) = self.by_packet_id.get_mut(&packet_id) else { return };
        *awaiting = Awaiting::Completion;
        self.must_be_saved = true;
        if matches!(origin, Origin::Earlier(_) | Origin::Kept) {
            if let Origin::Earlier(position) = std::mem::replace(origin, Origin::Orphan) {
                self.answer_early(position);
            }
            self.count_orphans(client, 1);
        }
    }

    /// Whether the client has had the message at this position on an earlier connection, and answered it.
    pub(super) fn was_finished(&self, position: u64) -> bool {
        position < self.finished_until && !self.earlier.contains_key(&position)
            || self.answered_early.contains(&position)
    }

    /// The packet id and QoS with which an earlier connection was sent the message at this position.
    pub(super) fn earlier_flight(&mut self, client: &mut Client, position: u64) -> Option<(u16, u8)> {
        self.forget_before(client, position);
        let packet_id = *self.earlier.get(&position)?;
        Some((packet_id, if self.awaiting(packet_id)? == Awaiting::Acknowledgement { 1 } else { 2 }))
    }

    /// The message of an earlier connection is being sent again.
    pub(super) fn resume(&mut self, packet_id: u16, origin: Origin) {
        if let Some((_, old)) = self.by_packet_id.get_mut(&packet_id)
            && let Origin::Earlier(position) = std::mem::replace(old, origin)
        {
            self.earlier.remove(&position);
        }
    }

    /// The messages before this position will not come again, as when the session's limit has dropped them.
    fn forget_before(&mut self, client: &mut Client, position: u64) {
        while let Some(gone) = self.earlier.first_entry().filter(|earlier| *earlier.key() < position) {
            let packet_id = gone.remove();
            if self.by_packet_id.remove(&packet_id).is_some_and(|(awaiting, _)| awaiting == Awaiting::Receipt) {
                self.release_orphan(client, packet_id);
            }
        }
    }

    /// The client may be holding the packet id, and would take the next message that has it for a repeat.
    fn release_orphan(&mut self, client: &mut Client, packet_id: u16) {
        self.by_packet_id.insert(packet_id, (Awaiting::Completion, Origin::Orphan));
        self.releases.push_back(packet_id);
        self.count_orphans(client, 1);
    }

    /// For a consumer that is about to give back what it holds.
    pub(super) fn disown(&mut self, client: &mut Client, consumer: ConsumerId) {
        self.finish_offer(client);
        let origins = self.by_packet_id.values_mut().map(|(_, origin)| origin);
        let held = origins.filter(|origin| matches!(origin, Origin::Queue(holder, _) if *holder == consumer));
        let count = held.map(|origin| *origin = Origin::Orphan).count();
        self.count_orphans(client, count as i32);
    }

    fn count_orphans(&mut self, client: &mut Client, change: i32) {
        self.orphans = self.orphans.saturating_add_signed(change);
        client.resize_window(self.window, Some(self.size.saturating_sub(self.orphans)));
    }

    /// Acknowledges what the client has received, before the rest goes back to its queues. With `ends_shared`, so is
    /// what a group has sent it at QoS 2. Returns how many of those there were.
    pub(super) fn settle_received(&mut self, client: &mut Client, ends_shared: bool) -> u64 {
        self.finish_offer(client);
        let (mut ended, mut settled) = (0, Vec::new());
        for (awaiting, origin) in self.by_packet_id.values() {
            match (awaiting, *origin) {
                (Awaiting::Completion, Origin::Queue(consumer, id) | Origin::Group(consumer, id)) => {
                    settled.push((consumer, id))
                }
                (Awaiting::Receipt, Origin::Group(consumer, id)) if ends_shared => {
                    ended += 1;
                    settled.push((consumer, id));
                }
                _ => {}
            }
        }
        settled.sort_unstable();
        settled.into_iter().for_each(|(consumer, id)| client.settle(consumer, id, Settlement::Ack));
        ended
    }

    /// `taken_until` is the position after the last message that the connection has dealt with.
    pub(super) fn saved(&self, taken_until: u64) -> SavedInFlight {
        let flight = |(packet_id, (awaiting, origin)): (&u16, &(Awaiting, Origin))| match origin {
            Origin::Own(position) | Origin::Earlier(position) => Some((*packet_id, *awaiting, Some(*position))),
            _ => (*awaiting != Awaiting::Acknowledgement).then_some((*packet_id, *awaiting, None)),
        };
        let mut flights: Vec<_> = self.by_packet_id.iter().filter_map(flight).collect();
        // In the order in which they were sent.
        flights.sort_unstable_by_key(|(packet_id, ..)| packet_id.wrapping_sub(self.last_packet_id).wrapping_sub(1));
        let finished_until = self.finished_until.max(taken_until);
        // No exchange has the packet id 0.
        let early = self.answered_early.iter().filter(|position| **position >= finished_until);
        flights.extend(early.map(|position| (0, Awaiting::Completion, Some(*position))));
        SavedInFlight { flights, finished_until, last_packet_id: self.last_packet_id }
    }

    /// `kept` has the packet id and QoS of each kept message. The shard has no message before `floor`.
    pub(super) fn restore(
        &mut self,
        client: &mut Client,
        saved: SavedInFlight,
        kept: impl Iterator<Item = (u16, u8)>,
        floor: u64,
    ) {
        (self.last_packet_id, self.finished_until) = (saved.last_packet_id, saved.finished_until);
        for (packet_id, qos) in kept {
            let awaiting = if qos == 1 { Awaiting::Acknowledgement } else { Awaiting::Receipt };
            self.by_packet_id.insert(packet_id, (awaiting, Origin::Kept));
        }
        for (packet_id, awaiting, position) in saved.flights {
            match (awaiting, position) {
                (_, Some(position)) if packet_id == 0 => self.answer_early(position),
                (Awaiting::Acknowledgement | Awaiting::Receipt, _) if self.by_packet_id.contains_key(&packet_id) => {}
                (Awaiting::Acknowledgement | Awaiting::Receipt, Some(position)) => {
                    self.by_packet_id.insert(packet_id, (awaiting, Origin::Earlier(position)));
                    self.earlier.insert(position, packet_id);
                }
                _ => self.release_orphan(client, packet_id),
            }
        }
        self.forget_before(client, floor);
    }

    pub(super) fn shrink(&mut self) {
        self.by_packet_id.shrink_to_fit();
        self.releases.shrink_to_fit();
        self.finished.shrink_to_fit();
    }
}
