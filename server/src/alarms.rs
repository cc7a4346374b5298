//! Watching memory and disk, and holding publishers back before either runs out.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::watch;
use triq_core::{Alarm, Broker, InputAllowance, Resources};
use triq_storage::StoreStatus;

const CHECK_EVERY: Duration = Duration::from_millis(250);
/// The memory budget, as a part of what the process may have. The rest is for consumers to drain the queues with.
const DEFAULT_BUDGET_PERCENT: u64 = 70;
/// The part of the budget for large bodies that are arriving. Each is copied once, so they take twice this.
const ALLOWANCE_PERCENT: u64 = 25;
/// The budget that the allowance is taken from on a system whose memory cannot be found out.
const UNKNOWN_BUDGET_BYTES: u64 = 1 << 30;

pub(crate) struct Limits {
    /// `limits.memory`. Without it the budget follows the container's limit.
    memory: Option<u64>,
    /// How much of the store's disk must stay free.
    disk_floor: u64,
    store: watch::Receiver<StoreStatus>,
    allowance: InputAllowance,
    /// Where `proc` and `sys` are.
    root: PathBuf,
}

impl Limits {
    pub(crate) fn new(memory: Option<u64>, disk_floor: u64, store: watch::Receiver<StoreStatus>) -> Self {
        Self { memory, disk_floor, store, allowance: InputAllowance::new(allowance_bytes(memory)), root: "/".into() }
    }

    pub(crate) fn allowance(&self) -> InputAllowance {
        self.allowance.clone()
    }

    pub(crate) async fn watch(&self, broker: &Broker) -> ! {
        let mut alarm = None;
        loop {
            let now = self.measure();
            self.allowance.resize(allowance_bytes(now.memory_limit));
            alarm = next_alarm(alarm, now);
            broker.set_resources(now);
            broker.set_alarm(alarm);
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }

    fn measure(&self) -> Resources {
        let budget = self.memory.or_else(|| Some(memory_limit(&self.root)? / 100 * DEFAULT_BUDGET_PERCENT));
        let mut used = resident_bytes(&self.root);
        if used.zip(budget).is_some_and(|(used, budget)| used > budget / 2) {
            // The allocator returns freed pages to the system only in the course of later calls, which an idle node
            // does not make. They would count as used, and the alarm would never end.
            mimalloc::collect(true);
            used = resident_bytes(&self.root);
        }
        let disk_free = self.store.borrow().free_bytes;
        Resources { memory_used: used, memory_limit: budget, disk_free, disk_free_limit: Some(self.disk_floor) }
    }
}

fn next_alarm(current: Option<Alarm>, now: Resources) -> Option<Alarm> {
    // An alarm ends a tenth short of where it began, so that it does not flap.
    let margin = |which, limit: u64| if current == Some(which) { limit / 10 } else { 0 };
    let memory =
        now.memory_limit.zip(now.memory_used).filter(|(limit, used)| used + margin(Alarm::Memory, *limit) > *limit);
    let disk = (now.disk_free_limit.zip(now.disk_free))
        .filter(|(floor, free)| *free < floor.saturating_add(margin(Alarm::Disk, *floor)));
    disk.map(|_| Alarm::Disk).or(memory.map(|_| Alarm::Memory))
}

fn allowance_bytes(budget: Option<u64>) -> usize {
    usize::try_from(budget.unwrap_or(UNKNOWN_BUDGET_BYTES) / 100 * ALLOWANCE_PERCENT).unwrap_or(usize::MAX)
}

/// `None` where there is no `/proc`.
fn resident_bytes(root: &Path) -> Option<u64> {
    kibibytes(&read_to_string(root.join("proc/self/status")).ok()?, "VmRSS:")
}

/// The limit of the container or the systemd unit, or the machine's memory if that is lower.
fn memory_limit(root: &Path) -> Option<u64> {
    let files = limit_files(&read_to_string(root.join("proc/self/cgroup")).unwrap_or_default());
    let limits = files.iter().filter_map(|path| read_to_string(root.join(path)).ok()?.trim().parse().ok());
    limits.chain(read_to_string(root.join("proc/meminfo")).ok().and_then(|text| kibibytes(&text, "MemTotal:"))).min()
}

/// The files with the limits of the process's control group and all above it, in both versions of the interface. In a
/// container its own is mounted as the top one.
fn limit_files(memberships: &str) -> Vec<PathBuf> {
    let versions = [("", "sys/fs/cgroup", "memory.max"), ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes")];
    let files = versions.into_iter().flat_map(|(controller, top, file)| {
        let mut groups = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
        let own = groups.find(|(listed, _)| *listed == controller).map_or("", |(_, path)| path);
        Path::new(own).ancestors().map(move |group| Path::new(top).join(group).join(file))
    });
    files.collect()
}

fn kibibytes(table: &str, row: &str) -> Option<u64> {
    let value = table.lines().find_map(|line| line.strip_prefix(row))?;
    Some(value.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_follows_the_containers_limit_when_that_changes() {
        let root = tempfile::tempdir().unwrap();
        let write = |file: &str, text: &str| {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        write("proc/self/status", "VmRSS: 100 kB\n");
        let limits = Limits { root: root.path().into(), ..Limits::new(None, 0, watch::channel(Default::default()).1) };
        let mut alarm = None;
        for (limit, budget, expected) in [("100000", 70_000, Some(Alarm::Memory)), ("200000", 140_000, None)] {
            write("sys/fs/cgroup/memory.max", limit);
            alarm = next_alarm(alarm, limits.measure());
            assert_eq!((limits.measure().memory_limit, alarm), (Some(budget), expected));
        }
    }

    #[test]
    fn a_limit_is_sought_from_the_own_control_group_upwards() {
        let files = limit_files("4:memory:/\n3:cpu:/other\n0::/system.slice/triq.service\n");
        let expected = [
            "system.slice/triq.service/memory.max",
            "system.slice/memory.max",
            "memory.max",
            "memory/memory.limit_in_bytes",
        ];
        assert_eq!(files, expected.map(|file| Path::new("sys/fs/cgroup").join(file)));
    }
}
