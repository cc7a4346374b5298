//! [`RouteStamps`]: tells whether a route that was looked up earlier still holds, so that a change of one binding or
//! subscription makes only the routes near it stale.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::topic::{self, Level, Pattern};

/// Subjects share a fixed number of stamps, so nothing has to be removed. A collision costs one needless look-up.
const SLOTS: u64 = 1 << 14;
/// Topics that agree in this many levels are one subject.
const DEPTH_MAX: usize = 8;

/// Something that routes depend on: a queue's name, or the topics of one exchange that start with certain levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Subject(u16);

impl Subject {
    /// Every route depends on this.
    pub(crate) const EVERYTHING: Self = Self(SLOTS as u16);

    fn from_hash(hash: u64) -> Self {
        Self((hash % SLOTS) as u16)
    }

    pub(crate) fn queue_name(vhost: &str, name: &[u8]) -> Self {
        Self::from_hash(extend(root(vhost, ""), name))
    }

    /// Every route through the exchange depends on this.
    pub(crate) fn exchange(vhost: &str, exchange: &str) -> Self {
        Self::from_hash(root(vhost, exchange))
    }

    /// The levels before the first wildcard. It is among [`Self::of_topic`] of every topic that the pattern matches.
    pub(crate) fn pattern(vhost: &str, exchange: &str, pattern: &Pattern) -> Self {
        let words = pattern.levels.iter().map_while(|it| if let Level::Word(word) = it { Some(word) } else { None });
        Self::from_hash(words.take(DEPTH_MAX).fold(root(vhost, exchange), |hash, word| extend(hash, word)))
    }

    /// What the way of a topic through one exchange depends on.
    pub(crate) fn of_topic(vhost: &str, exchange: &str, topic: &[u8]) -> impl Iterator<Item = Self> {
        let mut levels = topic::levels(topic).take(DEPTH_MAX);
        std::iter::successors(Some(root(vhost, exchange)), move |hash| Some(extend(*hash, levels.next()?)))
            .map(Self::from_hash)
    }
}

fn root(vhost: &str, exchange: &str) -> u64 {
    extend(extend(0, vhost.as_bytes()), exchange.as_bytes())
}

fn extend(hash: u64, word: &[u8]) -> u64 {
    xxh3_64_with_seed(word, hash)
}

pub(crate) struct RouteStamps {
    /// The stamp of the latest change. It is stored after that change's slots.
    latest: AtomicU64,
    /// For each subject, the stamp of its latest change.
    slots: Box<[AtomicU64]>,
    /// Keeps `latest` from passing a change whose slots are still being written.
    stamping: Mutex<()>,
}

impl Default for RouteStamps {
    fn default() -> Self {
        let slots = (0..=SLOTS).map(|_| AtomicU64::new(0)).collect();
        Self { latest: AtomicU64::new(0), slots, stamping: Mutex::new(()) }
    }
}

impl RouteStamps {
    /// A route that is looked up after this call has seen every change up to the stamp.
    #[inline]
    pub(crate) fn latest(&self) -> u64 {
        self.latest.load(Ordering::Acquire)
    }

    /// To be called after the change itself can be seen, and before anyone is told that it has been made.
    pub(crate) fn note_change(&self, subjects: impl IntoIterator<Item = Subject>) {
        let _stamping = self.stamping.lock();
        let stamp = self.latest.load(Ordering::Relaxed) + 1;
        subjects.into_iter().for_each(|subject| self.slots[usize::from(subject.0)].store(stamp, Ordering::Relaxed));
        self.latest.store(stamp, Ordering::Release);
    }

    /// Covers all changes up to what [`Self::latest`] returned before this call.
    pub(crate) fn are_unchanged_since(&self, stamp: u64, subjects: &[Subject]) -> bool {
        let mut all = subjects.iter().chain([&Subject::EVERYTHING]);
        all.all(|subject| self.slots[usize::from(subject.0)].load(Ordering::Relaxed) <= stamp)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_topic_depends_on_every_pattern_that_matches_it(
            key in "([aaa*#](\\.[aaab*#]){0,10})?",
            topic in "(a(/[aaaab]){0,10})?",
        ) {
            let pattern = Pattern::from_binding_key(key.as_bytes());
            let subject = Subject::pattern("/", "x", &pattern);
            let depends = Subject::of_topic("/", "x", topic.as_bytes()).any(|it| it == subject);
            prop_assert!(depends || !pattern.matches(topic.as_bytes()));
        }
    }
}
