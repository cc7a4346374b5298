//! [`Api`]: where the broker is, how to sign in to it, and its answers as JSON.

use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use ureq::Body;
use ureq::http::request::Builder;
use ureq::http::{Request, Response, StatusCode};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::output::printable;
use crate::{Failure, accounts, tls};

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// A redrive or an import of a million things takes its time.
const ANSWER_TIME: Duration = Duration::from_secs(600);
const ANSWER_BYTES_MAX: u64 = 1 << 30;
const PASSWORD_VARIABLE: &str = "TRIQ_PASSWORD";

#[derive(Debug, Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The broker's HTTP address
    #[arg(long, global = true, env = "TRIQ_URL", default_value = "http://127.0.0.1:18083")]
    url: String,

    /// A user, or an API key's id. The password comes from --password-file, TRIQ_PASSWORD or a prompt
    #[arg(long, short, global = true, env = "TRIQ_USER", value_name = "NAME")]
    user: Option<String>,

    /// File that holds the password of --user
    #[arg(long, global = true, env = "TRIQ_PASSWORD_FILE", value_name = "FILE")]
    password_file: Option<PathBuf>,

    /// Authorities to trust for https, in place of the public ones
    #[arg(long, global = true, env = "TRIQ_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,

    /// Virtual host, if not /
    #[arg(long, short = 'p', global = true, env = "TRIQ_VHOST", value_name = "NAME")]
    vhost: Option<String>,

    /// Print JSON in place of tables and sentences
    #[arg(long, global = true)]
    json: bool,
}

pub(crate) struct Api {
    agent: ureq::Agent,
    url: String,
    authorization: Option<String>,
    /// As it was given.
    pub(super) named_vhost: Option<String>,
    pub(super) wants_json: bool,
}

/// An answer other than success.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub(super) struct Refused {
    pub status: StatusCode,
    why: String,
}

pub(super) fn escaped(segment: &str) -> String {
    utf8_percent_encode(segment, NON_ALPHANUMERIC).to_string()
}

/// `-` is standard input.
pub(super) fn read_file(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let read = if path == "-" { std::io::stdin().read_to_end(&mut bytes).map(|_| bytes) } else { std::fs::read(path) };
    read.map_err(|error| format!("cannot read {}: {error}", path.display()).into())
}

/// From a file, or else from the terminal. No flag takes one, since other users can see a command line.
pub(super) fn read_password(file: Option<&Path>, prompt: &str, advice: &str) -> Result<String, Failure> {
    match file {
        Some(path) => Ok(accounts::read_secret(&read_file(path)?).ok_or("the password is not text")?),
        None if std::io::stdin().is_terminal() => Ok(rpassword::prompt_password(prompt)?),
        None => Err(format!("there is no terminal to ask for a password on; {advice}").into()),
    }
}

