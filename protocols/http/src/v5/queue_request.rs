//! [`Request`]: the body that creates or changes a queue, a stream or a group.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use triq_core::session::is_plain_queue_name;
use triq_core::{Broker, FieldError, QueueFields, QueueInfo, QueueSpec, Span};

use super::Error;

/// Fields that only replies have, so that a reply can be sent back.
const OF_REPLIES: [&str; 8] =
    ["depth", "stats", "is_stream", "group_of", "group_count", "rules", "sources", "warnings"];
/// EMQX's own tuning, which has no meaning here.
const OF_EMQX: [&str; 9] = [
    "consumer_max_inactive",
    "ping_interval",
    "redispatch_interval",
    "consumer_persistence_interval",
    "stream_max_buffer_size",
    "stream_max_unacked",
    "local_max_inflight",
    "busy_session_retry_interval",
    "read_max_unacked",
];

/// A field that is absent changes nothing. One that is `null` turns its option off.
pub(super) struct Request {
    name: Option<String>,
    topic_filter: Option<Option<String>>,
    is_lastvalue: Option<bool>,
    sender_headers: Option<bool>,
    order_key: Option<Option<String>>,
    dedup_window: Option<Option<Span>>,
    dedup_key: Option<Option<String>>,
    fields: QueueFields,
}

pub(super) fn take<T: DeserializeOwned>(body: &mut Map<String, Value>, field: &str) -> Result<Option<T>, FieldError> {
    body.remove(field).map(T::deserialize).transpose().map_err(|error| FieldError::new(field, error))
}

impl Request {
    pub(super) fn read(mut body: Map<String, Value>) -> Result<Self, FieldError> {
        body.retain(|field, _| !OF_REPLIES.contains(&field.as_str()) && !OF_EMQX.contains(&field.as_str()));
        Ok(Self {
            name: take(&mut body, "name")?,
            topic_filter: take(&mut body, "topic_filter")?,
            is_lastvalue: take(&mut body, "is_lastvalue")?,
            sender_headers: take(&mut body, "sender_headers")?,
            order_key: take(&mut body, "order_key")?,
            dedup_window: take(&mut body, "dedup_window")?,
            dedup_key: take(&mut body, "dedup_key")?,
            fields: FieldError::read(&body.into())?,
        })
    }

    /// The name of what is to be created.
    pub(super) fn name(&self) -> Result<&str, FieldError> {
        match self.name.as_deref() {
            None => Err(FieldError::new("name", "is required")),
            Some(name) if is_plain_queue_name(name) => Ok(name),
            Some(_) => Err(FieldError::new("name", "must be 1 to 255 letters, digits, `_`, `-` or `.`")),
        }
    }

    pub(super) fn new_queue(&self) -> Result<QueueSpec, FieldError> {
        // EMQX's default would only get a queue with order by key refused.
        let is_lastvalue = self.is_lastvalue.unwrap_or(!matches!(self.order_key, Some(Some(_))));
        self.applied_to(self.fields.new_spec(self.stated_filter()?, is_lastvalue)?)
    }

    pub(super) fn new_stream(&self) -> Result<QueueSpec, FieldError> {
        self.applied_to(self.fields.new_stream(self.stated_filter()?, self.is_lastvalue.unwrap_or(true))?)
    }

    pub(super) fn new_group(&self) -> Result<QueueSpec, FieldError> {
        if self.is_lastvalue == Some(true) {
            return Err(FieldError::new("is_lastvalue", "does not work with a group"));
        }
        self.applied_to(QueueSpec::default())
    }

    /// The queue with only those fields changed that are sent.
    pub(super) fn edited(&self, queue: &QueueInfo) -> Result<QueueSpec, Error> {
        let fixed = "cannot be changed once the queue exists";
        if self.name.as_ref().is_some_and(|sent| *sent != queue.name) {
            return Err(Error::field("name", fixed));
        }
        if self.is_lastvalue.is_some_and(|sent| sent != queue.spec.last_value.is_some()) {
            return Err(Error::field("is_lastvalue", fixed));
        }
        Ok(self.applied_to(queue.spec.clone())?)
    }

    pub(super) async fn update(self, broker: &Broker, queue: &QueueInfo) -> Result<Arc<QueueInfo>, Error> {
        self.edited(queue)?;
        // The broker checks the outcome again, in case the queue has changed meanwhile.
        Ok(broker.queues().update(queue, move |spec| drop(self.apply(spec))).await?)
    }

    fn stated_filter(&self) -> Result<Option<&str>, FieldError> {
        let filter = self.topic_filter.as_ref().map(Option::as_deref);
        filter.ok_or_else(|| FieldError::new("topic_filter", "is required, but may be null"))
    }

    fn applied_to(&self, mut spec: QueueSpec) -> Result<QueueSpec, FieldError> {
        self.apply(&mut spec).map(|()| spec)
    }

    fn apply(&self, spec: &mut QueueSpec) -> Result<(), FieldError> {
        self.topic_filter.iter().for_each(|filter| spec.topic_filter.clone_from(filter));
        self.sender_headers.into_iter().for_each(|has_them| spec.set_sender_headers(has_them));
        self.order_key.iter().for_each(|key| spec.set_order_key(key.as_deref()));
        self.dedup_key.iter().for_each(|key| spec.set_dedup_key(key.as_deref()));
        // A window that was declared in LavinMQ's form stays in it when a reply is sent back.
        let window_ms = self.dedup_window.as_ref().map(|window| window.as_ref().map(Span::ms));
        if let Some(window_ms) = window_ms.filter(|ms| *ms != spec.dedup_window_ms()) {
            spec.set_dedup_window_ms(window_ms);
        }
        self.fields.apply(spec)
    }
}
