//! [`DelayOutbox`]: what a client has published to delayed exchanges since it last flushed.

use std::sync::Arc;

use crate::model::entry::INLINE_BYTES_MAX;
use crate::routing::delayed::NewTimer;
use crate::routing::mailbox::{Mail, Mailbox, Ticket};
use crate::runtime::services::Services;
use crate::store::kinds::RecordKind;
use crate::txn::transaction::Transaction;

/// What one commit takes, well within a transaction's limit.
const COMMIT_BYTES: usize = 8 * INLINE_BYTES_MAX;

#[derive(Default)]
pub(super) struct DelayOutbox(Vec<(Ticket, NewTimer)>);

impl DelayOutbox {
    pub(super) fn push(&mut self, ticket: Ticket, timer: NewTimer) {
        self.0.push((ticket, timer));
    }

    /// Each publish is answered as a shard of sessions would answer it: stored, with no id.
    pub(super) fn send(self, services: &Arc<Services>, mailbox: &Arc<Mailbox>) {
        let mut timers = self.0.into_iter().peekable();
        while timers.peek().is_some() {
            let (mut transaction, mut tickets, mut bytes, mut added) = (Transaction::default(), Vec::new(), 0, Ok(()));
            while let Some((ticket, NewTimer { key, value })) = timers.next_if(|_| bytes < COMMIT_BYTES) {
                bytes += key.len() + value.len();
                tickets.push(ticket);
                added = added.and(transaction.put_in(RecordKind::Timers, &key, value));
            }
            let (shared, mailbox) = (services.clone(), mailbox.clone());
            services.local.spawn(async move {
                let is_stored = added.is_ok() && transaction.commit(&shared).await.is_ok();
                shared.router.delays().timer_set.notify_one();
                let counts = is_stored.then(|| vec![1; tickets.len()]);
                mailbox.post(Mail::Collected(tickets, counts));
            });
        }
    }
}
