//! [`Services`]: the parts of a node that queue owners, transactions and clients work with.

use std::sync::Arc;

use super::alarms::Alarms;
use super::budget::QueueBudget;
use super::meters::Meters;
use super::owned::OwnedQueues;
use super::ports::Ports;
use super::shard_ports::ShardPorts;
use super::timers::Timers;
use crate::catalog::Catalog;
use crate::cluster::calls::Calls;
use crate::cluster::links::Links;
use crate::model::ids::QueueId;
use crate::routing::connections::Connections;
use crate::routing::dead_letters::Forwarder;
use crate::routing::router::Router;
use crate::routing::session_routes::SessionRoutes;
use crate::routing::subscribers::Subscribers;
use crate::routing::trace::Tracer;
use crate::store::records::RecordReader;
use crate::store::staging::Blobs;
use crate::store::storage::Storage;
use crate::store::tokens::TokenPool;
use crate::system::local::LocalNode;

/// Only a list: each part keeps its own state to itself, and has been given the parts that it needs.
pub(crate) struct Services {
    pub local: Arc<LocalNode>,
    pub storage: Arc<Storage>,
    pub tokens: Arc<TokenPool>,
    pub blobs: Arc<Blobs>,
    pub records: Arc<RecordReader>,
    pub catalog: Arc<Catalog>,
    pub links: Arc<Links>,
    pub calls: Arc<Calls>,
    pub connections: Arc<Connections>,
    pub subscribers: Arc<Subscribers>,
    pub router: Arc<Router>,
    pub tracer: Arc<Tracer>,
    pub forwarder: Forwarder,
    pub owned: Arc<OwnedQueues>,
    pub ports: Arc<Ports>,
    pub session_routes: Arc<SessionRoutes>,
    pub shard_ports: ShardPorts,
    pub timers: Timers,
    pub meters: Arc<Meters>,
    pub alarms: Alarms,
    pub budget: Arc<QueueBudget>,
    pub list_sweep: tokio::sync::Mutex<ListSweep>,
}

/// How far this node has got in looking for emptied lists. It is locked while it looks.
#[derive(Default)]
pub(crate) struct ListSweep {
    /// When the last sweep began, and for which virtual host.
    pub began: Option<(tokio::time::Instant, String)>,
    pub last_asked: Option<QueueId>,
}

impl Services {
    /// Why clients should not be sent to this node now, if they should not.
    pub(crate) fn unready_reason(&self) -> Option<String> {
        self.local.stop_reason().map(|why| why.to_string()).or_else(|| Some(self.storage.trouble()?.to_string()))
    }
}
