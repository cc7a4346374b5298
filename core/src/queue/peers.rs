//! The nodes that use a queue: their sessions, the receipts that make their retries safe, and their leaving.

use std::collections::{BTreeMap, VecDeque};

use triq_storage::Batch;

use super::consumers::Taker;
use super::jobs::Progress;
use super::outbox::Session;
use super::pack::State;
use super::records::{PeerHead, Receipt, ReceiptRecord};
use super::{Queue, Step};
use crate::model::command::{ConsumerState, Settlement};
use crate::model::ids::NodeId;
use crate::store::layout;

const RECORD_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Peer {
    pub session: Option<u64>,
    /// Stays set while the node's consumers are expected back, after a change of owner or session.
    pub has_consumers: bool,
    pub highest_request: u64,
    receipts: BTreeMap<u64, Receipt>,
    unstored: Vec<(u64, Receipt)>,
    records: VecDeque<Filed>,
    answered_below: u64,
}

/// A stored record of receipts.
struct Filed {
    number: u64,
    kept_through: u64,
    requests: Vec<u64>,
}

impl From<&ReceiptRecord> for Filed {
    fn from(record: &ReceiptRecord) -> Self {
        let requests = record.receipts.iter().map(|(request, _)| *request).collect();
        Self { number: record.number, kept_through: record.kept_through, requests }
    }
}

impl Peer {
    pub(super) fn receipt(&self, request: u64) -> Option<&Receipt> {
        self.receipts.get(&request)
    }

    pub(super) fn note_answered_below(&mut self, request: u64) {
        self.answered_below = self.answered_below.max(request);
    }
}

impl Receipt {
    fn weight(&self) -> usize {
        match self {
            Self::Count(_) => 24,
            Self::Published(outcomes) => 16 + 16 * outcomes.len(),
            Self::Taken(ids) => 16 + 10 * ids.len(),
        }
    }
}

impl Queue {
    pub(super) fn open_peers(&mut self, heads: Vec<PeerHead>, records: Vec<ReceiptRecord>) {
        for head in heads {
            self.peers.insert(head.node, Peer { has_consumers: head.has_consumers, ..Peer::default() });
        }
        for record in records {
            let peer = self.peers.entry(record.sender).or_default();
            peer.records.push_back(Filed::from(&record));
            peer.receipts.extend(record.receipts);
        }
    }

    pub(super) fn peer_heads(&self) -> Vec<PeerHead> {
        let head = |(node, peer): (&NodeId, &Peer)| PeerHead {
            node: *node,
            has_consumers: peer.has_consumers,
            first_receipt: peer.records.front().map(|record| record.number),
        };
        self.peers.iter().map(head).collect()
    }

    /// The sessions that must be told when this owner stops.
    pub(crate) fn sessions(&self) -> impl Iterator<Item = (NodeId, u64)> {
        self.peers.iter().filter_map(|(node, peer)| Some((*node, peer.session?)))
    }

    pub(super) fn note_consumers_on(&mut self, node: NodeId) {
        let has_consumers = self.consumers.any_on(node);
        let peer = self.peers.entry(node).or_default();
        if peer.has_consumers || has_consumers {
            self.lifetime.used_at = self.now;
        }
        self.lifetime.saw_consumer |= has_consumers;
        if std::mem::replace(&mut peer.has_consumers, has_consumers) != has_consumers {
            self.commits.charge(0);
        }
    }

    pub(super) fn keep_receipt(&mut self, node: NodeId, request: u64, receipt: Receipt) {
        if let Some(peer) = self.peers.get_mut(&node) {
            self.commits.charge(receipt.weight());
            peer.unstored.push((request, receipt.clone()));
            peer.receipts.insert(request, receipt);
        }
    }

    pub(super) fn write_receipts(&mut self, batch: &mut Batch) {
        for (&sender, peer) in &mut self.peers {
            while let Some(record) = peer.records.pop_front_if(|record| record.kept_through < peer.answered_below) {
                batch.delete(self.keys.receipts(sender).number(record.number));
                record.requests.iter().for_each(|request| drop(peer.receipts.remove(request)));
            }
            let mut unstored = std::mem::take(&mut peer.unstored).into_iter().peekable();
            while unstored.peek().is_some() {
                let mut bytes = 0;
                let receipts = std::iter::from_fn(|| {
                    let next = unstored.next_if(|_| bytes < RECORD_BYTES)?;
                    bytes += next.1.weight();
                    Some(next)
                });
                self.totals.last_receipt += 1;
                // A waiting take does not hold back `answered_below`, so a record stays until a later request is answered.
                let (number, kept_through) = (self.totals.last_receipt, peer.highest_request + 1);
                let record = ReceiptRecord { sender, number, kept_through, receipts: receipts.collect() };
                batch.put(self.keys.receipts(sender).number(number), layout::encode(&record));
                peer.records.push_back(Filed::from(&record));
            }
        }
    }

    /// Starts a session: the node's consumers are gone, and what they held is unconfirmed, until [`Self::resume`].
    pub(super) fn suspend(&mut self, node: NodeId) -> Step {
        self.consumers.remove_all_on(node);
        self.for_each_held_by(node, |queue, at, _| {
            // The consumer is not stored, so this is no change to commit.
            queue.packs[at.pack].slots[at.slot].marks.state = State::Held(node, None);
            Ok(())
        })
    }

    pub(super) fn resume(&mut self, session: Session, consumers: &[ConsumerState], progress: &mut Progress) -> Step {
        let node = session.node;
        let held = consumers.iter().flat_map(|consumer| consumer.held.iter().map(|id| (consumer.id, *id)));
        for (consumer, id) in held.skip(progress.done) {
            self.commits.check_room()?;
            if let Some(at) = self.find(id)? {
                let holder = State::Held(node, Some(consumer));
                match &self.slot(at).marks.state {
                    State::Held(by, None) if *by == node => self.packs[at.pack].slots[at.slot].marks.state = holder,
                    // The last owner sent it, and died before it committed that.
                    state if state.is_waiting() => drop(self.hand_out(at, holder)),
                    _ => {}
                }
            }
            progress.done += 1;
        }
        self.for_each_held_by(node, |queue, at, consumer| match consumer {
            None => queue.end_delivery(at, Settlement::Unsent),
            Some(_) => Ok(()),
        })?;
        for state in consumers {
            let taker: Taker = (node, state.id);
            if let Some(rules) = state.rules {
                self.add_consumer(session, state.id, rules);
            }
            if let Some(consumer) = self.consumers.get_mut(taker) {
                consumer.in_flight = state.held.len() as u32;
            }
            self.consumers.give_credit(taker, state.credit);
        }
        self.note_consumers_on(node);
        Ok(())
    }

    pub(super) fn forget_node(&mut self, node: NodeId) -> Step {
        self.lifetime.saw_consumer |= self.consumers.any_on(node);
        self.consumers.remove_all_on(node);
        self.for_each_held_by(node, |queue, at, _| queue.end_delivery(at, Settlement::Retry))?;
        self.note_consumers_on(node);
        for record in self.peers.remove(&node).into_iter().flat_map(|peer| peer.records) {
            self.commits.own().delete(self.keys.receipts(node).number(record.number));
        }
        Ok(())
    }
}
