//! [`ConnectionState`]: turns a client's packets into calls on its session, and the session's events into packets.

use bytes::{Buf, BytesMut};
use triq_core::session::{Destination, Outcome, Parting, Session, SessionEvent, SubscribeError, SubscriptionOptions};
use triq_core::{Broker, DeferredInput, Objection, Parts, Protocol, Refusal, Settings, topic};

use crate::aliases::{InboundAliases, OutboundAliases};
use crate::codec::encode::Encoder;
use crate::codec::{self, AckKind, Code, Fault, Packet, Publish, Version};
use crate::connection::End;
use crate::{inbound, outbound};

/// The limits that the CONNACK announced. They hold for the whole connection, even if the settings change.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub packet_bytes: usize,
    pub topic_levels: u16,
    pub qos: u8,
    pub retain: bool,
    pub unfinished_publishes: u16,
}

impl Limits {
    pub(crate) fn check(self, publish: &Publish<'_>) -> Result<(), Fault> {
        Fault::new(Code::QOS_UNSUPPORTED, "the QoS is over mqtt.max_qos_allowed").when(publish.qos > self.qos)?;
        Fault::new(Code::TOPIC_INVALID, "the topic has more levels than mqtt.max_topic_levels")
            .when(topic::is_deeper_than(publish.topic.as_bytes(), self.topic_levels.into()))?;
        Fault::new(Code::RETAIN_UNSUPPORTED, "retained messages are off (mqtt.retain_available)")
            .when(publish.retain && !self.retain)
    }
}

pub(crate) struct ConnectionState {
    pub session: Session,
    pub broker: Broker,
    /// The publishes that wait for an alarm to end.
    pub deferred: DeferredInput,
    /// Whether the input starts with a publish that waits for earlier ones to make room, or to be flushed.
    pub is_paused: bool,
    pub client_id: Box<str>,
    pub encoder: Encoder,
    pub limits: Limits,
    pub is_bridge: bool,
    pub may_outlast_connection: bool,
    pub inbound_aliases: InboundAliases,
    pub outbound_aliases: OutboundAliases,
}

impl ConnectionState {
    /// Whether an alarm keeps the client from publishing.
    pub(crate) fn is_held_back(&self) -> bool {
        !self.session.has_room() && self.broker.alarm().is_some()
    }

    /// Whether the next publish is to be set aside. None may pass those that already are.
    pub(crate) fn is_deferring(&self) -> bool {
        !self.deferred.is_empty() || self.is_held_back()
    }

    /// Acts on the whole packets of the input, until a publish finds no room. While the client is held back, its
    /// publishes are set aside instead, until one does not fit. A packet that `was_admitted` before the alarm is first
    /// in the input, and is never set aside.
    pub(crate) async fn handle_packets(
        &mut self,
        input: &mut BytesMut,
        output: &mut BytesMut,
        was_admitted: bool,
    ) -> Result<(), End> {
        let (settings, mut used) = (self.session.settings(), 0);
        self.is_paused = false;
        self.broker.forget_old_answers();
        while let Some(frame) = codec::frame(&input[used..], self.limits.packet_bytes)? {
            // A plain publisher's ping waits too: the missing answer is its only sign that it is held back.
            let may_wait = frame.is_publish() || frame.is_ping() && !self.deferred.is_consumer();
            if may_wait && !(was_admitted && used == 0) && self.is_deferring() {
                if !self.deferred.push(&input[used..used + frame.bytes]) {
                    break;
                }
            } else if frame.is_publish()
                && !(was_admitted && used == 0)
                && (!self.session.has_room() || self.session.has_full_batch())
            {
                // A few bytes of input can make a copy for each of thousands of sessions.
                self.is_paused = true;
                break;
            } else {
                match frame.packet(self.encoder.version)? {
                    Packet::Publish(publish) if self.broker.has_authorizer() => {
                        Box::pin(self.ask_and_publish(&publish, &settings)).await?;
                    }
                    Packet::Publish(publish) => self.publish(&publish, &settings)?,
                    Packet::Ack(kind, packet_id, code) => self.acknowledge(kind, packet_id, code, output),
                    packet => Box::pin(self.handle_other(packet, output)).await?,
                }
            }
            used += frame.bytes;
        }
        input.advance(used);
        Ok(())
    }

