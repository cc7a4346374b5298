//! `/api/bindings`

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use triq_amqp_model::{Named, define};
use triq_core::{Binding, Broker, Definitions, ExchangeKind, Matching, NAME_BYTES_MAX, Target, topic};
use xxhash_rust::xxh3::xxh3_64;

use super::listing::{self, merged};
use super::request::{Call, CallResult, Failure, Fields, deleted};
use super::{exchanges, queues};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

/// A queue's topic filter is shown as the key that would match the same.
pub(crate) fn routing_key(binding: &Binding) -> String {
    match binding.matching {
        Matching::Filter => String::from_utf8_lossy(&topic::swap_separators(binding.key.as_bytes())).replace('+', "*"),
        Matching::Key(_) => binding.key.clone(),
    }
}

/// Tells a binding from the others between the same two ends.
fn properties_key(binding: &Binding) -> String {
    let key = utf8_percent_encode(&routing_key(binding), ESCAPED).to_string();
    match binding.matching {
        Matching::Filter => format!("{key}~filter"),
        _ if !binding.arguments.is_empty() => {
            format!("{key}~{:x}", xxh3_64(json!(binding.arguments).to_string().as_bytes()))
        }
        _ if key.is_empty() => "~".into(),
        _ => key,
    }
}

/// What an export holds of a binding.
pub(super) fn definition(binding: &Binding) -> Value {
    let (kind, destination) = match &binding.target {
        Target::Queue(name) => ("queue", name),
        Target::Exchange(name) => ("exchange", name),
    };
    json!({
        "source": binding.source, "vhost": binding.vhost, "destination": destination, "destination_type": kind,
        "routing_key": routing_key(binding), "arguments": binding.arguments,
    })
}

pub(crate) fn row(binding: &Binding) -> Value {
    merged(definition(binding), json!({ "properties_key": properties_key(binding) }))
}

fn sorted(mut bindings: Vec<Binding>) -> Vec<Binding> {
    bindings.sort_by(|a, b| (&a.source, &a.target, &a.key).cmp(&(&b.source, &b.target, &b.key)));
    bindings
}

/// Every queue is bound to the default exchange by its name.
fn implicit(vhost: &str, queue: &str) -> Binding {
    Binding {
        source: String::new(),
        matching: Matching::Key(ExchangeKind::Direct),
        ..Binding::filter(vhost, queue, queue)
    }
}

/// The bindings from one exchange, but for any to the broker's own queues.
pub(crate) fn from(broker: &Broker, vhost: &str, source: &str) -> Vec<Binding> {
    if source.is_empty() {
        return queues::all(broker, Some(vhost)).iter().map(|queue| implicit(vhost, &queue.name)).collect();
    }
    let definitions = broker.definitions();
    let all = definitions.bindings_from(vhost, source).map(AsRef::as_ref);
    sorted(all.filter(|binding| is_visible(&definitions, binding)).cloned().collect())
}

pub(crate) fn is_visible(definitions: &Definitions, binding: &Binding) -> bool {
    match &binding.target {
        Target::Queue(name) => definitions.queue(&binding.vhost, name).is_some_and(|queue| !queue.spec.internal),
        Target::Exchange(_) => true,
    }
}

pub(crate) fn to_exchange(broker: &Broker, vhost: &str, name: String) -> Vec<Binding> {
    sorted(broker.definitions().bindings_to(vhost, &Target::Exchange(name)).map(|it| Binding::clone(it)).collect())
}

pub(super) fn all(broker: &Broker, vhost: &str) -> Vec<Binding> {
    let exchanges = exchanges::all(&broker.definitions(), vhost);
    exchanges.iter().flat_map(|exchange| from(broker, vhost, &exchange.name)).collect()
}

fn target(kind: &str, name: &str) -> Target {
    if kind == "q" { Target::Queue(name.into()) } else { Target::Exchange(exchanges::from_path(name).into()) }
}

