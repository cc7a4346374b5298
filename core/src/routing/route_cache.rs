//! [`RouteCache`]: the routes that one sender has used, so that its next message to the same address needs no look-up.
//!
//! Every sender keeps its last route. One that changes address quickly keeps its earlier routes too, within a budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::subscribers::{Audience, Subscriber};
use crate::catalog::definitions::QueueInfo;
use crate::model::exchange_traffic::ExchangeMeter;
use crate::model::ids::QueueId;
use crate::model::message::Address;
use crate::model::options::ExtendedRules;
use crate::model::route_stamps::{RouteStamps, Subject};
use crate::model::time::Timestamp;

/// What the earlier routes of one sender, and of all on a node, may take. Past that, routes are looked up each time.
const SENDER_BYTES_MAX: usize = 4 << 20;
const NODE_BYTES_MAX: usize = 64 << 20;
/// A sender keeps earlier routes once it needs this many look-ups in a second. Devices with a few topics never do.
const BUSY_LOOK_UPS: u32 = 64;
/// After this many routes found no room, those that are kept are dropped, as the sender may have moved on from them.
const TURNED_AWAY_MAX: u32 = 1 << 17;

/// An address with one key.
#[derive(Clone, Copy)]
pub(super) struct RouteKey<'a> {
    kind: u8,
    exchange: &'a [u8],
    key: &'a [u8],
}

impl<'a> RouteKey<'a> {
    #[inline]
    pub(super) fn of(address: &Address<'a>) -> Option<Self> {
        let (kind, exchange, key) = match address {
            Address::Queue(name) => (0, "", name.as_bytes()),
            Address::Topic(topic) => (1, "", *topic),
            Address::Exchange { exchange, key, also } => also.is_empty().then_some((2, *exchange, *key))?,
        };
        Some(Self { kind, exchange: exchange.as_bytes(), key })
    }

    fn hash(self) -> u64 {
        xxh3_64_with_seed(self.key, xxh3_64_with_seed(self.exchange, self.kind.into()))
    }
}

/// Where the messages to one address go.
#[derive(Default)]
pub(super) struct Route {
    pub queues: Vec<Arc<QueueInfo>>,
    /// For those of the queues that have any, in the same order.
    pub extended_rules: Vec<(QueueId, Arc<ExtendedRules>)>,
    pub audiences: Vec<Audience>,
    /// The topics that the address leads to, if there are any.
    pub topics: Option<Arc<[Vec<u8>]>>,
    /// The delayed exchanges that hold the message back. A route that has any is never used again.
    pub held_by: Vec<String>,
    pub body_bytes_max: usize,
    /// That of the exchange which the address names.
    pub meter: Option<Arc<ExchangeMeter>>,
    /// The same for routes with the same queues and subscribers.
    pub targets_hash: u64,
    /// `None` if another message to the same address could go elsewhere.
    pub depends_on: Option<Vec<Subject>>,
}

#[derive(Default)]
struct Cached {
    address: (u8, Vec<u8>, Vec<u8>),
    route: Route,
    /// The route has seen all changes up to this one.
    stamp: u64,
}

impl Cached {
    #[inline]
    fn is_for(&self, key: RouteKey<'_>) -> bool {
        // Comparing two empty slices by `memcmp` is slow on some processors, and the exchange is mostly empty.
        let same = |a: &[u8], b: &[u8]| a.len() == b.len() && (a.is_empty() || a == b);
        self.address.0 == key.kind && same(&self.address.2, key.key) && same(&self.address.1, key.exchange)
    }

    #[inline]
    fn still_holds(&mut self, stamps: &RouteStamps, latest: u64) -> bool {
        let Some(subjects) = &self.route.depends_on else { return false };
        let holds = self.stamp == latest || stamps.are_unchanged_since(self.stamp, subjects);
        if holds {
            self.stamp = latest;
        }
        holds
    }

    fn bytes(&self) -> usize {
        let Route { queues, audiences, topics, .. } = &self.route;
        let audience = |it: &Audience| size_of::<Audience>() + it.topic.len() + it.len() * size_of::<Subscriber>();
        let topics = topics.iter().flat_map(|all| all.iter()).map(|topic| size_of_val(topic) + topic.len());
        let targets = size_of_val(&queues[..]) + topics.sum::<usize>() + audiences.iter().map(audience).sum::<usize>();
        // A table is up to half empty, and each small allocation is rounded up.
        2 * size_of::<Self>() + self.address.1.capacity() + self.address.2.capacity() + 2 * targets
    }
}

