//! The `triq` program: its command line, and all that ties the broker to the operating system.

mod accounts;
mod admission;
mod alarms;
mod backup;
mod bench;
mod cli;
mod config;
mod link;
mod listeners;
mod panics;
mod proxy;
mod remote;
mod serve;
mod sign_in;
mod socket;
mod store;
mod telemetry;
mod tls;

use std::process::ExitCode;

use clap::Parser;
pub use mimalloc::MiMalloc as Allocator;

use cli::{Cli, Command};

/// Anything that ends the program. Its text is one line that names the cause.
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The sources of sign-ins that a configuration's `authentication` and `authorization` ask for, to start a broker with.
pub fn sign_in_sources(mut config: serde_json::Map<String, serde_json::Value>) -> triq_core::access::SignInSources {
    sign_in::Chain::take(&mut config).sources()
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command.unwrap_or(Command::Serve(cli.serve)) {
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Status(remote) => remote.run(),
        Command::Publish(remote) => remote.run(),
        Command::Consume(remote) => remote.run(),
        Command::Trace(remote) => remote.run(),
        Command::Route(remote) => remote.run(),
        Command::Exchange(remote) => remote.run(),
        Command::Binding(remote) => remote.run(),
        Command::Client(remote) => remote.run(),
        Command::Queue(remote) => remote.run(),
        Command::Stream(remote) => remote.run(),
        Command::Delayed(remote) => remote.run(),
        Command::Policy(remote) => remote.run(),
        Command::User(remote) => remote.run(),
        Command::Ban(remote) => remote.run(),
        Command::Definitions(remote) => remote.run(),
        Command::Backup(arguments) => arguments.run(),
        Command::Restore(arguments) => arguments.run(),
        Command::Config(command) => command.run(),
        Command::Completions { shell } => remote::print(&cli::completions(shell)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("triq: {failure}");
            ExitCode::FAILURE
        }
    }
}
