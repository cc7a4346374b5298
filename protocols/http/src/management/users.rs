//! `/api/users`, `/api/permissions` and `/api/topic-permissions`, and the same sections of a definitions file.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use triq_core::access::{KeyPermission, PasswordHash, Permission, TopicPermission, User, UserRecord, check_tags};
use triq_core::{DefineError, Definitions, FieldError, Role};

use super::listing;
use super::request::{Call, CallResult, Failure, Fields, created, deleted, ok};
use crate::merged;

/// RabbitMQ's words for the roles.
const TAGS: [(&str, Role); 3] =
    [("administrator", Role::Administrator), ("monitoring", Role::Viewer), ("viewer", Role::Viewer)];
/// Tags that let a user do something in RabbitMQ which it cannot do here.
const NOT_HONOURED: [&str; 2] = ["impersonator", "policymaker"];
/// Stands for a password's hash where RabbitMQ's tools insist on one. Sent back, it changes nothing.
const WITHHELD: &str = "withheld";

fn role_of(tags: &[String]) -> Role {
    TAGS.iter().find(|(tag, _)| tags.iter().any(|given| given == tag)).map_or(Role::Client, |(_, role)| *role)
}

/// The tags as they were given, unless the role has been changed by other means since.
fn tags(definitions: &Definitions, name: &str, role: Role) -> Value {
    let given = definitions.user_tags(name);
    if role_of(given) == role {
        return given.into();
    }
    let others = given.iter().map(String::as_str).filter(|tag| TAGS.iter().all(|(known, _)| known != tag));
    TAGS.iter().find(|(_, tagged)| *tagged == role).map(|(tag, _)| *tag).into_iter().chain(others).collect()
}

pub(super) fn tags_not_honoured(user: Fields<'_>) -> impl Iterator<Item = String> {
    let tags = user.tags().ok().flatten().unwrap_or_default();
    let is_administrator = role_of(&tags) == Role::Administrator;
    tags.into_iter()
        .filter(move |tag| NOT_HONOURED.contains(&tag.as_str()) && !(is_administrator && tag == "policymaker"))
}

pub(crate) fn row(definitions: &Definitions, user: &User) -> Value {
    json!({
        "name": user.name, "role": user.role, "tags": tags(definitions, &user.name, user.role),
        "has_password": user.password.is_some(), "password_hash": if user.password.is_some() { WITHHELD } else { "" },
        "default_vhost": user.default_vhost,
    })
}

/// The only place where a hash leaves the broker.
pub(super) fn definitions(call: &Call) -> Value {
    let definitions = call.broker.definitions();
    let definition = |user: &User| {
        let (algorithm, hash) = user.password.as_ref().map(PasswordHash::exported).unzip();
        json!({
            "name": user.name, "tags": tags(&definitions, &user.name, user.role), "password_hash": hash.unwrap_or_default(),
            "hashing_algorithm": algorithm, "default_vhost": user.default_vhost,
        })
    };
    definitions.users().map(definition).collect()
}

pub(super) fn whoami(call: &Call) -> CallResult {
    let (role, user) = (call.broker.role().unwrap_or_default(), call.broker.user());
    let name = user.map_or("guest", |user| &user.name);
    ok(
        json!({"name": name, "tags": tags(&call.broker.definitions(), name, role), "role": role, "open": user.is_none()}),
    )
}

pub(super) fn list(call: &Call) -> CallResult {
    let definitions = call.broker.definitions();
    let selection = listing::Selection::new(call, definitions.users().collect(), |user| &user.name)?;
    let rows = selection.items.iter().map(|user| row(&definitions, user)).collect();
    selection.answer(call, rows)
}

pub(super) fn show(call: &Call, name: &str) -> CallResult {
    let definitions = call.broker.definitions();
    listing::one(call, definitions.user(name).map(|user| row(&definitions, user)))
}

/// What a request or a file says of a user. What it leaves out stays as it is.
struct UserFields {
    tags: Option<Vec<String>>,
    role: Option<Role>,
    password: Option<Option<PasswordHash>>,
    default_vhost: Option<Option<String>>,
}

