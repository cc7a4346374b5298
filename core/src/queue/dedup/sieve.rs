//! [`Sieve`]: tells with one read of memory which of a queue's large generations may have an id.
//!
//! It is sixteen Bloom filters, each one bit of every word, so that all are asked at once.

use crate::model::marks::DedupId;

/// Nine for each id of a full generation, which lets about one in thirty others through.
const WORDS: usize = 1 << 23;
/// An id's words are all within this many, which is about one line of the processor's cache.
const LINE_WORDS: usize = 32;

#[derive(Default)]
pub(super) struct Sieve {
    /// Empty while no bit is in use.
    words: Vec<u16>,
    bits_in_use: u16,
}

/// An id is a hash already.
fn places(id: &DedupId) -> [usize; 3] {
    let line = u32::from_le_bytes([id[0], id[1], id[2], id[3]]) as usize % (WORDS / LINE_WORDS) * LINE_WORDS;
    [id[4], id[5], id[6]].map(|byte| line + usize::from(byte) % LINE_WORDS)
}

impl Sieve {
    /// Returns the bit that now stands for these ids, unless none is free.
    pub(super) fn add<'a>(&mut self, ids: impl Iterator<Item = &'a DedupId>) -> Option<u16> {
        let bit = 1u16.checked_shl(self.bits_in_use.trailing_ones())?;
        self.bits_in_use |= bit;
        self.words.resize(WORDS, 0);
        ids.flat_map(places).for_each(|place| self.words[place] |= bit);
        Some(bit)
    }

    pub(super) fn remove(&mut self, bit: u16) {
        self.bits_in_use &= !bit;
        match self.bits_in_use {
            0 => self.words = Vec::new(),
            _ => self.words.iter_mut().for_each(|word| *word &= !bit),
        }
    }

    /// The bits of all that may have the id.
    pub(super) fn candidates(&self, id: &DedupId) -> u16 {
        places(id).into_iter().fold(u16::MAX, |bits, place| bits & self.words.get(place).copied().unwrap_or(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::marks::dedup_id;

    #[test]
    fn it_passes_every_id_of_a_generation_and_few_others() {
        let ids = |generation: u32| {
            (0..2000).map(|n| dedup_id(format!("{generation} {n}").as_bytes()).unwrap()).collect::<Vec<_>>()
        };
        let mut sieve = Sieve::default();
        let mut bits: Vec<u16> = (0..16).map(|generation| sieve.add(ids(generation).iter()).unwrap()).collect();
        assert_eq!(sieve.add(ids(16).iter()), None);
        sieve.remove(bits[3]);
        assert!(ids(3).iter().all(|id| sieve.candidates(id) & bits[3] == 0));
        bits.push(sieve.add(ids(16).iter()).unwrap());
        for (generation, bit) in (0..).zip(&bits).filter(|(generation, _)| *generation != 3) {
            assert!(ids(generation).iter().all(|id| sieve.candidates(id) & bit != 0));
        }
        assert!(ids(17).iter().filter(|id| sieve.candidates(id) != 0).count() < 20);
    }
}
