//! [`KeyLines`]: for a queue with order by key, which message of which key may go out next.
//!
//! Each key has a line, of which only the count and the first few ids are in memory. The rest are found again by a
//! *pass* over the key lists, which fills every line that it can, so that keys which move together share the reads.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use foldhash::HashMap;

use crate::model::entry::KeyHash;
use crate::model::ids::MessageId;
use crate::model::status::MessageState;
use crate::model::time::Timestamp;

/// How many ids a line may know. Once all lines together know [`KNOWN_IN_ALL_MAX`], it is only the fewest.
const KNOWN_MAX: usize = 64;
const KNOWN_MIN: usize = 2;
const KNOWN_IN_ALL_MAX: usize = 1 << 20;
/// A pass ends after this many messages, so that it keeps no other line waiting for long.
const PASS_STEPS_MAX: u32 = 1 << 16;
/// It also ends after this many that no line had room for, if the line that it was begun for has got one.
const USELESS_STEPS_MAX: u32 = 256;

/// Messages without a key stand in a line of their own while they are ready, and any number of them may be out.
type Key = Option<KeyHash>;

struct Line {
    count: u32,
    /// How many of its messages are not ready. While any is, the line waits.
    out: u32,
    /// The first of its ids. Any others are `unknown_from` or higher.
    known: VecDeque<MessageId>,
    unknown_from: MessageId,
    /// The last pass that has gone by one of its unknown ids, and so may not give it a later one.
    missed_in: u32,
    /// Its place in `turns`, or 0.
    turn: u64,
    since: Timestamp,
}

impl Line {
    fn is_all_known(&self) -> bool {
        self.known.len() == self.count as usize
    }
}

struct Pass {
    start: MessageId,
    next: MessageId,
    begun_for: Key,
    steps: u32,
    useless_steps: u32,
}

/// What the lines know of one key.
pub(crate) struct KeySummary {
    pub first: Option<MessageId>,
    pub count: u32,
    pub since: Timestamp,
}

#[derive(Default)]
pub(super) struct KeyLines {
    lines: HashMap<Key, Line>,
    known_in_all: usize,
    /// How many ids a line may know while all together know few.
    known_max: usize,
    /// The lines whose first message may go out, in the order of their turns.
    turns: BTreeMap<u64, (Key, MessageId)>,
    last_turn: u64,
    /// The lines that know none of their ids.
    empty: BTreeSet<(MessageId, Key)>,
    /// The messages from this id on were there when the queue was opened, or came later, and are in no line yet.
    unlisted_from: Option<MessageId>,
    pass: Option<Pass>,
    passes: u32,
    last_start: MessageId,
}

impl KeyLines {
    /// A queue that is held to small packs keeps fewer ids too.
    pub(super) fn new(has_messages: bool, pack_bytes: usize) -> Self {
        let known_max = (pack_bytes / 1024).clamp(KNOWN_MIN, KNOWN_MAX);
        Self { unlisted_from: has_messages.then_some(MessageId::MIN), known_max, ..Self::default() }
    }

    pub(super) fn next(&self) -> Option<MessageId> {
        self.turns.first_key_value().map(|(_, (_, id))| *id)
    }

    /// Whether a search could still find a message that may go out.
    pub(super) fn is_searching(&self) -> bool {
        self.unlisted_from.is_some() || !self.empty.is_empty()
    }

    /// Notes that a message has gone from one state to another. A new one comes from being settled.
    pub(super) fn note(&mut self, key: Key, id: MessageId, states: (&MessageState, &MessageState), now: Timestamp) {
        if self.unlisted_from.is_none_or(|from| id < from) {
            self.change(key, id, states, now);
        }
    }