impl Api {
    pub(crate) fn new(options: Connection) -> Result<Self, Failure> {
        if options.url.contains('@') {
            return Err(format!("--url cannot hold credentials; use --user and {PASSWORD_VARIABLE}").into());
        }
        let mut trust = TlsConfig::builder().unversioned_rustls_crypto_provider(tls::provider());
        if let Some(path) = &options.cacert {
            let authorities = tls::certificates(&tls::read_pem(path)?, path)?;
            trust =
                trust.root_certs(RootCerts::from(authorities.iter().map(|it| Certificate::from_der(it).to_owned())));
        }
        let config = ureq::Agent::config_builder().tls_config(trust.build()).http_status_as_error(false);
        let config =
            config.proxy(None).max_redirects(0).timeout_connect(Some(CONNECT_TIME)).timeout_global(Some(ANSWER_TIME));
        let authorization = options.user.map(|user| {
            let password = match std::env::var(PASSWORD_VARIABLE) {
                Ok(password) if options.password_file.is_none() => password,
                _ => read_password(
                    options.password_file.as_deref(),
                    &format!("Password of {user}: "),
                    "set TRIQ_PASSWORD",
                )?,
            };
            Ok::<_, Failure>(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
        });
        let scheme = if options.url.contains("://") { "" } else { "http://" };
        Ok(Self {
            agent: config.build().new_agent(),
            url: format!("{scheme}{}", options.url.trim_end_matches('/')),
            authorization: authorization.transpose()?,
            named_vhost: options.vhost,
            wants_json: options.json,
        })
    }

    /// Ready for a path or a query.
    pub(super) fn vhost(&self) -> String {
        escaped(self.named_vhost.as_deref().unwrap_or(triq_core::DEFAULT_VHOST))
    }

    pub(super) fn get(&self, path: &str) -> Result<Value, Failure> {
        self.send_bytes("GET", path, None)
    }

    /// `None` for a 404.
    pub(super) fn find(&self, path: &str) -> Result<Option<Value>, Failure> {
        match self.get(path) {
            Err(error) if error.downcast_ref().is_some_and(|it: &Refused| it.status == StatusCode::NOT_FOUND) => {
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub(super) fn delete(&self, path: &str) -> Result<Value, Failure> {
        self.send_bytes("DELETE", path, None)
    }

    pub(super) fn send(&self, method: &str, path: &str, body: &Value) -> Result<Value, Failure> {
        self.send_bytes(method, path, Some(body.to_string().into()))
    }

    /// An answer without a body is `null`.
    pub(super) fn send_bytes(&self, method: &str, path: &str, body: Option<Vec<u8>>) -> Result<Value, Failure> {
        let response = match body {
            Some(body) => {
                self.agent.run(self.request(method, path).header("content-type", "application/json").body(body)?)
            }
            None => self.agent.run(self.request(method, path).body(())?),
        };
        let bytes = self.read(self.accept(response)?)?;
        let foreign = |_| format!("what answers at {} is not triq", self.url).into();
        if bytes.is_empty() { Ok(Value::Null) } else { serde_json::from_slice(&bytes).map_err(foreign) }
    }

    /// For an answer of any length, which may take any time once it has begun.
    pub(crate) fn download(&self, path: &str) -> Result<impl Read + use<>, Failure> {
        let request = self.agent.configure_request(self.request("GET", path).body(())?).timeout_global(None).build();
        Ok(self.accept(self.agent.run(request))?.into_reader())
    }

    fn request(&self, method: &str, path: &str) -> Builder {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        self.authorization.iter().fold(request, |request, value| request.header("authorization", value))
    }

    fn unreachable(&self, error: ureq::Error) -> Failure {
        format!("cannot reach {}: {}", self.url, tls::explained(error.into_io())).into()
    }

    fn read(&self, body: Body) -> Result<Vec<u8>, Failure> {
        body.into_with_config().limit(ANSWER_BYTES_MAX).read_to_vec().map_err(|error| self.unreachable(error))
    }

    /// The body of an answer that is a success.
    fn accept(&self, response: Result<Response<Body>, ureq::Error>) -> Result<Body, Failure> {
        let response = response.map_err(|error| self.unreachable(error))?;
        let (status, body) = (response.status(), response.into_body());
        if status.is_success() {
            return Ok(body);
        }
        let answer: Value = serde_json::from_slice(&self.read(body)?).unwrap_or_default();
        let why = match ["explanation", "message", "reason"].into_iter().find_map(|field| answer[field].as_str()) {
            _ if status == StatusCode::UNAUTHORIZED && self.authorization.is_none() => {
                format!(
                    "the broker asks for a sign-in; give --user, and its password at the prompt or in {PASSWORD_VARIABLE}"
                )
            }
            Some("Not Found") => "there is none of that name, or no such virtual host".into(),
            Some(why) => printable(why),
            None => format!("{} answered {status}", self.url),
        };
        Err(Refused { status, why }.into())
    }
}