    /// Publishes what is set aside, alarm or not, when the connection ends. Acknowledgements that came later have been
    /// acted on, so dropping it would lose the results of work that counts as done.
    pub(crate) async fn publish_deferred(&mut self, mut rest: &[u8]) -> Result<(), Fault> {
        let settings = self.session.settings();
        while let Some(frame) = codec::frame(rest, self.limits.packet_bytes)? {
            rest = &rest[frame.bytes..];
            if let Packet::Publish(publish) = frame.packet(self.encoder.version)? {
                self.ask_and_publish(&publish, &settings).await?;
                self.session.pace_publishes().await;
            }
        }
        Ok(())
    }

    async fn ask_and_publish(&mut self, publish: &Publish<'_>, settings: &Settings) -> Result<(), Fault> {
        let topic = match publish.properties.as_ref().and_then(|properties| properties.topic_alias) {
            Some(alias) => self.inbound_aliases.resolve(alias, publish.topic)?,
            None => publish.topic,
        };
        if let Some(destination) = Destination::parse(topic, settings, || self.session.now()) {
            let parts = Parts::new(Protocol::Mqtt, destination.address(), "", b"");
            self.broker.prepare_to_publish(self.broker.default_vhost(), &parts, &[]).await;
        }
        self.publish(publish, settings)
    }

    fn publish(&mut self, publish: &Publish<'_>, settings: &Settings) -> Result<(), Fault> {
        self.limits.check(publish)?;
        let (qos, packet_id) = (publish.qos, publish.packet_id);
        Fault::new(Code::RECEIVE_MAXIMUM_EXCEEDED, "more publishes are unfinished than the Receive Maximum").when(
            self.encoder.version == Version::V5
                && self.session.would_exceed(self.limits.unfinished_publishes.into(), qos, packet_id),
        )?;
        let topic = match publish.properties.as_ref().and_then(|properties| properties.topic_alias) {
            Some(alias) => self.inbound_aliases.resolve(alias, publish.topic)?,
            None => publish.topic,
        };
        match Destination::parse(topic, settings, || self.session.now()) {
            Some(destination) => inbound::with_parts(publish, &destination, &self.client_id, settings, |parts| {
                self.session.publish(parts, destination.delay_s, packet_id);
            }),
            None => inbound::with_parts(publish, &Destination::topic(topic), &self.client_id, settings, |parts| {
                self.session.refuse_message(parts, packet_id);
            }),
        }
        Ok(())
    }

    /// An acknowledgement of a packet id that is not in use does no harm. A PUBREC or PUBREL is still answered.
    fn acknowledge(&mut self, kind: AckKind, packet_id: u16, code: Code, output: &mut BytesMut) {
        let found = |found| if found { Code::SUCCESS } else { Code::PACKET_ID_NOT_FOUND };
        match kind {
            AckKind::Acknowledge => self.session.acknowledge(packet_id, !code.is_failure()),
            AckKind::Received if code.is_failure() => self.session.decline(packet_id),
            AckKind::Received => {
                self.encoder.ack(output, AckKind::Release, packet_id, found(self.session.mark_received(packet_id)));
            }
            AckKind::Release => {
                self.encoder.ack(output, AckKind::Complete, packet_id, found(self.session.release(packet_id)));
            }
            AckKind::Complete => self.session.complete(packet_id),
        }
    }

    async fn handle_other(&mut self, packet: Packet<'_>, output: &mut BytesMut) -> Result<(), End> {
        match packet {
            Packet::Subscribe(packet_id, filters, stream_offset) => {
                self.deferred.mark_consumer();
                self.subscribe(packet_id, filters, stream_offset, output).await;
            }
            Packet::Unsubscribe(packet_id, filters) => {
                let mut codes = Vec::with_capacity(filters.len());
                for filter in filters {
                    let existed = self.session.unsubscribe(filter).await;
                    codes.push(if existed { Code::SUCCESS } else { Code::NO_SUBSCRIPTION_EXISTED });
                }
                self.encoder.unsuback(output, packet_id, &codes);
            }
            Packet::PingRequest => {
                self.session.rest();
                self.encoder.ping_response(output);
            }
            Packet::Disconnect { code, session_expiry_s } => {
                Fault::protocol("a session that began without an expiry cannot be given one (3.14.2.2.2)")
                    .when(!self.may_outlast_connection && session_expiry_s.is_some_and(|seconds| seconds > 0))?;
                return Err(End::Requested(Parting { drops_will: code == Code::SUCCESS, expiry_s: session_expiry_s }));
            }
            _ => return Err(Fault::protocol("a connection has only one CONNECT").into()),
        }
        Ok(())
    }

