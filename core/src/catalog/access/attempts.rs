//! [`Attempts`]: the failed sign-ins of the last minute, which limit how fast passwords can be guessed.
//!
//! Only different passwords count. A device that retries an outdated one does not lock out the rest of its fleet.

use std::net::IpAddr;

use foldhash::HashMap;

use super::password::Fingerprint;
use crate::model::time::Timestamp;

const WINDOW_MS: u64 = 60_000;
const GUESSES_FOR_A_NAME: usize = 10;
const GUESSES_FROM_A_SOURCE: usize = 100;
const SOURCES_MAX: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Source(Option<IpAddr>);

impl Source {
    /// One IPv6 host has a whole /64 to pick from.
    pub(super) fn of(address: Option<IpAddr>) -> Self {
        Self(address.map(|address| match address.to_canonical() {
            IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
            v4 => v4,
        }))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub source: Source,
    /// A hash of the name.
    pub name: u64,
    pub password: Fingerprint,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Unknown,
    KnownWrong,
    /// Its source has guessed too often, over all names.
    SourceBarred,
    NameBarred,
}

struct Failures {
    since: Timestamp,
    /// Each a name, and the start of a fingerprint.
    guesses: Vec<(u64, u64)>,
}

#[derive(Default)]
pub(super) struct Attempts(HashMap<Source, Failures>);

fn guess(attempt: &Attempt) -> (u64, u64) {
    (attempt.name, attempt.password.first_chunk().map_or(0, |start| u64::from_be_bytes(*start)))
}

impl Failures {
    fn is_over(&self, now: Timestamp) -> bool {
        now.0.abs_diff(self.since.0) >= WINDOW_MS
    }
}

impl Attempts {
    pub(super) fn standing(&self, attempt: &Attempt, now: Timestamp) -> Standing {
        let Some(Failures { guesses, .. }) = self.0.get(&attempt.source).filter(|it| !it.is_over(now)) else {
            return Standing::Unknown;
        };
        let for_name = guesses.iter().filter(|(name, _)| *name == attempt.name).count();
        match guesses.len() {
            all if for_name >= GUESSES_FOR_A_NAME || all >= 2 * GUESSES_FROM_A_SOURCE => Standing::NameBarred,
            _ if guesses.contains(&guess(attempt)) => Standing::KnownWrong,
            GUESSES_FROM_A_SOURCE.. => Standing::SourceBarred,
            _ => Standing::Unknown,
        }
    }

    /// For an attempt whose standing was neither known to be wrong nor barred by name.
    pub(super) fn failed(&mut self, attempt: &Attempt, now: Timestamp) {
        if self.0.len() >= SOURCES_MAX && !self.0.contains_key(&attempt.source) {
            // Those that have guessed least go first, and enough go that this is seldom done.
            let mut counts: Vec<_> =
                self.0.iter().map(|(source, it)| (!it.is_over(now), it.guesses.len(), *source)).collect();
            counts.sort_unstable_by_key(|(is_live, count, _)| (*is_live, *count));
            counts.iter().take(SOURCES_MAX / 4).for_each(|(.., source)| drop(self.0.remove(source)));
        }
        let fresh = || Failures { since: now, guesses: Vec::new() };
        let failures = self.0.entry(attempt.source).or_insert_with(fresh);
        if failures.is_over(now) {
            *failures = fresh();
        }
        failures.guesses.push(guess(attempt));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempt(address: &str, name: u64, password: u8) -> Attempt {
        Attempt { source: Source::of(address.parse().ok()), name, password: [password; 32] }
    }

    #[test]
    fn guessing_bars_one_name_from_one_network_for_a_minute() {
        let (mut attempts, now) = (Attempts::default(), Timestamp(1_000_000));
        for password in 0..10 {
            let guess = attempt(&format!("2001:db8::{password}"), 1, password);
            assert_eq!(attempts.standing(&guess, now), Standing::Unknown);
            attempts.failed(&guess, now);
            assert_ne!(attempts.standing(&guess, now), Standing::Unknown);
        }
        assert_eq!(attempts.standing(&attempt("2001:db8::ff", 1, 99), now.plus(59_999)), Standing::NameBarred);
        assert_eq!(attempts.standing(&attempt("2001:db8::ff", 1, 99), now.plus(60_000)), Standing::Unknown);
        assert_eq!(attempts.standing(&attempt("2001:db8::ff", 2, 99), now), Standing::Unknown);
        assert_eq!(attempts.standing(&attempt("2001:db8:1::ff", 1, 99), now), Standing::Unknown);
    }

    #[test]
    fn many_sources_cannot_push_out_one_that_is_barred() {
        let (mut attempts, now) = (Attempts::default(), Timestamp(0));
        (0..100).for_each(|name| attempts.failed(&attempt("192.0.2.1", name, 0), now));
        (0..3 * SOURCES_MAX).for_each(|at| attempts.failed(&attempt(&format!("2001:db8:{at:x}::"), 0, 0), now));
        assert!(attempts.0.len() <= SOURCES_MAX);
        assert_eq!(attempts.standing(&attempt("192.0.2.1", 500, 1), now), Standing::SourceBarred);
    }
}
