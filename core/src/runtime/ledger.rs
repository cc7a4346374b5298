//! [`Ledger`]: a port's own account of its consumers, from which any new owner can rebuild them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::command::{ConsumerRules, ConsumerState, Delivery};
use crate::model::entry::Content;
use crate::model::ids::{ConsumerId, IdMap, MessageId};
use crate::routing::connections::ConnectionInfo;
use crate::routing::mailbox::Mailbox;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsumerInfo {
    pub connection: ConnectionInfo,
    /// Whether messages are sent to it unasked. If not, it holds what it took, or is waiting in a take.
    pub is_attached: bool,
    pub unacked: u64,
    /// How many more it can be sent now.
    pub room: u32,
}

pub(super) struct ConsumerAccount {
    pub mailbox: Arc<Mailbox>,
    /// From when the queue has accepted it as a consumer until it is cancelled.
    pub rules: Option<ConsumerRules>,
    pub credit: u32,
    cancelled: bool,
    /// Each with its place among all that were passed to the mailbox.
    held: IdMap<MessageId, u64>,
    passed_on: u64,
}

#[derive(Default)]
pub(super) struct Ledger(IdMap<ConsumerId, ConsumerAccount>);

impl Ledger {
    pub(super) fn open(&mut self, id: ConsumerId, mailbox: Arc<Mailbox>) {
        self.0.insert(
            id,
            ConsumerAccount { mailbox, rules: None, credit: 0, cancelled: false, held: IdMap::default(), passed_on: 0 },
        );
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The account, if it still takes deliveries.
    pub(super) fn active(&mut self, id: ConsumerId) -> Option<&mut ConsumerAccount> {
        self.0.get_mut(&id).filter(|account| !account.cancelled)
    }

    pub(super) fn settle(&mut self, id: ConsumerId, messages: &[MessageId]) {
        let Some(account) = self.0.get_mut(&id) else { return };
        for message in messages {
            account.held.remove(message);
        }
        if account.cancelled && account.held.is_empty() {
            self.0.remove(&id);
        }
    }

    /// Stops its deliveries. Returns what it holds: those among the first `handed`, and those that its client never saw.
    pub(super) fn cancel(&mut self, id: ConsumerId, handed: u64) -> [Vec<MessageId>; 2] {
        let mut held = [Vec::new(), Vec::new()];
        if let Some(account) = self.0.get_mut(&id) {
            (account.cancelled, account.rules, account.credit) = (true, None, 0);
            account.held.iter().for_each(|(message, place)| held[usize::from(*place >= handed)].push(*message));
            held.iter_mut().for_each(|messages| messages.sort_unstable());
        }
        self.settle(id, &[]);
        held
    }

    pub(super) fn states(&self) -> Vec<ConsumerState> {
        let state = |(id, account): (&ConsumerId, &ConsumerAccount)| {
            let mut held: Vec<MessageId> = account.held.keys().copied().collect();
            held.sort_unstable();
            ConsumerState { id: *id, rules: account.rules, credit: account.credit, held }
        };
        let mut states: Vec<ConsumerState> = self.0.iter().map(state).collect();
        states.sort_unstable_by_key(|state| state.id);
        states
    }

    /// Those that are attached or hold something.
    pub(super) fn consumers(&self) -> impl Iterator<Item = ConsumerInfo> {
        self.0.values().filter(|account| account.rules.is_some() || !account.held.is_empty()).map(|account| {
            ConsumerInfo {
                connection: ConnectionInfo::of(&account.mailbox),
                is_attached: account.rules.is_some(),
                unacked: account.held.len() as u64,
                room: account.credit,
            }
        })
    }

    /// The connection of each of these messages that a consumer here holds.
    pub(super) fn holders(&self, ids: &[MessageId]) -> Vec<(MessageId, ConnectionInfo)> {
        let accounts = self.0.values().filter(|account| !account.held.is_empty());
        let held = accounts.flat_map(|it| ids.iter().filter(|id| it.held.contains_key(id)).map(move |id| (*id, it)));
        held.map(|(id, account)| (id, ConnectionInfo::of(&account.mailbox))).collect()
    }

    /// Takes over the accounts of another ledger.
    pub(super) fn append(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = (ConsumerId, Arc<Mailbox>)> {
        self.0.drain().map(|(id, account)| (id, account.mailbox))
    }
}

impl ConsumerAccount {
    pub(super) fn hold(&mut self, deliveries: &[Delivery<Content>]) {
        self.held.extend(deliveries.iter().map(|delivery| delivery.id).zip(self.passed_on..));
        self.passed_on += deliveries.len() as u64;
    }
}
