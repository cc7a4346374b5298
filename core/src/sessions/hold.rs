//! [`Hold`]: a connection's claim on a name in its shard, which is given up however the connection ends.

use std::sync::Arc;

use bytes::Bytes;

use super::SessionError;
use super::manager::SessionManager;
use crate::model::ids::ClientId;
use crate::model::shard::{Leaving, ShardError, ShardId, ShardReply, ShardRequest};
use crate::model::time::Timestamp;
use crate::runtime::shard_ports::{Caller, ShardAnswer};

/// Make it before the request that opens the session, which may be carried out even if nobody hears its answer.
pub(super) struct Hold {
    manager: Arc<SessionManager>,
    shard: ShardId,
    /// What the shard is told at the end. Absent once there is nothing to tell.
    leaving: Option<Leaving>,
}

impl From<ShardError> for SessionError {
    fn from(error: ShardError) -> Self {
        if error == ShardError::TakenOver { Self::TakenOver } else { Self::Unavailable }
    }
}

impl Hold {
    pub(super) fn new(manager: &Arc<SessionManager>, name: Bytes, client: ClientId) -> Result<Self, ShardError> {
        let shard = manager.shard_of(&name);
        if !manager.services().shard_ports.has_room(shard) {
            return Err(ShardError::Unavailable);
        }
        let leaving = Leaving { name, client, floor: 0, expiry_s: None, drops_will: true };
        Ok(Self { manager: manager.clone(), shard, leaving: Some(leaving) })
    }

    pub(super) fn shard(&self) -> ShardId {
        self.shard
    }

    pub(super) fn ask(&self, request: ShardRequest) -> impl Future<Output = ShardAnswer> + Send + use<> {
        self.manager.services().shard_ports.ask(self.shard, request, Vec::new())
    }

    /// From now on, the will is published if the connection ends without a word.
    pub(super) fn arm_will(&mut self) {
        self.leaving.iter_mut().for_each(|leaving| leaving.drops_will = false);
    }

    /// For when the shard has said that this connection holds nothing.
    pub(super) fn forget(mut self) {
        self.leaving = None;
    }

    /// Returns when the will is due, if there is one.
    pub(super) async fn close(mut self, edit: impl FnOnce(&mut Leaving)) -> Result<Option<Timestamp>, ShardError> {
        let Some(mut leaving) = self.leaving.take() else { return Ok(None) };
        edit(&mut leaving);
        Ok(if let ShardReply::Closed(due) = self.ask(ShardRequest::Close(leaving)).await? { due } else { None })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if let Some(leaving) = self.leaving.take() {
            let request = ShardRequest::Close(leaving);
            self.manager.services().shard_ports.submit(self.shard, request, Caller::Nobody, Vec::new());
        }
    }
}
