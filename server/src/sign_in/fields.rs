//! [`Fields`]: reading a source's keys. No message repeats a value, since any may be a secret.

use std::path::Path;
use std::time::Duration;

use serde_json::{Map, Value};
use triq_core::Span;

use crate::accounts::read_secret;

pub(super) struct Fields {
    key: String,
    unread: Map<String, Value>,
    ignored: Vec<String>,
}

impl Fields {
    pub(super) fn new(key: &str, section: Value) -> Result<Self, String> {
        let Value::Object(unread) = section else { return Err("it is not a section, in braces".into()) };
        Ok(Self { key: key.into(), unread, ignored: Vec::new() })
    }

    pub(super) fn take(&mut self, name: &str) -> Option<Value> {
        self.unread.remove(name).filter(|value| !value.is_null())
    }

    pub(super) fn text(&mut self, name: &str) -> Result<Option<String>, String> {
        self.take(name).map(|value| text(name, value)).transpose()
    }

    pub(super) fn needed(&mut self, name: &str) -> Result<String, String> {
        self.text(name)?.ok_or_else(|| format!("{name} is missing"))
    }

    /// As it stands, or what is in the file that `file://` names.
    pub(super) fn secret(&mut self, name: &str) -> Result<Option<String>, String> {
        self.text(name)?.map(|text| from_file(name, text)).transpose()
    }

    pub(super) fn flag(&mut self, name: &str, default: bool) -> Result<bool, String> {
        self.take(name)
            .map_or(Some(default), |value| flag(&value))
            .ok_or_else(|| format!("{name} is not true or false"))
    }

    pub(super) fn number(&mut self, name: &str, default: u64) -> Result<u64, String> {
        let number = |value: Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
        self.take(name).map_or(Some(default), number).ok_or_else(|| format!("{name} is not a whole number"))
    }

    pub(super) fn duration(&mut self, name: &str, default: Duration) -> Result<Duration, String> {
        let duration = |value| serde_json::from_value::<Span>(value).ok().map(|span| Duration::from_millis(span.ms()));
        self.take(name).map_or(Some(default), duration).ok_or_else(|| format!("{name} is not a duration"))
    }

    pub(super) fn list(&mut self, name: &str) -> Result<Vec<String>, String> {
        super::items(self.take(name).unwrap_or_default()).into_iter().map(|item| text(name, item)).collect()
    }

    /// A section of texts, or a list of sections that each have a `name` and a `value`.
    pub(super) fn pairs(&mut self, name: &str) -> Result<Vec<(String, String)>, String> {
        match self.take(name) {
            None => Ok(Vec::new()),
            Some(Value::Object(pairs)) => pairs.into_iter().map(|(key, value)| Ok((key, text(name, value)?))).collect(),
            Some(Value::Array(pairs)) => {
                pairs.iter().map(|it| Ok((text(name, it["name"].clone())?, text(name, it["value"].clone())?))).collect()
            }
            Some(_) => Err(format!("{name} is not a section, in braces")),
        }
    }

    /// For a rule that triq lacks.
    pub(super) fn refuse(&mut self, name: &str) -> Result<(), String> {
        self.take(name).filter(|value| value != "").map_or(Ok(()), |_| Err(format!("triq has no {name}")))
    }

    /// For keys without which nobody more gets in.
    pub(super) fn ignore(&mut self, names: &str) {
        for name in names.split_whitespace() {
            self.take(name).inspect(|_| self.note(name));
        }
    }

    pub(super) fn note(&mut self, what: &str) {
        self.ignored.push(format!("{}.{what}", self.key));
    }

    /// Returns what was ignored. A key that is left over may be a misspelt check.
    pub(super) fn finish(self) -> Result<Vec<String>, String> {
        self.unread.keys().next().map_or(Ok(self.ignored), |name| Err(format!("triq has no setting {name} here")))
    }
}

fn text(name: &str, value: Value) -> Result<String, String> {
    if let Value::String(text) = value { Ok(text) } else { Err(format!("{name} needs a string, in quotes")) }
}

pub(super) fn flag(value: &Value) -> Option<bool> {
    value.as_bool().or_else(|| value.as_str()?.parse().ok())
}

pub(super) fn from_file(name: &str, text: String) -> Result<String, String> {
    let Some(path) = text.strip_prefix("file://").map(Path::new) else { return Ok(text) };
    let bytes = std::fs::read(path).map_err(|error| format!("{name}: cannot read {}: {error}", path.display()))?;
    read_secret(&bytes).ok_or_else(|| format!("{name}: {} is not text", path.display()))
}
