//! [`Channel`]: one channel's state, and which of its parts each method goes to.

mod consuming;
mod declaring;
mod publishing;
mod streams;
mod transaction;
mod unacked;

use std::sync::Arc;

use amq_protocol::protocol::{AMQPClass, access, basic, channel, confirm};
pub(crate) use consuming::{Consumer, Get};
use foldhash::{HashMap, HashSet};
use serde_json::{Value, json};
use triq_amqp_model::{Code, Exception};
use triq_core::{ConsumerId, QueueId, QueueInfo, WindowId};

use crate::frame::{Frame, Kind};
use crate::method::{self, Settle};
use crate::state::ConnectionState;

pub(crate) enum Step {
    Done,
    /// The frame is a method for [`Channel::control`].
    Control,
}

#[derive(Default)]
enum Mode {
    #[default]
    Plain,
    Confirm(publishing::Confirms),
    Transactional(Box<transaction::Pending>),
}

#[derive(Default)]
pub(crate) struct Channel {
    pub number: u16,
    /// The broker has closed the channel, and waits for the client to agree.
    pub is_closing: bool,
    serial: u64,
    mode: Mode,
    partial: Option<publishing::Partial>,
    /// The queue last declared, which an empty queue name stands for.
    last_queue: Option<String>,
    consumers: HashMap<String, ConsumerId>,
    /// For each queue, the hidden consumer that holds what `basic.get` has taken from it.
    holders: HashMap<QueueId, ConsumerId>,
    unacked: unacked::Unacked,
    /// The prefetch of each consumer that starts from now on, and that of the whole channel. 0 is no limit.
    prefetch: u16,
    shared_prefetch: u16,
    window: Option<WindowId>,
    /// The consumer of direct replies, and the queue that is made for it.
    replies: Option<(ConsumerId, Arc<QueueInfo>)>,
}

impl Channel {
    pub(crate) fn new(number: u16, serial: u64) -> Self {
        Self { number, serial, ..Self::default() }
    }

    pub(crate) fn is_still(&self, serial: u64) -> bool {
        self.serial == serial && !self.is_closing
    }

    /// Whether the frames of a publish have begun to arrive, so that the next frame must continue it.
    pub(crate) fn is_amid_publish(&self) -> bool {
        self.partial.is_some()
    }

