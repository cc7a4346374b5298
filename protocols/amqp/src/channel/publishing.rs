//! Putting a publish together from its frames, sending it on, and confirming or returning it.

use bytes::BufMut;
use triq_amqp_model::encoding::put_short_string;
use triq_amqp_model::{Code, Exception, Incoming, Scratch};
use triq_core::{DELAY_HEADER, DELIVERY_TIME_HEADER, InputAllowance, Marks, Objection, Parts, PublishOptions};

use super::{Channel, Mode, precondition_failed};
use crate::frame::{Frame, Kind};
use crate::method::{ACK, NACK, Publish, RETURN};
use crate::output::Output;
use crate::state::{ConnectionState, Unconfirmed};

const NO_ROUTE: u16 = 312;
/// What the channels of a connection may hold in unfinished publishes, besides two bodies of the largest size.
const PARTIAL_SPARE_BYTES: usize = 16 << 20;

/// A publish whose frames did not all come in one read.
pub(super) struct Partial {
    exchange: String,
    key: Vec<u8>,
    mandatory: bool,
    /// The size that the body will have, once the header has come.
    size: Option<usize>,
    properties: Vec<u8>,
    body: Vec<u8>,
}

/// Publishes are numbered from 1, and confirmed in that order.
#[derive(Default)]
pub(super) struct Confirms {
    decided: u64,
    told: u64,
}

impl Confirms {
    fn tell(&mut self, out: &mut Output, channel: u16, method: (u16, u16)) {
        let count = self.decided - std::mem::replace(&mut self.told, self.decided);
        if count > 0 {
            out.method(channel, method, |out| {
                out.put_u64(self.decided);
                out.put_u8((count > 1).into());
            });
        }
    }
}

/// Takes the properties and body off `rest`, if they come next and the body is in one piece.
fn whole_content<'a>(rest: &mut &'a [u8], channel: u16, frame_max: usize) -> Option<(&'a [u8], &'a [u8])> {
    let mut ahead = *rest;
    let mut next =
        |kind| Frame::take(&mut ahead, frame_max).ok()?.filter(|next| (next.kind, next.channel) == (kind, channel));
    let (size, properties) = next(Kind::Header)?.content_header().ok()?;
    let body = if size == 0 { &[] } else { next(Kind::Body)?.payload };
    (body.len() as u64 == size).then(|| {
        *rest = ahead;
        (properties, body)
    })
}

/// The publishes that follow one in a read, for as long as they differ from it only in their bodies. Most that come
/// together do, and are then sent on without being parsed again.
struct Run<'r, 'a> {
    method: Frame<'a>,
    properties: &'a [u8],
    rest: &'r mut &'a [u8],
}

impl<'a> Run<'_, 'a> {
    /// Takes the next publish off the input, unless the connection has anything else to see to first.
    fn next_body(&mut self, state: &ConnectionState) -> Option<&'a [u8]> {
        let (mut ahead, frame_max) = (*self.rest, state.out.frame_max);
        Frame::take(&mut ahead, frame_max).ok()?.filter(|method| *method == self.method)?;
        let (properties, body) = whole_content(&mut ahead, self.method.channel, frame_max)?;
        let may_go_on = state.client.has_room() && !state.client.has_full_batch();
        (may_go_on && properties == self.properties && check_size(state, body.len() as u64).is_ok()).then(|| {
            *self.rest = ahead;
            body
        })
    }
}

fn check_size(state: &ConnectionState, size: u64) -> Result<usize, Exception> {
    let most = state.body_bytes_max;
    let too_large =
        || precondition_failed(format_args!("message size {size} is larger than configured max size {most}"));
    usize::try_from(size).ok().filter(|size| *size <= most).ok_or_else(too_large)
}

/// Neither a nack nor a failed commit can say what is wrong with a message, so that closes the channel now.
fn check_message(state: &ConnectionState, parts: &Parts<'_>, exchange: &str) -> Result<(), Exception> {
    let Some(objection) = state.client.objection_to(parts, Marks::default()).filter(|it| *it != Objection::NoKey)
    else {
        return Ok(());
    };
    state.client.check_publish(parts, &[]).map_err(|denied| state.exchange(exchange).denied(denied))?;
    Err(precondition_failed(objection))
}

pub(super) fn write_return(out: &mut Output, channel: u16, parts: &Parts<'_>) {
    let (exchange, key) = parts.address.exchange_and_key();
    out.method(channel, RETURN, |out| {
        out.put_u16(NO_ROUTE);
        [&b"NO_ROUTE"[..], exchange.as_bytes(), &key].into_iter().for_each(|text| put_short_string(out, text));
    });
    out.content(channel, parts.native, parts.body);
}

