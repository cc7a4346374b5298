//! [`Roll`]: the connections that have been announced under one client id, and the events that a change of them makes.

use std::borrow::Cow;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use crate::model::client_events::{self, Departure};
use crate::model::ids::ClientId;
use crate::model::message::{Address, Message, Parts, Protocol};
use crate::model::spec::NAME_BYTES_MAX;
use crate::model::time::Timestamp;
use crate::routing::mailbox::Mailbox;

pub(super) const CONNECTED: &str = "connected";
pub(super) const DISCONNECTED: &str = "disconnected";
/// Only AMQP's names are shared by many connections. Those past this many go by the ids of their connections.
const VISITS_MAX: usize = 64;
/// Even with every byte escaped, an event is then small enough to be stored in place.
const CLIENT_ID_BYTES_MAX: usize = 960;

/// What an MQTT client asked for. The order of these fields is part of the stored format.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct SessionTerms {
    pub keep_alive_s: u16,
    pub clean_start: bool,
    pub expiry_s: u32,
    pub window: u16,
}

/// One connection. The order of these fields is part of the stored format.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Visit {
    pub connection: ClientId,
    protocol: Protocol,
    protocol_version: u8,
    username: Option<String>,
    address: Option<IpAddr>,
    connected_at: Timestamp,
    terms: Option<SessionTerms>,
}

/// What a client goes by in events: its own id if it has one, and else that of its connection.
pub(super) fn client_id(mailbox: &Mailbox) -> Cow<'_, str> {
    match mailbox.identity.name.as_deref() {
        None => mailbox.client.to_string().into(),
        Some(name) if name.len() <= CLIENT_ID_BYTES_MAX => name.into(),
        Some(name) => {
            let start = &name[..name.floor_char_boundary(CLIENT_ID_BYTES_MAX)];
            format!("{start}~{:032x}", xxh3_128(name.as_bytes())).into()
        }
    }
}

impl Visit {
    pub(super) fn new(mailbox: &Mailbox, connected_at: Timestamp, terms: Option<SessionTerms>) -> Self {
        let identity = &mailbox.identity;
        Self {
            connection: mailbox.client,
            protocol: identity.protocol,
            protocol_version: identity.protocol_version,
            username: identity.username.as_ref().map(|name| name[..name.floor_char_boundary(NAME_BYTES_MAX)].into()),
            address: identity.peer.map(|peer| peer.ip().to_canonical()),
            connected_at,
            terms,
        }
    }
}

/// An event that is yet to be made into a message.
pub(super) struct Event {
    client_id: String,
    visit: Visit,
    departure: Option<(Departure, Timestamp)>,
}

impl Event {
    pub(super) fn name(&self) -> &'static str {
        if self.departure.is_some() { DISCONNECTED } else { CONNECTED }
    }

    pub(super) fn topic(&self) -> String {
        client_events::topic(self.visit.connection.node, &self.client_id, self.name())
    }

    /// The client is its sender, so that a last-value queue keeps one event for each client by default.
    pub(super) fn message(&self, now: Timestamp) -> Message {
        let Visit { connection, protocol, protocol_version, username, address, connected_at, terms } = &self.visit;
        let mut body = json!({
            "clientid": self.client_id, "username": username, "ipaddress": address, "connection": connection.to_string(),
            "protocol": protocol.name(), "proto_name": protocol.name().to_ascii_uppercase(), "proto_ver": protocol_version,
            "connected_at": connected_at.0, "ts": now.0,
        });
        match (self.departure, terms) {
            (Some((why, at)), _) => (body["reason"], body["disconnected_at"]) = (why.name().into(), at.0.into()),
            (None, Some(terms)) => {
                (body["keepalive"], body["clean_start"]) = (terms.keep_alive_s.into(), terms.clean_start.into());
                (body["expiry_interval"], body["receive_maximum"]) = (terms.expiry_s.into(), terms.window.into());
            }
            (None, None) => {}
        }
        let (topic, body) = (self.topic(), body.to_string());
        let parts = Parts::new(Protocol::Http, Address::Topic(topic.as_bytes()), &self.client_id, body.as_bytes());
        Message::new(&Parts { content_type: Some(b"application/json"), ..parts })
    }
}

/// It is stored for as long as it has a visit. The order of these fields is part of the stored format.
#[derive(Serialize, Deserialize)]
pub(super) struct Roll {
    client_id: String,
    /// Oldest first.
    visits: Vec<Visit>,
}

impl Roll {
    pub(super) fn new(client_id: &str) -> Self {
        Self { client_id: client_id.into(), visits: Vec::new() }
    }

    pub(super) fn connections(&self) -> impl Iterator<Item = ClientId> {
        self.visits.iter().map(|visit| visit.connection)
    }

    pub(super) fn has(&self, connection: ClientId) -> bool {
        self.connections().any(|own| own == connection)
    }

    pub(super) fn is_full(&self) -> bool {
        self.visits.len() >= VISITS_MAX
    }

    fn event(&self, visit: &Visit, departure: Option<(Departure, Timestamp)>) -> Event {
        Event { client_id: self.client_id.clone(), visit: visit.clone(), departure }
    }

    pub(super) fn arrive(&mut self, visit: &Visit, events: &mut Vec<Event>) {
        events.push(self.event(visit, None));
        self.visits.push(visit.clone());
    }

    pub(super) fn depart(&mut self, visit: &Visit, departure: (Departure, Timestamp), events: &mut Vec<Event>) {
        events.push(self.event(visit, Some(departure)));
        self.visits.retain(|other| other.connection != visit.connection);
        self.repeat_newest(events);
    }

    /// Ends the visits of the nodes that are gone.
    pub(super) fn close_lost(&mut self, is_lost: impl Fn(ClientId) -> bool, now: Timestamp, events: &mut Vec<Event>) {
        let lost: Vec<_> = self.visits.extract_if(.., |visit| is_lost(visit.connection)).collect();
        events.extend(lost.iter().map(|visit| self.event(visit, Some((Departure::NodeDown, now)))));
        if !lost.is_empty() {
            self.repeat_newest(events);
        }
    }

    /// A departure must not be the last word on a client that is still connected.
    fn repeat_newest(&self, events: &mut Vec<Event>) {
        events.extend(self.visits.last().map(|visit| self.event(visit, None)));
    }
}
