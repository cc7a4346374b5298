//! [`QueueLimits`]: how large a queue's commits, packs, reads and cache may be.

/// Larger commits are no faster, and make every confirmation wait longer.
const COMMIT_BYTES_MAX: usize = 1 << 20;
/// Keeps a pack within one stored value.
const PACK_BYTES_MAX: usize = 64 << 10;
const PAGE_BYTES_MAX: usize = 256 << 10;

/// The driver works these out from the store and from the node's memory, and may change them between runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueLimits {
    /// No job starts once commands have put this much in the next commit. One that has started may go on to twice as
    /// much, and upkeep may add a little more than this again.
    pub commit_bytes: usize,
    pub pack_bytes: usize,
    /// For copies of stored messages: those that were read ahead, and the bodies of those that consumers hold.
    pub cache_bytes: usize,
    /// Set while the dead letters of earlier commits have yet to be taken in.
    pub holds_back_dead_letters: bool,
    /// Set for a while after the store has refused a commit, in case upkeep was the cause.
    pub suspends_upkeep: bool,
    /// How many refused and removed messages a commit reports, besides one for each reason.
    pub traced_drops: usize,
}

impl QueueLimits {
    /// The limits for a store that takes batches of up to `batch_bytes_max`, with no cache.
    pub(crate) fn for_store(batch_bytes_max: usize) -> Self {
        // A commit can reach 3.25 times this, and the last steps may overshoot. The sizes are estimates too.
        let commit_bytes = (batch_bytes_max / 8).clamp(1, COMMIT_BYTES_MAX);
        Self {
            commit_bytes,
            pack_bytes: commit_bytes.min(PACK_BYTES_MAX),
            cache_bytes: 0,
            holds_back_dead_letters: false,
            suspends_upkeep: false,
            traced_drops: 0,
        }
    }

    /// How much one read may fetch. A queue with a small cache reads less ahead, since it could not keep more.
    pub(crate) fn page_bytes(&self) -> usize {
        (self.cache_bytes / 8).max(self.pack_bytes / 4).clamp(1, PAGE_BYTES_MAX)
    }
}
