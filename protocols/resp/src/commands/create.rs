//! `MQ CREATE`: making a queue, a stream or a group, or changing the options that the command names.

use triq_core::{Backoff, DefineError, Overflow, QueueSpec, StreamStart, UsageError};

use super::{CommandResult, groups, keys, mq, ok};
use crate::reply::Error;
use crate::request::{Args, number};
use crate::state::ConnectionState;

const DEFAULT_MAX_DELIVERIES: u32 = 3;

/// Each option, and the field of `QueueSpec` that errors name it by.
const OPTIONS: [(&str, &str); 16] = [
    ("SENDERHEADERS", "sender_headers"),
    ("MAXDELIVERY", "max_deliveries"),
    ("DEBOUNCE", "debounce_ms"),
    ("ACKTIMEOUT", "ack_timeout_ms"),
    ("BACKOFF", "backoff"),
    ("TTL", "message_ttl_ms"),
    ("MAXLEN", "max_length"),
    ("OVERFLOW", "overflow"),
    ("LASTVALUE", "last_value"),
    ("TOPIC", "topic_filter"),
    ("MAXBYTES", "max_length_bytes"),
    ("ORDERKEY", "x-order-key"),
    ("DEDUP", "x-dedup-window"),
    ("DEDUPKEY", "x-dedup-key"),
    ("TYPE", "x-queue-type"),
    ("FROM", "x-group-after"),
];

/// A limit of 0 and an empty text stand for none.
#[derive(Clone)]
enum Setting {
    SenderHeaders(bool),
    MaxDeliveries(u32),
    Debounce(u64),
    AckTimeout(u64),
    Backoff(Backoff),
    Ttl(u64),
    MaxLength(u64),
    Overflow(Overflow),
    LastValue(String),
    Topic(String),
    MaxBytes(u64),
    OrderKey(String),
    Dedup(u64),
    DedupKey(String),
    IsStream(bool),
    From(StreamStart),
}

impl Setting {
    /// `more` is the next word, which is taken only if this returns `true`.
    fn parse(option: &str, value: &[u8], more: Option<&[u8]>) -> Option<(Self, bool)> {
        let text = || str::from_utf8(value).ok();
        let setting = match option {
            "SENDERHEADERS" => Self::SenderHeaders(number::<u8>(value).filter(|flag| *flag <= 1)? == 1),
            "MAXDELIVERY" => Self::MaxDeliveries(number(value)?),
            "DEBOUNCE" => Self::Debounce(number(value)?),
            "ACKTIMEOUT" => Self::AckTimeout(number(value)?),
            "TTL" => Self::Ttl(number(value)?),
            "MAXLEN" => Self::MaxLength(number(value)?),
            "OVERFLOW" => Self::Overflow(Overflow::from_name(&text()?.to_ascii_lowercase())?),
            "LASTVALUE" => Self::LastValue(text()?.into()),
            "TOPIC" => Self::Topic(text()?.into()),
            "MAXBYTES" => Self::MaxBytes(number(value)?),
            "ORDERKEY" => Self::OrderKey(text()?.into()),
            "DEDUP" => Self::Dedup(number(value)?),
            "DEDUPKEY" => Self::DedupKey(text()?.into()),
            "TYPE" if super::is(value, "stream") || super::is(value, "queue") => {
                Self::IsStream(super::is(value, "stream"))
            }
            "FROM" => Self::From(groups::start(value).ok()?),
            "BACKOFF" => {
                let (first_ms, longest): (u64, _) = (number(value)?, more.and_then(number));
                let max_ms = longest.unwrap_or(Backoff::starting_at(first_ms).max_ms);
                return Some((Self::Backoff(Backoff { first_ms, max_ms }), longest.is_some()));
            }
            _ => return None,
        };
        Some((setting, false))
    }

    fn apply(&self, spec: &mut QueueSpec) {
        match self.clone() {
            Self::SenderHeaders(has_them) => spec.set_sender_headers(has_them),
            Self::MaxDeliveries(count) => spec.max_deliveries = (count > 0).then_some(count),
            Self::Debounce(ms) => spec.debounce_ms = Some(ms),
            Self::AckTimeout(ms) => spec.ack_timeout_ms = ms,
            Self::Backoff(backoff) => spec.backoff = (backoff.first_ms > 0).then_some(backoff),
            Self::Ttl(ms) if spec.is_declared_stream() => spec.retention_ms = (ms > 0).then_some(ms),
            Self::Ttl(ms) => spec.message_ttl_ms = (ms > 0).then_some(ms),
            Self::MaxLength(count) => spec.max_length = (count > 0).then_some(count),
            // It is all that a stream does, and an export that stated it would be refused.
            Self::Overflow(Overflow::DropHead) if spec.is_declared_stream() => {}
            Self::Overflow(overflow) => spec.overflow = Some(overflow),
            Self::LastValue(expression) => spec.last_value = Some(expression),
            Self::Topic(filter) => spec.topic_filter = (!filter.is_empty()).then_some(filter),
            Self::MaxBytes(bytes) => spec.max_length_bytes = (bytes > 0).then_some(bytes),
            Self::OrderKey(expression) => spec.set_order_key(Some(&*expression).filter(|text| !text.is_empty())),
            Self::Dedup(ms) => spec.set_dedup_window_ms((ms > 0).then_some(ms)),
            Self::DedupKey(expression) => spec.set_dedup_key(Some(&*expression).filter(|text| !text.is_empty())),
            // These decide what is made.
            Self::IsStream(_) | Self::From(_) => {}
        }
    }
}

