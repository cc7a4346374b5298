//! `triq client`

use clap::Subcommand;

use super::api::escaped;
use super::output::{confirm, facts, picked, table};
use super::{Api, Run};
use crate::Failure;

const PAGE: u32 = 1000;

#[derive(Debug, Subcommand)]
pub(crate) enum ClientCommand {
    /// List the connections of all protocols, 1,000 to a page
    List {
        /// Only those whose name, user or address holds this
        part: Option<String>,
        #[arg(long, value_parser = ["mqtt", "resp", "amqp", "http"])]
        protocol: Option<String>,
        #[arg(long, default_value_t = 1)]
        page: u32,
    },
    /// Close a connection
    Close {
        /// As `list` shows it
        id: String,
    },
    /// List MQTT sessions, connected or not, 1,000 to a page
    Sessions {
        /// Only those whose client id holds this
        part: Option<String>,
        /// Only those whose client is away
        #[arg(long)]
        offline: bool,
        #[arg(long, default_value_t = 1)]
        page: u32,
    },
    /// Show an MQTT session with its subscriptions
    Show { client_id: String },
    /// End an MQTT session, with its subscriptions and waiting messages
    End {
        client_id: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl Run for ClientCommand {
    fn run(self, api: &Api) -> Result<(), Failure> {
        let session = |id: &str, rest: &str| format!("/api/v5/clients/{}{rest}?vhost={}", escaped(id), api.vhost());
        let list = |kind: &str, page: u32, filters: [(&str, Option<String>); 2], columns: &[(&str, &str)]| {
            let given = filters.into_iter().filter_map(|(name, value)| Some(format!("&{name}={}", escaped(&value?))));
            let query = format!("vhost={}&limit={PAGE}&page={page}{}", api.vhost(), given.collect::<String>());
            let answer = api.get(&format!("/api/v5/{kind}?{query}"))?;
            if answer["meta"]["hasnext"] == true {
                eprintln!("More are on --page {}.", page + 1);
            }
            api.show(&answer["data"], |rows| table(rows, columns, "There are none."))
        };
        match self {
            Self::List { part, protocol, page } => {
                let columns = [
                    ("ID", "/id"),
                    ("PROTOCOL", "/protocol"),
                    ("NAME", "/name"),
                    ("USER", "/username"),
                    ("PEER", "/peer"),
                ];
                list("connections", page, [("search", part), ("protocol", protocol)], &columns)
            }
            Self::Close { id } => {
                api.delete(&format!("/api/v5/connections/{}", escaped(&id)))?;
                api.done(format!("Closed {id}."))
            }
            Self::Sessions { part, offline, page } => {
                let columns = [
                    ("CLIENT ID", "/clientid"),
                    ("USER", "/username"),
                    ("CONNECTED", "/connected"),
                    ("SUBSCRIPTIONS", "/subscriptions_cnt"),
                    ("WAITING", "/mqueue_len"),
                    ("DROPPED", "/mqueue_dropped"),
                ];
                let state = offline.then(|| "disconnected".into());
                list("clients", page, [("like_clientid", part), ("conn_state", state)], &columns)
            }
            Self::Show { client_id } => {
                let mut client = api.get(&session(&client_id, ""))?;
                client["subscriptions"] = api.get(&session(&client_id, "/subscriptions"))?;
                api.show(&client, |client| {
                    let known =
                        "clientid username connected node ip_address connected_at disconnected_at expiry_interval";
                    let counts =
                        [("waiting", "mqueue_len"), ("in flight", "inflight_cnt"), ("dropped", "mqueue_dropped")];
                    let counts = counts.map(|(label, name)| (label.into(), client[name].clone()));
                    let columns = [("SUBSCRIPTION", "/topic"), ("QOS", "/qos"), ("STATE", "/state")];
                    let subscriptions = table(&client["subscriptions"], &columns, "It has no subscriptions.");
                    format!("{}\n\n{subscriptions}", facts([picked(client, known), counts.into()].concat()))
                })
            }
            Self::End { client_id, yes } => {
                let waiting = &api.get(&session(&client_id, ""))?["mqueue_len"];
                confirm(&format!("End {client_id}, for which {waiting} messages wait?"), yes)?;
                api.delete(&session(&client_id, ""))?;
                api.done(format!("Ended {client_id}."))
            }
        }
    }
}
