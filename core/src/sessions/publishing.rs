//! What a session publishes, and the answer to each publish in its turn.
//!
//! Most messages go straight to the [`Client`]. One that needs a record written (a retained or a delayed one, or an
//! exactly-once one of a persistent session) is *staged* until the next flush, and so are those behind it.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;

use super::manager::SessionManager;
use super::receiving::SessionEvent;
use super::{Session, SessionError, retained, timers};
use crate::catalog::definitions::RouteError;
use crate::client::{Client, Confirmation, PublishOptions, Routed};
use crate::model::command::{Objection, Refusal};
use crate::model::ids::MessageId;
use crate::model::message::{Message, Parts};
use crate::model::rights::Denied;
use crate::model::trace::TraceKind;
use crate::txn::transaction::{Reached, Transaction, TransactionError};

/// What one commit takes, well within a transaction's limit whatever the messages are.
pub(super) const RUN_MESSAGES: usize = 128;
pub(super) const RUN_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// A queue has stored it, with this id if that is known; or a subscriber has been passed it; or it is stored until
    /// its delay is over.
    Taken(Option<MessageId>),
    /// No queue stored it, and nobody is subscribed.
    Unheard,
    NoQueue,
    Refused(Refusal),
    /// Its topic is no [`super::Destination`].
    BadDestination,
    Denied(Denied),
}

impl Outcome {
    fn of(confirmation: Confirmation, named_queue: bool) -> Self {
        match confirmation.verdict() {
            Ok(Routed::Queue(id)) => Self::Taken(Some(id)),
            Ok(Routed::SubscribersOnly) => Self::Taken(None),
            Ok(Routed::Nowhere) if named_queue => Self::NoQueue,
            Ok(Routed::Nowhere | Routed::Discarded) => Self::Unheard,
            Err(refusal) => Self::Refused(refusal),
        }
    }

    fn of_reached(reached: Reached, named_queue: bool) -> Self {
        match reached.is_taken() {
            true => Self::Taken(None),
            false if named_queue => Self::NoQueue,
            false => Self::Unheard,
        }
    }

    pub fn is_refusal(self) -> bool {
        !matches!(self, Self::Taken(_) | Self::Unheard)
    }
}

/// The packet ids of exactly-once publishes that the client has not released, each with whether its message is committed.
#[derive(Default)]
pub(super) struct Receipts {
    packet_ids: HashMap<u16, bool>,
    pub must_be_saved: bool,
}

impl Receipts {
    pub(super) fn saved(&self) -> Vec<u16> {
        self.packet_ids.iter().filter(|(_, committed)| **committed).map(|(packet_id, _)| *packet_id).collect()
    }

    pub(super) fn restore(&mut self, packet_ids: Vec<u16>) {
        self.packet_ids = packet_ids.into_iter().map(|packet_id| (packet_id, true)).collect();
    }

    /// A refusal ends the exchange, and the client may use the packet id again.
    fn conclude(&mut self, packet_id: u16, outcome: Outcome) {
        self.must_be_saved |= match outcome.is_refusal() {
            true => self.packet_ids.remove(&packet_id) == Some(true),
            false => self.packet_ids.get_mut(&packet_id).is_some_and(|committed| !std::mem::replace(committed, true)),
        };
    }
}

#[derive(Clone, Copy)]
struct PublishAnswer {
    packet_id: u16,
    qos: u8,
    named_queue: bool,
    /// `None` until the client has a confirmation for it.
    outcome: Option<Outcome>,
    objection: Option<Objection>,
}

struct StagedPublish {
    answer: PublishAnswer,
    /// Absent if the answer is all there is to it.
    message: Option<Message>,
    delay_s: Option<u32>,
}

#[derive(Default)]
pub(super) struct Publishing {
    answers: VecDeque<PublishAnswer>,
    staged: VecDeque<StagedPublish>,
    pub receipts: Receipts,
    /// Whether receipts are stored.
    pub is_persistent: bool,
    /// How many publishes at QoS 1 have no answer yet.
    unacknowledged: usize,
    /// That of the answer which was given last.
    pub last_objection: Option<Objection>,
}