/// What the earlier routes of all senders on a node take, in bytes.
#[derive(Default)]
pub(super) struct RouteBudget(AtomicUsize);

struct Earlier {
    by_hash: HashMap<u64, Cached>,
    bytes: usize,
    budget: Arc<RouteBudget>,
    turned_away: u32,
}

impl Earlier {
    /// Takes the route if there is room for it.
    fn keep(&mut self, cached: &mut Cached) {
        let (kind, exchange, key) = &cached.address;
        let (hash, bytes) = (RouteKey { kind: *kind, exchange, key }.hash(), cached.bytes());
        self.remove(hash);
        if self.bytes + bytes > SENDER_BYTES_MAX || self.budget.0.load(Ordering::Relaxed) + bytes > NODE_BYTES_MAX {
            self.turned_away += 1;
            return;
        }
        self.bytes += bytes;
        self.budget.0.fetch_add(bytes, Ordering::Relaxed);
        self.by_hash.insert(hash, std::mem::take(cached));
    }

    fn remove(&mut self, hash: u64) {
        if let Some(bytes) = self.by_hash.remove(&hash).map(|cached| cached.bytes()) {
            self.bytes -= bytes;
            self.budget.0.fetch_sub(bytes, Ordering::Relaxed);
        }
    }
}

impl Drop for Earlier {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

/// Where [`RouteCache::find`] found a route.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Last,
    Earlier(u64),
}

/// Use one for each sender, since a route also stands for that sender's permission.
#[derive(Default)]
pub(crate) struct RouteCache {
    /// The route that was looked up last.
    last: Cached,
    earlier: Option<Earlier>,
    look_ups: u32,
    counted_since: Timestamp,
    /// The [`Route::targets_hash`] of the sender's last message.
    last_targets: u64,
}

impl RouteCache {
    /// A route that holds at the stamp `latest`.
    #[inline]
    pub(super) fn find(&mut self, key: RouteKey<'_>, stamps: &RouteStamps, latest: u64) -> Option<Place> {
        if self.last.is_for(key) {
            return self.last.still_holds(stamps, latest).then_some(Place::Last);
        }
        let (earlier, hash) = (self.earlier.as_mut()?, key.hash());
        let cached = earlier.by_hash.get_mut(&hash)?;
        if cached.is_for(key) && cached.still_holds(stamps, latest) {
            return Some(Place::Earlier(hash));
        }
        earlier.remove(hash);
        None
    }

    /// The route, and whether its targets differ from those of the route that was used before it.
    #[inline]
    pub(super) fn use_route(&mut self, place: Place) -> (&Route, bool) {
        let cached = match (place, &self.earlier) {
            (Place::Earlier(hash), Some(earlier)) => &earlier.by_hash[&hash],
            _ => &self.last,
        };
        let before = std::mem::replace(&mut self.last_targets, cached.route.targets_hash);
        (&cached.route, before != self.last_targets)
    }

    /// Takes a route whose look-up began at `stamp`. Without a key, it serves only the message at hand.
    pub(super) fn insert(
        &mut self,
        key: Option<RouteKey<'_>>,
        mut route: Route,
        stamp: u64,
        budget: &Arc<RouteBudget>,
        now: impl FnOnce() -> Timestamp,
    ) -> Place {
        if let Some(key) = key {
            if self.last.route.depends_on.is_some() && !self.last.is_for(key) {
                self.set_last_aside(budget, now);
            }
            self.last.address.0 = key.kind;
            key.exchange.clone_into(&mut self.last.address.1);
            key.key.clone_into(&mut self.last.address.2);
        } else {
            route.depends_on = None;
        }
        (self.last.route, self.last.stamp) = (route, stamp);
        Place::Last
    }

    fn set_last_aside(&mut self, budget: &Arc<RouteBudget>, now: impl FnOnce() -> Timestamp) {
        if let Some(earlier) = &mut self.earlier {
            earlier.keep(&mut self.last);
            self.earlier.take_if(|earlier| earlier.turned_away >= TURNED_AWAY_MAX);
            return;
        }
        self.look_ups += 1;
        if self.look_ups == 1 {
            self.counted_since = now();
        } else if self.look_ups == BUSY_LOOK_UPS {
            self.look_ups = 0;
            let new = || Earlier { by_hash: HashMap::default(), bytes: 0, budget: budget.clone(), turned_away: 0 };
            self.earlier = (now().ms_since(self.counted_since) < 1000).then(new);
        }
    }
}
