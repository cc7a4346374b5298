//! [`Outbox`]: notices, held back until the commit that they depend on has landed.

use crate::model::command::{Delivery, Notice};
use crate::model::entry::Content;
use crate::model::ids::{ConsumerId, NodeId};

/// One port, for as long as nothing between it and the queue is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Session {
    pub node: NodeId,
    pub number: u64,
}

#[derive(Debug)]
pub(crate) struct Addressed {
    pub session: Session,
    pub notices: Vec<Notice>,
}

/// By how many more commits must land first: none, one or two.
#[derive(Default)]
pub(super) struct Outbox([Vec<Addressed>; 3]);

impl Outbox {
    pub(super) fn notices(&mut self, session: Session, commits_ahead: usize) -> &mut Vec<Notice> {
        let stage = &mut self.0[commits_ahead];
        let index = stage.iter().position(|addressed| addressed.session == session).unwrap_or_else(|| {
            stage.push(Addressed { session, notices: Vec::new() });
            stage.len() - 1
        });
        &mut stage[index].notices
    }

    pub(super) fn deliver(
        &mut self,
        session: Session,
        commits_ahead: usize,
        to: ConsumerId,
        delivery: Delivery<Content>,
    ) {
        let notices = self.notices(session, commits_ahead);
        match notices.last_mut() {
            Some(Notice::Deliveries(consumer, deliveries)) if *consumer == to => deliveries.push(delivery),
            _ => notices.push(Notice::Deliveries(to, vec![delivery])),
        }
    }

    pub(super) fn commit_landed(&mut self) {
        let [free, next, later] = &mut self.0;
        for addressed in next.drain(..) {
            match free.iter_mut().find(|earlier| earlier.session == addressed.session) {
                Some(earlier) => earlier.notices.extend(addressed.notices),
                None => free.push(addressed),
            }
        }
        std::mem::swap(next, later);
    }

    pub(super) fn take_free(&mut self) -> Vec<Addressed> {
        std::mem::take(&mut self.0[0])
    }
}
