//! `triq delayed`

use clap::{Args, Subcommand};

use super::api::escaped;
use super::output::table;
use super::queues::with_short_payloads;
use super::{Api, Run};
use crate::Failure;

#[derive(Debug, Subcommand)]
pub(crate) enum DelayedCommand {
    /// List messages that are not due yet: a queue's in the order of sending, and the others by when they are due
    List {
        #[command(flatten)]
        place: Place,
        /// Only those of this delayed exchange
        #[arg(long, value_name = "NAME", conflicts_with = "queue")]
        exchange: Option<String>,
        #[arg(long, short = 'n', default_value_t = 20)]
        limit: u32,
        /// Start after this message
        #[arg(long, value_name = "ID")]
        after: Option<String>,
    },
    /// Delete one before it is due
    Cancel {
        id: String,
        #[command(flatten)]
        place: Place,
    },
    /// Make one due now
    Send {
        id: String,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(Debug, Args)]
pub(crate) struct Place {
    /// The queue that they wait in [default: those under $delayed/ and in delayed exchanges]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
}

impl Place {
    fn all(&self) -> String {
        let in_queue = |queue| format!("/api/v5/queue/{}/delayed", escaped(queue));
        self.queue.as_deref().map_or_else(|| "/api/v5/mqtt/delayed/messages".into(), in_queue)
    }

    fn one(&self, id: &str) -> String {
        // EMQX's path names a node, which may be any.
        format!("{}{}/{}", self.all(), if self.queue.is_some() { "" } else { "/any" }, escaped(id))
    }
}

const IN_A_QUEUE: [(&str, &str); 5] =
    [("ID", "/id"), ("DUE", "/due_at"), ("TOPIC", "/topic"), ("BYTES", "/payload_bytes"), ("PAYLOAD", "/payload")];
const NOT_YET_ROUTED: [(&str, &str); 5] =
    [("ID", "/msgid"), ("DUE", "/expected_at"), ("EXCHANGE", "/exchange"), ("TOPIC", "/topic"), ("BYTES", "/size")];

impl Run for DelayedCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let vhost = api.vhost();
        match self {
            Self::List { place, exchange, limit, after } => {
                let truncate = place.queue.as_ref().map(|_| api.payload_bytes().to_string());
                let given = [("exchange", exchange), ("cursor", after), ("truncate", truncate)].into_iter();
                let query: String =
                    given.filter_map(|(name, value)| Some(format!("&{name}={}", escaped(&value?)))).collect();
                let page = api.get(&format!("{}?vhost={vhost}&limit={limit}{query}", place.all()))?;
                let columns = if place.queue.is_some() { IN_A_QUEUE } else { NOT_YET_ROUTED };
                api.show(&page["data"], |all| table(&with_short_payloads(all), &columns, "No message is delayed."))
            }
            Self::Cancel { id, place } => {
                api.delete(&format!("{}?vhost={vhost}", place.one(&id)))?;
                api.done(format!("Cancelled {id}."))
            }
            Self::Send { id, place } => {
                api.send("POST", &format!("{}/send?vhost={vhost}", place.one(&id)), &serde_json::json!({}))?;
                api.done(format!("Sent {id}."))
            }
        }
    }
}
