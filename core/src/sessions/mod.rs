//! [`Session`]: a client that is known by a name of its own, and whose subscriptions may outlive its connection.
//!
//! A session wraps a [`Client`], and is driven by the same loop. It adds what a topic broker promises: one connection
//! for each name, retained messages, wills, delayed publishes, groups, exclusive subscriptions, and exactly-once
//! exchanges. Each exchange is known by its packet id, which the public items call its *tag*.
//!
//! A session that ends with its connection stores nothing. A *persistent* one lives in a shard (`shards`), which
//! keeps its subscriptions and what they collect. Either way, **write nothing to the client until the [`Session::flush`]
//! after it has succeeded**: that is what commits the state which the client is about to rely on.

mod admission;
mod asking;
mod attaching;
mod destination;
mod directory;
mod events;
mod exclusive;
mod feed;
mod groups;
mod hold;
mod in_flight;
mod kept;
mod lifecycle;
mod listing;
mod manager;
mod migration;
mod owner;
mod presence;
mod publish_report;
mod publisher;
mod publishing;
mod receiving;
mod releasing;
mod retained;
mod shards;
mod source;
mod stored;
mod streams;
mod subscribing;
mod subscriptions;
mod timers;
mod wills;

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use futures_util::FutureExt;
use serde::Serialize;
use tokio::time::Sleep;
use xxhash_rust::xxh3::xxh3_128;

pub use crate::model::reply::reply_topic;
pub use crate::model::subscription::{RetainHandling, SubscriptionOptions};
pub use destination::{Destination, TEXT_BODY, reply_address};
pub use directory::{SessionInfo, SubscriptionInfo};
pub use events::Attendance;
pub use lifecycle::{OpenError, Parting, SessionOptions};
pub use listing::{SessionDetails, SessionPage, Sessions};
pub(crate) use manager::SessionManager;
pub use presence::Ending;
pub use publish_report::PublishReport;
pub use publisher::Publisher;
pub use publishing::Outcome;
pub use receiving::{Offer, SessionEvent};
pub use retained::{Retained, RetainedMessages};
pub use source::{Source, is_plain_queue_name};
pub use streams::StreamStamp;
pub use subscribing::SubscribeError;
pub use subscriptions::SubscriptionState;
pub use wills::Will;

use crate::catalog::definitions::DefineError;
use crate::client::{Client, UNANSWERED_MAX};
use crate::model::message::Parts;
use crate::model::rights::Denied;
use crate::model::settings::Settings;
use crate::model::shard::SessionId;
use crate::model::time::{Now, Timestamp};
use crate::model::trace::TraceKind;
use crate::routing::mailbox::Closing;
use crate::store::layout;
use crate::system::local::REQUEST_TIMEOUT;
use crate::txn::transaction::TransactionError;

/// The session cannot go on, and what has not been written to its client must not be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SessionError {
    #[error("another connection has the session")]
    TakenOver,
    #[error("the store is unavailable")]
    Unavailable,
    #[error(transparent)]
    Denied(#[from] Denied),
}

impl From<TransactionError> for SessionError {
    fn from(error: TransactionError) -> Self {
        match error {
            TransactionError::Conflict => Self::TakenOver,
            TransactionError::Denied(denied) => denied.into(),
            _ => Self::Unavailable,
        }
    }
}

impl From<DefineError> for SessionError {
    fn from(_: DefineError) -> Self {
        Self::Unavailable
    }
}

pub struct Session {
    manager: Arc<SessionManager>,
    id: SessionId,
    client: Client,
    publishing: publishing::Publishing,
    subscriptions: subscriptions::Subscriptions,
    in_flight: in_flight::InFlight,
    retained: retained::RetainedBacklog,
    stored: Option<Box<stored::Stored>>,
    will: Option<Box<Will>>,
    /// When to look again for the queues that could not be attached.
    retry: Option<Pin<Box<Sleep>>>,
    retry_is_due: bool,
    /// Read at most once between flushes.
    now: Option<Now>,
    /// Absent until the session is open.
    attendance: Option<Attendance>,
    /// Last, so that whoever waits for the session to go finds its client gone too.
    presence: presence::Registration,
}

impl Session {
    pub fn client_id(&self) -> &str {
        self.presence.client_id()
    }

    /// Resolves when the connection should be closed. Make it once, and pin it beside the loop.
    pub fn ending(&self) -> impl Future<Output = Ending> + Send + use<> {
        let presence = Arc::clone(&self.presence);
        // An `async` block would be twice the size, and every connection holds one.
        self.client.closing().map(move |closing| match closing {
            Closing::ShuttingDown => Ending::ShuttingDown,
            Closing::Failed => Ending::Failed,
            Closing::Kicked => presence.ending.get().copied().unwrap_or(Ending::Kicked),
        })
    }

    /// Takes a message for [`Self::flush`] to send on. Above QoS 0 it has a packet id, and gets a
    /// [`SessionEvent::Published`]. At QoS 2 the packet id is taken until [`Self::release`], and a repeat is only answered.
    pub fn publish(&mut self, parts: &Parts<'_>, delay_s: Option<u32>, packet_id: u16) {
        self.publishing.accept(&mut self.client, parts, delay_s, packet_id);
    }