fn to(call: &Call, vhost: &str, target: &Target) -> Result<Vec<Binding>, Failure> {
    let mut bindings = Vec::new();
    if let Target::Queue(name) = target {
        bindings.push(implicit(vhost, &queues::find(call, vhost, name)?.name));
    }
    bindings.extend(call.broker.definitions().bindings_to(vhost, target).map(|binding| Binding::clone(binding)));
    Ok(sorted(bindings))
}

fn answer(call: &Call, bindings: Vec<Binding>) -> CallResult {
    listing::many(call, bindings.iter().map(row).collect())
}

pub(super) fn list(call: &Call, vhost: Option<&str>) -> CallResult {
    answer(call, call.vhosts(vhost).iter().flat_map(|vhost| all(&call.broker, vhost)).collect())
}

pub(super) fn list_from(call: &Call, vhost: &str, source: &str) -> CallResult {
    answer(call, from(&call.broker, vhost, exchanges::from_path(source)))
}

pub(super) fn list_to(call: &Call, vhost: &str, kind: &str, name: &str) -> CallResult {
    answer(call, to(call, vhost, &target(kind, name))?)
}

pub(super) fn read(source: Named<'_>, target: Target, fields: Fields<'_>) -> Result<Binding, Failure> {
    let key = fields.text("routing_key")?.unwrap_or_default();
    if key.len() > NAME_BYTES_MAX {
        return Err(Failure::bad("'routing_key' is over 255 bytes"));
    }
    Ok(define::binding(source, target, key, fields.arguments()?)?)
}

/// The source and destination that a path names.
pub(super) struct Ends<'a> {
    source: Named<'a>,
    target: Target,
    destination: &'a str,
}

impl<'a> Ends<'a> {
    pub(super) fn new(vhost: &'a str, source: &'a str, kind: &str, destination: &'a str) -> Self {
        Self {
            source: Named::exchange(vhost, exchanges::from_path(source)),
            target: target(kind, destination),
            destination,
        }
    }

    fn between(&self, call: &Call) -> Result<Vec<Binding>, Failure> {
        let mut bindings = to(call, self.source.vhost, &self.target)?;
        bindings.retain(|binding| binding.source == self.source.name);
        Ok(bindings)
    }

    /// Some clients escape the key again when they put it in a path, and some do not.
    fn find(&self, call: &Call, key: &str) -> Result<Option<Binding>, Failure> {
        let mut between = self.between(call)?;
        let unescaped =
            |binding: &Binding| percent_encoding::percent_decode_str(&properties_key(binding)).eq(key.bytes());
        let place = between.iter().position(|binding| properties_key(binding) == key);
        Ok(place.or_else(|| between.iter().position(unescaped)).map(|place| between.swap_remove(place)))
    }

    pub(super) fn list(&self, call: &Call) -> CallResult {
        answer(call, self.between(call)?)
    }

    pub(super) fn show(&self, call: &Call, key: &str) -> CallResult {
        listing::one(call, self.find(call, key)?.as_ref().map(row))
    }

    pub(super) async fn bind(&self, call: &Call) -> CallResult {
        if let Target::Queue(name) = &self.target {
            define::find_queue(&call.broker, Named::queue(self.source.vhost, name), None)?;
        }
        let binding = read(self.source, self.target.clone(), call.body())?;
        define::bind(&call.broker, &binding).await?;
        let location =
            [self.destination, &properties_key(&binding)].map(|part| utf8_percent_encode(part, ESCAPED).to_string());
        Ok((StatusCode::CREATED, [(header::LOCATION, location.join("/"))]).into_response())
    }

    pub(super) async fn unbind(&self, call: &Call, key: &str) -> CallResult {
        define::check_not_default(self.source.name)?;
        match self.find(call, key)?.ok_or_else(Failure::not_found)? {
            Binding { matching: Matching::Filter, .. } => Err(Failure::bad("this is the queue's own topic filter")),
            binding => deleted(define::unbind(&call.broker, &binding).await?),
        }
    }
}
