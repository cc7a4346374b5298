//! A panic in any task or thread stops the process.
//!
//! By default a panic ends only its task, which would leave a dead queue behind a probe that still says ready. All that
//! was confirmed is stored, so stopping is as safe as any crash, and a fresh start serves the queue again.

pub(crate) fn stop_the_process() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        eprintln!("triq: stopping after a panic");
        // `exit` would run FoundationDB's destructors while its network thread still uses them.
        std::process::abort();
    }));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rustix::process::{Resource, Rlimit, setrlimit};

    const IS_CHILD: &str = "TRIQ_TEST_PANIC";

    /// The test runs itself again as a child process, in which the task panics.
    #[tokio::test]
    async fn a_task_that_panics_stops_the_process() {
        if std::env::var_os(IS_CHILD).is_some() {
            setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
            super::stop_the_process();
            tokio::spawn(async { panic!("a broken invariant") }).await.unwrap_err();
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["a_task_that_panics_stops_the_process", "--nocapture"]).env(IS_CHILD, "1");
        let output = child.output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains("a broken invariant"), "{said}");
    }
}
