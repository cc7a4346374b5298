//! When a queue ends: queue expiry, auto-delete, and deletion on request.

use super::Queue;
use crate::model::command::QueueError;
use crate::model::ids::NodeId;
use crate::model::settings::QueueExpiry;
use crate::model::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retirement {
    Requested,
    Expired,
    AutoDeleted,
}

impl Retirement {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Requested => "requested",
            Self::Expired => "expired",
            Self::AutoDeleted => "auto_delete",
        }
    }
}

pub(super) struct Lifetime {
    pub used_at: Timestamp,
    pub emptied_at: Timestamp,
    pub had_consumer: bool,
    /// Whether it has had a consumer since this owner opened it.
    pub saw_consumer: bool,
    /// Once set, the queue does nothing more.
    pub retired: Option<Retirement>,
}

impl Lifetime {
    pub(super) fn new(now: Timestamp, had_consumer: bool) -> Self {
        Self { used_at: now, emptied_at: now, had_consumer, saw_consumer: false, retired: None }
    }
}

impl Queue {
    pub(crate) fn retirement(&self) -> Option<Retirement> {
        self.lifetime.retired
    }

    /// Consumers count from before a change of owner too, until their node has said otherwise or left.
    pub(super) fn is_in_use(&self, ignoring_absent: Option<NodeId>) -> bool {
        let expected =
            |(node, peer): (&NodeId, &super::peers::Peer)| peer.has_consumers && Some(*node) != ignoring_absent;
        self.consumers.attached() > 0 || self.peers.iter().any(expected)
    }

    pub(super) fn retirement_deadline(&self) -> Option<(Timestamp, Retirement)> {
        let (rules, life) = (&self.rules, &self.lifetime);
        if !(rules.auto_delete || rules.expires_ms.is_some()) || !self.consumers.is_empty() || self.is_in_use(None) {
            return None;
        }
        let empty = self.totals.all.count == 0;
        let abandoned = rules.auto_delete && life.had_consumer;
        let expiry = |since: Timestamp| rules.expires_ms.map(|ms| (since.plus(ms), Retirement::Expired));
        let at_once = Some((self.now, Retirement::AutoDeleted));
        match rules.queue_expiry {
            // Consumers that went down with the last owner did not choose to leave, so their messages are kept.
            QueueExpiry::WhenUnused if abandoned && (life.saw_consumer || empty) => at_once,
            QueueExpiry::WhenUnused => expiry(life.used_at),
            QueueExpiry::WhenEmpty if !empty || (rules.auto_delete && !abandoned) => None,
            QueueExpiry::WhenEmpty => expiry(life.used_at.max(life.emptied_at)).or(at_once),
        }
    }

    pub(super) fn retire_if_due(&mut self) {
        if let Some((_, why)) = self.retirement_deadline().filter(|(at, _)| *at <= self.now) {
            self.lifetime.retired = Some(why);
        }
    }

    /// Returns how many messages were waiting.
    pub(super) fn retire(&mut self, if_unused: bool, if_empty: bool) -> Result<u64, QueueError> {
        let waiting = self.totals.all.minus(self.held).count;
        if if_unused && self.is_in_use(None) {
            return Err(QueueError::InUse);
        }
        if if_empty && waiting > 0 {
            return Err(QueueError::NotEmpty);
        }
        self.lifetime.retired = Some(Retirement::Requested);
        Ok(waiting)
    }
}
