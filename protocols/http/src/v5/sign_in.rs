//! Trading a password for a token, API keys, and the sources of sign-ins.

use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::access::{ApiKey, NewKey, User};
use triq_core::{Broker, Credentials, Definitions, Role, SignInError, Timestamp};

use super::Error;
use super::extract::{Body, Name, Query, Running};
use super::listing::{Key, Listing};
use super::paging::{Paging, time};
use super::users::rights;
use crate::guard::{Refusal, Visitor};

/// While no user exists any credentials get in, and so does any token.
const ANY_TOKEN: &str = "anonymous";

/// Fields are taken as any JSON, so that no error about their types can repeat a password.
#[derive(Deserialize)]
pub(super) struct Login {
    username: Value,
    password: Value,
}

pub(super) async fn login(
    Extension(visitor): Extension<Visitor>,
    Body(login): Body<Login>,
) -> axum::response::Result<Json<Value>> {
    let password = login.password.as_str().map(str::as_bytes);
    let broker = visitor.sign_in(Credentials { username: login.username.as_str(), password }, false).await?;
    if broker.key_id().is_some() {
        return Err(Refusal::SignIn { error: SignInError::Wrong, may_prompt: false }.into());
    }
    let token =
        broker.users().add_token().await.map_err(Error::from)?.map_or(ANY_TOKEN.into(), |secret| secret.token());
    Ok(Json(json!({"token": token, "role": broker.role(), "version": env!("CARGO_PKG_VERSION")})))
}

pub(super) async fn logout(Running(broker): Running) -> Result<StatusCode, Error> {
    broker.users().delete_own_token().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn list_sources(Running(broker): Running) -> Json<Value> {
    let sources: Vec<_> = broker.definitions().sign_in_sources().iter().map(|source| source.describe()).collect();
    Json(json!({"sources": sources, "outcomes": broker.sign_in_outcomes(), "refusals": broker.sign_in_refusals()}))
}

fn describe(broker: &Broker, user: &User, key: &ApiKey) -> Value {
    json!({
        "name": key.name,
        "api_key": key.id,
        "user": user.name,
        "role": if key.read_only { user.role.min(Role::Viewer) } else { user.role },
        "rights": if key.read_only { Vec::new() } else { rights(user) },
        "created_at": time(key.created_at),
        "expired_at": key.expires_at.map_or("infinity".into(), time),
        "expired": key.has_expired(broker.now()),
    })
}

/// Without the tokens of sign-ins.
fn keys(definitions: &Definitions) -> impl Iterator<Item = (&User, &ApiKey)> {
    definitions.users().flat_map(|user| user.keys.iter().filter(|key| key.name.is_some()).map(move |key| (user, key)))
}

fn find_key(broker: &Broker, name: &str) -> Result<Value, Error> {
    let definitions = broker.definitions();
    let found = keys(&definitions).find(|(_, key)| key.name.as_deref() == Some(name));
    found.map(|(user, key)| describe(broker, user, key)).ok_or_else(no_key)
}

fn no_key() -> Error {
    Error::not_found("API key not found")
}

pub(super) async fn list_keys(Running(broker): Running) -> Json<Vec<Value>> {
    Json(keys(&broker.definitions()).map(|(user, key)| describe(&broker, user, key)).collect())
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    Name,
    User,
    ExpiredAt,
}

pub(super) async fn page_of_keys(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Query(listing): Query<Listing<Column>>,
) -> Result<Json<Value>, Error> {
    let (definitions, search) = (broker.definitions(), &listing.search);
    let found = keys(&definitions).filter(|(user, key)| search.is_in_any(key.name.iter().chain([&key.id, &user.name])));
    let sort_key = |(user, key): (&User, &ApiKey), column| match column {
        Column::Name => Key::text(key.name.as_deref().unwrap_or_default()),
        Column::User => Key::text(&user.name),
        Column::ExpiredAt => Key::Number(key.expires_at.map_or(u64::MAX, |at| at.0)),
    };
    listing.reply(paging, found, sort_key, |(user, key)| describe(&broker, user, key))
}

pub(super) async fn show_key(Running(broker): Running, Name(name): Name) -> Result<Json<Value>, Error> {
    find_key(&broker, &name).map(Json)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KeyRequest {
    name: String,
    /// Whom it acts for, if not the sender.
    user: Option<String>,
    role: Option<Role>,
    expired_at: Option<String>,
    enable: Option<bool>,
    /// EMQX's clients send one.
    #[serde(default, rename = "desc")]
    _description: Option<String>,
}

pub(super) async fn create_key(Running(broker): Running, Body(asked): Body<KeyRequest>) -> Result<Json<Value>, Error> {
    let user = asked.user.or_else(|| broker.user().map(|user| user.name.clone()));
    let user = user.ok_or_else(|| Error::field("user", "a key acts for a user, and none exists yet"))?;
    let own_role = broker.definitions().user(&user).map(|user| user.role);
    own_role.ok_or_else(|| Error::field("user", "no user has this name"))?;
    let read_only = asked.role == Some(Role::Viewer);
    if asked.role.zip(own_role).is_some_and(|(asked, own)| asked > own || asked < own && !read_only) {
        return Err(Error::field("role", "must be the user's own, or viewer for an administrator's key"));
    }
    if asked.enable == Some(false) {
        return Err(Error::field("enable", "a key works until it expires or is deleted"));
    }
    let expires_at = asked.expired_at.filter(|text| text != "infinity").map(|text| read_time(&text)).transpose()?;
    let made = broker.users().add_key(NewKey { name: asked.name.clone(), user, expires_at, read_only }).await?;
    Ok(Json(crate::merged(find_key(&broker, &asked.name)?, json!({"api_secret": made.secret, "token": made.token()}))))
}

fn read_time(text: &str) -> Result<Timestamp, Error> {
    let since_epoch = humantime::parse_rfc3339(text).ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok());
    let invalid = || Error::field("expired_at", "must be a time in UTC such as 2030-01-31T00:00:00Z, or infinity");
    since_epoch.map(|since| Timestamp(since.as_millis() as u64)).ok_or_else(invalid)
}

pub(super) async fn delete_key(Running(broker): Running, Name(name): Name) -> Result<StatusCode, Error> {
    broker.users().delete_key(&name).await?.then_some(StatusCode::NO_CONTENT).ok_or_else(no_key)
}
