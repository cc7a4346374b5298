//! [`Stored`]: what a connected persistent session keeps of its shard, and how it saves its changes.
//!
//! The shard stores the subscriptions. The state of exchanges is a record of the session's own, [`Progress`], so that a
//! packet id can commit together with its message. Every write of it expects the session's head, which the shard
//! replaces when another connection takes over.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::feed::Feed;
use super::hold::Hold;
use super::in_flight::SavedInFlight;
use super::kept::{Kept, KeptMessages};
use super::manager::SessionManager;
use super::source::Source;
use super::{Session, SessionError, SessionId, encode};
use crate::model::command::Settlement;
use crate::model::shard::{ShardId, ShardReply, ShardRequest, Slot, StoredSubscription, SubscriptionChange, Tenure};
use crate::store::kinds::RecordKind;
use crate::store::layout;
use crate::store::records::Record;
use crate::store::shard_keys::{ShardKeys, of_connection};
use crate::system::local::REQUEST_TIMEOUT;
use crate::txn::transaction::{Reached, Transaction, TransactionError};

/// A request to a shard is carried out in one step. With one more subscription, it still fits in a commit.
const CHANGES_BYTES: usize = 48 << 10;
/// What a change adds to a commit, besides its text.
const CHANGE_BYTES: usize = 192;
/// Of kept messages in one transaction.
const KEPT_BYTES: usize = 256 << 10;

/// The order of these fields is part of the stored format.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub flights: SavedInFlight,
    pub receipts: Vec<u16>,
}

impl Progress {
    pub(super) fn is_empty(&self) -> bool {
        self.flights.flights.is_empty() && self.receipts.is_empty()
    }
}

pub(super) struct Stored {
    pub hold: Hold,
    pub head: Record,
    pub feed: Feed,
    /// Boxed, since most sessions never have any.
    pub kept: Option<Box<KeptMessages>>,
    /// Of its subscriptions, since the shard was last told.
    pub changes: Vec<SubscriptionChange>,
    /// Whether the shard knows that the session has records outside it.
    pub keeps_records: bool,
    /// Whether the stored progress may have an exchange.
    pub has_progress: bool,
    /// Set while a commit of its progress is under way, and for good if that may or may not have been committed. A
    /// later write could then remove a packet id that was committed with its message, or be overtaken.
    pub is_progress_in_doubt: bool,
    /// See [`crate::model::shard::Opened::unsure_until`].
    pub unsure_until: u64,
    /// The position after the messages that waited when it last subscribed.
    pub collected_until: u64,
}

pub(super) fn progress_key(session: SessionId) -> Vec<u8> {
    of_connection(session.0)
}

fn kept_key(session: SessionId, packet_id: u16) -> Vec<u8> {
    [&progress_key(session)[..], &packet_id.to_be_bytes()].concat()
}

pub(super) async fn read_subscriptions(
    manager: &SessionManager,
    shard: ShardId,
    slot: Slot,
) -> Result<Vec<(StoredSubscription, Source)>, SessionError> {
    let storage = &manager.services().storage;
    let entries = tokio::time::timeout(REQUEST_TIMEOUT, storage.scan_all(ShardKeys(shard).subscriptions(slot).range()));
    let entries = entries.await.ok().and_then(Result::ok).ok_or(SessionError::Unavailable)?;
    let decode = |(key, value): &(bytes::Bytes, bytes::Bytes)| {
        let stored: StoredSubscription = layout::decode(key, value)?;
        let source = Source::of_stored(&stored).map_err(|error| layout::damaged(key, error))?;
        Ok((stored, source))
    };
    storage.stop_on_failure(entries.iter().map(decode).collect()).map_err(|_| SessionError::Unavailable)
}

/// The session's progress, and its kept messages by packet id.
pub(super) async fn read_exchanges(
    manager: &Arc<SessionManager>,
    session: SessionId,
) -> Result<(Progress, Vec<(u16, Kept)>), TransactionError> {
    let (prefix, mut after) = (progress_key(session), None);
    let (mut progress, mut kept) = (Progress::default(), Vec::new());
    loop {
        let page = manager.records(RecordKind::SessionExchanges, &prefix, after.as_deref(), 256).await?;
        for record in &page.records {
            match record.key[prefix.len()..].first_chunk() {
                Some(packet_id) => kept.push((u16::from_be_bytes(*packet_id), manager.decode(record)?)),
                None => progress = manager.decode(record)?,
            }
        }
        after = page.next;
        if after.is_none() {
            return Ok((progress, kept));
        }
    }
}

/// Returns once every node routes by the changes, with what [`ShardReply::Subscribed`] says.
pub(super) async fn send_changes(
    hold: &Hold,
    tenure: Tenure,
    changes: Vec<SubscriptionChange>,
) -> Result<u64, SessionError> {
    let (mut changes, mut collected_until) = (changes.into_iter().peekable(), 0);
    while changes.peek().is_some() {
        let mut bytes = 0;
        let some = std::iter::from_fn(|| {
            let change = changes.next_if(|_| bytes < CHANGES_BYTES)?;
            let (SubscriptionChange::Put(StoredSubscription { text, .. })
            | SubscriptionChange::Remove(text)
            | SubscriptionChange::StopCollecting(text)) = &change;
            bytes += CHANGE_BYTES + text.len();
            Some(change)
        });
        if let ShardReply::Subscribed(end) = hold.ask(ShardRequest::Subscribe(tenure, some.collect())).await? {
            collected_until = end;
        }
    }
    Ok(collected_until)
}

