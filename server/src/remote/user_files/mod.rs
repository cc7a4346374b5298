//! `triq user import`: another broker's users, turned into a definitions file.

mod emqx;
mod mosquitto;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::{Args, ValueEnum};
use ring::digest::{SHA256, digest};
use serde_json::json;
use triq_core::access::{PasswordHash, TopicPermission};

use super::api::read_file;
use super::output::cell;
use super::{Api, Run};
use crate::Failure;

/// What a definitions file calls the hashes of both brokers.
const IMPORTED: &str = "triq_imported";
/// Of JSON in one request.
const STEP_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Origin {
    Emqx,
    Mosquitto,
}

#[derive(Debug, Args)]
pub(crate) struct Import {
    /// `-` is standard input
    file: PathBuf,
    #[arg(long, value_name = "BROKER")]
    from: Origin,
    /// Mosquitto's ACL file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["write_topic", "read_topic"])]
    acl: Option<PathBuf>,
    /// Topics that each may publish to, such as 'devices/${username}/#'; may repeat
    #[arg(long, value_name = "FILTER")]
    write_topic: Vec<String>,
    /// Topics that each may subscribe to; may repeat
    #[arg(long, value_name = "FILTER")]
    read_topic: Vec<String>,
    #[command(flatten)]
    hashing: emqx::Hashing,
}

struct Entry {
    name: String,
    /// Its algorithm, and itself.
    hash: (&'static str, String),
    is_superuser: bool,
}

fn foreign(method: &str, digest: &str, salt: &[u8], hash: &[u8]) -> (&'static str, String) {
    (IMPORTED, format!("{method}${digest}${}${}", BASE64_STANDARD.encode(salt), BASE64_STANDARD.encode(hash)))
}

/// As EMQX would store it. With Argon2, a fleet's import would take an hour.
fn of_plain(password: &str) -> Result<(&'static str, String), String> {
    let salt: [u8; 16] = ring::rand::generate(&ring::rand::SystemRandom::new()).map_err(|_| "no randomness")?.expose();
    let hash = digest(&SHA256, &[&salt, password.as_bytes()].concat());
    (!password.is_empty())
        .then(|| foreign("prefix", "sha256", &salt, hash.as_ref()))
        .ok_or("the password is empty".into())
}

fn read_text(path: &Path) -> Result<String, Failure> {
    let bytes = read_file(path)?;
    let text =
        triq_core::decode_text(&bytes).ok_or_else(|| format!("{} is not UTF-8 or UTF-16 text", path.display()))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

impl Entry {
    /// So that a bad line stops the import before any of it is made.
    fn checked(self) -> Result<Self, String> {
        if !(1..=triq_core::NAME_BYTES_MAX).contains(&self.name.len())
            || self.name.contains(|c: char| c == ':' || c.is_control())
        {
            return Err("a name must have 1 to 255 bytes, and no colon or control character".into());
        }
        PasswordHash::imported(Some(self.hash.0), &self.hash.1)
            .map_err(|_| "the hash is not a usable one of that kind")?;
        Ok(self)
    }
}

impl Run for Import {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let (text, mut notes) = (read_text(&self.file)?, Vec::new());
        let entries = match self.from {
            Origin::Emqx if self.acl.is_some() => return Err("--acl is for Mosquitto's file".into()),
            Origin::Emqx => emqx::users(&text, &self.hashing),
            Origin::Mosquitto => mosquitto::users(&text),
        };
        let entries = entries.map_err(|problem| format!("{}: {problem}", self.file.display()))?;
        let mut entries: BTreeMap<_, _> = entries.into_iter().map(|entry| (entry.name.clone(), entry)).collect();
        if entries.is_empty() {
            return Err(format!("{} holds no users", self.file.display()).into());
        }
        let read_acl = |path: &Path| -> Result<_, Failure> {
            let acl = mosquitto::Acl::read(&read_text(path)?, |name| entries.contains_key(name), &mut notes);
            Ok(acl.map_err(|problem| format!("{}: {problem}", path.display()))?)
        };
        let acl = self.acl.as_deref().map(read_acl).transpose()?;
        let mut topics = TopicPermission { write: self.write_topic, read: self.read_topic };
        if acl.is_none() && topics == TopicPermission::default() {
            match self.from {
                Origin::Emqx => {
                    notes.push("Only superusers may use any topic: see --write-topic and --read-topic.".into())
                }
                Origin::Mosquitto => (topics.write, topics.read) = (vec!["#".into()], vec!["#".into()]),
            }
        }

        let existing = api.get("/api/users?columns=name,role")?;
        let existing = existing.as_array().map_or(&[][..], Vec::as_slice);
        if existing.is_empty() {
            return Err("add an administrator first, since everyone must sign in once there are users".into());
        }
        let mut clients = HashSet::new();
        for (name, role) in existing.iter().filter_map(|user| user["name"].as_str().zip(user["role"].as_str())) {
            // Or a device's password would come to open an operator's account.
            if role != "client" && entries.remove(name).is_some() {
                notes.push(format!("Left out {name}, which is the name of one of triq's {role}s."));
            }
            clients.extend(entries.contains_key(name).then_some(name));
        }
        if !clients.is_empty() {
            notes.push(format!("Replaced the passwords and permissions of {} that existed.", clients.len()));
        }

        let vhost = api.named_vhost.as_deref().unwrap_or(triq_core::DEFAULT_VHOST);
        let (mut count, mut rest) = (0, entries.into_values());
        while rest.len() > 0 {
            let (mut users, mut permissions, mut bytes) = (Vec::new(), Vec::new(), 0);
            while bytes < STEP_BYTES
                && let Some(Entry { name, hash: (algorithm, hash), is_superuser }) = rest.next()
            {
                let own = acl.as_ref().map_or_else(|| topics.clone(), |acl| acl.of(&name));
                let (names, own) = if is_superuser { (".*", None) } else { ("", Some(own)) };
                let user = json!({"name": name, "hashing_algorithm": algorithm, "password_hash": hash, "default_vhost": api.named_vhost});
                let permission = json!({"user": name, "vhost": vhost, "configure": names, "write": names, "read": names, "topics": own});
                bytes += user.to_string().len() + permission.to_string().len();
                users.push(user);
                permissions.push(permission);
            }
            let (sent, file) = (users.len(), json!({"users": users, "permissions": permissions}));
            let answer = api.send("POST", "/api/definitions?users=true&report=true", &file);
            let answer = answer.map_err(|error| format!("{error} ({count} users were imported before that)"))?;
            let skipped = answer["skipped"].as_array().map_or(&[][..], Vec::as_slice);
            notes.extend(skipped.iter().map(|what| format!("Left out {}.", cell(what))));
            count += sent.saturating_sub(skipped.len());
        }
        api.show(&json!({"imported": count, "notes": notes}), |_| {
            notes
                .iter()
                .fold(format!("Imported {count} users."), |all, note| all + "\n" + &super::output::printable(note))
        })
    }
}
