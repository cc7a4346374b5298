//! [`InputAllowance`]: the memory that all connections of a node share for large bodies that are still arriving.
//!
//! A connection reserves the whole announced size before it reads on, so it never waits with half a body, and the
//! waiters are served in order. Some requests grow after that: a RESP command announces one argument at a time. Such a
//! connection cannot wait for the others, which may be waiting for it. It takes the one overdraft instead, whose holder
//! waits for nothing. So the node buffers at most the allowance and one request.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, Sleep, sleep};

/// The allowance is handed out in this many shares, whatever its size, so that the size can change at any time.
const SHARES: u32 = 1 << 20;
/// While others wait, a connection with a reservation must receive this much in each period, or it is closed.
const PROGRESS_BYTES_MIN: usize = 256 << 10;
const PROGRESS_PERIOD: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct InputAllowance(Arc<Shared>);

struct Shared {
    bytes: AtomicUsize,
    shares: Arc<Semaphore>,
    overdraft: Arc<Semaphore>,
    waiters: AtomicUsize,
}

/// A part of an [`InputAllowance`], which is given back when this is dropped.
pub struct Reservation {
    bytes: usize,
    shares: OwnedSemaphorePermit,
    _overdraft: Option<OwnedSemaphorePermit>,
}

impl InputAllowance {
    /// Input up to this size needs no reservation, so small messages never wait for large ones.
    pub const SMALL_BYTES_MAX: usize = 512 << 10;

    pub fn new(bytes: usize) -> Self {
        let [shares, overdraft] = [SHARES as usize, 1].map(|permits| Arc::new(Semaphore::new(permits)));
        Self(Arc::new(Shared { bytes: bytes.into(), shares, overdraft, waiters: AtomicUsize::new(0) }))
    }

    /// Changes the size for reservations that are asked for from now on.
    pub fn resize(&self, bytes: usize) {
        self.0.bytes.store(bytes, Ordering::Relaxed);
    }

    /// Waits until `bytes` are free. A body that is larger than the allowance gets all of it.
    pub async fn reserve(&self, bytes: usize) -> Reservation {
        Reservation { bytes, shares: self.wait_for(&self.0.shares, self.shares_for(bytes)).await, _overdraft: None }
    }

    async fn enlarge(&self, mut held: Reservation, bytes: usize) -> Reservation {
        let missing = self.shares_for(bytes).saturating_sub(held.shares.num_permits() as u32);
        if let Ok(more) = self.0.shares.clone().try_acquire_many_owned(missing) {
            held.shares.merge(more);
            return Reservation { bytes, ..held };
        }
        let overdraft = self.wait_for(&self.0.overdraft, 1).await;
        Reservation { bytes: usize::MAX, _overdraft: Some(overdraft), ..held }
    }

    fn shares_for(&self, bytes: usize) -> u32 {
        let total = self.0.bytes.load(Ordering::Relaxed).max(1) as u128;
        (bytes as u128 * u128::from(SHARES)).div_ceil(total).min(SHARES.into()) as u32
    }

    async fn wait_for(&self, semaphore: &Arc<Semaphore>, permits: u32) -> OwnedSemaphorePermit {
        struct Waiter<'a>(&'a AtomicUsize);
        impl Drop for Waiter<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, Ordering::Relaxed);
            }
        }
        self.0.waiters.fetch_add(1, Ordering::Relaxed);
        let _waiter = Waiter(&self.0.waiters);
        semaphore.clone().acquire_many_owned(permits).await.expect("the semaphores are never closed")
    }
}

/// One connection's reservation for the large input that it is receiving, from asking for it until the input is whole.
pub(super) struct LargeInput {
    allowance: InputAllowance,
    reservation: Option<Reservation>,
    asking: Option<Pin<Box<dyn Future<Output = Reservation> + Send + Sync>>>,
    /// What has arrived in the current period, and when that ends.
    received_bytes: usize,
    period: Pin<Box<Sleep>>,
    /// The input is whole, and the reservation is kept only until the adapter has flushed it.
    pub is_finished: bool,
}

impl LargeInput {
    pub(super) fn new(allowance: InputAllowance) -> Self {
        let period = Box::pin(sleep(PROGRESS_PERIOD));
        Self { allowance, reservation: None, asking: None, received_bytes: 0, period, is_finished: false }
    }

    /// Ready once the reservation covers `bytes`.
    pub(super) fn poll_reserve(&mut self, cx: &mut Context<'_>, bytes: usize) -> Poll<()> {
        while self.reservation.as_ref().is_none_or(|held| held.bytes < bytes) {
            let asking = self.asking.get_or_insert_with(|| {
                let (allowance, held) = (self.allowance.clone(), self.reservation.take());
                Box::pin(async move {
                    match held {
                        Some(held) => allowance.enlarge(held, bytes).await,
                        None => allowance.reserve(bytes).await,
                    }
                })
            });
            let polled = asking.as_mut().poll(cx);
            if polled.is_pending() {
                // Waiting is not the sender's fault, so the period that it falls in counts as met.
                self.received_bytes = PROGRESS_BYTES_MIN;
            }
            (self.reservation, self.asking) = (Some(ready!(polled)), None);
        }
        Poll::Ready(())
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.asking.is_some()
    }

    pub(super) fn note_received(&mut self, bytes: usize) {
        self.received_bytes += bytes;
    }

    /// Fails if the connection keeps others waiting while it hardly sends.
    pub(super) fn check_progress(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        while !self.is_waiting() && self.period.as_mut().poll(cx).is_ready() {
            let is_slow = std::mem::take(&mut self.received_bytes) < PROGRESS_BYTES_MIN;
            if is_slow && self.allowance.0.waiters.load(Ordering::Relaxed) > 0 {
                let why = "a large body arrived too slowly while other connections waited to send theirs";
                tracing::warn!("closing a connection: {why}");
                return Err(io::Error::new(io::ErrorKind::TimedOut, why));
            }
            self.period.as_mut().reset(Instant::now() + PROGRESS_PERIOD);
        }
        Ok(())
    }
}