    /// Deals with the frames that move messages. It may take more of them from `rest`.
    pub(crate) fn handle_frame<'a>(
        &mut self,
        state: &mut ConnectionState,
        frame: Frame<'a>,
        rest: &mut &'a [u8],
    ) -> Result<Step, Exception> {
        match (frame.kind, frame.method_id()) {
            (Kind::Heartbeat, _) => return Err(Code::UnexpectedFrame.because("a heartbeat must be on channel 0")),
            _ if self.partial.is_some() => self.continue_publish(state, frame)?,
            (Kind::Method, method::PUBLISH) => self.start_publish(state, frame, rest)?,
            (Kind::Method, method::ACK | method::NACK | method::REJECT) => self.settle(state, Settle::read(&frame)?)?,
            (Kind::Method, _) => return Ok(Step::Control),
            _ => return Err(Code::UnexpectedFrame.because("expected method frame, got non method frame instead")),
        }
        Ok(Step::Done)
    }

    pub(crate) async fn control(&mut self, state: &mut ConnectionState, method: AMQPClass) -> Result<(), Exception> {
        let reply = match method {
            AMQPClass::Queue(method) => self.queue_method(state, method).await?.map(AMQPClass::Queue),
            AMQPClass::Exchange(method) => declaring::exchange_method(state, method).await?.map(AMQPClass::Exchange),
            AMQPClass::Basic(method) => self.basic_method(state, method).await?.map(AMQPClass::Basic),
            AMQPClass::Tx(method) => Some(AMQPClass::Tx(self.tx_method(state, method).await?)),
            AMQPClass::Confirm(confirm::AMQPMethod::Select(select)) => {
                self.select_confirms()?;
                (!select.nowait).then_some(AMQPClass::Confirm(confirm::AMQPMethod::SelectOk(confirm::SelectOk {})))
            }
            AMQPClass::Channel(channel::AMQPMethod::Flow(channel::Flow { active: true })) => {
                Some(AMQPClass::Channel(channel::AMQPMethod::FlowOk(channel::FlowOk { active: true })))
            }
            AMQPClass::Channel(channel::AMQPMethod::Flow(_)) => {
                return Err(Code::NotImplemented.because("active=false"));
            }
            AMQPClass::Channel(channel::AMQPMethod::Open(_)) => {
                return Err(Code::ChannelError.because("second 'channel.open' seen"));
            }
            // Clients that began on AMQP 0-8 still ask.
            AMQPClass::Access(access::AMQPMethod::Request(_)) => {
                Some(AMQPClass::Access(access::AMQPMethod::RequestOk(access::RequestOk {})))
            }
            _ => return Err(unexpected_method()),
        };
        reply.into_iter().for_each(|reply| state.out.control(self.number, reply));
        Ok(())
    }

    async fn basic_method(
        &mut self,
        state: &mut ConnectionState,
        method: basic::AMQPMethod,
    ) -> Result<Option<basic::AMQPMethod>, Exception> {
        use basic::AMQPMethod::*;
        match method {
            Qos(qos) => {
                self.set_prefetch(state, qos.prefetch_count, qos.global);
                Ok(Some(QosOk(basic::QosOk {})))
            }
            Consume(consume) => self.consume(state, consume).await.map(|()| None),
            Cancel(cancel) => {
                self.cancel(state, cancel).await;
                Ok(None)
            }
            // Some clients answer the broker's cancel, though it asks for no answer.
            CancelOk(_) => Ok(None),
            Get(get) => self.start_get(state, &get).map(|()| None),
            Recover(recover) => self.recover(state, recover.requeue).map(|()| Some(RecoverOk(basic::RecoverOk {}))),
            RecoverAsync(recover) => self.recover(state, recover.requeue).map(|()| None),
            _ => Err(unexpected_method()),
        }
    }

    /// Ends all that the channel has going. What it has not acknowledged goes back to its queues.
    pub(crate) async fn release(&mut self, state: &mut ConnectionState) {
        self.drop_partial(state);
        self.roll_back();
        state.get.take_if(|get| get.channel == self.number);
        let mut consumers: HashSet<ConsumerId> = self.consumers.values().copied().collect();
        for id in &consumers {
            state.consumers.remove(id);
        }
        consumers.extend(self.holders.values().copied().chain(self.unacked.iter().map(|held| held.consumer)));
        for id in consumers {
            state.client.detach(id).await;
        }
        self.end_replies(state).await;
        self.window.into_iter().for_each(|window| state.client.close_window(window));
        *self = Self { is_closing: true, ..Self::new(self.number, self.serial) };
    }

    pub(crate) fn describe(&self, state: &ConnectionState) -> Value {
        let unconfirmed = state.unconfirmed.iter().filter(|publish| publish.serial == self.serial).count();
        let pending = if let Mode::Transactional(pending) = &self.mode { Some(pending) } else { None };
        json!({
            "number": self.number,
            "confirm": matches!(self.mode, Mode::Confirm(_)),
            "transactional": pending.is_some(),
            "consumer_count": self.consumers.len(),
            "prefetch_count": self.prefetch,
            "global_prefetch_count": self.shared_prefetch,
            "messages_unacknowledged": self.unacked.iter().count(),
            "messages_unconfirmed": unconfirmed,
            "messages_uncommitted": pending.map_or(0, |pending| pending.publishes),
            "acks_uncommitted": pending.map_or(0, |pending| pending.settlements.len()),
        })
    }
}

fn unexpected_method() -> Exception {
    Code::CommandInvalid.because("unimplemented method")
}

fn precondition_failed(detail: impl ToString) -> Exception {
    Code::PreconditionFailed.because(detail)
}

/// `prefix` and 22 characters that nobody can guess.
fn generated_name(prefix: &str) -> Result<String, Exception> {
    use base64::Engine;
    let mut random = [0; 16];
    getrandom::fill(&mut random)
        .map_err(|error| Code::InternalError.because(format_args!("no randomness: {error}")))?;
    Ok(format!("{prefix}{}", base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(random)))
}
