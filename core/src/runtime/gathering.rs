//! [`Gathering`]: when a small commit should wait for callers that are about to come back.
//!
//! Two clients that each wait for their last answer fall out of step, and then each commit serves only one of them. If
//! those that a commit answers have kept coming back sooner than a commit takes, the next one waits for them.

use std::time::Duration;

use tokio::time::Instant;

/// With more requests than this, a commit is well used, and the next had better overlap their return.
const REQUESTS_MAX: u32 = 8;
/// A commit that was slow, as in an outage of the store, must not hold up the next for as long again.
const WAIT_MAX: Duration = Duration::from_millis(5);
/// A prompt return earns one point of trust. A wait in vain costs a tick of the timer, which can be several commits, so a
/// late return loses more. Commits go on waiting while about nine returns in ten are prompt.
const TRUST_LOST_IF_LATE: u32 = 8;
const TRUST_TO_WAIT: u32 = 16;
const TRUST_MAX: u32 = 40;

/// It counts only requests whose senders wait for a commit.
pub(super) struct Gathering {
    in_next_commit: u32,
    in_flight: u32,
    commit_began: Instant,
    /// How many of the requests that the last commit answered have no successor yet, and until when one is prompt.
    expected: Option<(u32, Instant)>,
    trust: u32,
}

impl Gathering {
    pub(super) fn new(now: Instant) -> Self {
        Self { in_next_commit: 0, in_flight: 0, commit_began: now, expected: None, trust: 0 }
    }

    pub(super) fn note_requests(&mut self, count: u32, now: impl FnOnce() -> Instant) {
        self.in_next_commit = self.in_next_commit.saturating_add(count);
        match self.expected {
            Some((missing, until)) if count < missing => self.expected = Some((missing - count, until)),
            Some((_, until)) if now() <= until => (self.expected, self.trust) = (None, TRUST_MAX.min(self.trust + 1)),
            Some(_) => self.note_late(),
            None => {}
        }
    }

    pub(super) fn note_commit_began(&mut self, now: Instant) {
        (self.in_flight, self.commit_began) = (std::mem::take(&mut self.in_next_commit), now);
    }

    pub(super) fn note_commit_landed(&mut self, now: Instant) {
        if self.expected.is_some() {
            self.note_late();
        }
        let took = (now - self.commit_began).min(WAIT_MAX);
        self.expected = (1..=REQUESTS_MAX).contains(&self.in_flight).then_some((self.in_flight, now + took));
    }

    fn note_late(&mut self) {
        (self.expected, self.trust) = (None, self.trust.saturating_sub(TRUST_LOST_IF_LATE));
    }

    /// Until when the next commit should wait, unless the callers come first.
    pub(super) fn wait_until(&self, now: Instant) -> Option<Instant> {
        self.expected.map(|(_, until)| until).filter(|until| *until > now && self.trust >= TRUST_TO_WAIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMIT: Duration = Duration::from_micros(300);
    const PROMPT: Duration = Duration::from_micros(100);
    const LATE: Duration = Duration::from_micros(900);

    /// Callers that share each commit, and all come back after the same pause.
    struct Callers {
        gathering: Gathering,
        count: u32,
        now: Instant,
    }

    impl Callers {
        fn new(count: u32) -> Self {
            let now = Instant::now();
            let mut gathering = Gathering::new(now);
            gathering.note_requests(count, || now);
            Self { gathering, count, now }
        }

        /// Returns how long the next commit would have waited for them.
        fn round(&mut self, pause: Duration) -> Option<Duration> {
            self.gathering.note_commit_began(self.now);
            self.now += COMMIT;
            self.gathering.note_commit_landed(self.now);
            let wait = self.gathering.wait_until(self.now).map(|until| until - self.now);
            self.now += pause;
            (0..self.count).for_each(|_| self.gathering.note_requests(1, || self.now));
            assert_eq!(self.gathering.wait_until(self.now), None, "all are back");
            wait
        }

        fn prompt_rounds_until_a_wait(&mut self) -> Option<usize> {
            (0..1000).position(|_| self.round(PROMPT).is_some())
        }
    }

    #[test]
    fn a_commit_waits_for_callers_that_have_been_prompt_and_no_longer_than_a_commit_takes() {
        let mut callers = Callers::new(2);
        assert_eq!(callers.prompt_rounds_until_a_wait(), Some(TRUST_TO_WAIT as usize));
        assert_eq!(callers.round(PROMPT), Some(COMMIT));
    }

    #[test]
    fn a_commit_that_outlasts_an_outage_holds_up_the_next_only_briefly() {
        let mut callers = Callers::new(2);
        callers.prompt_rounds_until_a_wait();
        let (gathering, landed) = (&mut callers.gathering, callers.now + Duration::from_secs(30));
        gathering.note_commit_began(callers.now);
        gathering.note_commit_landed(landed);
        assert_eq!(gathering.wait_until(landed), Some(landed + WAIT_MAX));
    }

    #[test]
    fn a_rare_late_return_is_forgiven_and_frequent_ones_end_the_waiting() {
        let mut callers = Callers::new(2);
        let mut waits = |late_every: usize| {
            let pauses = (1..=200).map(|round| if round % late_every == 0 { LATE } else { PROMPT });
            let waits: Vec<_> = pauses.map(|pause| callers.round(pause)).collect();
            waits[100..].iter().flatten().count()
        };
        assert_eq!((waits(20), waits(4)), (100, 0));
    }

    #[test]
    fn nothing_waits_for_slow_callers_or_for_a_crowd() {
        let mut slow = Callers::new(2);
        assert!((0..100).all(|_| slow.round(LATE).is_none()));
        assert_eq!(Callers::new(REQUESTS_MAX + 1).prompt_rounds_until_a_wait(), None);
    }
}
