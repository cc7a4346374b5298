//! [`SmallSet`]: a set that needs no allocation for its usual size, which is one.

use std::collections::BTreeSet;

#[derive(Default)]
pub(super) enum SmallSet<T> {
    #[default]
    Empty,
    One(T),
    #[expect(clippy::box_collection, reason = "a million of these must each be two words")]
    Many(Box<BTreeSet<T>>),
}

impl<T: Copy + Ord> SmallSet<T> {
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Empty)
    }

    pub(super) fn insert(&mut self, value: T) {
        match self {
            Self::Empty => *self = Self::One(value),
            Self::One(only) if *only == value => {}
            Self::One(only) => *self = Self::Many(Box::new([*only, value].into())),
            Self::Many(all) => drop(all.insert(value)),
        }
    }

    pub(super) fn remove(&mut self, value: T) {
        let is_emptied = match self {
            Self::Empty => false,
            Self::One(only) => *only == value,
            Self::Many(all) => all.remove(&value) && all.is_empty(),
        };
        if is_emptied {
            *self = Self::Empty;
        }
    }

    /// In rising order.
    pub(super) fn iter(&self) -> impl Iterator<Item = T> {
        let (one, many) = match self {
            Self::Empty => (None, None),
            Self::One(only) => (Some(*only), None),
            Self::Many(all) => (None, Some(all.iter().copied())),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}
