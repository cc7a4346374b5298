//! Client events: the messages that say who has connected, and who has gone and why.
//!
//! A connection holds an [`Attendance`], which leaves its coming and going in its node's [`Backlog`]. The `announcer`
//! publishes them, each in one commit with the `Roll` of its client id. So the nodes agree on the order of a client's
//! events, and whatever a dead node has announced is there for the leader to take back.

mod announcer;
mod backlog;
mod roll;

use std::sync::Arc;
use std::time::Duration;

pub(super) use announcer::start;
pub(super) use backlog::Backlog;
pub(super) use roll::SessionTerms;

use super::manager::SessionManager;
use crate::model::client_events::{self, Departure};
use crate::model::time::Timestamp;
use crate::routing::listening::has_listener;
use crate::routing::mailbox::{Closing, Mailbox};
use crate::runtime::services::Services;
use backlog::Notice;
use roll::{CONNECTED, DISCONNECTED, Visit};

/// How long a closing connection waits for its event. It is less than a takeover waits for the connection.
const PUBLISH_WAIT: Duration = Duration::from_secs(3);

/// Has a connection announced on `$SYS/brokers/`, now and when this is dropped.
pub struct Attendance {
    manager: Arc<SessionManager>,
    mailbox: Arc<Mailbox>,
    connected_at: Timestamp,
    /// Where its arrival stood in the backlog, if anyone was listening then.
    arrival: Option<u64>,
    has_ended: bool,
}

fn is_heard(services: &Services, vhost: &str, topic: &str) -> bool {
    has_listener((&services.catalog, &services.subscribers, &services.session_routes), vhost, topic.as_bytes())
}

impl Attendance {
    pub(crate) fn begin(manager: &Arc<SessionManager>, mailbox: &Arc<Mailbox>) -> Self {
        Self::with_terms(manager, mailbox, manager.now(), None)
    }

    pub(super) fn with_terms(
        manager: &Arc<SessionManager>,
        mailbox: &Arc<Mailbox>,
        connected_at: Timestamp,
        terms: Option<SessionTerms>,
    ) -> Self {
        let mut attendance =
            Self { manager: manager.clone(), mailbox: mailbox.clone(), connected_at, arrival: None, has_ended: false };
        // Whoever listens only for departures must hear of those that a node's death causes, too.
        if attendance.is_heard(&[CONNECTED, DISCONNECTED]) {
            let notice = attendance.notice(terms, None);
            attendance.arrival = Some(manager.events().add_arrival(notice));
        }
        attendance
    }

    fn is_heard(&self, events: &[&str]) -> bool {
        let (node, client_id) = (self.mailbox.client.node, roll::client_id(&self.mailbox));
        let mut topics = events.iter().map(|event| client_events::topic(node, &client_id, event));
        topics.any(|topic| is_heard(self.manager.services(), &self.mailbox.identity.vhost, &topic))
    }

    fn notice(&self, terms: Option<SessionTerms>, departure: Option<Departure>) -> Notice {
        Notice {
            vhost: self.mailbox.identity.vhost.clone(),
            client_id: roll::client_id(&self.mailbox).into(),
            visit: Visit::new(&self.mailbox, self.connected_at, terms),
            departure: departure.map(|why| (why, self.manager.now())),
            is_on_roll: self.arrival.is_some(),
        }
    }

    /// Why the broker has asked the connection to close, if it has.
    pub fn dismissal(&self) -> Option<Departure> {
        let (Mailbox { access, identity, .. }, now) = (&*self.mailbox, self.manager.now());
        Some(match self.mailbox.closing()? {
            Closing::ShuttingDown => Departure::ShuttingDown,
            Closing::Failed => Departure::InternalError,
            Closing::Kicked if access.has_expired(now) => Departure::Expired,
            Closing::Kicked if access.is_banned(&self.manager.definitions(), identity, now) => Departure::Banned,
            Closing::Kicked if !access.is_current(&self.manager.definitions()) => Departure::NotAuthorized,
            Closing::Kicked => Departure::Kicked,
        })
    }

    /// It takes effect at once. The future waits a while for the event to be published, so that it comes before those
    /// of the client's next connection on any node.
    pub fn end(mut self, why: Departure) -> impl Future<Output = ()> + Send + use<> {
        let (place, manager) = (self.leave(why), self.manager.clone());
        async move {
            if let Some(place) = place {
                let _ = tokio::time::timeout(PUBLISH_WAIT, manager.events().passed(place)).await;
            }
        }
    }

    /// Returns the place of the event in the backlog, if there is to be one.
    fn leave(&mut self, why: Departure) -> Option<u64> {
        let is_due = !std::mem::replace(&mut self.has_ended, true)
            && !self.manager.services().local.is_stopped()
            && (self.arrival.is_some() || self.is_heard(&[DISCONNECTED]));
        is_due.then(|| self.manager.events().add_departure(self.notice(None, Some(why)), self.arrival))?
    }
}

impl Drop for Attendance {
    fn drop(&mut self) {
        if !self.has_ended {
            self.leave(self.dismissal().unwrap_or(Departure::ConnectionLost));
        }
    }
}
