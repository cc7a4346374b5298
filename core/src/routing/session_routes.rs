//! [`SessionRoutes`]: which shards have sessions that collect a topic.
//!
//! Each shard's owner tells every node of its filters, and a subscription is only confirmed once all have heard. A
//! shard that this node has not heard from yet is sent every message.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tokio::sync::Notify;

use crate::model::ids::IdMap;
use crate::model::shard::{RouteUpdate, SHARDS_MAX, ShardSet, Sharding};
use crate::system::read_mostly::ReadMostly;

/// What is known of one shard's filters.
#[derive(Clone, Copy, Default)]
struct Heard {
    /// That of the last update. No lease has the epoch 0.
    version: (u64, u64),
    /// How many keys it has, and their XOR, which tell whether a whole list brings anything new.
    digest: (usize, u64),
    sessions: u32,
}

struct Table {
    /// By the keys of [`crate::model::filter_keys`], the shards that have each.
    shards: IdMap<u64, u64>,
    heard: [Heard; SHARDS_MAX as usize],
}

impl Table {
    fn set(&mut self, key: u64, shard: usize, has_it: bool) {
        let (bit, shards) = (1 << shard, self.shards.entry(key).or_default());
        if (*shards & bit != 0) != has_it {
            *shards ^= bit;
            let (count, sum) = self.heard[shard].digest;
            self.heard[shard].digest = (if has_it { count + 1 } else { count - 1 }, sum ^ key);
        }
        if *shards == 0 {
            self.shards.remove(&key);
        }
    }

    fn replace(&mut self, shard: usize, keys: &[u64]) {
        if self.heard[shard].digest == (keys.len(), keys.iter().fold(0, |sum, key| sum ^ key)) {
            return;
        }
        if std::mem::take(&mut self.heard[shard].digest).0 > 0 {
            self.shards.retain(|_, shards| {
                *shards &= !(1 << shard);
                *shards != 0
            });
        }
        keys.iter().for_each(|key| self.set(*key, shard, true));
    }
}

pub(crate) struct SessionRoutes {
    sharding: OnceLock<Sharding>,
    table: ReadMostly<Table>,
    unheard: AtomicU64,
    heard_one: Notify,
    /// Spares a broker without persistent sessions the lock.
    has_filters: AtomicBool,
    sessions: AtomicU64,
}

impl SessionRoutes {
    pub(crate) fn new() -> Self {
        Self {
            sharding: OnceLock::new(),
            table: ReadMostly::new(Table { shards: IdMap::default(), heard: [Heard::default(); SHARDS_MAX as usize] }),
            unheard: AtomicU64::new(0),
            heard_one: Notify::new(),
            has_filters: AtomicBool::new(false),
            sessions: AtomicU64::new(0),
        }
    }

    /// Call it once, before the node joins.
    pub(crate) fn set_sharding(&self, sharding: Sharding) {
        self.unheard.store(self.sharding.get_or_init(|| sharding).all().0, Ordering::Release);
    }

    pub(crate) fn sharding(&self) -> Sharding {
        *self.sharding.get().expect("set as the node starts")
    }

    /// Returns once every shard's owner has announced it. Only one task may wait.
    pub(crate) async fn heard_all(&self) {
        while self.unheard.load(Ordering::Acquire) != 0 {
            self.heard_one.notified().await;
        }
    }

    /// How many persistent sessions the whole cluster has, as far as this node has heard.
    pub(crate) fn sessions(&self) -> u64 {
        self.sessions.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn find(&self, vhost: &str, topics: &[Vec<u8>]) -> ShardSet {
        let mut found = self.unheard.load(Ordering::Acquire);
        if self.has_filters.load(Ordering::Acquire) {
            let (keys, Table { shards, .. }) = (self.sharding().filter_keys(vhost.as_bytes()), &*self.table.read());
            for topic in topics {
                keys.find(topic, |key| shards.contains_key(&key), |key| found |= shards.get(&key).unwrap_or(&0));
            }
        }
        ShardSet(found)
    }

    /// `false` if the update is from a former owner, or follows one that was lost. A whole one is then on its way.
    pub(crate) fn apply(&self, update: &RouteUpdate) -> bool {
        let (shard, mut table) = (usize::from(update.shard.0), self.table.write());
        let Some(Heard { version: (epoch, number), sessions, .. }) = table.heard.get(shard).copied() else {
            return false;
        };
        if update.is_whole && update.version >= (epoch, number) {
            table.replace(shard, &update.added);
        } else if update.version == (epoch, number + 1) {
            update.added.iter().for_each(|key| table.set(*key, shard, true));
            update.removed.iter().for_each(|key| table.set(*key, shard, false));
        } else {
            return false;
        }
        (table.heard[shard].version, table.heard[shard].sessions) = (update.version, update.sessions);
        self.sessions.store(self.sessions() + u64::from(update.sessions) - u64::from(sessions), Ordering::Relaxed);
        self.has_filters.store(!table.shards.is_empty(), Ordering::Release);
        if self.unheard.fetch_and(!(1 << shard), Ordering::Release) != 0 {
            self.heard_one.notify_one();
        }
        true
    }
}
