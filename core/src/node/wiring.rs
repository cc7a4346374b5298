//! [`Node`]: builds the parts of one broker process, and passes the events of the lower parts to the higher ones.

use std::sync::{Arc, Weak};

use tokio::sync::Notify;

use super::deprecated::Extensions;
use super::lifecycle::BrokerOptions;
use crate::catalog::access::Authenticator;
use crate::catalog::definitions::{Affected, Definitions};
use crate::catalog::{Catalog, CatalogObserver};
use crate::client::reports::Reports;
use crate::cluster::Payload;
use crate::cluster::calls::Calls;
use crate::cluster::links::{LinkObserver, Links};
use crate::model::ids::{ClientId, NodeId};
use crate::model::settings::ExtendedSettings;
use crate::routing::connections::Connections;
use crate::routing::dead_letters::Forwarder;
use crate::routing::mailbox::Closing;
use crate::routing::router::Router;
use crate::routing::session_routes::SessionRoutes;
use crate::routing::subscribers::Subscribers;
use crate::routing::trace::Tracer;
use crate::runtime::alarms::Alarms;
use crate::runtime::budget::QueueBudget;
use crate::runtime::meters::Meters;
use crate::runtime::owned::{Cause, OwnedQueues};
use crate::runtime::owners::Owners;
use crate::runtime::ports::Ports;
use crate::runtime::services::Services;
use crate::runtime::shard_ports::{ShardInput, ShardPorts};
use crate::runtime::timers::Timers;
use crate::sessions::SessionManager;
use crate::store::records::RecordReader;
use crate::store::staging::Blobs;
use crate::store::storage::Storage;
use crate::store::tokens::TokenPool;
use crate::system::local::{LocalNode, StopObserver, Stopped};

pub(super) struct Node {
    pub services: Arc<Services>,
    pub authenticator: Authenticator,
    pub sessions: Arc<SessionManager>,
    pub reports: Arc<Reports>,
    pub extensions: Extensions,
    /// Notified when a change leaves something for the leader to clear.
    pub has_leftovers: Arc<Notify>,
    pub owners: Arc<Owners>,
}

impl Node {
    pub(super) fn new(options: &BrokerOptions, extended: ExtendedSettings) -> Arc<Self> {
        Arc::new_cyclic(|node| {
            let services = Arc::new(build_services(options, extended, node));
            Self {
                authenticator: Authenticator::new(services.local.clone(), services.catalog.clone()),
                sessions: Arc::new(SessionManager::new(services.clone())),
                reports: Arc::default(),
                extensions: Extensions::default(),
                has_leftovers: Arc::default(),
                owners: Arc::new(Owners::new(services.clone())),
                services,
            }
        })
    }
}

fn build_services(options: &BrokerOptions, extended: ExtendedSettings, node: &Weak<Node>) -> Services {
    let local = Arc::new(LocalNode::new(options.clock.clone(), options.cluster.is_some(), node.clone()));
    let storage = Arc::new(Storage::new(local.clone(), options.store.clone()));
    let tokens = Arc::new(TokenPool::new(local.clone(), storage.clone()));
    let blobs = Arc::new(Blobs::new(local.clone(), storage.clone()));
    let definitions = Definitions::new(options.settings.clone(), extended);
    let catalog = Arc::new(Catalog::new(local.clone(), storage.clone(), tokens.clone(), definitions, node.clone()));
    let links = Arc::new(Links::new(local.clone(), catalog.clone(), node.clone()));
    let connections = Arc::new(Connections::new(local.clone(), catalog.clone(), links.clone()));
    let (tracer, stamps) = (Arc::new(Tracer::new(local.clone())), catalog.route_stamps().clone());
    let subscribers = Arc::new(Subscribers::new(local.clone(), links.clone(), stamps, tracer.clone()));
    let session_routes = Arc::new(SessionRoutes::new());
    let router = Arc::new(Router::new(local.clone(), catalog.clone(), subscribers.clone(), session_routes.clone()));
    let (owned, meters) = (Arc::new(OwnedQueues::new(local.clone(), catalog.clone())), Arc::new(Meters::new()));
    Services {
        records: Arc::new(RecordReader::new(storage.clone(), blobs.clone())),
        calls: Arc::new(Calls::new(local.clone(), catalog.clone(), links.clone())),
        forwarder: Forwarder::new(local.clone(), catalog.clone(), blobs.clone(), router.clone(), tracer.clone()),
        ports: Arc::new(Ports::new(local.clone(), catalog.clone(), links.clone(), owned.clone(), meters.clone())),
        shard_ports: ShardPorts::new(local.clone(), links.clone(), session_routes.clone()),
        session_routes,
        timers: Timers::new(local.clone(), catalog.clone()),
        budget: Arc::new(QueueBudget::new()),
        list_sweep: Default::default(),
        alarms: Alarms::new(connections.clone()),
        local,
        storage,
        tokens,
        blobs,
        catalog,
        links,
        connections,
        subscribers,
        router,
        tracer,
        owned,
        meters,
    }
}

