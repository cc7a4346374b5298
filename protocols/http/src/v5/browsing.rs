//! [`Peek`]: a page of messages from any place, in either direction, with a search that has a bound.

use axum::Json;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::{Delivery, MessageId, Search, StreamStart, TAKE_MAX, Timestamp};

use super::Error;
use super::messages::read_id;
use super::start::Start;

/// One request searches no more messages than this, and stops after the read that reaches the bytes.
pub(super) const SEARCHED_MAX: usize = 10_000;
const SEARCHED_BYTES_MAX: usize = 64 << 20;

#[derive(Deserialize)]
#[serde(default)]
pub(super) struct Peek {
    /// Only the first can be asked for by its number.
    page: u32,
    limit: u32,
    /// The id after which to go on. It takes the place of `from`.
    cursor: Option<String>,
    pub from: Option<Start>,
    search: Search,
    pub newest_first: bool,
    pub ready: bool,
    pub truncate: usize,
}

impl Default for Peek {
    fn default() -> Self {
        let (search, truncate) = (Search::default(), 64 << 10);
        Self { page: 1, limit: 20, cursor: None, from: None, search, newest_first: false, ready: false, truncate }
    }
}

/// One page.
pub(super) struct Found<T> {
    pub messages: Vec<T>,
    /// The id of the last message that was looked at, if more follow it.
    cursor: Option<MessageId>,
    /// How many messages a search went through.
    searched: Option<usize>,
}

impl<T> Found<T> {
    pub(super) fn reply(&self, data: impl Iterator<Item = Value>) -> Json<Value> {
        let mut meta = json!({"hasnext": self.cursor.is_some()});
        self.cursor.iter().for_each(|id| meta["cursor"] = id.to_string().into());
        self.searched.iter().for_each(|count| meta["searched"] = json!(count));
        Json(json!({"data": Value::from_iter(data), "meta": meta}))
    }
}

fn mentions(delivery: &Delivery, search: &Search) -> bool {
    let (parts, text) = (delivery.message.parts(), String::from_utf8_lossy);
    let headers = parts.headers.iter().flat_map(|header| [header.name, header.value]);
    let short = [parts.from.as_bytes()].into_iter().chain(parts.correlation).chain(headers);
    search.is_in(&text(parts.body))
        || search.is_in(&String::from_utf8_lossy(&parts.address.topic()))
        || search.is_in_any(short.map(text))
}

impl Peek {
    /// The place that `from` names, if it counts.
    pub(super) fn start(&self, now: Timestamp) -> Result<Option<StreamStart>, Error> {
        Ok(self.from.as_ref().filter(|_| self.cursor.is_none()).map(|from| from.at(now)).transpose()?)
    }

    /// The nearest id beyond this one, in the direction of browsing.
    fn beyond(&self, id: MessageId) -> MessageId {
        if self.newest_first { id.previous() } else { id.next() }
    }

    fn first_id(&self, start: Option<MessageId>) -> Result<MessageId, Error> {
        if !(1..=TAKE_MAX).contains(&self.limit) {
            return Err(Error::field("limit", format_args!("must be from 1 to {TAKE_MAX}")));
        }
        match self.cursor.as_deref().map(read_id) {
            Some(id) => id.map(|id| self.beyond(id)).ok_or_else(|| Error::field("cursor", "must be a message's id")),
            None if self.page == 1 => {
                Ok(start.unwrap_or(if self.newest_first { MessageId::MAX } else { MessageId::MIN }))
            }
            None => Err(Error::field("page", "a later page of messages needs the cursor that the one before gave")),
        }
    }

    /// `read` gives up to so many messages from an id on, or with `newest_first` up to that id, and oldest first either way.
    pub(super) async fn browse<T, F: Future<Output = Result<Vec<T>, Error>>>(
        &self,
        start: Option<MessageId>,
        delivery_of: fn(&T) -> &Delivery,
        read: impl Fn(MessageId, u32) -> F,
    ) -> Result<Found<T>, Error> {
        let (mut from, is_search) = (self.first_id(start)?, !self.search.is_empty());
        let (mut messages, mut cursor, mut looked_at, mut bytes) = (Vec::new(), None, 0, 0);
        let has_more = loop {
            let max = if is_search { TAKE_MAX.min((SEARCHED_MAX - looked_at) as u32) } else { self.limit };
            let mut page = read(from, max).await?;
            if page.is_empty() {
                break false;
            } else if self.newest_first {
                page.reverse();
            }
            for message in page {
                let delivery = delivery_of(&message);
                (cursor, from) = (Some(delivery.id), self.beyond(delivery.id));
                (looked_at, bytes) = (looked_at + 1, bytes + delivery.message.size());
                if !is_search || mentions(delivery, &self.search) {
                    messages.push(message);
                }
                if messages.len() == self.limit as usize {
                    break;
                }
            }
            let is_spent = looked_at >= SEARCHED_MAX || bytes >= SEARCHED_BYTES_MAX;
            if !is_search || is_spent || messages.len() == self.limit as usize {
                break !read(from, 1).await?.is_empty();
            }
        };
        Ok(Found { messages, cursor: cursor.filter(|_| has_more), searched: is_search.then_some(looked_at) })
    }
}
