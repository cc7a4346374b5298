//! [`Chain`]: the sources of sign-ins that EMQX's `authentication` and `authorization` ask for.
//!
//! The released version started with anything under these keys, so nothing here stops a start. What cannot be followed
//! lets nobody in, and is named.

mod acl;
mod authorizers;
mod cache;
mod fields;
mod jwt;
mod keys;
mod rabbitmq;
mod request;
mod scopes;
mod service;
mod signatures;
mod template;
mod web;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Map, Value};
use triq_core::access::{
    Decision, Objection, SharedAuthorizer, SignInAttempt, SignInSource, SignInSources, SourceInfo, Verdict,
};

use acl::NoMatch;
use authorizers::{Authorizers, TopicService};
use fields::Fields;

pub(crate) const KEYS: [&str; 2] = ["authentication", "authorization"];
/// What follows from an authoriser that is not in force.
const THEN: &str = "so a client may do only what its stored user, its token or its sign-in service allows";

#[derive(Default)]
pub(crate) struct Chain {
    sources: Vec<Arc<dyn SignInSource>>,
    authorizer: Option<SharedAuthorizer>,
    /// The keys that change nothing about who gets in.
    pub ignored: Vec<String>,
}

/// Stands in the chain for what has no work to do there, or cannot do it.
struct Placeholder {
    info: SourceInfo,
    /// It is there to keep out some whom later sources would admit.
    stops_chain: bool,
}

#[async_trait]
impl SignInSource for Placeholder {
    fn describe(&self) -> SourceInfo {
        self.info.clone()
    }

    async fn decide(&self, _: &SignInAttempt<'_>) -> Verdict {
        if self.stops_chain { Verdict::Refuse(Objection::NotInForce) } else { Verdict::Pass(None) }
    }
}

/// A list may be written as its one item, or as variables do, with its places as keys.
fn items(value: Value) -> Vec<Value> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(items) => items,
        Value::Object(fields) if fields.keys().all(|key| key.parse::<u32>().is_ok()) => {
            let mut numbered: Vec<_> = fields.into_iter().collect();
            numbered.sort_by_key(|(key, _)| key.parse::<u32>().ok());
            numbered.into_iter().map(|(_, item)| item).collect()
        }
        item => vec![item],
    }
}

fn enabled_items(value: Option<Value>) -> impl Iterator<Item = (usize, Value)> {
    let is_off = |item: &Value| item["enable"] == false || item["enable"] == "false";
    (1..).zip(items(value.unwrap_or_default())).filter(move |(_, item)| !is_off(item))
}

impl Chain {
    /// Takes its keys out of the configuration.
    pub(crate) fn take(tree: &mut Map<String, Value>) -> Self {
        let mut chain = Self::default();
        let [authentication, authorization] = KEYS.map(|key| tree.remove(key));
        let kinds = tree.get_mut("listeners").and_then(Value::as_object_mut).into_iter().flatten();
        for (kind, listeners) in kinds {
            for (name, listener) in listeners.as_object_mut().into_iter().flatten() {
                let own = listener.as_object_mut().and_then(|listener| listener.remove("authentication"));
                if enabled_items(own).next().is_some() {
                    let problem =
                        "a listener cannot have sources of its own, so only stored users get in, on any listener";
                    chain.lacks(&format!("listeners.{kind}.{name}.authentication"), problem, true);
                }
            }
        }
        let authentication: Vec<_> = enabled_items(authentication).collect();
        let no_match = chain.read_authorization(authorization, !authentication.is_empty());
        for (place, item) in authentication {
            let (key, is_a_filter) = (format!("authentication.{place}"), item["mechanism"] == "cinfo");
            match chain.read_source(&key, item, no_match) {
                Ok(source) => chain.sources.push(source),
                Err(problem) => chain.lacks(&key, &format!("{problem}, so this source lets nobody in"), is_a_filter),
            }
        }
        chain
    }

    fn lacks(&mut self, key: &str, problem: &str, stops_chain: bool) {
        let info = SourceInfo::new("none", key, Some(problem.into()));
        self.sources.push(Arc::new(Placeholder { info, stops_chain }));
    }

    fn read_source(&mut self, key: &str, item: Value, no_match: NoMatch) -> Result<Arc<dyn SignInSource>, String> {
        let mut fields = Fields::new(key, item)?;
        fields.flag("enable", true)?;
        fields.refuse("precondition")?;
        let (mechanism, backend) = (fields.needed("mechanism")?, fields.text("backend")?.unwrap_or_default());
        let source: Arc<dyn SignInSource> = match (mechanism.as_str(), backend.as_str()) {
            ("jwt", "") => Arc::new(jwt::Tokens::read(&mut fields, no_match)?),
            ("password_based", "http") => Arc::new(service::Service::read(&mut fields, no_match)?),
            ("password_based", "rabbitmq_http") => Arc::new(rabbitmq::Backend::read(&mut fields)?),
            ("password_based", "built_in_database") => {
                fields.ignore("user_id_type password_hash_algorithm bootstrap_file bootstrap_type");
                let info = SourceInfo::new("built_in_database", "the stored users, who are always asked first", None);
                Arc::new(Placeholder { info, stops_chain: false })
            }
            _ => return Err(format!("triq has no {}", format!("{mechanism} {backend}").trim_end())),
        };
        self.ignored.extend(fields.finish()?);
        Ok(source)
    }

