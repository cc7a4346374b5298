//! Consumers and `basic.get`: starting them, writing their deliveries, and settling those.

use std::sync::Arc;
use std::time::Duration;

use amq_protocol::protocol::{AMQPClass, basic};
use bytes::BufMut;
use serde_json::{Value, json};
use tokio::time::Instant;
use triq_amqp_model::arguments::{Arguments, not_an_integer, positive_duration};
use triq_amqp_model::encoding::put_short_string;
use triq_amqp_model::table::Field;
use triq_amqp_model::{Code, DIRECT_REPLY_TO, Exception, Outgoing, define};
use triq_core::{
    Answer, Broker, ConsumeOptions, ConsumerId, DeleteIf, Delivery, Hold, QueueError, QueueId, QueueInfo, QueueSpec,
    Settlement, Take, Ticket,
};

use super::unacked::Held;
use super::{Channel, Mode, generated_name, precondition_failed, streams};
use crate::method::{self, CANCEL, CANCEL_OK, CONSUME_OK, DELIVER, GET_OK, Settle};
use crate::output::Output;
use crate::state::ConnectionState;

/// LavinMQ's name for [`DIRECT_REPLY_TO`].
const LAVINMQ_DIRECT_REPLY_TO: &str = "amq.direct.reply-to";

pub(crate) struct Consumer {
    pub channel: u16,
    tag: String,
    queue: Arc<QueueInfo>,
    /// How long it may take to settle a delivery. `None` if it does not acknowledge.
    timeout: Option<Duration>,
    options: ConsumeOptions,
    arguments: Arguments,
}

impl Consumer {
    pub(crate) fn describe(&self) -> Value {
        json!({
            "consumer_tag": self.tag,
            "queue": { "name": self.queue.name, "vhost": self.queue.vhost },
            "ack_required": self.timeout.is_some(),
            "exclusive": self.options.exclusive,
            "prefetch_count": self.options.limit.unwrap_or(0),
            "consumer_timeout": self.timeout.unwrap_or_default().as_millis() as u64,
            "arguments": self.arguments,
        })
    }
}

/// A `basic.get` that waits for its queue's answer.
pub(crate) struct Get {
    pub channel: u16,
    pub ticket: Ticket,
    holder: ConsumerId,
    queue: Arc<QueueInfo>,
    no_ack: bool,
}

fn limit(prefetch: u16) -> Option<u32> {
    (prefetch > 0).then_some(prefetch.into())
}

/// Rules only matter to a redelivery, and may have changed since the consumer began.
fn outgoing<'a>(broker: &Broker, out: &Output, queue: QueueId, delivery: &'a Delivery) -> Outgoing<'a> {
    let queue = (delivery.earlier_attempts > 0).then(|| broker.queues().by_id(queue)).flatten();
    Outgoing::new(delivery, queue.as_deref(), out.properties_bytes_max())
}

/// The fields that `basic.deliver` and `basic.get-ok` share.
fn put_delivery(out: &mut impl BufMut, tag: u64, delivery: &Delivery, message: &Outgoing<'_>) {
    out.put_u64(tag);
    out.put_u8(delivery.redelivered.into());
    put_short_string(out, message.exchange.as_bytes());
    put_short_string(out, &message.key);
}

impl Channel {
    pub(super) fn set_prefetch(&mut self, state: &mut ConnectionState, count: u16, is_global: bool) {
        if is_global || state.negotiated.expects_prefetch_by_channel() {
            self.shared_prefetch = count;
            self.window.into_iter().for_each(|window| state.client.resize_window(window, limit(count)));
        } else {
            self.prefetch = count;
        }
    }

