//! [`FilterKeys`]: topic filters as a tree of 64-bit keys, so that an index of millions keeps no text.
//!
//! A filter without wildcards is one key. Any other is a path, on which each key is the hash of a level and of the key
//! before it. Two filters can share a key by chance, so a connection matches each message again before it sends it.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::topic;

// No level holds a slash, so none can be taken for one of these.
const ROOT: &[u8] = b"/";
const ONE: &[u8] = b"/+";
const MANY: &[u8] = b"/#";
const END: &[u8] = b"/.";

/// The keys of one virtual host.
#[derive(Clone, Copy)]
pub(crate) struct FilterKeys(u64);

fn child(parent: u64, step: &[u8]) -> u64 {
    // Hashing the result again keeps a difference between two levels from cancelling one between their parents.
    xxh3_64_with_seed(&xxh3_64_with_seed(step, parent).to_le_bytes(), parent.rotate_left(29))
}

impl FilterKeys {
    pub(crate) fn new(seed: u64, vhost: &[u8]) -> Self {
        Self(child(seed, vhost))
    }

    fn exact(self, topic: &[u8]) -> u64 {
        child(!self.0, topic)
    }

    /// The keys that lead to a filter, which end with its own.
    pub(crate) fn path(self, filter: &str) -> Vec<u64> {
        if !filter.contains(['+', '#']) {
            return vec![self.exact(filter.as_bytes())];
        }
        let levels = filter.split('/').map(|level| match level {
            "+" => ONE,
            "#" => MANY,
            word => word.as_bytes(),
        });
        let steps = [ROOT].into_iter().chain(levels).chain((!filter.ends_with('#')).then_some(END));
        let follow = |key: &mut u64, step| {
            *key = child(*key, step);
            Some(*key)
        };
        steps.scan(self.0, follow).collect()
    }

    /// Visits the key of every filter that matches a topic and lies on a path that the index `has`. It also visits
    /// keys that the index lacks.
    pub(crate) fn find(self, topic: &[u8], has: impl Fn(u64) -> bool, mut visit: impl FnMut(u64)) {
        visit(self.exact(topic));
        let root = child(self.0, ROOT);
        if !has(root) {
            return;
        }
        let (mut live, mut next) = (vec![root], Vec::new());
        for (depth, level) in topic::levels(topic).enumerate() {
            let takes_wildcards = depth > 0 || !topic::is_system(topic);
            for key in live.drain(..) {
                next.push(child(key, level));
                if takes_wildcards {
                    visit(child(key, MANY));
                    next.push(child(key, ONE));
                }
            }
            next.retain(|key| has(*key));
            if next.is_empty() {
                return;
            }
            std::mem::swap(&mut live, &mut next);
        }
        live.into_iter().flat_map(|key| [child(key, END), child(key, MANY)]).for_each(visit);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::topic::Pattern;

    proptest! {
        #[test]
        fn the_keys_find_just_the_filters_that_match(
            filters in prop::collection::vec("(\\$a|[ab+])(/[ab+]?){0,3}(/#)?|#", 1..12),
            topic in "((\\$a|[ab])(/[ab+]?){0,4})?",
        ) {
            let keys = FilterKeys::new(7, b"/");
            let index: Vec<u64> = filters.iter().flat_map(|filter| keys.path(filter)).collect();
            let mut found = Vec::new();
            keys.find(topic.as_bytes(), |key| index.contains(&key), |key| found.push(key));
            for filter in &filters {
                let matches = Pattern::from_filter(filter).unwrap().matches(topic.as_bytes());
                prop_assert_eq!(found.contains(keys.path(filter).last().unwrap()), matches, "{}", filter);
            }
        }
    }
}
