//! [`Folder`]: looking over the store's files before fjall opens them, and naming the one behind an error.
//!
//! fjall checks tables and blob files as it reads them, but does not say which one failed. It does not check the
//! manifests that list them at all, and deletes whatever a manifest leaves out.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::journal::{self, Journal, take};
use super::watermark;
use crate::{OpenError, StoreError};

/// A process that was just killed may hold the lock for a moment more.
const LOCK_TRIES: usize = 3;
const LOCK_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Folder {
    path: PathBuf,
    /// The first damaged file, if any. Finding it reads every file, so that is done once.
    damaged: OnceLock<Option<PathBuf>>,
}

impl Folder {
    pub(super) fn new(path: &Path) -> Self {
        Self { path: path.into(), damaged: OnceLock::new() }
    }

    /// Clears away what a crash left unfinished. If it refuses, it has changed nothing. Returns the journals.
    pub(super) fn prepare(&self) -> Result<Vec<Journal>, OpenError> {
        let Some(_lock) = self.lock()? else { return Ok(Vec::new()) };
        self.inspect().map_err(|cause| self.refuse(cause))
    }

    /// `None` if no store was ever begun here.
    fn lock(&self) -> Result<Option<File>, OpenError> {
        // A backup may have left the file out, as it is empty.
        let is_a_store = self.path.join("keyspaces").exists();
        let file = match File::options().append(true).create(is_a_store).open(self.path.join("lock")) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file.map_err(|error| self.refuse(error))?,
        };
        for _ in 0..LOCK_TRIES {
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
                Err(TryLockError::Error(error)) => return Err(self.refuse(error)),
            }
        }
        Err(OpenError::Locked(self.path.clone()))
    }

    fn inspect(&self) -> io::Result<Vec<Journal>> {
        let (confirmed, trees, version) = (watermark::read(&self.path)?, self.trees()?, self.path.join("version"));
        let format = read_if_there(&version)?.unwrap_or_default();
        if format != journal::TRAILER {
            if confirmed > 0 || !trees.is_empty() || !journal::TRAILER.starts_with(&format) {
                return Err(io::Error::other(damaged(&version)));
            }
            // The first start was cut short, and fjall would stumble over these for good.
            let leftovers = [self.path.join("0.jnl"), version];
            return leftovers.iter().filter(|path| path.exists()).try_for_each(fs::remove_file).map(|()| Vec::new());
        }
        let mut journals = journal::read_all(&self.path)?;
        if let Some(file) = self.first_faulty(&trees, confirmed > 0 || journals.iter().any(Journal::has_groups))? {
            return Err(io::Error::other(damaged(&file)));
        }
        if let Some(journal) = journal::first_damaged(&journals, confirmed)? {
            return Err(io::Error::other(lost_commits(&journal.path.display())));
        }
        if journals.is_empty() && confirmed > 0 {
            return Err(io::Error::other(lost_commits(&"its journal")));
        }
        if journals.is_empty() {
            // When fjall has to make one, it forgets its sequence number, and so sees nothing in its tables.
            File::create(self.path.join("0.jnl"))?;
        }
        journal::cut_at_damage(&mut journals)?;
        Ok(journals)
    }

    /// A first start that was cut short may leave a tree unmade or half made, but only before the first commit.
    fn first_faulty(&self, trees: &[PathBuf], has_commits: bool) -> io::Result<Option<PathBuf>> {
        // Tree 0 lists the others, and fjall deletes those that it does not list.
        let [catalogue, usual] = ["0", "1"].map(|name| self.path.join("keyspaces").join(name));
        if !trees.contains(&catalogue) && (has_commits || trees.iter().any(|tree| holds_files(tree))) {
            return Ok(Some(catalogue));
        }
        if has_commits && trees.len() < 2 {
            return Ok(Some(usual));
        }
        for tree in trees {
            let faulty = match manifest(tree)? {
                Ok(path) => first_that_ends_badly(listed_files(tree, &path).unwrap_or_default())?,
                Err(file) => (has_commits || holds_files(tree)).then_some(file),
            };
            if faulty.is_some() {
                return Ok(faulty);
            }
        }
        Ok(None)
    }

    fn trees(&self) -> io::Result<Vec<PathBuf>> {
        let entries = match self.path.join("keyspaces").read_dir() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.map(|entry| Ok(entry?.path())),
        };
        entries.filter(|path: &io::Result<PathBuf>| !path.as_ref().is_ok_and(|path| !path.is_dir())).collect()
    }

    pub(super) fn refuse(&self, cause: impl ToString) -> OpenError {
        OpenError::Folder { path: self.path.clone(), cause: cause.to_string() }
    }

    pub(super) fn failed(&self, error: &fjall::Error) -> StoreError {
        StoreError::Failed(self.describe(error))
    }

    pub(super) fn describe(&self, error: &fjall::Error) -> String {
        let plain = match error {
            fjall::Error::Io(error) | fjall::Error::Storage(fjall::LsmError::Io(error)) => {
                let may_be_damage = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput);
                if error.raw_os_error().is_some() && !may_be_damage {
                    return error.to_string();
                }
                error.to_string()
            }
            fjall::Error::Poisoned => "a write to disk failed earlier".into(),
            error => format!("its files are damaged ({error:?})"),
        };
        self.damaged.get_or_init(|| self.find_damaged()).as_deref().map_or(plain, damaged)
    }

    /// The first table or blob file that is not as its manifest says.
    fn find_damaged(&self) -> Option<PathBuf> {
        let mut missing = None;
        for tree in self.trees().ok()? {
            let listed = manifest(&tree).ok().and_then(Result::ok).and_then(|path| listed_files(&tree, &path));
            for (path, expected) in listed.into_iter().flatten() {
                match checksum(&path) {
                    Ok(found) if found == expected => {}
                    // A compaction may have replaced it just now, so any other finding comes first.
                    Err(error) if error.kind() == ErrorKind::NotFound => missing = Some(path),
                    _ => return Some(path),
                }
            }
        }
        missing
    }
}