    pub(super) async fn consume(
        &mut self,
        state: &mut ConnectionState,
        consume: basic::Consume,
    ) -> Result<(), Exception> {
        let tag = match consume.consumer_tag.as_str() {
            "" => generated_name("amq.ctag-")?,
            tag if self.consumers.contains_key(tag) => {
                return Err(Code::NotAllowed.because(format_args!("attempt to reuse consumer tag '{tag}'")));
            }
            tag => tag.into(),
        };
        let most = state.broker.settings().amqp.max_consumers;
        if state.consumers.len() >= most as usize {
            let detail = format!("the connection has as many consumers as amqp.max_consumers allows ({most})");
            return Err(Code::NotAllowed.because(detail));
        }
        let is_for_replies = [DIRECT_REPLY_TO, LAVINMQ_DIRECT_REPLY_TO].contains(&consume.queue.as_str());
        let (name, arguments) = (self.queue_name(consume.queue.as_str())?, method::arguments(&consume.arguments)?);
        let named = state.queue(name);
        let priority = arguments.get("x-priority").map_or(Ok(0), |value| value.as_i64().ok_or(value));
        let priority = priority.map_err(|value| named.invalid("x-priority", not_an_integer(value)))?;
        let asked_ms = arguments.get("x-consumer-timeout").map(positive_duration).transpose();
        let asked_ms = asked_ms.map_err(|problem| named.invalid("x-consumer-timeout", problem))?;
        let queue = match is_for_replies {
            true => self.make_reply_queue(state, consume.no_ack).await?,
            false => state.find_queue(name)?,
        };
        let reads_log = streams::reads_log(state, &queue, &arguments)?;
        let queue = if reads_log { queue } else { state.broker.queues().as_queue(queue) };
        if consume.exclusive && reads_log {
            return Err(precondition_failed(format_args!(
                "a reader of stream {} cannot be exclusive",
                state.queue(name)
            )));
        } else if consume.exclusive && queue.rules.single_active_consumer {
            return Err(state.queue(name).queue_error(QueueError::ExclusiveUse));
        }
        let mut options = ConsumeOptions {
            priority: priority.clamp(i32::MIN.into(), i32::MAX.into()) as i32,
            exclusive: consume.exclusive,
            ..ConsumeOptions::default()
        };
        if !consume.no_ack {
            let window = self.window.get_or_insert_with(|| state.client.open_window(limit(self.shared_prefetch)));
            (options.window, options.limit) = (Some(*window), limit(self.prefetch));
        }
        let id = if reads_log {
            self.read_stream(state, &queue, &arguments, consume.no_ack, options).await?
        } else {
            let attached = state.client.consume(queue.id, options).await;
            attached.map_err(|error| state.queue(&queue.name).queue_error(error))?
        };
        if !consume.nowait {
            state.out.method(self.number, CONSUME_OK, |out| put_short_string(out, tag.as_bytes()));
        }
        if is_for_replies {
            self.replies = Some((id, queue.clone()));
        }
        self.consumers.insert(tag.clone(), id);
        let timeout = (!consume.no_ack).then(|| queue.rules.consumer_timeout(asked_ms, &state.broker.settings()));
        state.consumers.insert(id, Consumer { channel: self.number, tag, queue, timeout, options, arguments });
        Ok(())
    }

    /// Direct replies go to a real queue that is never stored, which any node and any protocol can send to by name.
    async fn make_reply_queue(&self, state: &ConnectionState, no_ack: bool) -> Result<Arc<QueueInfo>, Exception> {
        if self.replies.is_some() {
            return Err(precondition_failed("reply consumer already set"));
        }
        if !no_ack {
            return Err(precondition_failed("reply consumer cannot acknowledge"));
        }
        let name = generated_name(triq_core::access::REPLY_QUEUE_PREFIX)?;
        let spec = QueueSpec { durable: false, exclusive_to: Some(state.client.id()), ..QueueSpec::default() };
        let declared = state.broker.queues().declare(state.vhost(), &name, spec).await;
        Ok(declared.map_err(|error| state.queue(&name).define_error(error))?.queue)
    }

    pub(super) async fn end_replies(&mut self, state: &ConnectionState) {
        if let Some((_, queue)) = self.replies.take() {
            // If this fails, the reply queue is still deleted with the connection, since it is exclusive.
            if let Err(error) = state.broker.queues().delete(queue.id, DeleteIf::default()).await {
                tracing::debug!(queue = queue.name, %error, "cannot delete a reply queue yet");
            }
        }
    }

    /// What the consumer has been sent stays unacknowledged. An unknown tag is no error.
    pub(super) async fn cancel(&mut self, state: &mut ConnectionState, cancel: basic::Cancel) {
        let tag = cancel.consumer_tag.as_str();
        if let Some(id) = self.consumers.remove(tag) {
            state.consumers.remove(&id);
            state.client.cancel(id).await;
            if self.replies.as_ref().is_some_and(|(consumer, _)| *consumer == id) {
                self.end_replies(state).await;
            }
        }
        if !cancel.nowait {
            state.out.method(self.number, CANCEL_OK, |out| put_short_string(out, tag.as_bytes()));
        }
    }

    /// Forgets a consumer or holder whose queue was deleted, if it is this channel's.
    pub(crate) fn queue_ended(&mut self, state: &mut ConnectionState, id: ConsumerId) {
        self.holders.retain(|_, holder| *holder != id);
        self.replies.take_if(|(consumer, _)| *consumer == id);
        if state.consumers.get(&id).is_some_and(|consumer| consumer.channel == self.number)
            && let Some(Consumer { tag, .. }) = state.consumers.remove(&id)
        {
            self.consumers.remove(&tag);
            if state.negotiated.client_can("consumer_cancel_notify") {
                state.out.method(self.number, CANCEL, |out| {
                    put_short_string(out, tag.as_bytes());
                    out.put_u8(true.into());
                });
            }
        }
    }

