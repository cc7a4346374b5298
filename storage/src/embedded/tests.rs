//! Damage anywhere in a folder is either harmless or reported with the file's name.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;

use super::*;

type Contents = BTreeMap<Bytes, Bytes>;
type Files = BTreeMap<PathBuf, Vec<u8>>;

fn files(folder: &Path) -> Files {
    fn visit(path: &Path) -> Vec<PathBuf> {
        let Ok(entries) = path.read_dir() else { return vec![path.into()] };
        entries.flat_map(|entry| visit(&entry.unwrap().path())).collect()
    }
    visit(folder).into_iter().map(|path| (path.strip_prefix(folder).unwrap().into(), fs::read(path).unwrap())).collect()
}

fn folder_of(files: &Files) -> TempDir {
    // Opening a store takes a dozen fsyncs, which cost nothing in memory.
    let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    for (path, bytes) in files {
        fs::create_dir_all(folder.path().join(path).parent().unwrap()).unwrap();
        fs::write(folder.path().join(path), bytes).unwrap();
    }
    folder
}

async fn put(store: &EmbeddedStore, key: u8, bytes: usize) {
    let mut batch = Batch::default();
    batch.put(vec![key], vec![key; bytes]).put("last", vec![key]);
    store.commit(batch).await.unwrap();
}

async fn contents(folder: &Path) -> Result<Contents, String> {
    let store = EmbeddedStore::open(folder).map_err(|error| error.to_string())?;
    let page = store.scan(Bytes::new()..Bytes::from_static(b"\xFF"), PageLimit::DEFAULT).await;
    Ok(page.map_err(|error| error.to_string())?.entries.into_iter().collect())
}

/// A store with values in a table, in a blob file and in the journal alone.
async fn sample() -> (Files, Contents) {
    let folder = folder_of(&Files::new());
    let store = EmbeddedStore::open(folder.path()).unwrap();
    put(&store, 1, 10).await;
    put(&store, 2, 1100).await;
    store.keyspace.rotate_memtable_and_wait().unwrap();
    // Or a later start might, which would change the folder.
    store.keyspace.major_compact().unwrap();
    for key in 3..7 {
        put(&store, key, 10).await;
    }
    drop(store);
    // Opening it again also cuts the unused length off the journal.
    let contents = contents(folder.path()).await.unwrap();
    assert_eq!(contents.len(), 7);
    (files(folder.path()), contents)
}

/// Returns whether it was refused.
async fn assert_whole_or_named(files: &Files, file: &Path, whole: &Contents, case: &str) -> bool {
    let folder = folder_of(files);
    let error = match contents(folder.path()).await {
        Ok(found) => {
            assert!(found == *whole, "{file:?} {case}: it was served with other contents");
            return false;
        }
        Err(error) => error,
    };
    // A manifest and the pointer to it vouch for each other, as do the journal and the watermark.
    let named = match file.file_name().unwrap().to_str().unwrap() {
        name if name == "current" || name.starts_with('v') && name != "version" => file.parent().unwrap(),
        "0.jnl" if files.get(file).is_none_or(Vec::is_empty) => Path::new("journal"),
        _ => file,
    };
    assert!(error.contains(named.to_str().unwrap()), "{file:?} {case}: {error}");
    assert!(self::files(folder.path()) == *files, "{file:?} {case}: the folder was changed");
    true
}

/// `TRIQ_DAMAGE_STEP=1` tries every byte.
#[tokio::test]
async fn a_changed_byte_in_any_file_is_harmless_or_named() {
    let step = std::env::var("TRIQ_DAMAGE_STEP").map_or(37, |step| step.parse().unwrap());
    let (files, whole) = sample().await;
    let mut refused = Vec::new();
    for (file, bytes) in &files {
        for place in (0..bytes.len()).step_by(step) {
            let mut damaged = files.clone();
            damaged.get_mut(file).unwrap()[place] ^= 1 << (place % 8);
            if assert_whole_or_named(&damaged, file, &whole, &format!("at {place}")).await {
                refused.push(file.to_str().unwrap());
            }
        }
    }
    for kind in [".jnl", "1/tables/", "1/blobs/", "1/v", "1/current", "0/tables/"] {
        assert!(refused.iter().any(|file| file.contains(kind)), "nothing was refused in {kind}");
    }
}

#[tokio::test]
async fn a_file_that_is_missing_or_cut_short_is_harmless_or_named() {
    let (files, whole) = sample().await;
    for (file, bytes) in &files {
        for length in [None, Some(0), Some(bytes.len() / 2)] {
            let mut damaged = files.clone();
            damaged.remove(file);
            damaged.extend(length.map(|length| (file.clone(), bytes[..length].to_vec())));
            assert_whole_or_named(&damaged, file, &whole, &format!("cut to {length:?}")).await;
        }
    }
}

