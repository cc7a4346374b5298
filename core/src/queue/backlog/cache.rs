//! [`PackCache`]: the memory that a queue could give back, because the store has the same, and the order to give it in.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::pack::Pack;
use crate::model::ids::MessageId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CacheKind {
    /// Packs without held messages, which can leave memory altogether.
    ReadAhead,
    /// Packs with held messages, of which only the bodies can.
    HeldBodies,
}

/// How the cache counts one pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CacheEntry {
    kind: CacheKind,
    has_ready: bool,
    bytes: u32,
}

impl CacheEntry {
    /// `None` if none of the pack's memory can be given back.
    pub(super) fn of(pack: &Pack) -> Option<Self> {
        let kind = match pack.held {
            _ if pack.stored.is_none() || pack.live == 0 => return None,
            0 => CacheKind::ReadAhead,
            _ if pack.loaded => CacheKind::HeldBodies,
            _ => return None,
        };
        // The slots of small messages take about as much again as their entries, and so can a shared buffer's slack.
        Some(Self { kind, has_ready: pack.ready > 0, bytes: 2 * pack.bytes as u32 })
    }

    pub(super) fn bytes(self) -> usize {
        self.bytes as usize
    }
}

/// Sorts packs by how soon dispatch will want them. The last part is the pack's index.
type Rank = (Reverse<bool>, Reverse<u8>, MessageId, usize);

/// Both arrays are indexed by [`CacheKind`].
#[derive(Default)]
pub(super) struct PackCache {
    ranked: [BTreeSet<Rank>; 2],
    bytes: [usize; 2],
}

impl PackCache {
    pub(super) fn replace(&mut self, index: usize, pack: &Pack, old: Option<CacheEntry>, new: Option<CacheEntry>) {
        let rank = |entry: CacheEntry| (Reverse(entry.has_ready), Reverse(pack.priority), pack.first, index);
        if let Some(old) = old {
            self.ranked[old.kind as usize].remove(&rank(old));
            self.bytes[old.kind as usize] -= old.bytes();
        }
        if let Some(new) = new {
            self.ranked[new.kind as usize].insert(rank(new));
            self.bytes[new.kind as usize] += new.bytes();
        }
    }

    pub(super) fn bytes(&self, kind: CacheKind) -> usize {
        self.bytes[kind as usize]
    }

    /// The indexes of the packs, starting with the one that dispatch will want last.
    pub(super) fn least_wanted(&self, kind: CacheKind) -> impl Iterator<Item = usize> {
        self.ranked[kind as usize].iter().rev().map(|(.., index)| *index)
    }
}