    fn change(&mut self, key: Key, id: MessageId, (old, new): (&MessageState, &MessageState), now: Timestamp) {
        let is_in =
            |state: &MessageState| *state == MessageState::Ready || key.is_some() && *state != MessageState::Settled;
        let is_out = |state: &MessageState| is_in(state) && *state != MessageState::Ready;
        if !is_in(old) && !is_in(new) {
            return;
        }
        let (room, passes) = (self.room(), self.passes);
        self.edit(key, now, |line| {
            line.out = line.out + u32::from(is_out(new)) - u32::from(is_out(old));
            if !is_in(new) {
                line.count -= 1;
                if let Ok(place) = line.known.binary_search(&id) {
                    line.known.remove(place);
                    line.since = if place == 0 { now } else { line.since };
                }
            } else if !is_in(old) {
                if line.is_all_known() || id < line.unknown_from {
                    line.known.insert(line.known.partition_point(|known| *known < id), id);
                }
                line.count += 1;
                if line.known.len() > room {
                    line.unknown_from = line.known.pop_back().unwrap_or(id);
                    line.missed_in = passes;
                } else if key.is_none() {
                    // It may have come back behind the pass.
                    line.missed_in = passes;
                }
            }
        });
    }

    fn room(&self) -> usize {
        if self.known_in_all < KNOWN_IN_ALL_MAX { self.known_max } else { KNOWN_MIN }
    }

    /// Changes a line, and keeps the indexes in step with it.
    fn edit(&mut self, key: Key, now: Timestamp, edit: impl FnOnce(&mut Line)) {
        let (known, unknown_from) = (VecDeque::new(), MessageId::MIN);
        let line = self.lines.entry(key).or_insert(Line {
            count: 0,
            out: 0,
            known,
            unknown_from,
            missed_in: 0,
            turn: 0,
            since: now,
        });
        if line.count > 0 && line.known.is_empty() {
            self.empty.remove(&(line.unknown_from, key));
        }
        let first = |line: &Line| line.known.front().copied().filter(|_| line.out == 0);
        let (known_before, first_before) = (line.known.len(), first(line));
        edit(line);
        self.known_in_all = self.known_in_all + line.known.len() - known_before;
        if first(line) != first_before {
            self.turns.remove(&std::mem::take(&mut line.turn));
            if let Some(id) = first(line) {
                self.last_turn += 1;
                line.turn = self.last_turn;
                self.turns.insert(line.turn, (key, id));
            }
        }
        if line.count == 0 {
            self.lines.remove(&key);
            if self.lines.capacity() > 1 << 16 && self.lines.capacity() > 8 * self.lines.len() {
                self.lines.shrink_to_fit();
            }
        } else if line.known.is_empty() {
            self.empty.insert((line.unknown_from, key));
        }
    }

    /// Where the search for unlisted messages goes on, if there are any.
    pub(super) fn unlisted_from(&self) -> Option<MessageId> {
        self.unlisted_from
    }

    pub(super) fn list(&mut self, key: Key, id: MessageId, state: &MessageState) {
        self.change(key, id, (&MessageState::Settled, state), id.time());
    }

    pub(super) fn set_unlisted_from(&mut self, from: Option<MessageId>) {
        self.unlisted_from = from;
    }

    /// Where the pass goes on, if one is needed. Every other pass is for the line that is furthest behind, and the
    /// rest go round all lines.
    pub(super) fn pass_from(&mut self) -> Option<MessageId> {
        let is_over = |pass: &Pass| {
            let is_served = || self.lines.get(&pass.begun_for).is_none_or(|line| !line.known.is_empty());
            pass.steps >= PASS_STEPS_MAX || pass.useless_steps >= USELESS_STEPS_MAX && is_served()
        };
        if self.pass.as_ref().is_some_and(is_over) {
            self.end_pass();
        }
        if self.pass.is_none() {
            let later = self.empty.range((self.last_start.next(), None)..).next().filter(|_| self.passes % 2 == 1);
            let &(start, begun_for) = later.or(self.empty.first())?;
            self.last_start = if later.is_some() || self.passes % 2 == 1 { start } else { self.last_start };
            self.passes = self.passes.wrapping_add(1);
            self.pass = Some(Pass { start, next: start, begun_for, steps: 0, useless_steps: 0 });
        }
        self.pass.as_ref().map(|pass| pass.next)
    }

