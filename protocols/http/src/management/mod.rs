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

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::any;

use self::request::{Call, Failure, Outcome};
use crate::Shared;

const RESOURCES: [&str; 11] = [
    "overview",
    "nodes",
    "vhosts",
    "queues",
    "exchanges",
    "bindings",
    "policies",
    "connections",
    "channels",
    "consumers",
    "definitions",
];

/// Paths are matched in [`dispatch`], because clients rely on empty segments and trailing slashes.
pub(crate) fn routes() -> Router<Shared> {
    let paths =
        RESOURCES.iter().flat_map(|resource| ["", "/", "/{*rest}"].map(|rest| format!("/api/{resource}{rest}")));
    paths.fold(Router::new(), |router, path| router.route(&path, any(answer)))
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
    match (method, path) {
        ("GET", ["overview"]) => overview::overview(call).await,
        ("GET", ["nodes"]) => overview::nodes(call),

        ("GET", ["vhosts"]) => overview::vhosts(call).await,
        ("GET", ["vhosts", name]) => overview::vhost(call, name).await,
        ("PUT", ["vhosts", name]) => Ok(request::created(call.broker.add_vhost(name).await?)),
        ("DELETE", ["vhosts", name]) => request::deleted(call.broker.delete_vhost(name).await?),

        ("GET", ["queues"] | ["queues", _]) => queues::list(call, vhost).await,
        ("GET", ["queues", vhost, name]) => queues::show(call, vhost, name).await,
        ("PUT", ["queues", vhost, name]) => queues::declare(call, vhost, name).await,
        ("DELETE", ["queues", vhost, name]) => queues::delete(call, vhost, name).await,
        ("DELETE", ["queues", vhost, name, "contents"]) => queues::purge(call, vhost, name).await,
        ("POST", ["queues", vhost, name, "get"]) => messages::get(call, vhost, name).await,
        ("GET", ["queues", vhost, name, "bindings"]) => bindings::list_to(call, vhost, "q", name),

        ("GET", ["exchanges"] | ["exchanges", _]) => exchanges::list(call, vhost),
        ("GET", ["exchanges", vhost, name]) => exchanges::show(call, vhost, name),
        ("PUT", ["exchanges", vhost, name]) => exchanges::declare(call, vhost, name).await,
        ("DELETE", ["exchanges", vhost, name]) => exchanges::delete(call, vhost, name).await,
        ("POST", ["exchanges", vhost, name, "publish"]) => messages::publish(call, vhost, name).await,
        ("GET", ["exchanges", vhost, name, "bindings", "source"]) => bindings::list_from(call, vhost, name),
        ("GET", ["exchanges", vhost, name, "bindings", "destination"]) => bindings::list_to(call, vhost, "e", name),

        ("GET", ["bindings"] | ["bindings", _]) => bindings::list(call, vhost),
        (_, ["bindings", vhost, "e", source, kind @ ("q" | "e"), destination, rest @ ..]) => {
            let ends = bindings::Ends::new(vhost, source, kind, destination);
            match (method, rest) {
                ("GET", []) => ends.list(call),
                ("POST", []) => ends.bind(call).await,
                ("GET", [key]) => ends.show(call, key),
                ("DELETE", [key]) => ends.unbind(call, key).await,
                _ => Err(Failure::not_found()),
            }
        }

        ("GET", ["policies"] | ["policies", _]) => policies::list(call, vhost),
        ("GET", ["policies", vhost, name]) => policies::show(call, vhost, name),
        ("PUT", ["policies", vhost, name]) => policies::set(call, vhost, name).await,
        ("DELETE", ["policies", vhost, name]) => request::deleted(call.broker.delete_policy(vhost, name).await?),

        ("GET", [kind @ ("connections" | "channels")]) => clients::list(call, kind, None).await,
        (
            "GET",
            [kind @ "consumers"] | [kind @ "consumers", _] | ["vhosts", _, kind @ ("connections" | "channels")],
        ) => clients::list(call, kind, vhost).await,
        ("GET", [kind @ ("connections" | "channels"), name]) => clients::show(call, kind, name).await,
        ("GET", ["connections", name, "channels"]) => clients::channels_of(call, name).await,
        ("DELETE", ["connections", name]) => clients::close(call, name).await,

        ("GET", ["definitions"] | ["definitions", _]) => definitions::export(call, vhost),
        ("POST" | "PUT", ["definitions"] | ["definitions", _]) => definitions::import(call, vhost).await,

        ("GET", _) => Err(Failure::not_found()),
        _ => Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, "Method Not Allowed")),
    }
}
