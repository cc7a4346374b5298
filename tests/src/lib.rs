//! What the black-box tests start: the real binary, and clusters of nodes.
//!
//! Everything listens on loopback, on ports that the system picks.

mod cluster;
mod cluster_command;
mod endpoints;
mod fdb;
mod process;
mod proxy;

use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use cluster_command::serve_cluster;
pub use endpoints::Endpoints;
pub use fdb::FdbServer;
pub use process::{Launch, Triq, wait_for_exit};
pub use proxy::Proxy;

/// How long a test waits for something that should happen. It is long because the machine may be busy.
pub const WAIT_LIMIT: Duration = Duration::from_secs(30);

/// Asks until the answer is `expected`.
pub async fn eventually<T: PartialEq + std::fmt::Debug>(expected: T, mut ask: impl AsyncFnMut() -> T) {
    let deadline = Instant::now() + WAIT_LIMIT;
    loop {
        let seen = ask().await;
        if seen == expected || Instant::now() > deadline {
            return assert_eq!(seen, expected);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Fails the test, where it would otherwise hang.
pub async fn in_time<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(WAIT_LIMIT, future).await.expect("it took too long")
}
