//! `triq policy`

use clap::Subcommand;
use serde_json::{Value, json};

use super::api::escaped;
use super::output::{printable, table};
use super::rules::{confirm_losses, with_warnings};
use super::{Api, Run};
use crate::Failure;

#[derive(Debug, Subcommand)]
pub(crate) enum PolicyCommand {
    /// Add or replace a policy. It reaches living queues at once
    Set {
        name: String,
        /// A regular expression, sought in names
        pattern: String,
        /// Such as '{"max-length":1000,"overflow":"reject-publish"}'
        #[arg(value_parser = json_object)]
        definition: Value,
        /// Of those that match, only the highest applies
        #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
        priority: i64,
        #[arg(long, default_value = "all", value_parser = ["all", "queues", "exchanges", "classic_queues", "quorum_queues"])]
        apply_to: String,
        /// Do not ask first if it removes messages
        #[arg(long, short)]
        yes: bool,
    },
    /// List policies
    List,
    /// Delete a policy
    Delete {
        name: String,
        /// Do not ask first if it removes messages
        #[arg(long, short)]
        yes: bool,
    },
}

fn json_object(text: &str) -> Result<Value, String> {
    let parsed = serde_json::from_str(text).map(Value::Object);
    parsed.map_err(|error| format!("expected a JSON object, in quotes that keep the shell from its own: {error}"))
}

impl Run for PolicyCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let all = format!("/api/policies/{}", api.vhost());
        // If it fails, the change itself says why, or the broker is too old to have previews.
        let preview = |name: &str, rest: &str, body: &Value| {
            let path = format!("/api/v5/preview/policy/{}{rest}?vhost={}", escaped(name), api.vhost());
            api.send("POST", &path, body).unwrap_or_default()
        };
        match self {
            Self::Set { name, pattern, definition, priority, apply_to, yes } => {
                let body =
                    json!({"pattern": pattern, "definition": definition, "priority": priority, "apply-to": apply_to});
                let preview = preview(&name, "", &body);
                confirm_losses(&preview, yes)?;
                api.send("PUT", &format!("{all}/{}", escaped(&name)), &body)?;
                api.show(&json!({}), |_| with_warnings(printable(&format!("Set the policy {name}.")), &preview))
            }
            Self::List => api.show(&api.get(&all)?, |policies| {
                let columns = [
                    ("NAME", "/name"),
                    ("PATTERN", "/pattern"),
                    ("APPLY TO", "/apply-to"),
                    ("PRIORITY", "/priority"),
                    ("DEFINITION", "/definition"),
                ];
                table(policies, &columns, "There are no policies.")
            }),
            Self::Delete { name, yes } => {
                confirm_losses(&preview(&name, "/delete", &json!({})), yes)?;
                api.delete(&format!("{all}/{}", escaped(&name)))?;
                api.done(format!("Deleted the policy {name}."))
            }
        }
    }
}
