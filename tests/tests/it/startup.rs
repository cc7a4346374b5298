//! Starting, refusing to start, and stopping.

use std::process::Command;

use rustix::process::Signal;

use crate::triq;

fn one_line(log: &str) -> &str {
    assert_eq!(log.lines().count(), 1, "{log}");
    log.trim_end()
}

#[test]
fn help_and_version_answer() {
    let run = |flag| {
        String::from_utf8(Command::new(env!("CARGO_BIN_EXE_triq-under-test")).arg(flag).output().unwrap().stdout)
            .unwrap()
    };
    assert_eq!(run("--version"), format!("triq {}\n", env!("CARGO_PKG_VERSION")));
    let help = run("--help");
    for expected in
        ["--data-dir", "--fdb-cluster-file", "127.0.0.1:1883", "127.0.0.1:6379", "127.0.0.1:5672", "127.0.0.1:15672"]
    {
        assert!(help.contains(expected), "{expected} is not in:\n{help}");
    }
}

#[test]
fn a_listener_may_repeat_or_be_off() {
    let triq = triq().arguments(&["--mqtt", "off", "--resp", "127.0.0.1:0", "--resp", "127.0.0.1:0"]).start();
    let log = triq.log();
    assert_eq!((log.matches("listening for mqtt").count(), log.matches("listening for resp").count()), (0, 2));
}

#[test]
fn a_port_in_use_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let log = triq().arguments(&["--amqp", &address]).refusal();
    assert!(
        one_line(&log).starts_with(&format!("triq: cannot listen on {address} (--amqp): Address already in use")),
        "{log}"
    );
}

#[test]
fn a_data_folder_that_another_triq_holds_is_named() {
    let first = triq().start();
    let folder = first.data_dir().display().to_string();
    let log = triq().arguments(&["--data-dir", &folder]).refusal();
    assert_eq!(one_line(&log), format!("triq: the data folder {folder} is in use by another triq"));
}

#[test]
fn a_data_folder_that_cannot_be_written_is_named() {
    // Permissions would not stop root, but nobody can make a folder inside a file.
    let file = tempfile::NamedTempFile::new().unwrap();
    let folder = file.path().join("data").display().to_string();
    let log = triq().arguments(&["--data-dir", &folder]).refusal();
    assert!(
        one_line(&log).starts_with(&format!("triq: cannot use the data folder {folder}: Not a directory")),
        "{log}"
    );
}

#[test]
fn an_open_listener_beyond_loopback_is_refused() {
    let log = triq().arguments(&["--resp", "0.0.0.0:0"]).refusal();
    let last = log.lines().last().unwrap();
    assert!(
        last.starts_with("triq: --resp 0.0.0.0:0 is not on loopback") && last.contains("--allow-anonymous"),
        "{log}"
    );
    assert!(!log.contains("ready"), "{log}");
}

#[cfg(not(feature = "fdb"))]
#[test]
fn a_build_without_foundationdb_says_how_to_get_one() {
    let log = triq().arguments(&["--fdb-cluster-file", "fdb.cluster", "--cluster", "127.0.0.1:0"]).refusal();
    assert!(one_line(&log).contains("--features fdb"), "{log}");
}

#[test]
fn both_signals_stop_it_cleanly() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut triq = triq().start();
        triq.signal(signal);
        assert!(triq.wait_for_exit().success(), "{}", triq.log());
        triq.restart();
    }
}

#[test]
fn a_file_is_included_with_or_without_quotes() {
    let folder = tempfile::tempdir().unwrap();
    let files = [
        ("a.conf", "include b.conf # more\nmqtt { include \"c.conf\" }"),
        ("b.conf", "mq.max_queue_count = 77"),
        ("c.conf", "max_inflight = 55"),
    ];
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let triq = triq().arguments(&["--config", folder.path().join("a.conf").to_str().unwrap()]).start();
    let setting = |path: &str, key: &str| triq.json("GET", &format!("/api/v5/{path}"), None).1[key].clone();
    assert_eq!([setting("queues/config", "max_queue_count"), setting("configs/mqtt", "max_inflight")], [77, 55]);
}
