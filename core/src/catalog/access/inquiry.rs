//! [`Inquiry`]: what one connection has asked an authoriser, and has yet to ask.
//!
//! A check never waits, since it may hold a lock that everyone needs. One that lacks an answer fails, and leaves its
//! question here. The connection then asks in its own task, and checks again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use blake2::{Blake2s256, Digest};
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Access;
use crate::model::authorizer::{Decision, Question, Ruling, SharedAuthorizer};
use crate::model::sources::SignInAttempt;
use crate::model::topic::Pattern;
use crate::store::layout;
use crate::system::clock::Clock;

/// How many answers are kept from one batch of a client's requests to the next, and how many one batch may need.
const KEPT_MAX: usize = 256;
const ANSWERS_MAX: usize = 100_000;
/// A listing checks very many names, and goes without the answers.
const OPEN_MAX: usize = 8;
/// Each answer for one request has all its checks run again.
const ROUNDS_MAX: u32 = 2048;
const EVENT_PATTERNS_MAX: usize = 32;
const LASTS_MAX: Duration = Duration::from_secs(86_400);

/// A question's digest, so that an answer takes the same few bytes however long its topic is.
type Key = [u8; 16];

fn key(question: &Question) -> Key {
    let digest = Blake2s256::digest(layout::encode(question));
    std::array::from_fn(|place| digest[place])
}

#[derive(Default)]
struct State {
    /// Each with when it runs out.
    answers: HashMap<Key, (Decision, Instant)>,
    open: Vec<Question>,
    /// The client events that the authoriser has let it subscribe to.
    events: Vec<Pattern>,
    /// After one failure the rest of the batch is refused unasked, or each of its requests would wait for a time-out.
    has_failed: bool,
    /// A check is only being run to find its questions.
    is_rehearsing: bool,
}

pub(super) struct Inquiry {
    authorizer: SharedAuthorizer,
    username: Box<str>,
    client_id: Box<str>,
    peer: SocketAddr,
    clock: Clock,
    state: Mutex<State>,
}

/// Whom a principal has to ask about what its own rights leave open.
#[derive(Clone, Default)]
pub(super) enum Asking {
    #[default]
    Nobody,
    /// It acts for a connection that has ended, and that was given its answers then.
    Earlier,
    Now(Arc<Inquiry>),
}

impl Asking {
    pub(super) fn now(
        authorizer: &SharedAuthorizer,
        [username, client_id]: [&str; 2],
        peer: SocketAddr,
        clock: &Clock,
    ) -> Self {
        let (authorizer, username, client_id) = (authorizer.clone(), username.into(), client_id.into());
        let state = Mutex::default();
        Self::Now(Arc::new(Inquiry { authorizer, username, client_id, peer, clock: clock.clone(), state }))
    }

    /// A question that cannot be put into words is denied, and so is one that has no answer yet.
    pub(super) fn decision(&self, question: impl FnOnce() -> Option<Question>) -> Decision {
        match self {
            Self::Nobody => Decision::Deny,
            Self::Earlier => Decision::Allow,
            Self::Now(inquiry) => question().and_then(|question| inquiry.answer(question)).unwrap_or(Decision::Deny),
        }
    }

    /// Remembers an allowed subscription to client events, since there is no asking at each delivery.
    pub(super) fn note_events(&self, pattern: &Pattern) {
        if let Self::Now(inquiry) = self {
            let events = &mut inquiry.state.lock().events;
            if events.len() < EVENT_PATTERNS_MAX && !events.contains(pattern) {
                events.push(pattern.clone());
            }
        }
    }

    pub(super) fn has_noted_event(&self, topic: &[u8]) -> bool {
        matches!(self, Self::Now(inquiry) if inquiry.state.lock().events.iter().any(|it| it.matches(topic)))
    }
}

impl Inquiry {
    fn answer(&self, question: Question) -> Option<Decision> {
        let (key, mut state) = (key(&question), self.state.lock());
        let answer = state.answers.get(&key).map(|(decision, _)| *decision);
        let may_ask = !state.has_failed && state.open.len() < OPEN_MAX && state.answers.len() < ANSWERS_MAX;
        if answer.is_none() && may_ask && !state.open.contains(&question) {
            state.open.push(question);
        }
        answer
    }

    /// `false` if there was nothing to ask.
    async fn ask(&self) -> bool {
        let open = std::mem::take(&mut self.state.lock().open);
        let (username, client_id, now) = (&*self.username, &*self.client_id, self.clock.now());
        let client = SignInAttempt { username, password: b"", client_id, peer: self.peer, now };
        for question in &open {
            let Ruling { decision, lasts } = self.authorizer.0.decide(&client, question).await;
            let mut state = self.state.lock();
            if decision == Decision::Unavailable {
                state.has_failed = true;
                break;
            }
            state.answers.insert(key(question), (decision, Instant::now() + lasts.min(LASTS_MAX)));
        }
        !open.is_empty()
    }
}

impl Access {
    fn inquiry(&self) -> Option<&Inquiry> {
        let Self::User(principal) = self else { return None };
        if let Asking::Now(inquiry) = &principal.asking { Some(inquiry) } else { None }
    }

    #[inline]
    pub(crate) fn has_authorizer(&self) -> bool {
        self.inquiry().is_some()
    }

    /// Whether a check that has just failed is not the last word.
    pub(crate) fn is_undecided(&self) -> bool {
        self.inquiry().map(|it| it.state.lock()).is_some_and(|state| state.is_rehearsing || !state.open.is_empty())
    }

    /// Whether a refusal may be for want of an answer.
    pub(crate) fn has_authorizer_failed(&self) -> bool {
        self.inquiry().is_some_and(|inquiry| inquiry.state.lock().has_failed)
    }

    /// Asks what the checks since the last call could not decide. `false` if there was nothing, or if the request has
    /// had too many `rounds` of this.
    pub(crate) async fn ask_authorizer(&self, rounds: &mut u32) -> bool {
        let Some(inquiry) = self.inquiry().filter(|_| *rounds < ROUNDS_MAX) else { return false };
        *rounds += 1;
        Box::pin(inquiry.ask()).await
    }

    /// Gets all the answers that `check` needs, so that it can then be made for real.
    pub(crate) async fn prepare<T, E>(&self, check: impl Fn() -> Result<T, E>) {
        let mut rounds = 0;
        while self.rehearse(&check) && self.ask_authorizer(&mut rounds).await {}
    }

    /// Runs a check for the sake of its questions, and returns whether it has any. A refusal is not logged or counted.
    pub(crate) fn rehearse<T, E>(&self, check: impl FnOnce() -> Result<T, E>) -> bool {
        let Some(inquiry) = self.inquiry() else { return false };
        inquiry.state.lock().is_rehearsing = true;
        drop(check());
        let mut state = inquiry.state.lock();
        state.is_rehearsing = false;
        !state.open.is_empty()
    }

    /// Answers run out only here, between batches of requests, so that none goes between a question and its use.
    pub(crate) fn forget_old_answers(&self) {
        let Some(mut state) = self.inquiry().map(|inquiry| inquiry.state.lock()) else { return };
        let now = Instant::now();
        (state.has_failed, state.open) = (false, Vec::new());
        state.answers.retain(|_, (_, until)| *until > now);
        if state.answers.len() > KEPT_MAX {
            state.answers = state.answers.drain().take(KEPT_MAX / 2).collect();
        }
    }
}
