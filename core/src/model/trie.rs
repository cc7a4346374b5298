//! [`Trie`]: finds the patterns that match a topic, at a cost that does not grow with those that do not.

use std::hash::Hash;

use slab::Slab;

use super::client_events;
use super::small::SmallMap;
use super::topic::{self, Level, Pattern};

/// Branches refer to each other by index, so neither matching nor dropping recurses.
#[derive(Clone)]
pub(crate) struct Trie<T> {
    nodes: Slab<Branch<T>>,
}

#[derive(Clone)]
struct Branch<T> {
    words: SmallMap<Box<[u8]>, usize>,
    one: Option<usize>,
    many: Option<usize>,
    /// Reached through `Level::Many`, so it may take any number of further levels itself.
    loops: bool,
    /// Each with its pattern's `skips_system_topics`.
    values: SmallMap<(T, bool), ()>,
}

const ROOT: usize = 0;

impl<T> Branch<T> {
    fn new(loops: bool) -> Self {
        Self { words: SmallMap::Empty, one: None, many: None, loops, values: SmallMap::Empty }
    }

    fn child(&self, level: &Level) -> Option<usize> {
        match level {
            Level::Word(word) => self.words.get(word).copied(),
            Level::One => self.one,
            Level::Many => self.many,
        }
    }

    fn set_child(&mut self, level: &Level, child: Option<usize>) {
        match (level, child) {
            (Level::Word(word), Some(child)) => self.words.insert(word.clone(), child),
            (Level::Word(word), None) => drop(self.words.remove(word)),
            (Level::One, _) => self.one = child,
            (Level::Many, _) => self.many = child,
        }
    }

    fn is_empty(&self) -> bool {
        self.words.is_empty() && self.one.is_none() && self.many.is_none() && self.values.is_empty()
    }
}

impl<T> Default for Trie<T> {
    fn default() -> Self {
        Self { nodes: Slab::from_iter([(ROOT, Branch::new(false))]) }
    }
}

impl<T: Eq + Hash> Trie<T> {
    pub(crate) fn insert(&mut self, pattern: &Pattern, value: T) {
        let mut at = ROOT;
        for level in &pattern.levels {
            at = self.nodes[at].child(level).unwrap_or_else(|| {
                let child = self.nodes.insert(Branch::new(*level == Level::Many));
                self.nodes[at].set_child(level, Some(child));
                child
            });
        }
        self.nodes[at].values.insert((value, pattern.skips_system_topics), ());
    }

    pub(crate) fn remove(&mut self, pattern: &Pattern, value: T) {
        let mut path = Vec::with_capacity(pattern.levels.len());
        let mut at = ROOT;
        for level in &pattern.levels {
            let Some(child) = self.nodes[at].child(level) else { return };
            path.push((at, level));
            at = child;
        }
        self.nodes[at].values.remove(&(value, pattern.skips_system_topics));
        while self.nodes[at].is_empty()
            && let Some((parent, level)) = path.pop()
        {
            self.nodes.remove(at);
            self.nodes[parent].set_child(level, None);
            at = parent;
        }
    }

    /// Calls `found` once for each stored pair of a pattern that matches and its value.
    pub(crate) fn find<'a>(&'a self, topic: &[u8], found: impl FnMut(&'a T)) {
        if !self.nodes[ROOT].is_empty() {
            self.find_below(Some(ROOT), topic, 0, found);
        }
    }

    /// As [`Self::find`], for a topic that everyone shares. A client event matches no pattern that starts with a wildcard.
    pub(crate) fn find_topic<'a>(&'a self, topic: &[u8], found: impl FnMut(&'a T)) {
        if !client_events::is_event(topic) {
            return self.find(topic, found);
        }
        self.find_below(self.nodes[ROOT].words.get(client_events::FIRST_LEVEL.as_bytes()).copied(), topic, 1, found);
    }

    /// `start` is where the first `depth` levels have led.
    fn find_below<'a>(&'a self, start: Option<usize>, topic: &[u8], depth: usize, mut found: impl FnMut(&'a T)) {
        // All live nodes advance together, which keeps patterns such as `#.a.#.a.#` from taking exponential time.
        let (mut live, mut next) = (Vec::new(), Vec::new());
        self.enter(start, &mut live);
        for level in topic::levels(topic).skip(depth) {
            for at in live.drain(..) {
                let node = &self.nodes[at];
                self.enter(node.words.get(level).copied(), &mut next);
                self.enter(node.one, &mut next);
                self.enter(node.loops.then_some(at), &mut next);
            }
            next.sort_unstable();
            next.dedup();
            std::mem::swap(&mut live, &mut next);
            if live.is_empty() {
                return;
            }
        }
        let system = topic::is_system(topic);
        let values = live.into_iter().flat_map(|at| self.nodes[at].values.keys());
        values.filter(|(_, skips_system)| !(system && *skips_system)).for_each(|(value, _)| found(value));
    }

