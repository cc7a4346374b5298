//! [`Presence`]: a connected session, as the rest of its node sees it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use super::directory::SubscriptionInfo;
use super::manager::SessionManager;
use super::subscriptions::SubscriptionState;
use super::{Session, SessionError, SessionId, record_key};
use crate::model::subscription::SubscriptionOptions;
use crate::model::time::Timestamp;
use crate::routing::mailbox::{Closing, Mailbox};

/// How long a session has to close for another. Its shard shuts it out if it takes longer.
const HAND_OVER: Duration = Duration::from_secs(4);

/// Why the broker wants a session's connection closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// Stop reading, send the answers that are still to come, and say goodbye.
    ShuttingDown,
    /// The node has lost its store or its place in the cluster.
    Failed,
    TakenOver,
    Kicked,
}

/// A subscription that an operator makes or, without options, ends. The answer is the problem, if there is one.
pub(super) type Request = (String, Option<SubscriptionOptions>, oneshot::Sender<Option<String>>);

#[derive(Default)]
pub(super) struct Shared {
    /// Absent until the session is open.
    pub session: Option<SessionId>,
    pub is_persistent: bool,
    pub subscriptions: HashMap<String, SubscriptionInfo>,
    requests: Vec<Request>,
}

pub(super) struct Presence {
    pub mailbox: Arc<Mailbox>,
    pub connected_at: Timestamp,
    pub keep_alive_s: u16,
    pub clean_start: bool,
    pub expiry_s: u32,
    pub in_flight: AtomicU32,
    pub shared: Mutex<Shared>,
    pub has_requests: AtomicBool,
    pub ending: OnceLock<Ending>,
    /// Whether the connection that takes it over asks for a clean start.
    pub is_discarded: AtomicBool,
    is_gone: AtomicBool,
    gone: Notify,
}

impl Presence {
    pub(super) fn new(mailbox: Arc<Mailbox>, options: &super::SessionOptions, now: Timestamp) -> Self {
        Self {
            mailbox,
            connected_at: now,
            keep_alive_s: options.keep_alive_s,
            clean_start: options.clean_start,
            expiry_s: options.expiry_s,
            in_flight: AtomicU32::new(0),
            shared: Mutex::default(),
            has_requests: AtomicBool::new(false),
            ending: OnceLock::new(),
            is_discarded: AtomicBool::new(false),
            is_gone: AtomicBool::new(false),
            gone: Notify::new(),
        }
    }

    pub(super) fn vhost(&self) -> &str {
        &self.mailbox.identity.vhost
    }

    pub(super) fn client_id(&self) -> &str {
        self.mailbox.identity.name.as_deref().unwrap_or_default()
    }

    pub(super) fn key(&self) -> Vec<u8> {
        record_key(self.vhost(), self.client_id().as_bytes())
    }

    pub(super) fn state_of(&self, subscription: &str) -> Option<SubscriptionState> {
        self.shared.lock().subscriptions.get(subscription).map(|listed| listed.state)
    }

    pub(super) fn set_state(&self, subscription: &str, state: SubscriptionState) {
        self.shared.lock().subscriptions.get_mut(subscription).into_iter().for_each(|listed| listed.state = state);
    }

    /// Asks for its connection to be closed, and waits a while for that.
    pub(super) async fn end(&self, why: Ending) {
        let gone = self.gone.notified();
        self.ending.get_or_init(|| why);
        self.mailbox.ask_to_close(Closing::Kicked);
        if !self.is_gone.load(Ordering::SeqCst) {
            let _ = tokio::time::timeout(HAND_OVER, gone).await;
        }
    }

    pub(super) async fn hand_over(&self, to_clean_start: bool) {
        self.is_discarded.store(to_clean_start, Ordering::Relaxed);
        self.end(Ending::TakenOver).await;
    }

    pub(super) fn ask(&self, request: Request) {
        self.shared.lock().requests.push(request);
        self.has_requests.store(true, Ordering::Release);
        self.mailbox.wake();
    }
}

/// The connected sessions of one node.
#[derive(Default)]
pub(super) struct Registry {
    by_key: Mutex<BTreeMap<Vec<u8>, Arc<Presence>>>,
    /// By virtual host, how many are open and not persistent.
    clean: Mutex<HashMap<String, u64>>,
}

impl Registry {
    pub(super) fn get(&self, key: &[u8]) -> Option<Arc<Presence>> {
        self.by_key.lock().get(key).cloned()
    }

    /// The first that are open, of those whose keys start with `prefix` and come after `after`.
    pub(super) fn page(&self, prefix: &[u8], after: Option<&[u8]>, max: usize) -> Vec<Arc<Presence>> {
        let (by_key, start) = (self.by_key.lock(), after.map_or(Bound::Included(prefix), Bound::Excluded));
        let all = by_key.range::<[u8], _>((start, Bound::Unbounded)).take_while(|(key, _)| key.starts_with(prefix));
        all.map(|(_, it)| it).filter(|it| it.shared.lock().session.is_some()).take(max).cloned().collect()
    }

    pub(super) fn count_clean(&self, vhost: &str) -> u64 {
        self.clean.lock().get(vhost).copied().unwrap_or(0)
    }

    fn change_clean(&self, vhost: &str, change: i64) {
        let mut clean = self.clean.lock();
        match clean.remove(vhost).unwrap_or(0).saturating_add_signed(change) {
            0 => {}
            count => _ = clean.insert(vhost.into(), count),
        }
    }
}

/// Keeps a presence in its registry.
pub(super) struct Registration {
    registry: Arc<Registry>,
    presence: Arc<Presence>,
}

impl Registration {
    /// Also returns the presence that had the name until now.
    pub(super) fn new(manager: &Arc<SessionManager>, presence: Presence) -> (Self, Option<Arc<Presence>>) {
        let (registry, presence) = (manager.registry().clone(), Arc::new(presence));
        let earlier = registry.by_key.lock().insert(presence.key(), presence.clone());
        (Self { registry, presence }, earlier)
    }

    pub(super) fn mark_open(&self, session: SessionId, is_persistent: bool) {
        if !is_persistent {
            self.registry.change_clean(self.vhost(), 1);
        }
        let mut shared = self.shared.lock();
        (shared.session, shared.is_persistent) = (Some(session), is_persistent);
    }
}

impl std::ops::Deref for Registration {
    type Target = Arc<Presence>;

    fn deref(&self) -> &Arc<Presence> {
        &self.presence
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Entry::Occupied(entry) = self.registry.by_key.lock().entry(self.key())
            && Arc::ptr_eq(entry.get(), &self.presence)
        {
            entry.remove();
        }
        let mut shared = self.shared.lock();
        shared.requests.clear();
        if shared.session.is_some() && !shared.is_persistent {
            self.registry.change_clean(self.vhost(), -1);
        }
        drop(shared);
        self.is_gone.store(true, Ordering::SeqCst);
        self.gone.notify_waiters();
    }
}

impl Session {
    pub(super) async fn serve_requests(&mut self) -> Result<(), SessionError> {
        self.presence.has_requests.store(false, Ordering::Release);
        let requests = std::mem::take(&mut self.presence.shared.lock().requests);
        for (text, options, answer) in requests {
            let problem = match options {
                Some(options) => self.subscribe(&text, options).await.err().map(|error| error.to_string()),
                None => {
                    self.unsubscribe(&text).await;
                    None
                }
            };
            self.save().await?;
            let _ = answer.send(problem);
        }
        Ok(())
    }
}
