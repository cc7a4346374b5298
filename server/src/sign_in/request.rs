//! [`RequestShape`]: a request to a service as an operator has shaped it, in EMQX's keys; and reading the reply.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Map, Value};
use ureq::http::{Method, Request, Response, header::CONTENT_TYPE};

use super::fields::{Fields, from_file};
use super::template::{Purpose, Template, Values};
use super::web;

pub(super) const FORM: &str = "application/x-www-form-urlencoded";
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

fn encode(text: &str) -> String {
    utf8_percent_encode(text, ENCODED).to_string()
}

pub(super) fn form<'a>(fields: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    fields.into_iter().map(|(name, value)| encode(name) + "=" + &encode(value)).collect::<Vec<_>>().join("&")
}

pub(super) fn with_query(url: &str, query: &str) -> String {
    format!("{url}{}{query}", if url.contains('?') { '&' } else { '?' })
}

pub(super) fn read_method(fields: &mut Fields, key: &str, default: Method) -> Result<Method, String> {
    match fields.text(key)?.as_deref() {
        None => Ok(default),
        Some("post") => Ok(Method::POST),
        Some("get") => Ok(Method::GET),
        Some(_) => Err(format!("{key} is neither get nor post")),
    }
}

pub(super) struct RequestShape {
    pub origin: String,
    method: Method,
    url: Template,
    headers: Vec<(String, Template)>,
    body: Vec<(String, Template)>,
    sends_form: bool,
}

impl RequestShape {
    pub(super) fn read(fields: &mut Fields, purpose: Purpose) -> Result<Self, String> {
        let (method, mut headers) = (read_method(fields, "method", Method::POST)?, Vec::new());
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
            origin: web::origin("url", &url)?,
            method,
            url: Template::new("url", &url, purpose)?,
            headers: Template::of_pairs("headers", headers, purpose)?,
            body: Template::of_pairs("body", fields.pairs("body")?, purpose)?,
            sends_form,
        })
    }

    /// `None` if what the client said cannot be sent as plain text.
    pub(super) fn fill(&self, values: Values<'_>) -> Option<Request<String>> {
        // A server would take these two for steps through its paths.
        let mut url = self.url.fill_with(values, |value| (!matches!(value, "." | "..")).then(|| encode(value)))?;
        let fields = self.body.iter().map(|(name, value)| Some((name.clone(), value.fill(values)?)));
        let fields: Vec<_> = fields.collect::<Option<_>>()?;
        let form = || form(fields.iter().map(|(name, value)| (name.as_str(), value.as_str())));
        let body = match self.method {
            Method::GET if fields.is_empty() => String::new(),
            Method::GET => {
                url = with_query(&url, &form());
                String::new()
            }
            _ if self.sends_form => form(),
            _ => Value::from_iter(fields).to_string(),
        };
        let mut request = Request::builder().method(&self.method).uri(url);
        for (name, value) in &self.headers {
            request = request.header(name, value.fill(values)?);
        }
        request.body(body).ok()
    }
}

/// A reply's `result`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Word {
    Allow,
    Deny,
    Ignore,
}

/// The result and all the fields of a reply, or what is wrong with it.
pub(super) fn read_reply(reply: &Response<Vec<u8>>) -> Result<(Word, Map<String, Value>), String> {
    let fields = match reply.status().as_u16() {
        204 => return Ok((Word::Allow, Map::new())),
        200 => reply_fields(reply).ok_or("the reply is neither a JSON object nor a form")?,
        status => return Err(format!("the status is {status}")),
    };
    match fields.get("result").and_then(Value::as_str) {
        Some("allow") => Ok((Word::Allow, fields)),
        Some("deny") => Ok((Word::Deny, fields)),
        Some("ignore") => Ok((Word::Ignore, fields)),
        _ => Err("the reply has no result of allow, deny or ignore".into()),
    }
}

fn reply_fields(reply: &Response<Vec<u8>>) -> Option<Map<String, Value>> {
    if !reply.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(FORM.as_bytes())) {
        return serde_json::from_slice(reply.body()).ok();
    }
    let decode = |text: &str| Some(percent_decode_str(&text.replace('+', " ")).decode_utf8().ok()?.into_owned());
    let field =
        |field: &str| field.split_once('=').and_then(|(name, value)| Some((decode(name)?, decode(value)?.into())));
    str::from_utf8(reply.body()).ok()?.trim().split('&').map(field).collect()
}
