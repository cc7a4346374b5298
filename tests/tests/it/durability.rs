//! Faults on the real binary and the embedded store.

use std::path::{Path, PathBuf};

use triq_tests::Triq;

use crate::clients::{PROTOCOLS, Via, command, drain, redis, send};
use crate::mixed_load::MixedLoad;
use crate::traffic::{Traffic, assert_each_stored_once};
use crate::triq;

pub(crate) fn files(folder: &Path) -> Vec<PathBuf> {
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
    let mixed = MixedLoad::start(vec![*triq]).await;
    for round in 0..rounds {
        tokio::join!(traffic.wait_for_more(60 + round % 7 * 40), mixed.wait_for_more());
        triq.restart();
        traffic.set_nodes(vec![*triq]);
        mixed.set_nodes(vec![*triq]);
    }
    let confirmed = traffic.stop().await;
    println!("{} messages were confirmed in {rounds} rounds", confirmed.len());
    mixed.stop_and_check(&triq).await;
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
        let (folder, journal) = (broken.data_dir().display().to_string(), broken.data_dir().join("0.jnl"));
        let before = std::fs::read(&journal).unwrap();
        let log = triq().arguments(&["--data-dir", &folder]).refusal();
        assert!(log.contains(&format!("{} is damaged", journal.display())), "{log}");
        assert!(std::fs::read(&journal).unwrap() == before, "the journal was cut");
    }
}

/// Moves what is in the journal to a table and a blob file, as 16 MiB of writes would.
pub(crate) fn flush_to_tables(folder: &Path) {
    let database = fjall::Database::builder(folder).open().unwrap();
    database.keyspace("triq", Default::default).unwrap().rotate_memtable_and_wait().unwrap();
}

#[tokio::test]
async fn a_damaged_table_or_blob_file_is_named_and_never_served() {
    // A value of more than 1 KiB goes to a blob file.
    for (kind, padding) in [("tables", 0), ("blobs", 2000)] {
        let stopped = with_messages(&["first", &format!("damaged{}", "x".repeat(padding))]).await;
        flush_to_tables(&stopped.data_dir());
        let file = files(&stopped.data_dir().join("keyspaces/1").join(kind)).remove(0);
        let mut bytes = std::fs::read(&file).unwrap();
        let place = bytes.windows(7).position(|window| window == b"damaged").unwrap();
        bytes[place] = b'D';
        std::fs::write(&file, bytes).unwrap();

        let launch = triq().arguments(&["--data-dir", stopped.data_dir().to_str().unwrap()]);
        // The same block of the table has what start-up reads. The blob file is first read for the message.
        let log = if kind == "tables" {
            launch.refusal()
        } else {
            let mut triq = launch.start();
            let mut connection = redis(&triq).await.unwrap();
            let popped = redis::cmd("MQ").arg(&["POP", "q", "COUNT", "2"]).exec_async(&mut connection).await;
            assert!(popped.is_err() && !triq.wait_for_exit().success());
            triq.log()
        };
        assert!(log.contains(&format!("{} is damaged", file.display())), "{log}");
    }
}

/// These run on a small file system of their own.
mod full_disk {
    use std::io::Write;
    use std::process::Command;

    use triq_tests::{Launch, eventually, in_time};

    use super::*;

    struct Disk(tempfile::TempDir);

    impl Disk {
        fn mount() -> Self {
            Self::of_size("size=16m")
        }

        fn of_size(option: &str) -> Self {
            let folder = tempfile::tempdir().unwrap();
            let mounted = Command::new("mount").args(["-t", "tmpfs", "-o", option, "triq"]).arg(folder.path()).status();
            assert!(mounted.unwrap().success(), "cannot mount a tmpfs");
            Self(folder)
        }

        fn triq(&self, floor: &str) -> Launch {
            let folder = self.0.path().join("data");
            triq().env("TRIQ_LIMITS__FREE_DISK", floor).arguments(&["--data-dir", folder.to_str().unwrap()])
        }

        fn fill_but_for(&self, bytes: u64) {
            let filler = self.0.path().join("filler");
            let mut filler = std::fs::File::options().append(true).create(true).open(filler).unwrap();
            let free = rustix::fs::statvfs(self.0.path()).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
            match free.checked_sub(bytes) {
                // The broker may take some of the room first.
                Some(excess) => drop(filler.write_all(&vec![1; excess as usize])),
                None => filler.set_len(filler.metadata().unwrap().len() + free - bytes).unwrap(),
            }
        }

