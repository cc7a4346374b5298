//! Tables and sentences for people, or JSON for programs.

use std::io::{self, IsTerminal, Write};

use serde_json::Value;

use super::Api;
use crate::Failure;

/// A name or a payload must not be able to move the cursor, retitle the window or forge a row.
pub(super) fn printable(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.into() }).collect()
}

pub(super) fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::String(text) if text.is_empty() => "\"\"".into(),
        Value::String(text) => printable(text),
        Value::Array(items) if items.is_empty() => "-".into(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(", "),
        other => printable(&other.to_string()),
    }
}

/// A reader that has seen enough, such as `head`, is no failure.
pub(crate) fn print(text: &str) -> Result<(), Failure> {
    emit(format!("{text}\n").as_bytes()).map(drop)
}

/// `false` if the reader has gone.
pub(super) fn emit(bytes: &[u8]) -> Result<bool, Failure> {
    match io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

pub(super) fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells =
            row.iter().zip(&widths).map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// Each column is a heading and a JSON pointer.
pub(super) fn table(items: &Value, columns: &[(&str, &str)], if_empty: &str) -> String {
    let cells = |item: &Value| columns.iter().map(|(_, at)| cell(item.pointer(at).unwrap_or(&Value::Null))).collect();
    let mut rows = vec![columns.iter().map(|(heading, _)| heading.to_string()).collect()];
    rows.extend(items.as_array().into_iter().flatten().map(cells));
    if rows.len() == 1 { if_empty.into() } else { aligned(&rows) }
}

/// An object's fields as rows for [`facts`].
pub(super) fn prefixed(object: &Value, prefix: &str) -> Vec<(String, Value)> {
    let all = object.as_object().into_iter().flatten();
    all.map(|(name, value)| (format!("{prefix}{}", name.replace('_', " ")), value.clone())).collect()
}

/// Some of an object's fields as rows for [`facts`]. `names` has spaces between them.
pub(super) fn picked(object: &Value, names: &str) -> Vec<(String, Value)> {
    names.split(' ').map(|name| (name.replace('_', " "), object[name].clone())).collect()
}

/// Names beside their values, without those that have none.
pub(super) fn facts(rows: Vec<(String, Value)>) -> String {
    let rows = rows.into_iter().filter(|(_, value)| !value.is_null());
    aligned(&rows.map(|(name, value)| vec![name, cell(&value)]).collect::<Vec<_>>())
}

impl Api {
    /// How much of each payload to ask for.
    pub(super) fn payload_bytes(&self) -> usize {
        const IN_A_TABLE: usize = 80;
        if self.wants_json { usize::MAX } else { IN_A_TABLE }
    }

    pub(super) fn show(&self, answer: &Value, for_people: impl FnOnce(&Value) -> String) -> Result<(), Failure> {
        print(&if self.wants_json { format!("{answer:#}") } else { for_people(answer) })
    }

    /// For a command that has nothing to tell but that it worked.
    pub(super) fn done(&self, sentence: String) -> Result<(), Failure> {
        self.show(&serde_json::json!({}), |_| printable(&sentence))
    }
}

/// Asks only at a terminal, so that scripts need no flag.
pub(super) fn confirm(question: &str, is_confirmed: bool) -> Result<(), Failure> {
    if is_confirmed || !io::stdin().is_terminal() {
        return Ok(());
    }
    eprint!("{} [y/N] ", printable(question));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    if matches!(answer.trim(), "y" | "Y" | "yes") { Ok(()) } else { Err("nothing was changed".into()) }
}
