//! [`Session`]: what the channels of one connection share.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use tokio::time::Instant;
use triq_amqp_model::{Exception, Named, define};
use triq_core::{Broker, Client, ConsumerId, Identity, QueueInfo};

use crate::channel::{Consumer, Get};
use crate::handshake::Terms;
use crate::output::Output;

/// A publish that waits for its confirmation.
pub(crate) struct Unconfirmed {
    pub channel: u16,
    /// Tells the channel from a later one with the same number.
    pub serial: u64,
}

pub(crate) struct Session {
    pub broker: Broker,
    pub client: Client,
    pub out: Output,
    pub terms: Terms,
    /// What the connection's messages come from.
    pub from: String,
    /// The name that it signed in under.
    pub user: String,
    /// Those that are not cancelled, on all channels.
    pub consumers: HashMap<ConsumerId, Consumer>,
    pub unconfirmed: VecDeque<Unconfirmed>,
    /// While there is one, later frames wait.
    pub get: Option<Get>,
    /// What all channels hold of messages that have not arrived whole.
    pub partial_bytes: usize,
    /// No delivery's acknowledgement time-out ends before this.
    pub first_ack_due: Option<Instant>,
    /// These two are read once a batch.
    pub now: Instant,
    pub body_bytes_max: usize,
}

impl Session {
    pub(crate) fn new(broker: Broker, identity: Identity, terms: Terms, out: Output) -> Self {
        let client = broker.client(identity);
        Self {
            from: client.identity().name.clone().unwrap_or_else(|| client.id().to_string()),
            user: client.identity().username.clone().unwrap_or_default(),
            body_bytes_max: broker.settings().max_body_bytes as usize,
            broker,
            client,
            out,
            terms,
            consumers: HashMap::default(),
            unconfirmed: VecDeque::new(),
            get: None,
            partial_bytes: 0,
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
