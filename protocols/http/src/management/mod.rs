//! The management API under `/api`, in RabbitMQ's shape, for `rabbitmqadmin`, KEDA and their like.

mod bindings;
mod clients;
mod definitions;
mod exchanges;
mod listing;
mod messages;
mod overview;
mod policies;
mod queues;
mod rates;
mod request;
mod routes;

use std::collections::BTreeSet;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::any;

use self::request::{Call, Failure, Outcome};
use crate::Shared;
use crate::openapi::Api;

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

async fn answer(State(shared): State<Shared>, request: Request) -> Response {
    let outcome = async {
        let broker = shared.broker().map_err(|why| Failure::new(StatusCode::SERVICE_UNAVAILABLE, why))?;
        let (method, path) = (request.method().clone(), request::segments(request.uri().path())?);
        let call = Call::read(broker, request).await?;
        dispatch(&call, method.as_str(), &path.iter().map(String::as_str).collect::<Vec<_>>()).await
    };
    outcome.await.into_response()
}

async fn dispatch(call: &Call, method: &str, path: &[&str]) -> Outcome {
    let vhost = path.get(1).copied();
    let names_a_vhost = !matches!((method, path[0]), (_, "connections" | "channels" | "nodes") | ("PUT", "vhosts"));
    if names_a_vhost && vhost.is_some_and(|vhost| !call.broker.definitions().has_vhost(vhost)) {
        return Err(Failure::not_found());
    }
    routes::follow(call, method, path).await
}