    /// Shows the pass its next message.
    pub(super) fn pass_over(&mut self, key: Key, id: MessageId, state: &MessageState) {
        let (room, passes) = (self.room(), self.passes);
        let Some(pass) = &mut self.pass else { return };
        (pass.steps, pass.useless_steps) = (pass.steps + 1, pass.useless_steps + 1);
        let is_wanted = |line: &&mut Line| {
            let is_next =
                !line.is_all_known() && (pass.start..=id).contains(&line.unknown_from) && line.missed_in != passes;
            is_next && (key.is_some() || *state == MessageState::Ready)
        };
        let Some(line) = self.lines.get_mut(&key).filter(is_wanted) else { return };
        if line.known.len() >= room {
            (line.unknown_from, line.missed_in) = (id, passes);
            return;
        }
        pass.useless_steps = 0;
        self.edit(key, id.time(), |line| {
            line.known.push_back(id);
            line.unknown_from = id.next();
        });
    }

    /// Notes that the pass has seen every message before this id.
    pub(super) fn pass_to(&mut self, next: MessageId) {
        self.pass.iter_mut().for_each(|pass| pass.next = next);
    }

    /// Returns whether the line that it was begun for has got nothing, though the pass has missed none of its messages.
    pub(super) fn end_pass(&mut self) -> bool {
        let Some(Pass { start, next, begun_for, .. }) = self.pass.take() else { return false };
        let is_covered = |line: &Line| line.missed_in != self.passes && line.unknown_from == start;
        let was_in_vain = self.lines.get(&begun_for).is_some_and(|line| line.known.is_empty() && is_covered(line));
        // The lines that got nothing need not look at the same messages again.
        let unserved: Vec<Key> = self.empty.range((start, None)..(next, None)).map(|(_, key)| *key).collect();
        let passes = self.passes;
        for key in unserved {
            self.edit(key, Timestamp::default(), |line| {
                if line.missed_in != passes {
                    line.unknown_from = next;
                }
            });
        }
        was_in_vain
    }

    /// For a group that has been moved back, and will get the ids above this one again.
    pub(super) fn cut_after(&mut self, id: MessageId) {
        self.pass = None;
        self.unlisted_from.take_if(|from| *from > id);
    }

    pub(super) fn key_count(&self) -> usize {
        self.lines.len() - usize::from(self.lines.contains_key(&None))
    }

    /// The `max` keys with the most messages, and those that have had messages waiting behind one for longest.
    pub(super) fn outstanding(&self, max: usize) -> [Vec<KeySummary>; 2] {
        let top = |rank: &dyn Fn(&Line) -> Option<u64>| {
            let mut top = BTreeSet::new();
            for (key, line) in self.lines.iter().filter(|(key, _)| key.is_some()) {
                top.extend(rank(line).map(|rank| (rank, *key)));
                if top.len() > max {
                    top.pop_last();
                }
            }
            let summary =
                |line: &Line| KeySummary { first: line.known.front().copied(), count: line.count, since: line.since };
            top.iter().map(|(_, key)| summary(&self.lines[key])).collect()
        };
        [
            top(&|line| Some(u64::from(!line.count))),
            top(&|line| (line.out > 0 && line.count > 1).then_some(line.since.0)),
        ]
    }

