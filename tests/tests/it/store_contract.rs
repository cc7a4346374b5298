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

async fn of_commits_at_the_same_time_each_gets_its_own_outcome(store: &dyn Store) {
    let key = |number: u8| Bytes::from(vec![b'j', number]);
    let expected = |number: u8| number.is_multiple_of(3).then(|| "never".into());
    let commits =
        (0..200).map(|n| store.commit(batch(|b| b.guard("k", None).guard(key(n), expected(n)).put(key(n), ""))));
    for (number, outcome) in (0..).zip(join_all(commits).await) {
        assert_eq!(outcome, expected(number).map_or(Ok(()), |_| Err(StoreError::GuardFailed(1))));
    }
    assert_eq!(keys(store, "j", "k").await, (0..200).filter(|n| expected(*n).is_none()).map(key).collect::<Vec<_>>());
}

async fn an_unsynced_commit_is_guarded_and_read_like_any_other(store: &dyn Store) {
    let claim = || store.commit_unsynced(batch(|b| b.guard("l", None).put("l", "")));
    assert_eq!((claim().await, claim().await), (Ok(()), Err(StoreError::GuardFailed(0))));
    assert_eq!(store.get(b"l").await, Ok(Some(Bytes::new())));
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

async fn a_backward_scan_gives_the_same_entries_highest_first(store: &dyn Store) {
    let all: Vec<Bytes> = (0..150).map(|number| format!("h/{number:03}").into()).collect();
    store.commit(batch(|b| all.iter().fold(b, |b, key| b.put(key.clone(), vec![0; 10_000])))).await.unwrap();
    for (limit, most) in [(PageLimit::entries(70), 70), (PageLimit { entries: 100, bytes: 255_000 }, 26)] {
        let (mut rest, mut found) = (Some(range("h/001", "h/149")), Vec::new());
        while let Some(range) = rest {
            let page = store.scan_back(range.clone(), limit).await.unwrap();
            assert!(page.entries.len() <= most);
            rest = page.resume_before().map(|end| range.start..end);
            found.extend(page.entries.into_iter().map(|(key, _)| key));
        }
        found.reverse();
        assert_eq!(found, all[1..149]);
    }
    assert!(store.scan_back(range("h/012", "h/010"), PageLimit::DEFAULT).await.unwrap().entries.is_empty());
}

/// With so many writes, most of a batch's size is what FoundationDB adds to each.
async fn a_batch_of_tiny_writes_is_written_or_refused_for_good(store: &dyn Store) {
    let key = |number: usize| Bytes::from(format!("i/{number:06}"));
    let kinds: [&dyn Fn(usize) -> Write; 3] =
        [&|n| Write::Put(key(2 * n), Bytes::new()), &|n| Write::Delete(key(2 * n)), &|n| {
            Write::DeleteRange(key(2 * n)..key(2 * n + 1))
        }];
    for write in kinds {
        let of = |count| Batch { guards: Vec::new(), writes: (0..count).map(write).collect() };
        assert_eq!(store.commit(of(store.batch_bytes_max() / write(0).bytes())).await, Ok(()));
        // The second is over FoundationDB's limit with any prefix, though its keys and values are a tenth of that.
        for count in [BATCH_BYTES_MAX / write(0).bytes() + 1, 110_000] {
            assert!(matches!(store.commit(of(count)).await, Err(StoreError::TooLarge { what: "batch", .. })));
        }
    }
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
    of_commits_at_the_same_time_each_gets_its_own_outcome(store).await;
    an_unsynced_commit_is_guarded_and_read_like_any_other(store).await;
    scans_come_in_pages_that_keep_to_their_limits(store).await;
    a_scan_never_sees_half_a_batch(store).await;
    the_limits_can_be_reached_and_not_passed(store).await;
    a_backward_scan_gives_the_same_entries_highest_first(store).await;
    a_batch_of_tiny_writes_is_written_or_refused_for_good(store).await;
}

#[tokio::test]
async fn the_memory_store_keeps_the_contract() {
    contract(&MemoryStore::new()).await;
}

#[tokio::test]
async fn a_store_that_only_scans_forwards_can_be_scanned_backwards() {
    struct Forwards(MemoryStore);
    #[async_trait::async_trait]
    impl Store for Forwards {
        async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
            self.0.get(key).await
        }
        async fn scan(&self, range: std::ops::Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
            self.0.scan(range, limit).await
        }
        async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
            self.0.commit(batch).await
        }
    }
    a_backward_scan_gives_the_same_entries_highest_first(&Forwards(MemoryStore::new())).await;
}

#[tokio::test]
async fn the_memory_store_takes_a_lower_limit_and_counts_what_it_refuses() {
    let store = MemoryStore::new();
    store.set_batch_bytes_max(1000);
    let [small, large] = [100, 1000].map(|bytes| batch(|b| b.put("key", vec![0; bytes])));
    let bytes = large.bytes();
    assert_eq!(store.commit(large).await, Err(StoreError::TooLarge { what: "batch", bytes, limit: 1000 }));
    assert_eq!(store.commit(small).await, Ok(()));
    assert_eq!((store.batch_bytes_max(), store.largest_batch_bytes(), store.batches_refused()), (1000, bytes, 1));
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
    // The longest prefix that every store allows for, and the longest that there can be.
    let [store, neighbour] = ["p".repeat(16), "p".repeat(64)]
        .map(|prefix| FdbStore::open(&network, &server.cluster_file(), &prefix).unwrap());
    triq_tests::eventually(true, async || store.commit(batch(|b| b.put("up", ""))).await.is_ok()).await;
    contract(&store).await;
    // Two clients of one prefix share no transactions, so only the cluster's conflict check keeps them apart.
    let rival = FdbStore::open(&network, &server.cluster_file(), &"p".repeat(16)).unwrap();
    let claim = |number: u8| batch(|b| b.guard(vec![b'm', number], None).put(vec![b'm', number], ""));
    let outcomes = join_all((0..100).flat_map(|number| [&store, &rival].map(|it| it.commit(claim(number))))).await;
    assert!(outcomes.chunks(2).all(|pair| pair.contains(&Ok(())) && pair.contains(&Err(StoreError::GuardFailed(0)))));
    assert!(keys(&neighbour, "\0", "z").await.is_empty());
    a_batch_of_tiny_writes_is_written_or_refused_for_good(&neighbour).await;
    server.kill();
    assert!(matches!(store.get(b"up").await, Err(StoreError::Unavailable(_))));
    assert!(store.commit(batch(|b| b.put("down", ""))).await.unwrap_err().is_passing());
}
