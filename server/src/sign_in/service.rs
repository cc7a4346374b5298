//! [`Service`]: a source that asks an HTTP service, as EMQX does.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use ring::digest::{Context, SHA256};
use serde_json::{Map, Value};
use triq_core::Timestamp;
use triq_core::access::{Grant, Objection, OutsideUser, SignInAttempt, SignInSource, SourceInfo, Verdict};
use ureq::http::{Method, Request, Response, header::CONTENT_TYPE};

use super::acl::{self, NoMatch};
use super::fields::{Fields, from_file};
use super::template::Template;
use super::web::{self, Web};

const FORM: &str = "application/x-www-form-urlencoded";
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
const CACHED_MAX: usize = 10_000;
const CACHED_REPLY_BYTES_MAX: usize = 2048;

#[derive(Clone)]
struct Admission {
    grant: Grant,
    expires_at: Option<Timestamp>,
}

pub(super) struct Service {
    web: Web,
    origin: String,
    method: Method,
    url: Template,
    headers: Vec<(String, Template)>,
    body: Vec<(String, Template)>,
    sends_form: bool,
    no_match: NoMatch,
    cache_ttl: Duration,
    /// By the digest of the request, with the time of the answer.
    admitted: Mutex<HashMap<Vec<u8>, (Instant, Admission)>>,
}

fn encode(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}

impl Service {
    pub(super) fn read(fields: &mut Fields, no_match: NoMatch) -> Result<Self, String> {
        let method = match fields.text("method")?.as_deref() {
            None | Some("post") => Method::POST,
            Some("get") => Method::GET,
            Some(_) => return Err("method is neither get nor post".into()),
        };
        let mut headers = Vec::new();
        for (name, value) in fields.pairs("headers")? {
            headers.push((name.to_ascii_lowercase(), from_file("headers", value)?));
        }
        let content_type = headers.iter().find(|(name, _)| name == CONTENT_TYPE.as_str());
        let sends_form = content_type.is_some_and(|(_, value)| value.starts_with(FORM));
        if content_type.is_none() && method == Method::POST {
            headers.push((CONTENT_TYPE.to_string(), "application/json".into()));
        }
        let url = fields.needed("url")?;
        Ok(Self {
            web: Web::read(fields)?,
            origin: web::origin("url", &url)?,
            method,
            url: Template::new("url", &url)?,
            headers: Template::of_pairs("headers", headers)?,
            body: Template::of_pairs("body", fields.pairs("body")?)?,
            sends_form,
            no_match,
            cache_ttl: fields.duration("cache_ttl", Duration::from_secs(60))?,
            admitted: Mutex::default(),
        })
    }

    /// `None` if what the client said cannot be sent as plain text.
    fn request(&self, attempt: &SignInAttempt<'_>) -> Option<Request<String>> {
        // A server would take these two for steps through its paths.
        let mut url = self.url.fill_with(attempt, |value| (!matches!(value, "." | "..")).then(|| encode(value)))?;
        let fields = self.body.iter().map(|(name, value)| Some((name.clone(), value.fill(attempt)?)));
        let fields: Vec<_> = fields.collect::<Option<_>>()?;
        let form =
            || fields.iter().map(|(name, value)| encode(name) + "=" + &encode(value)).collect::<Vec<_>>().join("&");
        let body = match self.method {
            Method::GET if fields.is_empty() => String::new(),
            Method::GET => {
                url = format!("{url}{}{}", if url.contains('?') { '&' } else { '?' }, form());
                String::new()
            }
            _ if self.sends_form => form(),
            _ => Value::from_iter(fields).to_string(),
        };
        let mut request = Request::builder().method(&self.method).uri(url);
        for (name, value) in &self.headers {
            request = request.header(name, value.fill(attempt)?);
        }
        request.body(body).ok()
    }

    fn failed(&self, why: &str) -> Verdict {
        web::log_failure(&self.origin, why);
        Verdict::Refuse(Objection::Unavailable)
    }

    fn judge(&self, reply: &Response<Vec<u8>>) -> Result<Admission, Verdict> {
        let answer = match reply.status().as_u16() {
            204 => Map::from_iter([("result".into(), "allow".into())]),
            200 => answer(reply).ok_or_else(|| self.failed("the reply is neither a JSON object nor a form"))?,
            status => return Err(self.failed(&format!("the status is {status}"))),
        };
        match answer.get("result").and_then(Value::as_str) {
            Some("allow") => {}
            Some("deny") => return Err(Verdict::Refuse(Objection::Denied)),
            Some("ignore") => return Err(Verdict::Pass(None)),
            _ => return Err(self.failed("the reply has no result of allow, deny or ignore")),
        }
        if answer.get("clientid_override").is_some_and(|it| !it.is_null() && it != "") {
            return Err(self.failed("triq has no clientid_override"));
        }
        let expires_at = super::jwt::time(&answer, "expire_at").map_err(|_| self.failed("expire_at is not a time"))?;
        let grant = acl::grant(&answer, "acl", self.no_match).ok_or(Verdict::Refuse(Objection::BadRules))?;
        Ok(Admission { grant, expires_at })
    }

    async fn ask(&self, attempt: &SignInAttempt<'_>) -> Result<Admission, Verdict> {
        let request = self.request(attempt).ok_or(Verdict::Refuse(Objection::BadName))?;
        let key = digest(&request);
        if let Some((at, admission)) = self.admitted.lock().get(&key)
            && at.elapsed() < self.cache_ttl
            && admission.expires_at.is_none_or(|end| end > attempt.now)
        {
            return Ok(admission.clone());
        }
        let reply = self.web.call(request).await.map_err(|why| self.failed(&why))?;
        let (admission, mut admitted) = (self.judge(&reply), self.admitted.lock());
        admitted.remove(&key);
        if let Ok(admission) = &admission
            && reply.body().len() <= CACHED_REPLY_BYTES_MAX
        {
            if admitted.len() >= CACHED_MAX {
                admitted.clear();
            }
            admitted.insert(key, (Instant::now(), admission.clone()));
        }
        admission
    }
}

fn digest(request: &Request<String>) -> Vec<u8> {
    let (mut digest, url) = (Context::new(&SHA256), request.uri().to_string());
    let headers = request.headers().values().map(|value| value.as_bytes());
    for part in [url.as_bytes(), request.body().as_bytes()].into_iter().chain(headers) {
        digest.update(&part.len().to_le_bytes());
        digest.update(part);
    }
    digest.finish().as_ref().into()
}

fn answer(reply: &Response<Vec<u8>>) -> Option<Map<String, Value>> {
    if !reply.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(FORM.as_bytes())) {
        return serde_json::from_slice(reply.body()).ok();
    }
    let decode = |text: &str| Some(percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned());
    let field =
        |field: &str| field.split_once('=').and_then(|(name, value)| Some((decode(name)?, decode(value)?.into())));
    str::from_utf8(reply.body()).ok()?.trim().split('&').map(field).collect()
}

#[async_trait]
impl SignInSource for Service {
    fn describe(&self) -> SourceInfo {
        SourceInfo::new("http", &self.origin, None)
    }

    async fn decide(&self, attempt: &SignInAttempt<'_>) -> Verdict {
        let name = if attempt.username.is_empty() { attempt.client_id } else { attempt.username };
        match self.ask(attempt).await {
            Ok(Admission { grant, expires_at }) => Verdict::Admit(OutsideUser::new(name, grant, expires_at)),
            Err(verdict) => verdict,
        }
    }
}
