//! [`Pipeline`]: the replies that a connection owes, in the order of their commands.
//!
//! A command either writes its reply at once, through [`Pipeline::reply`], or says which event it waits for and how to
//! write that. Events come in any order; replies leave in one.

use std::collections::{HashMap, HashSet, VecDeque};

use bytes::BytesMut;
use triq_core::{Answer, Confirmation, QueueError, Ticket};

use crate::reply::{Error, Writer, verdict};

/// No more commands run while this much waits to be written. It is generous because many clients send a whole pipeline
/// before they read any of it.
const OUTPUT_BYTES_MAX: usize = 32 << 20;
const OWED_MAX: usize = 16_384;
/// How many messages the unanswered commands may ask for between them.
const MESSAGES_ASKED_MAX: usize = 4096;
const OWED_KEPT: usize = 16;

/// Writers of a reply that had to wait. One that fails must have written nothing.
pub(crate) type OnConfirmation = fn(&mut Writer, Confirmation) -> Result<(), Error>;
type OnAnswer = Box<dyn FnOnce(&mut Writer, Result<Answer, QueueError>) -> Result<(), Error> + Send>;

enum Owed {
    /// The replies of consecutive commands that did not have to wait.
    Written(Writer),
    Confirmation(OnConfirmation),
    /// A confirmation that has no reply of its own. If it is a refusal, that replaces the next answer.
    Check,
    Answer {
        ticket: Ticket,
        messages: usize,
        write: OnAnswer,
    },
}

#[derive(Default)]
pub(crate) struct Pipeline {
    out: Writer,
    owed: VecDeque<Owed>,
    /// Events that came before their turn.
    confirmations: VecDeque<Confirmation>,
    answers: HashMap<Ticket, Result<Answer, QueueError>>,
    ignored: HashSet<Ticket>,
    refusal: Option<Error>,
    messages_asked: usize,
    /// The size of the `Owed::Written` that are not last in line.
    written_bytes: usize,
}

impl Pipeline {
    /// Where to write the reply to the current command.
    pub(crate) fn reply(&mut self) -> &mut Writer {
        if !matches!(self.owed.back(), None | Some(Owed::Written(_))) {
            self.owed.push_back(Owed::Written(Writer { bytes: BytesMut::new(), resp3: self.out.resp3 }));
        }
        match self.owed.back_mut() {
            Some(Owed::Written(writer)) => writer,
            _ => &mut self.out,
        }
    }

    /// Promises the reply to a command that has made one confirmed publish.
    pub(crate) fn reply_on_confirmation(&mut self, write: OnConfirmation) {
        self.owe(Owed::Confirmation(write));
    }

    /// `messages` is the most that the answer may bring.
    pub(crate) fn reply_on_answer(
        &mut self,
        ticket: Ticket,
        messages: usize,
        write: impl FnOnce(&mut Writer, Result<Answer, QueueError>) -> Result<(), Error> + Send + 'static,
    ) {
        self.messages_asked += messages;
        self.owe(Owed::Answer { ticket, messages, write: Box::new(write) });
    }

    /// A command that makes several publishes calls this for each, before its [`Self::reply_on_answer`].
    pub(crate) fn check_confirmation(&mut self) {
        self.owe(Owed::Check);
    }

    pub(crate) fn ignore(&mut self, ticket: Ticket) {
        self.ignored.insert(ticket);
    }

    /// Called when the connection gets a new client, whose tickets start again.
    pub(crate) fn forget_ignored(&mut self) {
        self.ignored.clear();
    }

    /// Where to write a push message, which answers no command.
    pub(crate) fn out_of_turn(&mut self) -> &mut Writer {
        &mut self.out
    }

    pub(crate) fn is_resp3(&self) -> bool {
        self.out.resp3
    }

    fn owe(&mut self, owed: Owed) {
        self.written_bytes += self.last_written_bytes();
        self.owed.push_back(owed);
    }

    fn last_written_bytes(&self) -> usize {
        if let Some(Owed::Written(writer)) = self.owed.back() { writer.bytes.len() } else { 0 }
    }

    pub(crate) fn confirmed(&mut self, confirmation: Confirmation) {
        self.confirmations.push_back(confirmation);
        self.write_ready();
    }

    pub(crate) fn answered(&mut self, ticket: Ticket, answer: Result<Answer, QueueError>) {
        if self.ignored.is_empty() || !self.ignored.remove(&ticket) {
            self.answers.insert(ticket, answer);
            self.write_ready();
        }
    }

    fn write_ready(&mut self) {
        while let Some(first) = self.owed.pop_front() {
            let written = match first {
                Owed::Written(writer) => {
                    self.written_bytes -= if self.owed.is_empty() { 0 } else { writer.bytes.len() };
                    self.out.bytes.extend_from_slice(&writer.bytes);
                    Ok(())
                }
                Owed::Confirmation(write) if let Some(confirmation) = self.confirmations.pop_front() => {
                    write(&mut self.out, confirmation)
                }
                Owed::Check if let Some(confirmation) = self.confirmations.pop_front() => {
                    self.refusal = self.refusal.take().or(verdict(confirmation).err());
                    Ok(())
                }
                Owed::Answer { ticket, messages, write } if let Some(answer) = self.answers.remove(&ticket) => {
                    self.messages_asked -= messages;
                    self.refusal.take().map_or_else(|| write(&mut self.out, answer), Err)
                }
                waiting => return self.owed.push_front(waiting),
            };
            written.unwrap_or_else(|error| self.out.error(&error));
        }
        self.owed.shrink_to(OWED_KEPT);
        self.confirmations.shrink_to(OWED_KEPT);
        self.answers.shrink_to(OWED_KEPT);
    }

    /// Whether every command so far has its reply in the output.
    pub(crate) fn is_settled(&self) -> bool {
        self.owed.is_empty()
    }

    pub(crate) fn has_room_for_commands(&self) -> bool {
        self.owed.len() < OWED_MAX
            && self.messages_asked < MESSAGES_ASKED_MAX
            && self.out.bytes.len() + self.written_bytes + self.last_written_bytes() < OUTPUT_BYTES_MAX
    }

    pub(crate) fn has_room_for_events(&self) -> bool {
        self.out.bytes.len() < OUTPUT_BYTES_MAX
    }

    pub(crate) fn output(&mut self) -> &mut BytesMut {
        &mut self.out.bytes
    }
}
