//! [`Proxy`]: a way to a server on loopback, which can be cut for some processes and not for others.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

#[derive(Default)]
struct Shared {
    target: OnceLock<SocketAddr>,
    /// Process ids.
    cut_off: Mutex<Vec<u32>>,
    healed: Condvar,
}

/// Its threads last as long as the test's process.
pub struct Proxy {
    address: SocketAddr,
    shared: Arc<Shared>,
}

impl Proxy {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = proxy.shared.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (Ok(far), Ok(peer)) = (TcpStream::connect(shared.target.wait()), near.peer_addr()) else {
                    continue;
                };
                let socket = socket_between(peer, listener.local_addr().unwrap()).unwrap_or_default();
                for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                    let (shared, socket) = (shared.clone(), socket.clone());
                    std::thread::spawn(move || shared.carry(from, to, &socket));
                }
            }
        });
        proxy
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn lead_to(&self, target: SocketAddr) {
        self.shared.target.set(target).unwrap();
    }

    /// As a broken network does, it closes nothing. The process's bytes just stop arriving, in both directions.
    pub fn cut_off(&self, process: u32) {
        self.shared.cut_off.lock().unwrap().push(process);
    }

    pub fn heal(&self) {
        self.shared.cut_off.lock().unwrap().clear();
        self.shared.healed.notify_all();
    }
}

impl Shared {
    fn carry(&self, mut from: TcpStream, mut to: TcpStream, socket: &str) {
        let _ = to.set_nodelay(true);
        let mut buffer = vec![0; 64 << 10];
        while let Ok(read @ 1..) = from.read(&mut buffer) {
            let is_cut = |processes: &mut Vec<u32>| processes.iter().any(|process| has_open(*process, socket));
            drop(self.healed.wait_while(self.cut_off.lock().unwrap(), is_cut));
            if to.write_all(&buffer[..read]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}

/// The name under which Linux lists the socket at `local` among a process's files.
fn socket_between(local: SocketAddr, remote: SocketAddr) -> Option<String> {
    let is_at = |column: &str, address: SocketAddr| column.ends_with(&format!(":{:04X}", address.port()));
    let table = std::fs::read_to_string("/proc/net/tcp").ok()?;
    let mut rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.find(|row| is_at(row[1], local) && is_at(row[2], remote) && row[9] != "0")
        .map(|row| format!("socket:[{}]", row[9]))
}

fn has_open(process: u32, socket: &str) -> bool {
    let mut files = std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
    files.any(|file| std::fs::read_link(file.path()).is_ok_and(|name| name.as_os_str() == socket))
}
