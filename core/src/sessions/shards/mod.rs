//! Running the shards of sessions that this node owns, from taking a shard's lease to letting go of it.

mod driver;
mod reads;
mod replication;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::mpsc;
use triq_storage::StoreError;

use self::driver::Driver;
use super::manager::SessionManager;
use crate::model::shard::{SHARDS_MAX, ShardId, Sharding};
use crate::runtime::fence::{Lease, LeaseLost};
use crate::runtime::services::Services;
use crate::runtime::shard_ports::ShardInput;
use crate::store::layout;
use crate::store::shard_keys::{self, ShardKeys};

/// How often a lease that another node still holds is tried again.
const ACQUIRE_RETRY: Duration = Duration::from_millis(100);

type Inputs = mpsc::UnboundedReceiver<ShardInput>;

/// How many leases this node has or is taking.
#[derive(Default)]
pub(super) struct Leases(AtomicUsize);

impl Leases {
    pub(super) fn are_released(&self) -> bool {
        self.0.load(Ordering::Acquire) == 0
    }
}

/// Reads how the store's sessions are spread, or settles that if the store is new.
pub(super) async fn read_sharding(services: &Services) -> Result<Sharding, StoreError> {
    let (key, fresh) = (shard_keys::sharding(), Sharding { count: SHARDS_MAX, seed: services.local.secret_number() });
    layout::decode(&key, &services.storage.get_or_put(key.clone().into(), layout::encode(&fresh)).await?)
}

/// Call it once the node has joined.
pub(super) fn start(manager: &Arc<SessionManager>) {
    let Services { local, session_routes, shard_ports, .. } = &**manager.services();
    for (shard, inputs) in session_routes.sharding().all().zip(shard_ports.take_inputs()) {
        local.spawn(tend(manager.clone(), shard, inputs));
    }
}

fn is_ours(services: &Services, shard: ShardId) -> bool {
    // Far from the ids of queues, which rise from 1.
    let owner = services.catalog.read().node_for(u64::MAX - u64::from(shard.0));
    owner == Some(services.local.id()) && !services.local.is_leaving()
}

/// What comes for a shard that is not running here is dropped. Ports send it again when an owner announces itself.
async fn tend(manager: Arc<SessionManager>, shard: ShardId, mut inputs: Inputs) {
    let (services, Leases(leases)) = (manager.services(), manager.leases());
    loop {
        while !is_ours(services, shard) {
            if inputs.recv().await.is_none() {
                return;
            }
        }
        leases.fetch_add(1, Ordering::AcqRel);
        let outcome = Box::pin(own(&manager, shard, &mut inputs)).await;
        leases.fetch_sub(1, Ordering::AcqRel);
        if let Err(LeaseLost::Store(error)) = outcome {
            tracing::error!(shard = shard.0, %error, "a shard of sessions has to be loaded again");
            let _ = services.storage.stop_on_failure::<()>(Err(error));
        }
        tokio::time::sleep(ACQUIRE_RETRY).await;
        while inputs.try_recv().is_ok() {}
    }
}

async fn own(manager: &Arc<SessionManager>, id: ShardId, inputs: &mut Inputs) -> Result<(), LeaseLost> {
    let (services, keys) = (manager.services(), ShardKeys(id));
    let stored = services.storage.get(&keys.fence()).await?;
    let Some(lease) = Lease::acquire(services, keys.fence().into(), stored).await? else { return Ok(()) };
    if services.local.is_clustered() {
        // Every node that has heard from an earlier owner must be among those that a subscription waits for.
        services.catalog.catch_up().await?;
    }
    let shard = reads::load(&services.storage, keys, services.session_routes.sharding()).await?;
    while inputs.try_recv().is_ok() {}
    Driver::new(manager, id, lease, shard).run(inputs).await
}