impl Stored {
    /// A transaction that commits only while this connection has the session.
    pub(super) fn transaction(&self) -> Result<Transaction, TransactionError> {
        let mut transaction = Transaction::default();
        transaction.expect_in(RecordKind::SessionHeads, &self.head.key, Some(&self.head))?;
        Ok(transaction)
    }

    /// Call it before the session gets any record outside its shard.
    pub(super) async fn keep_records(&mut self) -> Result<(), SessionError> {
        if !self.keeps_records {
            self.hold.ask(ShardRequest::KeepRecords(self.feed.tenure())).await?;
            self.keeps_records = true;
        }
        Ok(())
    }

    pub(super) async fn save_subscriptions(&mut self) -> Result<(), SessionError> {
        let end = send_changes(&self.hold, self.feed.tenure(), std::mem::take(&mut self.changes)).await?;
        self.collected_until = self.collected_until.max(end);
        Ok(())
    }
}

impl Session {
    pub(super) fn has_unsaved_changes(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| !stored.changes.is_empty()) || self.must_save_exchanges()
    }

    fn must_save_exchanges(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| {
            self.in_flight.must_be_saved
                || self.publishing.receipts.must_be_saved
                || stored.kept.as_ref().is_some_and(|kept| kept.must_be_saved())
        })
    }

    /// Commits whatever of a persistent session the client is about to rely on.
    pub(super) async fn save(&mut self) -> Result<(), SessionError> {
        let Some(stored) = &mut self.stored else { return Ok(()) };
        stored.save_subscriptions().await?;
        if self.must_save_exchanges() { self.save_exchanges().await } else { Ok(()) }
    }

    /// Also commits the exchanges at QoS 1, so that the next connection sends them under the same packet ids.
    pub(super) async fn save_for_resume(&mut self) -> Result<(), SessionError> {
        let Some(stored) = &self.stored else { return Ok(()) };
        let has_kept = stored.kept.as_ref().is_some_and(|kept| kept.is_changed());
        let is_needed = stored.has_progress || has_kept || !self.progress(self.publishing.receipts.saved()).is_empty();
        if is_needed { self.save_exchanges().await } else { Ok(()) }
    }

    fn progress(&self, receipts: Vec<u16>) -> Progress {
        let taken_until = self.stored.as_ref().map_or(0, |stored| stored.feed.taken_until());
        Progress { flights: self.in_flight.saved(taken_until), receipts }
    }

    /// Commits a transaction together with the session's progress, which gets these receipts. Call
    /// [`Self::prepare_to_save`] first.
    pub(super) async fn commit_with_progress(
        &mut self,
        mut transaction: Transaction,
        receipts: Vec<u16>,
    ) -> Result<Vec<Reached>, TransactionError> {
        let progress = self.progress(receipts);
        let stored = self.stored.as_mut().filter(|it| !it.is_progress_in_doubt).ok_or(TransactionError::Unavailable)?;
        transaction.expect_in(RecordKind::SessionHeads, &stored.head.key, Some(&stored.head))?;
        transaction.put_in(RecordKind::SessionExchanges, &progress_key(self.id), encode(&progress))?;
        (stored.has_progress, stored.is_progress_in_doubt) = (stored.has_progress || !progress.is_empty(), true);
        let outcome = self.manager.commit(transaction).await;
        stored.is_progress_in_doubt = matches!(outcome, Err(TransactionError::Unavailable));
        outcome
    }

    /// Commits the kept messages, which the progress may refer to.
    pub(super) async fn prepare_to_save(&mut self) -> Result<(), SessionError> {
        let Some(stored) = &mut self.stored else { return Ok(()) };
        stored.keep_records().await?;
        let unsaved = stored.kept.as_mut().map(|kept| kept.take_unsaved()).unwrap_or_default();
        let mut unsaved = unsaved.into_iter().peekable();
        while unsaved.peek().is_some() {
            let (mut transaction, mut bytes) = (stored.transaction()?, 0);
            while let Some((packet_id, (kept, from))) = unsaved.next_if(|_| bytes < KEPT_BYTES) {
                bytes += CHANGE_BYTES + kept.message.size();
                transaction.put_in(RecordKind::SessionExchanges, &kept_key(self.id, packet_id), encode(&kept))?;
                if let Some((consumer, message)) = from {
                    transaction.settle(&self.client, consumer, message, Settlement::Ack);
                }
            }
            self.manager.commit(transaction).await?;
        }
        Ok(())
    }

    async fn save_exchanges(&mut self) -> Result<(), SessionError> {
        self.prepare_to_save().await?;
        let mut transaction = Transaction::default();
        for packet_id in
            self.stored.iter_mut().flat_map(|stored| &mut stored.kept).flat_map(|kept| kept.take_obsolete())
        {
            transaction.delete_in(RecordKind::SessionExchanges, &kept_key(self.id, packet_id))?;
        }
        self.commit_with_progress(transaction, self.publishing.receipts.saved()).await?;
        (self.in_flight.must_be_saved, self.publishing.receipts.must_be_saved) = (false, false);
        Ok(())
    }
}
