//! `triq backup` and `triq restore`.

use std::collections::BTreeSet;
use std::io::Cursor;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use serde_json::json;
use triq_core::{Broker, BrokerOptions, CheckedBackup, RestoreError};
use triq_storage::{Fault, MemoryStore};
use triq_tests::{Endpoints, eventually};

use crate::access::Login;
use crate::clients::{Via, command, drain, send};
use crate::mqtt::{Mqtt, message, persistent};
use crate::triq;

/// Standard error, if it fails.
pub(crate) fn run(arguments: &[&str]) -> Result<(), String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_triq-under-test"));
    let output = command.args(arguments).env("TRIQ_PASSWORD", "not used").output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8(output.stderr).unwrap())
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// A backup of a node with users, a stream, a session and a large message, taken while numbers were being pushed.
pub(crate) struct Taken {
    pub file: PathBuf,
    confirmed_before: usize,
    _folder: tempfile::TempDir,
}

impl Taken {
    pub(crate) async fn under_load() -> Self {
        let (node, folder) = (triq().start(), tempfile::tempdir().unwrap());
        for line in ["MQ CREATE load", "MQ CREATE large"] {
            command::<()>(&node, line).await;
        }
        let stream = json!({"durable": true, "arguments": {"x-queue-type": "stream"}});
        assert_eq!(node.request("PUT", "/api/queues/%2F/log", Some(&stream)).0, 201);
        command::<()>(&node, "XGROUP CREATE log group 0").await;
        send(Via::Resp, &node, "log", &["done", "waiting"].map(Vec::from), "").await.unwrap();
        let (id, _): (String, redis::Value) = command::<Vec<_>>(&node, "MQ POP log::group").await.remove(0);
        command::<()>(&node, &format!("MQ ACK log::group {id}")).await;
        send(Via::Resp, &node, "large", &[vec![b'x'; 3 << 20]], "").await.unwrap();
        let mut device = persistent("device").to(&node).await;
        device.subscribe("commands", 1).await;
        device.disconnect().await;
        Mqtt::connect(&node).await.publish(message("commands", "while away", 1)).await;
        let (admin, password) = (Login::admin(&node), folder.path().join("password"));
        admin.add("watcher", "viewer", json!({"configure": "", "write": "", "read": "", "peek": "^log$"}));
        std::fs::write(&password, &admin.password).unwrap();

        let (confirmed, is_over, file) = (AtomicUsize::new(0), AtomicBool::new(false), folder.path().join("backup"));
        let load = async {
            let mut connection = admin.redis().await.unwrap();
            while !is_over.load(SeqCst) {
                let (mut pushes, first) = (redis::pipe(), confirmed.load(SeqCst));
                (first..first + 50).for_each(|number| _ = pushes.cmd("MQ").arg(("PUSH", "load", "payload", number)));
                pushes.query_async::<Vec<String>>(&mut connection).await.unwrap();
                confirmed.fetch_add(50, SeqCst);
            }
        };
        let backup = async {
            eventually(true, async || confirmed.load(SeqCst) >= 500).await;
            let (confirmed_before, url, file) = (confirmed.load(SeqCst), node.http.to_string(), file.clone());
            let name = admin.name.clone();
            let take = move || {
                run(&["backup", text(&file), "--url", &url, "--user", &name, "--password-file", text(&password)])
            };
            tokio::task::spawn_blocking(take).await.unwrap().unwrap();
            is_over.store(true, SeqCst);
            confirmed_before
        };
        Self { confirmed_before: tokio::join!(load, backup).1, file, _folder: folder }
    }

