//! The kinds of stored record, read from the core's source so that a new one cannot be overlooked.

use std::collections::BTreeSet;

use super::*;

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../core/src").join(path)
}

/// What stands between each `before` in the text and the next `after`.
fn between<'a>(text: &'a str, before: &'a str, after: char) -> impl Iterator<Item = &'a str> {
    text.split(before).skip(1).filter_map(move |rest| Some(rest.split_once(after)?.0))
}

fn in_the_source() -> BTreeSet<String> {
    let read = |path: PathBuf| std::fs::read_to_string(path).unwrap();
    let layout = read(source("store/layout.rs"));
    let (top, rest) = layout.split_once("impl NodeKeys").unwrap();
    let (node, queue) = rest.split_once("impl QueueKeys").unwrap();
    let mut kinds: BTreeSet<String> = between(top, "Key::new(b'", '\'').map(String::from).collect();
    for (owner, keys) in [('n', node), ('q', queue)] {
        let shared = between(top, "prefix.into()).byte(b'", '\'');
        kinds.extend(between(keys, ".byte(b'", '\'').chain(shared).map(|tag| format!("{owner} {tag}")));
    }
    kinds.extend(between(&read(source("definitions/records.rs")), " kind(", ')').map(|kind| format!("D {kind}")));
    // A space is a constant that is put to, or that names the index beside a record.
    let all: String = files(&source("")).into_iter().map(read).collect();
    for declaration in between(&all, "const ", ';') {
        if let Some((name, space)) = declaration.split_once(": &str = ")
            && [".put(", "Some(("].iter().any(|call| all.contains(&format!("{call}{name}, ")))
        {
            kinds.insert(format!("K {}", space.trim_matches('"')));
        }
    }
    kinds
}

/// A key's tag, and its kind under that tag.
fn of_key(key: &[u8]) -> Vec<String> {
    let tag = char::from(key[0]);
    match tag {
        'n' | 'q' => vec![format!("{tag} {}", char::from(key[9]))],
        'D' => vec![tag.into(), format!("D {}", key[1])],
        'K' => vec![tag.into(), format!("K {}", key[1..].split(|byte| *byte == 0).next().unwrap().escape_ascii())],
        _ => vec![tag.into()],
    }
}

pub(super) fn assert_all_are_among(entries: &[(Bytes, Bytes)]) {
    let (stored, known) = (entries.iter().flat_map(|(key, _)| of_key(key)).collect(), in_the_source());
    let (missing, unknown): (Vec<_>, Vec<_>) =
        (known.difference(&stored).collect(), stored.difference(&known).collect());
    assert!(missing.is_empty(), "no record of these kinds is stored: {missing:?}");
    assert!(unknown.is_empty(), "these kinds were not found in the source: {unknown:?}");
}
