//! Permissions, as [`super::users`] has the users.

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use triq_core::access::{Permission, TopicPermission, User, UserRecord};

use super::Error;
use super::extract::{Body, Name, Query, Running, Vhost};
use super::listing::{Key, Listing};
use super::paging::Paging;
use super::users::{explain, outdated, present, refusal, revision};

type Row<'a> = (&'a User, &'a String, &'a Permission);

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Column {
    User,
    Vhost,
}

/// Of all virtual hosts.
pub(super) async fn list(
    Running(broker): Running,
    Query(paging): Query<Paging>,
    Query(listing): Query<Listing<Column>>,
) -> Result<Json<Value>, Error> {
    let definitions = broker.definitions();
    let all = definitions.users().flat_map(|user| user.permissions.iter().map(move |(vhost, it)| (user, vhost, it)));
    let found = all.filter(|(user, vhost, _)| listing.search.is_in_any([&user.name, vhost]));
    let key = |(user, vhost, _): Row<'_>, column| match column {
        Column::User => Key::text(&user.name),
        Column::Vhost => Key::text(vhost),
    };
    listing.reply(paging, found, key, |(user, vhost, permission)| {
        let (Permission { configure, write, read, topics, .. }, peek) =
            (permission, definitions.peek_pattern(&user.name, vhost));
        json!({
            "user": user.name, "vhost": vhost, "configure": configure, "write": write, "read": read,
            "peek": peek.unwrap_or_default(), "topics": topics, "revision": revision(&(permission, peek)),
        })
    })
}

/// What is left out stays as it is.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Changes {
    /// `None` for a permission that must be new.
    revision: Option<String>,
    configure: Option<String>,
    write: Option<String>,
    read: Option<String>,
    peek: Option<String>,
    #[serde(default, deserialize_with = "present")]
    topics: Option<Option<TopicPermission>>,
}

pub(super) async fn set(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(name): Name,
    Body(changes): Body<Changes>,
) -> Result<StatusCode, Error> {
    let change = move |UserRecord { user, peek, .. }: &mut UserRecord, is_new: bool| {
        let current = user.permissions.get(&vhost).map(|permission| revision(&(permission, peek.get(&vhost))));
        match &changes.revision {
            Some(_) if current != changes.revision => return Err(outdated()),
            None if is_new => return Err(refusal("user", "no user has this name")),
            None if current.is_some() => {
                return Err(refusal("user", "it has permissions in this virtual host already"));
            }
            _ => {}
        }
        let permission = user.permissions.entry(vhost.clone()).or_default();
        let patterns = [
            (&changes.configure, &mut permission.configure),
            (&changes.write, &mut permission.write),
            (&changes.read, &mut permission.read),
            (&changes.peek, peek.entry(vhost.clone()).or_default()),
        ];
        patterns.into_iter().for_each(|(new, pattern)| new.iter().for_each(|new| pattern.clone_from(new)));
        changes.topics.iter().for_each(|topics| permission.topics.clone_from(topics));
        Ok(())
    };
    broker.users().set_record(&name, change).await.map_err(explain)?;
    Ok(StatusCode::NO_CONTENT)
}