impl Publishing {
    pub(super) fn accept(&mut self, client: &mut Client, parts: &Parts<'_>, delay_s: Option<u32>, packet_id: u16) {
        let answer = PublishAnswer {
            packet_id,
            qos: parts.qos,
            named_queue: parts.address.queue().is_some(),
            outcome: None,
            objection: None,
        };
        self.unacknowledged += usize::from(parts.qos == 1);
        if parts.qos == 2 {
            if self.receipts.packet_ids.contains_key(&packet_id) {
                return self.answer(PublishAnswer { outcome: Some(Outcome::Taken(None)), ..answer });
            }
            self.receipts.packet_ids.insert(packet_id, false);
        }
        let needs_record = delay_s.is_some() || retained::topic_of(parts).is_some() || self.is_atomic(answer);
        if needs_record || self.has_staged() {
            self.stage(client, answer, Message::new(parts), delay_s);
        } else {
            self.route(client, parts, &[], answer);
        }
    }

    /// Its record is written before it is routed, so it is checked now.
    fn stage(&mut self, client: &Client, answer: PublishAnswer, message: Message, delay_s: Option<u32>) {
        client.note_publish();
        self.staged.push_back(match client.check_publish(&message.parts(), &[]) {
            Ok(()) => StagedPublish { answer, message: Some(message), delay_s },
            Err(denied) => StagedPublish {
                answer: PublishAnswer { outcome: Some(Outcome::Denied(denied)), ..answer },
                message: None,
                delay_s: None,
            },
        });
    }

    /// For a sender that waits for every outcome, whatever the message's QoS.
    pub(super) fn stage_confirmed(&mut self, client: &Client, message: Message, delay_s: Option<u32>) {
        let answer = PublishAnswer {
            packet_id: 0,
            qos: 1,
            named_queue: message.parts().address.queue().is_some(),
            outcome: None,
            objection: None,
        };
        self.unacknowledged += 1;
        self.stage(client, answer, message, delay_s);
    }

    /// Sends the next that one commit can take, none of which may be exactly-once.
    pub(super) async fn send_next_run(
        &mut self,
        manager: &Arc<SessionManager>,
        client: &mut Client,
    ) -> Result<(), TransactionError> {
        let mut run = self.next_run();
        write_records(manager, client, &mut run, true).await?;
        run.into_iter().for_each(|staged| self.send_on(client, staged));
        Ok(())
    }

    pub(super) fn awaits_confirmation(&self) -> bool {
        !self.answers.is_empty()
    }

    pub(super) fn refuse(&mut self, qos: u8, packet_id: u16) {
        self.unacknowledged += usize::from(qos == 1);
        metrics::counter!("triq_publishes_refused_total", "reason" => "bad_destination").increment(1);
        self.answer(PublishAnswer {
            packet_id,
            qos,
            named_queue: false,
            outcome: Some(Outcome::BadDestination),
            objection: None,
        });
    }

    fn answer(&mut self, answer: PublishAnswer) {
        match self.has_staged() {
            true => self.staged.push_back(StagedPublish { answer, message: None, delay_s: None }),
            false => self.line_up(answer),
        }
    }

    fn line_up(&mut self, answer: PublishAnswer) {
        self.answers.extend((answer.qos > 0).then_some(answer));
    }

    fn route(&mut self, client: &mut Client, parts: &Parts<'_>, blind_keys: &[&str], answer: PublishAnswer) {
        let routed = client.publish(parts, PublishOptions { confirm: answer.qos > 0, blind_keys });
        let outcome = routed.err().map(|error| match error {
            RouteError::Denied(denied) => Outcome::Denied(denied),
            // Sessions name no exchange.
            RouteError::NoExchange | RouteError::InternalExchange => Outcome::NoQueue,
        });
        self.line_up(PublishAnswer { outcome, ..answer });
    }

