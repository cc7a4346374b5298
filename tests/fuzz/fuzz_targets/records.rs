//! Stored records: one from a compatibility fixture, with parts of it replaced. What is accepted must come back the
//! same once it has been written again.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use bytes::Bytes;
use triq_core::testing::reread;
use triq_storage::{EmbeddedStore, PageLimit, Store};

fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
    let Ok(entries) = from.read_dir() else { return std::fs::copy(from, to).map(drop) };
    std::fs::create_dir_all(to)?;
    entries.flatten().try_for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())))
}

static SAMPLES: LazyLock<Vec<(Bytes, Bytes)>> = LazyLock::new(|| ["format-1", "format-2"].map(samples).concat());

fn samples(fixture: &str) -> Vec<(Bytes, Bytes)> {
    let folder = tempfile::tempdir().expect("a folder");
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(fixture), folder.path()).expect("the fixture");
    let store = EmbeddedStore::open(folder.path()).expect("a store");
    let runtime = tokio::runtime::Builder::new_current_thread().build().expect("a runtime");
    let page = runtime.block_on(store.scan(Bytes::new()..Bytes::from_static(b"\xFF"), PageLimit::DEFAULT));
    page.expect("its records").entries.into_iter().filter(|(key, value)| reread(key, value).is_some()).collect()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&sample, mut edits)) = data.split_first_chunk() else { return };
    let (key, value) = &SAMPLES[usize::from(u16::from_be_bytes(sample)) % SAMPLES.len()];
    let mut value = value.to_vec();
    while let Some((&[high, low, removed, added], rest)) = edits.split_first_chunk() {
        let start = usize::from(u16::from_be_bytes([high, low])) % (value.len() + 1);
        let (new, rest) = rest.split_at(rest.len().min(added.into()));
        value.splice(start..value.len().min(start + usize::from(removed)), new.iter().copied());
        edits = rest;
    }
    // fancy-regex lets its sums of huge repeat counts overflow, which only a build with these checks takes for a fault.
    if b"DL".contains(&key[0]) && value.windows(2).any(|pair| matches!(pair, [b'{', b'0'..=b'9'])) {
        return;
    }
    // JSON may write a fraction with other digits than it read.
    if let Some(Ok(written)) = reread(key, &value) {
        let again = reread(key, &written).and_then(Result::ok).expect("what was written can be read");
        assert!(again == written || b"DL".contains(&key[0]), "{written:?} became {again:?}");
    }
});
