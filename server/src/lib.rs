//! The `triq` program: its command line, and all that ties the broker to the operating system.

mod alarms;
mod bench;
mod cli;
mod config;
mod link;
mod listeners;
mod serve;
mod store;
mod telemetry;

use std::process::ExitCode;

use clap::Parser;
pub use mimalloc::MiMalloc as Allocator;

use cli::{Cli, Command};

/// Anything that ends the program. Its text is one line that names the cause.
type Failure = Box<dyn std::error::Error + Send + Sync>;

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let outcome = match cli.command.unwrap_or(Command::Serve(cli.serve)) {
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("triq: {failure}");
            ExitCode::FAILURE
        }
    }
}
