//! The management API under `/api`, in RabbitMQ's shape, for `rabbitmqadmin`, KEDA and their like.

pub(crate) mod bindings;
mod clients;
mod definitions;
pub(crate) mod exchanges;
mod health;
mod listing;
mod messages;
mod overview;
mod policies;
mod queues;
mod rates;
mod request;
mod routes;
mod users;
mod vhosts;

use std::collections::BTreeSet;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use triq_core::{Denied, Role};

pub(crate) use self::rates::Rates;
use self::request::{Call, CallResult, Failure};
pub(crate) use self::users::row as describe_user;
use crate::openapi::Api;
use crate::{Shared, guard};

/// Paths are matched in [`dispatch`], because clients rely on empty segments and trailing slashes.
pub(crate) fn api() -> Api {
    let (mut api, mut resources) = (Api::default(), BTreeSet::new());
    api.section("Management, in RabbitMQ's shape");
    for (method, segments, about) in routes::ALL {
        // A segment is either a quoted literal or the name of a parameter.
        let spell = |segment: &&str| match segment.trim_matches('"') {
            name if name == *segment => format!("/{{{name}}}"),
            literal => format!("/{literal}"),
        };
        resources.insert(spell(&segments[0]));
        let path = format!("/api{}", segments.iter().map(spell).collect::<String>());
        api.describe(method.parse().expect("a standard method"), path, *about);
    }
    let paths = resources.iter().flat_map(|resource| ["", "/", "/{*rest}"].map(|rest| format!("/api{resource}{rest}")));
    api.router = paths.fold(Router::new(), |router, path| router.route(&path, any(answer)));
    api
}

/// For a path that no route has. Clients read an error's body as JSON.
pub(crate) async fn not_found() -> impl IntoResponse {
    Failure::not_found()
}

async fn answer(State(shared): State<Shared>, request: Request) -> axum::response::Result<Response> {
    let (head, body) = request.into_parts();
    let (method, path) = (head.method.clone(), request::segments(head.uri.path())?);
    let path: Vec<&str> = path.iter().map(String::as_str).collect();
    let about = routes::find(method.as_str(), &path);
    let is_survey = about.is_some_and(|about| about.admits_management_tag);
    let role = if is_survey { Role::Client } else { about.map_or(Role::Viewer, |about| about.role(&method)) };
    let broker = guard::sender(&head, role).await?;
    if is_survey {
        broker.check_surveyor().map_err(guard::Refusal::Denied)?;
        if let Some(vhost) = vhost_in(&path) {
            broker.prepare_to_enter(vhost).await;
            if !broker.may_survey(vhost) {
                return Err(guard::Refusal::Denied(Denied::Vhost).into());
            }
        }
    }
    let call = Call::read(broker, shared.rates, head, body).await?;
    let mut rounds = 0;
    loop {
        let answer = dispatch(&call, method.as_str(), &path).await;
        if answer.is_ok() || !call.broker.ask_authorizer(&mut rounds).await {
            return Ok(answer?);
        }
    }
}

fn vhost_in<'a>(path: &[&'a str]) -> Option<&'a str> {
    let names_a_vhost = !matches!(path[0], "connections" | "channels" | "nodes" | "users" | "health" | "healthchecks");
    path.get(1).copied().filter(|_| names_a_vhost)
}

async fn dispatch(call: &Call, method: &str, path: &[&str]) -> CallResult {
    let makes_a_vhost = (method, path[0]) == ("PUT", "vhosts");
    if !makes_a_vhost && vhost_in(path).is_some_and(|vhost| !call.broker.topology().has_vhost(vhost)) {
        return Err(Failure::not_found());
    }
    routes::follow(call, method, path).await
}
