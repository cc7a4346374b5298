//! The flags of `triq bench`.

use std::str::FromStr;

use clap::{Args, ValueEnum};

#[derive(Clone, Debug, Args)]
pub(crate) struct BenchArguments {
    /// Where to publish: amqp://, redis:// or mqtt://, then [USER:PASSWORD@]HOST:PORT
    #[arg(value_name = "URL")]
    pub send: Endpoint,

    /// Where to consume, if not where it publishes
    #[arg(long, value_name = "URL")]
    pub receive: Option<Endpoint>,

    /// An amqp:// or redis:// URL through which to make the queues, when both sides are MQTT
    #[arg(long, value_name = "URL")]
    pub setup: Option<Endpoint>,

    /// Use plain MQTT topics at this QoS, in place of `$queue/`
    #[arg(long, value_name = "QOS", value_parser = clap::value_parser!(u8).range(0..=1))]
    pub topic_qos: Option<u8>,

    /// How many messages to send in all, or to expect if there are no producers
    #[arg(long, short = 'n', default_value_t = 1_000_000, default_value_ifs = [
        ("shape", "commands", "100000"), ("shape", "broadcast", "100"), ("shape", "telemetry", "100000"),
        ("shape", "retained", "10000"), ("shape", "temporary-queues", "10000"),
    ])]
    pub messages: u64,

    /// With 0, it drains what an earlier run left in the queues named by --queue
    #[arg(long, default_value_t = 1)]
    pub producers: u16,

    /// With 0, it only fills the queues named by --queue
    #[arg(long, default_value_t = 1)]
    pub consumers: u16,

    /// Producers and consumers are spread over this many queues
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub queues: u16,

    /// Use queues named NAME-0, NAME-1…, and leave them in place [default: temporary ones]
    #[arg(long, value_name = "NAME")]
    pub queue: Option<String>,

    /// The queues exist, and may drop messages, as last-value and limited queues do
    #[arg(long, requires = "queue")]
    pub existing: bool,

    /// Declare AMQP queues with this x-queue-type. A stream is read from its first message
    #[arg(long, value_name = "TYPE")]
    pub queue_type: Option<String>,

    /// Declare AMQP queues with this argument, which is a number if it reads as one. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", help_heading = RULES)]
    pub argument: Vec<Field>,

    /// Send AMQP messages with this header. It can be repeated
    #[arg(long, value_name = "NAME=VALUE", help_heading = RULES)]
    pub header: Vec<Field>,

    /// Send AMQP messages with a header `key`, which takes this many values in turn
    #[arg(long, help_heading = RULES, value_parser = clap::value_parser!(u64).range(1..))]
    pub keys: Option<u64>,

    /// Give each AMQP message a message_id of its own
    #[arg(long, help_heading = RULES)]
    pub message_ids: bool,

    /// Append to one stream, which this many groups read with a consumer each. Deliveries are counted
    #[arg(long, help_heading = RULES, value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(conflicts_with_all = ["receive", "setup", "topic_qos", "producers", "consumers", "queues", "queue_type"])]
    pub groups: Option<u16>,

    /// Bytes in each body
    #[arg(long, default_value_t = 16, value_parser = clap::value_parser!(u32).range(16..=128 << 20))]
    pub size: u32,

    /// Unconfirmed messages for each producer, and unacknowledged ones for each consumer
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..), default_value_ifs = [
        ("shape", "onboard", "200"), ("shape", "broadcast", "8"), ("shape", "telemetry", "1"),
        ("shape", "retained", "1"), ("shape", "temporary-queues", "16"),
    ])]
    pub window: u16,

    /// Messages a second in all. Latency then counts from when each was due [default: as fast as it can]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub rate: Option<u64>,

    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,

    /// Measure many small things, in place of a few busy queues
    #[arg(long, help_heading = SHAPES, conflicts_with_all = [
        "setup", "topic_qos", "producers", "consumers", "queues", "queue", "queue_type", "argument", "header", "keys",
        "message_ids", "groups",
    ])]
    pub shape: Option<Shape>,

    /// How many devices there are, or retained messages
    #[arg(long, help_heading = SHAPES, requires = "shape", default_value_t = 2000)]
    #[arg(default_value_if("shape", "retained", "100000"), value_parser = clap::value_parser!(u32).range(1..))]
    pub devices: u32,

    /// Start client ids and topics with this, and leave sessions and retained messages in place for a later run
    /// [default: a random name, whose sessions expire after a minute]
    #[arg(long, help_heading = SHAPES, requires = "shape", value_name = "NAME")]
    pub fleet: Option<String>,

    /// With onboard, each device leaves once it has subscribed. With commands and broadcast, no device connects
    #[arg(long, help_heading = SHAPES, requires = "fleet")]
    pub offline: bool,

    /// With onboard, subscribe to the topic of broadcast, and not to that of the device's commands
    #[arg(long, help_heading = SHAPES, requires = "shape")]
    pub shared_topic: bool,

    /// With onboard, stay connected after printing the result, and acknowledge nothing, until it is interrupted
    #[arg(long, help_heading = SHAPES, requires = "shape", conflicts_with = "offline")]
    pub hold: bool,

    /// Use clean sessions, in place of persistent ones
    #[arg(long, help_heading = SHAPES, requires = "shape", conflicts_with = "offline")]
    pub clean: bool,
}