    /// See [`Client::pace_publishes`].
    pub async fn pace_publishes(&mut self) {
        self.client.pace_publishes().await;
    }

    /// Answers a message in its turn, with [`Outcome::BadDestination`].
    pub fn refuse(&mut self, qos: u8, packet_id: u16) {
        self.publishing.refuse(qos, packet_id);
    }

    /// As [`Self::refuse`], and has traces show the message.
    pub fn refuse_message(&mut self, parts: &Parts<'_>, packet_id: u16) {
        self.client.trace(TraceKind::Refused, Some("bad_destination"), Some(parts));
        self.refuse(parts.qos, packet_id);
    }

    /// Ends an exactly-once publish. `false` if none has this packet id.
    pub fn release(&mut self, packet_id: u16) -> bool {
        self.publishing.release(packet_id)
    }

    /// How many publishes have no answer yet.
    pub fn unanswered(&self) -> usize {
        self.publishing.unanswered()
    }

    /// Whether a publish would make more than `limit` that are unanswered or unreleased.
    pub fn would_exceed(&self, limit: usize, qos: u8, packet_id: u16) -> bool {
        self.publishing.would_exceed(limit, qos, packet_id)
    }

    /// Whether to go on reading from the connection.
    pub fn has_room(&self) -> bool {
        // Those that are answered without being routed wait in line too.
        self.client.has_room() && self.unanswered() < UNANSWERED_MAX
    }

    /// As [`Client::has_full_batch`].
    pub fn has_full_batch(&self) -> bool {
        self.client.has_full_batch()
    }

    /// Returns when [`Self::next_event`] or [`Self::flush`] may have something new to do. It is safe to cancel.
    pub async fn wait(&mut self) {
        let Some(retry) = &mut self.retry else { return self.client.wait().await };
        tokio::select! {
            () = self.client.wait() => {}
            () = retry => (self.retry, self.retry_is_due) = (None, true),
        }
    }

    /// Sends and commits all that is buffered. It must not be cancelled.
    pub async fn flush(&mut self) -> Result<(), SessionError> {
        self.now = None;
        self.in_flight.finish_offer(&mut self.client);
        self.pass_on_finished();
        let unsaved = self.has_unsaved_changes() || self.stored.as_mut().is_some_and(|it| it.feed.wants_read());
        let asked = self.presence.has_requests.load(Ordering::Acquire);
        if unsaved || asked || self.retry_is_due || self.publishing.has_staged() || self.retained.wants_page() {
            // Boxed, so that a connection's memory does not grow by what it seldom does.
            Box::pin(self.do_slow_work()).await?;
        }
        self.presence.in_flight.store(self.in_flight.len() as u32, Ordering::Relaxed);
        self.stored.iter_mut().for_each(|stored| stored.feed.flush());
        self.client.flush().await;
        Ok(())
    }

    async fn do_slow_work(&mut self) -> Result<(), SessionError> {
        self.client.flush().await;
        self.send_staged().await?;
        self.serve_requests().await?;
        if std::mem::take(&mut self.retry_is_due) {
            self.attach_waiting().await;
        }
        // First, since a subscription must be in force before the retained messages are read for it.
        self.save().await?;
        if self.retained.wants_page() {
            self.retained.read_page(&self.manager, self.presence.vhost()).await?;
            self.client.mailbox().wake();
        }
        if let Some(stored) = &mut self.stored
            && stored.feed.wants_read()
        {
            let read = tokio::time::timeout(REQUEST_TIMEOUT, stored.feed.read()).await;
            let read = read.map(|read| self.manager.services().storage.stop_on_failure(read));
            read.ok().and_then(Result::ok).ok_or(SessionError::Unavailable)?;
            self.client.mailbox().wake();
        }
        Ok(())
    }

    /// Gives back the memory that a burst has left behind.
    pub fn rest(&mut self) {
        self.in_flight.shrink();
        self.publishing.shrink();
        self.stored.iter_mut().for_each(|stored| stored.feed.shrink());
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.manager.settings()
    }

    pub fn now(&mut self) -> Timestamp {
        let now = self.steady_now();
        now.on_wall_clock(now.time)
    }

    fn steady_now(&mut self) -> Now {
        *self.now.get_or_insert_with(|| self.manager.steady_now())
    }
}

/// The key of a record about something that has a name in a virtual host. Keys sort as their names do, except that a
/// long name is cut short and told apart by its hash.
fn record_key(vhost: &str, name: &[u8]) -> Vec<u8> {
    let mut key = key_prefix(vhost, name);
    if name.len() >= KEYED_NAME_BYTES {
        key.extend(xxh3_128(name).to_be_bytes());
    }
    key
}

const KEYED_NAME_BYTES: usize = 1024;

/// What the key of every name that starts with `start` starts with.
fn key_prefix(vhost: &str, start: &[u8]) -> Vec<u8> {
    [&crate::txn::strings::vhost_prefix(vhost), &start[..start.len().min(KEYED_NAME_BYTES)]].concat()
}

fn encode(value: &impl Serialize) -> Bytes {
    layout::encode(value)
}
