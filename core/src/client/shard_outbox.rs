//! [`ShardOutbox`]: what a client has for persistent sessions since it last flushed, as few requests for each shard.

use std::sync::Arc;

use crate::model::ids::IdMap;
use crate::model::shard::{Arrival, ShardId, ShardRequest};
use crate::routing::mailbox::{Mailbox, Ticket};
use crate::runtime::shard_ports::{Caller, ShardPorts};
use crate::store::staging::StagedBlob;

/// Bounds a frame between nodes.
const REQUEST_BYTES: usize = 256 << 10;

#[derive(Default)]
struct Request {
    arrivals: Vec<Arrival>,
    tickets: Vec<Ticket>,
    staged: Vec<Arc<StagedBlob>>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct ShardOutbox(IdMap<ShardId, Vec<Request>>);

impl ShardOutbox {
    pub(super) fn publish(&mut self, shard: ShardId, arrival: Arrival, ticket: Ticket, blob: Option<&Arc<StagedBlob>>) {
        let requests = self.0.entry(shard).or_default();
        let request = match requests.last_mut() {
            Some(last) if last.bytes < REQUEST_BYTES => last,
            _ => requests.push_mut(Request::default()),
        };
        request.bytes += arrival.weight();
        request.arrivals.push(arrival);
        request.tickets.push(ticket);
        request.staged.extend(blob.cloned());
    }

    /// Takes out the requests that refer to blobs, and returns their tickets.
    pub(super) fn withdraw_blob_publishes(&mut self) -> impl Iterator<Item = Ticket> {
        let withdrawn = self.0.values_mut().flat_map(|requests| requests.extract_if(.., |it| !it.staged.is_empty()));
        withdrawn.flat_map(|request| request.tickets)
    }

    pub(super) fn send(self, ports: &ShardPorts, mailbox: &Arc<Mailbox>) {
        for (shard, requests) in self.0 {
            for Request { arrivals, tickets, staged, .. } in requests {
                let request = ShardRequest::Publish { vhost: mailbox.identity.vhost.clone(), arrivals };
                ports.submit(shard, request, Caller::Publisher(mailbox.clone(), tickets), staged);
            }
        }
    }
}