/// Where each batch of the sample's journal ends.
fn batch_ends(files: &Files) -> Vec<usize> {
    let trailers = memchr::memmem::find_iter(&files[Path::new("0.jnl")], &journal::TRAILER);
    trailers.map(|place| place + journal::TRAILER.len()).collect()
}

/// The sample with a second journal, which starts after this many commits. The first two are in tables too.
async fn sample_split_after(commits: usize) -> (Files, Contents) {
    let (mut files, whole) = sample().await;
    let end = batch_ends(&files)[commits - 1];
    let newer = files.get_mut(Path::new("0.jnl")).unwrap().split_off(end);
    files.insert("1.jnl".into(), newer);
    (files, whole)
}

#[tokio::test]
async fn a_missing_tree_is_named_and_the_other_is_left_alone() {
    let (files, whole) = sample().await;
    for tree in ["keyspaces/0", "keyspaces/1"].map(Path::new) {
        let mut damaged = files.clone();
        damaged.retain(|file, _| !file.starts_with(tree));
        assert!(assert_whole_or_named(&damaged, tree, &whole, "missing").await);
        damaged.remove(Path::new(watermark::FILE_NAME));
        assert!(assert_whole_or_named(&damaged, tree, &whole, "missing, and the watermark too").await);
    }
}

#[tokio::test]
async fn an_older_journal_may_be_gone_only_once_the_tables_hold_all_of_it() {
    for (commits, is_refused) in [(1, false), (2, false), (3, true)] {
        let (mut files, whole) = sample_split_after(commits).await;
        files.remove(Path::new("0.jnl"));
        let oldest = Path::new("1.jnl");
        assert_eq!(assert_whole_or_named(&files, oldest, &whole, "alone").await, is_refused);
        files.insert("2.jnl".into(), Vec::new());
        assert_eq!(assert_whole_or_named(&files, oldest, &whole, "sealed").await, is_refused);
    }
}

#[tokio::test]
async fn a_journals_first_commit_cannot_pass_for_an_older_one() {
    const SEQUENCE: Range<usize> = 5..13;
    let (mut files, whole) = sample_split_after(2).await;
    let newer = Path::new("1.jnl");
    files.get_mut(newer).unwrap()[SEQUENCE].fill(0);
    assert!(assert_whole_or_named(&files, newer, &whole, "after another").await);
    files.remove(Path::new("0.jnl"));
    assert!(assert_whole_or_named(&files, newer, &whole, "alone").await);
}

#[tokio::test]
async fn damage_in_an_older_journal_is_not_hidden_by_a_newer_one() {
    let (mut files, whole) = sample_split_after(4).await;
    let (ends, older) = (batch_ends(&files), Path::new("0.jnl"));
    assert!(!assert_whole_or_named(&files, older, &whole, "split").await);
    for from in [ends[2], ends[2] + 20, 0] {
        files.get_mut(older).unwrap()[from..].fill(0);
        assert!(assert_whole_or_named(&files, older, &whole, "zeroed").await);
    }
}

#[tokio::test]
async fn an_unconfirmed_write_with_a_hole_in_it_is_dropped() {
    let (mut files, mut whole) = sample().await;
    let last_value = batch_ends(&files)[4] + 40;
    files.get_mut(Path::new("0.jnl")).unwrap()[last_value] = 0;
    files.insert(watermark::FILE_NAME.into(), 5u64.to_be_bytes().into());
    whole.remove(&[6][..]);
    whole.insert("last".into(), vec![5].into());
    assert_eq!(contents(folder_of(&files).path()).await, Ok(whole));
}

#[tokio::test]
async fn without_the_watermark_it_goes_on_from_before_the_damage() {
    for (mut files, _) in [sample().await, sample_split_after(5).await] {
        let fourth_value = batch_ends(&files)[2] + 40;
        files.get_mut(Path::new("0.jnl")).unwrap()[fourth_value] = 0;
        files.remove(Path::new(watermark::FILE_NAME));
        let folder = folder_of(&files);
        put(&EmbeddedStore::open(folder.path()).unwrap(), 9, 10).await;
        let keys: Vec<u8> = contents(folder.path()).await.unwrap().keys().map(|key| key[0]).collect();
        assert_eq!(keys, [1, 2, 3, 9, b'l']);
    }
}

#[tokio::test]
async fn without_the_watermark_and_any_journal_it_goes_on_from_its_tables() {
    let (mut files, _) = sample().await;
    files.retain(|file, _| ![watermark::FILE_NAME, "0.jnl"].map(Path::new).contains(&&**file));
    let keys: Vec<u8> = contents(folder_of(&files).path()).await.unwrap().keys().map(|key| key[0]).collect();
    assert_eq!(keys, [1, 2, b'l']);
}

#[tokio::test]
async fn a_first_start_that_was_cut_short_is_made_up_for() {
    for made in 1..=3 {
        let files = ["lock", "0.jnl", "version"].into_iter().take(made).map(|name| (name.into(), Vec::new()));
        assert_eq!(contents(folder_of(&files.collect()).path()).await, Ok(Contents::new()));
    }
}
