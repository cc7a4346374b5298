//! [`Background`]: a thread of the embedded store that is stopped and joined when its handle is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub(super) struct Background {
    thread: Option<JoinHandle<()>>,
    is_stopped: Arc<AtomicBool>,
}

/// The thread's own side.
pub(super) struct Signals(Arc<AtomicBool>);

impl Background {
    pub(super) fn start(name: &str, work: impl FnOnce(&Signals) + Send + 'static) -> std::io::Result<Self> {
        let is_stopped = Arc::<AtomicBool>::default();
        let signals = Signals(is_stopped.clone());
        let thread = thread::Builder::new().name(name.into()).spawn(move || work(&signals))?;
        Ok(Self { thread: Some(thread), is_stopped })
    }

    /// A function that ends the thread's current [`Signals::wait`], or else its next.
    pub(super) fn waker(&self) -> impl Fn() + Send + use<> {
        let thread = self.thread.as_ref().map(|handle| handle.thread().clone());
        move || thread.iter().for_each(thread::Thread::unpark)
    }
}

impl Signals {
    pub(super) fn is_stopped(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Sleeps until the thread is woken or stopped, or the time is up. It may return early.
    pub(super) fn wait(&self, time: Option<Duration>) {
        time.map_or_else(thread::park, thread::park_timeout);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.is_stopped.store(true, Ordering::Release);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            if thread.join().is_err() {
                tracing::error!("a thread of the embedded store has panicked");
            }
        }
    }
}
