//! [`Pipeline`]: the replies that a connection owes, in the order of their commands.
//!
//! A command either writes its reply at once, through [`Pipeline::reply`], or says which event it waits for and how to
//! write that. Events come in any order; replies leave in one.

use std::collections::{HashMap, VecDeque};

use bytes::BytesMut;
use triq_core::{Answer, Confirmation, QueueError, Ticket};

use crate::reply::{Error, Writer};

/// No more commands run while this much waits to be written. It is generous because many clients send a whole pipeline
/// before they read any of it.
const OUTPUT_BYTES_MAX: usize = 32 << 20;
const OWED_MAX: usize = 16_384;
/// How many messages the unanswered commands may ask for between them.
const MESSAGES_ASKED_MAX: usize = 4096;
const OWED_KEPT: usize = 16;

/// These write nothing if they fail.
pub(crate) type OnConfirmation = fn(&mut Writer, Confirmation) -> Result<(), Error>;
pub(crate) type OnAnswer = fn(&mut Writer, Result<Answer, QueueError>) -> Result<(), Error>;

enum Owed {
    /// The replies of consecutive commands that did not have to wait.
    Written(Writer),
    Confirmation(OnConfirmation),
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
    messages_asked: usize,
    /// Of the `Owed::Written` that are not last in line.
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

    /// For a command that has made one confirmed publish.
    pub(crate) fn reply_on_confirmation(&mut self, write: OnConfirmation) {
        self.owe(Owed::Confirmation(write));
    }

    /// `messages` is the most that the answer may bring.
    pub(crate) fn reply_on_answer(&mut self, ticket: Ticket, messages: usize, write: OnAnswer) {
        self.messages_asked += messages;
        self.owe(Owed::Answer { ticket, messages, write });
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
        match self.owed.front() {
            Some(&Owed::Answer { ticket: first, messages, write }) if first == ticket => {
                self.owed.pop_front();
                self.messages_asked -= messages;
                write(&mut self.out, answer).unwrap_or_else(|error| self.out.error(&error));
                self.write_ready();
            }
            _ => drop(self.answers.insert(ticket, answer)),
        }
    }

    fn write_ready(&mut self) {
        while let Some(first) = self.owed.front() {
            let written = match first {
                Owed::Written(writer) => {
                    self.written_bytes -= if self.owed.len() > 1 { writer.bytes.len() } else { 0 };
                    self.out.bytes.extend_from_slice(&writer.bytes);
                    Ok(())
                }
                Owed::Confirmation(write) => {
                    let Some(confirmation) = self.confirmations.pop_front() else { return };
                    write(&mut self.out, confirmation)
                }
                Owed::Answer { ticket, messages, write } => {
                    let Some(answer) = self.answers.remove(ticket) else { return };
                    self.messages_asked -= messages;
                    write(&mut self.out, answer)
                }
            };
            written.unwrap_or_else(|error| self.out.error(&error));
            self.owed.pop_front();
        }
        self.owed.shrink_to(OWED_KEPT);
        self.confirmations.shrink_to(OWED_KEPT);
        self.answers.shrink_to(0);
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
