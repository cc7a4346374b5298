//! [`ReadMostly`]: a lock for what every connection reads and little changes.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;

use crossbeam_utils::sync::ShardedLock;

/// Threads read under different locks, and a writer takes them all. With one lock, every read would take its cache line
/// from all other cores. A panic ends the process, so poisoning is ignored.
#[derive(Default)]
pub(crate) struct ReadMostly<T>(ShardedLock<T>);

impl<T> ReadMostly<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ShardedLock::new(value))
    }

    pub(crate) fn read(&self) -> impl Deref<Target = T> + use<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> impl DerefMut<Target = T> + use<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
