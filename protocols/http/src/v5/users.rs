//! Users, for a person at a form: lists that can be searched, and changes that undo nobody else's.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};
use triq_core::access::{PasswordHash, Permission, User, UserRecord};
use triq_core::{DefineError, Definitions, Role, SpecError};
use xxhash_rust::xxh3::xxh3_64;

use super::Error;
use super::extract::{Body, Name, Query, Running};
use super::listing::{Key, Listing};
use super::paging::Paging;
use crate::{management, merged};

/// Stands for what a form has shown, so that a change can be refused if that is out of date.
pub(super) fn revision(shown: &impl Serialize) -> String {
    format!("{:016x}", xxh3_64(json!(shown).to_string().as_bytes()))
}

/// Without its keys, which change with each sign-in.
fn revision_of(user: &User) -> String {
    revision(&(user.role, &user.password, &user.default_vhost))
}

pub(super) fn refusal(field: &'static str, problem: &str) -> DefineError {
    SpecError { field, problem: problem.into() }.into()
}

pub(super) fn outdated() -> DefineError {
    refusal(
        "revision",
        "Someone else has changed or deleted this meanwhile. Nothing was saved: start again from the list.",
    )
}

/// Gives an [`outdated`] change its own status.
pub(super) fn explain(error: DefineError) -> Error {
    match error {
        DefineError::Invalid(SpecError { field: "revision", problem }) => {
            Error::new(StatusCode::CONFLICT, "CONFLICT", problem)
        }
        error => error.into(),
    }
}

/// Tells a field that is `null` from one that is left out.
pub(super) fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

/// The rights by which a user can change something, in any virtual host. A viewer is only read-only without them.
pub(super) fn rights(user: &User) -> Vec<&'static str> {
    let has = |grants: fn(&Permission) -> bool| user.permissions.values().any(grants);
    let all = [
        ("configure", has(|it| !it.configure.is_empty())),
        ("write", has(|it| !it.write.is_empty() || it.topics.as_ref().is_some_and(|it| !it.write.is_empty()))),
        ("read", has(|it| !it.read.is_empty() || it.topics.as_ref().is_some_and(|it| !it.read.is_empty()))),
    ];
    all.into_iter().filter_map(|(right, is_held)| is_held.then_some(right)).collect()
}

fn describe(definitions: &Definitions, user: &User) -> Value {
    let home = user.home_vhost();
    let more = json!({
        "revision": revision_of(user),
        "rights": rights(user),
        "vhosts": Value::from_iter(user.permissions.keys().map(String::as_str)),
        "connects_to": (user.role == Role::Administrator || user.permissions.contains_key(home)).then_some(home),
        "is_last": definitions.has_one_way_in(),
    });
    merged(management::describe_user(definitions, user), more)
}

/// All that the dashboard's frame needs. No other node is asked, so one that is down does not hold it up.
pub(super) async fn me(Running(broker): Running) -> Json<Value> {
    let (definitions, user) = (broker.definitions(), broker.user());
    Json(json!({
        "name": user.map(|user| &user.name),
        "role": broker.role(),
        "rights": user.map(rights).unwrap_or_default(),
        "open": user.is_none(),
        "version": env!("CARGO_PKG_VERSION"),
        "vhosts": Value::from_iter(definitions.vhosts().filter(|vhost| broker.may_survey(vhost))),
    }))
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    Name,
    Role,
}

#[derive(Deserialize)]
pub(super) struct Filter {
    role: Option<Role>,
}

pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Query(listing): Query<Listing<Column>>,
    Query(Filter { role }): Query<Filter>,
) -> Result<Json<Value>, Error> {
    let definitions = broker.definitions();
    let found = definitions.users().filter(|user| {
        role.is_none_or(|role| role == user.role)
            && listing.search.is_in_any([&user.name].into_iter().chain(definitions.user_tags(&user.name)))
    });
    let key = |user: &User, column| match column {
        Column::Name => Key::text(&user.name),
        Column::Role => Key::text(user.role.name()),
    };
    listing.reply(paging, found, key, |user| describe(&definitions, user))
}

/// A password is taken as any JSON, so that no error about its type can repeat it.
async fn hash(password: &Value) -> Result<Option<PasswordHash>, Error> {
    match password {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(PasswordHash::of(text).await.map_err(DefineError::from)?)),
        _ => Err(Error::field("password", "must be text")),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NewUser {
    name: String,
    #[serde(default)]
    password: Value,
    #[serde(default)]
    role: Role,
    default_vhost: Option<String>,
}

pub(super) async fn create(Running(broker): Running, Body(new): Body<NewUser>) -> Result<StatusCode, Error> {
    let (password, default_vhost) = (hash(&new.password).await?, new.default_vhost);
    let user = User { password, default_vhost, ..User::new(&new.name, new.role) };
    let add = move |record: &mut UserRecord, is_new: bool| {
        record.user = user.clone();
        is_new.then_some(()).ok_or_else(|| refusal("name", "a user has this name already"))
    };
    broker.users().set_record(&new.name, add).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Changes {
    revision: String,
    #[serde(default)]
    password: Value,
    role: Option<Role>,
    #[serde(default, deserialize_with = "present")]
    default_vhost: Option<Option<String>>,
}

pub(super) async fn update(
    Running(broker): Running,
    Name(name): Name,
    Body(changes): Body<Changes>,
) -> Result<StatusCode, Error> {
    let password = hash(&changes.password).await?;
    let change = move |UserRecord { user, .. }: &mut UserRecord, is_new: bool| {
        if is_new || revision_of(user) != changes.revision {
            return Err(outdated());
        }
        user.role = changes.role.unwrap_or(user.role);
        user.password = password.clone().or(user.password.take());
        changes.default_vhost.iter().for_each(|vhost| user.default_vhost.clone_from(vhost));
        Ok(())
    };
    broker.users().set_record(&name, change).await.map_err(explain)?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub(super) struct Deletion {
    #[serde(default)]
    even_if_last: bool,
}

pub(super) async fn delete(
    Running(broker): Running,
    Name(name): Name,
    Query(Deletion { even_if_last }): Query<Deletion>,
) -> Result<StatusCode, Error> {
    let users = broker.users();
    let existed = if even_if_last { users.delete(&name).await? } else { users.delete_unless_last(&name).await? };
    existed.then_some(StatusCode::NO_CONTENT).ok_or_else(|| Error::not_found("User not found"))
}
