//! Order by key, de-duplication and delayed retry as a queue declares them, and [`ExtendedRules`], which follow from that.
//!
//! Programs build a [`QueueSpec`] field by field, so it cannot gain one. These options are among its arguments instead,
//! under their AMQP names, and are exported and imported with them.

use std::sync::{Arc, LazyLock};

use serde_json::Value;

use super::key_expression::KeyExpression;
use super::rules::PolicyRules;
use super::spec::{QueueSpec, SpecError, WEEK_MS, first_broken};
use super::time::lowest;

/// The longest window of de-duplication: a week.
pub const DEDUP_WINDOW_MS_MAX: u64 = 7 * 24 * 3_600_000;
/// How many ids a queue remembers, whatever its window. Each takes about 25 bytes of memory.
pub const DEDUP_IDS_MAX: u64 = 10_000_000;
pub const DEDUP_HEADER: &str = "x-deduplication-header";

const ORDER_KEY: &str = "x-order-key";
const STREAM_KEY: &str = "x-stream-key";
const DEDUP_WINDOW: &str = "x-dedup-window";
const DEDUP_KEY: &str = "x-dedup-key";
/// LavinMQ's form of de-duplication, which goes by a header alone and by default remembers this many ids.
const BY_HEADER: &str = "x-message-deduplication";
const CACHE_TTL: &str = "x-cache-ttl";
const CACHE_SIZE: &str = "x-cache-size";
const CACHE_SIZE_DEFAULT: u64 = 128;
/// For each option that an edit has changed, the value that it was declared with.
pub const DECLARED_ARGUMENTS: &str = "x-as-declared";
const RETRY_TYPE: &str = "x-delayed-retry-type";
const RETRY_MIN: &str = "x-delayed-retry-min";
const RETRY_MAX: &str = "x-delayed-retry-max";

pub(super) const WINDOW_PROBLEM: &str = "must be from 1 ms to 7 days, in milliseconds";
pub(super) const RETRY_TYPE_PROBLEM: &str = "must be disabled, all, failed or returned";

/// Whether a value of `x-delayed-retry-type` turns the waits on. `None` if it is no such value.
pub(super) fn retries_are_delayed(kind: &Value) -> Option<bool> {
    match kind.as_str()? {
        "disabled" => Some(false),
        "all" | "failed" | "returned" => Some(true),
        _ => None,
    }
}

impl QueueSpec {
    /// The key expression by which messages are kept in order. It cannot be changed.
    pub fn order_key(&self) -> Option<&str> {
        self.text(ORDER_KEY)
    }

    pub fn set_order_key(&mut self, expression: Option<&str>) {
        self.set(ORDER_KEY, expression);
    }

    /// The key expression whose value a regular stream keeps with each message, for its readers.
    pub fn stream_key(&self) -> Option<&str> {
        self.text(STREAM_KEY)
    }

    pub fn set_stream_key(&mut self, expression: Option<&str>) {
        self.set(STREAM_KEY, expression);
    }

    /// For how long the id of a message is remembered, so that another with that id is dropped.
    pub fn dedup_window_ms(&self) -> Option<u64> {
        let by_header = || self.goes_by_header().then(|| self.number(CACHE_TTL).unwrap_or(DEDUP_WINDOW_MS_MAX));
        self.number(DEDUP_WINDOW).or_else(by_header)
    }

    pub fn set_dedup_window_ms(&mut self, window_ms: Option<u64>) {
        self.set(DEDUP_WINDOW, window_ms);
        if window_ms.is_none() {
            self.arguments.remove(BY_HEADER);
        }
    }

    /// The key expression that gives a message's id for de-duplication, in place of the id that its sender gave it.
    pub fn dedup_key(&self) -> Option<&str> {
        self.text(DEDUP_KEY)
    }

    pub fn set_dedup_key(&mut self, expression: Option<&str>) {
        self.set(DEDUP_KEY, expression);
    }

    /// An argument as the queue was declared with it, whatever an edit has made of it since.
    pub fn declared_argument(&self, name: &str) -> Option<&Value> {
        self.arguments.get(DECLARED_ARGUMENTS).and_then(|declared| declared.get(name)).or(self.arguments.get(name))
    }

