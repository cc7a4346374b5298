//! [`ConnectionState`]: what the channels of one connection share.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use tokio::time::Instant;
use triq_amqp_model::{Exception, Named, define};
use triq_core::{Broker, Client, ConsumerId, Identity, QueueInfo};

use crate::channel::{Consumer, Get};
use crate::handshake::Negotiated;
use crate::output::Output;

/// A publish that waits for its confirmation.
pub(crate) struct Unconfirmed {
    pub channel: u16,
    /// Tells the channel from a later one with the same number.
    pub serial: u64,
}

pub(crate) struct ConnectionState {
    pub broker: Broker,
    pub client: Client,
    pub out: Output,
    pub negotiated: Negotiated,
    /// The sender's name in the messages that the connection publishes.
    pub from: String,
    /// The user name that the client signed in with.
    pub user: String,
    /// The consumers of all channels, but for cancelled ones.
    pub consumers: HashMap<ConsumerId, Consumer>,
    pub unconfirmed: VecDeque<Unconfirmed>,
    /// A `basic.get` that waits for its answer. Later frames wait behind it.
    pub get: Option<Get>,
    /// The bytes that all channels hold of publishes that have not arrived whole.
    pub partial_bytes: usize,
    /// The sizes that the headers of those publishes have announced, added up.
    pub announced_bytes: usize,
    /// Whether a large publish has been completed or dropped since the loop last looked.
    pub has_finished_large: bool,
    /// No delivery's acknowledgement time-out ends before this.
    pub first_ack_due: Option<Instant>,
    /// The time and `max_body_bytes`, each read once for a batch of frames.
    pub now: Instant,
    pub body_bytes_max: usize,
}

impl ConnectionState {
    pub(crate) fn new(broker: Broker, identity: Identity, negotiated: Negotiated, out: Output) -> Self {
        let client = broker.client(identity);
        Self {
            from: client.identity().name.clone().unwrap_or_else(|| client.id().to_string()),
            user: client.identity().username.clone().unwrap_or_default(),
            body_bytes_max: broker.settings().max_body_bytes as usize,
            broker,
            client,
            out,
            negotiated,
            consumers: HashMap::default(),
            unconfirmed: VecDeque::new(),
            get: None,
            partial_bytes: 0,
            announced_bytes: 0,
            has_finished_large: false,
            first_ack_due: None,
            now: Instant::now(),
        }
    }

    pub(crate) fn vhost(&self) -> &str {
        &self.client.identity().vhost
    }

    pub(crate) fn queue<'a>(&'a self, name: &'a str) -> Named<'a> {
        Named::queue(self.vhost(), name)
    }

    pub(crate) fn exchange<'a>(&'a self, name: &'a str) -> Named<'a> {
        Named::exchange(self.vhost(), name)
    }

    pub(crate) fn find_queue(&self, name: &str) -> Result<Arc<QueueInfo>, Exception> {
        define::find_queue(&self.broker, self.queue(name), Some(self.client.id()))
    }
}
