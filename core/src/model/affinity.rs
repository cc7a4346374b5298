//! [`Affinity`]: which member of a group of subscribers a message is meant for.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::ids::NodeId;
use super::key_expression::KeyContext;
use super::rules::GroupRules;
use super::settings::Sharing;

/// What a group's strategy needs to know of a message, packed so that it takes one stored byte in any other queue.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Affinity(u32);

impl Affinity {
    pub(crate) fn of(context: &KeyContext<'_>, rules: GroupRules) -> Self {
        let publisher = xxh3_64(context.parts.from.as_bytes()) as u16;
        let choice = match if rules.sharing == Sharing::Sticky { rules.first_pick } else { rules.sharing } {
            Sharing::Local => locality(context.node),
            Sharing::HashTopic => xxh3_64(&context.parts.address.topic()) as u16,
            _ => publisher,
        };
        Self(u32::from(publisher) << 16 | u32::from(choice))
    }

    pub(crate) fn publisher(self) -> u16 {
        (self.0 >> 16) as u16
    }

    pub(crate) fn choice(self) -> u16 {
        self.0 as u16
    }
}

pub(crate) fn locality(node: NodeId) -> u16 {
    node.0 as u16
}