fn damaged(file: &Path) -> String {
    let state = if file.exists() { "damaged" } else { "missing" };
    format!("the file {} is {state}; restore a backup", file.display())
}

pub(super) fn lost_commits(place: &dyn std::fmt::Display) -> String {
    format!(
        "{place} is damaged, and confirmed commits cannot be read; restore a backup, or delete the file `{}` in the data \
         folder to go on without them",
        watermark::FILE_NAME
    )
}

fn holds_files(tree: &Path) -> bool {
    ["tables", "blobs"].iter().any(|kind| tree.join(kind).read_dir().is_ok_and(|mut files| files.next().is_some()))
}

/// A tree's manifest, or the file that is at fault. The file `current` gives its number and its checksum.
fn manifest(tree: &Path) -> io::Result<Result<PathBuf, PathBuf>> {
    let pointer = tree.join("current");
    let stored = read_if_there(&pointer)?.unwrap_or_default();
    let (Some(number), Some(expected)) = (stored.first_chunk(), stored.get(8..).and_then(<[u8]>::first_chunk)) else {
        return Ok(Err(pointer));
    };
    let path = tree.join(format!("v{}", u64::from_le_bytes(*number)));
    let is_whole = path.exists() && checksum(&path)? == u128::from_le_bytes(*expected);
    Ok(if is_whole { Ok(path) } else { Err(path) })
}

/// The tables and blob files in a manifest, each with its checksum.
fn listed_files(tree: &Path, manifest: &Path) -> Option<Vec<(PathBuf, u128)>> {
    let archive = sfa::Reader::new(manifest).ok()?;
    let section = |name: &[u8]| archive.toc().section(name)?.buf_reader(manifest).ok();
    let mut files = Vec::new();
    let mut read_list = |mut reader: &mut dyn Read, kind: &str, spare_bytes: usize| {
        for _ in 0..u32::from_le_bytes(take(&mut reader).ok()?) {
            let (id, [_kind_of_checksum], checksum) =
                (take(&mut reader).ok()?, take(&mut reader).ok()?, take(&mut reader).ok()?);
            files.push((tree.join(kind).join(u64::from_le_bytes(id).to_string()), u128::from_le_bytes(checksum)));
            reader.read_exact(&mut [0; 8][..spare_bytes]).ok()?;
        }
        Some(())
    };
    let mut tables = section(b"tables")?;
    let [levels] = take(&mut tables).ok()?;
    for _ in 0..levels {
        let [runs] = take(&mut tables).ok()?;
        (0..runs).try_for_each(|_| read_list(&mut tables, "tables", 8))?;
    }
    read_list(&mut section(b"blob_files")?, "blobs", 0)?;
    Some(files)
}

/// Tables and blob files end in a list of their sections. fjall allocates what that says before it checks it, and opens
/// a store that has lost its blob files.
fn first_that_ends_badly(files: Vec<(PathBuf, u128)>) -> io::Result<Option<PathBuf>> {
    const TRAILER_BYTES: u64 = 38;
    const LIST_BYTES_MAX: u64 = 4096;
    let ends_well = |path: &Path| {
        let mut file = File::open(path)?;
        let Some(end) = file.metadata()?.len().checked_sub(TRAILER_BYTES) else { return Ok(false) };
        file.seek(SeekFrom::Start(end))?;
        let (_format, expected, start) = (take::<6>(&mut file)?, take(&mut file)?, take(&mut file)?);
        let start = u64::from_le_bytes(start);
        let Some(bytes) = end.checked_sub(start).filter(|bytes| *bytes <= LIST_BYTES_MAX) else { return Ok(false) };
        let mut list = vec![0; bytes as usize];
        file.read_exact_at(&mut list, start).map(|()| xxh3_128(&list) == u128::from_le_bytes(expected))
    };
    for (path, _) in files {
        if !path.exists() || !ends_well(&path)? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

fn checksum(path: &Path) -> io::Result<u128> {
    let (mut file, mut hasher, mut buffer) = (File::open(path)?, Xxh3::new(), vec![0; 256 << 10]);
    while let read @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..read]);
    }
    Ok(hasher.digest128())
}

pub(super) fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    fs::read(path).map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}
