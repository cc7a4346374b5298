//! `triq backup` and `triq restore`

use std::fs::{File, OpenOptions};
use std::io::{BufReader, IsTerminal, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::{ArgGroup, Args};
use triq_core::CheckedBackup;

use crate::cli::ServeArguments;
use crate::config::Config;
use crate::remote::{Api, Connection, print};
use crate::{Failure, store};

#[derive(Debug, Args)]
pub(crate) struct BackupArguments {
    /// It gets every message, session, definition and password hash, so only its owner may read it
    file: PathBuf,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("store").required(true)))]
pub(crate) struct RestoreArguments {
    /// What `triq backup` has written
    file: PathBuf,

    /// Into the embedded store in this folder
    #[arg(long, value_name = "DIR", group = "store")]
    data_dir: Option<PathBuf>,

    /// Into this FoundationDB
    #[arg(long, value_name = "FILE", group = "store")]
    fdb_cluster_file: Option<PathBuf>,

    /// The nodes' configuration file, for its fdb.prefix
    #[arg(long, value_name = "FILE", env = "TRIQ_CONFIG")]
    config: Option<PathBuf>,
}

/// Tells on standard error how far a long job has got: in place on a terminal, and elsewhere in a line now and then.
struct Progress(Instant);

impl Progress {
    fn tell(&mut self, text: impl FnOnce() -> String) {
        let (pause, end) = if std::io::stderr().is_terminal() { (200, '\r') } else { (10_000, '\n') };
        if self.0.elapsed() >= Duration::from_millis(pause) {
            self.0 = Instant::now();
            eprint!("{}{end}", text());
        }
    }
}

fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

fn check(path: &Path) -> Result<CheckedBackup<BufReader<File>>, Failure> {
    Ok(CheckedBackup::check(BufReader::new(File::open(path)?))?)
}

impl BackupArguments {
    /// An older file of the same name is only replaced by one that is whole and on disk.
    pub(crate) fn run(self) -> Result<(), Failure> {
        let source = Api::new(self.connection)?.download("/api/v5/backup")?;
        let partial = self.file.with_added_extension("partial");
        let saved = save(source, &partial).and_then(|bytes| {
            check(&partial)?;
            std::fs::rename(&partial, &self.file)?;
            File::open(std::path::absolute(&self.file)?.parent().unwrap_or(Path::new("/")))?.sync_all()?;
            Ok(bytes)
        });
        let bytes = saved.map_err(|error| {
            let _ = std::fs::remove_file(&partial);
            format!("cannot write {}: {error}", self.file.display())
        })?;
        print(&format!("Wrote {} to {}.", megabytes(bytes), self.file.display()))
    }
}

fn save(mut source: impl Read, path: &Path) -> Result<u64, Failure> {
    // What an earlier attempt has left may be readable by others.
    let _ = std::fs::remove_file(path);
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    let (mut bytes, mut progress) = (0, Progress(Instant::now()));
    while let more @ 1.. = std::io::copy(&mut source.by_ref().take(1 << 20), &mut file)? {
        bytes += more;
        progress.tell(|| format!("Saved {}", megabytes(bytes)));
    }
    file.flush()?;
    file.sync_all()?;
    Ok(bytes)
}

impl RestoreArguments {
    pub(crate) fn run(self) -> Result<(), Failure> {
        let Self { file, data_dir, fdb_cluster_file, config } = self;
        let refused = |error: Failure| format!("cannot restore {}: {error}", file.display());
        // First, since opening an embedded store makes its folder.
        let backup = check(&file).map_err(refused)?;
        let arguments =
            ServeArguments { data_dir: data_dir.unwrap_or_default(), fdb_cluster_file, config, ..Default::default() };
        let opened = store::open(&arguments, &Config::load(&arguments)?)?;
        let mut progress = Progress(Instant::now());
        let restoring = backup.restore(&*opened.store, |done, all| {
            progress.tell(|| format!("Restored {} of {}", megabytes(done), megabytes(all)));
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(restoring).map_err(|error| refused(error.into()))?;
        print(&format!("Restored {}.", file.display()))
    }
}
