//! Checks that a store has a sample of every kind of record, so that a new kind cannot be overlooked.

use std::collections::BTreeSet;

use triq_core::testing::kinds_of_key;

use super::*;

pub(super) fn assert_all_are_among(entries: &[(Bytes, Bytes)], known: BTreeSet<String>) {
    let stored: BTreeSet<String> = entries.iter().flat_map(|(key, _)| kinds_of_key(key)).collect();
    let (missing, unknown): (Vec<_>, Vec<_>) =
        (known.difference(&stored).collect(), stored.difference(&known).collect());
    assert!(missing.is_empty(), "no record of these kinds is stored: {missing:?}");
    assert!(unknown.is_empty(), "the core does not list these kinds: {unknown:?}");
}
