//! [`Connections`]: the clients that are open on this node.

use std::cmp::Ordering;
use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::mailbox::{Closing, Mailbox};
use crate::catalog::Catalog;
use crate::catalog::access::Access;
use crate::catalog::definitions::{Affected, Definitions};
use crate::cluster::Payload;
use crate::cluster::links::Links;
use crate::model::identity::Identity;
use crate::model::ids::{ClientId, IdMap, QueueId};
use crate::model::message::Protocol;
use crate::model::search::Search;
use crate::system::local::LocalNode;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConnectionInfo {
    pub id: ClientId,
    pub protocol: Protocol,
    pub vhost: String,
    pub name: Option<String>,
    pub username: Option<String>,
    pub peer: Option<SocketAddr>,
}

impl ConnectionInfo {
    pub(crate) fn of(mailbox: &Mailbox) -> Self {
        let identity = &mailbox.identity;
        Self {
            id: mailbox.client,
            protocol: identity.protocol,
            vhost: identity.vhost.clone(),
            name: mailbox.name(),
            username: identity.username.clone(),
            peer: identity.peer,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionFilter {
    pub id: Option<ClientId>,
    pub vhost: Option<String>,
    pub protocol: Option<Protocol>,
    /// Part of the name, the user's name or the address, in any case.
    pub search: Option<String>,
    /// How many to describe. The rest are only counted.
    pub max: usize,
}

impl ConnectionFilter {
    fn lets_through(&self, mailbox: &Mailbox, search: &Search) -> bool {
        let identity = &mailbox.identity;
        let texts = || [mailbox.name(), identity.username.clone(), identity.peer.map(|peer| peer.to_string())];
        self.id.is_none_or(|id| id == mailbox.client)
            && self.vhost.as_ref().is_none_or(|vhost| *vhost == identity.vhost)
            && self.protocol.is_none_or(|protocol| protocol == identity.protocol)
            && (search.is_empty() || search.is_in_any(texts().into_iter().flatten()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ConnectionOrder {
    /// By node, and then oldest first.
    #[default]
    Id,
    Protocol,
    Name,
    Username,
    Peer,
}

impl ConnectionOrder {
    pub(crate) fn keep_first(self, found: &mut Vec<ConnectionInfo>, max: usize, is_reversed: bool) {
        found.sort_unstable_by(|a, b| {
            let first = match self {
                Self::Id => Ordering::Equal,
                Self::Protocol => a.protocol.name().cmp(b.protocol.name()),
                Self::Name => a.name.cmp(&b.name),
                Self::Username => a.username.cmp(&b.username),
                Self::Peer => a.peer.cmp(&b.peer),
            };
            let order = first.then(a.id.cmp(&b.id));
            if is_reversed { order.reverse() } else { order }
        });
        found.truncate(max);
    }
}

/// A client without a peer acts for the broker itself, and an HTTP request is over at once.
fn counts_towards_limit(mailbox: &Mailbox) -> bool {
    let identity = &mailbox.identity;
    identity.peer.is_some() && identity.protocol != Protocol::Http && mailbox.access.role().is_some()
}

pub(crate) struct Connections {
    local: Arc<LocalNode>,
    catalog: Arc<Catalog>,
    links: Arc<Links>,
    /// By the serial of the client's id.
    open: Mutex<IdMap<u64, Arc<Mailbox>>>,
    /// How many of those count towards each virtual host's limit.
    by_vhost: Mutex<HashMap<String, u64>>,
}

impl Connections {
    pub(crate) fn new(local: Arc<LocalNode>, catalog: Arc<Catalog>, links: Arc<Links>) -> Self {
        Self { local, catalog, links, open: Mutex::default(), by_vhost: Mutex::default() }
    }

    pub(crate) fn open(&self, identity: Identity, access: Access) -> Arc<Mailbox> {
        let client = ClientId { node: self.local.id(), serial: self.local.next_serial() };
        access.add_client(client);
        let mailbox = Arc::new(Mailbox::new(client, identity, access));
        self.open.lock().insert(client.serial, mailbox.clone());
        if counts_towards_limit(&mailbox) {
            *self.by_vhost.lock().entry(mailbox.identity.vhost.clone()).or_default() += 1;
        }
        if self.local.is_draining() {
            mailbox.ask_to_close(Closing::ShuttingDown);
        } else if self.local.is_stopped() {
            mailbox.ask_to_close(Closing::Failed);
        } else if self.has_lost_access(&mailbox, &self.catalog.read()) {
            // The client's user was changed between the sign-in and now.
            mailbox.ask_to_close(Closing::Kicked);
        }
        mailbox
    }

    pub(crate) fn remove(&self, mailbox: &Mailbox) {
        self.open.lock().remove(&mailbox.client.serial);
        mailbox.access.remove_client(mailbox.client);
        let (mut by_vhost, vhost) = (self.by_vhost.lock(), &mailbox.identity.vhost);
        match by_vhost.get_mut(vhost).filter(|_| counts_towards_limit(mailbox)) {
            Some(1) => drop(by_vhost.remove(vhost)),
            Some(count) => *count -= 1,
            None => {}
        }
    }

    pub(crate) fn count_in(&self, vhost: &str) -> u64 {
        self.by_vhost.lock().get(vhost).copied().unwrap_or(0)
    }

    /// For a client of this node.
    pub(crate) fn is_open(&self, client: ClientId) -> bool {
        self.open.lock().contains_key(&client.serial)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.open.lock().is_empty()
    }

    pub(crate) fn wake_all(&self) {
        self.open.lock().values().for_each(|mailbox| mailbox.wake());
    }

    pub(crate) fn close_all(&self, why: Closing) {
        self.open.lock().values().for_each(|mailbox| mailbox.ask_to_close(why));
    }

    /// Asks a client on any node to close, without waiting for that.
    pub(crate) fn kick(&self, client: ClientId) {
        if client.node != self.local.id() {
            return self.links.send(client.node, Payload::Kick(client.serial));
        }
        self.open.lock().get(&client.serial).into_iter().for_each(|mailbox| mailbox.ask_to_close(Closing::Kicked));
    }

    /// Kicks the clients whose virtual host or rights a change has taken away.
    pub(crate) fn follow(&self, affected: &Affected) {
        if affected.users || affected.has_new_bans || !affected.removed_vhosts.is_empty() {
            let (definitions, open) = (self.catalog.read(), self.open.lock());
            let is_outdated = |mailbox: &&Arc<Mailbox>| {
                affected.removed_vhosts.contains(&mailbox.identity.vhost) || self.has_lost_access(mailbox, &definitions)
            };
            open.values().filter(is_outdated).for_each(|mailbox| mailbox.ask_to_close(Closing::Kicked));
        }
    }

    fn has_lost_access(&self, Mailbox { access, identity, .. }: &Mailbox, definitions: &Definitions) -> bool {
        !access.is_current(definitions) || access.is_banned(definitions, identity, self.local.now())
    }

    /// Kicks the clients whose tokens have run out.
    pub(crate) fn close_expired(&self) {
        if !self.catalog.read().sign_in_sources().is_empty() {
            let (now, open) = (self.local.now(), self.open.lock());
            let expired = open.values().filter(|mailbox| mailbox.access.has_expired(now));
            expired.for_each(|mailbox| mailbox.ask_to_close(Closing::Kicked));
        }
    }

    /// The last few queues that a client of this node has taken from.
    pub(crate) fn polled_by(&self, client: ClientId) -> Vec<QueueId> {
        self.open.lock().get(&client.serial).map(|mailbox| mailbox.polled()).unwrap_or_default()
    }

    /// The first that match, and how many match in all.
    pub(crate) fn find(
        &self,
        filter: &ConnectionFilter,
        order: ConnectionOrder,
        is_reversed: bool,
    ) -> (Vec<ConnectionInfo>, usize) {
        const DESCRIBED_AT_ONCE: usize = 4096;
        // Connecting needs this lock, so the search comes after it.
        let mut found: Vec<_> = self.open.lock().values().cloned().collect();
        let (search, mut first) = (Search::new(filter.search.as_deref().unwrap_or_default()), Vec::new());
        found.retain(|mailbox| filter.lets_through(mailbox, &search));
        for some in found.chunks(DESCRIBED_AT_ONCE.max(filter.max)) {
            first.extend(some.iter().map(|mailbox| ConnectionInfo::of(mailbox)));
            order.keep_first(&mut first, filter.max, is_reversed);
        }
        (first, found.len())
    }
}
