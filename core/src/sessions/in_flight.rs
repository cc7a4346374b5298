//! [`InFlight`]: the messages that a session has been sent and has not finished with, by packet id.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::client::{Client, WindowId};
use crate::model::command::Settlement;
use crate::model::ids::{ConsumerId, MessageId};
use crate::model::time::Timestamp;

/// An acknowledgement rides its queue's next commit. Until that is surely over, the session remembers the message too.
const REMEMBERED_MS: u64 = 2000;
const REMEMBERED_MAX: usize = 2048;

/// What has to be told when an exchange ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Topic,
    Queue(ConsumerId, MessageId),
    /// The queue of a group of subscribers.
    Group(ConsumerId, MessageId),
    /// The session's own queue, which gives the message again if the connection ends first.
    Own(ConsumerId, MessageId),
    /// As `Own`, on an earlier connection. It has not come again yet.
    Earlier(MessageId),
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

/// What a persistent session stores of its messages in flight.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SavedInFlight {
    /// Each with its message, if that is in the session's own queue.
    flights: Vec<(u16, Awaiting, Option<MessageId>)>,
    received: Vec<MessageId>,
    last_packet_id: u16,
}

pub(super) struct InFlight {
    pub window: WindowId,
    size: u32,
    includes_topics: bool,
    by_packet_id: HashMap<u16, (Awaiting, Origin)>,
    last_packet_id: u16,
    orphans: u32,
    earlier: BTreeMap<MessageId, u16>,
    /// Messages of the session's own queue that the client has received exactly once: lately, and before it resumed.
    received: VecDeque<(Timestamp, MessageId)>,
    received_earlier: Vec<MessageId>,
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
            received: VecDeque::new(),
            received_earlier: Vec::new(),
            releases: VecDeque::new(),
            offered: None,
            must_be_saved: false,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_packet_id.len()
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
                Some(origin) => origin,
            },
        };
        match origin {
            Origin::Topic => client.settle_topic_message(),
            Origin::Queue(consumer, message) | Origin::Group(consumer, message) | Origin::Own(consumer, message) => {
                client.settle(consumer, message, settlement)
            }
            Origin::Earlier(message) => drop(self.earlier.remove(&message)),
            Origin::Orphan => self.count_orphans(client, -1),
        }
    }

    /// The client has the message, so it must never be sent again.
    pub(super) fn mark_received(&mut self, client: &mut Client, packet_id: u16, now: Timestamp) {
        let Some((awaiting @ Awaiting::Receipt, origin)) = self.by_packet_id.get_mut(&packet_id) else { return };
        *awaiting = Awaiting::Completion;
        self.must_be_saved = true;
        if let Origin::Earlier(message) = *origin {
            *origin = Origin::Orphan;
            self.earlier.remove(&message);
            self.received_earlier.push(message);
            self.count_orphans(client, 1);
        }
        while self.received.pop_front_if(|(at, _)| now.ms_since(*at) > REMEMBERED_MS).is_some() {}
    }

    pub(super) fn complete(&mut self, client: &mut Client, packet_id: u16, now: Timestamp) {
        if let Some((_, Origin::Own(_, message))) = self.by_packet_id.get(&packet_id) {
            self.received.drain(..self.received.len().saturating_sub(REMEMBERED_MAX - 1));
            self.received.push_back((now, *message));
        }
        self.end(client, packet_id, Settlement::Ack);
    }

    /// Whether the client had this message of the session's own queue exactly once, on an earlier connection.
    pub(super) fn was_received(&mut self, message: MessageId, now: Timestamp) -> bool {
        let was_received = self.received_earlier.contains(&message);
        // The queue gives its messages in order, so it has nothing before this one.
        self.received_earlier.retain(|earlier| *earlier > message);
        self.received.extend(was_received.then_some((now, message)));
        was_received
    }

    /// The packet id and QoS with which an earlier connection was sent this message of the session's own queue.
    pub(super) fn resume(&mut self, client: &mut Client, consumer: ConsumerId, id: MessageId) -> Option<(u16, u8)> {
        // Those before it have left the queue meanwhile, as by expiry.
        while let Some(gone) = self.earlier.first_entry().filter(|earlier| *earlier.key() < id) {
            let packet_id = gone.remove();
            if self.by_packet_id.remove(&packet_id).is_some_and(|(awaiting, _)| awaiting == Awaiting::Receipt) {
                self.release_orphan(client, packet_id);
            }
        }
        let packet_id = self.earlier.remove(&id)?;
        let (awaiting, origin) = self.by_packet_id.get_mut(&packet_id)?;
        *origin = Origin::Own(consumer, id);
        Some((packet_id, if *awaiting == Awaiting::Acknowledgement { 1 } else { 2 }))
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

    /// Acknowledges what the client has received, before the rest goes back to its queues.
    pub(super) fn settle_received(&mut self, client: &mut Client) {
        self.finish_offer(client);
        for (awaiting, origin) in self.by_packet_id.values() {
            if let (
                Awaiting::Completion,
                Origin::Queue(consumer, id) | Origin::Group(consumer, id) | Origin::Own(consumer, id),
            ) = (awaiting, origin)
            {
                client.settle(*consumer, *id, Settlement::Ack);
            }
        }
    }

    pub(super) fn saved(&self) -> SavedInFlight {
        let own = |origin: &Origin| match origin {
            Origin::Own(_, message) | Origin::Earlier(message) => Some(*message),
            _ => None,
        };
        let flights =
            self.by_packet_id.iter().map(|(packet_id, (awaiting, origin))| (*packet_id, *awaiting, own(origin)));
        SavedInFlight {
            flights: flights
                .filter(|(_, awaiting, own)| own.is_some() || *awaiting != Awaiting::Acknowledgement)
                .collect(),
            received: self.received.iter().map(|(_, message)| message).chain(&self.received_earlier).copied().collect(),
            last_packet_id: self.last_packet_id,
        }
    }

    pub(super) fn restore(&mut self, client: &mut Client, mut saved: SavedInFlight) {
        (self.last_packet_id, self.received_earlier) = (saved.last_packet_id, saved.received);
        self.received_earlier.drain(..self.received_earlier.len().saturating_sub(2 * REMEMBERED_MAX));
        // In the order in which they were sent.
        saved
            .flights
            .sort_unstable_by_key(|(packet_id, ..)| packet_id.wrapping_sub(saved.last_packet_id).wrapping_sub(1));
        for (packet_id, awaiting, message) in saved.flights {
            match message {
                Some(message) if awaiting != Awaiting::Completion => {
                    self.by_packet_id.insert(packet_id, (awaiting, Origin::Earlier(message)));
                    self.earlier.insert(message, packet_id);
                }
                _ => {
                    self.received_earlier.extend(message);
                    self.release_orphan(client, packet_id);
                }
            }
        }
    }

    pub(super) fn shrink(&mut self) {
        self.by_packet_id.shrink_to_fit();
        self.releases.shrink_to_fit();
    }
}
