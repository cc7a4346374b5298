//! Who a request comes from, and whether it may reach its route at all. The core decides the rest.

use std::net::SocketAddr;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;
use triq_core::access::is_local_host;
use triq_core::{Broker, Credentials, Denied, Protocol, Role, SignInError};

use crate::body;

/// Where a request came from. Every request has one among its extensions.
#[derive(Clone)]
pub(crate) struct Visitor {
    /// The handle that can only sign in, or why there is no broker.
    pub unauthenticated: Result<Broker, String>,
    pub peer: SocketAddr,
}

#[derive(Debug)]
pub(crate) enum Refusal {
    Unavailable(String),
    Foreign(&'static str),
    SignIn { error: SignInError, may_prompt: bool },
    Denied(Denied),
}

/// The body has the error fields of both APIs, so one response serves either.
impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (status, code, why) = match &self {
            Self::Unavailable(why) => (StatusCode::SERVICE_UNAVAILABLE, "SERVICE_UNAVAILABLE", why.clone()),
            Self::Foreign(why) => (StatusCode::FORBIDDEN, "FORBIDDEN", why.to_string()),
            Self::Denied(denied) => (StatusCode::FORBIDDEN, "FORBIDDEN", denied.to_string()),
            Self::SignIn { error: error @ SignInError::Barred, .. } => {
                (StatusCode::TOO_MANY_REQUESTS, "TOO_MANY_REQUESTS", error.to_string())
            }
            Self::SignIn { error, .. } => (StatusCode::UNAUTHORIZED, "BAD_USERNAME_OR_PWD", error.to_string()),
        };
        let error = status.canonical_reason().unwrap_or_default().to_ascii_lowercase().replace(' ', "_");
        let body = Json(json!({"code": code, "message": why, "error": error, "reason": why}));
        let header = match self {
            Self::SignIn { error: SignInError::Barred, .. } => Some((RETRY_AFTER, "60")),
            Self::SignIn { may_prompt: true, .. } => Some((WWW_AUTHENTICATE, r#"Basic realm="triq", charset="UTF-8""#)),
            _ => None,
        };
        let headers = HeaderMap::from_iter(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        (status, headers, body).into_response()
    }
}

fn text(headers: &HeaderMap, name: impl axum::http::header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Keeps other sites' pages from using what a browser has without asking: its place on this machine, a password that
/// it remembers, or its certificate.
pub(crate) async fn screen(request: Request, next: Next) -> Result<Response, Refusal> {
    // The probes give nothing away, and a node that is only busy must not be taken for dead.
    if matches!(request.uri().path(), "/healthz" | "/readyz") {
        return Ok(next.run(request).await);
    }
    let (headers, visitor) = (request.headers(), request.extensions().get::<Visitor>());
    if let Some(limit) = visitor.and_then(|it| it.unauthenticated.as_ref().ok()?.listener().refusal) {
        return Err(Refusal::Unavailable(limit.into()));
    }
    let host = text(headers, HOST);
    let trusts_this_machine =
        visitor.is_some_and(|it| it.unauthenticated.as_ref().is_ok_and(Broker::trusts_this_machine));
    if trusts_this_machine && !host.is_none_or(is_local_host) {
        return Err(Refusal::Foreign("until a user exists, the Host must be localhost or a loopback address"));
    }
    // A proxy may have rewritten the Host, so `Sec-Fetch-Site` counts too. No page can set that header.
    let is_own = |origin: &str| {
        origin.split_once("://").is_some_and(|(_, from)| Some(from) == host)
            || !trusts_this_machine && text(headers, "sec-fetch-site") == Some("same-origin")
    };
    if !text(headers, ORIGIN).is_none_or(is_own) {
        return Err(Refusal::Foreign("requests from other origins are not allowed"));
    }
    Ok(next.run(request).await)
}

impl Visitor {
    pub(crate) async fn sign_in(&self, credentials: Credentials<'_>, may_prompt: bool) -> Result<Broker, Refusal> {
        let unauthenticated = self.unauthenticated.as_ref().map_err(|why| Refusal::Unavailable(why.clone()))?;
        let signed_in = unauthenticated.sign_in(credentials, Protocol::Http, self.peer).await;
        signed_in.map_err(|error| Refusal::SignIn { error, may_prompt })
    }

    /// The handle of whoever the request's headers say sent it, if they have at least this role.
    pub(crate) async fn admit(&self, headers: &HeaderMap, role: Role) -> Result<Broker, Refusal> {
        let (scheme, value) = text(headers, AUTHORIZATION).and_then(|it| it.split_once(' ')).unwrap_or_default();
        let basic = BASE64_STANDARD.decode(value.trim()).unwrap_or_default();
        let credentials = match basic.iter().position(|byte| *byte == b':') {
            _ if scheme.eq_ignore_ascii_case("bearer") => Credentials::from_token(value.trim()),
            Some(colon) if scheme.eq_ignore_ascii_case("basic") => {
                Credentials { username: str::from_utf8(&basic[..colon]).ok(), password: Some(&basic[colon + 1..]) }
            }
            _ => Credentials::default(),
        };
        // A script shows a form of its own, and must not have the browser open one over it.
        let broker = self.sign_in(credentials, !headers.contains_key("x-requested-with")).await?;
        broker.check_role(role).map_err(Refusal::Denied)?;
        Ok(broker)
    }
}

/// The handle of a request's sender.
pub(crate) async fn sender(head: &axum::http::request::Parts, role: Role) -> Result<Broker, Refusal> {
    let visitor = head.extensions.get::<Visitor>().ok_or_else(|| Refusal::Unavailable("no connection".into()))?;
    visitor.admit(&head.headers, role).await
}

/// Stands before a route that needs a role, and leaves its sender's handle among the request's extensions.
pub(crate) async fn require(State(role): State<Role>, request: Request, next: Next) -> Result<Response, Refusal> {
    let (mut head, body) = request.into_parts();
    let broker = sender(&head, role).await?;
    head.extensions.insert(broker.clone());
    // Only publishes are larger, and they ask the authoriser as they go.
    let is_small = hyper::body::Body::size_hint(&body).upper().is_some_and(|bytes| bytes <= body::BYTES_MAX as u64);
    if !(broker.has_authorizer() && is_small) {
        return Ok(next.run(Request::from_parts(head, body)).await);
    }
    let body = match body::read(&head, body, body::BYTES_MAX).await {
        Ok((body, _)) => body,
        Err(unread) => return Ok((unread.status(), unread.to_string()).into_response()),
    };
    let mut rounds = 0;
    loop {
        let response = next.clone().run(Request::from_parts(head.clone(), body.clone().into())).await;
        if response.status() != StatusCode::FORBIDDEN || !broker.ask_authorizer(&mut rounds).await {
            return Ok(response);
        }
    }
}
