//! Taking from one queue or several, and blocking until there is something to take.

use std::sync::Arc;

use triq_core::{Answer, Delivery, QueueError, QueueInfo, Settlement, Take, Ticket};

use super::keys;
use crate::reply::Error;
use crate::session::{Deadline, Session, Woken};

/// How often a blocked command looks again for what no queue can announce, such as a key that does not exist yet.
pub(super) const LOOK_AGAIN_MS: u64 = 50;

/// The place of a queue among those asked, and what was taken from it.
pub(super) type Taken = (usize, Vec<Delivery>);

fn messages(answer: Result<Answer, QueueError>) -> Result<Vec<Delivery>, Error> {
    keys::or_empty(answer.map(|answer| if let Answer::Messages(found, _) = answer { found } else { Vec::new() }))
}

pub(super) async fn take_now(session: &mut Session, queue: &QueueInfo, take: &Take) -> Result<Vec<Delivery>, Error> {
    let ticket = session.client.take(queue.id, Take { wait: false, ..take.clone() });
    match session.block(&[ticket], None).await {
        Woken::Answer(_, answer) => messages(answer),
        Woken::GaveUp => Ok(Vec::new()),
    }
}

/// Waits on all the queues at once, and keeps what the first gives. A client that has gone keeps nothing.
pub(super) async fn take_first(
    session: &mut Session,
    queues: &[Arc<QueueInfo>],
    take: &Take,
    until: Deadline,
) -> Result<Option<Taken>, Error> {
    let wait = !session.multi.is_running();
    let tickets: Vec<Ticket> =
        queues.iter().map(|queue| session.client.take(queue.id, Take { wait, ..take.clone() })).collect();
    let (mut open, mut until, mut outcome) = (tickets.clone(), wait.then_some(until), Ok(None));
    while !open.is_empty() || until.is_some() {
        let woken = session.block(&open, until).await;
        // Whatever ended the wait, every take must be heard from: it may have found something at the last moment.
        if until.take().is_some() {
            open.iter().for_each(|ticket| session.client.stop_waiting(*ticket));
        }
        let Woken::Answer(ticket, answer) = woken else { continue };
        open.retain(|other| *other != ticket);
        let place = tickets.iter().position(|other| *other == ticket).unwrap_or_default();
        match messages(answer) {
            Ok(found) if found.is_empty() => {}
            Ok(found) if matches!(outcome, Ok(None)) && !(wait && session.is_ending) => {
                outcome = Ok(Some((place, found)))
            }
            Ok(found) => session.settle_unheard(queues[place].id, &Answer::Messages(found, 0), Settlement::Unsent),
            Err(error) => outcome = outcome.and_then(|kept| kept.map(Some).ok_or(error)),
        }
    }
    outcome
}

/// Whether a command that found nothing should go round again.
pub(super) fn should_go_on(session: &Session, until: Deadline) -> bool {
    !until.has_passed() && !session.is_ending && !session.multi.is_running()
}
