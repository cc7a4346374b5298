//! [`Ring`]: picks one of an exchange's weighted bindings for a key.
//!
//! Each target has a few points on a ring, and each key a few probes. The target with the least distance from a probe,
//! divided by its weight, wins. That score depends on nothing but the key and the target's name and weight. So every
//! node agrees, in whatever order the bindings came, and a new target takes keys only for itself. Many probes even the
//! shares out as many points would, without the memory, and a weight costs nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::records::{Binding, to_json};

/// Changing either of these moves keys between queues.
const POINTS: u64 = 8;
const PROBES: u64 = 32;

/// A place on the ring, and a hash of the binding that tells two of one target apart.
type Point = (u64, u64);

/// There is a ring for each power of two of weight, which lets a search stop a few points after its probe.
#[derive(Clone, Default)]
pub(super) struct Ring(BTreeMap<u32, BTreeMap<Point, (u32, Arc<Binding>)>>);

fn points(binding: &Binding) -> impl Iterator<Item = Point> + use<> {
    let (target, identity) = (xxh3_64(&to_json(&binding.target)), xxh3_64(&to_json(binding)));
    (0..POINTS).map(move |point| (xxh3_64_with_seed(&target.to_be_bytes(), point), identity))
}

impl Ring {
    pub(super) fn insert(&mut self, binding: &Arc<Binding>) {
        if let Some(weight) = binding.weight() {
            let ring = self.0.entry(weight.ilog2()).or_default();
            ring.extend(points(binding).map(|point| (point, (weight, binding.clone()))));
        }
    }

    pub(super) fn remove(&mut self, binding: &Binding) {
        if let Some(ring) = binding.weight().and_then(|weight| self.0.get_mut(&weight.ilog2())) {
            points(binding).for_each(|point| drop(ring.remove(&point)));
            self.0.retain(|_, ring| !ring.is_empty());
        }
    }

    pub(super) fn pick(&self, key: &[u8], mut is_in_force: impl FnMut(&Binding) -> bool) -> Option<&Arc<Binding>> {
        let (key, mut best, mut least) = (xxh3_64(key).to_le_bytes(), None, u64::MAX);
        for (class, ring) in self.0.iter().rev() {
            for probe in (0..PROBES).map(|probe| xxh3_64_with_seed(&key, probe)) {
                let onwards = ring.range((probe, 0)..).chain(ring.iter().take_while(|((at, _), _)| *at < probe));
                for ((at, _), (weight, binding)) in onwards {
                    let distance = at.wrapping_sub(probe);
                    if distance >> (class + 1) >= least {
                        break;
                    }
                    let score = distance / u64::from(*weight);
                    if is_in_force(binding) && score < least {
                        (best, least) = (Some(binding), score);
                    }
                }
            }
        }
        best
    }
}

#[cfg(test)]
mod tests {
    use super::super::records::{ExchangeKind, Matching, Target};
    use super::*;

    fn binding(queue: usize, weight: u32) -> Arc<Binding> {
        let plain = Binding::filter("/", &format!("q{queue}"), &weight.to_string());
        Arc::new(Binding { matching: Matching::Key(ExchangeKind::Headers), ..plain })
    }

    fn ring(weights: impl Iterator<Item = (usize, u32)>) -> Ring {
        let mut ring = Ring::default();
        weights.for_each(|(queue, weight)| ring.insert(&binding(queue, weight)));
        ring
    }

    fn spread(ring: &Ring, keys: u32) -> Vec<usize> {
        let queue = |key: u32| match &ring.pick(key.to_string().as_bytes(), |_| true).unwrap().target {
            Target::Queue(name) | Target::Exchange(name) => name[1..].parse().unwrap(),
        };
        (0..keys).map(queue).collect()
    }

    #[test]
    fn shares_follow_weights_and_a_new_queue_takes_keys_only_for_itself() {
        let weights = [1000, 1000, 2000, 3000, 3000];
        let mut ring = ring(weights.into_iter().enumerate());
        let before = spread(&ring, 10_000);
        for (queue, weight) in weights.into_iter().enumerate() {
            let share = before.iter().filter(|picked| **picked == queue).count() as u32;
            assert!(share.abs_diff(weight) < weight / 6, "{share} for {weight}");
        }
        assert_eq!(spread(&self::ring(weights.into_iter().enumerate().rev()), 1000), before[..1000]);
        ring.insert(&binding(5, 1000));
        let after = spread(&ring, 1000);
        assert!(after.contains(&5) && after.iter().zip(&before).all(|(now, then)| now == then || *now == 5));
        ring.remove(&binding(5, 1000));
        assert_eq!(spread(&ring, 1000), before[..1000]);
        // A release that moved keys would break their order.
        assert_eq!(before[..8], [2, 4, 2, 3, 4, 3, 0, 0]);
    }

    #[test]
    fn a_search_looks_at_few_of_many_bindings() {
        let ring = ring((0..20_000).map(|queue| (queue, 1 + queue as u32 % 7)));
        let mut looked_at = 0;
        ring.pick(b"key", |_| {
            looked_at += 1;
            true
        });
        assert!((1..100).contains(&looked_at), "{looked_at}");
    }
}