    /// It deletes the users, so that the clients which check the rest need no sign-in.
    pub(crate) async fn assert_is_in(&self, node: &Endpoints) {
        let (admin, watcher) = (Login::new(node, "root"), Login::new(node, "watcher"));
        let peek = |path: &str| watcher.http("GET", &format!("/api/v5/{path}/messages"), json!(null)).0;
        assert_eq!((peek("stream/log"), peek("queue/load")), (200, 403));
        for user in [&watcher, &admin] {
            admin.must("DELETE", &format!("/api/users/{}", user.name), json!(null));
        }
        let numbers: Vec<usize> = drain(node, "load").await.iter().map(|body| body.parse().unwrap()).collect();
        assert!(numbers.len() >= self.confirmed_before && numbers.iter().copied().eq(0..numbers.len()));
        assert_eq!(drain(node, "large").await[0].len(), 3 << 20);
        assert_eq!((drain(node, "log::group").await, command(node, "XLEN log").await), (vec!["waiting".into()], 2));
        assert_eq!(persistent("device").to(node).await.bodies(1).await, ["while away"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_under_load_restores_into_an_empty_folder_and_no_other() {
    let (taken, folder) = (Taken::under_load().await, tempfile::tempdir().unwrap());
    assert_eq!(taken.file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let restore = ["restore", text(&taken.file), "--data-dir", text(folder.path())];
    run(&restore).unwrap();
    assert!(run(&restore).unwrap_err().contains("the store is not empty"));
    taken.assert_is_in(&triq().arguments(&restore[2..]).start()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_administrator_takes_one_and_it_has_the_users() {
    let (node, folder) = (triq().start(), tempfile::tempdir().unwrap());
    let admin = Login::admin(&node);
    admin.add("watcher", "viewer", json!({"configure": ".*", "write": ".*", "read": ".*"}));
    assert_eq!(Login::new(&node, "watcher").http("GET", "/api/v5/backup", json!(null)).0, 403);
    let (file, data, url) = (folder.path().join("backup"), folder.path().join("data"), node.http.to_string());
    assert!(run(&["backup", text(&file), "--url", &url]).unwrap_err().contains("sign-in"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);

    let password = folder.path().join("password");
    std::fs::write(&password, &admin.password).unwrap();
    run(&["backup", text(&file), "--url", &url, "--user", &admin.name, "--password-file", text(&password)]).unwrap();
    run(&["restore", text(&file), "--data-dir", text(&data)]).unwrap();
    let restored = triq().arguments(&["--data-dir", text(&data)]).start();
    assert_eq!(Login::new(&restored, "watcher").must("GET", "/api/whoami", json!(null))["role"], "viewer");
}

/// With its store, whose entries are those of the backup.
async fn small_backup() -> (Vec<u8>, std::sync::Arc<MemoryStore>) {
    let store = std::sync::Arc::new(MemoryStore::new());
    let broker = Broker::start(BrokerOptions::new(store.clone())).await.unwrap();
    broker.halt();
    let (mut backup, mut file) = (broker.backup().unwrap().unwrap(), Vec::new());
    while let Some(part) = backup.next_part().await.unwrap() {
        file.extend(part);
    }
    (file, store)
}

#[tokio::test]
async fn a_file_that_is_cut_damaged_or_longer_is_refused_before_anything_changes() {
    let (file, _) = small_backup().await;
    let refusal = |bytes: &[u8]| CheckedBackup::check(Cursor::new(bytes)).err().expect("it was accepted").to_string();
    let mut refusals = BTreeSet::from([refusal(&[&file[..], b"\n"].concat())]);
    for place in 0..file.len() {
        let mut damaged = file.clone();
        damaged[place] ^= 0x10;
        refusals.extend([refusal(&file[..place]), refusal(&damaged)]);
    }
    assert_eq!(Vec::from_iter(refusals), ["it is cut short", "it is damaged", "it is not a backup of triq"]);

    let folder = tempfile::tempdir().unwrap();
    let (cut, data) = (folder.path().join("cut"), folder.path().join("data"));
    std::fs::write(&cut, &file[..file.len() - 1]).unwrap();
    assert!(run(&["restore", text(&cut), "--data-dir", text(&data)]).unwrap_err().ends_with("cut: it is cut short\n"));
    assert!(!data.exists());
}

#[tokio::test(start_paused = true)]
async fn a_restore_outlasts_faults_and_no_node_starts_on_one_that_was_broken_off() {
    let ((file, source), store) = (small_backup().await, std::sync::Arc::new(MemoryStore::new()));
    let backup = || CheckedBackup::check(Cursor::new(&file)).unwrap();
    let broken_off = backup().restore(&*store, |_, _| store.set_available(false)).await;
    assert!(matches!(broken_off, Err(RestoreError::Store(_))), "{broken_off:?}");
    store.set_available(true);
    let refusal = Broker::start(BrokerOptions::new(store.clone())).await.err().unwrap();
    assert!(refusal.to_string().contains("run `triq restore` again"), "{refusal}");

    [Fault::UnknownLanded, Fault::Unavailable, Fault::UnknownLate, Fault::UnknownLost, Fault::UnknownLanded]
        .into_iter()
        .for_each(|it| store.inject(it));
    let mut progress = (0, 0);
    backup().restore(&*store, |done, all| progress = (done, all)).await.unwrap();
    assert!(progress.0 == progress.1 && progress.1 > file.len() as u64 / 2, "{progress:?}");
    assert_eq!(store.entries(), source.entries());
}
