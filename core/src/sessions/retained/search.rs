//! Finding the retained messages that match a filter, without reading all that share its first levels.
//!
//! The messages are stored by topic, and the index lists each topic again with its levels in reverse. A [`Walk`] of
//! either leaps over the keys that a level of the filter rules out. Which one is shorter depends on what is stored, so a
//! search takes both in turns, and costs about twice the shorter.

use std::sync::Arc;

use bytes::Bytes;

use super::index;
use crate::model::topic::{Level, Pattern};
use crate::sessions::manager::SessionManager;
use crate::sessions::{KEYED_NAME_BYTES, key_prefix, record_key};
use crate::store::kinds::RecordKind;
use crate::store::records::{Record, RecordPage};
use crate::txn::transaction::TransactionError;

/// A page ends once it has this many messages, or bytes.
pub(super) const PAGE: usize = 256;
const PAGE_BYTES: usize = 1 << 20;
/// How many keys a walk's first read asks for, and any read after a long leap.
const READ_KEYS_MIN: usize = 16;
/// What a read costs, as a number of keys.
const READ_COST: usize = 32;
/// What one walk may cost for one page.
const WALK_COST_MAX: usize = 8192;

/// Some of the records whose topics may match, by key. Only those with a very long topic may not.
pub(super) async fn page(
    manager: &Arc<SessionManager>,
    vhost: &str,
    pattern: &Pattern,
    after: Option<&[u8]>,
) -> Result<RecordPage, TransactionError> {
    let mut forward = Walk::new(RecordKind::Retained, vhost, pattern.levels.clone());
    forward.after = after.map(Bytes::copy_from_slice);
    let mut backward = None;
    if index_could_help(&pattern.levels) && index::is_complete(manager).await? {
        backward = Some(Walk::new(RecordKind::RetainedIndex, vhost, pattern.levels.iter().rev().cloned().collect()));
    }
    loop {
        if let Some(walk) = backward.as_mut().filter(|walk| walk.goes_before(&forward)) {
            walk.step(manager).await?;
            if walk.is_done {
                return read_listed(manager, vhost, &walk.found, after).await;
            }
            backward.take_if(|walk| walk.cost >= WALK_COST_MAX);
            continue;
        }
        forward.step(manager).await?;
        let bytes: usize = forward.found.iter().map(|record| record.value.len()).sum();
        if forward.is_done || forward.found.len() >= PAGE || bytes >= PAGE_BYTES || forward.cost >= WALK_COST_MAX {
            return Ok(RecordPage { records: forward.found, next: forward.after.filter(|_| !forward.is_done) });
        }
    }
}

/// It does for a filter with a fixed number of levels, and a word after a wildcard.
fn index_could_help(levels: &[Level]) -> bool {
    !levels.contains(&Level::Many) && levels.iter().skip_while(|level| is_word(level)).any(is_word)
}

fn is_word(level: &Level) -> bool {
    matches!(level, Level::Word(_))
}

/// The first page after `after` of the messages that these entries of the index stand for.
async fn read_listed(
    manager: &Arc<SessionManager>,
    vhost: &str,
    entries: &[Record],
    after: Option<&[u8]>,
) -> Result<RecordPage, TransactionError> {
    let listed = entries.iter().map(|entry| (Bytes::from(record_key(vhost, &index::topic_of(entry))), entry));
    let mut listed: Vec<_> = listed.filter(|(key, _)| after.is_none_or(|after| **key > *after)).collect();
    listed.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
    let keys: Vec<Bytes> = listed.iter().take(PAGE).map(|(key, _)| key.clone()).collect();
    let mut page = manager.services().records.get_many(RecordKind::Retained, &keys).await?;
    if listed.len() > PAGE {
        page.next = page.next.or_else(|| keys.last().cloned());
    }
    let was_read = listed.iter().take_while(|(key, _)| page.next.as_ref().is_none_or(|next| key <= next));
    let is_missing = |key: &Bytes| page.records.binary_search_by(|record| record.key.cmp(key)).is_err();
    index::remove_dangling(manager, was_read.filter(|(key, _)| is_missing(key)))?;
    Ok(page)
}

/// Goes through the keys of one space in order, and keeps the records whose names match the levels.
struct Walk {
    kind: RecordKind,
    pattern: Pattern,
    /// What stands before a name in its key.
    vhost_bytes: usize,
    /// What the key of every match starts with.
    prefix: Vec<u8>,
    after: Option<Bytes>,
    read_keys: usize,
    cost: usize,
    found: Vec<Record>,
    is_done: bool,
}