        fn make_room(&self) {
            std::fs::remove_file(self.0.path().join("filler")).unwrap();
        }
    }

    impl Drop for Disk {
        fn drop(&mut self) {
            let _ = Command::new("umount").arg("--lazy").arg(self.0.path()).status();
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the right to mount"]
    async fn below_the_floor_publishers_wait_and_consumers_go_on_until_there_is_room() {
        let disk = Disk::mount();
        let triq = disk.triq("4MB").start();
        command::<()>(&triq, "MQ CREATE load").await;
        let traffic = Traffic::start("load", vec![*triq]);
        traffic.wait_for_more(200).await;

        disk.fill_but_for(3 << 20);

        eventually(Some(1.0), async || triq.metric("triq_alarm{resource=\"disk\"}")).await;
        // It only ends once the publishers have stopped.
        let mut stored = Vec::new();
        in_time(async {
            while let some = drain(&triq, "load").await
                && !some.is_empty()
            {
                stored.extend(some);
                tokio::time::sleep(std::time::Duration::from_millis(300)).await;
            }
        })
        .await;
        disk.make_room();
        traffic.wait_for_more(200).await;
        let confirmed = traffic.stop().await;
        assert_each_stored_once(&confirmed, &[stored, drain(&triq, "load").await].concat());
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the right to mount"]
    async fn a_store_with_no_room_for_a_copy_of_its_tables_goes_on_and_frees_them_once_they_are_deleted() {
        use triq_storage::{Batch, EmbeddedStore, Store};
        const MIB: u64 = 1 << 20;
        let disk = Disk::of_size("size=600m");
        let open = || EmbeddedStore::open(&disk.0.path().join("data")).unwrap();
        // Small values stay in the tables, and with many queues every table spans all keys.
        let key = |number: u32| [&[(number % 200) as u8][..], &number.to_be_bytes()].concat();
        let store = open();
        for first in (0..170_000).step_by(5000) {
            let mut batch = Batch::default();
            (first..first + 5000).fold(&mut batch, |batch, number| batch.put(key(number), vec![7; 900]));
            store.commit(batch).await.unwrap();
        }
        drop(store);
        // Opening it removes the files that were still waiting to go.
        drop(open());
        disk.fill_but_for(100 * MIB);

        let store = open();
        // The reclaimer first looks after ten seconds.
        for number in 0..150 {
            store.commit(Batch::default().delete(key(number)).clone()).await.unwrap();
            assert!(store.status().await.free_bytes > Some(20 * MIB));
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        store.commit(Batch::default().delete_range(vec![0].into()..vec![199].into()).clone()).await.unwrap();
        drop(store);

        let store = open();
        let deadline = std::time::Instant::now() + 6 * triq_tests::WAIT_LIMIT;
        while store.status().await.free_bytes < Some(200 * MIB) {
            assert!(std::time::Instant::now() < deadline, "the disk was not given back");
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        assert!(store.get(&key(199)).await.unwrap().is_some() && store.get(&key(198)).await.unwrap().is_none());
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the right to mount"]
    async fn with_no_room_at_all_it_stops_and_later_starts_with_all_that_it_confirmed() {
        let disk = Disk::mount();
        // Its first start fails at one step after another.
        for pages in 0..4 {
            disk.fill_but_for(pages * 4096);
            let log = disk.triq("0").refusal();
            assert!(log.contains("No space left"), "{log}");
        }
        disk.make_room();
        let mut triq = disk.triq("0").start();
        command::<()>(&triq, "MQ CREATE load").await;
        let traffic = Traffic::start("load", vec![*triq]);
        for _ in 0..3 {
            traffic.wait_for_more(200).await;
            disk.fill_but_for(0);
            assert!(!triq.wait_for_exit().success() && triq.log().contains("No space left"), "{}", triq.log());
            disk.make_room();
            triq.restart();
            traffic.set_nodes(vec![*triq]);
        }
        traffic.wait_for_more(200).await;
        assert_each_stored_once(&traffic.stop().await, &drain(&triq, "load").await);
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
