//! What the management API lists of connections, channels and consumers.
//!
//! Each connection describes itself when it is asked, so the counts are current and cost nothing meanwhile.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};
use triq_amqp_model::REPORT_CALL;
use triq_core::Timestamp;

use crate::connection::Connection;
use crate::state::ConnectionState;

/// A connection that is waiting for the store for longer is left out.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// This node's connections, by serial.
#[derive(Default)]
struct Registry(Mutex<HashMap<u64, Arc<Questions>>>);

#[derive(Default)]
struct Questions {
    /// Each with the kind of thing to list.
    waiting: Mutex<Vec<(Bytes, oneshot::Sender<Vec<Value>>)>>,
    arrived: Notify,
}

impl Registry {
    async fn list(self: Arc<Self>, kind: Bytes) -> Bytes {
        let ask = |questions: &Arc<Questions>| {
            let (asker, answer) = oneshot::channel();
            questions.waiting.lock().push((kind.clone(), asker));
            questions.arrived.notify_one();
            answer
        };
        let answers: Vec<_> = self.0.lock().values().map(ask).collect();
        let (deadline, mut rows) = (Instant::now() + ANSWER_TIMEOUT, Vec::new());
        for answer in answers {
            rows.extend(timeout_at(deadline, answer).await.into_iter().flatten().flatten());
        }
        Value::from(rows).to_string().into()
    }
}

/// One connection's place in the registry.
pub(crate) struct Listing {
    registry: Arc<Registry>,
    serial: u64,
    questions: Arc<Questions>,
    connected_at: Timestamp,
}

impl Listing {
    pub(crate) fn new(state: &ConnectionState) -> Self {
        let registry = state.broker.extension(|| {
            state.broker.answer_calls(REPORT_CALL, |broker, kind| broker.extension(Registry::default).list(kind));
            Registry::default()
        });
        let (serial, questions) = (state.client.id().serial, Arc::<Questions>::default());
        registry.0.lock().insert(serial, questions.clone());
        Self { registry, serial, questions, connected_at: state.broker.now() }
    }

    pub(crate) async fn asked(&self) {
        self.questions.arrived.notified().await;
    }

    pub(crate) fn answer(&self, connection: &Connection) {
        let waiting = std::mem::take(&mut *self.questions.waiting.lock());
        for (kind, asker) in waiting {
            let _ = asker.send(self.describe(connection, &kind));
        }
    }

    fn describe(&self, connection: &Connection, kind: &[u8]) -> Vec<Value> {
        let state = &connection.state;
        let (id, identity, negotiated) = (state.client.id(), state.client.identity(), &state.negotiated);
        let (host, port) = identity.peer.map(|peer| (peer.ip().to_string(), peer.port())).unwrap_or_default();
        let (name, node) = (format!("{host}:{port} -> {id}"), format!("triq@{}", id.node));
        let channel_name = |number: u16| format!("{name} ({number})");
        let status = if connection.is_blocked { "blocked" } else { "running" };
        let channels = connection.channels.values().filter(|channel| !channel.is_closing);
        let common = json!({ "vhost": identity.vhost, "user": identity.username, "node": node, "state": status });
        match kind {
            b"connections" => vec![merged(
                common,
                json!({
                    "name": name, "client_id": id, "peer_host": host, "peer_port": port, "protocol": "AMQP 0-9-1",
                    "type": "network", "channels": channels.count(), "channel_max": negotiated.channel_max,
                    "frame_max": state.out.frame_max, "timeout": negotiated.heartbeat_seconds,
                    "auth_mechanism": negotiated.mechanism, "client_properties": negotiated.client_properties,
                    "user_provided_name": state.from, "connected_at": self.connected_at.0,
                }),
            )],
            b"channels" => channels
                .map(|channel| {
                    let details = json!({ "name": name, "peer_host": host, "peer_port": port });
                    let place = json!({ "name": channel_name(channel.number), "connection_details": details });
                    merged(merged(common.clone(), place), channel.describe(state))
                })
                .collect(),
            _ => (state.consumers.values())
                .map(|consumer| {
                    let details = json!({
                        "name": channel_name(consumer.channel), "number": consumer.channel, "connection_name": name,
                        "peer_host": host, "peer_port": port, "user": identity.username, "node": node,
                    });
                    merged(json!({ "channel_details": details }), consumer.describe())
                })
                .collect(),
        }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.registry.0.lock().remove(&self.serial);
    }
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}
