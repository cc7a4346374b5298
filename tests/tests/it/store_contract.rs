//! The contract of `Store`, as one suite that every store passes.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use triq_storage::*;

fn batch(build: impl FnOnce(&mut Batch) -> &mut Batch) -> Batch {
    let mut batch = Batch::default();
    build(&mut batch);
    batch
}

fn range(start: &'static str, end: &'static str) -> std::ops::Range<Bytes> {
    start.into()..end.into()
}

async fn scan_all(store: &dyn Store, mut range: std::ops::Range<Bytes>, limit: PageLimit) -> Vec<Page> {
    let mut pages = Vec::new();
    loop {
        let page: &Page = pages.push_mut(store.scan(range.clone(), limit).await.unwrap());
        let Some(next) = page.resume_at() else { return pages };
        range.start = next;
    }
}

async fn keys(store: &dyn Store, start: &'static str, end: &'static str) -> Vec<Bytes> {
    let pages = scan_all(store, range(start, end), PageLimit::DEFAULT).await;
    pages.into_iter().flat_map(|page| page.entries).map(|(key, _)| key).collect()
}

async fn an_empty_value_is_not_an_absent_one(store: &dyn Store) {
    store.commit(batch(|b| b.put("a/empty", "").put(&b"a/\0\xff"[..], "binary"))).await.unwrap();
    assert_eq!(store.get(b"a/empty").await, Ok(Some(Bytes::new())));
    assert_eq!(store.get(b"a/\0\xff").await, Ok(Some("binary".into())));
    assert_eq!(store.get(b"a/absent").await, Ok(None));
    assert_eq!(
        store.commit(batch(|b| b.guard("a/empty", None).delete("a/empty"))).await,
        Err(StoreError::GuardFailed(0))
    );
}

async fn writes_apply_in_order(store: &dyn Store) {
    store.commit(batch(|b| b.put("b/1", "").put("b/2", "").put("b/4", "").put("b/5", ""))).await.unwrap();
    let second =
        batch(|b| b.put("b/3", "").delete_range(range("b/2", "b/5")).put("b/4", "again").put("b/6", "").delete("b/6"));
    store.commit(second).await.unwrap();
    assert_eq!(keys(store, "b/", "b0").await, ["b/1", "b/4", "b/5"]);
    assert_eq!(store.get(b"b/4").await, Ok(Some("again".into())));
}

async fn a_failed_guard_is_named_and_nothing_is_written(store: &dyn Store) {
    store.commit(batch(|b| b.put("c/guard", "1"))).await.unwrap();
    let guarded = |value: &'static str| {
        batch(|b| b.guard("c/none", None).guard("c/guard", Some(value.into())).put("c/guard", "2").put("c/new", ""))
    };
    assert_eq!(store.commit(guarded("0")).await, Err(StoreError::GuardFailed(1)));
    assert_eq!(keys(store, "c/", "c0").await, ["c/guard"]);
    assert_eq!(store.commit(guarded("1")).await, Ok(()));
    assert_eq!(store.commit(guarded("1")).await, Err(StoreError::GuardFailed(1)));
}

async fn of_racing_commits_with_one_guard_exactly_one_lands(store: &dyn Store) {
    let racers = (0..20u8).map(|racer| {
        store.commit(batch(|b| b.guard("d/lock", None).put("d/lock", vec![racer]).put(vec![b'd', b'0', racer], "")))
    });
    let outcomes = join_all(racers).await;
    let winners: Vec<u8> = (0..20).filter(|racer| outcomes[usize::from(*racer)].is_ok()).collect();
    assert_eq!(store.get(b"d/lock").await.unwrap().unwrap(), winners);
    assert_eq!(keys(store, "d0", "d1").await.len(), 1);
}

async fn scans_come_in_pages_that_keep_to_their_limits(store: &dyn Store) {
    let all: Vec<Bytes> = (0..50).map(|number| format!("e/{number:02}").into()).collect();
    store.commit(batch(|b| all.iter().fold(b, |b, key| b.put(key.clone(), vec![0; 10_000])))).await.unwrap();
    for (limit, most) in
        [(PageLimit::entries(7), 7), (PageLimit { entries: 100, bytes: 25_000 }, 3), (PageLimit::DEFAULT, 50)]
    {
        let pages = scan_all(store, range("e/", "e0"), limit).await;
        assert!(pages.iter().all(|page| page.entries.len() <= most));
        assert_eq!(pages.into_iter().flat_map(|page| page.entries).map(|(key, _)| key).collect::<Vec<_>>(), all);
    }
    assert_eq!(keys(store, "e/10", "e/12").await, ["e/10", "e/11"]);
    assert!(keys(store, "e/12", "e/10").await.is_empty());
}

