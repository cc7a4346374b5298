//! [`TopicBatch`]: topic messages, gathered so that each subscriber and each node gets one batch.
//!
//! Consecutive messages for the same subscribers form a run, which those subscribers share. So a burst to a large
//! audience costs its messages plus its subscribers, and not their product.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use super::mailbox::Mailbox;
use super::subscribers::{Audience, Subscriber};
use super::topic_buffers::{SharedMessages, TopicRun};
use crate::model::ids::NodeId;
use crate::model::message::Message;

/// For each node: batches by virtual host, of messages with the topics that they were routed to.
type ForNodes = BTreeMap<NodeId, Vec<(String, Vec<(Bytes, Message)>)>>;

/// One subscription's part in a run.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Receiver {
    client: u64,
    key: u64,
    qos: u8,
}

#[derive(Default)]
pub(crate) struct TopicBatch {
    /// The run that the next message may join, and who gets that run.
    run: Vec<Message>,
    receivers: Vec<Receiver>,
    /// Whether a client is among the receivers twice. It must then get each message twice before it gets the next.
    has_repeats: bool,
    /// The finished runs, by the serial of their client.
    local: HashMap<u64, (Arc<Mailbox>, Vec<TopicRun>)>,
    remote: ForNodes,
    /// How many runs and remote messages there are.
    copies: usize,
}

impl TopicBatch {
    pub(crate) fn add(&mut self, vhost: &str, audience: &Audience, message: &Message, qos: u8) {
        let subscribers = audience.local.iter().filter(|it| !(it.options.queued && qos.min(it.options.qos) > 0));
        let receiver =
            |it: &Subscriber| Receiver { client: it.mailbox.client.serial, key: it.key, qos: qos.min(it.options.qos) };
        if self.has_repeats || !subscribers.clone().map(receiver).eq(self.receivers.iter().copied()) {
            self.finish_run();
            for subscriber in subscribers {
                let receiver = receiver(subscriber);
                self.has_repeats |= self.receivers.last().is_some_and(|last| last.client == receiver.client);
                self.receivers.push(receiver);
                self.local.entry(receiver.client).or_insert_with(|| (subscriber.mailbox.clone(), Vec::new()));
            }
            self.copies += self.receivers.len();
        }
        if !self.receivers.is_empty() {
            self.run.push(message.clone());
        }
        for node in &audience.nodes {
            let batches = self.remote.entry(*node).or_default();
            let addressed = (audience.topic.clone(), message.clone());
            match batches.last_mut() {
                Some((last, batch)) if last == vhost => batch.push(addressed),
                _ => batches.push((vhost.into(), vec![addressed])),
            }
        }
        self.copies += audience.nodes.len();
    }

    /// About the memory that the copies take, besides the messages themselves.
    pub(crate) fn copy_bytes(&self) -> usize {
        self.copies * size_of::<TopicRun>()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.copies == 0
    }

    /// Leaves nothing behind, so that an idle publisher keeps no table the size of its last audience.
    pub(super) fn take(&mut self) -> (impl Iterator<Item = (Arc<Mailbox>, Vec<TopicRun>)> + use<>, ForNodes) {
        self.finish_run();
        let Self { local, remote, .. } = std::mem::take(self);
        (local.into_values(), remote)
    }

    fn finish_run(&mut self) {
        self.has_repeats = false;
        let Some(messages) = SharedMessages::take_from(&mut self.run) else { return };
        for Receiver { client, key, qos } in self.receivers.drain(..) {
            if let Some((_, runs)) = self.local.get_mut(&client) {
                runs.push(TopicRun { key, qos, messages: messages.clone() });
            }
        }
    }
}
