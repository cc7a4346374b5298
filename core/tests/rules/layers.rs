//! The direction of imports between the core's folders.

use std::path::{Path, PathBuf};

/// Each may import only from those before it, so there can be no cycle.
const LAYERS: [&str; 15] = [
    "model", "system", "store", "queue", "shard", "catalog", "cluster", "routing", "runtime", "txn", "client", "admin",
    "sessions", "node", "testing",
];
/// What would give a layer I/O or a clock. Queues and shards use only the encodings and the keys of `store`.
const WITHOUT_IO: [(&str, &[&str]); 3] = [
    ("model", &["tokio", "SystemTime", "Instant", "triq_storage"]),
    ("queue", &["tokio", "SystemTime", "Instant", "crate::system", "async "]),
    ("shard", &["tokio", "SystemTime", "Instant", "crate::system", "async "]),
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

/// What is wrong with the source of the file at `path`, which is relative to `src`.
fn faults(path: &Path, source: &str) -> Vec<String> {
    let layer = path.iter().next().unwrap().to_str().unwrap();
    let Some(place) = LAYERS.iter().position(|known| *known == layer) else {
        return vec![format!("{} is in no layer", path.display())];
    };
    // This many `super`s lead from the file's module to the crate's root.
    let mut depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
    let mut faults = Vec::new();
    for line in source.lines().map(|line| line.split("//").next().unwrap()) {
        depth += usize::from(line == "mod tests {");
        let names =
            line.split("crate::").skip(1).map(|rest| rest.split(|c: char| !c.is_alphanumeric()).next().unwrap());
        let is_against_the_order = names.into_iter().any(|name| !LAYERS[..=place].contains(&name));
        let forbidden = WITHOUT_IO.iter().filter(|(pure, _)| *pure == layer).flat_map(|(_, words)| *words);
        let mut forbidden = forbidden.copied().chain(["crate as ", "triq_core::"]);
        if is_against_the_order || line.contains(&"super::".repeat(depth)) || forbidden.any(|word| line.contains(word))
        {
            faults.push(format!("{}: {}", path.display(), line.trim()));
        }
    }
    faults
}

#[test]
fn each_layer_imports_only_from_those_before_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let sources = files(&root).into_iter().filter(|file| *file != root.join("lib.rs"));
    let all: Vec<String> = sources
        .flat_map(|file| faults(file.strip_prefix(&root).unwrap(), &std::fs::read_to_string(&file).unwrap()))
        .collect();
    assert!(all.is_empty(), "see the layers in docs/architecture.md:\n{}", all.join("\n"));
}

#[test]
fn every_way_to_name_a_later_layer_is_noticed() {
    for (path, source) in [
        ("store/blob.rs", "use crate::runtime::ports::Ports;"),
        ("store/blob.rs", "use crate::Broker;"),
        ("store/blob.rs", "use crate::{model::ids::NodeId, node::broker::Broker};"),
        ("store/blob.rs", "fn f(broker: &super::super::Broker) {}"),
        ("store/mod.rs", "use super::node::broker::Broker;"),
        ("queue/mod.rs", "use crate::system::clock::Clock;"),
        ("helpers.rs", ""),
    ] {
        assert_eq!(faults(Path::new(path), source).len(), 1, "{path}: {source}");
    }
    assert!(faults(Path::new("store/blob.rs"), "use crate::model::ids::NodeId;\nuse super::layout;").is_empty());
}
