//! [`Admission`]: how many connections a node takes, so that clients cannot use up the files that its store needs.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::Either;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use triq_core::{Clock, Throttle};

use crate::config::{ListenerConfig, Service};

/// Open files that are kept for the store, the listeners, the links to other nodes, and the connections that are being
/// refused.
const RESERVED_FILES: u64 = 384;
/// HTTP has slots of its own, so that a node that is full of clients still answers its probes and its operator.
const HTTP_CONNECTIONS_MAX: u64 = 1024;
/// How many connections over a limit are being told so at once, and for how long. Any more are closed without a word.
const REFUSALS_AT_ONCE: usize = 32;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct ConnectionLimit {
    free: Arc<Semaphore>,
    /// What a connection is told when no slot is free.
    limit: &'static str,
}

impl ConnectionLimit {
    fn new(count: u64, limit: &'static str) -> Self {
        Self { free: Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS as u64) as usize)), limit }
    }

    fn take(&self) -> Result<OwnedSemaphorePermit, &'static str> {
        self.free.clone().try_acquire_owned().map_err(|_| self.limit)
    }
}

#[derive(Clone)]
pub(crate) struct Admission {
    /// Each field has one limit for clients, and one for HTTP.
    node: [ConnectionLimit; 2],
    refusals: [ConnectionLimit; 2],
}

/// Raises the process's limit of open files as far as it may go, since it is usually 1,024. Returns the new limit.
pub(crate) fn raise_file_limit() -> u64 {
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
        tracing::info!(%error, "cannot raise the limit of open files");
    }
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

impl Admission {
    pub(crate) fn new(max_connections: Option<u64>) -> Self {
        let files = raise_file_limit();
        let usable = files - RESERVED_FILES.min(files / 4 * 3);
        let http = HTTP_CONNECTIONS_MAX.min(usable / 8);
        let clients = match max_connections.filter(|most| *most <= usable - http) {
            Some(most) => {
                ConnectionLimit::new(most, "the node has as many connections as limits.max_connections allows")
            }
            None => {
                if max_connections.is_some() {
                    tracing::warn!("the limit of {files} open files allows only {} connections", usable - http);
                }
                ConnectionLimit::new(
                    usable - http,
                    "the node has as many connections as its limit of open files allows",
                )
            }
        };
        Self {
            node: [clients, ConnectionLimit::new(http, "the node has as many HTTP connections as it allows")],
            refusals: [(); 2].map(|()| ConnectionLimit::new(REFUSALS_AT_ONCE as u64, "")),
        }
    }

    pub(crate) fn for_listener(&self, listener: &ListenerConfig) -> ListenerLimits {
        let kind = usize::from(listener.service == Service::Http);
        let own =
            |most| ConnectionLimit::new(most, "the listener has as many connections as its max_connections allows");
        ListenerLimits {
            node: self.node[kind].clone(),
            own: listener.max_connections.map(own),
            refusals: self.refusals[kind].clone(),
        }
    }
}

/// The limits that hold for one listener.
pub(crate) struct ListenerLimits {
    node: ConnectionLimit,
    own: Option<ConnectionLimit>,
    refusals: ConnectionLimit,
}

/// Holds a connection's slot until it is dropped.
pub(crate) struct Permit {
    _slots: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
    /// The limit that the connection is over, if it is let in only to be told so.
    pub refusal: Option<&'static str>,
}

impl ListenerLimits {
    /// `None` if the connection must be closed at once.
    pub(crate) fn admit(&self) -> Option<Permit> {
        static LOG: Throttle = Throttle::new();
        let own = self.own.as_ref().map(ConnectionLimit::take).transpose();
        match own.and_then(|own| Ok((self.node.take()?, own))) {
            Ok(slots) => Some(Permit { _slots: slots, refusal: None }),
            Err(limit) => {
                metrics::counter!("triq_connections_refused_total").increment(1);
                if let Some(held_back) = LOG.allow(Clock::System.now()) {
                    tracing::warn!(held_back, "connection_refused: {limit}");
                }
                Some(Permit { _slots: (self.refusals.take().ok()?, None), refusal: Some(limit) })
            }
        }
    }
}

impl Permit {
    /// The `usual` time-out, or a short one for a connection that is being refused.
    pub(crate) fn time_limit(&self, usual: Duration) -> Duration {
        self.refusal.map_or(usual, |_| REFUSAL_TIMEOUT)
    }

    /// Keeps the slot until the connection has been served. The future is hardly larger than the one it is given.
    pub(crate) fn during(self, serving: impl Future<Output = ()>) -> impl Future<Output = ()> {
        match self.refusal {
            None => Either::Left(serving),
            Some(_) => Either::Right(Box::pin(tokio::time::timeout(REFUSAL_TIMEOUT, serving).map(drop))),
        }
        .map(move |()| drop(self))
    }
}
