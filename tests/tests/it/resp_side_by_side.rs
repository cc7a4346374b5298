//! The same commands sent to triq and to a real Redis or Valkey, whose replies must be the same.
//!
//! It needs `redis-server` or `valkey-server` on `PATH`, so it only runs when asked for, as `.ci/run` does.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use triq_tests::{WAIT_LIMIT, eventually};

use crate::triq;

/// One command a line. `@n` is the nth id that the server has given out. `+n` after a line reads n further replies.
const SCRIPT: &str = include_str!("resp_side_by_side.txt");
/// What only a stream can do.
const STREAMS_SCRIPT: &str = include_str!("resp_streams_side_by_side.txt");

struct Peer(Child);

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

struct Side {
    socket: BufReader<TcpStream>,
    ids: Vec<String>,
}

impl Side {
    fn connect(address: SocketAddr, version: u8) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        let mut side = Self { socket: BufReader::new(socket), ids: Vec::new() };
        side.run(&format!("HELLO {version}"), 1);
        side
    }

    /// The replies as they are on the wire, but with ids by their number.
    fn run(&mut self, line: &str, replies: usize) -> Vec<String> {
        let line = self
            .ids
            .iter()
            .enumerate()
            .rfold(line.to_owned(), |line, (number, id)| line.replace(&format!("@{number}"), id));
        self.socket.get_mut().write_all(format!("{line}\r\n").as_bytes()).unwrap();
        let (mut left, mut tokens) = (replies as i64, Vec::new());
        while left > 0 {
            let mut header = String::new();
            self.socket.read_line(&mut header).unwrap();
            let length: i64 = header[1..].trim_end().parse().unwrap_or(0);
            left += [("*", 1), (">", 1), ("%", 2)]
                .iter()
                .find(|(kind, _)| header.starts_with(kind))
                .map_or(0, |(_, each)| each * length.max(0))
                - 1;
            if header.starts_with('$') && length >= 0 {
                let mut bulk = vec![0; length as usize + 2];
                self.socket.read_exact(&mut bulk).unwrap();
                header = self.anonymous(String::from_utf8_lossy(&bulk).trim_end());
            }
            tokens.push(header.trim_end().into());
        }
        tokens
    }

    fn anonymous(&mut self, text: &str) -> String {
        if !text.split_once('-').is_some_and(|(ms, sequence)| {
            ms.len() == 13 && [ms, sequence].iter().all(|half| half.parse::<u64>().is_ok())
        }) {
            return format!("${text}");
        }
        if !self.ids.iter().any(|id| id == text) {
            self.ids.push(text.into());
        }
        format!("@{}", self.ids.iter().position(|id| id == text).unwrap())
    }
}

async fn start_peer() -> (Peer, SocketAddr) {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let arguments = ["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", ""];
    let spawn = |program| Command::new(program).args(arguments).stdout(Stdio::null()).spawn().ok().map(Peer);
    let peer =
        spawn("valkey-server").or_else(|| spawn("redis-server")).expect("no redis-server or valkey-server on PATH");
    eventually(true, async || TcpStream::connect(address).is_ok()).await;
    (peer, address)
}

#[tokio::test]
#[ignore = "needs redis-server or valkey-server"]
async fn strings_lists_streams_and_channels_reply_as_redis_does() {
    compare(SCRIPT, "").await;
}

#[tokio::test]
#[ignore = "needs redis-server or valkey-server"]
async fn streams_that_keep_acknowledged_entries_reply_as_redis_does() {
    for script in [SCRIPT, STREAMS_SCRIPT] {
        compare(script, "resp.keep_acknowledged = true").await;
    }
}

async fn compare(script: &str, config: &str) {
    let mut differences = Vec::new();
    for version in [2, 3] {
        let (triq, (_peer, address)) = (triq().config(config).start(), start_peer().await);
        let mut sides = [triq.resp, address].map(|address| Side::connect(address, version));
        for line in script.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let (line, more) =
                line.rsplit_once(" +").and_then(|(line, more)| Some((line, more.parse().ok()?))).unwrap_or((line, 0));
            let [ours, theirs] = sides.each_mut().map(|side| side.run(line, 1 + more));
            if ours != theirs {
                differences.push(format!("RESP{version} {line}\n  triq:  {ours:?}\n  redis: {theirs:?}"));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
