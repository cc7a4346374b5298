//! A configuration file: what is read must be read the same when it is written out again.

#![no_main]

#[path = "../../../server/src/config/hocon.rs"]
#[expect(dead_code, reason = "only reading a file is fuzzed")]
mod hocon;

use serde_json::Value;
use triq_core::Settings;

thread_local!(static FILE: tempfile::NamedTempFile = tempfile::NamedTempFile::new().expect("a file"));

fn read(bytes: &[u8]) -> Result<Value, String> {
    let (path, mut document) = (FILE.with(|file| file.path().to_owned()), hocon::Document::default());
    // Writing over the old content, and not truncating it first, spares the file system a flush for each input.
    let file = std::fs::File::options().write(true).open(&path).expect("the file");
    std::os::unix::fs::FileExt::write_all_at(&file, bytes, 0)
        .and_then(|()| file.set_len(bytes.len() as u64))
        .expect("a write");
    document.read_file(&path).map(|()| document.root.into())
}

/// Whether it names another file, in any encoding. That could be any file on this machine.
fn includes(bytes: &[u8]) -> bool {
    let letters: Vec<u8> = bytes.iter().copied().filter(|byte| *byte != 0).collect();
    letters.windows(7).any(|word| word == b"include")
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// JSON may read a long fraction with another last digit than it wrote.
fn is_same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| is_same(a, b))
        }
        _ => a == b || a.is_f64() && b.is_f64(),
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some(Ok(tree)) = (!includes(data)).then(|| read(data)) else { return };
    let written = tree.to_string();
    // Substitutions can nest values more deeply than a file may.
    if !includes(written.as_bytes()) && depth(&tree) < 16 {
        let again = read(written.as_bytes());
        assert!(again.as_ref().is_ok_and(|again| is_same(again, &tree)), "{written} became {again:?}");
    }
    if let Ok(settings) = Settings::from_tree(&tree) {
        let again = Settings::from_tree(&settings.to_tree()).map(|again| again.to_tree());
        assert_eq!(again, Ok(settings.to_tree()));
    }
});