fn parse_settings(mut words: Args<'_>) -> Result<Vec<Setting>, Error> {
    let mut settings = Vec::new();
    while let Some(word) = words.get(0) {
        let option = OPTIONS.iter().map(|(option, _)| *option).find(|option| super::is(word, option));
        let (Some(option), Some(value)) = (option, words.get(1)) else { return Err(mq::arity("create")) };
        let parsed = Setting::parse(option, value, words.get(2));
        let (setting, took_more) = parsed.ok_or_else(|| Error::because(format_args!("invalid {option} value")))?;
        settings.push(setting);
        words = words.skip(2 + usize::from(took_more));
    }
    Ok(settings)
}

/// The spec of a queue that `MQ` makes.
pub(super) fn default_spec() -> QueueSpec {
    QueueSpec { max_deliveries: Some(DEFAULT_MAX_DELIVERIES), ..QueueSpec::default() }
}

fn in_option_terms(error: DefineError) -> Error {
    match &error {
        DefineError::Invalid(invalid) if let Some((option, _)) = OPTIONS.iter().find(|row| row.1 == invalid.field) => {
            Error::because(format_args!("invalid {option} value: {}", invalid.problem))
        }
        _ => error.into(),
    }
}

/// `MQ CREATE key [MAXDELIVERY n] [DEBOUNCE ms] [ACKTIMEOUT ms] [BACKOFF first-ms [longest-ms]] [TTL ms] [MAXLEN n]
/// [MAXBYTES n] [OVERFLOW mode] [LASTVALUE expression] [TOPIC filter] [ORDERKEY expression] [DEDUP ms]
/// [DEDUPKEY expression] [TYPE queue | stream] [FROM id]`
pub(super) async fn create(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let settings = parse_settings(args.skip(1))?;
    let name = str::from_utf8(&args[0]).map_err(|_| Error::BAD_NAME)?;
    let is_stream = settings.iter().rev().find_map(|it| if let Setting::IsStream(is) = it { Some(*is) } else { None });
    let from = settings.iter().rev().find_map(|it| if let Setting::From(start) = it { Some(*start) } else { None });
    let edit = move |spec: &mut QueueSpec| settings.iter().for_each(|setting| setting.apply(spec));
    let queue = match keys::queue_to_read(state, &args[0]).await? {
        Some(queue) => queue,
        None => {
            let mut spec = if is_stream == Some(true) { QueueSpec::stream() } else { default_spec() };
            edit(&mut spec);
            if make(state, name, spec, from).await? {
                return ok(state);
            }
            state.queue(&args[0]).ok_or(Error::NO_QUEUE)?
        }
    };
    // A queue that has become a stream is both.
    if is_stream.is_some_and(|wanted| wanted != queue.spec.is_stream()) && !queue.spec.keeps_acknowledged() {
        return Err(Error::fixed("ERR invalid TYPE value: the key has the other type, which cannot be changed"));
    } else if from.is_some() && queue.spec.group_of().is_none() {
        return Err(Error::fixed("ERR invalid FROM value: the key is no group"));
    }
    state.broker.queues().update(&queue, edit).await.map_err(in_option_terms)?;
    ok(state)
}

/// Makes a group if it is told where that starts. `false` if another client was first.
async fn make(
    state: &mut ConnectionState,
    name: &str,
    spec: QueueSpec,
    from: Option<StreamStart>,
) -> Result<bool, Error> {
    let (broker, vhost) = (&state.broker, &state.client.identity().vhost);
    let Some(from) = from else {
        return Ok(broker.queues().declare(vhost, name, spec).await.map_err(in_option_terms)?.created);
    };
    let found = broker.streams().split_group_name(vhost, name);
    let (stream, group) = found.ok_or(Error::fixed("ERR invalid FROM value: the key must be <stream>::<group>"))?;
    match broker.streams().create_group(&stream, group, from, spec).await {
        Ok(_) => Ok(true),
        Err(UsageError::GroupExists) => Ok(false),
        Err(UsageError::Define(error)) => Err(in_option_terms(error)),
        Err(error) => Err(error.into()),
    }
}
