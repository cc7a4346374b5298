//! The command line.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::config::ConfigCommand;
use crate::remote::{
    BanCommand, BindingCommand, ClientCommand, Consume, DefinitionsCommand, DelayedCommand, ExchangeCommand,
    PolicyCommand, Publish, QueueCommand, Remote, Route, Single, Status, StreamCommand, Trace, UserCommand,
};

/// A message broker in which MQTT, Redis (RESP) and AMQP 0-9-1 clients share the same durable queues.
#[derive(Debug, Parser)]
#[command(name = "triq", version, args_conflicts_with_subcommands = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: ServeArguments,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Run the broker (the default)
    Serve(ServeArguments),
    /// Show the nodes, their traffic and stalled queues. It fails if a node is in trouble
    Status(Single<Status>),
    /// Send messages to a topic, a queue or an exchange
    Publish(Single<Publish>),
    /// Print a queue's messages, and acknowledge each once it is written
    Consume(Single<Consume>),
    /// Follow live traffic without consuming it, or show the messages that were lost
    Trace(Single<Trace>),
    /// Explain where a message would go, and name near misses
    Route(Single<Route>),
    /// List, look into, create, purge and delete queues
    Queue(Remote<QueueCommand>),
    /// List, read, create and delete streams, and manage their groups
    Stream(Remote<StreamCommand>),
    /// List, create and delete exchanges
    Exchange(Remote<ExchangeCommand>),
    /// List, add and remove bindings
    Binding(Remote<BindingCommand>),
    /// List and close connections and MQTT sessions
    Client(Remote<ClientCommand>),
    /// List, cancel and send messages that are not due yet
    Delayed(Remote<DelayedCommand>),
    /// Set limits and dead-lettering for the queues whose names match a pattern
    Policy(Remote<PolicyCommand>),
    /// Manage users, their permissions and their API keys
    User(Remote<UserCommand>),
    /// Keep out client ids, users and addresses
    Ban(Remote<BanCommand>),
    /// Export or import all that is defined
    Definitions(Remote<DefinitionsCommand>),
    /// Save all that a running node stores in one file
    Backup(crate::backup::BackupArguments),
    /// Put a backup into an empty store of either kind, while no node runs on it
    Restore(crate::backup::RestoreArguments),
    /// Check a configuration file, or print an example
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a script that completes triq's commands in a shell
    Completions { shell: Shell },
    /// Measure any MQTT, Redis or AMQP broker, and check that every message arrives once
    Bench(crate::bench::BenchArguments),
}

const ADDRESSES: &str = "A listener's ADDR is HOST:PORT, a port on loopback, or `off`. Before it may stand `tls://`, `proxy://` \
    (for the PROXY protocol) or `proxy+tls://`. A listener flag may repeat, and replaces what the defaults and the file \
    say for its protocol.";

#[derive(Debug, Default, Args)]
#[command(after_help = ADDRESSES)]
pub(crate) struct ServeArguments {
    /// Configuration file, in HOCON; TRIQ_MQ__GC_INTERVAL=1h overrides its mq.gc_interval
    #[arg(long, value_name = "FILE", env = "TRIQ_CONFIG")]
    pub config: Option<PathBuf>,

    /// Folder of the embedded store
    #[arg(long, value_name = "DIR", default_value = "triq-data")]
    pub data_dir: PathBuf,

    /// Keep the data in this FoundationDB, as one node of a cluster
    #[arg(long, value_name = "FILE", conflicts_with = "data_dir")]
    pub fdb_cluster_file: Option<PathBuf>,

    /// Address on which the other nodes reach this one
    #[arg(long, value_name = "ADDR", requires = "fdb_cluster_file", value_parser = socket_address)]
    pub cluster: Option<SocketAddr>,

    /// HOST:PORT to give the other nodes, if not that of --cluster
    #[arg(long, value_name = "ADDR", requires = "cluster")]
    pub cluster_advertise: Option<String>,

    /// MQTT address [default: 127.0.0.1:1883]
    #[arg(long, value_name = "ADDR", value_parser = listener)]
    pub mqtt: Vec<Listen>,

    /// Address for MQTT over WebSocket [default: off]
    #[arg(long, value_name = "ADDR", value_parser = listener)]
    pub mqtt_ws: Vec<Listen>,

    /// Redis (RESP) address [default: 127.0.0.1:6379]
    #[arg(long, value_name = "ADDR", value_parser = listener)]
    pub resp: Vec<Listen>,

    /// AMQP 0-9-1 address [default: 127.0.0.1:5672]
    #[arg(long, value_name = "ADDR", value_parser = listener)]
    pub amqp: Vec<Listen>,

    /// Address of the dashboard, APIs, metrics and probes [default: 127.0.0.1:18083 127.0.0.1:15672]
    #[arg(long, value_name = "ADDR", value_parser = listener)]
    pub http: Vec<Listen>,

    /// Until a user exists, let clients in without credentials even from beyond this machine
    #[arg(long)]
    pub allow_anonymous: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Listen {
    /// `None` for `off`.
    pub address: Option<SocketAddr>,
    pub has_tls: bool,
    pub is_proxied: bool,
}

fn listener(text: &str) -> Result<Listen, String> {
    let (scheme, address) = text.split_once("://").unwrap_or(("tcp", text));
    if !["tcp", "tls", "proxy", "proxy+tls"].contains(&scheme) {
        return Err("only tls://, proxy:// or proxy+tls:// may stand before an address".into());
    }
    let address = (text != "off").then(|| socket_address(address)).transpose()?;
    Ok(Listen { address, has_tls: scheme.ends_with("tls"), is_proxied: scheme.starts_with("proxy") })
}

pub(crate) fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "triq", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// A bare port is on loopback.
pub(crate) fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let on_loopback = text.parse::<u16>().map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let resolved = || text.to_socket_addrs().ok()?.next();
    on_loopback.ok().or_else(resolved).ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:1883".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_two_arguments_clash() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
