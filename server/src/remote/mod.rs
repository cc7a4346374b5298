//! The commands that manage a running triq, through its HTTP API.

mod api;
mod bans;
mod clients;
mod definitions;
mod delayed;
mod exchanges;
mod messages;
mod options;
mod output;
mod policies;
mod queues;
mod rules;
mod status;
mod streams;
mod trace;
mod user_files;
mod users;

use clap::{Args, Subcommand};

pub(crate) use bans::BanCommand;
pub(crate) use clients::ClientCommand;
pub(crate) use definitions::DefinitionsCommand;
pub(crate) use delayed::DelayedCommand;
pub(crate) use exchanges::{BindingCommand, ExchangeCommand};
pub(crate) use messages::{Consume, Publish};
pub(crate) use output::print;
pub(crate) use policies::PolicyCommand;
pub(crate) use queues::QueueCommand;
pub(crate) use status::Status;
pub(crate) use streams::StreamCommand;
pub(crate) use trace::{Route, Trace};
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

// As `Remote`, for a command without subcommands.
#[derive(Debug, Args)]
pub(crate) struct Single<A: Args> {
    #[command(flatten)]
    arguments: A,
    #[command(flatten)]
    connection: Connection,
}

impl<A: Args + Run> Single<A> {
    pub(crate) fn run(self) -> Result<(), Failure> {
        self.arguments.run(&Api::new(self.connection)?)
    }
}
