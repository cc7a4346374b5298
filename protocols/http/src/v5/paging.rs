//! [`Paging`]: `?page=&limit=`, and the `{"data", "meta"}` that answers it. Also how times are shown.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Broker, Timestamp};

use super::Error;
use super::status::node_name;

#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
pub(super) struct Paging {
    page: usize,
    limit: usize,
}

impl Default for Paging {
    fn default() -> Self {
        Self { page: 1, limit: 100 }
    }
}

impl Paging {
    /// The places of the items that are asked for.
    pub(super) fn range(self) -> Result<std::ops::Range<usize>, Error> {
        if !(1..=10_000).contains(&self.limit) {
            return Err(Error::field("limit", "must be from 1 to 10000"));
        }
        let earlier_pages = self.page.checked_sub(1).ok_or_else(|| Error::field("page", "must be at least 1"))?;
        let start = earlier_pages.saturating_mul(self.limit);
        Ok(start..start.saturating_add(self.limit))
    }

    /// `count` is that of all pages together.
    pub(super) fn reply(self, data: Vec<Value>, count: usize) -> Json<Value> {
        let hasnext = self.page.saturating_mul(self.limit) < count;
        Json(
            json!({"data": data, "meta": {"page": self.page, "limit": self.limit, "count": count, "hasnext": hasnext}}),
        )
    }
}

/// Has a page that is gathered from all nodes name those whose part is missing.
pub(super) fn note_unreachable(mut reply: Json<Value>, broker: &Broker) -> Json<Value> {
    let nodes = broker.monitor().unlinked();
    if !nodes.is_empty() {
        reply["meta"]["unreachable"] = nodes.into_iter().map(node_name).collect();
    }
    reply
}

/// RFC 3339, in UTC.
pub(super) fn time(at: Timestamp) -> String {
    // The format ends with the year 9999, and a message's own expiry may be later.
    const LAST_MS: u64 = 253_402_300_799_999;
    let since_epoch = std::time::Duration::from_millis(at.0.min(LAST_MS));
    humantime::format_rfc3339_millis(std::time::UNIX_EPOCH + since_epoch).to_string()
}

/// A time in a query: Unix milliseconds, or as [`time`] writes it.
#[derive(PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Moment(pub Timestamp);

impl TryFrom<String> for Moment {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let written = || humantime::parse_rfc3339(&text).ok()?.duration_since(std::time::UNIX_EPOCH).ok();
        let ms = text.parse().ok().or_else(|| Some(written()?.as_millis() as u64));
        ms.map(|ms| Self(Timestamp(ms))).ok_or("must be Unix milliseconds, or a time such as 2026-01-31T12:00:00Z")
    }
}
