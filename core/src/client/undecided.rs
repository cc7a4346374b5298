//! A client's requests to queues that wait for an authoriser's word. Each keeps its place in the outbox meanwhile.

use super::Client;
use crate::catalog::Catalog;
use crate::catalog::access::Access;
use crate::model::command::Op;
use crate::model::ids::QueueId;
use crate::model::rights::{Denied, Right};
use crate::routing::mailbox::{Mail, Ticket};

#[derive(Clone, Copy)]
pub(super) struct Undecided {
    queue: QueueId,
    ticket: Ticket,
    /// It only asks for counts.
    is_look: bool,
}

impl Client {
    /// A request that cannot be decided yet passes, and is checked before it is sent.
    pub(super) fn check_request(&mut self, queue: QueueId, op: &Op, ticket: Ticket) -> Result<(), Denied> {
        let (access, catalog) = (&self.mailbox.access, &self.services.catalog);
        let request = Undecided { queue, ticket, is_look: matches!(op, Op::Inspect { .. }) };
        match op {
            Op::Recall(..) => {}
            _ if access.rehearse(|| request.check(access, catalog)) => self.undecided.push(request),
            _ => request.check(access, catalog)?,
        }
        Ok(())
    }

    pub(super) async fn prepare_undecided(&mut self) {
        let (access, catalog) = (&self.mailbox.access, &self.services.catalog);
        for request in &self.undecided {
            access.prepare(|| request.check(access, catalog)).await;
        }
    }

    /// Takes those out of the outbox that are not allowed by now.
    pub(super) fn refuse_undecided(&mut self) {
        for request @ Undecided { queue, ticket, .. } in std::mem::take(&mut self.undecided) {
            if let Err(denied) = request.check(&self.mailbox.access, &self.services.catalog)
                && let Some(op) = self.outbox.withdraw_request(queue, ticket)
            {
                self.mailbox.post(Mail::Reply { ticket, queue, op: op.into(), reply: Err(denied.into()) });
            }
        }
    }
}

impl Undecided {
    fn check(self, access: &Access, catalog: &Catalog) -> Result<(), Denied> {
        match self.is_look {
            true => access.check_sight(catalog, self.queue),
            false => access.check_queue(Right::Read, catalog, self.queue),
        }
    }
}
