//! [`Watermark`]: how many groups the embedded store has confirmed, kept outside the store.
//!
//! A journal that ends too early looks the same whether a crash tore its last write, which was never confirmed, or the
//! disk lost confirmed ones. The watermark tells them apart.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::folder::read_if_there;

pub(super) const FILE_NAME: &str = "watermark";

/// 0 if the file is missing or was itself cut short.
pub(super) fn read(folder: &Path) -> io::Result<u64> {
    let stored = read_if_there(&folder.join(FILE_NAME))?;
    Ok(stored.and_then(|count| count.first_chunk().copied()).map_or(0, u64::from_be_bytes))
}

pub(super) struct Watermark(File);

impl Watermark {
    pub(super) fn open(folder: &Path) -> io::Result<Self> {
        File::options().write(true).create(true).truncate(false).open(folder.join(FILE_NAME)).map(Self)
    }

    /// Not synced: after a power cut it may be behind the store, which is harmless, but it is never ahead.
    pub(super) fn set(&self, count: u64) -> io::Result<()> {
        self.0.write_all_at(&count.to_be_bytes(), 0)
    }
}
