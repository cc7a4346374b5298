//! Clearing the records of a virtual host that is being deleted: strings, and retained and delayed messages.

use std::sync::Arc;

use bytes::Bytes;

use crate::routing::delayed::{Delayed, is_for_message};
use crate::runtime::services::Services;
use crate::store::kinds::RecordKind;
use crate::txn::strings::vhost_prefix;
use crate::txn::transaction::{Transaction, TransactionError};

/// Few enough for one transaction, even with the longest keys.
const PAGE: usize = 200;

/// It takes a commit for each page. Once the host `is_gone`, it stops if a new one takes the name.
pub(super) async fn clear(services: &Arc<Services>, vhost: &str, is_gone: bool) -> Result<(), TransactionError> {
    // Delayed messages first, since one that falls due may be retained.
    for kind in [RecordKind::Timers, RecordKind::Retained, RecordKind::RetainedIndex, RecordKind::Strings] {
        let mut after = None;
        loop {
            let keys;
            (keys, after) = page_of_keys(services, kind, vhost, after).await?;
            if is_gone && services.catalog.read().has_vhost(vhost) {
                return Ok(());
            }
            let mut removal = Transaction::default();
            keys.iter().try_for_each(|key| removal.delete_in(kind, key))?;
            removal.commit(services).await?;
            if kind == RecordKind::Timers {
                metrics::counter!("triq_delayed_messages_cancelled_total").increment(keys.len() as u64);
            }
            if after.is_none() {
                break;
            }
        }
    }
    Ok(())
}

/// With the `after` that gets the next page, if there may be one.
async fn page_of_keys(
    Services { records, .. }: &Services,
    kind: RecordKind,
    vhost: &str,
    after: Option<Bytes>,
) -> Result<(Vec<Bytes>, Option<Bytes>), TransactionError> {
    let mut keys = Vec::new();
    if kind != RecordKind::Timers {
        let keep_only_key = |key: &Bytes| {
            keys.push(key.clone());
            false
        };
        let page = records.page_where(kind, &vhost_prefix(vhost), after.as_deref(), PAGE, keep_only_key).await?;
        return Ok((keys, page.next));
    }
    let has_message = |key: &Bytes| key.get(size_of::<u64>()..).is_some_and(is_for_message);
    let page = records.page_where(kind, b"", after.as_deref(), PAGE, has_message).await?;
    for timer in &page.records {
        keys.extend((Delayed::read(records, timer)?.vhost == vhost).then(|| timer.key.clone()));
    }
    Ok((keys, page.next))
}
