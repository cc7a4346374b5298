//! `triq definitions`

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use clap::Subcommand;
use serde_json::{Value, json};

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
    },
}

impl Run for DefinitionsCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let vhost = api.named_vhost.as_ref().map(|_| format!("/{}", api.vhost())).unwrap_or_default();
        let path = |users: bool| format!("/api/definitions{vhost}?users={users}");
        match self {
            Self::Export { file, users } => {
                let text = format!("{:#}", api.get(&path(users))?);
                let Some(file) = file.filter(|file| file != "-") else { return print(&text) };
                let mut options = std::fs::File::options();
                let opened =
                    options.write(true).create(true).truncate(true).mode(if users { 0o600 } else { 0o666 }).open(&file);
                let written = opened.and_then(|mut opened| writeln!(opened, "{text}"));
                written.map_err(|error| format!("cannot write {}: {error}", file.display()))?;
                api.done(format!("Wrote {}.", file.display()))
            }
            Self::Import { file, users } => {
                let bytes = Some(read_file(&file)?).filter(|bytes| !bytes.is_empty()).ok_or("the file is empty")?;
                let answer = api.send_bytes("POST", &path(users), Some(bytes))?;
                api.show(
                    &if answer.is_null() { json!({"skipped": [], "left_as_they_were": []}) } else { answer },
                    report,
                )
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
        .fold("Imported.".into(), |all, line| all + &line)
}
