//! When a queue ends: queue expiry, auto-delete, and deletion on request.

use crate::model::command::QueueError;
use crate::model::ids::NodeId;
use crate::model::rules::Rules;
use crate::model::settings::QueueExpiry;
use crate::model::time::Timestamp;
use crate::queue::state::QueueState;

/// How long a transaction may be expected to take at the most.
const TRANSACTION_MS: u64 = 60_000;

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

#[derive(Clone)]
pub(crate) struct Lifetime {
    used_at: Timestamp,
    /// A new queue expiry counts from when it was set, or it could end an idle queue on the spot.
    is_expiry_new: bool,
    had_consumer: bool,
    /// Whether the queue has had a consumer since this owner opened it.
    saw_consumer: bool,
    retirement: Option<Retirement>,
    /// Until then, a transaction that has asked whether its messages fit may still commit them to the inbox.
    expects_arrival_until: Timestamp,
}

impl Lifetime {
    pub(crate) fn new(now: Timestamp, had_consumer: bool) -> Self {
        Self {
            used_at: now,
            is_expiry_new: false,
            had_consumer,
            saw_consumer: false,
            retirement: None,
            expects_arrival_until: Timestamp::default(),
        }
    }

    pub(crate) fn had_consumer(&self) -> bool {
        self.had_consumer
    }

    pub(crate) fn retirement(&self) -> Option<Retirement> {
        self.retirement
    }

    pub(crate) fn follow_rules(&mut self, old: &Rules, new: &Rules) {
        self.is_expiry_new |= old.expires_ms != new.expires_ms;
    }

    pub(crate) fn begin_run(&mut self, now: Timestamp) {
        if std::mem::take(&mut self.is_expiry_new) {
            self.used_at = now;
        }
    }

    pub(crate) fn expect_arrival(&mut self, now: Timestamp) {
        self.expects_arrival_until = now.plus(TRANSACTION_MS);
    }

    pub(crate) fn retire_on_request(&mut self) {
        self.retirement = Some(Retirement::Requested);
    }

    /// Restarts the countdown of queue expiry.
    pub(crate) fn note_use(&mut self, now: Timestamp) {
        self.used_at = now;
    }
}

/// Must follow every change to which consumers `node` has.
pub(crate) fn note_consumers_on(queue: &mut QueueState, node: NodeId) {
    let has_consumers = queue.consumers.any_on(node);
    let had_consumers = queue.callers.set_has_consumers(node, has_consumers);
    if had_consumers || has_consumers {
        queue.lifetime.note_use(queue.now.time);
    }
    queue.lifetime.had_consumer |= has_consumers;
    queue.lifetime.saw_consumer |= has_consumers;
    if had_consumers != has_consumers {
        queue.commits.note_change();
    }
}

/// Consumers from before a change of owner count too, until their node has said otherwise or left. Those that are only
/// expected from the node `ignoring` do not.
pub(crate) fn is_in_use(queue: &QueueState, ignoring: Option<NodeId>) -> bool {
    queue.consumers.attached() > 0 || queue.callers.expects_consumers(ignoring)
}

/// When and why the queue will end, if nothing uses it before.
pub(crate) fn retirement_deadline(queue: &QueueState) -> Option<(Timestamp, Retirement)> {
    let (rules, life) = (&queue.rules, &queue.lifetime);
    if !(rules.auto_delete || rules.expires_ms.is_some()) || !queue.consumers.is_empty() || is_in_use(queue, None) {
        return None;
    }
    let is_empty = queue.is_empty();
    let is_abandoned = rules.auto_delete && life.had_consumer;
    let expiry = |since: Timestamp| rules.expires_ms.map(|ms| (since.plus(ms), Retirement::Expired));
    let at_once = Some((queue.now.time, Retirement::AutoDeleted));
    match rules.queue_expiry {
        // Consumers that went down with the last owner did not choose to leave, so their messages are kept.
        QueueExpiry::WhenUnused if is_abandoned && (life.saw_consumer || is_empty) => at_once,
        QueueExpiry::WhenUnused => expiry(life.used_at),
        QueueExpiry::WhenEmpty if !is_empty || (rules.auto_delete && !is_abandoned) => None,
        QueueExpiry::WhenEmpty => expiry(life.used_at.max(queue.backlog.emptied_at())).or(at_once),
    }
}

pub(crate) fn retire_if_due(queue: &mut QueueState) {
    if let Some((_, why)) = retirement_deadline(queue).filter(|(at, _)| *at <= queue.now.time) {
        queue.lifetime.retirement = Some(why);
    }
}

/// Ends the queue only if no message can be lost by that, and no reader would notice.
pub(crate) fn retire_if_idle(queue: &mut QueueState) -> Result<(), QueueError> {
    if !queue.is_empty() || queue.now.time < queue.lifetime.expects_arrival_until {
        return Err(QueueError::NotEmpty);
    }
    if !queue.consumers.is_empty() {
        return Err(QueueError::InUse);
    }
    retire(queue, true, true).map(drop)
}

/// Ends the queue on request, and returns how many messages were waiting.
pub(crate) fn retire(queue: &mut QueueState, if_unused: bool, if_empty: bool) -> Result<u64, QueueError> {
    let waiting = queue.backlog.counts().waiting().count + queue.schedule.length().count + queue.lag().count;
    if if_unused && is_in_use(queue, None) {
        return Err(QueueError::InUse);
    }
    if if_empty && waiting > 0 {
        return Err(QueueError::NotEmpty);
    }
    queue.lifetime.retire_on_request();
    Ok(waiting)
}
