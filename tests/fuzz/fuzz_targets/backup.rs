//! A backup whose checksums hold, whatever its blocks are. One that passes the check must restore.

#![no_main]

use std::io::Cursor;

use triq_core::CheckedBackup;
use triq_storage::MemoryStore;
use xxhash_rust::xxh3::xxh3_64_with_seed;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (mut file, mut checksum) = (b"triq backup 1\n".to_vec(), 0);
    // The first block gives the format's version, unless the input's own blocks change it.
    let version: &[u8] = b"\x01\x01F\x012";
    for block in [version].into_iter().chain(data.split(|byte| *byte == b'|')).chain([&[][..]]) {
        checksum = xxh3_64_with_seed(block, checksum);
        file.extend([&(block.len() as u32).to_be_bytes(), block, &checksum.to_be_bytes()].concat());
    }
    if let Ok(backup) = CheckedBackup::check(Cursor::new(file)) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
        runtime.block_on(backup.restore(&MemoryStore::default(), |_, _| {})).expect("it was checked");
    }
});
