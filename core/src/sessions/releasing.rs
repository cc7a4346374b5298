//! Removing what a session that has ended had outside its shard: its exchanges, its groups and its locks.

use std::sync::Arc;
use std::time::Duration;

use super::manager::SessionManager;
use super::receiving::count_dropped;
use super::subscribing::give_up;
use super::{SessionError, stored};
use crate::model::shard::ShardId;
use crate::shard::Release;
use crate::store::kinds::RecordKind;
use crate::txn::transaction::Transaction;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Goes on until it is done. Each step is harmless to repeat.
pub(super) async fn release(manager: &Arc<SessionManager>, shard: ShardId, session: &Release) {
    while let Err(error) = try_to_release(manager, shard, session).await {
        tracing::debug!(%error, "what an ended session had is yet to be removed");
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn try_to_release(manager: &Arc<SessionManager>, shard: ShardId, session: &Release) -> Result<(), SessionError> {
    for (_, source) in stored::read_subscriptions(manager, shard, session.slot).await? {
        give_up(manager, &session.vhost, session.id, &source).await?;
    }
    let progress = stored::progress_key(session.id);
    loop {
        let page = manager.records(RecordKind::SessionExchanges, &progress, None, 256).await?;
        if page.records.is_empty() {
            return Ok(());
        }
        let mut removal = Transaction::default();
        page.records.iter().try_for_each(|record| removal.delete_in(RecordKind::SessionExchanges, &record.key))?;
        manager.commit(removal).await?;
        page.records.iter().filter(|record| record.key != progress).for_each(|_kept| count_dropped("session_ended"));
    }
}
