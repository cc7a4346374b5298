//! `triq definitions`

use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use clap::Subcommand;
use serde_json::Value;

use super::api::read_file;
use super::output::{cell, print};
use super::{Api, Run};
use crate::Failure;

#[derive(Debug, Subcommand)]
pub(crate) enum DefinitionsCommand {
    /// Write queues, exchanges, bindings and policies in RabbitMQ's format: all, or those of --vhost
    Export {
        /// Where to, if not standard output
        file: Option<PathBuf>,
        /// With users, their password hashes and their permissions
        #[arg(long, conflicts_with = "vhost")]
        users: bool,
    },
    /// Add what a file from triq or RabbitMQ defines. Nothing is changed unless all of it is valid
    Import {
        /// `-` is standard input
        file: PathBuf,
        /// With its users even though none exists yet, after which everyone must sign in
        #[arg(long, conflicts_with = "vhost")]
        users: bool,
        /// Leave out and name the queues, exchanges, bindings and policies that triq cannot honour
        #[arg(long)]
        skip_unsupported: bool,
    },
}

impl Run for DefinitionsCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let vhost = api.named_vhost.as_ref().map(|_| format!("/{}", api.vhost())).unwrap_or_default();
        let path = |users: bool| format!("/api/definitions{vhost}?report=true&users={users}");
        match self {
            Self::Export { file, users } => {
                let text = format!("{:#}", api.get(&path(users))?);
                let Some(file) = file.filter(|file| file != "-") else { return print(&text) };
                let written = File::create(&file).and_then(|mut opened| {
                    if users {
                        opened.set_permissions(Permissions::from_mode(0o600))?;
                    }
                    writeln!(opened, "{text}")
                });
                written.map_err(|error| format!("cannot write {}: {error}", file.display()))?;
                api.done(format!("Wrote {}.", file.display()))
            }
            Self::Import { file, users, skip_unsupported } => {
                let bytes = Some(read_file(&file)?).filter(|bytes| !bytes.is_empty()).ok_or("the file is empty")?;
                let path = format!("{}&skip_unsupported={skip_unsupported}", path(users));
                api.show(&api.send_bytes("POST", &path, Some(bytes))?, report)
            }
        }
    }
}

fn report(answer: &Value) -> String {
    let lines = |key: &str, start: &'static str| {
        answer[key].as_array().into_iter().flatten().map(move |what| format!("\n{start}: {}", cell(what)))
    };
    lines("skipped", "Skipped")
        .chain(lines("left_as_they_were", "Left as it was"))
        .chain(lines("passwords_replaced", "Replaced the password of"))
        .fold("Imported.".into(), |all, line| all + &line)
}
