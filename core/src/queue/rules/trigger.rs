//! [`TriggerTimer`]: fires a queue's trigger once for all the messages that arrive within its window.

use crate::model::rules::Rules;
use crate::model::time::Timestamp;
use crate::queue::commit::Commits;

pub(crate) struct TriggerTimer {
    /// When the trigger fires, if an arrival has armed it.
    fires_at: Option<Timestamp>,
}

impl TriggerTimer {
    pub(crate) fn new(fires_at: Option<Timestamp>) -> Self {
        Self { fires_at }
    }

    pub(crate) fn deadline(&self) -> Option<Timestamp> {
        self.fires_at
    }

    pub(crate) fn arm(&mut self, rules: &Rules, now: Timestamp) {
        if rules.trigger.is_some() {
            self.fires_at.get_or_insert(now.plus(rules.trigger_window_ms));
        }
    }

    /// A new trigger does not fire for messages that arrived under the old one.
    pub(crate) fn follow_rules(&mut self, old: &Rules, new: &Rules, commits: &mut Commits) {
        if old.trigger != new.trigger && self.fires_at.take().is_some() {
            commits.note_change();
        }
    }

    pub(crate) fn fire_if_due(&mut self, rules: &Rules, now: Timestamp, commits: &mut Commits) {
        if !commits.is_upkeep_suspended() && self.fires_at.take_if(|at| *at <= now).is_some() {
            commits.fire(rules.trigger.as_ref().map_or(&[], |trigger| &trigger.messages));
        }
    }
}