impl UserFields {
    async fn read(fields: Fields<'_>) -> Result<Self, Failure> {
        let tags = fields.tags()?;
        tags.as_deref().map(check_tags).transpose().map_err(Failure::bad)?;
        let unknown = || Failure::bad("'role' must be administrator, viewer or client");
        let role = fields.text("role")?.map(|name| Role::from_name(name).ok_or_else(unknown)).transpose()?;
        let password = match (fields.text("password")?, fields.text("password_hash")?) {
            (Some(password), _) => Some(Some(PasswordHash::of(password).await.map_err(Failure::bad)?)),
            (None, Some("")) => Some(None),
            (None, Some(WITHHELD)) => None,
            (None, Some(hash)) => {
                Some(Some(PasswordHash::imported(fields.text("hashing_algorithm")?, hash).map_err(Failure::bad)?))
            }
            (None, None) => None,
        };
        let default_vhost =
            fields.0.contains_key("default_vhost").then_some(fields.text("default_vhost")?.map(String::from));
        Ok(Self { role: role.or(tags.as_deref().map(role_of)), tags, password, default_vhost })
    }

    fn apply(&self, user: &mut User) {
        user.role = self.role.unwrap_or(user.role);
        self.password.iter().for_each(|password| user.password.clone_from(password));
        self.default_vhost.iter().for_each(|vhost| user.default_vhost.clone_from(vhost));
    }
}

pub(super) async fn set(call: &Call, name: &str) -> CallResult {
    let fields = UserFields::read(call.body()).await?;
    Ok(created(call.broker.users().set_with_tags(name, fields.tags.clone(), move |user| fields.apply(user)).await?))
}

/// Is given a permission, and its `peek`.
type RowsOf = fn(&Permission, Option<&str>) -> Vec<Value>;

/// The permissions of one virtual host or one user, if given, each with the fields that name it.
fn rows(call: &Call, vhost: Option<&str>, name: Option<&str>, of: RowsOf) -> Vec<Value> {
    let definitions = call.broker.definitions();
    let users = definitions.users().filter(|user| name.is_none_or(|name| name == user.name));
    let all = users.flat_map(|user| user.permissions.iter().map(move |(vhost, permission)| (user, vhost, permission)));
    all.filter(|(_, within, _)| vhost.is_none_or(|vhost| vhost == *within))
        .flat_map(|(user, vhost, it)| {
            of(it, definitions.peek_pattern(&user.name, vhost))
                .into_iter()
                .map(move |row| merged(json!({"user": user.name, "vhost": vhost}), row))
        })
        .collect()
}

pub(super) fn permissions(call: &Call, vhost: Option<&str>, name: Option<&str>) -> Vec<Value> {
    rows(call, vhost, name, |it, peek| {
        let topics = it.topics.as_ref().map_or(json!({}), |topics| json!({"topics": topics}));
        let peek = peek.map_or(json!({}), |peek| json!({"peek": peek}));
        vec![merged(merged(json!({"configure": it.configure, "write": it.write, "read": it.read}), topics), peek)]
    })
}

pub(super) fn topic_permissions(call: &Call, vhost: Option<&str>, name: Option<&str>) -> Vec<Value> {
    rows(call, vhost, name, |permission, _| {
        let keys = permission.routing_keys.iter();
        keys.map(|(exchange, keys)| json!({"exchange": exchange, "write": keys.write, "read": keys.read})).collect()
    })
}

/// Changes what a user may do in a virtual host.
type Edit = Box<dyn Fn(&mut UserRecord, &str) + Send + Sync>;

/// A tool that knows only RabbitMQ's three fields must not widen a user's topics by leaving them out. Nor must it
/// leave a right to peek behind when it narrows the rest.
fn read_permission(fields: Fields<'_>) -> Result<Edit, Failure> {
    let text = |key| Ok::<_, Failure>(fields.text(key)?.unwrap_or_default().to_owned());
    let (configure, write, read, peek) = (text("configure")?, text("write")?, text("read")?, text("peek")?);
    let topics = fields.0.get("topics").map(FieldError::read::<Option<TopicPermission>>).transpose();
    let topics = topics.map_err(|error| Failure::bad(format_args!("'topics': {}", error.problem)))?;
    Ok(Box::new(move |record, vhost| {
        record.peek.insert(vhost.into(), peek.clone());
        let permission = record.user.permissions.entry(vhost.into()).or_default();
        (permission.configure, permission.write, permission.read) = (configure.clone(), write.clone(), read.clone());
        topics.iter().for_each(|topics| permission.topics.clone_from(topics));
    }))
}

