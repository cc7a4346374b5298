//! Watching memory and disk, and holding publishers back before either runs out.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::time::Duration;

use triq_core::{Alarm, Broker, Resources};

const CHECK_EVERY: Duration = Duration::from_millis(250);
/// Of the memory that the process may have. The rest is for consumers to drain the queues with.
const DEFAULT_BUDGET_PERCENT: u64 = 70;

#[derive(Clone)]
pub(crate) struct Limits {
    memory: Option<u64>,
    /// The data folder, and how much must stay free there.
    disk: Option<(PathBuf, u64)>,
}

impl Limits {
    pub(crate) fn new(memory_budget: Option<u64>, disk: Option<(PathBuf, u64)>) -> Self {
        Self { memory: memory_budget.or_else(|| Some(memory_limit()? / 100 * DEFAULT_BUDGET_PERCENT)), disk }
    }

    pub(crate) async fn watch(&self, broker: &Broker) -> ! {
        let mut alarm = None;
        loop {
            // An alarm ends a tenth short of where it began, so that it does not flap.
            let margin = |which, limit: u64| if alarm == Some(which) { limit / 10 } else { 0 };
            let free =
                |folder| rustix::fs::statvfs(folder).ok().map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
            let now = Resources {
                memory_used: resident_bytes(),
                memory_limit: self.memory,
                disk_free: self.disk.as_ref().and_then(|(folder, _)| free(folder)),
                disk_free_limit: self.disk.as_ref().map(|(_, floor)| *floor),
            };
            broker.set_resources(now);
            let memory = now
                .memory_limit
                .zip(now.memory_used)
                .filter(|(limit, used)| used + margin(Alarm::Memory, *limit) > *limit);
            let disk = (now.disk_free_limit.zip(now.disk_free))
                .filter(|(floor, free)| *free < floor.saturating_add(margin(Alarm::Disk, *floor)));
            alarm = disk.map(|_| Alarm::Disk).or(memory.map(|_| Alarm::Memory));
            broker.set_alarm(alarm);
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}

/// `None` where there is no `/proc`.
fn resident_bytes() -> Option<u64> {
    kibibytes(&read_to_string("/proc/self/status").ok()?, "VmRSS:")
}

/// The limit of the container or the systemd unit, or the machine's memory if that is lower.
fn memory_limit() -> Option<u64> {
    let files = limit_files(&read_to_string("/proc/self/cgroup").unwrap_or_default());
    let limits = files.iter().filter_map(|path| read_to_string(path).ok()?.trim().parse().ok());
    limits.chain(read_to_string("/proc/meminfo").ok().and_then(|text| kibibytes(&text, "MemTotal:"))).min()
}

/// Those of the process's control group and all above it, in both versions of the interface. In a container its own is
/// mounted as the top one.
fn limit_files(memberships: &str) -> Vec<PathBuf> {
    let versions = [("", "/sys/fs/cgroup", "memory.max"), ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes")];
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
    #[test]
    fn a_limit_is_sought_from_the_own_control_group_upwards() {
        let files = super::limit_files("4:memory:/\n3:cpu:/other\n0::/system.slice/triq.service\n");
        let expected = [
            "system.slice/triq.service/memory.max",
            "system.slice/memory.max",
            "memory.max",
            "memory/memory.limit_in_bytes",
        ];
        assert_eq!(files, expected.map(|file| std::path::Path::new("/sys/fs/cgroup").join(file)));
    }
}
