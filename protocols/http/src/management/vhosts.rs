//! `/api/vhosts` and `/api/vhost-limits`, and the same parts of a definitions file.

use serde_json::{Map, Value, json};
use triq_core::VhostOptions;

use super::listing::{self, merged};
use super::overview;
use super::request::{Call, CallResult, Failure, Fields, created};

/// The `component` of the parameter that holds a virtual host's limits in a definitions file.
pub(super) const LIMITS_COMPONENT: &str = "vhost-limits";
/// What RabbitMQ can be asked to do for a virtual host, and triq cannot.
const NOT_HONOURED: [&str; 2] = ["protected_from_deletion", "tracing"];

fn options(call: &Call, vhost: &str) -> VhostOptions {
    call.broker.topology().vhost_options(vhost).unwrap_or_default()
}

fn metadata(options: &VhostOptions) -> Value {
    let default_type = options.default_queue_type.as_ref().map(|kind| json!({ "default_queue_type": kind }));
    merged(json!({ "description": options.description, "tags": options.tags }), default_type.unwrap_or_default())
}

/// What an export holds of a virtual host.
pub(super) fn definition(call: &Call, vhost: &str) -> Value {
    json!({ "name": vhost, "metadata": metadata(&options(call, vhost)) })
}

async fn row(call: &Call, vhost: &str) -> Value {
    let described = merged(definition(call, vhost), metadata(&options(call, vhost)));
    merged(
        merged(described, json!({ "tracing": false })),
        overview::totals(&overview::inspect(call, Some(vhost)).await),
    )
}

pub(super) async fn list(call: &Call) -> CallResult {
    let mut rows = Vec::new();
    for vhost in call.vhosts(None) {
        rows.push(row(call, &vhost).await);
    }
    listing::many(call, rows)
}

pub(super) async fn show(call: &Call, vhost: &str) -> CallResult {
    listing::one(call, Some(row(call, vhost).await))
}

/// What a request or a file says of a virtual host. What it leaves out stays as it is.
pub(super) struct VhostFields {
    description: Option<String>,
    tags: Option<Vec<String>>,
    default_queue_type: Option<Option<String>>,
    /// The fields that ask for something which triq does not do.
    pub ignored: Vec<&'static str>,
}

impl VhostFields {
    pub(super) fn read(fields: Fields<'_>) -> Result<Self, Failure> {
        // Newer versions keep these under `metadata`, and older ones beside the name.
        let mut all = fields.object("metadata")?;
        all.extend(
            fields.0.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.clone(), value.clone())),
        );
        let fields = Fields(&all);
        let mut ignored: Vec<_> = NOT_HONOURED.into_iter().filter(|key| fields.flag(key).unwrap_or(true)).collect();
        let default_queue_type = match fields.text("default_queue_type")? {
            None => None,
            Some("" | "undefined") => Some(None),
            Some(kind @ ("classic" | "quorum")) => Some(Some(kind.into())),
            Some(_) => {
                ignored.push("default_queue_type");
                None
            }
        };
        let description = fields.text("description")?.map(String::from);
        Ok(Self { description, tags: fields.tags()?, default_queue_type, ignored })
    }

    pub(super) fn apply(&self, options: &mut VhostOptions) {
        self.description.iter().for_each(|description| options.description.clone_from(description));
        self.tags.iter().for_each(|tags| options.tags.clone_from(tags));
        self.default_queue_type.iter().for_each(|kind| options.default_queue_type.clone_from(kind));
    }
}

pub(super) async fn set(call: &Call, vhost: &str) -> CallResult {
    let fields = VhostFields::read(call.body())?;
    if !fields.ignored.is_empty() {
        tracing::warn!(?vhost, ignored = ?fields.ignored, "a virtual host was set, but for these fields");
    }
    Ok(created(call.broker.topology().set_vhost(vhost, move |options| fields.apply(options)).await?))
}

type Limit = fn(&mut VhostOptions) -> &mut Option<u64>;

const LIMITS: [(&str, Limit); 2] =
    [("max-connections", |options| &mut options.max_connections), ("max-queues", |options| &mut options.max_queues)];

fn limit(name: &str) -> Result<Limit, Failure> {
    let found = LIMITS.iter().find(|(known, _)| *known == name).map(|(_, limit)| *limit);
    found.ok_or_else(|| Failure::bad(format_args!("'{name}' is not a limit: use max-connections or max-queues")))
}

/// A negative limit is none.
fn read_limit(fields: Fields<'_>, key: &str) -> Result<Option<u64>, Failure> {
    Ok(fields.integer(key)?.ok_or_else(|| Failure::bad(format_args!("'{key}' is missing")))?.try_into().ok())
}

/// `limits` has each by its name.
pub(super) fn apply_limits(limits: &Map<String, Value>, options: &mut VhostOptions) -> Result<(), Failure> {
    for name in limits.keys() {
        *limit(name)?(options) = read_limit(Fields(limits), name)?;
    }
    Ok(())
}

/// One row for each virtual host that has a limit.
pub(super) fn limits(call: &Call, vhost: Option<&str>) -> Vec<Value> {
    let row = |vhost: String| {
        let mut options = options(call, &vhost);
        let set = LIMITS.iter().filter_map(|(name, limit)| Some((name.to_string(), (*limit(&mut options))?.into())));
        Some(Map::from_iter(set)).filter(|set| !set.is_empty()).map(|set| json!({ "vhost": vhost, "value": set }))
    };
    call.vhosts(vhost).into_iter().filter_map(row).collect()
}

pub(super) fn list_limits(call: &Call, vhost: Option<&str>) -> CallResult {
    listing::many(call, limits(call, vhost))
}

async fn change_limit(call: &Call, vhost: &str, name: &str, value: Option<u64>) -> CallResult {
    let limit = limit(name)?;
    call.broker.topology().set_vhost(vhost, move |options| *limit(options) = value).await?;
    Ok(created(false))
}

pub(super) async fn set_limit(call: &Call, vhost: &str, name: &str) -> CallResult {
    change_limit(call, vhost, name, read_limit(call.body(), "value")?).await
}

pub(super) async fn delete_limit(call: &Call, vhost: &str, name: &str) -> CallResult {
    change_limit(call, vhost, name, None).await
}
