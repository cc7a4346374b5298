//! [`Endpoints`]: the addresses of one node, however it was started.

use std::net::SocketAddr;

use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub struct Endpoints {
    pub mqtt: SocketAddr,
    pub resp: SocketAddr,
    pub amqp: SocketAddr,
    pub http: SocketAddr,
}

impl Endpoints {
    pub fn redis_url(&self) -> String {
        format!("redis://{}", self.resp)
    }

    pub fn amqp_url(&self) -> String {
        format!("amqp://guest:guest@{}/%2f", self.amqp)
    }

    /// The status and the body. It blocks, which is safe as no broker runs on the test's own threads.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, String) {
        self.try_request(method, path, body).unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    /// As [`Self::request`], with a body that is not JSON as `null`.
    pub fn json(&self, method: &str, path: &str, body: Option<&Value>) -> (u16, Value) {
        let (status, text) = self.request(method, path, body);
        (status, serde_json::from_str(&text).unwrap_or(Value::Null))
    }

    pub fn try_request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<(u16, String), ureq::Error> {
        self.try_request_with(&[], method, path, body)
    }

    pub fn try_request_with(
        &self,
        headers: &[(&str, &str)],
        method: &str,
        path: &str,
        body: Option<&Value>,
    ) -> Result<(u16, String), ureq::Error> {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(crate::WAIT_LIMIT)).build().new_agent();
        let request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.http));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let mut response = match body {
            Some(body) => agent.run(request.header("content-type", "application/json").body(body.to_string())?)?,
            None => agent.run(request.body(())?)?,
        };
        Ok((response.status().as_u16(), response.body_mut().with_config().limit(256 << 20).read_to_string()?))
    }

    /// The value of the first series that starts with `series`, such as `triq_connections{protocol="mqtt"}`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let (_, text) = self.request("GET", "/metrics", None);
        text.lines().find(|line| line.starts_with(series))?.rsplit(' ').next()?.parse().ok()
    }
}
