//! The dashboard's files, which are part of the binary: `/` and `/assets/*`.

use axum::Router;
use axum::extract::Path;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, ETAG, IF_NONE_MATCH, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use xxhash_rust::xxh3::xxh3_64;

use crate::Shared;

/// Nothing inline and nothing from elsewhere. With no trusted types, no script can turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! embedded {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../dashboard/", $name)))),*] };
}

const FILES: &[(&str, &str)] = embedded![
    "address.js",
    "api.js",
    "app.js",
    "chart.js",
    "controls.css",
    "dom.js",
    "fields.js",
    "figures.css",
    "format.js",
    "forms.js",
    "index.html",
    "layout.css",
    "list.js",
    "logo.svg",
    "name-fields.js",
    "pages/api-keys.js",
    "pages/bans.js",
    "pages/auto-subscribe.js",
    "pages/bindings.js",
    "pages/clients.js",
    "pages/connections.js",
    "pages/delayed.js",
    "pages/exchanges.js",
    "pages/messages.js",
    "pages/nodes.js",
    "pages/overview.js",
    "pages/permissions.js",
    "pages/policies.js",
    "pages/publish.js",
    "pages/queue-actions.js",
    "pages/queue-form.js",
    "pages/queue-keys.js",
    "pages/queue-options.js",
    "pages/queue.js",
    "pages/queues.js",
    "pages/retained.js",
    "pages/review.js",
    "pages/rules.js",
    "pages/settings.js",
    "pages/sign-in-sources.js",
    "pages/stream-form.js",
    "pages/stream-groups.js",
    "pages/stream-log.js",
    "pages/stream-start.js",
    "pages/stream.js",
    "pages/streams.js",
    "pages/trace-events.js",
    "pages/trace-route.js",
    "pages/trace.js",
    "pages/users.js",
    "pages/vhosts.js",
    "sign-in-again.js",
    "widgets.js",
];

/// The dashboard's files. They are no part of the API, and need no sign-in, since the sign-in form is among them.
pub(crate) fn routes() -> Router<Shared> {
    let page = async |headers| asset(Path("index.html".into()), headers).await;
    Router::new().route("/", get(page)).route("/assets/{*name}", get(asset))
}

async fn asset(Path(name): Path<String>, headers: HeaderMap) -> Response {
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return (StatusCode::NOT_FOUND, "no such file\n").into_response();
    };
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let tag = format!("\"{:016x}\"", xxh3_64(text.as_bytes()));
    let head = [
        (CONTENT_TYPE, content_type),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        // A browser asks each time, so that it never mixes the files of two versions.
        (CACHE_CONTROL, "no-cache"),
        (ETAG, &tag),
    ];
    match headers.get(IF_NONE_MATCH).is_some_and(|cached| *cached == tag) {
        true => (StatusCode::NOT_MODIFIED, head).into_response(),
        false => (head, *text).into_response(),
    }
}
