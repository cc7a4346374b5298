//! `MQ CREATE`: making a queue, or changing the options that the command names.

use triq_core::{Backoff, DefineError, Overflow, QueueSpec};

use super::{CommandResult, keys, mq, ok};
use crate::reply::Error;
use crate::request::{Args, number};
use crate::state::ConnectionState;

const DEFAULT_MAX_DELIVERIES: u32 = 3;

/// Each option, and the field of `QueueSpec` that errors name it by.
const OPTIONS: [(&str, &str); 10] = [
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
];

/// A limit of 0 and an empty topic filter stand for none.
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
            Self::Ttl(ms) => spec.message_ttl_ms = (ms > 0).then_some(ms),
            Self::MaxLength(count) => spec.max_length = (count > 0).then_some(count),
            Self::Overflow(overflow) => spec.overflow = Some(overflow),
            Self::LastValue(expression) => spec.last_value = Some(expression),
            Self::Topic(filter) => spec.topic_filter = (!filter.is_empty()).then_some(filter),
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
/// [OVERFLOW mode] [LASTVALUE expression] [TOPIC filter] [SENDERHEADERS 0|1]`
pub(super) async fn create(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let settings = parse_settings(args.skip(1))?;
    let name = str::from_utf8(&args[0]).map_err(|_| Error::BAD_NAME)?;
    keys::queue_to_read(state, &args[0]).await?;
    let edit = move |spec: &mut QueueSpec| settings.iter().for_each(|setting| setting.apply(spec));
    let mut spec = default_spec();
    edit(&mut spec);
    let declared =
        state.broker.queues().declare(&state.client.identity().vhost, name, spec).await.map_err(in_option_terms)?;
    if !declared.created {
        state.broker.queues().update(&declared.queue, edit).await.map_err(in_option_terms)?;
    }
    ok(state)
}
