//! [`Cache`]: what a service has answered lately, by the request.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ring::digest::{Context, SHA256};
use ureq::http::Request;

/// For each of the two generations.
const ANSWERS_MAX: usize = 5_000;

/// A request's digest, so that no password is kept.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Key(Box<[u8]>);

impl Key {
    pub(super) fn of(request: &Request<String>) -> Self {
        let (mut digest, url) = (Context::new(&SHA256), request.uri().to_string());
        let headers = request.headers().values().map(|value| value.as_bytes());
        for part in [url.as_bytes(), request.body().as_bytes()].into_iter().chain(headers) {
            digest.update(&part.len().to_le_bytes());
            digest.update(part);
        }
        Self(digest.finish().as_ref().into())
    }
}

type Generation<T> = HashMap<Key, (Instant, T)>;

pub(super) struct Cache<T> {
    pub ttl: Duration,
    /// The newer, and the older, which is dropped whole when the newer is full.
    generations: Mutex<[Generation<T>; 2]>,
}

impl<T: Clone> Cache<T> {
    pub(super) fn new(ttl: Duration) -> Self {
        Self { ttl, generations: Mutex::default() }
    }

    /// With how much longer it holds.
    pub(super) fn get(&self, key: &Key) -> Option<(T, Duration)> {
        let generations = self.generations.lock();
        let (at, answer) = generations.iter().find_map(|generation| generation.get(key))?;
        Some((answer.clone(), self.ttl.checked_sub(at.elapsed()).filter(|left| !left.is_zero())?))
    }

    /// Without an answer, any earlier one is forgotten.
    pub(super) fn put(&self, key: Key, answer: Option<T>) {
        let [newer, older] = &mut *self.generations.lock();
        older.remove(&key);
        let Some(answer) = answer.filter(|_| !self.ttl.is_zero()) else { return drop(newer.remove(&key)) };
        if newer.len() >= ANSWERS_MAX {
            *older = std::mem::take(newer);
        }
        newer.insert(key, (Instant::now(), answer));
    }
}
