//! [`Authorizers`]: the HTTP services of EMQX's `authorization.sources`, which are asked about each topic.

use std::time::Duration;

use async_trait::async_trait;
use triq_core::access::{Authorizer, Decision, Question, Ruling, SignInAttempt};

use super::cache::{Cache, Key};
use super::fields::Fields;
use super::request::{RequestShape, Word, read_reply};
use super::template::{Purpose, Values};
use super::web::{self, Web};

pub(super) struct TopicService {
    web: Web,
    request: RequestShape,
    answers: Cache<Word>,
}

impl TopicService {
    pub(super) fn read(fields: &mut Fields, cache_ttl: Duration) -> Result<Self, String> {
        let request = RequestShape::read(fields, Purpose::Authorization)?;
        Ok(Self { request, web: Web::read(fields)?, answers: Cache::new(cache_ttl) })
    }

    pub(super) fn origin(&self) -> &str {
        &self.request.origin
    }

    /// With how long the answer holds.
    async fn ask(&self, values: Values<'_>) -> Result<(Word, Duration), String> {
        let Some(request) = self.request.fill(values) else { return Ok((Word::Deny, self.answers.ttl)) };
        let key = Key::of(&request);
        if let Some(answer) = self.answers.get(&key) {
            return Ok(answer);
        }
        let answer = self.web.call(request).await.and_then(|reply| read_reply(&reply)).map(|(word, _)| word);
        count_call(answer.as_ref().ok().copied());
        self.answers.put(key, answer.as_ref().ok().copied());
        Ok((answer?, self.answers.ttl))
    }
}

/// `None` is a call that failed.
pub(super) fn count_call(answer: Option<Word>) {
    let outcome = match answer {
        Some(Word::Allow) => "allow",
        Some(Word::Deny) => "deny",
        Some(Word::Ignore) => "ignore",
        None => "unavailable",
    };
    metrics::counter!("triq_authorizer_calls_total", "outcome" => outcome).increment(1);
}

pub(super) struct Authorizers {
    pub services: Vec<TopicService>,
    /// What holds if every service ignores the question.
    pub otherwise: Decision,
}

#[async_trait]
impl Authorizer for Authorizers {
    async fn decide(&self, client: &SignInAttempt<'_>, question: &Question) -> Ruling {
        let Question::Topics { right, filter } = question else { return Ruling::new(Decision::Deny, Duration::ZERO) };
        let mut lasts = Duration::MAX;
        for service in &self.services {
            match service.ask(Values { client, topic: Some((*right, filter)) }).await {
                Ok((Word::Ignore, left)) => lasts = lasts.min(left),
                Ok((Word::Allow, left)) => return Ruling::new(Decision::Allow, lasts.min(left)),
                Ok((Word::Deny, left)) => return Ruling::new(Decision::Deny, lasts.min(left)),
                // It might have said no, so no later service is asked.
                Err(why) => {
                    web::log_failure(service.origin(), &why);
                    return Ruling::new(Decision::Unavailable, Duration::ZERO);
                }
            }
        }
        Ruling::new(self.otherwise, lasts)
    }
}