    async fn subscribe(
        &mut self,
        packet_id: u16,
        filters: Vec<(&str, SubscriptionOptions)>,
        stream_offset: Option<&str>,
        output: &mut BytesMut,
    ) {
        let (mut codes, mut why) = (Vec::with_capacity(filters.len()), None);
        for (filter, mut options) in filters {
            // A bridge cannot ask for these before MQTT 5. Without them it would echo messages, and clear retain flags.
            if self.is_bridge {
                (options.no_local, options.retain_as_published) = (!filter.starts_with("$share/"), true);
            }
            let granted = self.session.subscribe_from(filter, options, stream_offset).await;
            codes.push(granted.map(Code).unwrap_or_else(|error| {
                why.get_or_insert_with(|| error.to_string());
                match error {
                    SubscribeError::Invalid(_) => Code::FILTER_INVALID,
                    SubscribeError::WildcardsOff => Code::WILDCARDS_UNSUPPORTED,
                    SubscribeError::GroupsOff => Code::SHARED_UNSUPPORTED,
                    SubscribeError::Taken | SubscribeError::TooMany => Code::QUOTA_EXCEEDED,
                    SubscribeError::Denied(_) => Code::NOT_AUTHORIZED,
                    SubscribeError::Unavailable => Code::IMPLEMENTATION_SPECIFIC,
                }
            }));
        }
        self.encoder.suback(output, packet_id, &codes, why.as_deref());
    }

    /// Writes the session's next event. `false` if it has none.
    pub(crate) fn handle_event(&mut self, output: &mut BytesMut) -> Result<bool, End> {
        match self.session.next_event() {
            None => return Ok(false),
            Some(SessionEvent::Offer(offer)) => {
                self.deferred.mark_consumer();
                if outbound::write(output, self.encoder, &mut self.outbound_aliases, &offer).is_err() {
                    self.session.withdraw(&offer);
                }
            }
            Some(SessionEvent::Release(packet_id)) => {
                self.encoder.ack(output, AckKind::Release, packet_id, Code::SUCCESS)
            }
            Some(SessionEvent::Published { tag: packet_id, qos, outcome }) => {
                let kind = if qos == 1 { AckKind::Acknowledge } else { AckKind::Received };
                match answer(outcome) {
                    Ok(code) => self.encoder.ack(output, kind, packet_id, code),
                    Err(fault) if self.encoder.version == Version::V5 => {
                        let exactly = self
                            .session
                            .last_objection()
                            .filter(|it| *it != Objection::NoKey && it.refusal() == Refusal::NoKey);
                        let why = exactly.map(|objection| objection.to_string());
                        self.encoder.refuse_publish(
                            output,
                            kind,
                            packet_id,
                            fault.code,
                            why.as_deref().unwrap_or(fault.why),
                        );
                    }
                    // Any acknowledgement would say that the message is safe.
                    Err(fault) => return Err(End::Aborted(fault)),
                }
            }
        }
        Ok(true)
    }
}

fn answer(outcome: Outcome) -> Result<Code, Fault> {
    let (code, why) = match outcome {
        Outcome::Taken(_) => return Ok(Code::SUCCESS),
        Outcome::Unheard => return Ok(Code::NO_MATCHING_SUBSCRIBERS),
        Outcome::Denied(_) => (Code::NOT_AUTHORIZED, "no write permission"),
        Outcome::NoQueue => (Code::TOPIC_INVALID, "no such queue"),
        Outcome::BadDestination => (Code::TOPIC_INVALID, "expected $queue/<name> or $delayed/<seconds>/<topic>"),
        Outcome::Refused(Refusal::Full) => (Code::QUOTA_EXCEEDED, "queue is full"),
        Outcome::Refused(Refusal::TooLarge) => (Code::QUOTA_EXCEEDED, "the body is over max_body_bytes"),
        Outcome::Refused(Refusal::NoKey) => (Code::IMPLEMENTATION_SPECIFIC, "the message has no last-value key"),
        Outcome::Refused(Refusal::Unavailable) => (Code::UNSPECIFIED, "the queue is unavailable"),
    };
    Err(Fault::new(code, why))
}
