//! [`SmallMap`] and [`SmallSet`]: collections that allocate nothing for their first entry.
//!
//! A table has room for four entries at least, and a tree for eleven. Most connections have one subscription, one window
//! and one consumer, and most levels of a topic have one word, so that room would be most of what they cost.

use std::borrow::Borrow;
use std::collections::{BTreeSet, HashMap};
use std::hash::{BuildHasher, Hash};

#[derive(Clone, Default)]
pub(crate) enum SmallMap<K, V, S = foldhash::fast::RandomState> {
    #[default]
    Empty,
    One(K, V),
    /// It stays a table until it is empty.
    Many(HashMap<K, V, S>),
}

impl<K, V, S> SmallMap<K, V, S> {
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    pub(crate) fn len(&self) -> usize {
        if let Self::Many(table) = self { table.len() } else { usize::from(!self.is_empty()) }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &V)> {
        let (one, many) = match self {
            Self::Empty => (None, Default::default()),
            Self::One(key, value) => (Some((key, value)), Default::default()),
            Self::Many(table) => (None, table.iter()),
        };
        one.into_iter().chain(many)
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.iter().map(|(key, _)| key)
    }
}

impl<K: Eq + Hash, V, S: BuildHasher + Default> SmallMap<K, V, S> {
    pub(crate) fn get<Q: Eq + Hash + ?Sized>(&self, wanted: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        match self {
            Self::Empty => None,
            Self::One(key, value) => (key.borrow() == wanted).then_some(value),
            Self::Many(table) => table.get(wanted),
        }
    }

    pub(crate) fn get_mut(&mut self, wanted: &K) -> Option<&mut V> {
        match self {
            Self::Empty => None,
            Self::One(key, value) => (key == wanted).then_some(value),
            Self::Many(table) => table.get_mut(wanted),
        }
    }

    pub(crate) fn insert(&mut self, key: K, value: V) {
        *self = match std::mem::take(self) {
            Self::One(other, its_value) if other != key => {
                Self::Many([(other, its_value), (key, value)].into_iter().collect())
            }
            Self::Empty | Self::One(..) => Self::One(key, value),
            Self::Many(mut table) => {
                table.insert(key, value);
                Self::Many(table)
            }
        };
    }

    pub(crate) fn get_or_insert_with(&mut self, key: K, new: impl FnOnce() -> V) -> &mut V
    where
        K: Copy,
    {
        if self.get(&key).is_none() {
            self.insert(key, new());
        }
        self.get_mut(&key).expect("it has just been inserted")
    }

    pub(crate) fn remove(&mut self, wanted: &K) -> Option<V> {
        let removed;
        (removed, *self) = match std::mem::take(self) {
            Self::One(key, value) if key == *wanted => (Some(value), Self::Empty),
            Self::Many(mut table) => {
                (table.remove(wanted), if table.is_empty() { Self::Empty } else { Self::Many(table) })
            }
            unchanged => (None, unchanged),
        };
        removed
    }
}

impl<K: Eq + Hash, V, S: BuildHasher + Default> std::ops::Index<&K> for SmallMap<K, V, S> {
    type Output = V;

    fn index(&self, key: &K) -> &V {
        self.get(key).expect("no entry has this key")
    }
}

/// An ordered set.
pub(crate) struct SmallSet<T> {
    /// The only entry, until a second one comes and both move to `many`.
    one: Option<T>,
    many: BTreeSet<T>,
}

impl<T> Default for SmallSet<T> {
    fn default() -> Self {
        Self { one: None, many: BTreeSet::new() }
    }
}

impl<T: Ord> SmallSet<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn len(&self) -> usize {
        self.many.len() + usize::from(self.one.is_some())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.one.iter().chain(&self.many)
    }

    pub(crate) fn first(&self) -> Option<&T> {
        self.one.as_ref().or_else(|| self.many.first())
    }

    pub(crate) fn insert(&mut self, value: T) {
        if self.is_empty() {
            self.one = Some(value);
        } else {
            self.many.extend(self.one.take().into_iter().chain([value]));
        }
    }

    pub(crate) fn remove(&mut self, value: &T) {
        if self.one.take_if(|one| one == value).is_none() {
            self.many.remove(value);
        }
    }
}

impl<T: Ord> Extend<T> for SmallSet<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.insert(value));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn they_hold_what_a_tree_would(steps in prop::collection::vec((0..3u8, any::<Option<u8>>()), 0..30)) {
            let (mut map, mut set, mut tree) = (SmallMap::<u8, u8>::Empty, SmallSet::default(), BTreeMap::new());
            for (key, value) in steps {
                if let Some(value) = value {
                    map.insert(key, value);
                    set.insert(key);
                    tree.insert(key, value);
                } else {
                    set.remove(&key);
                    prop_assert_eq!(map.remove(&key), tree.remove(&key));
                }
                prop_assert_eq!(&map.iter().map(|(key, value)| (*key, *value)).collect::<BTreeMap<_, _>>(), &tree);
                prop_assert_eq!((map.len(), map.is_empty(), map.get(&key)), (tree.len(), tree.is_empty(), tree.get(&key)));
                prop_assert!(set.iter().eq(tree.keys()) && set.first() == tree.keys().next());
            }
        }
    }
}
