//! The command line.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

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
    /// Measure any MQTT, Redis or AMQP broker, and check that every message arrives once
    Bench(crate::bench::BenchArguments),
}

#[derive(Debug, Args)]
pub(crate) struct ServeArguments {
    /// Configuration file, in HOCON; TRIQ_MQ__GC_INTERVAL=1h overrides its mq.gc_interval
    #[arg(long, value_name = "FILE")]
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

    /// MQTT address, or `off`; may repeat
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:1883", value_parser = listener)]
    pub mqtt: Vec<Listen>,

    /// Address for MQTT over WebSocket, or `off`; may repeat
    #[arg(long, value_name = "ADDR", default_value = "off", value_parser = listener)]
    pub mqtt_ws: Vec<Listen>,

    /// Redis (RESP) address, or `off`; may repeat
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:6379", value_parser = listener)]
    pub resp: Vec<Listen>,

    /// AMQP 0-9-1 address, or `off`; may repeat
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5672", value_parser = listener)]
    pub amqp: Vec<Listen>,

    /// Address of the APIs, metrics and probes, or `off`; may repeat
    #[arg(long, value_name = "ADDR", default_values = ["127.0.0.1:18083", "127.0.0.1:15672"], value_parser = listener)]
    pub http: Vec<Listen>,

    /// Let clients in without credentials on addresses other than loopback
    #[arg(long)]
    pub allow_anonymous: bool,
}

/// `None` for `off`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Listen(pub Option<SocketAddr>);

fn listener(text: &str) -> Result<Listen, String> {
    Ok(Listen(if text == "off" { None } else { Some(socket_address(text)?) }))
}

/// A bare port is on loopback.
pub(crate) fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let on_loopback = text.parse::<u16>().map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
    let resolved = || text.to_socket_addrs().ok()?.next();
    on_loopback.ok().or_else(resolved).ok_or_else(|| "expected HOST:PORT, such as 127.0.0.1:1883".into())
}