    fn is_atomic(&self, answer: PublishAnswer) -> bool {
        self.is_persistent && answer.qos == 2
    }

    pub(super) fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    /// Those with an outcome have been taken by [`Self::next_answer`], so it is for the first in line.
    pub(super) fn confirm(&mut self, confirmation: Confirmation) {
        if let Some(answer) = self.answers.front_mut() {
            answer.outcome = Some(Outcome::of(confirmation, answer.named_queue));
            answer.objection = confirmation.objection();
        }
    }

    pub(super) fn next_answer(&mut self) -> Option<SessionEvent> {
        let outcome = self.answers.front()?.outcome?;
        let PublishAnswer { packet_id, qos, objection, .. } = self.answers.pop_front()?;
        self.last_objection = objection;
        match qos {
            1 => self.unacknowledged -= 1,
            _ => self.receipts.conclude(packet_id, outcome),
        }
        Some(SessionEvent::Published { tag: packet_id, qos, outcome })
    }

    pub(super) fn release(&mut self, packet_id: u16) -> bool {
        let was_committed = self.receipts.packet_ids.remove(&packet_id);
        self.receipts.must_be_saved |= was_committed == Some(true);
        was_committed.is_some()
    }

    pub(super) fn unanswered(&self) -> usize {
        self.answers.len() + self.staged.len()
    }

    pub(super) fn would_exceed(&self, limit: usize, qos: u8, packet_id: u16) -> bool {
        let packet_ids = &self.receipts.packet_ids;
        qos > 0 && self.unacknowledged + packet_ids.len() >= limit && !(qos == 2 && packet_ids.contains_key(&packet_id))
    }

    pub(super) fn shrink(&mut self) {
        self.answers.shrink_to_fit();
        self.receipts.packet_ids.shrink_to_fit();
    }

    /// The next staged messages that one commit can take.
    fn next_run(&mut self) -> Vec<StagedPublish> {
        let is_atomic = |staged: &StagedPublish| self.is_atomic(staged.answer) && staged.message.is_some();
        let (first, mut bytes) = (self.staged.front().map(is_atomic), 0);
        let run = self.staged.iter().take(RUN_MESSAGES).take_while(|staged| {
            let fits = bytes < RUN_BYTES;
            bytes += staged.message.as_ref().map_or(0, |message| message.encoded().len());
            fits && Some(is_atomic(staged)) == first
        });
        let length = run.count();
        self.staged.drain(..length).collect()
    }
}

impl Session {
    /// If the [`SessionEvent::Published`] that was given last is a refusal, this may say more exactly why.
    pub fn last_objection(&self) -> Option<Objection> {
        self.publishing.last_objection
    }

    pub(super) async fn send_staged(&mut self) -> Result<(), SessionError> {
        while let mut run = self.publishing.next_run()
            && let Some(first) = run.first()
        {
            let is_atomic = self.publishing.is_atomic(first.answer) && first.message.is_some();
            write_records(&self.manager, &self.client, &mut run, !is_atomic).await?;
            if is_atomic {
                self.send_exactly_once(run).await?;
            } else {
                run.into_iter().for_each(|staged| self.publishing.send_on(&mut self.client, staged));
            }
            self.client.mailbox().wake();
            self.client.pace_publishes().await;
        }
        self.publishing.staged = VecDeque::new();
        Ok(())
    }

