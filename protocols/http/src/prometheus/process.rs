//! The `process_` series that Prometheus's own libraries give. Where there is no `/proc`, there are none.

use std::fs::read_to_string;

use triq_core::ProcessStatus;

use super::Page;

/// `USER_HZ`, which Linux keeps at this whatever its own tick is.
const TICKS_PER_SECOND: f64 = 100.0;

/// The first number in the row that starts with `name`.
fn row(table: &str, name: &str) -> Option<f64> {
    table.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

pub(super) fn write(page: &mut Page) {
    let [stat, status, system] =
        ["self/stat", "self/status", "stat"].map(|file| read_to_string(format!("/proc/{file}")).unwrap_or_default());
    // Numbered as in proc_pid_stat(5). The second field is the program's name, which may hold anything.
    let seconds = |field: usize| {
        Some(stat.rsplit_once(')')?.1.split_whitespace().nth(field - 3)?.parse::<f64>().ok()? / TICKS_PER_SECOND)
    };
    let sum = |a: Option<f64>, b: Option<f64>| Some(a? + b?);
    let bytes = |name| row(&status, name).map(|kibibytes| kibibytes * 1024.0);
    let ProcessStatus { open_files, open_files_max, .. } = ProcessStatus::read();
    for (name, help, value) in [
        ("process_cpu_seconds_total", "User and system CPU time.", sum(seconds(14), seconds(15))),
        (
            "process_start_time_seconds",
            "When the process started, in Unix time.",
            sum(row(&system, "btime"), seconds(22)),
        ),
        ("process_resident_memory_bytes", "Resident memory of the process.", bytes("VmRSS:")),
        ("process_virtual_memory_bytes", "Virtual memory of the process.", bytes("VmSize:")),
        ("process_threads", "Threads of the process.", row(&status, "Threads:")),
        ("process_open_fds", "Open files and sockets.", open_files.map(|count| count as f64)),
        ("process_max_fds", "The limit on open files and sockets.", open_files_max.map(|count| count as f64)),
    ] {
        page.single(name, help, value);
    }
}