    /// An edit of these options overwrites their arguments, and the client that declared them will do so again.
    pub(crate) fn keep_declared_options(&mut self, before: &Self) {
        for name in [STREAM_KEY, DEDUP_WINDOW, DEDUP_KEY, BY_HEADER] {
            if self.arguments.get(name) != before.arguments.get(name)
                && let Some(declared) = before.declared_argument(name)
                && let Value::Object(kept) =
                    self.arguments.entry(DECLARED_ARGUMENTS.into()).or_insert_with(|| serde_json::Map::new().into())
            {
                kept.insert(name.into(), declared.clone());
            }
        }
    }

    fn goes_by_header(&self) -> bool {
        self.arguments.get(BY_HEADER).is_some_and(|is_on| is_on == true)
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.arguments.get(name)?.as_str()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.arguments.get(name)?.as_u64()
    }

    fn set(&mut self, name: &str, value: Option<impl Into<Value>>) {
        match value {
            Some(value) => self.arguments.insert(name.into(), value.into()),
            None => self.arguments.remove(name),
        };
    }

    pub(super) fn check_options(&self) -> Result<(), SpecError> {
        for name in [ORDER_KEY, STREAM_KEY, DEDUP_KEY] {
            let Some(value) = self.arguments.get(name) else { continue };
            let text = value.as_str().ok_or_else(|| SpecError::new(name, "must be a key expression, as text"))?;
            KeyExpression::parse(text).map_err(|error| SpecError::new(name, error))?;
        }
        let is_wrong =
            |name, is_right: &dyn Fn(&Value) -> bool| self.arguments.get(name).is_some_and(|it| !is_right(it));
        let is_outside = |name, most| is_wrong(name, &|value| value.as_u64().is_some_and(|n| (1..=most).contains(&n)));
        let (is_ordered, positive) = (self.order_key().is_some(), "must be an integer of at least 1");
        let is_retry_on = self.arguments.get(RETRY_TYPE).and_then(retries_are_delayed) == Some(true);
        let (min, max) = (self.number(RETRY_MIN), self.number(RETRY_MAX));
        first_broken([
            (ORDER_KEY, is_ordered && self.max_priority > 0, "does not work with priorities"),
            (ORDER_KEY, is_ordered && self.last_value.is_some(), "does not work with last value"),
            (DEDUP_WINDOW, is_outside(DEDUP_WINDOW, DEDUP_WINDOW_MS_MAX), WINDOW_PROBLEM),
            (CACHE_TTL, self.goes_by_header() && is_outside(CACHE_TTL, DEDUP_WINDOW_MS_MAX), WINDOW_PROBLEM),
            (
                CACHE_SIZE,
                self.dedup_window_ms().is_some() && is_outside(CACHE_SIZE, DEDUP_IDS_MAX),
                "must be from 1 to 10,000,000",
            ),
            (BY_HEADER, is_wrong(BY_HEADER, &Value::is_boolean), "must be true or false"),
            (DEDUP_HEADER, is_wrong(DEDUP_HEADER, &Value::is_string), "must be the name of a header"),
            (
                DEDUP_KEY,
                self.dedup_key().is_some() && self.dedup_window_ms().is_none(),
                "needs a de-duplication window",
            ),
            (RETRY_TYPE, is_wrong(RETRY_TYPE, &|kind| retries_are_delayed(kind).is_some()), RETRY_TYPE_PROBLEM),
            (RETRY_MIN, is_outside(RETRY_MIN, u64::MAX), positive),
            (RETRY_MAX, is_outside(RETRY_MAX, u64::MAX), positive),
            (RETRY_MIN, is_retry_on && min.is_none(), "is needed for delayed retries"),
            (RETRY_MIN, min.zip(max).is_some_and(|(min, max)| min > max), "is over x-delayed-retry-max"),
            (RETRY_TYPE, is_retry_on && self.backoff.is_some(), "does not work with a back-off that doubles"),
        ])
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DedupRules {
    pub window_ms: u64,
    pub ids_max: u64,
    pub key: Option<KeyExpression>,
    /// Whether the id that a protocol gives a message counts, before the header.
    pub trusts_message_id: bool,
    pub header: String,
}

/// The wait before a retry: `step_ms` for each attempt, up to `max_ms`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinearBackoff {
    step_ms: u64,
    max_ms: u64,
}

impl LinearBackoff {
    pub(crate) fn after(self, attempts: u32) -> u64 {
        self.step_ms.saturating_mul(attempts.into()).min(self.max_ms)
    }
}

/// What holds for a queue now, and [`super::rules::Rules`] has no field for.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExtendedRules {
    pub(crate) is_stream: bool,
    pub(crate) has_first_group: bool,
    pub(crate) is_group: bool,
    pub(crate) order_key: Option<KeyExpression>,
    pub(crate) stream_key: Option<KeyExpression>,
    pub(crate) dedup: Option<DedupRules>,
    pub(crate) retry: Option<LinearBackoff>,
    /// Whether it has a dead-letter exchange and a TTL that someone chose, as a delay queue does.
    pub(crate) forwards_after_ttl: bool,
}

