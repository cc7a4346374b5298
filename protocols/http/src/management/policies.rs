//! `/api/policies`

use serde_json::{Value, json};
use triq_core::{Policy, in_plain_words};

use super::listing;
use super::request::{Call, CallResult, Failure, Fields, created};

pub(super) fn row(policy: &Policy) -> Value {
    json!({
        "vhost": policy.vhost, "name": policy.name, "pattern": policy.pattern, "apply-to": policy.apply_to,
        "definition": policy.definition, "priority": policy.priority,
    })
}

/// How a queue or an exchange shows its policy.
pub(super) fn applied(policy: Option<&Policy>) -> Value {
    json!({
        "policy": policy.map(|policy| &policy.name),
        "effective_policy_definition": policy.map_or(json!({}), |policy| json!(policy.definition)),
    })
}

pub(super) fn rows(call: &Call, vhost: Option<&str>) -> Vec<Value> {
    let (vhosts, definitions) = (call.vhosts(vhost), call.broker.definitions());
    vhosts.iter().flat_map(|vhost| definitions.policies(vhost)).map(|policy| row(policy)).collect()
}

pub(super) fn list(call: &Call, vhost: Option<&str>) -> CallResult {
    listing::many(call, rows(call, vhost))
}

pub(super) fn show(call: &Call, vhost: &str, name: &str) -> CallResult {
    listing::one(call, call.broker.definitions().policy(vhost, name).map(|policy| row(policy)))
}

pub(super) fn read(vhost: &str, name: &str, fields: Fields<'_>) -> Result<Policy, Failure> {
    let apply_to = fields.text("apply-to")?.map(|text| serde_json::from_value(text.into())).transpose();
    Ok(Policy {
        vhost: vhost.into(),
        name: name.into(),
        pattern: fields.required("pattern")?.into(),
        apply_to: apply_to
            .map_err(|error| Failure::bad(in_plain_words(&format!("apply-to: {error}"))))?
            .unwrap_or_default(),
        priority: fields.integer("priority")?.unwrap_or(0),
        definition: fields.object("definition")?.into_iter().collect(),
    })
}

pub(super) async fn set(call: &Call, vhost: &str, name: &str) -> CallResult {
    Ok(created(call.broker.topology().set_policy(read(vhost, name, call.body())?).await?))
}
