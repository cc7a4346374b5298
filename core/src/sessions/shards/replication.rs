//! [`Replication`]: telling every node of a shard's filters, and confirming a subscription once all have heard.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::model::ids::NodeId;
use crate::model::shard::{RouteUpdate, ShardError, ShardId, ShardMessage, ShardNotice, ShardReply};
use crate::runtime::services::Services;
use crate::shard::Shard;

/// Long enough for a dead node to be evicted, and shorter than a port's own time-out.
const PATIENCE: Duration = Duration::from_secs(10);

/// The answer to a subscription, which waits for the nodes to route by an update.
struct Held {
    update: u64,
    until: Instant,
    caller: NodeId,
    number: u64,
    end: u64,
}

pub(super) struct Replication {
    shard: ShardId,
    epoch: u64,
    last_update: u64,
    /// The count that the nodes were last told.
    sessions: u64,
    applied: BTreeMap<NodeId, u64>,
    held: VecDeque<Held>,
}

impl Replication {
    pub(super) fn new(shard: ShardId, epoch: u64) -> Self {
        Self { shard, epoch, last_update: 1, sessions: 0, applied: BTreeMap::new(), held: VecDeque::new() }
    }

    /// Tells these nodes all the filters, and so that this node takes the shard's requests. Call it between rounds.
    pub(super) fn announce(&mut self, services: &Services, shard: &Shard, to: &[NodeId]) {
        self.sessions = shard.totals().sessions;
        self.send(services, to, true, shard.routes().collect(), Vec::new());
    }

    /// Call it after each round.
    pub(super) fn send_changes(&mut self, services: &Services, shard: &mut Shard, members: &[NodeId]) {
        let ((added, removed), sessions) = (shard.take_route_changes(), shard.totals().sessions);
        if !added.is_empty() || !removed.is_empty() || sessions != self.sessions {
            (self.last_update, self.sessions) = (self.last_update + 1, sessions);
            self.send(services, members, false, added, removed);
        }
    }

    fn send(&mut self, services: &Services, to: &[NodeId], is_whole: bool, added: Vec<u64>, removed: Vec<u64>) {
        let (shard, version, sessions) = (self.shard, (self.epoch, self.last_update), self.sessions as u32);
        let update = RouteUpdate { shard, version, is_whole, added: added.into(), removed: removed.into(), sessions };
        to.iter().for_each(|node| services.shard_ports.send(*node, ShardMessage::Routes(update.clone())));
        // This node applies an update as it is sent.
        self.applied.insert(services.local.id(), self.last_update);
    }

    pub(super) fn note_applied(&mut self, node: NodeId, (epoch, update): (u64, u64)) {
        if epoch == self.epoch {
            self.applied.insert(node, update);
        }
    }

    /// Takes the answers to subscriptions out of `notices`, and adds those that have waited long enough.
    pub(super) fn hold_subscriptions(&mut self, notices: &mut Vec<(NodeId, ShardNotice)>, members: &[NodeId]) {
        notices.retain(|(caller, notice)| {
            let ShardNotice::Answer(number, Ok(ShardReply::Subscribed(end))) = *notice else { return true };
            self.held.push_back(Held {
                update: self.last_update,
                until: Instant::now() + PATIENCE,
                caller: *caller,
                number,
                end,
            });
            false
        });
        self.applied.retain(|node, _| members.contains(node));
        let everywhere = members.iter().map(|node| self.applied.get(node).copied().unwrap_or(0)).min().unwrap_or(0);
        while let Some(held) = self.held.pop_front_if(|held| held.update <= everywhere || held.until <= Instant::now())
        {
            let answer = if held.update <= everywhere {
                Ok(ShardReply::Subscribed(held.end))
            } else {
                Err(ShardError::Unavailable)
            };
            notices.push((held.caller, ShardNotice::Answer(held.number, answer)));
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.held.front().map(|held| held.until)
    }
}
