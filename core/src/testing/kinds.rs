//! The kinds of stored record, for tests that want a sample of each.

use std::collections::BTreeSet;

use strum::VariantArray;

use crate::store::kinds::{DefinitionKind, NodeKind, QueueKind, RecordKind, ShardKind, Space, Table};

/// Each as [`kinds_of_key`] names it.
pub fn all_record_kinds() -> BTreeSet<String> {
    let tables = Table::VARIANTS.iter().map(|table| char::from(*table as u8).to_string());
    let nodes = NodeKind::VARIANTS.iter().map(|kind| format!("n {}", char::from(*kind as u8)));
    let queues = QueueKind::VARIANTS.iter().map(|kind| format!("q {}", char::from(*kind as u8)));
    let shards = ShardKind::VARIANTS.iter().map(|kind| format!("s {}", char::from(*kind as u8)));
    let definitions = DefinitionKind::VARIANTS.iter().map(|kind| format!("D {}", *kind as u8));
    let records = RecordKind::VARIANTS.iter().map(|kind| format!("K {}", kind.name()));
    tables.chain(nodes).chain(queues).chain(shards).chain(definitions).chain(records).collect()
}

/// Those that only an older format has, and that a migration removes.
pub fn retired_record_kinds() -> BTreeSet<String> {
    let retired = [RecordKind::Sessions, RecordKind::SessionProgress, RecordKind::SessionsHeld];
    retired.iter().map(|kind| format!("K {}", kind.name())).collect()
}

/// A stored key's table and, if the table has several kinds, its kind.
pub fn kinds_of_key(key: &[u8]) -> Vec<String> {
    let kind = match key {
        [table @ (b'n' | b'q'), _, _, _, _, _, _, _, _, kind, ..] => {
            Some(format!("{} {}", char::from(*table), char::from(*kind)))
        }
        [b's', _, kind, ..] => Some(format!("s {}", char::from(*kind))),
        [b'D', kind, ..] => Some(format!("D {kind}")),
        [b'K', rest @ ..] => rest.split(|byte| *byte == 0).next().map(|space| format!("K {}", space.escape_ascii())),
        _ => None,
    };
    key.first().map(|table| char::from(*table).to_string()).into_iter().chain(kind).collect()
}
