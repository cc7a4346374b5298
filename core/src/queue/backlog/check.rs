//! A [`Backlog`]'s invariants, which the simulation checks after every step.

use super::Backlog;
use super::cache::{CacheEntry, CacheKind};
use super::pack::{Listing, MessageState, Pack, Slot, claim_bytes};
use crate::model::entry::Content;
use crate::model::ids::MessageId;
use crate::model::stats::Tally;

impl Backlog {
    /// Every message in memory.
    pub(crate) fn resident_messages(&self) -> impl Iterator<Item = &Slot> {
        self.packs.iter().flat_map(|(_, pack)| pack.live_slots())
    }

    /// Panics if a count or an index disagrees with the messages.
    pub(crate) fn check(&self) {
        self.packs.iter().for_each(|(index, pack)| self.check_pack(index, pack));
        self.check_logs();
        self.check_counts();
    }

    fn check_pack(&self, index: usize, pack: &Pack) {
        let (mut live, mut ready, mut held, mut previous) = (0, 0, 0, None);
        for (place, slot) in pack.slots.iter().enumerate().filter(|(_, slot)| slot.is_live()) {
            assert!(previous.replace(slot.id) < Some(slot.id), "ids are out of order");
            assert!((pack.first..=pack.last).contains(&slot.id) && pack.last <= self.last_id, "an id is out of range");
            let lacks_body = pack.loaded && matches!(slot.entry.content, Content::Unloaded);
            assert!(!lacks_body || self.is_group, "a loaded pack lacks a body");
            assert!(!slot.status.stale || slot.state().is_held(), "a replaced value has come back");
            let is_ready = *slot.state() == MessageState::Ready;
            assert!(!is_ready || place >= pack.ready_from, "a ready message would be passed over");
            let has_timer = |due| pack.timer.is_some_and(|timer| timer <= due);
            assert!(slot.due(self.ttl_ms).is_none_or(has_timer), "a message has no timer");
            let is_current = self.last_values.as_ref().is_none_or(|last_values| last_values.is_current(slot));
            assert!(is_current != slot.status.stale, "a key does not lead to its newest value");
            (live, ready, held) = (live + 1, ready + u32::from(is_ready), held + u32::from(slot.state().is_held()));
        }
        assert_eq!((pack.live, pack.ready, pack.held), (live, ready, held), "a pack's counts are wrong");
        assert_eq!(pack.claim_bytes, pack.slots.iter().map(|slot| claim_bytes(slot.state())).sum::<usize>());
        assert!(pack.loaded || !pack.rewrite, "a pack would be stored without its bodies");
        assert_eq!(pack.listing, Listing { ready: ready > 0, held: held > 0, cached: CacheEntry::of(pack) });
        let log = &self.packs.logs()[usize::from(pack.priority)];
        for (set, belongs) in [(&log.packs, true), (&log.with_ready, ready > 0), (&log.with_held, held > 0)] {
            assert_eq!(set.get(&pack.first), belongs.then_some(&index), "a pack is in the wrong indexes");
        }
        let gap = log.gaps.at_or_after(pack.first);
        assert!(gap.is_none_or(|gap| gap.start > pack.last), "a pack in memory is in a gap");
    }

    fn check_logs(&self) {
        let mut listed = 0;
        for log in self.packs.logs() {
            let mut after = MessageId::MIN;
            for pack in log.packs.values().map(|index| &self.packs[*index]) {
                assert!(std::mem::replace(&mut after, pack.last.next()) <= pack.first, "packs overlap");
            }
            listed += log.packs.len();
        }
        assert_eq!(listed, self.packs.iter().count(), "a log lists a pack that is gone");
        let cached: usize = self.packs.iter().filter_map(|(_, pack)| pack.listing.cached).map(CacheEntry::bytes).sum();
        let kinds = [CacheKind::ReadAhead, CacheKind::HeldBodies];
        assert_eq!(
            cached,
            kinds.map(|kind| self.packs.cached_bytes(kind)).iter().sum::<usize>(),
            "the cache is miscounted"
        );
    }

    fn check_counts(&self) {
        let (counts, none) = (&self.counts, Tally::default());
        let (mut held, mut delayed, mut ready, mut stale) = (none, none, none, 0);
        for slot in self.resident_messages() {
            let tally = match slot.state() {
                MessageState::Ready => &mut ready,
                MessageState::Delayed(_) => &mut delayed,
                _ => &mut held,
            };
            *tally = tally.plus(slot.size());
            stale += u64::from(slot.status.stale);
        }
        assert_eq!(counts.held(), held, "what is held is miscounted");
        let removed: u64 = counts.counters().removals().map(|(_, count)| count).sum();
        assert_eq!(counts.counters().arrived, counts.counters().acknowledged + removed + counts.all().count);
        let in_shards = (0..counts.shards()).map(|shard| counts.waiting_in_shard(shard)).fold(none, Tally::plus);
        assert_eq!(in_shards, counts.waiting(), "the shards do not add up");
        if !self.unrecovered.is_empty() {
            return;
        }
        let logs = self.packs.logs();
        assert!(ready.count <= counts.ready().count && delayed.count <= counts.delayed().count, "too few are counted");
        assert!(ready == counts.ready() || logs.iter().any(|log| log.unread().is_some()), "ready messages are lost");
        assert!(delayed == counts.delayed() || logs.iter().any(|log| log.gaps.len() > 0), "delayed messages are lost");
        assert!(delayed == counts.delayed() || self.wakes.first().is_some(), "nothing will wake a delayed message");
        self.key_lines.iter().for_each(|lines| lines.check(counts.all().count, counts.ready().count));
        if let Some(last_values) = &self.last_values {
            assert_eq!(last_values.len() as u64 + stale, counts.all().count, "keys and messages differ in number");
        }
    }
}
