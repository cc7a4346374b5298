//! [`Backlog`]: the arrivals and departures of one node that are yet to be published.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::roll::Visit;
use crate::model::client_events::Departure;
use crate::model::time::Timestamp;

/// Past this, a connection that ends before its arrival is published goes unannounced. Any other notice belongs to a
/// connection that is open or on a roll, so those bound the rest.
const NOTICES_MAX: usize = 50_000;

#[derive(Clone)]
pub(super) struct Notice {
    pub vhost: String,
    pub client_id: String,
    pub visit: Visit,
    /// Without one, it is an arrival.
    pub departure: Option<(Departure, Timestamp)>,
    /// Whether the arrival before this departure was announced.
    pub is_on_roll: bool,
}

#[derive(Default)]
struct Waiting {
    notices: BTreeMap<u64, Notice>,
    last_place: u64,
    /// Those up to here may be in a commit.
    taken_until: u64,
}

impl Waiting {
    fn add(&mut self, notice: Notice) -> u64 {
        self.last_place += 1;
        self.notices.insert(self.last_place, notice);
        self.last_place
    }
}

#[derive(Default)]
pub(crate) struct Backlog {
    waiting: Mutex<Waiting>,
    added: Notify,
    /// The place of the last notice that has been dealt with.
    done_until: watch::Sender<u64>,
}

impl Backlog {
    pub(super) fn add_arrival(&self, notice: Notice) -> u64 {
        let place = self.waiting.lock().add(notice);
        self.added.notify_one();
        place
    }

    /// `None` if there is no room for it. The client's last event is then still the departure before this visit.
    pub(super) fn add_departure(&self, notice: Notice, arrival: Option<u64>) -> Option<u64> {
        let mut waiting = self.waiting.lock();
        if waiting.notices.len() >= NOTICES_MAX && arrival.is_none_or(|place| place > waiting.taken_until) {
            let arrival = arrival.and_then(|place| waiting.notices.remove(&place));
            metrics::counter!("triq_client_events_dropped_total").increment(1 + u64::from(arrival.is_some()));
            return None;
        }
        let place = waiting.add(notice);
        self.added.notify_one();
        Some(place)
    }

    /// Waits for notices, and returns the first with the place of the last of them. They stay until [`Self::finish`].
    pub(super) async fn first(&self, max: usize) -> (Vec<Notice>, u64) {
        loop {
            {
                let mut waiting = self.waiting.lock();
                if let Some(&last) = waiting.notices.keys().take(max).next_back() {
                    waiting.taken_until = waiting.taken_until.max(last);
                    return (waiting.notices.values().take(max).cloned().collect(), last);
                }
            }
            self.added.notified().await;
        }
    }

    pub(super) fn finish(&self, until: u64) {
        let mut waiting = self.waiting.lock();
        waiting.notices = waiting.notices.split_off(&(until + 1));
        self.done_until.send_replace(until);
    }

    pub(super) async fn passed(&self, place: u64) {
        let _ = self.done_until.subscribe().wait_for(|done| *done >= place).await;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.lock().notices.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::access::Access;
    use crate::model::identity::Identity;
    use crate::model::ids::{ClientId, NodeId};
    use crate::model::message::Protocol;
    use crate::routing::mailbox::Mailbox;

    #[tokio::test]
    async fn a_full_backlog_drops_whole_visits_and_keeps_the_end_of_one_that_is_announced() {
        let mailbox = Mailbox::new(ClientId { node: NodeId(1), serial: 1 }, Identity::new(Protocol::Mqtt), Access::Own);
        let visit = Visit::new(&mailbox, Timestamp(0), None);
        let notice = Notice { vhost: "/".into(), client_id: "c".into(), visit, departure: None, is_on_roll: false };
        let backlog = Backlog::default();
        let announced = backlog.add_arrival(notice.clone());
        backlog.finish(backlog.first(1).await.1);
        for _ in 0..NOTICES_MAX {
            backlog.add_departure(notice.clone(), Some(backlog.add_arrival(notice.clone())));
        }
        assert_eq!(backlog.waiting.lock().notices.len(), NOTICES_MAX);
        assert!(backlog.add_departure(notice, Some(announced)).is_some());
    }
}
