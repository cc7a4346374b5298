//! Faults on the real binary and the embedded store.

use std::path::{Path, PathBuf};

use triq_tests::Triq;

use crate::clients::{PROTOCOLS, Via, command, drain, send};
use crate::traffic::{Traffic, assert_each_stored_once};
use crate::triq;

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// Changes the stored bytes from where a text is, in the one file that has it.
fn edit_stored(triq: &Triq, text: &str, edit: impl FnOnce(&mut Vec<u8>, usize)) {
    let find = |bytes: &[u8]| bytes.windows(text.len()).position(|window| window == text.as_bytes());
    let mut stored = files(&triq.data_dir()).into_iter().map(|path| (std::fs::read(&path).unwrap(), path));
    let (place, mut bytes, path) = stored.find_map(|(bytes, path)| Some((find(&bytes)?, bytes, path))).unwrap();
    edit(&mut bytes, place);
    std::fs::write(path, bytes).unwrap();
}

async fn with_messages(bodies: &[&str]) -> Triq {
    let mut triq = triq().start();
    command::<()>(&triq, "MQ CREATE q").await;
    for body in bodies {
        command::<()>(&triq, &format!("MQ PUSH q payload {body}")).await;
    }
    triq.kill();
    triq
}

/// `TRIQ_KILL_ROUNDS` sets how many.
#[tokio::test(flavor = "multi_thread")]
async fn kill_9_under_load_from_every_protocol_loses_nothing() {
    let rounds: usize = std::env::var("TRIQ_KILL_ROUNDS").map_or(8, |rounds| rounds.parse().unwrap());
    let mut triq = triq().start();
    command::<()>(&triq, "MQ CREATE load").await;
    let traffic = Traffic::start("load", vec![*triq]);
    for round in 0..rounds {
        traffic.wait_for_more(60 + round % 7 * 40).await;
        triq.restart();
        traffic.set_nodes(vec![*triq]);
    }
    let confirmed = traffic.stop().await;
    println!("{} messages were confirmed in {rounds} rounds", confirmed.len());
    assert_each_stored_once(&confirmed, &drain(&triq, "load").await);
}

#[tokio::test]
async fn a_torn_last_write_is_dropped_and_all_before_it_is_kept() {
    for zeroed in [false, true] {
        let mut triq = with_messages(&["first", "second", "torn-in-two"]).await;
        edit_stored(
            &triq,
            "in-two",
            |bytes, place| if zeroed { bytes[place..].fill(0) } else { bytes.truncate(place) },
        );
        // A write that is torn was never confirmed, so the count of confirmed ones stops before it.
        let watermark = triq.data_dir().join("watermark");
        let confirmed = u64::from_be_bytes(std::fs::read(&watermark).unwrap().try_into().unwrap());
        std::fs::write(watermark, (confirmed - 1).to_be_bytes()).unwrap();
        triq.restart();
        command::<()>(&triq, "MQ PUSH q payload after").await;
        triq.restart();
        assert_eq!(drain(&triq, "q").await, ["first", "second", "after"]);
    }
}

#[tokio::test]
async fn damage_in_the_middle_is_refused_by_name() {
    // A changed body, and a stretch that the disk has lost whole.
    for lost in [0, 200] {
        let broken = with_messages(&["first", "damaged", "third", "fourth", "fifth"]).await;
        edit_stored(&broken, "damaged", |bytes, place| bytes[place - lost..=place + lost].fill(0));
        let folder = broken.data_dir().display().to_string();
        for _ in 0..2 {
            let log = triq().arguments(&["--data-dir", &folder]).refusal();
            assert!(log.contains(&folder) && log.contains("damaged"), "{log}");
        }
    }
}

/// These watch and disturb the system calls with `strace`.
mod traced {
    use std::process::{Child, Command};

    use triq_tests::eventually;

    use super::*;

    async fn attach(triq: &Triq, arguments: &[&str], output: &Path) -> Child {
        let mut strace = Command::new("strace");
        let child = strace
            .args(["-f", "-qq", "-s", "4096", "-p", &triq.pid().to_string(), "-o"])
            .arg(output)
            .args(arguments)
            .spawn();
        let threads = || std::fs::read_dir(format!("/proc/{}/task", triq.pid())).unwrap().flatten();
        let is_untraced = |thread: std::fs::DirEntry| {
            std::fs::read_to_string(thread.path().join("status")).is_ok_and(|status| status.contains("TracerPid:\t0"))
        };
        eventually(false, async || threads().any(is_untraced)).await;
        child.expect("strace is not on PATH")
    }

    #[tokio::test]
    #[ignore = "needs strace"]
    async fn no_confirmation_leaves_before_its_fsync() {
        let (mut triq, trace) = (triq().start(), tempfile::NamedTempFile::new().unwrap());
        command::<()>(&triq, "MQ CREATE q").await;
        // The delay gives a confirmation that does not wait every chance to get ahead.
        let arguments = ["-e", "trace=write,sendto,fdatasync,fsync", "-e", "inject=fdatasync,fsync:delay_enter=100000"];
        let mut strace = attach(&triq, &arguments, trace.path()).await;
        for via in PROTOCOLS {
            send(via, &triq, "q", &[format!("marker-{via:?}").into()], "").await.unwrap();
        }
        triq.kill();
        strace.wait().unwrap();

        let trace = std::fs::read_to_string(trace.path()).unwrap();
        // A PUBACK for packet 1, an id, and a basic.ack, as strace prints them.
        for (via, confirmation) in PROTOCOLS.into_iter().zip([r#""@\2\0\1"#, r#"-0\r\n""#, r"\0<\0P"]) {
            let line = |what: &dyn Fn(&str) -> bool, from| {
                from + trace.lines().skip(from).position(what).unwrap_or_else(|| panic!("{trace}"))
            };
            let written = line(&|line| line.contains(&format!("marker-{via:?}")), 0);
            let synced = line(&|line| line.contains("sync") && line.contains("= 0"), written);
            assert!(
                synced < line(&|line| line.contains("sendto") && line.contains(confirmation), 0),
                "{via:?}: {trace}"
            );
        }
    }

    #[tokio::test]
    #[ignore = "needs strace"]
    async fn after_a_failed_fsync_or_write_nothing_is_confirmed_and_nothing_confirmed_is_lost() {
        for (fault, cause) in [
            ("inject=fdatasync:error=EIO:when=1", "Input/output error"),
            ("inject=write:error=ENOSPC", "No space left"),
        ] {
            let (mut triq, trace) = (with_messages(&["safe"]).await, tempfile::NamedTempFile::new().unwrap());
            triq.restart();
            command::<()>(&triq, "MQ PEEK q").await;
            let journal = files(&triq.data_dir())
                .into_iter()
                .find(|path| path.extension().is_some_and(|end| end == "jnl"))
                .unwrap();
            let mut strace = attach(&triq, &["-P", journal.to_str().unwrap(), "-e", fault], trace.path()).await;
            for _ in 0..2 {
                assert!(send(Via::Resp, &triq, "q", &[b"unconfirmed".into()], "").await.is_err());
            }
            assert!(!triq.wait_for_exit().success() && triq.log().contains(cause), "{}", triq.log());
            strace.wait().unwrap();
            triq.restart();
            assert_eq!(drain(&triq, "q").await[0], "safe");
        }
    }
}
