//! A way to make the shards of sessions fewer.

use triq_storage::{Batch, Store};

use crate::model::shard::Sharding;
use crate::store::{layout, shard_keys};

/// For a store that no broker has used. A node then starts with few commits, and few sessions share a shard.
pub async fn use_few_shards(store: &dyn Store, count: u8) {
    let mut batch = Batch::default();
    batch.put(shard_keys::sharding(), layout::encode(&Sharding { count, seed: 1 }));
    store.commit(batch).await.expect("the store works");
}
