//! Finding messages in a [`Backlog`] that has order by key.

use super::key_lines::KeySummary;
use super::{Backlog, Position};
use crate::model::ids::MessageId;
use crate::queue::blocked::{Extent, Step};
use crate::queue::commit::Commits;

impl Backlog {
    pub(crate) fn is_ordered(&self) -> bool {
        self.key_lines.is_some()
    }

    /// Whether a ready message is known that no other of its key holds up.
    pub(crate) fn has_deliverable(&self) -> bool {
        self.key_lines.as_ref().map_or(self.counts.ready().count > 0, |lines| lines.next().is_some())
    }

    /// As [`Self::next_ready`], or with order by key the first message of the key whose turn it is.
    pub(crate) fn next_deliverable(&mut self) -> Step<Option<Position>> {
        let Some(lines) = &self.key_lines else { return self.next_ready() };
        let Some(id) = lines.next() else { return Ok(None) };
        self.read_at = self.now.time;
        match self.find(id)? {
            Some(at) => Ok(Some(Position { pack: self.packs.mark_used(at.pack), ..at })),
            // So that the driver reports the damage by name.
            None => super::resident::read(0, id..id.next(), Extent::Bodies),
        }
    }

    /// Whether [`Self::search_keys`] may still find a message that could go out.
    pub(crate) fn is_searching_keys(&self) -> bool {
        self.key_lines.as_ref().is_some_and(|lines| lines.is_searching())
    }

    /// Reads key lists until every key's next message is known. It is upkeep: other keys go on meanwhile.
    pub(crate) fn search_keys(&mut self, commits: &mut Commits) -> Step {
        let Some(lines) = &mut self.key_lines else { return Ok(()) };
        let extent = if self.is_group { Extent::FirstPage } else { Extent::KeyLists };
        let mut next_pack = |packs: &mut super::ResidentPacks, from: MessageId| {
            let found = packs.first_from(0, from, extent);
            if found.is_err() {
                // Reading is progress too, and so must end upkeep's turn in time.
                commits.charge(1);
            }
            found
        };
        while let Some(from) = lines.pass_from() {
            let Some(index) = next_pack(&mut self.packs, from)? else {
                lines.pass_to(self.last_id.next().max(from));
                if lines.end_pass() {
                    // A line is counted that has no stored message, which the read reports as damage.
                    return super::resident::read(0, from..from.next(), Extent::Bodies);
                }
                continue;
            };
            let slots = self.packs[index].live_slots().filter(|slot| slot.id >= from);
            slots.for_each(|slot| lines.pass_over(slot.entry.key, slot.id, slot.state()));
            lines.pass_to(self.packs[index].last.next());
        }
        while let Some(from) = lines.unlisted_from() {
            let index = next_pack(&mut self.packs, from)?;
            let slots = index.iter().flat_map(|index| self.packs[*index].live_slots()).filter(|slot| slot.id >= from);
            slots.for_each(|slot| lines.list(slot.entry.key, slot.id, slot.state()));
            lines.set_unlisted_from(index.map(|index| self.packs[index].last.next()));
        }
        Ok(())
    }

    pub(crate) fn key_count(&self) -> u64 {
        self.key_lines.as_ref().map_or(0, |lines| lines.key_count() as u64)
    }

    /// The busiest keys, and the longest blocked.
    pub(crate) fn outstanding_keys(&self, max: usize) -> [Vec<KeySummary>; 2] {
        self.key_lines.as_ref().map_or_else(Default::default, |lines| lines.outstanding(max))
    }
}
