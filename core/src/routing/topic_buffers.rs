//! [`TopicBuffers`]: the topic messages that wait for one subscriber, and what is dropped when there are too many.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::model::message::Message;
use crate::model::time::{Timestamp, lowest};

/// What a subscriber that is not reading may have waiting, before the oldest is dropped and counted. One message is
/// always kept, however large.
const AT_MOST_ONCE: Bound = Bound { messages: usize::MAX, bytes: 8 << 20, reason: "slow_subscriber" };
const AT_LEAST_ONCE: Bound = Bound { messages: 100_000, bytes: 256 << 20, reason: "session_full" };

struct Bound {
    messages: usize,
    bytes: usize,
    reason: &'static str,
}

#[derive(Clone, Debug)]
pub struct TopicMessage {
    /// That of the subscription. A message that matches several comes once for each.
    pub key: u64,
    /// The lower of the message's and the subscription's. Above 0, call `Client::settle_topic_message` for it.
    pub qos: u8,
    pub message: Message,
    /// After the clock was set back, this stays ahead of it.
    pub arrived: Timestamp,
}

/// Consecutive topic messages for one subscription.
pub(crate) struct TopicRun {
    pub key: u64,
    pub qos: u8,
    pub messages: SharedMessages,
}

/// Messages that every subscriber of an audience reads from the same memory. A clone has a position of its own.
#[derive(Clone)]
pub(crate) struct SharedMessages {
    /// Apart from `rest`, so that a single message needs no allocation.
    next: Message,
    /// In reverse order, of which the first `remaining` are yet to come.
    rest: Option<Arc<Vec<Message>>>,
    remaining: usize,
    /// The [`weight`] of all of them together.
    bytes: usize,
}

impl SharedMessages {
    /// Takes all of `messages`. `None` if there are none.
    pub(crate) fn take_from(messages: &mut Vec<Message>) -> Option<Self> {
        let bytes = messages.iter().map(weight).sum();
        messages.reverse();
        let (next, remaining) = (messages.pop()?, messages.len());
        Some(Self { next, rest: (remaining > 0).then(|| Arc::new(std::mem::take(messages))), remaining, bytes })
    }

    /// Moves on to the following message, and returns the one that was next. `None` if that is the last.
    fn advance(&mut self) -> Option<Message> {
        self.remaining = self.remaining.checked_sub(1)?;
        let rest = self.rest.as_mut()?;
        // The only reader takes the message out, which spares counting a reference that the publisher also counts.
        let following = match Arc::get_mut(rest) {
            Some(own) => own.swap_remove(self.remaining),
            None => rest[self.remaining].clone(),
        };
        Some(std::mem::replace(&mut self.next, following))
    }
}

/// What a message counts as in a subscriber's buffer, whether or not others share it.
fn weight(message: &Message) -> usize {
    size_of::<(u64, TopicMessage)>() + message.encoded().len()
}

#[derive(Default)]
struct TopicBuffer {
    /// Each with its place among the runs of both buffers, and when it arrived.
    runs: VecDeque<(u64, Timestamp, TopicRun)>,
    messages: usize,
    bytes: usize,
    dropped: u64,
}

impl TopicBuffer {
    /// Returns the last that it dropped to make room.
    fn push(&mut self, place: u64, arrived: Timestamp, run: TopicRun, bound: &Bound) -> Option<Message> {
        self.messages += run.messages.remaining + 1;
        self.bytes += run.messages.bytes;
        self.runs.push_back((place, arrived, run));
        let (before, mut last_dropped) = (self.messages, None);
        while self.messages > 1 && (self.messages > bound.messages || self.bytes > bound.bytes) {
            last_dropped = self.pop();
        }
        if self.messages < before {
            let dropped = (before - self.messages) as u64;
            self.dropped += dropped;
            metrics::counter!("triq_topic_messages_dropped_total", "reason" => bound.reason).increment(dropped);
        }
        last_dropped.map(|dropped| dropped.message)
    }

    fn pop(&mut self) -> Option<TopicMessage> {
        let (_, arrived, run) = self.runs.front_mut()?;
        let (arrived, key, qos) = (*arrived, run.key, run.qos);
        let message = match run.messages.advance() {
            Some(message) => message,
            None => self.runs.pop_front()?.2.messages.next,
        };
        (self.messages, self.bytes) = (self.messages - 1, self.bytes - weight(&message));
        Some(TopicMessage { key, qos, message, arrived })
    }
}

#[derive(Default)]
pub(super) struct TopicBuffers {
    /// For messages at QoS 0, and above.
    buffers: [TopicBuffer; 2],
    runs_posted: u64,
    /// In place of the count in [`AT_LEAST_ONCE`].
    pub waiting_max: Option<usize>,
}

impl TopicBuffers {
    /// How many messages wait, and how many have been dropped.
    pub(super) fn counts(&self) -> (u64, u64) {
        let [first, second] = &self.buffers;
        ((first.messages + second.messages) as u64, first.dropped + second.dropped)
    }

    /// Returns one of the messages that it dropped to make room, with the reason.
    pub(super) fn push(&mut self, runs: Vec<TopicRun>, arrived: Timestamp) -> Option<(&'static str, Message)> {
        let messages_max = self.waiting_max.unwrap_or(AT_LEAST_ONCE.messages);
        let (bounds, mut one_dropped) = ([AT_MOST_ONCE, Bound { messages: messages_max, ..AT_LEAST_ONCE }], None);
        for run in runs {
            self.runs_posted += 1;
            let buffer = usize::from(run.qos > 0);
            let dropped = self.buffers[buffer].push(self.runs_posted, arrived, run, &bounds[buffer]);
            one_dropped = one_dropped.or(dropped.map(|message| (bounds[buffer].reason, message)));
        }
        one_dropped
    }

    /// Takes topic messages in the order of their arrival, but no more than `room` of those above QoS 0. Returns how
    /// many of those it took, and whether more are waiting.
    pub(super) fn take(&mut self, into: &mut VecDeque<TopicMessage>, room: u32) -> (u32, bool) {
        const AT_ONCE: usize = 256;
        let buffers = &mut self.buffers;
        let mut taken = 0;
        while into.len() < AT_ONCE {
            let place = |buffer: usize| {
                buffers[buffer].runs.front().filter(|_| buffer == 0 || taken < room).map(|(place, ..)| (*place, buffer))
            };
            let Some((_, buffer)) = lowest(place(0), place(1)) else { break };
            taken += buffer as u32;
            into.extend(buffers[buffer].pop());
        }
        if into.is_empty() {
            // A burst must not leave its memory with an idle connection.
            buffers.iter_mut().filter(|buffer| buffer.runs.is_empty()).for_each(|buffer| buffer.runs.shrink_to(1024));
        }
        (taken, !buffers[1].runs.is_empty())
    }
}
