//! The commands that manage a running triq, through its HTTP API.

mod api;
mod bans;
mod definitions;
mod delayed;
mod options;
mod output;
mod policies;
mod queues;
mod streams;
mod user_files;
mod users;

use clap::{Args, Subcommand};

pub(crate) use bans::BanCommand;
pub(crate) use definitions::DefinitionsCommand;
pub(crate) use delayed::DelayedCommand;
pub(crate) use output::print;
pub(crate) use policies::PolicyCommand;
pub(crate) use queues::QueueCommand;
pub(crate) use streams::StreamCommand;
pub(crate) use users::UserCommand;

use crate::Failure;
pub(crate) use api::{Api, Connection};

#[derive(Debug, Args)]
pub(crate) struct Remote<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    connection: Connection,
}

pub(crate) trait Run {
    fn run(self, api: &Api) -> Result<(), Failure>;
}

impl<C: Subcommand + Run> Remote<C> {
    pub(crate) fn run(self) -> Result<(), Failure> {
        self.command.run(&Api::new(self.connection)?)
    }
}