    fn branch_of<'t>(&self, mut words: impl Iterator<Item = &'t [u8]>) -> Option<&Branch<T>> {
        words.try_fold(&self.nodes[ROOT], |branch, word| Some(&self.nodes[*branch.words.get(word)?]))
    }

    /// How many values have this very topic as their pattern.
    pub(crate) fn count_exact(&self, topic: &[u8]) -> usize {
        self.branch_of(topic::levels(topic)).map_or(0, |branch| branch.values.len())
    }

    /// The topics that start with `prefix` and are some value's whole pattern, in no order.
    pub(crate) fn exact_topics<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = Vec<u8>> + 'a {
        let (above, start) = prefix.split_at(prefix.iter().rposition(|byte| *byte == b'/').map_or(0, |at| at + 1));
        let parent = self.branch_of(above.split_inclusive(|byte| *byte == b'/').map(|word| &word[..word.len() - 1]));
        // One entry for each level that is being walked: the topic so far, and the branches yet to visit.
        let mut path = Vec::from_iter(parent.map(|parent| (above.to_vec(), parent.words.iter())));
        std::iter::from_fn(move || {
            loop {
                let is_first_level = path.len() == 1;
                let (above, words) = path.last_mut()?;
                let Some((word, at)) = words.find(|(word, _)| !is_first_level || word.starts_with(start)) else {
                    path.pop();
                    continue;
                };
                let (topic, branch) = ([above, &word[..]].concat(), &self.nodes[*at]);
                path.push(([&topic, &b"/"[..]].concat(), branch.words.iter()));
                if !branch.values.is_empty() {
                    return Some(topic);
                }
            }
        })
    }

    /// Every pattern that has a value, once and in no order.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = Pattern> {
        let children = |at: usize| {
            let branch = &self.nodes[at];
            let words = branch.words.iter().map(|(word, at)| (Level::Word(word.clone()), *at));
            let wildcards = [(Level::One, branch.one), (Level::Many, branch.many)];
            words.chain(wildcards.into_iter().filter_map(|(level, at)| Some((level, at?))))
        };
        // The branches yet to visit at each level that is being walked, and the levels that lead to the last of those.
        let (mut pending, mut levels) = (vec![children(ROOT)], Vec::new());
        std::iter::from_fn(move || {
            loop {
                let Some((level, at)) = pending.last_mut()?.next() else {
                    pending.pop();
                    levels.pop();
                    continue;
                };
                levels.push(level);
                pending.push(children(at));
                if let Some((_, skips_system_topics)) = self.nodes[at].values.keys().next() {
                    return Some(Pattern { levels: levels.clone(), skips_system_topics: *skips_system_topics });
                }
            }
        })
    }

    /// Adds a node, and those that follow it by a `Many` which takes no level.
    fn enter(&self, node: Option<usize>, live: &mut Vec<usize>) {
        live.extend(std::iter::successors(node, |at| self.nodes[*at].many));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matches(pattern: &Pattern, topic: &str) -> bool {
        let mut trie = Trie::default();
        trie.insert(pattern, ());
        let mut found = 0;
        trie.find(topic.as_bytes(), |()| found += 1);
        assert_eq!(found, usize::from(pattern.matches(topic.as_bytes())), "{pattern:?} on {topic:?}");
        found == 1
    }

    #[test]
    fn filters_match_as_mqtt_says() {
        for (filter, topic, expected) in [
            ("a/+/c", "a/b/c", true),
            ("a/+/c", "a//c", true),
            ("a/+", "a", false),
            ("a/#", "a", true),
            ("a/#", "a/b/c", true),
            ("#", "$SYS/x", false),
            ("+/x", "$SYS/x", false),
            ("$SYS/#", "$SYS/x", true),
            ("+/a", "é/a", true),
            ("*", "a", false),
        ] {
            assert_eq!(matches(&Pattern::from_filter(filter).unwrap(), topic), expected, "{filter} on {topic}");
        }
    }

    #[test]
    fn binding_keys_match_as_amqp_says() {
        for (key, topic, expected) in [
            ("#.c", "a/b/c", true),
            ("a.#.c", "a/c", true),
            ("a.v1/2", "a/v1.2", true),
            ("*", "", false),
            ("#", "", true),
            ("", "", true),
            ("#", "$SYS/x", true),
            ("+", "a", false),
        ] {
            assert_eq!(matches(&Pattern::from_binding_key(key.as_bytes()), topic), expected, "{key} on {topic}");
        }
    }

    #[test]
    fn a_pattern_full_of_wildcards_does_not_blow_up() {
        let pattern = Pattern::from_binding_key(["#.a"; 60].join(".").as_bytes());
        assert!(!matches(&pattern, &(["a"; 2000].join("/") + "/b")));
    }

    proptest! {
        #[test]
        fn the_trie_agrees_with_each_pattern_and_empties(
            keys in prop::collection::vec("[ab*#](\\.[ab*#]){0,4}", 1..12),
            topic in "([ab](/[ab]){0,5})?",
        ) {
            let patterns: Vec<_> = keys.iter().map(|key| Pattern::from_binding_key(key.as_bytes())).collect();
            let mut trie = Trie::default();
            patterns.iter().enumerate().for_each(|(index, pattern)| trie.insert(pattern, index));
            let mut found = Vec::new();
            trie.find(topic.as_bytes(), |index| found.push(*index));
            found.sort_unstable();
            let expected: Vec<_> = (0..keys.len()).filter(|index| patterns[*index].matches(topic.as_bytes())).collect();
            prop_assert_eq!(found, expected);

            patterns.iter().enumerate().for_each(|(index, pattern)| trie.remove(pattern, index));
            prop_assert_eq!(trie.nodes.len(), 1);
        }
    }
}
