//! Mosquitto's password and ACL files.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use triq_core::access::TopicPermission;
use triq_core::topic::Pattern;

use super::{Entry, foreign};

/// Those that say something, with their numbers.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

fn hash(text: &str) -> Option<(&'static str, String)> {
    let decode = |text: &str| BASE64_STANDARD.decode(text).ok();
    match *text.split('$').collect::<Vec<_>>() {
        ["", "6", salt, hash] => Some(foreign("suffix", "sha512", &decode(salt)?, &decode(hash)?)),
        ["", "7", rounds, salt, hash] => Some(foreign(rounds, "sha512", &decode(salt)?, &decode(hash)?)),
        ["", "argon2id", ..] => Some(("argon2id", text.into())),
        _ => None,
    }
}

pub(super) fn users(text: &str) -> Result<Vec<Entry>, String> {
    let entry = |line: &str| {
        let (name, text) = line.split_once(':').ok_or("it is not user:hash")?;
        let hash = hash(text.trim()).ok_or("the hash is not one that mosquitto_passwd makes")?;
        Entry { name: name.trim().into(), hash, is_superuser: false }.checked()
    };
    lines(text).map(|(number, line)| entry(line).map_err(|why| format!("line {number}: {why}"))).collect()
}

#[derive(Default)]
pub(super) struct Acl {
    by_user: HashMap<String, TopicPermission>,
    patterns: TopicPermission,
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once([' ', '\t']).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

impl Acl {
    /// `notes` is told of each rule that means something else in triq.
    pub(super) fn read(text: &str, is_user: impl Fn(&str) -> bool, notes: &mut Vec<String>) -> Result<Self, String> {
        notes.push(
            "A subscription must lie within one of its user's filters. Mosquitto grants any, such as #, and filters at delivery."
                .into(),
        );
        let (mut acl, mut user) = (Self::default(), None);
        for (number, line) in lines(text) {
            let mut note = |what: &str| notes.push(format!("Line {number} of the ACL: {what}."));
            let (kind, rest) = first_word(line);
            let (access, filter) = match first_word(rest) {
                (access @ ("read" | "write" | "readwrite" | "deny"), filter) if !filter.is_empty() => (access, filter),
                _ => ("readwrite", rest),
            };
            let (topics, filled) = match (kind, user) {
                ("user", _) => {
                    user = Some(rest);
                    if !is_user(rest) {
                        note("this user has no password, and is left out");
                    }
                    continue;
                }
                ("topic", None) => {
                    note("it is for anonymous clients, which triq does not let in");
                    continue;
                }
                ("topic", Some(name)) => (acl.by_user.entry(name.into()).or_default(), filter.to_owned()),
                ("pattern", _) => (&mut acl.patterns, filter.replace("%u", "${username}").replace("%c", "${clientid}")),
                _ => return Err(format!("line {number}: it is not a user, a topic or a pattern")),
            };
            Pattern::from_filter(filter).map_err(|error| format!("line {number}: {error}"))?;
            if ["${", "{username}", "{client_id}", "{vhost}"].iter().any(|placeholder| filter.contains(placeholder)) {
                return Err(format!("line {number}: triq would take a part of this topic for a placeholder"));
            }
            match access {
                "deny" if kind == "pattern" => {
                    note("it refuses any subscription that could match, and overrides a user's own rules")
                }
                "deny" => note("it refuses any subscription that could match, such as #"),
                _ if filter.starts_with("$SYS") => {
                    note("triq publishes only client events under $SYS, in $SYS/brokers/")
                }
                _ if filter.starts_with(['#', '+']) => note("here it also covers topics that start with $"),
                _ => {}
            }
            let filled = if access == "deny" { format!("{}{filled}", TopicPermission::DENY) } else { filled };
            topics.write.extend((access != "read").then(|| filled.clone()));
            topics.read.extend((access != "write").then_some(filled));
        }
        Ok(acl)
    }

    pub(super) fn of(&self, user: &str) -> TopicPermission {
        let mut topics = self.by_user.get(user).cloned().unwrap_or_default();
        topics.write.extend_from_slice(&self.patterns.write);
        topics.read.extend_from_slice(&self.patterns.read);
        topics
    }
}
