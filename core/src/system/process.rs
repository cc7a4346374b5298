//! [`ProcessStatus`]: what the operating system says of this process.

use std::fs::{read_dir, read_to_string};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ProcessStatus {
    pub pid: u32,
    pub processors: u64,
    /// Files and sockets. Where there is no `/proc`, neither of these is known.
    pub open_files: Option<u64>,
    pub open_files_max: Option<u64>,
    /// How many tasks are ready, and have yet to be given to a thread.
    pub tasks_waiting: u64,
}

impl ProcessStatus {
    /// With many open files, this takes too long for a thread that serves clients.
    pub fn read() -> Self {
        let limits = read_to_string("/proc/self/limits").unwrap_or_default();
        let limit = limits.lines().find_map(|line| line.strip_prefix("Max open files")?.split_whitespace().next());
        let runtime = tokio::runtime::Handle::try_current();
        Self {
            pid: std::process::id(),
            processors: std::thread::available_parallelism().map_or(1, |count| count.get() as u64),
            open_files: read_dir("/proc/self/fd").ok().map(|files| files.count() as u64),
            open_files_max: limit.and_then(|limit| limit.parse().ok()),
            tasks_waiting: runtime.map_or(0, |runtime| runtime.metrics().global_queue_depth() as u64),
        }
    }
}
