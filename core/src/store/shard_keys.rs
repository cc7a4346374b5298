//! The stored keys of a shard of sessions, and of the records that its sessions have outside it.

use xxhash_rust::xxh3::xxh3_128;

use super::kinds::{ShardKind, Table};
use super::layout::Key;
use crate::model::ids::{ClientId, UniqueId};
use crate::model::shard::{ShardId, Slot};
use crate::model::time::Timestamp;

/// After a timer's time: followed by the key of a will.
pub(crate) const TIMER_FOR_WILL: u8 = 2;

/// The time of a timer that is due whatever the clock says, even after it has stepped back.
pub(crate) const AT_ONCE: Timestamp = Timestamp(0);

/// Tell apart the three things in a shard that can hold a blob.
const HELD_BY_INBOX: u8 = b'I';
const HELD_BY_JOURNAL: u8 = b'j';
const HELD_BY_BODY: u8 = b'm';

pub(crate) fn sharding() -> Key {
    Key::new(Table::Sharding)
}

/// The key of a record that belongs to one connection, or to the session that the connection began.
pub(crate) fn of_connection(client: ClientId) -> Vec<u8> {
    [client.node.0.to_be_bytes(), client.serial.to_be_bytes()].concat()
}

pub(crate) fn will_timer(due: Timestamp, connection: ClientId) -> Vec<u8> {
    [&due.0.to_be_bytes()[..], &[TIMER_FOR_WILL], &of_connection(connection)].concat()
}

#[derive(Clone, Copy)]
pub(crate) struct ShardKeys(pub ShardId);

impl ShardKeys {
    fn key(self, kind: ShardKind) -> Key {
        Key::new(Table::Shards).byte(self.0.0).byte(kind as u8)
    }

    pub(crate) fn fence(self) -> Key {
        self.key(ShardKind::Fence)
    }

    pub(crate) fn head(self) -> Key {
        self.key(ShardKind::Head)
    }

    /// Each session, followed by its subscriptions.
    pub(crate) fn sessions(self) -> Key {
        self.key(ShardKind::Sessions)
    }

    pub(crate) fn session(self, slot: Slot) -> Key {
        self.sessions().number(slot.into())
    }

    pub(crate) fn subscriptions(self, slot: Slot) -> Key {
        self.session(slot).byte(b's')
    }

    pub(crate) fn subscription(self, slot: Slot, text: &str) -> Key {
        self.subscriptions(slot).bytes(&xxh3_128(text.as_bytes()).to_be_bytes())
    }

    /// Followed by a record's number, and then by that of a part.
    pub(crate) fn journal(self) -> Key {
        self.key(ShardKind::Journal)
    }

    /// Followed by the position of the pack's last message, so a scan from any position starts at the pack with it.
    pub(crate) fn packs(self, slot: Slot) -> Key {
        self.key(ShardKind::Packs).number(slot.into())
    }

    pub(crate) fn body(self, message: u64) -> Key {
        self.key(ShardKind::Bodies).number(message)
    }

    /// Followed by a message's number.
    pub(crate) fn references(self) -> Key {
        self.key(ShardKind::References)
    }

    /// Followed by an inbox record's id, and then by the number of a part.
    pub(crate) fn inbox(self) -> Key {
        self.key(ShardKind::Inbox)
    }

    pub(crate) fn inbox_hold(self, record: UniqueId, place: usize) -> Key {
        self.key(ShardKind::BlobHolds).byte(HELD_BY_INBOX).unique(record).number(place as u64)
    }

    pub(crate) fn journal_hold(self, message: u64) -> Key {
        self.key(ShardKind::BlobHolds).byte(HELD_BY_JOURNAL).number(message)
    }

    pub(crate) fn body_hold(self, message: u64) -> Key {
        self.key(ShardKind::BlobHolds).byte(HELD_BY_BODY).number(message)
    }
}
