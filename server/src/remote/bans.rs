//! `triq ban`

use clap::Subcommand;
use serde_json::json;

use super::api::escaped;
use super::output::table;
use super::{Api, Run};
use crate::Failure;

const BANS: &str = "/api/v5/banned";
const KINDS: [&str; 3] = ["clientid", "username", "peerhost"];

#[derive(Debug, Subcommand)]
pub(crate) enum BanCommand {
    /// List bans, 10,000 to a page
    List {
        #[arg(long, default_value_t = 1)]
        page: u32,
    },
    /// Keep out a client id, a user or an address, and close its connections
    Add {
        #[arg(value_parser = KINDS)]
        kind: String,
        who: String,
        #[arg(long, default_value = "")]
        reason: String,
        /// Such as 2030-01-31T00:00:00Z
        #[arg(long, value_name = "TIME")]
        until: Option<String>,
    },
    /// Lift a ban
    Delete {
        #[arg(value_parser = KINDS)]
        kind: String,
        who: String,
    },
}

impl Run for BanCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        match self {
            Self::List { page } => api.show(&api.get(&format!("{BANS}?limit=10000&page={page}"))?["data"], |bans| {
                let columns =
                    [("KIND", "/as"), ("WHO", "/who"), ("UNTIL", "/until"), ("BY", "/by"), ("REASON", "/reason")];
                table(bans, &columns, "There are no bans.")
            }),
            Self::Add { kind, who, reason, until } => {
                api.send("POST", BANS, &json!({"as": kind, "who": who, "reason": reason, "until": until}))?;
                api.done(format!("Banned {who}."))
            }
            Self::Delete { kind, who } => {
                api.delete(&format!("{BANS}/{kind}/{}", escaped(&who)))?;
                api.done(format!("Lifted the ban of {who}."))
            }
        }
    }
}
