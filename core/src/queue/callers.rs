//! [`Callers`]: the nodes that use a queue, their sessions, and the receipts that make it safe to send a request again.

use std::collections::{BTreeMap, VecDeque};

use triq_storage::Batch;

use super::blocked::Step;
use super::commit::Commits;
use super::records::{CallerHead, QueueHead, Receipt, ReceiptRecord};
use crate::model::command::{Command, Commands};
use crate::model::ids::NodeId;
use crate::store::layout::{self, QueueKeys};

/// With one more receipt, a record still fits in a stored value.
const RECORD_BYTES: usize = 64 << 10;
/// How many old records one commit deletes for each caller. It is more than a commit can add.
const DELETIONS_MAX: usize = 64;

/// One node's exchange with the queue, for as long as nothing between them is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallerSession {
    pub node: NodeId,
    pub number: u64,
}

#[derive(Default)]
struct Caller {
    session: Option<u64>,
    /// Stays set while the node's consumers are expected back, after a change of owner or session.
    has_consumers: bool,
    highest_request: u64,
    /// The node has the replies to all requests below this one.
    answered_below: u64,
    receipts: BTreeMap<u64, Receipt>,
    unstored: Vec<(u64, Receipt)>,
    stored: VecDeque<StoredReceipts>,
}

/// What is needed to delete a [`ReceiptRecord`].
struct StoredReceipts {
    number: u64,
    kept_through: u64,
    requests: Vec<u64>,
}

impl From<&ReceiptRecord> for StoredReceipts {
    fn from(record: &ReceiptRecord) -> Self {
        let requests = record.receipts.iter().map(|(request, _)| *request).collect();
        Self { number: record.number, kept_through: record.kept_through, requests }
    }
}

impl Receipt {
    fn weight(&self) -> usize {
        match self {
            Self::Count(_) => 24,
            Self::Published(runs) => 16 + 16 * runs.len(),
            Self::Taken(ids) => 16 + 10 * ids.len(),
        }
    }
}

pub(crate) struct Callers {
    keys: QueueKeys,
    nodes: BTreeMap<NodeId, Caller>,
    keeps_receipts: bool,
    last_record: u64,
}

impl Callers {
    /// Without `records`, no receipts are kept: only in a cluster can a request be sent twice.
    pub(super) fn open(keys: QueueKeys, head: &QueueHead, records: Option<Vec<ReceiptRecord>>) -> Self {
        let known = |head: &CallerHead| (head.node, Caller { has_consumers: head.has_consumers, ..Caller::default() });
        let mut nodes: BTreeMap<NodeId, Caller> = head.callers.iter().map(known).collect();
        let keeps_receipts = records.is_some();
        for record in records.unwrap_or_default() {
            let caller = nodes.entry(record.sender).or_default();
            caller.stored.push_back(StoredReceipts::from(&record));
            caller.receipts.extend(record.receipts);
        }
        Self { keys, nodes, keeps_receipts, last_record: head.last_receipt }
    }

    pub(super) fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.nodes.keys().copied()
    }

    pub(super) fn sessions(&self) -> impl Iterator<Item = CallerSession> {
        self.nodes.iter().filter_map(|(node, caller)| Some(CallerSession { node: *node, number: caller.session? }))
    }

    /// Goes on with a session from before the queue was unloaded.
    pub(super) fn restore(&mut self, session: CallerSession) {
        self.nodes.entry(session.node).or_default().session = Some(session.number);
    }

    /// `false` if the commands neither belong to the node's current session nor start a newer one.
    pub(super) fn accept(&mut self, node: NodeId, batch: &Commands) -> bool {
        let caller = self.nodes.entry(node).or_default();
        if matches!(batch.commands.first(), Some(Command::Suspend)) {
            caller.session = caller.session.max(Some(batch.session));
        }
        if caller.session != Some(batch.session) {
            return false;
        }
        caller.answered_below = caller.answered_below.max(batch.answered_below);
        for command in &batch.commands {
            if let Command::Request(request, _) = command {
                caller.highest_request = caller.highest_request.max(*request);
            }
        }
        true
    }

    /// Whether any node but `except` has consumers, or had them under the last owner and has yet to say otherwise.
    pub(super) fn expects_consumers(&self, except: Option<NodeId>) -> bool {
        self.nodes.iter().any(|(node, caller)| caller.has_consumers && Some(*node) != except)
    }

    /// Returns what was known before.
    pub(super) fn set_has_consumers(&mut self, node: NodeId, has_consumers: bool) -> bool {
        std::mem::replace(&mut self.nodes.entry(node).or_default().has_consumers, has_consumers)
    }

    pub(super) fn expect_no_consumers(&mut self) {
        self.nodes.values_mut().for_each(|caller| caller.has_consumers = false);
    }

    pub(super) fn keeps_receipts(&self) -> bool {
        self.keeps_receipts
    }

    pub(super) fn receipt(&self, node: NodeId, request: u64) -> Option<&Receipt> {
        self.nodes.get(&node)?.receipts.get(&request)
    }

    /// Stores a receipt with the next commit, in place of any earlier one for the request.
    pub(super) fn keep_receipt(&mut self, node: NodeId, request: u64, receipt: Receipt, commits: &mut Commits) {
        if let Some(caller) = self.nodes.get_mut(&node) {
            commits.charge(receipt.weight());
            caller.unstored.pop_if(|(earlier, _)| *earlier == request);
            caller.unstored.push((request, receipt.clone()));
            caller.receipts.insert(request, receipt);
        }
    }

    /// Forgets a node that has left the cluster, and deletes its receipts.
    pub(super) fn remove(&mut self, node: NodeId, commits: &mut Commits) -> Step {
        if let Some(caller) = self.nodes.get_mut(&node) {
            while let Some(record) = caller.stored.front() {
                commits.reserve(())?;
                commits.own().delete(self.keys.receipts(node).number(record.number));
                caller.stored.pop_front();
            }
        }
        self.nodes.remove(&node);
        Ok(())
    }

    /// Stores the new receipts, deletes those that are no longer needed, and fills in the callers' part of `head`.
    pub(super) fn write_changes(&mut self, batch: &mut Batch, head: &mut QueueHead) {
        for (&sender, caller) in &mut self.nodes {
            let answered_below = caller.answered_below;
            let spent = std::iter::from_fn(|| caller.stored.pop_front_if(|old| old.kept_through < answered_below));
            for record in spent.take(DELETIONS_MAX) {
                batch.delete(self.keys.receipts(sender).number(record.number));
                record.requests.iter().for_each(|request| drop(caller.receipts.remove(request)));
            }
            let mut unstored = std::mem::take(&mut caller.unstored).into_iter().peekable();
            while unstored.peek().is_some() {
                let mut bytes = 0;
                let receipts = std::iter::from_fn(|| {
                    let next = unstored.next_if(|_| bytes < RECORD_BYTES)?;
                    bytes += next.1.weight();
                    Some(next)
                });
                self.last_record += 1;
                // A waiting take does not hold back `answered_below`, so a record stays until a later request is
                // answered.
                let (number, kept_through) = (self.last_record, caller.highest_request + 1);
                let record = ReceiptRecord { sender, number, kept_through, receipts: receipts.collect() };
                batch.put(self.keys.receipts(sender).number(number), layout::encode(&record));
                caller.stored.push_back(StoredReceipts::from(&record));
            }
            let first_receipt = caller.stored.front().map(|record| record.number);
            head.callers.push(CallerHead { node: sender, has_consumers: caller.has_consumers, first_receipt });
        }
        head.last_receipt = self.last_record;
    }
}