impl Walk {
    fn new(kind: RecordKind, vhost: &str, levels: Vec<Level>) -> Self {
        let words = levels.iter().map_while(|level| if let Level::Word(word) = level { Some(&word[..]) } else { None });
        let words: Vec<&[u8]> = words.collect();
        let mut start = words.join(&b'/');
        // `a/#` matches `a` too.
        if !words.is_empty() && levels.get(words.len()) == Some(&Level::One) {
            start.push(b'/');
        }
        Self {
            kind,
            vhost_bytes: key_prefix(vhost, b"").len(),
            prefix: key_prefix(vhost, &start),
            pattern: Pattern { levels, skips_system_topics: false },
            after: None,
            read_keys: READ_KEYS_MIN,
            cost: 0,
            found: Vec::new(),
            is_done: false,
        }
    }

    /// The first turn is for the walk that starts with more words.
    fn goes_before(&self, other: &Self) -> bool {
        let words = |walk: &Self| walk.pattern.levels.iter().take_while(|level| is_word(level)).count();
        self.cost < other.cost || self.cost == other.cost && words(self) >= words(other)
    }

    async fn step(&mut self, manager: &Arc<SessionManager>) -> Result<(), TransactionError> {
        let mut seen = Vec::new();
        let is_wanted = |key: &Bytes| {
            let name = seen.push_mut(key.slice(self.vhost_bytes..));
            name.len() >= KEYED_NAME_BYTES || self.pattern.matches(name)
        };
        let records = &manager.services().records;
        let page =
            records.page_where(self.kind, &self.prefix, self.after.as_deref(), self.read_keys, is_wanted).await?;
        self.found.extend(page.records);
        (self.cost, self.is_done) = (self.cost + READ_COST + seen.len(), page.next.is_none());
        let leap_from = |name: Option<&Bytes>| next_candidate(&self.pattern.levels, name?);
        let leap = leap_from(seen.last());
        // Short reads are better while most of each is leapt over anyway.
        let is_long = leap.is_some() && leap == leap_from(seen.get(seen.len() / 2));
        self.read_keys = if is_long { READ_KEYS_MIN } else { PAGE.min(4 * self.read_keys) };
        let leap = leap.map(|name| just_before([&self.prefix[..self.vhost_bytes], &name].concat()));
        self.after = page.next.max(leap);
        Ok(())
    }
}

/// A name above this one, such that nothing between the two matches the levels. `None` if the next name may match.
fn next_candidate(levels: &[Level], name: &[u8]) -> Option<Vec<u8>> {
    // Long names are cut short in their keys, and so lose their order.
    if name.len() >= KEYED_NAME_BYTES {
        return None;
    }
    let (mut levels, mut parent_bytes) = (levels.iter(), 0);
    for word in name.split(|byte| *byte == b'/') {
        let parent = &name[..parent_bytes];
        // `0` is the byte after `/`.
        let after_parent = || Some([parent.strip_suffix(b"/")?, b"0"].concat());
        match levels.next() {
            Some(Level::Many) => return None,
            Some(Level::Word(wanted)) if **wanted != *word => {
                let (itself, below) = ([parent, wanted].concat(), [parent, wanted, b"/"].concat());
                let next = [itself, below].into_iter().find(|next| **next > *name).or_else(after_parent);
                return next.filter(|next| next.len() < KEYED_NAME_BYTES);
            }
            Some(_) => parent_bytes += word.len() + 1,
            None => return after_parent(),
        }
    }
    None
}

/// A key below this one, with hardly any between them.
fn just_before(mut key: Vec<u8>) -> Bytes {
    if let Some(last) = key.pop().and_then(|last| last.checked_sub(1)) {
        key.extend([last, u8::MAX]);
    }
    key.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_leap_goes_forward_and_passes_no_match(
            filter in "(a|a-|\\+|)(/(a|a-|a0|\\+|)){1,2}(/#)?",
            names in prop::collection::btree_set("(a|a-|a0|b|)(/(a|a-|a0|b|)){0,3}", 1..60),
        ) {
            let pattern = Pattern::from_filter(&filter).unwrap();
            for name in &names {
                let Some(next) = next_candidate(&pattern.levels, name.as_bytes()) else { continue };
                prop_assert!(name.as_bytes() < &next[..]);
                let mut passed = names.range(name.clone()..).take_while(|other| other.as_bytes() < &next[..]);
                prop_assert_eq!(passed.find(|other| pattern.matches(other.as_bytes())), None);
            }
        }
    }
}
