//! [`Triq`]: the real binary, in a folder of its own.

use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Endpoints, WAIT_LIMIT};

/// How to start the binary. A listener or a store that the arguments do not name gets a default of the test's own.
#[derive(Clone, Debug)]
pub struct Launch {
    binary: PathBuf,
    arguments: Vec<String>,
    environment: Vec<(String, String)>,
    config: Option<String>,
    open_files: Option<u32>,
    without_flag: Option<&'static str>,
}

impl Launch {
    pub fn new(binary: impl Into<PathBuf>) -> Self {
        Self {
            binary: binary.into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            config: None,
            open_files: None,
            without_flag: None,
        }
    }

    pub fn arguments(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|argument| argument.to_string()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// The text of a file for `--config`.
    pub fn config(self, text: &str) -> Self {
        Self { config: Some(text.into()), ..self }
    }

    /// For a protocol whose listeners the file gives.
    pub fn without_flag(self, flag: &'static str) -> Self {
        Self { without_flag: Some(flag), ..self }
    }

    /// A limit that it cannot raise.
    pub fn open_files(self, limit: u32) -> Self {
        Self { open_files: Some(limit), ..self }
    }

    /// Returns once `/readyz` answers 200.
    pub fn start(self) -> Triq {
        let triq = self.start_unready();
        triq.wait_until_ready();
        triq
    }

    /// Returns once it listens.
    pub fn start_unready(self) -> Triq {
        let folder = tempfile::tempdir().unwrap();
        let mut child = self.spawn(folder.path());
        Triq { endpoints: read_endpoints(&mut child, folder.path()), launch: self, child, folder }
    }

    /// For a start that must fail. Returns all that it wrote to standard error.
    pub fn refusal(self) -> String {
        let folder = tempfile::tempdir().unwrap();
        assert!(!wait_for_exit(&mut self.spawn(folder.path())).success());
        read_log(folder.path())
    }

    /// Returns at once.
    pub fn spawn(&self, folder: &Path) -> Child {
        let mut command = Command::new(self.open_files.map_or(&*self.binary, |_| Path::new("sh")));
        if let Some(limit) = self.open_files {
            command.args(["-c", &format!("ulimit -n {limit} && exec \"$@\""), "sh"]).arg(&self.binary);
        }
        command.current_dir(folder).arg("serve").args(&self.arguments).envs(self.environment.iter().cloned());
        for flag in ["--mqtt", "--resp", "--amqp", "--http"] {
            if !self.arguments.iter().any(|argument| argument == flag) && self.without_flag != Some(flag) {
                command.args([flag, "127.0.0.1:0"]);
            }
        }
        if let Some(config) = &self.config {
            std::fs::write(folder.join("triq.conf"), config).unwrap();
            command.args(["--config", "triq.conf"]);
        }
        command.stderr(File::create(folder.join("log")).unwrap()).spawn().unwrap()
    }
}

/// It is killed when dropped, and its log is printed if the test has failed.
pub struct Triq {
    launch: Launch,
    child: Child,
    folder: TempDir,
    endpoints: Endpoints,
}

impl std::ops::Deref for Triq {
    type Target = Endpoints;

    fn deref(&self) -> &Endpoints {
        &self.endpoints
    }
}

impl Triq {
    /// Since it was last started.
    pub fn log(&self) -> String {
        read_log(self.folder.path())
    }

    /// The address in a start-up line, such as that for `cluster`.
    pub fn address_of(&self, listener: &str) -> Option<SocketAddr> {
        address_in(&self.log(), listener)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.folder.path().join("triq-data")
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_for_exit(&mut self.child)
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// SIGTERM, and the wait for its end.
    pub fn stop(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait_for_exit()
    }

    /// Kills it if it runs, and starts it on the same data. Its ports change.
    pub fn restart(&mut self) {
        self.kill();
        self.child = self.launch.spawn(self.folder.path());
        self.endpoints = read_endpoints(&mut self.child, self.folder.path());
        self.wait_until_ready();
    }

    pub fn wait_until_ready(&self) {
        wait_for("readiness", || self.try_request("GET", "/readyz", None).ok().filter(|(status, _)| *status == 200));
    }
}

impl Drop for Triq {
    fn drop(&mut self) {
        self.kill();
        let log = self.log();
        if std::thread::panicking() {
            eprintln!("--- log of triq ---\n{log}");
        } else {
            assert!(!log.contains("panicked at"), "triq panicked:\n{log}");
        }
    }
}

pub(crate) fn wait_for<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_LIMIT;
    loop {
        match ask() {
            Some(answer) => return answer,
            None => assert!(Instant::now() < deadline, "gave up waiting for {what}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn wait_for_exit(child: &mut Child) -> ExitStatus {
    wait_for("triq to end", || child.try_wait().unwrap())
}

fn read_log(folder: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(folder.join("log")).unwrap_or_default()).into()
}

fn address_in(log: &str, listener: &str) -> Option<SocketAddr> {
    let (_, rest) = log.split_once(&format!("listening for {listener} on "))?;
    rest.split_once(['\n', '"'])?.0.parse().ok()
}

fn read_endpoints(child: &mut Child, folder: &Path) -> Endpoints {
    wait_for("the listeners", || {
        let log = read_log(folder);
        assert!(child.try_wait().unwrap().is_none(), "triq ended:\n{log}");
        // HTTP's line is the last. A listener that is off gets port 0, which nothing can connect to.
        let http = address_in(&log, "http")?;
        let address = |listener| address_in(&log, listener).unwrap_or(([127, 0, 0, 1], 0).into());
        Some(Endpoints { mqtt: address("mqtt"), resp: address("resp"), amqp: address("amqp"), http })
    })
}