fn read_topic_permission(fields: Fields<'_>) -> Result<Edit, Failure> {
    let exchange = fields.required("exchange")?.to_owned();
    let keys = KeyPermission { write: fields.required("write")?.into(), read: fields.required("read")?.into() };
    Ok(Box::new(move |record, vhost| {
        record.user.permissions.entry(vhost.into()).or_default().routing_keys.insert(exchange.clone(), keys.clone());
    }))
}

async fn grant(call: &Call, vhost: &str, name: &str, edit: Edit) -> CallResult {
    let (vhost, is_new) = (vhost.to_owned(), permissions(call, Some(vhost), Some(name)).is_empty());
    let edit = move |record: &mut UserRecord, is_missing: bool| {
        edit(record, &vhost);
        if is_missing { Err(DefineError::NoUser(record.user.name.clone())) } else { Ok(()) }
    };
    call.broker.users().set_record(name, edit).await?;
    Ok(created(is_new))
}

pub(super) async fn set_permission(call: &Call, vhost: &str, name: &str) -> CallResult {
    grant(call, vhost, name, read_permission(call.body())?).await
}

pub(super) async fn set_topic_permission(call: &Call, vhost: &str, name: &str) -> CallResult {
    grant(call, vhost, name, read_topic_permission(call.body())?).await
}

pub(super) async fn delete_permission(call: &Call, vhost: &str, name: &str) -> CallResult {
    let (vhost, existed) = (vhost.to_owned(), !permissions(call, Some(vhost), Some(name)).is_empty());
    call.broker.users().edit(name, move |user| drop(user.permissions.remove(&vhost))).await?;
    deleted(existed)
}

pub(super) async fn delete_topic_permissions(call: &Call, vhost: &str, name: &str) -> CallResult {
    let (vhost, existed) = (vhost.to_owned(), !topic_permissions(call, Some(vhost), Some(name)).is_empty());
    let clear =
        move |user: &mut User| user.permissions.get_mut(&vhost).into_iter().for_each(|it| it.routing_keys.clear());
    call.broker.users().edit(name, clear).await?;
    deleted(existed)
}

/// The users of a definitions file, laid over those that exist.
#[derive(Default)]
pub(super) struct Imported {
    pub users: BTreeMap<String, UserRecord>,
    pub tags: BTreeMap<String, Vec<String>>,
    pub problems: Vec<String>,
    pub skipped: Vec<String>,
}

impl Imported {
    pub(super) async fn read(call: &Call) -> Result<Self, Failure> {
        let (mut imported, file) = (Self::default(), call.body());
        let existing = |name: &str| call.broker.definitions().user_record(name);
        let mut left_out = Vec::new();
        for entry in file.objects("users")? {
            let name = entry.required("name")?;
            let mut record = existing(name).unwrap_or_else(|| User::new(name, Role::Client).into());
            match UserFields::read(entry).await {
                Ok(fields) => {
                    fields.apply(&mut record.user);
                    imported.tags.extend(fields.tags.map(|tags| (name.into(), tags)));
                }
                Err(failure) => imported.problems.push(format!("'{name}' in users: {}", failure.reason)),
            }
            // RabbitMQ ships with this one, and lets it in only from its own machine.
            if let Some(password) = record.user.password.as_ref().filter(|_| name == "guest")
                && password.is_of("guest").await
            {
                imported.skipped.push("user 'guest', whose password everyone knows".into());
                left_out.push(name);
            } else {
                imported.users.insert(name.into(), record);
            }
        }
        let sections: [(_, fn(Fields<'_>) -> _); 2] =
            [("permissions", read_permission), ("topic_permissions", read_topic_permission)];
        for (section, read) in sections {
            for entry in file.objects(section)? {
                let (name, vhost) = (entry.required("user")?, entry.required("vhost")?);
                match (imported.users.remove(name).or_else(|| existing(name)), read(entry)) {
                    _ if left_out.contains(&name) => {}
                    (Some(mut record), Ok(edit)) => {
                        edit(&mut record, vhost);
                        imported.users.insert(name.into(), record);
                    }
                    (None, _) => imported.problems.push(format!("{section}: {}", DefineError::NoUser(name.into()))),
                    (_, Err(failure)) => imported.problems.push(format!("'{name}' in {section}: {}", failure.reason)),
                }
            }
        }
        for (name, record) in &imported.users {
            imported.problems.extend(record.check_peek().err().map(|error| format!("user '{name}': {error}")));
        }
        Ok(imported)
    }
}