impl StopObserver for Node {
    fn stopped(&self, why: &Stopped) {
        let Services { links, calls, owned, ports, connections, .. } = &*self.services;
        links.disconnect_all();
        calls.clear();
        self.extensions.clear();
        owned.clear();
        ports.close_all();
        self.services.shard_ports.close_all();
        connections.close_all(if *why == Stopped::ShutDown { Closing::ShuttingDown } else { Closing::Failed });
    }
}

impl CatalogObserver for Node {
    fn changed(&self, mut affected: Affected) {
        let Services { catalog, links, connections, ports, .. } = &*self.services;
        if affected.members {
            links.follow_members();
            self.sessions.follow_members();
            self.services.shard_ports.tell_all(|| ShardInput::Refresh);
            // Any queue may have a new owner.
            affected.queues.extend(catalog.read().all_queues().map(|queue| queue.id));
        }
        if affected.users && catalog.read().is_open() {
            tracing::warn!(
                "no user is left, so nobody is asked to sign in, and nobody from beyond this machine gets in without --allow-anonymous"
            );
        }
        if catalog.read().has_leftovers() {
            self.has_leftovers.notify_one();
        }
        if !affected.removed_vhosts.is_empty() {
            let gone: Arc<[String]> = affected.removed_vhosts.iter().cloned().collect();
            self.services.shard_ports.tell_all(|| ShardInput::VhostsRemoved(gone.clone()));
        }
        connections.follow(&affected);
        let cause = if affected.member_left { Cause::MemberLeft } else { Cause::Other };
        let added = affected.added_queues.into_iter().map(|queue| (queue, Cause::Added));
        for (queue, cause) in added.chain(affected.queues.into_iter().map(|queue| (queue, cause))) {
            self.owners.follow(queue, cause);
            ports.follow(queue);
        }
    }

    fn applied(&self, version: u64) {
        self.services.links.broadcast(|| Payload::Applied(version));
    }
}

impl LinkObserver for Node {
    fn link_opened(&self, peer: NodeId) {
        self.services.subscribers.link_opened(peer);
        self.services.ports.link_opened(peer);
        self.services.shard_ports.tell_all(|| ShardInput::LinkOpened(peer));
    }

    fn member_left(&self, peer: NodeId) {
        self.services.subscribers.remove_interests(peer, None);
    }

    fn received(&self, peer: NodeId, payload: Payload) {
        let Services { local, calls, connections, subscribers, owned, ports, .. } = &*self.services;
        match payload {
            Payload::Commands { queue, commands } => self.owners.received(peer, queue, commands),
            Payload::Notices { queue, session, notices } => ports.notify(local.id(), queue, session, notices),
            Payload::Released(queue) => drop(owned.refresh(queue)),
            Payload::Interested(interests) => subscribers.add_interests(peer, interests),
            Payload::NotInterested(interest) => subscribers.remove_interests(peer, Some(interest)),
            Payload::TopicMessages { vhost, messages } => subscribers.receive_topic_messages(&vhost, messages),
            Payload::Call { call, name, request } => calls.received_call(peer, call, name, request),
            Payload::Return { call, answer } => calls.received_answer(call, answer),
            Payload::Shard(message) => self.services.shard_ports.received(peer, message),
            Payload::Kick(serial) => connections.kick(ClientId { node: local.id(), serial }),
            // The links deal with these themselves.
            Payload::Applied(_) | Payload::Ping(_) | Payload::Pong(_) | Payload::Time(_) => {}
        }
    }
}