impl Channel {
    pub(super) fn start_publish<'a>(
        &mut self,
        state: &mut ConnectionState,
        method: Frame<'a>,
        rest: &mut &'a [u8],
    ) -> Result<(), Exception> {
        let publish = Publish::read(&method, state.vhost())?;
        if let Some((properties, body)) = whole_content(rest, self.number, state.out.frame_max) {
            check_size(state, body.len() as u64)?;
            // An authoriser is asked between frames.
            let run = (!state.broker.has_authorizer()).then_some(Run { method, properties, rest });
            return self.publish(state, publish, properties, body, run);
        }
        self.partial = Some(Partial {
            exchange: publish.exchange.into(),
            key: publish.key.into(),
            mandatory: publish.mandatory,
            size: None,
            properties: Vec::new(),
            body: Vec::new(),
        });
        Ok(())
    }

    pub(super) fn continue_publish(&mut self, state: &mut ConnectionState, frame: Frame<'_>) -> Result<(), Exception> {
        let Some(partial) = &mut self.partial else { return Ok(()) };
        let unexpected = |detail: &str| Err(Code::UnexpectedFrame.because(detail));
        match (frame.kind, partial.size) {
            (Kind::Header, None) => {
                let (size, properties) = frame.content_header()?;
                let size = check_size(state, size)?;
                (partial.size, partial.properties) = (Some(size), properties.into());
                state.announced_bytes += size;
                state.partial_bytes += properties.len();
            }
            (Kind::Body, Some(size)) if partial.body.len() + frame.payload.len() <= size => {
                if partial.body.len() > InputAllowance::SMALL_BYTES_MAX {
                    // Growing by doubling would copy a large body several times.
                    partial.body.reserve_exact(size - partial.body.len());
                }
                partial.body.extend_from_slice(frame.payload);
                state.partial_bytes += frame.payload.len();
            }
            (Kind::Body, Some(_)) => return Err(Code::FrameError.because("the body is longer than its header says")),
            (_, None) => {
                return unexpected("expected content header for class 60, got non content header frame instead");
            }
            (_, Some(_)) => return unexpected("expected content body, got non content body frame instead"),
        }
        if state.partial_bytes > 2 * state.body_bytes_max + PARTIAL_SPARE_BYTES {
            return Err(Code::ResourceError.because("too many large messages are being sent at once"));
        }
        if partial.size == Some(partial.body.len())
            && let Some(Partial { exchange, key, mandatory, properties, body, .. }) = self.drop_partial(state)
        {
            self.publish(state, Publish { exchange: &exchange, key: &key, mandatory }, &properties, &body, None)?;
        }
        Ok(())
    }

    /// As much as has come of a publish, without its body and its sender.
    pub(crate) fn unfinished_publish(&self) -> Option<Incoming<'_>> {
        let Partial { exchange, key, properties, .. } = self.partial.as_ref()?;
        let reply_queue = self.replies.as_ref().map(|(_, queue)| queue.name.as_str());
        Some(Incoming { exchange, key, properties, body: b"", from: "", user: None, reply_queue })
    }

    pub(super) fn drop_partial(&mut self, state: &mut ConnectionState) -> Option<Partial> {
        let partial = self.partial.take()?;
        state.partial_bytes -= partial.properties.len() + partial.body.len();
        state.announced_bytes -= partial.size.unwrap_or(0);
        state.has_finished_large |= partial.size > Some(InputAllowance::SMALL_BYTES_MAX);
        Some(partial)
    }

    fn publish(
        &mut self,
        state: &mut ConnectionState,
        Publish { exchange, key, mandatory }: Publish<'_>,
        properties: &[u8],
        body: &[u8],
        mut run: Option<Run<'_, '_>>,
    ) -> Result<(), Exception> {
        let (from, user) = (&state.from, Some(state.user.as_str()));
        let reply_queue = self.replies.as_ref().map(|(_, queue)| queue.name.as_str());
        let mut scratch = Scratch::default();
        let (mut parts, blind_keys) =
            Incoming { exchange, key, properties, body, from, user, reply_queue }.to_parts(&mut scratch)?;
        let is_delayed =
            || [DELAY_HEADER, DELIVERY_TIME_HEADER].iter().any(|name| parts.header(name.as_bytes()).is_some());
        if matches!(self.mode, Mode::Transactional(_)) || !parts.headers.is_empty() && is_delayed() {
            check_message(state, &parts, exchange)?;
        }
        if let Mode::Transactional(pending) = &mut self.mode {
            let allowed = state.client.check_publish(&parts, &blind_keys).map_err(Into::into);
            let checked = allowed.and_then(|()| state.broker.topology().check_address(state.vhost(), &parts.address));
            checked.map_err(|error| state.exchange(exchange).route_error(error))?;
            return pending.publish(&state.client, &parts, &blind_keys, mandatory);
        }
        let confirm = matches!(self.mode, Mode::Confirm(_));
        loop {
            let accepted = state.client.publish(&parts, PublishOptions { confirm, blind_keys: &blind_keys });
            if !accepted.map_err(|error| state.exchange(exchange).route_error(error))?.matched && mandatory {
                write_return(&mut state.out, self.number, &parts);
            }
            if confirm {
                state.unconfirmed.push_back(Unconfirmed { channel: self.number, serial: self.serial });
            }
            let Some(body) = run.as_mut().and_then(|run| run.next_body(state)) else { return Ok(()) };
            parts.body = body;
        }
    }

    pub(super) fn select_confirms(&mut self) -> Result<(), Exception> {
        match self.mode {
            Mode::Plain => self.mode = Mode::Confirm(Confirms::default()),
            Mode::Confirm(_) => {}
            Mode::Transactional(_) => return Err(precondition_failed("cannot switch from tx to confirm mode")),
        }
        Ok(())
    }

    /// Decides the oldest publish that is not yet confirmed. Acknowledgements gather until [`Self::send_confirms`].
    pub(crate) fn confirm(&mut self, out: &mut Output, is_taken: bool) {
        let Mode::Confirm(confirms) = &mut self.mode else { return };
        if is_taken {
            confirms.decided += 1;
        } else {
            confirms.tell(out, self.number, ACK);
            confirms.decided += 1;
            confirms.tell(out, self.number, NACK);
        }
    }

    pub(crate) fn send_confirms(&mut self, out: &mut Output) {
        if let Mode::Confirm(confirms) = &mut self.mode {
            confirms.tell(out, self.number, ACK);
        }
    }
}
