//! What handlers take from a request, each failing with an [`Error`].

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Request, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use triq_core::{Broker, FieldError, MessageId, QueueInfo, group_queue_name};

use super::Error;
use super::messages::read_id;
use crate::Shared;
use crate::body::{self, Unread};

/// The running broker, acting for the request's sender.
pub(super) struct Running(pub Broker);

impl FromRequestParts<Shared> for Running {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Shared) -> Result<Self, Error> {
        parts.extensions.get().cloned().map(Self).ok_or_else(|| Error::unavailable("The route signs nobody in"))
    }
}

/// The one parameter of the path.
pub(super) struct Name(pub String);

impl FromRequestParts<Shared> for Name {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, shared: &Shared) -> Result<Self, Error> {
        Path::from_request_parts(parts, shared).await.map(|Path(name)| Self(name)).map_err(Error::bad_request)
    }
}

/// The virtual host that `?vhost=` names, or else the sender's default one. It exists.
pub(super) struct Vhost(pub String);

impl FromRequestParts<Shared> for Vhost {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, shared: &Shared) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Named {
            vhost: Option<String>,
        }
        let Query(Named { vhost }) = Query::from_request_parts(parts, shared).await?;
        let Running(broker) = Running::from_request_parts(parts, shared).await?;
        let vhost = vhost.unwrap_or_else(|| broker.default_vhost().into());
        let exists = broker.topology().has_vhost(&vhost);
        exists.then_some(Self(vhost)).ok_or_else(|| Error::not_found("Virtual host not found"))
    }
}

/// One of the path's parameters.
async fn parameter(parts: &mut Parts, name: &str) -> Result<String, Error> {
    let Path(mut all) =
        Path::<HashMap<String, String>>::from_request_parts(parts, &()).await.map_err(Error::bad_request)?;
    all.remove(name).ok_or_else(|| Error::field(name, "is not in the path"))
}

/// What has the path's `name` in the [`Vhost`], if the sender may see it.
async fn named(parts: &mut Parts, shared: &Shared) -> Result<Option<Arc<QueueInfo>>, Error> {
    let Running(broker) = Running::from_request_parts(parts, shared).await?;
    let Vhost(vhost) = Vhost::from_request_parts(parts, shared).await?;
    let name = parameter(parts, "name").await?;
    broker.check_sight(&vhost, &name)?;
    Ok(broker.queues().get(&vhost, &name))
}

/// The queue that the path names. It may be a stream or a group.
pub(super) struct Queue(pub Arc<QueueInfo>);

impl FromRequestParts<Shared> for Queue {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, shared: &Shared) -> Result<Self, Error> {
        named(parts, shared).await?.map(Self).ok_or_else(Error::no_queue)
    }
}

/// The stream that the path names.
pub(super) struct Stream(pub Arc<QueueInfo>);

impl FromRequestParts<Shared> for Stream {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, shared: &Shared) -> Result<Self, Error> {
        named(parts, shared).await?.filter(|queue| queue.spec.is_stream()).map(Self).ok_or_else(Error::no_stream)
    }
}

/// The group that the path names, with its stream.
pub(super) struct Group {
    pub stream: Arc<QueueInfo>,
    pub group: Arc<QueueInfo>,
}

impl FromRequestParts<Shared> for Group {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, shared: &Shared) -> Result<Self, Error> {
        let Running(broker) = Running::from_request_parts(parts, shared).await?;
        let Stream(stream) = Stream::from_request_parts(parts, shared).await?;
        let name = parameter(parts, "group").await?;
        broker.check_sight(&stream.vhost, &group_queue_name(&stream.name, &name))?;
        let group = broker.streams().group(&stream, &name).ok_or_else(|| Error::not_found("Group not found"))?;
        Ok(Self { stream, group })
    }
}

/// The message id in the path.
pub(super) struct Id(pub MessageId);

impl FromRequestParts<Shared> for Id {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Shared) -> Result<Self, Error> {
        read_id(&parameter(parts, "id").await?).map(Self).ok_or_else(|| Error::field("id", "must be a message's id"))
    }
}

pub(crate) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<Shared> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &Shared) -> Result<Self, Error> {
        let query = axum::extract::Query::try_from_uri(&parts.uri);
        query.map(|query| Self(query.0)).map_err(|rejection| Error::bad_request(rejection.body_text()))
    }
}

/// Lets a request through only if `known` names all its query parameters. Any route may be given a `vhost`.
pub(crate) async fn refuse_unknown(State(known): State<&'static str>, request: Request, next: Next) -> Response {
    let given = axum::extract::Query::<Vec<(String, String)>>::try_from_uri(request.uri());
    let mut names = given.into_iter().flat_map(|query| query.0).map(|(name, _)| name);
    match names.find(|name| name != "vhost" && !known.split_whitespace().any(|known| known == name)) {
        Some(unknown) => Error::field(&unknown, "this route takes no such parameter").into_response(),
        None => next.run(request).await,
    }
}

/// A JSON body.
pub(super) struct Body<T = Map<String, Value>>(pub T);

impl<T: DeserializeOwned> FromRequest<Shared> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, _: &Shared) -> Result<Self, Error> {
        read_json(request, body::BYTES_MAX).await.map(|(value, _)| Self(value))
    }
}

/// Insisting on the content type keeps a web page from sending a request without the browser asking leave first.
pub(super) async fn read_json<T: DeserializeOwned>(
    request: Request,
    bytes_max: usize,
) -> Result<(T, Option<triq_core::Reservation>), Error> {
    let content_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !content_type.is_some_and(|name| name.trim().eq_ignore_ascii_case("application/json")) {
        let message = "Content-Type must be application/json";
        return Err(Error::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "UNSUPPORTED_MEDIA_TYPE", message));
    }
    let (head, body) = request.into_parts();
    let (text, reservation) = body::read(&head, body, bytes_max).await.map_err(|unread| {
        let code = if matches!(unread, Unread::TooSlow) { "REQUEST_TIMEOUT" } else { "PAYLOAD_TOO_LARGE" };
        Error::new(unread.status(), code, unread.to_string())
    })?;
    Ok((FieldError::read_json(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&text))?, reservation))
}
