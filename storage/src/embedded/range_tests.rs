//! Range deletes take effect at once, and are swept in bounded steps that survive a restart.

use super::*;
use crate::MemoryStore;

fn key(number: u32) -> Bytes {
    Bytes::copy_from_slice(&number.to_be_bytes())
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

async fn swept(store: &EmbeddedStore) {
    store.view.clone().wait_for(Option::is_none).await.unwrap();
}

async fn keys(store: &dyn Store) -> Vec<Bytes> {
    let page = store.scan(key(0)..key(u32::MAX >> 1), PageLimit::DEFAULT).await.unwrap();
    page.entries.into_iter().map(|(key, _)| key).collect()
}

#[tokio::test]
async fn a_range_delete_visits_no_key_and_is_finished_after_a_restart() {
    let (folder, mut batch) = (folder(), Batch::default());
    let mut store = EmbeddedStore::open(folder.path()).unwrap();
    (0..10_000).fold(&mut batch, |batch, number| batch.put(key(number), ""));
    store.commit(batch).await.unwrap();
    store.sweeper = None;

    store.commit(Batch::default().delete_range(key(1)..key(9999)).put(key(5000), "").clone()).await.unwrap();

    let left = [0, 5000, 9999].map(key);
    assert_eq!(keys(&store).await, left);
    assert_eq!(store.keyspace.range(key(0)..key(10_000)).count(), 10_000);
    assert_eq!(sweeper::next_step(&store.keyspace, store.reader().view).unwrap().keys.len(), 2000);
    drop(store);
    let store = EmbeddedStore::open(folder.path()).unwrap();
    assert_eq!(keys(&store).await, left);
    swept(&store).await;
    assert_eq!(store.keyspace.range(key(0)..key(10_000)).count(), 3);
    assert!(cleared::ClearedRanges::load(&store.keyspace).unwrap().is_empty());
}

/// The sweeper's steps are made by hand, and applied some commits after they were read.
#[tokio::test]
async fn reads_and_guards_agree_with_the_memory_store_however_late_a_sweep_lands() {
    let (folder, model, mut random) = (folder(), MemoryStore::new(), fastrand::Rng::with_seed(1));
    let mut store = EmbeddedStore::open(folder.path()).unwrap();
    store.sweeper = None;
    let mut step = None;
    for _ in 0..3000 {
        let mut batch = Batch::default();
        for _ in 0..random.u8(1..4) {
            let [a, b] = [(); 2].map(|()| key(random.u32(0..24)));
            match random.u8(0..10) {
                0 | 1 => batch.delete_range(a..b),
                2 => batch.delete(a),
                3 => batch.guard(a, None),
                _ => batch.put(a, b),
            };
        }
        assert_eq!(store.commit(batch.clone()).await, model.commit(batch).await);
        if random.u8(0..4) == 0 {
            match step.take() {
                Some(step) => store.submit(Job::Sweep(step)).await.unwrap(),
                None => step = Some(sweeper::next_step(&store.keyspace, store.reader().view)),
            }
        }
        let (range, limit) = (key(random.u32(0..12))..key(random.u32(8..25)), PageLimit::entries(5));
        assert_eq!(keys(&store).await, keys(&model).await);
        assert_eq!(store.get(&range.start).await, model.get(&range.start).await);
        let [ours, theirs] = [store.scan_back(range.clone(), limit).await, model.scan_back(range, limit).await];
        assert_eq!(ours.unwrap().entries, theirs.unwrap().entries);
    }
}

/// So many commits are in flight that the next group is staged while the last is being written.
#[tokio::test]
async fn guards_see_the_writes_and_cleared_ranges_of_a_group_that_is_still_being_written() {
    let folder = tempfile::tempdir().unwrap();
    let store = std::sync::Arc::new(EmbeddedStore::open(folder.path()).unwrap());
    let mut tasks = tokio::task::JoinSet::new();
    // Each key is put and cleared in turn, by whoever has guessed its state. A task counts what it has added.
    for task in 0..96u8 {
        let (store, key) = (store.clone(), task % 8);
        tasks.spawn(async move {
            let mut added = 0;
            for is_put in std::iter::repeat_with(fastrand::bool).take(100) {
                let mut batch = Batch::default();
                match is_put {
                    true => batch.guard(vec![key, 1], None).put(vec![key, 1], "set"),
                    false => batch
                        .guard(vec![key, 1], Some("set".into()))
                        .delete_range(vec![key].into()..vec![key, 2].into()),
                };
                added += i64::from(store.commit(batch).await.is_ok()) * if is_put { 1 } else { -1 };
            }
            (key, added)
        });
    }
    let outcomes = tasks.join_all().await;
    for key in 0..8 {
        let added: i64 = outcomes.iter().filter(|(own, _)| *own == key).map(|(_, added)| added).sum();
        assert_eq!(added, i64::from(store.get(&[key, 1]).await.unwrap().is_some()), "key {key}");
    }
}
