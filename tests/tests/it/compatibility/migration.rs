//! The sessions of format 1 come through whole, wherever their migration is cut short.

use std::ops::Range;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::time::Duration;

use triq_core::Broker;
use triq_core::testing::{kinds_of_key, retired_record_kinds, use_few_shards};
use triq_storage::{Batch, MemoryStore, Page, StoreError};

use super::*;

/// Makes a number of commits, and then hangs as a killed process would.
struct Doomed {
    store: Arc<MemoryStore>,
    commits_left: AtomicIsize,
}

#[async_trait::async_trait]
impl Store for Doomed {
    async fn get(&self, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.store.get(key).await
    }

    async fn scan(&self, range: Range<Bytes>, limit: PageLimit) -> Result<Page, StoreError> {
        self.store.scan(range, limit).await
    }

    async fn commit(&self, batch: Batch) -> Result<(), StoreError> {
        if self.commits_left.fetch_sub(1, Ordering::Relaxed) <= 0 {
            std::future::pending::<()>().await;
        }
        self.store.commit(batch).await
    }
}

async fn connect(broker: &Broker, hello: mqtt::Hello) -> Mqtt {
    let (near, far) = tokio::io::duplex(64 << 10);
    tokio::spawn(triq_mqtt::serve(far, ([127, 0, 0, 1], 1).into(), broker.clone()));
    hello.over(Mqtt::new(near)).await
}

async fn check(broker: &Broker, clock: &Clock) {
    assert_eq!(broker.mqtt_sessions().count(DEFAULT_VHOST).await, Ok(3));
    let mut stranger = connect(broker, mqtt::clean("")).await;
    assert_eq!(stranger.subscribe("$exclusive/lock", 1).await, 0x97);
    stranger.publish(message("commands", "afterwards", 1)).await;
    assert_eq!(connect(broker, persistent("member")).await.bodies(1).await, ["for the group"]);

    let mut device = connect(broker, persistent("device")).await;
    let resent = device.next().await;
    assert_eq!((resent.dup, resent.pkid, &resent.payload[..]), (true, 1, &b"in flight"[..]));
    assert_eq!(device.bodies(1).await, ["afterwards"]);
    device.send(Packet::Publish(Publish { pkid: 700, dup: true, ..message("$queue/once", "once", 2) })).await;
    device.expect(PUBREC, 700).await;

    let ready = async |queue| {
        tokio::time::sleep(Duration::from_secs(70)).await;
        broker.queues().inspect(broker.queues().get(DEFAULT_VHOST, queue).unwrap().id).await.unwrap().ready.count
    };
    assert_eq!((ready("once").await, ready("wills").await), (1, 0));
    clock.step(2 * HOUR_MS);
    assert_eq!(ready("wills").await, 1);
}

#[tokio::test(start_paused = true)]
async fn sessions_of_format_1_come_through_a_migration_that_is_killed_after_any_commit() {
    let mut entries = entries_of(&copy_of(&fixtures_folder().join("format-1"))).await;
    // With the users, nobody could connect.
    entries.retain(|(key, _)| kinds_of_key(key).last().is_none_or(|kind| kind != "D 70"));
    for commits in 0.. {
        let (store, clock) = (Arc::new(MemoryStore::default()), Clock::virtual_from(WRITTEN_AT));
        let mut batch = Batch::default();
        entries.iter().for_each(|(key, value)| _ = batch.put(key.clone(), value.clone()));
        store.commit(batch).await.unwrap();
        use_few_shards(&*store, 2).await;
        let start = |store| Broker::start(BrokerOptions { clock: clock.clone(), ..BrokerOptions::new(store) });

        let doomed = Arc::new(Doomed { store: store.clone(), commits_left: AtomicIsize::new(commits) });
        let first = tokio::time::timeout(Duration::from_secs(3), start(doomed)).await;
        let has_finished = first.map(|broker| broker.unwrap().halt()).is_ok();
        let broker = start(store.clone()).await.unwrap();

        let (retired, stored) = (retired_record_kinds(), store.entries());
        assert_eq!(stored.iter().flat_map(|(key, _)| kinds_of_key(key)).find(|kind| retired.contains(kind)), None);
        assert!(broker.definitions().all_queues().all(|queue| !queue.name.starts_with("$session/")));
        check(&broker, &clock).await;
        broker.halt();
        if has_finished {
            return assert!(commits > 15, "{commits}");
        }
    }
}

#[cfg(feature = "fdb")]
#[tokio::test(flavor = "multi_thread")]
async fn two_nodes_migrate_format_1_on_foundationdb() {
    let server = triq_tests::FdbServer::start();
    let escaped = |bytes: &[u8]| -> String {
        let escape = |byte: &u8| match byte.is_ascii_alphanumeric() {
            true => char::from(*byte).to_string(),
            false => format!("\\x{byte:02x}"),
        };
        bytes.iter().map(escape).collect()
    };
    // Through `fdbcli`, since a process can start FoundationDB's client only once, and another test does.
    for some in entries_of(&copy_of(&fixtures_folder().join("format-1"))).await.chunks(40) {
        let set = |(key, value): &(Bytes, Bytes)| format!("set triq\\xff{} \"{}\"; ", escaped(key), escaped(value));
        let commands = format!("writemode on; begin; {}commit", some.iter().map(set).collect::<String>());
        let mut fdbcli = std::process::Command::new("fdbcli");
        let output = fdbcli.arg("-C").arg(server.cluster_file()).args(["--exec", &commands]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let start = || server.node(triq()).start();
    let nodes = std::thread::scope(|scope| [scope.spawn(start), scope.spawn(start)].map(|it| it.join().unwrap()));
    check_and_remove_users(&nodes[0]);
    check_messages(&nodes[0]).await;
    check_sessions(&nodes[1]).await;
}
