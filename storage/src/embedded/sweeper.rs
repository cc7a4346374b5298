//! The sweeper: finds the keys in cleared ranges, off the writer's thread, and has the writer delete them in small
//! steps.

use std::sync::mpsc;

use bytes::Bytes;
use fjall::{Keyspace, Readable};
use tokio::sync::{oneshot, watch};

use super::background::Signals;
use super::staging::{Job, Submission, Swept};
use super::writer::View;

/// The size of one step, in keys and ranges together, and in the bytes of its keys.
const STEP_ITEMS: usize = 2000;
const STEP_BYTES: usize = 1 << 20;

pub(super) fn run(
    keyspace: &Keyspace,
    view: &watch::Receiver<Option<View>>,
    writer: &mpsc::Sender<Submission>,
    signals: &Signals,
) {
    while !signals.is_stopped() {
        // The view is taken after the last step's answer, as the writer's list of unswept keys assumes.
        let Some(current) = view.borrow().clone().filter(|view| !view.cleared.is_empty()) else {
            signals.wait(None);
            continue;
        };
        let (answer, answered) = oneshot::channel();
        let step = Job::Sweep(next_step(keyspace, current));
        if writer.send((step, answer)).is_err() || !matches!(answered.blocking_recv(), Ok(Ok(()))) {
            // The store has failed, and every commit reports why.
            return;
        }
    }
}

pub(super) fn next_step(keyspace: &Keyspace, view: View) -> fjall::Result<Swept> {
    let (mut swept, mut bytes) = (Swept::default(), 0);
    let is_full = |swept: &Swept, bytes| swept.keys.len() + swept.ranges.len() >= STEP_ITEMS || bytes >= STEP_BYTES;
    for range in view.cleared.iter() {
        for entry in view.snapshot.range(keyspace, range.clone()) {
            let key = Bytes::copy_from_slice(&entry.key()?);
            if is_full(&swept, bytes) {
                swept.ranges.push(range.start..key);
                return Ok(swept);
            }
            bytes += key.len();
            swept.keys.push(key);
        }
        bytes += range.end.len();
        swept.ranges.push(range);
        if is_full(&swept, bytes) {
            break;
        }
    }
    Ok(swept)
}