    /// Commits messages together with their packet ids, so that after a crash a repeat is known for one.
    async fn send_exactly_once(&mut self, run: Vec<StagedPublish>) -> Result<(), SessionError> {
        self.prepare_to_save().await?;
        let mut runs = vec![run];
        while let Some(mut run) = runs.pop() {
            // It must not overtake what went the ordinary way.
            self.client.flush().await;
            match self.commit_exactly_once(&mut run).await {
                Ok(()) => {}
                Err(error @ (TransactionError::Conflict | TransactionError::Unavailable)) => return Err(error.into()),
                // Each needs its own answer.
                Err(_) if run.len() > 1 => runs.extend(run.drain(..).rev().map(|staged| vec![staged])),
                Err(TransactionError::Refused(refusal)) => {
                    let StagedPublish { answer, message, .. } = &mut run[0];
                    answer.outcome = Some(Outcome::Refused(refusal));
                    answer.objection = message.as_ref().and_then(|it| self.client.explain_refusal(&it.parts()));
                }
                // It has too many copies for one commit. Its packet id is saved after them, and before it is answered.
                Err(_) => {}
            }
            run.into_iter().for_each(|staged| self.publishing.send_on(&mut self.client, staged));
        }
        Ok(())
    }

    async fn commit_exactly_once(&mut self, run: &mut [StagedPublish]) -> Result<(), TransactionError> {
        let mut transaction = Transaction::default();
        // Alone, it is refused only if nobody takes it.
        if run.len() == 1 {
            transaction.skip_refusing_queues();
        }
        let mut receipts = self.publishing.receipts.saved();
        for staged in run.iter().filter(|staged| staged.answer.outcome.is_none()) {
            let Some(message) = &staged.message else { continue };
            match staged.delay_s {
                Some(delay_s) => timers::delay(&mut transaction, &self.manager, &self.client, message, delay_s)?,
                None => transaction.publish(&self.client, &message.parts(), &[])?,
            }
            receipts.push(staged.answer.packet_id);
        }
        let mut reached = self.commit_with_progress(transaction, receipts).await?.into_iter();
        for StagedPublish { answer, delay_s, .. } in run.iter_mut().filter(|staged| staged.answer.outcome.is_none()) {
            let reached = if delay_s.is_none() { reached.next() } else { None };
            answer.outcome =
                Some(reached.map_or(Outcome::Taken(None), |it| Outcome::of_reached(it, answer.named_queue)));
            self.publishing.receipts.packet_ids.entry(answer.packet_id).and_modify(|committed| *committed = true);
            delay_s.inspect(|_| self.manager.wake_timers());
        }
        Ok(())
    }
}

impl Publishing {
    fn send_on(&mut self, client: &mut Client, staged: StagedPublish) {
        match staged.message.filter(|_| staged.answer.outcome.is_none()) {
            Some(message) => self.route(client, &message.parts(), &message.blind_keys(), staged.answer),
            None => self.line_up(staged.answer),
        }
    }
}

/// Commits what is to be retained and, if `with_delayed`, what is delayed. Those that need no routing get their outcome.
async fn write_records(
    manager: &Arc<SessionManager>,
    client: &Client,
    run: &mut [StagedPublish],
    with_delayed: bool,
) -> Result<(), TransactionError> {
    let (mut transaction, mut has_delayed) = (Transaction::default(), false);
    let body_bytes_max = manager.settings().max_body_bytes as usize;
    for StagedPublish { answer, message, delay_s } in run {
        match (message, *delay_s) {
            (Some(message), _) if message.parts().body.len() > body_bytes_max => {
                metrics::counter!("triq_publishes_refused_total", "reason" => "too_large").increment(1);
                client.trace(TraceKind::Refused, Some(Objection::TooLarge.name()), Some(&message.parts()));
                answer.outcome = Some(Outcome::Refused(Refusal::TooLarge));
            }
            (Some(message), None) => retained::write(&mut transaction, manager, &client.identity().vhost, message)?,
            (Some(message), Some(delay_s)) if with_delayed => {
                timers::delay(&mut transaction, manager, client, message, delay_s)?;
                (answer.outcome, has_delayed) = (Some(Outcome::Taken(None)), true);
            }
            _ => {}
        }
    }
    if !transaction.is_empty() {
        manager.commit(transaction).await?;
    }
    if has_delayed {
        manager.wake_timers();
    }
    Ok(())
}
