//! What the management API lists of connections, channels and consumers.

use serde_json::{Value, json};
use triq_core::{ReportSubject, Reporter, Timestamp};

use crate::connection::Connection;
use crate::state::ConnectionState;

/// Describes one connection when the broker asks.
pub(crate) struct Listing {
    reporter: Reporter,
    connected_at: Timestamp,
}

impl Listing {
    pub(crate) fn new(state: &ConnectionState) -> Self {
        Self { reporter: state.broker.reporter(&state.client), connected_at: state.broker.now() }
    }

    pub(crate) async fn asked(&self) {
        self.reporter.asked().await;
    }

    pub(crate) fn answer(&self, connection: &Connection) {
        self.reporter.answer(|subject| self.describe(connection, subject));
    }

    fn describe(&self, connection: &Connection, subject: ReportSubject) -> Vec<Value> {
        let state = &connection.state;
        let (id, identity, negotiated) = (state.client.id(), state.client.identity(), &state.negotiated);
        let (host, port) = identity.peer.map(|peer| (peer.ip().to_string(), peer.port())).unwrap_or_default();
        let (name, node) = (format!("{host}:{port} -> {id}"), format!("triq@{}", id.node));
        let channel_name = |number: u16| format!("{name} ({number})");
        let status = if connection.holdback.is_blocked() { "blocked" } else { "running" };
        let channels = connection.channels.values().filter(|channel| !channel.is_closing);
        let common = json!({ "vhost": identity.vhost, "user": identity.username, "node": node, "state": status });
        match subject {
            ReportSubject::Connections => vec![merged(
                common,
                json!({
                    "name": name, "client_id": id, "peer_host": host, "peer_port": port, "protocol": "AMQP 0-9-1",
                    "type": "network", "channels": channels.count(), "channel_max": negotiated.channel_max,
                    "frame_max": state.out.frame_max, "timeout": negotiated.heartbeat_seconds,
                    "auth_mechanism": negotiated.mechanism, "client_properties": negotiated.client_properties,
                    "user_provided_name": state.from, "connected_at": self.connected_at.0,
                }),
            )],
            ReportSubject::Channels => channels
                .map(|channel| {
                    let details = json!({ "name": name, "peer_host": host, "peer_port": port });
                    let place = json!({ "name": channel_name(channel.number), "connection_details": details });
                    merged(merged(common.clone(), place), channel.describe(state))
                })
                .collect(),
            ReportSubject::Consumers => (state.consumers.iter())
                .map(|(consumer_id, consumer)| {
                    let details = json!({
                        "name": channel_name(consumer.channel), "number": consumer.channel, "connection_name": name,
                        "peer_host": host, "peer_port": port, "user": identity.username, "node": node,
                    });
                    merged(
                        json!({ "channel_details": details, "consumer_id": (id.node, consumer_id) }),
                        consumer.describe(),
                    )
                })
                .collect(),
            _ => Vec::new(),
        }
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
