//! [`Backend`]: a source that asks an HTTP service as RabbitMQ's `auth_http` does, at sign-in and about each right.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use triq_core::access::{
    Authorizer, Decision, Grant, Objection, OutsideUser, Question, Ruling, SharedAuthorizer, SignInAttempt,
    SignInSource, SourceInfo, Verdict,
};
use ureq::http::{Method, Request, header::CONTENT_TYPE};

use super::authorizers::count_call;
use super::cache::{Cache, Key};
use super::fields::Fields;
use super::request::{FORM, Word, form, read_method, with_query};
use super::scopes::role_of;
use super::web::{self, Web};

const ANSWER_BYTES_MAX: usize = 1024;

struct Path {
    url: String,
    origin: String,
}

impl Path {
    fn read(fields: &mut Fields, key: &str) -> Result<Option<Self>, String> {
        fields.text(key)?.map(|url| Ok(Self { origin: web::origin(key, &url)?, url })).transpose()
    }

    fn needed(fields: &mut Fields, key: &str) -> Result<Self, String> {
        Self::read(fields, key)?.ok_or_else(|| format!("{key} is missing"))
    }
}

/// The words after `allow`, or `None` for a denial.
type Answer = Option<Vec<String>>;

struct Caller {
    web: Web,
    method: Method,
    answers: Cache<Answer>,
}

impl Caller {
    fn request(&self, path: &Path, fields: &[(&str, &str)]) -> Result<Request<String>, String> {
        let form = form(fields.iter().copied());
        let request = match self.method {
            Method::GET => Request::get(with_query(&path.url, &form)).body(String::new()),
            _ => Request::post(&path.url).header(CONTENT_TYPE, FORM).body(form),
        };
        request.map_err(|_| "the request is too long for a URL".into())
    }

    async fn call(&self, request: Request<String>) -> Result<Answer, String> {
        let reply = self.web.call(request).await?;
        let text = match reply.status().as_u16() {
            200 | 201 => str::from_utf8(reply.body()).unwrap_or_default(),
            status => return Err(format!("the status is {status}")),
        };
        let mut words = text.split_whitespace();
        match words.next().map(str::to_ascii_lowercase).as_deref() {
            Some("allow") if text.len() <= ANSWER_BYTES_MAX => Ok(Some(words.map(String::from).collect())),
            Some("deny") => Ok(None),
            _ => Err("the reply is neither allow nor deny".into()),
        }
    }
}

pub(super) struct Backend {
    caller: Arc<Caller>,
    user: Path,
    rights: SharedAuthorizer,
}

struct Rights {
    caller: Arc<Caller>,
    vhost: Path,
    resource: Path,
    topic: Option<Path>,
}

impl Backend {
    pub(super) fn read(fields: &mut Fields) -> Result<Self, String> {
        let caller = Arc::new(Caller {
            web: Web::read(fields)?,
            method: read_method(fields, "http_method", Method::GET)?,
            answers: Cache::new(fields.duration("cache_ttl", Duration::from_secs(60))?),
        });
        let rights = SharedAuthorizer::new(Rights {
            caller: caller.clone(),
            vhost: Path::needed(fields, "vhost_path")?,
            resource: Path::needed(fields, "resource_path")?,
            topic: Path::read(fields, "topic_path")?,
        });
        Ok(Self { caller, user: Path::needed(fields, "user_path")?, rights })
    }

    async fn ask(&self, fields: &[(&str, &str)]) -> Result<Answer, String> {
        let request = self.caller.request(&self.user, fields)?;
        let key = Key::of(&request);
        if let Some((answer, _)) = self.caller.answers.get(&key) {
            return Ok(answer);
        }
        let answer = self.caller.call(request).await?;
        // A denial is not kept, so that guesses cannot push out those who are admitted.
        self.caller.answers.put(key, answer.clone().map(Some));
        Ok(answer)
    }
}

#[async_trait]
impl SignInSource for Backend {
    fn describe(&self) -> SourceInfo {
        SourceInfo::new("rabbitmq_http", &self.user.origin, None)
    }

    async fn decide(&self, attempt: &SignInAttempt<'_>) -> Verdict {
        // A service takes a request without a password for one whose certificate has been verified.
        let password = str::from_utf8(attempt.password).ok().filter(|password| !password.is_empty());
        let Some(password) = password.filter(|_| !attempt.username.is_empty()) else { return Verdict::Pass(None) };
        let mut fields = vec![("username", attempt.username), ("password", password)];
        fields.extend(Some(("client_id", attempt.client_id)).filter(|(_, id)| !id.is_empty()));
        match self.ask(&fields).await {
            Ok(Some(tags)) => {
                let mut user = OutsideUser::new(attempt.username, Grant::Asked(self.rights.clone()), None);
                (user.role, user.tags) = (role_of(&tags), tags);
                Verdict::Admit(user)
            }
            // As in RabbitMQ, whose services say the same of a user that they do not know.
            Ok(None) => Verdict::Pass(Some(Objection::Denied)),
            Err(why) => {
                web::log_failure(&self.user.origin, &why);
                Verdict::Refuse(Objection::Unavailable)
            }
        }
    }
}

impl Rights {
    async fn ask(&self, path: &Path, fields: &[(&str, &str)]) -> Result<(Answer, Duration), String> {
        let (request, answers) = (self.caller.request(path, fields)?, &self.caller.answers);
        let key = Key::of(&request);
        if let Some(answer) = answers.get(&key) {
            return Ok(answer);
        }
        let answer = self.caller.call(request).await;
        count_call(answer.as_ref().ok().map(|answer| if answer.is_some() { Word::Allow } else { Word::Deny }));
        answers.put(key, answer.clone().ok());
        Ok((answer?, answers.ttl))
    }
}

#[async_trait]
impl Authorizer for Rights {
    async fn decide(&self, client: &SignInAttempt<'_>, question: &Question) -> Ruling {
        let (path, vhost, resource, key) = match (question, &self.topic) {
            (Question::Vhost { vhost }, _) => (&self.vhost, vhost, None, None),
            (Question::Queue { vhost, right, name }, _) => (&self.resource, vhost, Some(("queue", name, right)), None),
            (Question::Exchange { vhost, right, name }, _) => {
                (&self.resource, vhost, Some(("exchange", name, right)), None)
            }
            (Question::RoutingKey { vhost, right, exchange, key }, Some(topic)) => {
                (topic, vhost, Some(("topic", exchange, right)), Some(key))
            }
            (Question::RoutingKey { .. }, None) => return Ruling::new(Decision::AllowByDefault, Duration::MAX),
            _ => return Ruling::new(Decision::Deny, Duration::MAX),
        };
        let address = client.peer.ip().to_canonical().to_string();
        let permission = resource.map(|(.., right)| right.to_string()).unwrap_or_default();
        let mut fields = vec![("username", client.username), ("vhost", vhost)];
        match resource {
            Some((kind, name, _)) => fields.extend([("resource", kind), ("name", name), ("permission", &permission)]),
            None => fields.push(("ip", &address)),
        }
        fields.extend(key.map(|key| ("routing_key", key.as_str())));
        fields.extend(Some(("client_id", client.client_id)).filter(|(_, id)| !id.is_empty()));
        match self.ask(path, &fields).await {
            Ok((Some(_), lasts)) => Ruling::new(Decision::Allow, lasts),
            Ok((None, lasts)) => Ruling::new(Decision::Deny, lasts),
            Err(why) => {
                web::log_failure(&path.origin, &why);
                Ruling::new(Decision::Unavailable, Duration::ZERO)
            }
        }
    }
}
