//! [`LiveGroups`]: the connected members of each group of subscribers, so that a message of QoS 0 needs no queue.
//!
//! Each member subscribes to a topic of its own, in a virtual host that no client can name. So the nodes tell each
//! other of members, and pass messages on to them, as they do for any subscriber.

use std::collections::{BTreeSet, VecDeque};

use parking_lot::Mutex;

use crate::cluster::Interest;
use crate::model::affinity::Affinity;
use crate::model::ids::{ConsumerId, IdMap, NodeId, QueueId};
use crate::model::rules::GroupRules;
use crate::model::time::Timestamp;
use crate::model::topic::{Level, Pattern};
use crate::queue::{GroupDispatch, GroupMembers};
use crate::system::read_mostly::ReadMostly;

/// A virtual host's name is never empty.
pub(super) const MEMBERS_VHOST: &str = "";

type Member = (NodeId, ConsumerId);

pub(super) fn topic_of(group: QueueId, (node, consumer): Member) -> Vec<u8> {
    format!("{}/{}/{}", group.0, node.0, consumer.0).into()
}

/// What a member subscribes to, by the consumer that it has on its group's queue.
pub(crate) fn interest_of(group: QueueId, member: Member) -> Interest {
    (MEMBERS_VHOST.into(), Pattern::exactly(&topic_of(group, member)))
}

fn member_of((vhost, pattern): &Interest) -> Option<(QueueId, Member)> {
    let number =
        |level: &Level| if let Level::Word(word) = level { str::from_utf8(word).ok()?.parse().ok() } else { None };
    let [group, node, consumer] = pattern.levels.as_array().filter(|_| vhost == MEMBERS_VHOST)?;
    Some((QueueId(number(group)?), (NodeId(number(node)?), ConsumerId(number(consumer)?))))
}

struct Group {
    all: BTreeSet<Member>,
    /// The same, since a member always has room for QoS 0.
    in_turn: VecDeque<Member>,
    dispatch: GroupDispatch,
    random: fastrand::Rng,
}

#[derive(Default)]
pub(super) struct LiveGroups(ReadMostly<IdMap<QueueId, Mutex<Group>>>);

impl LiveGroups {
    /// Any interest may be passed to this and to [`Self::remove`].
    pub(super) fn add(&self, interest: &Interest) {
        let Some((group, member)) = member_of(interest) else { return };
        let (mut groups, random) = (self.0.write(), fastrand::Rng::new());
        let (all, in_turn, dispatch) = Default::default();
        let group = groups.entry(group).or_insert(Mutex::new(Group { all, in_turn, dispatch, random })).get_mut();
        if group.all.insert(member) {
            group.in_turn.push_back(member);
        }
    }

    pub(super) fn remove(&self, interest: &Interest) {
        let Some((id, member)) = member_of(interest) else { return };
        let mut groups = self.0.write();
        let Some(group) = groups.get_mut(&id).map(Mutex::get_mut) else { return };
        group.all.remove(&member);
        group.in_turn.retain(|other| *other != member);
        group.dispatch.left(member);
        if group.all.is_empty() {
            groups.remove(&id);
        }
    }

    /// By the rule of the group's queue. `None` if no member is connected.
    pub(super) fn pick(&self, group: QueueId, rules: GroupRules, affinity: Affinity) -> Option<Member> {
        let groups = self.0.read();
        let Group { all, in_turn, dispatch, random } = &mut *groups.get(&group)?.lock();
        // The time only matters to a member without room.
        dispatch.pick(
            rules,
            affinity,
            GroupMembers { all: all.iter().copied(), with_room: in_turn, random },
            Timestamp(0),
        )
    }
}
