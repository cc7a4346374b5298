//! Showing the rules in force with their sources, what is wrong with them, and what a change of them would remove.

use serde_json::Value;

use super::output::{cell, confirm, printable};
use crate::Failure;

/// The names that the dashboard has for the reasons, where they are not the reason itself.
const REASONS: [(&str, &str); 4] = [
    ("maxlen", "over the length limit"),
    ("delivery_limit", "delivery limit"),
    ("shard_limit", "over a shard limit"),
    ("no_key", "no key"),
];

pub(super) fn reason_name(reason: &str) -> &str {
    REASONS.iter().find(|(known, _)| *known == reason).map_or(reason, |(_, name)| name)
}

/// Rows for `facts`: each reason for which messages were removed, with its count.
pub(super) fn removals(stats: &Value) -> Vec<(String, Value)> {
    let occurred = stats["removed"].as_object().into_iter().flatten().filter(|(_, count)| **count != 0);
    occurred.map(|(reason, count)| (format!("removed: {}", reason_name(reason)), count.clone())).collect()
}

fn source_of(queue: &Value, rule: &str) -> Option<String> {
    let source = &queue["sources"][rule];
    Some(match source["kind"].as_str()? {
        "queue" => "its own".into(),
        kind => format!("from the {kind} {}", source["name"].as_str()?),
    })
}

/// Rows for `facts`: the rules of a queue or a stream, each with where it comes from.
pub(super) fn in_force(queue: &Value) -> Vec<(String, Value)> {
    let row = |(rule, value): (&String, &Value)| {
        let traced = source_of(queue, rule).map(|source| format!("{} ({source})", cell(value)).into());
        (rule.replace('_', " "), traced.unwrap_or_else(|| value.clone()))
    };
    let mut rows: Vec<_> = queue["rules"].as_object().into_iter().flatten().map(row).collect();
    rows.extend(source_of(queue, "dead_letters").map(|source| ("dead letters".into(), source.into())));
    rows
}

/// `text`, and below it the warnings in a reply.
pub(super) fn with_warnings(text: String, reply: &Value) -> String {
    let warnings = reply["warnings"].as_array().into_iter().flatten();
    warnings.fold(text, |text, warning| format!("{text}\nWarning: {}", cell(&warning["message"])))
}

/// Asks before a change whose preview has it remove messages. A script is only told.
pub(super) fn confirm_losses(preview: &Value, is_confirmed: bool) -> Result<(), Failure> {
    let count = |field: &str| preview[field].as_u64().unwrap_or(0);
    let consequences = [
        (count("removed"), "waiting messages are removed"),
        (count("expiring"), "messages go with queues that expire unless they are used"),
        (count("uncounted"), "queues get a lower limit and could not be counted"),
    ];
    let said = consequences.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
    let said = said.collect::<Vec<_>>().join(", and ");
    if said.is_empty() {
        return Ok(());
    }
    let first = preview["queues"][0]["name"].as_str().map(|name| format!(", most of all from {name}"));
    eprintln!("{}", printable(&format!("With this, {said}{}.", first.unwrap_or_default())));
    confirm("Go on?", is_confirmed)
}