async fn a_scan_never_sees_half_a_batch(store: &dyn Store) {
    let write = async {
        for round in 0..30u8 {
            store.commit(batch(|b| (0..50u8).fold(b, |b, key| b.put(vec![b'f', key], vec![round])))).await.unwrap();
        }
    };
    let read = async {
        while let page = store.scan(range("f", "g"), PageLimit::DEFAULT).await.unwrap()
            && page.entries.first().is_none_or(|(_, round)| round[0] < 29)
        {
            assert!(page.entries.windows(2).all(|pair| pair[0].1 == pair[1].1) && page.entries.len() % 50 == 0);
            tokio::task::yield_now().await;
        }
    };
    tokio::join!(write, read);
}

async fn the_limits_can_be_reached_and_not_passed(store: &dyn Store) {
    let sized = |key: usize, value: usize, count: u8| {
        batch(|b| (0..count).fold(b, |b, n| b.put([vec![b'g', n], vec![0; key - 2]].concat(), vec![0; value])))
    };
    assert_eq!(store.commit(sized(KEY_BYTES_MAX, VALUE_BYTES_MAX, 1)).await, Ok(()));
    assert_eq!(store.commit(sized(2, VALUE_BYTES_MAX, 89)).await, Ok(()));
    for (too_large, named) in [
        (sized(KEY_BYTES_MAX + 1, 0, 1), "key"),
        (sized(2, VALUE_BYTES_MAX + 1, 1), "value"),
        (sized(2, VALUE_BYTES_MAX, 90), "batch"),
    ] {
        assert!(matches!(store.commit(too_large).await, Err(StoreError::TooLarge { what, .. }) if what == named));
    }
    assert_eq!(keys(store, "g", "h").await.len(), 90);
}

async fn contract(store: &dyn Store) {
    an_empty_value_is_not_an_absent_one(store).await;
    writes_apply_in_order(store).await;
    a_failed_guard_is_named_and_nothing_is_written(store).await;
    of_racing_commits_with_one_guard_exactly_one_lands(store).await;
    scans_come_in_pages_that_keep_to_their_limits(store).await;
    a_scan_never_sees_half_a_batch(store).await;
    the_limits_can_be_reached_and_not_passed(store).await;
}

#[tokio::test]
async fn the_memory_store_keeps_the_contract() {
    contract(&MemoryStore::new()).await;
}

#[tokio::test]
async fn the_embedded_store_keeps_the_contract_and_its_data() {
    let folder = tempfile::tempdir().unwrap();
    let store = Arc::new(EmbeddedStore::open(folder.path()).unwrap());
    contract(&*store).await;
    let before = keys(&*store, "a", "z").await;
    assert!(matches!(EmbeddedStore::open(folder.path()), Err(OpenError::Locked(_))));
    drop(store);
    assert_eq!(keys(&EmbeddedStore::open(folder.path()).unwrap(), "a", "z").await, before);
}

/// The only test that uses the client library in this process, which can start it once.
#[cfg(feature = "fdb")]
#[tokio::test]
async fn foundationdb_keeps_the_contract_under_its_prefix_and_times_out() {
    let mut server = triq_tests::FdbServer::start();
    let network = FdbNetwork::start().unwrap();
    let [store, neighbour] =
        ["triq", "triq2"].map(|prefix| FdbStore::open(&network, &server.cluster_file(), prefix).unwrap());
    triq_tests::eventually(true, async || store.commit(batch(|b| b.put("up", ""))).await.is_ok()).await;
    contract(&store).await;
    assert!(keys(&neighbour, "\0", "z").await.is_empty());
    server.kill();
    assert!(matches!(store.get(b"up").await, Err(StoreError::Unavailable(_))));
    assert!(store.commit(batch(|b| b.put("down", ""))).await.unwrap_err().is_passing());
}
