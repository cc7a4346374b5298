//! [`Traffic`]: confirmed publishes from all three protocols, which go on while nodes come and go.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::task::JoinSet;
use triq_tests::{Endpoints, WAIT_LIMIT, eventually};

use crate::clients::{PROTOCOLS, Via, Writer};

pub(crate) const BATCH: u64 = 20;

#[derive(Clone, Copy)]
pub(crate) struct Pace {
    /// Between two batches of one writer.
    pub pause: Duration,
    /// The header of a batch, by the batch's first number.
    pub header: fn(u64) -> (&'static str, String),
}

#[derive(Default)]
struct Shared {
    nodes: Mutex<Vec<Endpoints>>,
    next: AtomicU64,
    confirmed: Mutex<Vec<u64>>,
    stopping: AtomicBool,
}

pub(crate) struct Traffic {
    shared: Arc<Shared>,
    writers: JoinSet<()>,
}

impl Traffic {
    /// Each body is a number that is sent once: a writer never repeats what it is unsure of.
    pub(crate) fn start(queue: &'static str, nodes: Vec<Endpoints>) -> Self {
        Self::start_at(queue, nodes, Pace { pause: Duration::from_millis(5), header: |_| ("unit", String::new()) })
    }

    pub(crate) fn start_at(queue: &'static str, nodes: Vec<Endpoints>, pace: Pace) -> Self {
        let shared = Arc::new(Shared { nodes: Mutex::new(nodes), ..Shared::default() });
        let writers = PROTOCOLS
            .into_iter()
            .enumerate()
            .map(|(place, via)| write(shared.clone(), queue, via, place, pace))
            .collect();
        Self { shared, writers }
    }

    pub(crate) fn set_nodes(&self, nodes: Vec<Endpoints>) {
        *self.shared.nodes.lock().unwrap() = nodes;
    }

    pub(crate) async fn wait_for_more(&self, messages: usize) {
        let confirmed = || self.shared.confirmed.lock().unwrap().len();
        let wanted = confirmed() + messages;
        eventually(true, async || confirmed() >= wanted).await;
    }

    /// Returns the numbers that were confirmed.
    pub(crate) async fn stop(self) -> Vec<u64> {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.writers.join_all().await;
        std::mem::take(&mut self.shared.confirmed.lock().unwrap())
    }
}

async fn write(shared: Arc<Shared>, queue: &'static str, via: Via, mut place: usize, pace: Pace) {
    while !shared.stopping.load(Ordering::Relaxed) {
        let node = shared.nodes.lock().map(|nodes| nodes[place % nodes.len()]).unwrap();
        place += 1;
        // In a task, since a client may panic when its connection is cut.
        let shared = shared.clone();
        let connection = tokio::spawn(async move {
            let Ok(mut writer) = Writer::connect(via, &node).await else { return };
            while !shared.stopping.load(Ordering::Relaxed) {
                let first = shared.next.fetch_add(BATCH, Ordering::Relaxed);
                let bodies: Vec<Vec<u8>> = (first..first + BATCH).map(|number| number.to_string().into()).collect();
                let (name, value) = (pace.header)(first);
                let sending = writer.send_with(queue, &bodies, (name, &value));
                let Ok(Ok(())) = tokio::time::timeout(WAIT_LIMIT / 2, sending).await else { return };
                shared.confirmed.lock().unwrap().extend(first..first + BATCH);
                tokio::time::sleep(pace.pause).await;
            }
        });
        let _ = connection.await;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub(crate) fn assert_each_stored_once(confirmed: &[u64], stored: &[String]) {
    let numbers: BTreeSet<u64> = stored.iter().map(|body| body.parse().unwrap()).collect();
    let lost: Vec<&u64> = confirmed.iter().filter(|number| !numbers.contains(number)).collect();
    assert!(
        lost.is_empty(),
        "{} of {} confirmed messages are lost, such as {:?}",
        lost.len(),
        confirmed.len(),
        lost.first()
    );
    assert_eq!(numbers.len(), stored.len(), "some messages were stored twice");
}
