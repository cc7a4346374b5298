//! Taking from one queue or several, and blocking until there is something to take.

use std::sync::Arc;

use triq_core::{Answer, Delivery, Hold, MessageId, QueueError, QueueInfo, Settlement, StreamStart, Take, Ticket};

use super::keys;
use crate::reply::Error;
use crate::state::{ConnectionState, Deadline, Watch, Woken};

/// The place of a queue among those asked, and what was taken from it.
pub(super) type Taken = (usize, Vec<Delivery>);

fn messages(answer: Result<Answer, QueueError>) -> Result<Vec<Delivery>, Error> {
    keys::or_empty(answer.map(|answer| if let Answer::Messages(found, _) = answer { found } else { Vec::new() }))
}

pub(super) async fn take_now(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    take: &Take,
) -> Result<Vec<Delivery>, Error> {
    let ticket = state.client.take(queue.id, Take { wait: false, ..take.clone() });
    match state.block(&[ticket], None, None).await {
        Woken::Answer(_, answer) => messages(answer),
        Woken::GaveUp => Ok(Vec::new()),
    }
}

/// As [`take_now`], for a blocking command. A client that goes while the claim is being stored keeps nothing.
pub(super) async fn take_unless_gone(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    take: &Take,
) -> Result<Vec<Delivery>, Error> {
    let (ticket, blocks) = (state.client.take(queue.id, take.clone()), !state.multi.is_running());
    loop {
        let Woken::Answer(_, answer) = state.block(&[ticket], until_gone(state, blocks), None).await else { continue };
        if blocks && state.is_ending {
            answer.iter().for_each(|taken| state.settle_without_reply(queue.id, taken, Settlement::Unsent));
            return Ok(Vec::new());
        }
        return messages(answer);
    }
}

/// How to wait for an answer that is sure to come. A command that `blocks` has to notice if its client goes meanwhile.
fn until_gone(state: &ConnectionState, blocks: bool) -> Option<Deadline> {
    (blocks && !state.is_ending).then_some(Deadline(None))
}

/// Waits on all the queues at once, and keeps what the first gives. A client that has gone keeps nothing.
pub(super) async fn take_first(
    state: &mut ConnectionState,
    queues: &[Arc<QueueInfo>],
    take: &Take,
    until: Deadline,
    watch: Option<Watch>,
) -> Result<Option<Taken>, Error> {
    let wait = !state.multi.is_running() && !until.has_passed();
    let mut tickets: Vec<Ticket> =
        queues.iter().map(|queue| state.client.take(queue.id, Take { wait, ..take.clone() })).collect();
    let (mut watch, arrivals) = watch.map(|watch| (watch.redefinition, watch.arrivals)).unzip();
    let arrivals = arrivals.into_iter().flatten().filter(|_| wait);
    tickets.extend(arrivals.map(|(queue, after)| state.client.await_arrival(queue, after)));
    let (mut open, mut until, mut outcome) = (tickets.clone(), wait.then_some(until), Ok(None));
    while !open.is_empty() || until.is_some() {
        let woken = state.block(&open, until.or(until_gone(state, wait)), watch.take()).await;
        // Whatever ended the wait, every take must be heard from: it may have found something at the last moment.
        if until.take().is_some() {
            open.iter().for_each(|ticket| state.client.stop_waiting(*ticket));
        }
        let Woken::Answer(ticket, answer) = woken else { continue };
        open.retain(|other| *other != ticket);
        let place = tickets.iter().position(|other| *other == ticket).unwrap_or_default();
        match messages(answer) {
            Ok(found) if found.is_empty() => {}
            Ok(found) if matches!(outcome, Ok(None)) && !(wait && state.is_ending) => {
                outcome = Ok(Some((place, found)))
            }
            Ok(found) => state.settle_without_reply(queues[place].id, &Answer::Messages(found, 0), Settlement::Unsent),
            Err(error) => outcome = outcome.and_then(|kept| kept.map(Some).ok_or(error)),
        }
    }
    outcome
}

/// Waits for the watch, and takes nothing.
pub(super) async fn wait_for(state: &mut ConnectionState, watch: Watch, until: Deadline) -> Result<(), Error> {
    let nothing = Take { max: 0, hold: Hold::Claim { timeout_ms: None, claimant: None }, wait: false };
    take_first(state, &[], &nothing, until, Some(watch)).await.map(drop)
}

/// A watch for arrivals starts from this, which must be read before the queue is looked at.
pub(super) async fn last_id(state: &mut ConnectionState, queue: &QueueInfo) -> Result<MessageId, Error> {
    if queue.spec.is_stream() {
        // Its counts include what is still being stored, which a read does not show.
        return keys::or_empty(state.broker.streams().seek(queue.id, StreamStart::Next).await);
    }
    Ok(keys::or_empty(state.broker.queues().inspect(queue.id).await)?.last_id)
}

/// Whether a command that found nothing should go round again.
pub(super) fn should_go_on(state: &ConnectionState, until: Deadline) -> bool {
    !until.has_passed() && !state.is_ending && !state.multi.is_running()
}
