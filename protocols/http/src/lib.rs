//! The HTTP service: the dashboard, the probes, Prometheus metrics and the REST API.
//!
//! The service outlives any one broker, so that the probes answer while a node is starting or has lost its store.

mod body;
mod client;
mod dashboard;
mod guard;
mod management;
mod openapi;
mod probes;
mod prometheus;
mod retention;
mod v5;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{ConnectInfo, Request};
use axum::http::Method;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;
use triq_core::{Broker, InputAllowance, ListenerInfo};

use openapi::{Api, about};

/// How long a client may take over a request's head. It also ends a kept-alive connection that sends no more.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
const HEAD_BYTES_MAX: usize = 64 << 10;

/// The running broker, or why there is none now.
pub type BrokerSlot = watch::Receiver<Result<Broker, String>>;

/// What every handler can reach.
#[derive(Clone)]
pub(crate) struct Shared {
    slot: BrokerSlot,
    metrics: PrometheusHandle,
    rates: Arc<Mutex<management::Rates>>,
    census: Arc<v5::Census>,
}

impl Shared {
    /// The running broker, or why there is none. This handle has every right, so it must not act for a request.
    pub(crate) fn broker(&self) -> Result<Broker, String> {
        self.slot.borrow().clone()
    }
}

fn api() -> Api {
    let mut api = Api::default();
    api.section("Monitoring");
    api.add(Method::GET, "/healthz", probes::alive, about("Whether the process runs").gives("text").open());
    api.add(Method::GET, "/readyz", probes::ready, about("Whether clients can be served").gives("text").open());
    api.add(Method::GET, "/metrics", prometheus::scrape, about("This node's series, for Prometheus").gives("text"));
    api.add(
        Method::GET,
        "/status",
        v5::status,
        about("Whether this node is serving").query("format").gives("text").open(),
    );
    api.add(Method::GET, "/api-docs/swagger.json", openapi::serve, about("This document").gives("Object"));
    api.include("/api/v5", v5::api());
    api.include("", management::api());
    api
}

/// One JSON object with the fields of both.
pub(crate) fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

#[derive(Clone)]
pub struct Service {
    router: Router,
    slot: BrokerSlot,
    closing: CancellationToken,
    allowance: Option<InputAllowance>,
}

impl Service {
    pub fn new(broker: BrokerSlot, metrics: PrometheusHandle) -> Self {
        let router = api().router.merge(dashboard::routes()).fallback(management::not_found);
        let router = router.layer(axum::middleware::from_fn(guard::screen));
        let router =
            router.with_state(Shared { slot: broker.clone(), metrics, rates: Arc::default(), census: Arc::default() });
        Self { router, slot: broker, closing: CancellationToken::new(), allowance: None }
    }

    /// Makes large request bodies share the node's allowance with the other protocols.
    pub fn with_allowance(self, allowance: InputAllowance) -> Self {
        Self { allowance: Some(allowance), ..self }
    }

    /// Ends each connection once it has answered the request that it is serving, if any.
    pub fn close(&self) {
        self.closing.cancel();
    }

    /// Serves one connection until it ends.
    pub async fn serve(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, peer: SocketAddr) {
        self.serve_at(ListenerInfo::default(), stream, peer).await;
    }

    /// As [`Self::serve`], with what the listener knows about the connection.
    pub async fn serve_at(
        self,
        origin: ListenerInfo,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: SocketAddr,
    ) {
        let service = self.router.map_request(move |mut request: Request<Incoming>| {
            let unauthenticated = self.slot.borrow().clone().map(|broker| broker.unauthenticated(origin.clone()));
            request.extensions_mut().insert(guard::Visitor { unauthenticated, peer });
            request.extensions_mut().insert(ConnectInfo(peer));
            if let Some(allowance) = &self.allowance {
                request.extensions_mut().insert(allowance.clone());
            }
            request
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEAD_TIMEOUT)
            .max_buf_size(HEAD_BYTES_MAX)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
        let mut connection = pin!(connection);
        let outcome = match self.closing.run_until_cancelled(connection.as_mut()).await {
            Some(outcome) => outcome,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = outcome {
            tracing::debug!(%peer, %error, "an HTTP connection failed");
        }
    }
}
