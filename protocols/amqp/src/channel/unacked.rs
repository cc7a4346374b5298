//! [`Unacked`]: the deliveries that a channel has yet to settle, by delivery tag.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;
use triq_core::{ConsumerId, MessageId};

const KEPT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Held<C = ConsumerId> {
    pub consumer: C,
    pub message: MessageId,
    pub since: Instant,
    pub timeout: Duration,
    /// Where its first frame is in the output.
    pub position: u64,
}

/// Most clients settle in order, so it is a queue. Settling out of order leaves a hole, until holes are half of it.
pub(super) struct Unacked<C = ConsumerId> {
    by_tag: VecDeque<(u64, Option<Held<C>>)>,
    holes: usize,
    last_tag: u64,
}

impl<C> Default for Unacked<C> {
    fn default() -> Self {
        Self { by_tag: VecDeque::new(), holes: 0, last_tag: 0 }
    }
}

impl<C> Unacked<C> {
    /// Gives a delivery its tag. One that needs no acknowledgement is `None`.
    pub(super) fn add(&mut self, held: Option<Held<C>>) -> u64 {
        self.last_tag += 1;
        if held.is_some() {
            self.by_tag.push_back((self.last_tag, held));
        }
        self.last_tag
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Held<C>> {
        self.by_tag.iter().filter_map(|(_, held)| held.as_ref())
    }

    /// Removes one delivery or, with `multiple`, all up to it; tag 0 then means all. `false` if the tag is unknown.
    pub(super) fn remove(&mut self, tag: u64, multiple: bool, mut removed: impl FnMut(u64, Held<C>)) -> bool {
        let found = match self.by_tag.front() {
            Some((first, _)) if *first == tag => Some(0),
            _ => self.by_tag.binary_search_by_key(&tag, |(tag, _)| *tag).ok(),
        };
        let places = match found.filter(|place| self.by_tag[*place].1.is_some()) {
            Some(place) => {
                if multiple {
                    0..place + 1
                } else {
                    place..place + 1
                }
            }
            None if multiple && tag == 0 => 0..self.by_tag.len(),
            None => return false,
        };
        for (tag, slot) in self.by_tag.range_mut(places) {
            if let Some(held) = slot.take() {
                self.holes += 1;
                removed(*tag, held);
            }
        }
        while self.by_tag.pop_front_if(|(_, held)| held.is_none()).is_some() {
            self.holes -= 1;
        }
        if self.holes > self.by_tag.len() / 2 {
            self.by_tag.retain(|(_, held)| held.is_some());
            self.holes = 0;
        }
        if self.by_tag.is_empty() {
            self.by_tag.shrink_to(KEPT);
        }
        true
    }

    /// Takes back deliveries that were removed.
    pub(super) fn restore(&mut self, deliveries: impl Iterator<Item = (u64, Held<C>)>) {
        self.by_tag.retain(|(_, held)| held.is_some());
        self.holes = 0;
        self.by_tag.extend(deliveries.map(|(tag, held)| (tag, Some(held))));
        self.by_tag.make_contiguous().sort_by_key(|(tag, _)| *tag);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_behaves_as_a_set_of_tags_and_stays_small(steps in vec((0..3, 0..40u64, proptest::bool::weighted(0.1)), 0..150)) {
            let (mut unacked, mut model) = (Unacked::default(), BTreeSet::new());
            let held = Held { consumer: (), message: MessageId::MIN, since: Instant::now(), timeout: Duration::ZERO, position: 0 };
            for (step, tag, multiple) in steps {
                if step == 0 {
                    model.insert(unacked.add(Some(held)));
                    continue;
                }
                let (all, mut removed) = (multiple && tag == 0, Vec::new());
                let is_known = all || model.contains(&tag);
                prop_assert_eq!(unacked.remove(tag, multiple, |tag, _| removed.push(tag)), is_known);
                let goes = |other: &u64| is_known && (all || *other == tag || (multiple && *other < tag));
                prop_assert_eq!(removed, model.extract_if(.., goes).collect::<Vec<_>>());
                prop_assert!(unacked.iter().count() == model.len() && unacked.by_tag.len() <= 2 * model.len());
            }
        }
    }
}
