//! [`Gathering`]: when a small commit should wait for callers that are about to come back.
//!
//! Two clients that each wait for their last answer fall out of step, and then each commit serves only one of them. If
//! those that a commit answers have kept coming back sooner than a commit takes, the next one waits for them.

use std::time::Duration;

use tokio::time::Instant;

/// With more requests than this, a commit is well used, and the next had better overlap their return.
const REQUESTS_MAX: u32 = 8;
/// A wait in vain costs a tick of the timer, which can be several commits. So it takes this many prompt returns in a row
/// to start waiting, and twice as many after each wait in vain.
const PROMPT_RETURNS_MIN: u32 = 8;
const PROMPT_RETURNS_MAX: u32 = 256;

/// It counts only requests whose senders wait for a commit.
pub(super) struct Gathering {
    in_next_commit: u32,
    in_flight: u32,
    commit_began: Instant,
    /// How many of the requests that the last commit answered have no successor yet, and until when one is prompt.
    expected: Option<(u32, Instant)>,
    prompt_returns: u32,
    prompt_returns_needed: u32,
}

impl Gathering {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            in_next_commit: 0,
            in_flight: 0,
            commit_began: now,
            expected: None,
            prompt_returns: 0,
            prompt_returns_needed: PROMPT_RETURNS_MIN,
        }
    }

    pub(super) fn note_requests(&mut self, count: u32, now: impl FnOnce() -> Instant) {
        self.in_next_commit = self.in_next_commit.saturating_add(count);
        match self.expected {
            Some((missing, until)) if count < missing => self.expected = Some((missing - count, until)),
            Some((_, until)) if now() <= until => {
                (self.expected, self.prompt_returns) = (None, self.prompt_returns.saturating_add(1));
                if self.prompt_returns >= 2 * self.prompt_returns_needed {
                    self.prompt_returns_needed = PROMPT_RETURNS_MIN;
                }
            }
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
        let took: Duration = now - self.commit_began;
        self.expected = (1..=REQUESTS_MAX).contains(&self.in_flight).then_some((self.in_flight, now + took));
    }

    fn note_late(&mut self) {
        if self.is_trusted() {
            self.prompt_returns_needed = (2 * self.prompt_returns_needed).min(PROMPT_RETURNS_MAX);
        }
        (self.expected, self.prompt_returns) = (None, 0);
    }

    fn is_trusted(&self) -> bool {
        self.prompt_returns >= self.prompt_returns_needed
    }

    /// Until when the next commit should wait, unless the callers come first.
    pub(super) fn wait_until(&self, now: Instant) -> Option<Instant> {
        self.expected.map(|(_, until)| until).filter(|until| *until > now && self.is_trusted())
    }
}
