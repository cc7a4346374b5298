//! EMQX's files of users.

use std::collections::BTreeMap;

use clap::Args;
use serde_json::Value;

use super::{Entry, IMPORTED, foreign, of_plain};

const DIGESTS: [&str; 4] = ["md5", "sha", "sha256", "sha512"];

/// The file does not say how its hashes were made.
#[derive(Debug, Args)]
pub(super) struct Hashing {
    /// The name in EMQX's password_hash_algorithm
    #[arg(long, default_value = "sha256", value_parser = ["md5", "sha", "sha256", "sha512", "bcrypt", "pbkdf2"])]
    hash: String,
    /// Its salt_position
    #[arg(long, default_value = "prefix", value_parser = ["prefix", "suffix", "disable"])]
    salt_position: String,
    /// Its mac_fun, for pbkdf2
    #[arg(long, value_parser = DIGESTS, required_if_eq("hash", "pbkdf2"))]
    mac_fun: Option<String>,
    /// Its iterations, for pbkdf2
    #[arg(long, value_name = "COUNT", required_if_eq("hash", "pbkdf2"))]
    iterations: Option<u32>,
}

/// By the names of its columns, in lower case.
type Row = BTreeMap<String, String>;

fn from_hex(text: &str) -> Option<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok()).collect()
}

impl Hashing {
    fn of(&self, hash: &str, salt: &str) -> Result<(&'static str, String), String> {
        if self.hash == "bcrypt" || hash.starts_with("$2") {
            return Ok((IMPORTED, hash.into()));
        }
        let hash = from_hex(hash).ok_or("password_hash is not hexadecimal")?;
        Ok(match (self.hash.as_str(), self.iterations.zip(self.mac_fun.as_ref())) {
            ("pbkdf2", Some((rounds, digest))) => foreign(&rounds.to_string(), digest, salt.as_bytes(), &hash),
            (digest, _) if self.salt_position == "disable" => foreign("prefix", digest, b"", &hash),
            (digest, _) => foreign(&self.salt_position, digest, salt.as_bytes(), &hash),
        })
    }

    fn entry(&self, row: &Row) -> Result<Entry, String> {
        let field = |name: &str| row.get(name).map(String::as_str).filter(|text| !text.trim().is_empty());
        if field("namespace").is_some() {
            return Err(
                "triq has no namespaces; import each into a virtual host of its own, without that column".into()
            );
        }
        let hash = match (field("password_hash"), field("password")) {
            (Some(hash), _) => self.of(hash.trim(), field("salt").unwrap_or_default())?,
            (None, Some(password)) => of_plain(password)?,
            (None, None) => return Err("it has neither a password nor a password_hash".into()),
        };
        let is_superuser = match field("is_superuser").unwrap_or("false").trim().to_ascii_lowercase().as_str() {
            "true" | "1" => true,
            "false" | "0" => false,
            _ => return Err("is_superuser is neither true nor false".into()),
        };
        Entry { name: field("user_id").ok_or("it has no user_id")?.trim().into(), hash, is_superuser }.checked()
    }
}

fn json_rows(text: &str) -> Result<Vec<Row>, String> {
    // Serde's own words could quote a password.
    let rows: Vec<BTreeMap<String, Value>> = serde_json::from_str(text)
        .map_err(|error| format!("line {}: this is not a JSON list of users", error.line()))?;
    let plain = |value| match value {
        Value::String(text) => text,
        Value::Null => String::new(),
        other => other.to_string(),
    };
    Ok(rows.into_iter().map(|row| row.into_iter().map(|(name, value)| (name, plain(value))).collect()).collect())
}

fn csv_rows(text: &str) -> Result<Vec<Row>, String> {
    // Excel may name the separator on a line of its own.
    let text = text.strip_prefix("sep=").and_then(|rest| rest.split_once('\n')).map_or(text, |(_, rest)| rest);
    let separator = text.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    // As in EMQX, a space beside a separator is no part of a salt or a password.
    let mut reader =
        csv::ReaderBuilder::new().delimiter(separator).trim(csv::Trim::All).flexible(true).from_reader(text.as_bytes());
    let headers = reader.headers().map_err(|error| error.to_string())?;
    let names: Vec<_> = headers.iter().map(|name| name.to_ascii_lowercase()).collect();
    let mut rows = Vec::new();
    for record in reader.records() {
        let record = record.map_err(|error| error.to_string())?;
        match record.iter().collect::<Vec<_>>() {
            fields if fields.iter().all(|field| field.is_empty()) => {}
            fields if fields.len() != names.len() => {
                return Err(format!(
                    "user {}: it has {} fields, and the heading {}",
                    rows.len() + 1,
                    fields.len(),
                    names.len()
                ));
            }
            fields => rows.push(names.iter().cloned().zip(fields.into_iter().map(String::from)).collect()),
        }
    }
    Ok(rows)
}

pub(super) fn users(text: &str, hashing: &Hashing) -> Result<Vec<Entry>, String> {
    let rows = if text.trim_start().starts_with(['[', '{']) { json_rows(text) } else { csv_rows(text.trim_start()) }?;
    (1..).zip(&rows).map(|(number, row)| hashing.entry(row).map_err(|why| format!("user {number}: {why}"))).collect()
}
