//! [`Web`]: bounded calls to a source's HTTP service.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, oneshot};
use triq_core::{Clock, Throttle};
use ureq::http::{Request, Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::fields::Fields;
use crate::tls;

const REPLY_BYTES_MAX: u64 = 256 << 10;
const CALLS_MAX: u64 = 256;
const TIMEOUT_MAX: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub(super) struct Web {
    agent: ureq::Agent,
    places: Arc<Semaphore>,
    timeout: Duration,
}

/// The scheme and host of a URL, which are all that may be shown of it. No client can choose them.
pub(super) fn origin(key: &str, url: &str) -> Result<String, String> {
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let authority = rest.split(['/', '?']).next().unwrap_or_default();
    let origin = format!("{scheme}://{authority}");
    let is_valid =
        matches!(scheme, "http" | "https") && !authority.contains(['@', '$']) && origin.parse::<Uri>().is_ok();
    is_valid.then_some(origin).ok_or_else(|| format!("{key} is not an http or https URL with a plain host"))
}

pub(super) fn log_failure(origin: &str, why: &str) {
    static LOG: Throttle = Throttle::new();
    if let Some(held_back) = LOG.allow(Clock::System.now()) {
        tracing::warn!(service = origin, held_back, "sign_in_service_failed: {why}");
    }
}

/// Some errors quote the URL or a header, which may hold a password.
fn explain(error: &ureq::Error) -> String {
    match error {
        ureq::Error::Io(error) => error.to_string(),
        ureq::Error::Timeout(_) | ureq::Error::HostNotFound | ureq::Error::Rustls(_) => error.to_string(),
        ureq::Error::BodyExceedsLimit(_) => "the reply is too long".into(),
        _ => "the call failed".into(),
    }
}

impl Web {
    pub(super) fn read(fields: &mut Fields) -> Result<Self, String> {
        let mut trust = TlsConfig::builder().unversioned_rustls_crypto_provider(tls::provider());
        if let Some(section) = fields.take("ssl") {
            let mut ssl = Fields::new("ssl", section).map_err(|_| "ssl is not a section, in braces")?;
            ssl.refuse("certfile")?;
            if let Some(path) = ssl.text("cacertfile")?.as_deref().filter(|path| !path.is_empty()).map(Path::new) {
                let authorities = tls::certificates(&tls::read_pem(path)?, path)?;
                let authorities = authorities.iter().map(|it| Certificate::from_der(it).to_owned());
                trust = trust.root_certs(RootCerts::from(authorities));
            }
            if ssl.text("verify")?.is_some_and(|verify| verify != "verify_peer") {
                fields.note("ssl.verify");
            }
        }
        fields.ignore("connect_timeout enable_pipelining max_inactive max_retries retry_interval");
        let timeout = fields.duration("request_timeout", Duration::from_secs(5))?.min(TIMEOUT_MAX);
        let places = fields.number("pool_size", 8)?.clamp(1, CALLS_MAX) as usize;
        let config = ureq::Agent::config_builder().tls_config(trust.build()).http_status_as_error(false);
        let config =
            config.proxy(None).max_redirects(0).max_idle_connections(places).max_idle_connections_per_host(places);
        Ok(Self { agent: config.build().into(), places: Arc::new(Semaphore::new(places)), timeout })
    }

    /// The time-out covers the wait for a place. Each call has a thread, so that the store's threads never wait for one.
    pub(super) async fn call(&self, request: Request<String>) -> Result<Response<Vec<u8>>, String> {
        let (began, agent, (reply, replied)) = (Instant::now(), self.agent.clone(), oneshot::channel());
        let calling = async {
            let place = self.places.clone().acquire_owned().await.map_err(|error| error.to_string())?;
            let left = self.timeout.saturating_sub(began.elapsed());
            let work = move || drop((reply.send(run(&agent, request, left)), place));
            std::thread::Builder::new().name("sign-in".into()).spawn(work).map_err(|error| error.to_string())?;
            replied.await.map_err(|error| error.to_string())?.map_err(|error| explain(&error))
        };
        tokio::time::timeout(self.timeout, calling).await.unwrap_or_else(|_| Err("it did not answer in time".into()))
    }
}

fn run(agent: &ureq::Agent, request: Request<String>, time: Duration) -> Result<Response<Vec<u8>>, ureq::Error> {
    let request = agent.configure_request(request).timeout_global(Some(time)).build();
    let response = if request.method() == "GET" { agent.run(request.map(drop)) } else { agent.run(request) };
    let (head, mut body) = response?.into_parts();
    Ok(Response::from_parts(head, body.with_config().limit(REPLY_BYTES_MAX).read_to_vec()?))
}
