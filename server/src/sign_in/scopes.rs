//! [`ResourceServer`]: RabbitMQ's reading of an OAuth 2 token.

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};
use triq_core::access::{Glob, Grant, Objection, OutsideUser, Scope};
use triq_core::{Right, Role, Timestamp};

use super::fields::Fields;
use super::jwt::claim_is;

/// A short token could otherwise ask for a long claim many times over.
const CLAIM_BYTES_MAX: usize = 255;

pub(super) struct ResourceServer {
    audience: Option<String>,
    requires_expiry: bool,
    scope_prefix: String,
    scope_claims: Vec<String>,
    name_claims: Vec<String>,
}

impl ResourceServer {
    pub(super) fn read(fields: &mut Fields) -> Result<Option<Self>, String> {
        let Some(id) = fields.text("resource_server_id")? else { return Ok(None) };
        Ok(Some(Self {
            requires_expiry: fields.flag("require_exp", true)?,
            scope_prefix: fields.text("scope_prefix")?.unwrap_or_else(|| format!("{id}.")),
            scope_claims: [vec!["scope".into()], fields.list("additional_scopes_key")?].concat(),
            name_claims: [fields.list("preferred_username_claims")?, vec!["sub".into(), "client_id".into()]].concat(),
            audience: fields.flag("verify_aud", true)?.then_some(id),
        }))
    }

    pub(super) fn user(
        &self,
        claims: &Map<String, Value>,
        expiry: Option<Timestamp>,
    ) -> Result<OutsideUser, Objection> {
        let is_for_here = self.audience.as_ref().is_none_or(|id| claim_is(claims, "aud", id));
        if !is_for_here || self.requires_expiry && expiry.is_none() {
            return Err(Objection::WrongClaim);
        }
        let name = self.name_claims.iter().find_map(|name| claims.get(name)?.as_str()).ok_or(Objection::BadName)?;
        let lists = self.scope_claims.iter().filter_map(|name| claims.get(name));
        let texts = lists.flat_map(|list| list.as_array().map_or(std::slice::from_ref(list), Vec::as_slice));
        let words = texts.filter_map(Value::as_str).flat_map(str::split_whitespace);
        // In order, so that a renewed token which lists them otherwise gives the same rights.
        let mut words: Vec<_> = words.filter_map(|word| word.strip_prefix(&self.scope_prefix)).collect();
        words.sort_unstable();
        words.dedup();
        let scopes = words.iter().filter_map(|word| scope(word, claims)).collect();
        let mut user = OutsideUser::new(name, Grant::Scopes(scopes), expiry);
        user.tags = words.iter().filter_map(|word| word.strip_prefix("tag:")).map(String::from).collect();
        user.role = role_of(&user.tags);
        Ok(user)
    }
}

/// The role that RabbitMQ's tags stand for.
pub(super) fn role_of(tags: &[String]) -> Role {
    let roles = [("administrator", Role::Administrator), ("monitoring", Role::Viewer)];
    roles.into_iter().find(|(tag, _)| tags.iter().any(|it| it == tag)).map_or(Role::Client, |(_, role)| role)
}

/// `None` for one that is about something else.
fn scope(word: &str, claims: &Map<String, Value>) -> Option<Scope> {
    let (right, patterns) = word.split_once(':')?;
    let right = match right {
        "configure" => Right::Configure,
        "write" => Right::Write,
        "read" => Right::Read,
        _ => return None,
    };
    let (vhost, name, key) = match *patterns.split('/').collect::<Vec<_>>() {
        [vhost, name] => (vhost, name, "*"),
        [vhost, name, key] => (vhost, name, key),
        _ => return None,
    };
    Some(Scope::new(right, [glob(vhost, claims)?, glob(name, claims)?, glob(key, claims)?]))
}

/// A claim goes in after the text is split, so that a star in it stays a star.
fn glob(pattern: &str, claims: &Map<String, Value>) -> Option<Glob> {
    let decode = |text| percent_decode_str(text).decode_utf8().ok();
    let piece = |mut text| {
        let mut filled = String::new();
        while let Some((before, rest)) = str::split_once(text, '{') {
            let (name, after) = rest.split_once('}')?;
            let claim = || claims.get(name)?.as_str().filter(|it| it.len() <= CLAIM_BYTES_MAX && !it.contains('{'));
            filled += &decode(before)?;
            filled += if name == "vhost" { "{vhost}" } else { claim()? };
            text = after;
        }
        Some(filled + &decode(text)?)
    };
    pattern.split('*').map(piece).collect()
}