impl ExtendedRules {
    /// Those of nearly every queue.
    pub(crate) fn plain() -> &'static Arc<Self> {
        static PLAIN: LazyLock<Arc<ExtendedRules>> = LazyLock::new(Arc::default);
        &PLAIN
    }

    /// The window in force, which a policy may have set or shortened.
    pub fn dedup_window_ms(&self) -> Option<u64> {
        Some(self.dedup.as_ref()?.window_ms)
    }

    /// What each attempt adds to the wait before a retry, and the longest wait, if retries are delayed in that way.
    pub fn delayed_retry_ms(&self) -> Option<(u64, u64)> {
        self.retry.map(|retry| (retry.step_ms, retry.max_ms))
    }

    /// As in [`super::rules::Rules::resolve`], the lower number wins, and otherwise the declaration.
    pub(crate) fn resolve(spec: &QueueSpec, policy: &PolicyRules) -> Self {
        let expression = |text: Option<&str>| KeyExpression::parse(text?).ok();
        let (is_stream, is_group) = (spec.is_stream(), spec.group_of().is_some());
        let window_ms = lowest(spec.dedup_window_ms(), policy.dedup_window_ms).filter(|_| !is_group);
        let is_retry_on = spec.arguments.get(RETRY_TYPE).and_then(retries_are_delayed).or(policy.delays_retries);
        let step_ms = spec.number(RETRY_MIN).or(policy.retry_min_ms).filter(|_| is_retry_on == Some(true));
        let max_ms = spec.number(RETRY_MAX).or(policy.retry_max_ms);
        let has_exchange = spec.dead_letter_exchange.is_some() || policy.dead_letter_exchange.is_some();
        let ttl_ms = spec.message_ttl_ms.or(policy.message_ttl_ms).or(spec.retention_ms.filter(|ms| *ms < WEEK_MS));
        Self {
            forwards_after_ttl: has_exchange && ttl_ms.is_some() && !is_stream && !is_group,
            is_stream,
            has_first_group: is_stream && spec.group().is_some(),
            is_group,
            order_key: expression(spec.order_key()).filter(|_| spec.last_value.is_none()),
            stream_key: expression(spec.last_value.as_deref().or(spec.stream_key())).filter(|_| is_stream),
            dedup: window_ms.map(|window_ms| DedupRules {
                window_ms: window_ms.min(DEDUP_WINDOW_MS_MAX),
                ids_max: match spec.number(CACHE_SIZE) {
                    None if spec.goes_by_header() => CACHE_SIZE_DEFAULT,
                    stated => stated.unwrap_or(DEDUP_IDS_MAX).clamp(1, DEDUP_IDS_MAX),
                },
                key: expression(spec.dedup_key()),
                trusts_message_id: !spec.goes_by_header(),
                header: spec.text(DEDUP_HEADER).unwrap_or(DEDUP_HEADER).into(),
            }),
            retry: step_ms.map(|step_ms| LinearBackoff { step_ms, max_ms: max_ms.unwrap_or(step_ms).max(step_ms) }),
        }
    }
}
