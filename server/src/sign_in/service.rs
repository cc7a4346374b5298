//! [`Service`]: a source that asks an HTTP service, as EMQX does.

use std::time::Duration;

use async_trait::async_trait;
use triq_core::Timestamp;
use triq_core::access::{Grant, Objection, OutsideUser, SignInAttempt, SignInSource, SourceInfo, Verdict};
use ureq::http::Response;

use super::acl::{self, NoMatch};
use super::cache::{Cache, Key};
use super::fields::Fields;
use super::request::{RequestShape, Word, read_reply};
use super::template::{Purpose, Values};
use super::web::{self, Web};

const CACHED_REPLY_BYTES_MAX: usize = 2048;

#[derive(Clone)]
struct Admission {
    grant: Grant,
    expires_at: Option<Timestamp>,
}

pub(super) struct Service {
    web: Web,
    request: RequestShape,
    no_match: NoMatch,
    admitted: Cache<Admission>,
}

impl Service {
    pub(super) fn read(fields: &mut Fields, no_match: NoMatch) -> Result<Self, String> {
        Ok(Self {
            request: RequestShape::read(fields, Purpose::SignIn)?,
            web: Web::read(fields)?,
            no_match,
            admitted: Cache::new(fields.duration("cache_ttl", Duration::from_secs(60))?),
        })
    }

    fn failed(&self, why: &str) -> Verdict {
        web::log_failure(&self.request.origin, why);
        Verdict::Refuse(Objection::Unavailable)
    }

    fn judge(&self, reply: &Response<Vec<u8>>) -> Result<Admission, Verdict> {
        let answer = match read_reply(reply).map_err(|why| self.failed(&why))? {
            (Word::Allow, answer) => answer,
            (Word::Deny, _) => return Err(Verdict::Refuse(Objection::Denied)),
            (Word::Ignore, _) => return Err(Verdict::Pass(None)),
        };
        if answer.get("clientid_override").is_some_and(|it| !it.is_null() && it != "") {
            return Err(self.failed("triq has no clientid_override"));
        }
        let expires_at = super::jwt::time(&answer, "expire_at").map_err(|_| self.failed("expire_at is not a time"))?;
        let grant = acl::grant(&answer, "acl", self.no_match).ok_or(Verdict::Refuse(Objection::BadRules))?;
        Ok(Admission { grant, expires_at })
    }

    async fn ask(&self, attempt: &SignInAttempt<'_>) -> Result<Admission, Verdict> {
        let request = self.request.fill(Values::of(attempt)).ok_or(Verdict::Refuse(Objection::BadName))?;
        let key = Key::of(&request);
        if let Some((admission, _)) = self.admitted.get(&key)
            && admission.expires_at.is_none_or(|end| end > attempt.now)
        {
            return Ok(admission);
        }
        let reply = self.web.call(request).await.map_err(|why| self.failed(&why))?;
        let admission = self.judge(&reply);
        let is_small = reply.body().len() <= CACHED_REPLY_BYTES_MAX;
        self.admitted.put(key, admission.as_ref().ok().filter(|_| is_small).cloned());
        admission
    }
}

#[async_trait]
impl SignInSource for Service {
    fn describe(&self) -> SourceInfo {
        SourceInfo::new("http", &self.request.origin, None)
    }

    async fn decide(&self, attempt: &SignInAttempt<'_>) -> Verdict {
        let name = if attempt.username.is_empty() { attempt.client_id } else { attempt.username };
        match self.ask(attempt).await {
            Ok(Admission { grant, expires_at }) => Verdict::Admit(OutsideUser::new(name, grant, expires_at)),
            Err(verdict) => verdict,
        }
    }
}
