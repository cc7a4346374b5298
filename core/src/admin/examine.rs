//! The state and the key of messages that a peek has found.

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128;

use super::queues::Queues;
use crate::catalog::definitions::QueueInfo;
use crate::model::command::{Delivery, Op, QueueError, Reply, TAKE_MAX};
use crate::model::details::{Examined, MessageDetails};
use crate::model::entry::{KEY_TEXT_BYTES_MAX, KeyHash};
use crate::model::key_expression::{KeyContext, KeyExpression};

impl Queues<'_> {
    /// For each of the first [`TAKE_MAX`] messages. One that a group has yet to take from its stream counts as ready.
    pub async fn examine(self, queue: &QueueInfo, messages: &[Delivery]) -> Result<Vec<MessageDetails>, QueueError> {
        let ids = messages.iter().take(TAKE_MAX as usize).map(|delivery| delivery.id).collect();
        let Reply::Examined(found) = self.ask_to_peek(queue.id, Op::Examine(ids)).await? else {
            return Err(QueueError::Unavailable);
        };
        let order_key = self.services.catalog.read().extended_rules(queue.id).order_key.clone();
        let expression = order_key.as_ref().or(queue.rules.last_value.as_ref());
        let complete = |(examined, delivery): (Option<Examined>, &Delivery)| {
            let Examined { details, key_hash } = examined.unwrap_or_default();
            MessageDetails { key: details.key.or_else(|| self.key_of(delivery, expression?, key_hash)), ..details }
        };
        Ok(found.into_iter().zip(messages).map(complete).collect())
    }

    /// Works the key out again. The stored hash tells whether that gives the same without the message's sender.
    fn key_of(self, delivery: &Delivery, expression: &KeyExpression, hash: Option<KeyHash>) -> Option<Bytes> {
        let (parts, arrived) = (delivery.parts(), delivery.id.time());
        let context = KeyContext { parts: &parts, sender: None, now: &move || arrived, node: self.services.local.id() };
        let key = expression.evaluate(&context)?;
        let is_right = !key.is_empty() && hash.is_none_or(|hash| hash == xxh3_128(&key).to_le_bytes());
        is_right.then(|| Bytes::copy_from_slice(&key[..key.len().min(KEY_TEXT_BYTES_MAX)]))
    }
}
