//! [`Session`]: all that a command can see and change of its connection.

use std::net::SocketAddr;
use std::sync::Arc;

use triq_core::{Broker, Client, Identity, Protocol, QueueInfo};

use crate::pipeline::Pipeline;
use crate::reply::Error;

pub(crate) struct Session {
    pub broker: Broker,
    pub client: Client,
    pub pipeline: Pipeline,
    /// The connection's name if `is_named`, and else its id. Its messages come from this.
    pub from: String,
    pub is_named: bool,
    pub library_name: String,
    pub library_version: String,
    /// No further command is run, and the connection closes once the replies are out.
    pub is_ending: bool,
}

impl Session {
    pub(crate) fn new(broker: Broker, peer: SocketAddr) -> Self {
        let client = broker.client(Identity { protocol_version: 2, peer: Some(peer), ..Identity::new(Protocol::Resp) });
        Self {
            from: client.id().to_string(),
            broker,
            client,
            pipeline: Pipeline::default(),
            is_named: false,
            library_name: String::new(),
            library_version: String::new(),
            is_ending: false,
        }
    }

    /// An empty name removes it.
    pub(crate) fn set_name(&mut self, name: &str) {
        self.is_named = !name.is_empty();
        self.from = if self.is_named { name.into() } else { self.client.id().to_string() };
    }

    pub(crate) fn vhost(&self) -> &str {
        &self.client.identity().vhost
    }

    pub(crate) fn queue(&self, key: &[u8]) -> Option<Arc<QueueInfo>> {
        self.broker.queue(self.vhost(), str::from_utf8(key).ok()?)
    }

    /// A queue that this connection may take from or change, if there is one of that name.
    pub(crate) fn unlocked_queue(&self, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
        match self.queue(key) {
            Some(queue) if queue.spec.exclusive_to.is_some() => {
                Err(Error::fixed("ERR the queue is exclusive to another connection"))
            }
            queue => Ok(queue),
        }
    }
}
