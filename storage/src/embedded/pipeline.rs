//! [`Pipeline`]: the two threads that commit. One stages batches, while the other writes and syncs the group before.
//!
//! Waking a thread costs more than staging a few batches. So the staging thread writes a small group itself.

use std::sync::mpsc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::background::Signals;
use super::staging::{Staging, Submission};
use super::writer::Writer;

/// A group of this many jobs shows that the next will have work to overlap with its fsync.
const JOBS_WORTH_OVERLAP: usize = 16;

struct Shared {
    staging: Staging,
    /// Whether the second thread takes the groups. It goes on until it finds none.
    is_handed_over: bool,
}

pub(super) struct Pipeline {
    shared: Mutex<Shared>,
    group_taken: Condvar,
    writer: Mutex<Writer>,
}

impl Pipeline {
    pub(super) fn new(staging: Staging, writer: Writer) -> Self {
        let shared = Mutex::new(Shared { staging, is_handed_over: false });
        Self { shared, group_taken: Condvar::new(), writer: Mutex::new(writer) }
    }

    /// The first thread. `wake_sweeper` is called after each group that leaves ranges to sweep.
    pub(super) fn stage(
        &self,
        submissions: &mpsc::Receiver<Submission>,
        hand_over: impl Fn(),
        wake_sweeper: impl Fn(),
    ) {
        while let Ok(first) = submissions.recv() {
            let mut shared = self.shared.lock();
            for submission in std::iter::once(first).chain(submissions.try_iter()) {
                shared.staging.add(submission);
                if shared.staging.is_full() {
                    break;
                }
                // The disk must not stand idle until the channel is empty.
                MutexGuard::bump(&mut shared);
            }
            if !shared.is_handed_over && shared.staging.jobs() >= JOBS_WORTH_OVERLAP {
                shared.is_handed_over = true;
                hand_over();
            }
            match shared.is_handed_over {
                true => self.group_taken.wait_while(&mut shared, |shared| shared.staging.is_full()),
                false => self.write_staged(&mut shared, &wake_sweeper),
            }
        }
    }

    /// The second thread. It leaves nothing staged when it is stopped.
    pub(super) fn write_when_handed_over(&self, signals: &Signals, wake_sweeper: impl Fn()) {
        loop {
            let (is_stopped, mut shared) = (signals.is_stopped(), self.shared.lock());
            if shared.is_handed_over {
                self.write_staged(&mut shared, &wake_sweeper);
                shared.is_handed_over = false;
            }
            drop(shared);
            if is_stopped {
                return;
            }
            signals.wait(None);
        }
    }

    fn write_staged(&self, shared: &mut MutexGuard<'_, Shared>, wake_sweeper: &impl Fn()) {
        while let Some(group) = shared.staging.take_group() {
            self.group_taken.notify_one();
            MutexGuard::unlocked(shared, || self.writer.lock().commit(group, wake_sweeper));
        }
    }
}