    pub(crate) fn deliver(&mut self, state: &mut ConnectionState, id: ConsumerId, delivery: &Delivery) {
        let Some(timeout) = state.consumers.get(&id).map(|consumer| consumer.timeout) else { return };
        let tag = self.hold(state, id, delivery, timeout);
        let consumer = &state.consumers[&id];
        let mut message = outgoing(&state.broker, &state.out, consumer.queue.id, delivery);
        if let Some(place) = state.client.stream_place(id) {
            message.set_header(triq_amqp_model::streams::OFFSET, Field::new(b'l', &place.offset.to_be_bytes()));
        }
        state.out.method(self.number, DELIVER, |out| {
            put_short_string(out, consumer.tag.as_bytes());
            put_delivery(out, tag, delivery, &message);
        });
        state.out.content(self.number, &message.properties, &message.body);
    }

    /// Returns the delivery's tag. Without a `timeout` it needs no acknowledgement, and is settled now.
    fn hold(
        &mut self,
        state: &mut ConnectionState,
        consumer: ConsumerId,
        delivery: &Delivery,
        timeout: Option<Duration>,
    ) -> u64 {
        match timeout.map(|timeout| state.now + timeout) {
            Some(due) => state.first_ack_due = Some(state.first_ack_due.map_or(due, |first| first.min(due))),
            None => state.client.settle(consumer, delivery.id, Settlement::Ack),
        }
        let (message, since, position) = (delivery.id, state.now, state.out.position);
        self.unacked.add(timeout.map(|timeout| Held { consumer, message, since, timeout, position }))
    }

    /// For a connection that is lost: a delivery of which no byte left the broker was no attempt.
    pub(crate) fn return_unwritten(&self, state: &mut ConnectionState) {
        let written = state.out.written();
        for held in self.unacked.iter().filter(|held| held.position >= written) {
            state.client.settle(held.consumer, held.message, Settlement::Unsent);
        }
    }

    /// When the first acknowledgement time-out ends, and how long it is.
    pub(crate) fn ack_due(&self) -> Option<(Instant, Duration)> {
        let uncommitted = if let Mode::Transactional(pending) = &self.mode { &pending.settlements[..] } else { &[] };
        let held = self.unacked.iter().chain(uncommitted.iter().map(|(_, held, _)| held));
        held.map(|held| (held.since + held.timeout, held.timeout)).min()
    }

    pub(super) fn start_get(&mut self, state: &mut ConnectionState, get: &basic::Get) -> Result<(), Exception> {
        let queue = state.find_queue(self.queue_name(get.queue.as_str())?)?;
        let queue = define::as_queue(&state.broker, queue, "basic.get")?;
        let holder = *self.holders.entry(queue.id).or_insert_with(|| state.client.holder(queue.id));
        let ticket = state.client.take(queue.id, Take { max: 1, hold: Hold::Consumer(holder), wait: false });
        state.get = Some(Get { channel: self.number, ticket, holder, queue, no_ack: get.no_ack });
        Ok(())
    }

    pub(crate) fn finish_get(
        &mut self,
        state: &mut ConnectionState,
        get: &Get,
        answer: Result<Answer, QueueError>,
    ) -> Result<(), Exception> {
        let answer = answer.map_err(|error| state.queue(&get.queue.name).queue_error(error))?;
        let (found, ready) = if let Answer::Messages(found, ready) = answer { (found, ready) } else { (Vec::new(), 0) };
        let Some(delivery) = found.first() else {
            state.out.control(self.number, AMQPClass::Basic(basic::AMQPMethod::GetEmpty(basic::GetEmpty {})));
            return Ok(());
        };
        let timeout = (!get.no_ack).then(|| get.queue.rules.consumer_timeout(None, &state.broker.settings()));
        let tag = self.hold(state, get.holder, delivery, timeout);
        let message = outgoing(&state.broker, &state.out, get.queue.id, delivery);
        state.out.method(self.number, GET_OK, |out| {
            put_delivery(out, tag, delivery, &message);
            out.put_u32(u32::try_from(ready).unwrap_or(u32::MAX));
        });
        state.out.content(self.number, &message.properties, &message.body);
        Ok(())
    }

    pub(super) fn settle(
        &mut self,
        state: &mut ConnectionState,
        Settle { tag, multiple, settlement }: Settle,
    ) -> Result<(), Exception> {
        let is_known = self.unacked.remove(tag, multiple, |tag, held| match &mut self.mode {
            Mode::Transactional(pending) => pending.settlements.push((tag, held, settlement)),
            _ => state.client.settle(held.consumer, held.message, settlement),
        });
        is_known.then_some(()).ok_or_else(|| precondition_failed(format_args!("unknown delivery tag {tag}")))
    }

    pub(super) fn recover(&mut self, state: &mut ConnectionState, requeue: bool) -> Result<(), Exception> {
        if !requeue {
            return Err(Code::NotImplemented.because("requeue=false"));
        }
        self.unacked.remove(0, true, |_, held| state.client.settle(held.consumer, held.message, Settlement::Retry));
        Ok(())
    }
}
