//! [`FdbServer`]: a real `fdbserver` from `PATH`, on loopback, with a database of its own.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::{Launch, Proxy};

pub struct FdbServer {
    child: Child,
    /// Where clients reach it, and where it listens.
    addresses: [String; 2],
    folder: TempDir,
}

impl FdbServer {
    pub fn start() -> Self {
        Self::start_behind(None)
    }

    /// With a proxy, all its clients come through that.
    pub fn start_behind(proxy: Option<&Proxy>) -> Self {
        let server = Self::launch(proxy);
        let mut fdbcli = Command::new("fdbcli");
        fdbcli.arg("-C").arg(server.cluster_file()).args(["--timeout", "60", "--exec", "configure new single ssd"]);
        let output = fdbcli.output().expect("fdbcli is not on PATH");
        assert!(output.status.success(), "{output:?}");
        server
    }

    pub fn start_without_database() -> Self {
        Self::launch(None)
    }

    fn launch(proxy: Option<&Proxy>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let listen = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let public = proxy.inspect(|proxy| proxy.lead_to(listen)).map_or(listen, Proxy::address);
        std::fs::write(folder.path().join("fdb.cluster"), format!("triq:test@{public}\n")).unwrap();
        let addresses = [public, listen].map(|address| address.to_string());
        Self { child: spawn(&folder, &addresses), addresses, folder }
    }

    pub fn cluster_file(&self) -> PathBuf {
        self.folder.path().join("fdb.cluster")
    }

    /// Makes a launch that of a node on this database.
    pub fn node(&self, launch: Launch) -> Launch {
        launch.arguments(&["--fdb-cluster-file", self.cluster_file().to_str().unwrap(), "--cluster", "127.0.0.1:0"])
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(&self.folder, &self.addresses);
    }
}

impl Drop for FdbServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn(folder: &TempDir, [public, listen]: &[String; 2]) -> Child {
    let mut command = Command::new("fdbserver");
    command.current_dir(folder.path()).args(["-C", "fdb.cluster", "-p", public, "-l", listen, "-d", "data", "-L", "."]);
    // By default it stops taking writes on a disk that is 95% full, however large.
    command.arg("--knob_min_available_space_ratio=0");
    command.stdout(Stdio::null()).spawn().expect("fdbserver is not on PATH")
}
