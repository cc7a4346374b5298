//! `/api/exchanges`

use serde_json::{Value, json};
use triq_amqp_model::{Named, define};
use triq_core::{Definitions, Exchange, ExchangeKind};

use super::listing::{self, merged};
use super::policies;
use super::request::{Call, CallResult, Failure, Fields, created, deleted};

/// An exchange's name, from how a path spells it.
pub(crate) fn from_path(name: &str) -> &str {
    if name == "amq.default" { "" } else { name }
}

pub(crate) fn default(vhost: &str) -> Exchange {
    Exchange::new(vhost, "", ExchangeKind::Direct)
}

/// The exchanges of a virtual host, the default exchange included.
pub(crate) fn all(definitions: &Definitions, vhost: &str) -> Vec<Exchange> {
    [default(vhost)].into_iter().chain(definitions.exchanges(vhost).cloned()).collect()
}

/// What an export holds of an exchange.
pub(crate) fn definition(exchange: &Exchange) -> Value {
    json!({
        "name": exchange.name, "vhost": exchange.vhost, "type": exchange.type_name(), "durable": exchange.durable,
        "auto_delete": exchange.auto_delete, "internal": exchange.internal,
        "arguments": exchange.declared_arguments(),
    })
}

fn rows(call: &Call, vhost: &str) -> Vec<Value> {
    let definitions = call.broker.definitions();
    let policy = |exchange: &Exchange| definitions.exchange_policy(vhost, &exchange.name).map(AsRef::as_ref);
    let row = |exchange: &Exchange| merged(definition(exchange), policies::applied(policy(exchange)));
    all(&definitions, vhost).iter().map(row).collect()
}

pub(super) fn list(call: &Call, vhost: Option<&str>) -> CallResult {
    listing::many(call, call.vhosts(vhost).iter().flat_map(|vhost| rows(call, vhost)).collect())
}

pub(super) fn show(call: &Call, vhost: &str, name: &str) -> CallResult {
    listing::one(call, rows(call, vhost).into_iter().find(|row| row["name"] == from_path(name)))
}

pub(super) fn read(named: Named<'_>, fields: Fields<'_>) -> Result<Exchange, Failure> {
    Ok(Exchange {
        durable: fields.flag("durable")?,
        auto_delete: fields.flag("auto_delete")?,
        internal: fields.flag("internal")?,
        ..define::exchange(named, fields.required("type")?, fields.arguments()?)?
    })
}

pub(super) async fn declare(call: &Call, vhost: &str, name: &str) -> CallResult {
    let exchange = read(Named::exchange(vhost, from_path(name)), call.body())?;
    Ok(created(define::declare_exchange(&call.broker, &exchange).await?))
}

pub(super) async fn delete(call: &Call, vhost: &str, name: &str) -> CallResult {
    deleted(
        define::delete_exchange(&call.broker, Named::exchange(vhost, from_path(name)), call.is_set("if-unused"))
            .await?,
    )
}
