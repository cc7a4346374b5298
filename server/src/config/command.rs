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
    },
    /// Print a commented file with every setting at its default
    Example,
}

impl ConfigCommand {
    pub(crate) fn run(self) -> Result<(), Failure> {
        let Self::Check { file, config, json } = self else { return print(EXAMPLE.trim_end()) };
        let config = Config::load(&ServeArguments { config: config.or(file), ..ServeArguments::default() })?;
        listeners::acceptors(&config.listeners)?;
        Accounts::new(&config.node.admin, &config.node.monitor)?;
        config.warning().inspect(|warning| eprintln!("warning: {warning}"));
        print(&if json { format!("{:#}", config.to_tree()) } else { "The configuration is valid.".into() })
    }
}