impl BenchArguments {
    pub(super) fn uses_streams(&self) -> bool {
        self.groups.is_some() || self.queue_type.as_deref() == Some("stream")
    }
}

const RULES: &str = "Streams and queue rules";
const SHAPES: &str = "Fleets and temporary things";

/// An entry of an AMQP table.
#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub name: String,
    pub value: String,
}

impl FromStr for Field {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').filter(|(name, _)| (1..=255).contains(&name.len()));
        let (name, value) = parts.ok_or("expected NAME=VALUE, with a name of 1 to 255 bytes")?;
        Ok(Self { name: name.into(), value: value.into() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Shape {
    /// New devices connect and subscribe, --window (200) at a time
    Onboard,
    /// One publisher sends -n (100,000) messages, to each device in turn
    Commands,
    /// One publisher sends -n (100) messages to all devices, --window (8) at a time; deliveries are counted
    Broadcast,
    /// The devices send -n (100,000) messages to one subscriber, each --window (1) at a time
    Telemetry,
    /// The devices of --fleet come back, and get the -n messages that waited for them in all
    Resume,
    /// --window (1) clients subscribe -n (10,000) times to `NAME/+/<n>/state`, among --devices (100,000) retained
    Retained,
    /// --window (16) AMQP clients declare an exclusive queue, bind it and delete it, -n (10,000) times in all
    TemporaryQueues,
}

impl Shape {
    /// What its result counts.
    pub(super) fn unit(self) -> &'static str {
        match self {
            Self::Onboard => "devices",
            Self::Commands | Self::Broadcast | Self::Telemetry | Self::Resume => "messages",
            Self::Retained => "subscriptions",
            Self::TemporaryQueues => "queues",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Amqp,
    Redis,
    Mqtt,
}

#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub scheme: Scheme,
    pub address: String,
    pub credentials: Option<(String, String)>,
}

impl FromStr for Endpoint {
    type Err = &'static str;

    fn from_str(url: &str) -> Result<Self, Self::Err> {
        let (scheme, default_port, rest) = match url.split_once("://") {
            Some(("amqp", rest)) => (Scheme::Amqp, 5672, rest),
            Some(("redis", rest)) => (Scheme::Redis, 6379, rest),
            Some(("mqtt", rest)) => (Scheme::Mqtt, 1883, rest),
            _ => return Err("expected a URL that starts with amqp://, redis:// or mqtt://"),
        };
        let (credentials, host) = rest.rsplit_once('@').map_or((None, rest), |(who, host)| (who.split_once(':'), host));
        let host = host.trim_end_matches('/');
        let has_port = host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        Ok(Self {
            scheme,
            address: if has_port { host.into() } else { format!("{host}:{default_port}") },
            credentials: credentials.map(|(user, password)| (user.into(), password.into())),
        })
    }
}
