//! `triq config`

use std::path::PathBuf;

use clap::Subcommand;

use super::Config;
use crate::accounts::Accounts;
use crate::cli::ServeArguments;
use crate::remote::print;
use crate::{Failure, listeners};

pub(super) const EXAMPLE: &str = include_str!("../../triq.example.conf");

#[derive(Debug, Subcommand)]
pub(crate) enum ConfigCommand {
    /// Read a file and the TRIQ_ variables as start-up would, with the certificates and secret files that they name
    Check {
        #[arg(env = "TRIQ_CONFIG")]
        file: Option<PathBuf>,
        /// The file, as `serve` takes it
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Print every setting as it would be, without passwords
        #[arg(long)]
        json: bool,
        /// Exit with 1 if anything in it is not in force, or has no effect
        #[arg(long)]
        strict: bool,
    },
    /// Print a commented file with every setting at its default
    Example,
}

impl ConfigCommand {
    pub(crate) fn run(self) -> Result<(), Failure> {
        let Self::Check { file, config, json, strict } = self else { return print(EXAMPLE.trim_end()) };
        let config = Config::load(&ServeArguments { config: config.or(file), ..ServeArguments::default() })?;
        listeners::acceptors(&config.listeners)?;
        Accounts::new(&config.node.admin, &config.node.monitor)?;
        config.warning().inspect(|warning| eprintln!("warning: {warning}"));
        let lacking = config.not_in_force();
        if json {
            lacking.iter().for_each(|line| eprintln!("warning: {line}"));
            print(&format!("{:#}", config.to_tree()))?;
        } else if lacking.is_empty() {
            print("The configuration is valid.")?;
        } else {
            print(&format!(
                "triq would start, but would keep out clients that this lets in:\n  {}",
                lacking.join("\n  ")
            ))?;
        }
        match strict && (!lacking.is_empty() || config.warning().is_some()) {
            true => Err("not all of the configuration is in force".into()),
            false => Ok(()),
        }
    }
}
