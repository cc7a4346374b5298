//! `triq exchange` and `triq binding`

use clap::{Args, Subcommand};
use serde_json::{Map, Value, json};

use super::api::escaped;
use super::messages::name_and_value;
use super::output::{confirm, facts, picked, table};
use super::{Api, Run};
use crate::Failure;

const BINDING_COLUMNS: [(&str, &str); 5] = [
    ("EXCHANGE", "/source"),
    ("KEY", "/routing_key"),
    ("TO", "/destination_type"),
    ("NAME", "/destination"),
    ("ARGUMENTS", "/arguments"),
];

#[derive(Debug, Subcommand)]
pub(crate) enum ExchangeCommand {
    /// List exchanges
    List,
    /// Show an exchange with its bindings
    Show { name: String },
    /// Create a durable exchange
    Create {
        name: String,
        /// direct, fanout, topic, headers, x-consistent-hash or x-delayed-message
        #[arg(long = "type", value_name = "TYPE", default_value = "direct")]
        kind: String,
        /// The exchange that takes what this one has no binding for
        #[arg(long, value_name = "EXCHANGE")]
        alternate: Option<String>,
        /// Clients may not publish to it
        #[arg(long)]
        internal: bool,
        #[command(flatten)]
        arguments: Arguments,
    },
    /// Delete an exchange with its bindings
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Arguments {
    /// An AMQP argument, as text. It may repeat
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    argument: Vec<(String, String)>,
}

impl Arguments {
    fn table(self) -> Map<String, Value> {
        self.argument.into_iter().map(|(name, value)| (name, value.into())).collect()
    }
}

fn exchange_path(api: &Api, name: &str) -> String {
    format!("/api/exchanges/{}/{}", api.vhost(), escaped(if name.is_empty() { "amq.default" } else { name }))
}

impl Run for ExchangeCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let bindings = |name: &str| api.get(&format!("{}/bindings/source", exchange_path(api, name)));
        match self {
            Self::List => api.show(&api.get(&format!("/api/exchanges/{}", api.vhost()))?, |exchanges| {
                let columns =
                    [("NAME", "/name"), ("TYPE", "/type"), ("DURABLE", "/durable"), ("ARGUMENTS", "/arguments")];
                table(exchanges, &columns, "There is no such virtual host.")
            }),
            Self::Show { name } => {
                let mut exchange = api.get(&exchange_path(api, &name))?;
                exchange["bindings"] = bindings(&name)?;
                api.show(&exchange, |exchange| {
                    let own = facts(picked(exchange, "name vhost type durable auto_delete internal policy arguments"));
                    format!("{own}\n\n{}", table(&exchange["bindings"], &BINDING_COLUMNS, "It has no bindings."))
                })
            }
            Self::Create { name, kind, alternate, internal, arguments } => {
                let mut arguments = arguments.table();
                arguments.extend(alternate.map(|name| ("alternate-exchange".into(), name.into())));
                let body = json!({"type": kind, "durable": true, "internal": internal, "arguments": arguments});
                api.send("PUT", &exchange_path(api, &name), &body)?;
                api.done(format!("Created {name}."))
            }
            Self::Delete { name, yes } => {
                // Someone may have the right to delete it and not that to list its bindings.
                let count =
                    bindings(&name).ok().and_then(|all| Some(format!(" and its {} bindings", all.as_array()?.len())));
                confirm(&format!("Delete {name}{}?", count.unwrap_or_default()), yes)?;
                api.delete(&exchange_path(api, &name))?;
                api.done(format!("Deleted {name}."))
            }
        }
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum BindingCommand {
    /// List bindings, but for those of the default exchange
    List,
    /// Bind a queue, or another exchange, to an exchange
    Add(Binding),
    /// Remove a binding
    Delete(Binding),
}

#[derive(Debug, Args)]
pub(crate) struct Binding {
    exchange: String,
    /// A queue's name
    destination: String,
    #[arg(default_value = "")]
    key: String,
    /// The destination is an exchange
    #[arg(long)]
    to_exchange: bool,
    #[command(flatten)]
    arguments: Arguments,
}

impl Binding {
    fn path(&self, api: &Api) -> String {
        let (source, kind) = (escaped(&self.exchange), if self.to_exchange { "e" } else { "q" });
        format!("/api/bindings/{}/e/{source}/{kind}/{}", api.vhost(), escaped(&self.destination))
    }
}

impl Run for BindingCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let matching = |all: Value, is_wanted: &dyn Fn(&Value) -> bool| -> Value {
            all.as_array().into_iter().flatten().filter(|binding| is_wanted(binding)).cloned().collect()
        };
        match self {
            Self::List => {
                let all = matching(api.get(&format!("/api/bindings/{}", api.vhost()))?, &|it| it["source"] != "");
                api.show(&all, |all| table(all, &BINDING_COLUMNS, "There are no bindings."))
            }
            Self::Add(binding) => {
                let path = binding.path(api);
                api.send("POST", &path, &json!({"routing_key": binding.key, "arguments": binding.arguments.table()}))?;
                api.done(format!("Bound {} to {}.", binding.destination, binding.exchange))
            }
            Self::Delete(binding) => {
                let (path, arguments) = (binding.path(api), Value::from(binding.arguments.table()));
                let found =
                    matching(api.get(&path)?, &|it| it["routing_key"] == binding.key && it["arguments"] == arguments);
                let key = found[0]["properties_key"]
                    .as_str()
                    .ok_or("there is no binding with that key and those arguments")?;
                api.delete(&format!("{path}/{}", escaped(key)))?;
                api.done(format!("Unbound {} from {}.", binding.destination, binding.exchange))
            }
        }
    }
}
