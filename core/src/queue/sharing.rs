//! Dispatch in a queue that stands for a group of subscribers, where the message has a say in who gets it.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::consumers::ConsumerKey;
use crate::model::affinity::{Affinity, locality};
use crate::model::rules::GroupRules;
use crate::model::settings::Sharing;
use crate::model::time::Timestamp;

/// How long a message waits for the one member that it is meant for. After that, and until that member has room again,
/// others take its messages, so a member that has stopped reading does not stop the group.
const PREFERRED_MEMBER_TIMEOUT_MS: u64 = 1000;

/// The members of a group, as one pick sees them.
pub(crate) struct GroupMembers<'a, All> {
    /// In an order that is the same under every owner.
    pub all: All,
    pub with_room: &'a mut VecDeque<ConsumerKey>,
    pub random: &'a mut fastrand::Rng,
}

#[derive(Default)]
pub(crate) struct GroupDispatch {
    turns: HashMap<u16, usize>,
    stuck_to: HashMap<u16, ConsumerKey>,
    /// Members that a message has found without room, and when the wait for each ends.
    awaited: HashMap<ConsumerKey, Timestamp>,
}

impl GroupDispatch {
    /// `None` if the message has to wait.
    pub(crate) fn pick(
        &mut self,
        rules: GroupRules,
        affinity: Affinity,
        mut members: GroupMembers<'_, impl ExactSizeIterator<Item = ConsumerKey>>,
        now: Timestamp,
    ) -> Option<ConsumerKey> {
        let meant_for = match rules.sharing {
            Sharing::RoundRobin => {
                let turn = self.turns.entry(affinity.publisher()).or_insert(affinity.publisher().into());
                *turn = (*turn + 1) % members.with_room.len();
                return Some(members.with_room[*turn]);
            }
            Sharing::Random | Sharing::Local | Sharing::RoundRobinPerGroup => {
                return members.choose(rules.sharing, affinity);
            }
            Sharing::HashClientid | Sharing::HashTopic => members.choose(rules.sharing, affinity)?,
            Sharing::Sticky => match self.stuck_to.get(&affinity.publisher()) {
                Some(member) => *member,
                None => {
                    *self.stuck_to.entry(affinity.publisher()).or_insert(members.choose(rules.first_pick, affinity)?)
                }
            },
        };
        if members.with_room.contains(&meant_for) {
            return Some(meant_for);
        }
        let until = *self.awaited.entry(meant_for).or_insert(now.plus(PREFERRED_MEMBER_TIMEOUT_MS));
        (now >= until).then(|| members.with_room[usize::from(affinity.choice()) % members.with_room.len()])
    }

    pub(super) fn got_room(&mut self, member: ConsumerKey) {
        self.awaited.remove(&member);
    }

    pub(crate) fn left(&mut self, member: ConsumerKey) {
        self.awaited.remove(&member);
        self.stuck_to.retain(|_, stuck_to| *stuck_to != member);
    }

    pub(super) fn deadline(&self, now: Timestamp) -> Option<Timestamp> {
        self.awaited.values().copied().filter(|until| *until > now).min()
    }
}

impl<All: ExactSizeIterator<Item = ConsumerKey>> GroupMembers<'_, All> {
    /// Only a hash can choose a member that has no room.
    fn choose(&mut self, sharing: Sharing, affinity: Affinity) -> Option<ConsumerKey> {
        match sharing {
            Sharing::HashClientid | Sharing::HashTopic => {
                self.all.nth(usize::from(affinity.choice()).checked_rem(self.all.len())?)
            }
            Sharing::RoundRobinPerGroup => {
                self.with_room.rotate_left(1);
                self.with_room.back().copied()
            }
            Sharing::Local => {
                let mut local = self.with_room.iter().filter(|(node, _)| locality(*node) == affinity.choice());
                match local.clone().count() {
                    0 => self.choose(Sharing::Random, affinity),
                    count => local.nth(self.random.usize(..count)).copied(),
                }
            }
            _ => Some(self.with_room[self.random.usize(..self.with_room.len())]),
        }
    }
}
