//! [`Watermark`]: how many groups the embedded store has confirmed, kept outside the store.
//!
//! fjall takes any unreadable place in its journal for a write that a crash tore, and drops all that follows. That is
//! right for the last write, which was never confirmed, and a silent loss anywhere else. The watermark tells them apart.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub(crate) const FILE_NAME: &str = "watermark";

pub(crate) struct Watermark(File);

impl Watermark {
    /// Also returns the count, which is 0 if the file is new or was itself cut short.
    pub(crate) fn open(folder: &Path) -> io::Result<(Self, u64)> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(folder.join(FILE_NAME))?;
        let mut count = [0; 8];
        let count = file.read_exact_at(&mut count, 0).map_or(0, |()| u64::from_be_bytes(count));
        Ok((Self(file), count))
    }

    /// Not synced: after a power cut it may be behind the store, which is harmless, but it is never ahead.
    pub(crate) fn set(&self, count: u64) -> io::Result<()> {
        self.0.write_all_at(&count.to_be_bytes(), 0)
    }
}