    /// Panics if the lines disagree with each other, or with the queue's counts.
    #[cfg(feature = "testing")]
    pub(super) fn check(&self, messages: u64, ready: u64) {
        let sum = |part: fn(&Line) -> u32| self.lines.values().map(|line| u64::from(part(line))).sum::<u64>();
        assert!(sum(|line| line.count) <= messages, "the lines have too many messages");
        assert!(
            self.unlisted_from.is_some() || sum(|line| line.count - line.out) == ready,
            "a ready message is in no line"
        );
        assert_eq!(sum(|line| line.known.len() as u32), self.known_in_all as u64);
        for (key, line) in &self.lines {
            assert!(line.known.iter().is_sorted_by(|a, b| a < b) && line.known.len() <= line.count as usize);
            assert_eq!(
                self.empty.contains(&(line.unknown_from, *key)),
                line.known.is_empty(),
                "a line will stay empty"
            );
            let first = line.known.front().filter(|_| line.out == 0).map(|id| (*key, *id));
            assert_eq!(self.turns.get(&line.turn).copied(), first, "a line is out of turn");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::status::MessageState::{Ready, Settled};

    fn key(number: u64) -> Key {
        Some(u128::from(number).to_be_bytes())
    }

    /// Each number is a key, whose line has one message left, with that id, and does not know it.
    fn with_empty_lines(numbers: &[u64]) -> KeyLines {
        let mut lines = KeyLines::new(false, 0);
        for &number in numbers {
            let ids = [number - 2, number - 1, number].map(MessageId);
            ids.iter().for_each(|id| lines.list(key(number), *id, &Ready));
            ids[..KNOWN_MIN].iter().for_each(|id| lines.note(key(number), *id, (&Ready, &Settled), Timestamp(0)));
        }
        lines
    }

    /// Shows the pass messages that no line wants.
    fn pass_over_others(lines: &mut KeyLines, count: u32, up_to: u64) {
        (0..count).for_each(|_| lines.pass_over(key(0), MessageId(up_to - 1), &Ready));
        lines.pass_to(MessageId(up_to));
    }

    #[test]
    fn every_other_pass_is_for_the_line_furthest_behind_and_the_rest_go_round() {
        let mut lines = with_empty_lines(&[10, 20, 30]);
        let starts = [(); 10].map(|()| {
            let start = lines.pass_from().unwrap().0;
            lines.end_pass();
            start
        });
        assert_eq!(starts, [10, 10, 10, 20, 10, 30, 10, 10, 10, 20]);
    }

    #[test]
    fn a_pass_ends_soon_after_its_line_is_served() {
        let mut lines = with_empty_lines(&[10, 1000]);
        lines.pass_from();
        lines.pass_over(key(10), MessageId(10), &Ready);
        pass_over_others(&mut lines, USELESS_STEPS_MAX - 1, 50);
        assert_eq!(lines.pass_from(), Some(MessageId(50)));
        pass_over_others(&mut lines, 1, 60);
        assert_eq!(lines.pass_from(), Some(MessageId(1000)));
    }

    #[test]
    fn a_pass_that_finds_nothing_goes_on_up_to_its_bound_and_the_next_does_not_repeat_it() {
        let mut lines = with_empty_lines(&[10]);
        lines.pass_from();
        pass_over_others(&mut lines, PASS_STEPS_MAX - 1, 50);
        assert_eq!((lines.pass_from(), lines.passes), (Some(MessageId(50)), 1));
        pass_over_others(&mut lines, 1, 60);
        assert_eq!((lines.pass_from(), lines.passes), (Some(MessageId(60)), 2));
    }

    #[test]
    fn a_pass_is_in_vain_only_if_its_line_has_got_nothing() {
        for is_stored in [true, false] {
            let mut lines = with_empty_lines(&[10]);
            lines.pass_from();
            lines.pass_over(key(if is_stored { 10 } else { 0 }), MessageId(10), &Ready);
            lines.pass_to(MessageId(11));
            assert_eq!(lines.end_pass(), !is_stored);
        }
    }

    #[test]
    fn a_group_that_is_moved_back_lists_what_it_gets_again() {
        for (cut, first) in [(10, Some(MessageId(30))), (20, None), (25, None)] {
            let mut lines = KeyLines::new(true, 0);
            lines.set_unlisted_from(Some(MessageId(20)));
            lines.cut_after(MessageId(cut));
            lines.note(key(1), MessageId(30), (&Settled, &Ready), Timestamp(0));
            assert_eq!((lines.next(), lines.is_searching()), (first, first.is_none()));
        }
    }

    #[test]
    fn the_memory_of_many_keys_is_given_back() {
        let mut lines = KeyLines::new(false, 0);
        for states in [(&Settled, &Ready), (&Ready, &Settled)] {
            (0..100_000).for_each(|number| lines.note(key(number), MessageId(number), states, Timestamp(0)));
        }
        assert!(lines.lines.capacity() <= 1 << 16, "{}", lines.lines.capacity());
    }
}