    fn read_authorization(&mut self, section: Option<Value>, signs_in: bool) -> NoMatch {
        let Some(section) = section else { return NoMatch::Deny };
        let read = Fields::new("authorization", section).and_then(|mut fields| {
            let (no_match, sources) = (fields.text("no_match")?, fields.take("sources"));
            let cache_ttl = self.read_cache(fields.take("cache"))?;
            if fields.text("deny_action")?.is_some_and(|action| action != "ignore") {
                fields.note("deny_action");
            }
            fields.ignore("node_cache");
            self.ignored.extend(fields.finish()?);
            Ok((no_match, sources, cache_ttl))
        });
        let (no_match, sources, cache_ttl) = match read {
            Ok(read) => read,
            Err(problem) => {
                self.lacks("authorization", &format!("{problem}, {THEN}"), false);
                return NoMatch::Deny;
            }
        };
        let (mut services, mut is_whole) = (Vec::new(), true);
        for (place, source) in enabled_items(sources) {
            let key = format!("authorization.sources.{place}");
            match self.read_authorizer(&key, source, cache_ttl) {
                Ok(service) if is_whole => {
                    let info = SourceInfo::new("http authoriser", service.origin(), None);
                    self.sources.push(Arc::new(Placeholder { info, stops_chain: false }));
                    services.push(service);
                }
                Ok(_) => self.lacks(&key, "an authoriser before it is not in force, and might have said no", false),
                Err(problem) => {
                    self.lacks(&key, &format!("{problem}, {THEN}"), false);
                    is_whole = false;
                }
            }
        }
        let signs_in = signs_in || !services.is_empty();
        let otherwise = self.read_no_match(no_match, is_whole, signs_in);
        if services.is_empty() {
            return otherwise;
        }
        let otherwise = if otherwise == NoMatch::Allow { Decision::AllowByDefault } else { Decision::Deny };
        self.authorizer = Some(SharedAuthorizer::new(Authorizers { services, otherwise }));
        NoMatch::Ask
    }

    /// Returns how long an authoriser's answer holds.
    fn read_cache(&mut self, section: Option<Value>) -> Result<Duration, String> {
        let mut fields = Fields::new("authorization.cache", section.unwrap_or_else(|| Map::new().into()))?;
        let (is_on, ttl) = (fields.flag("enable", true)?, fields.duration("ttl", Duration::from_secs(60))?);
        // The topics that are left out of the cache are those whose answers must not outlast their use.
        let is_on = fields.list("excludes")?.is_empty() && is_on;
        fields.ignore("max_size");
        self.ignored.extend(fields.finish()?);
        Ok(if is_on { ttl } else { Duration::ZERO })
    }

    fn read_authorizer(&mut self, key: &str, item: Value, cache_ttl: Duration) -> Result<TopicService, String> {
        let mut fields = Fields::new(key, item)?;
        fields.flag("enable", true)?;
        fields.refuse("precondition")?;
        let service = match fields.needed("type")?.as_str() {
            "http" => TopicService::read(&mut fields, cache_ttl)?,
            kind => return Err(format!("triq has no {kind} authoriser")),
        };
        self.ignored.extend(fields.finish()?);
        Ok(service)
    }

    fn read_no_match(&mut self, no_match: Option<String>, is_whole: bool, signs_in: bool) -> NoMatch {
        match no_match.as_deref() {
            // A source that is lacking might have said no.
            Some("allow") if is_whole => return NoMatch::Allow,
            Some("deny") if is_whole && !signs_in => {
                self.lacks("authorization.no_match", "there are no rules to match, so only stored users get in", false);
            }
            None | Some("allow" | "deny") => {}
            Some(_) => self.lacks("authorization.no_match", &format!("it is neither allow nor deny, {THEN}"), false),
        }
        NoMatch::Deny
    }

    pub(crate) fn sources(&self) -> SignInSources {
        self.sources.iter().cloned().collect::<SignInSources>().with_authorizer(self.authorizer.clone())
    }
}

/// A line for each thing that the configuration asks for, and that lets nobody in.
pub(crate) fn not_in_force(sources: &SignInSources) -> Vec<String> {
    let line = |info: SourceInfo| Some(format!("{} is not in force: {}", info.detail, info.problem?));
    sources.iter().map(SignInSource::describe).filter_map(line).collect()
}
