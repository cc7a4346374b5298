//! Released items that have a better successor. Each goes on working as it did, and nothing in triq uses them.

#![allow(deprecated)]

use std::any::{Any, TypeId};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::Value;

use super::broker::Broker;
use super::monitor::{NodeStatus, Reach};
use crate::admin::queues::{Declared, DeleteIf, Queues};
use crate::catalog::access::{Access, ListenerInfo, NewKey, PasswordHash, Secret, User};
use crate::catalog::definitions::{Binding, DefineError, Exchange, Import, Policy, QueueInfo};
use crate::model::command::{Claim, ClaimFilter, Delivery, QueueError, Reclaim};
use crate::model::ids::{MessageId, NodeId, QueueId};
use crate::model::rights::Right;
use crate::model::spec::QueueSpec;
use crate::model::stats::QueueStats;
use crate::model::subscription::SubscriptionOptions;
use crate::routing::connections::{ConnectionFilter, ConnectionInfo};
use crate::runtime::ledger::ConsumerInfo;
use crate::sessions::{Retained, SessionError, SessionInfo};
use crate::store::records::{Record, RecordPage};
use crate::txn::strings::{StoredString, StringTransaction};
use crate::txn::transaction::TransactionError;

#[deprecated = "it is now called `ListenerInfo`"]
pub type Door = ListenerInfo;

#[deprecated = "`Broker::start` now starts the work of sessions, so this does nothing"]
pub fn start(_broker: &Broker) {}

/// Keeps methods of [`Broker`] that have moved to one of its handles: `handle.new_name = old signature`.
macro_rules! moved {
    ($($handle:ident.$new:ident = fn $old:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Broker {$(
            #[deprecated = concat!("use `", stringify!($handle), "().", stringify!($new), "`")]
            pub fn $old(&self, $($argument: $type),*) -> $output {
                self.$handle().$new($($argument),*)
            }
        )*}
    };
    ($($handle:ident.$new:ident = async fn $old:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        impl Broker {$(
            #[deprecated = concat!("use `", stringify!($handle), "().", stringify!($new), "`")]
            pub async fn $old(&self, $($argument: $type),*) -> $output {
                self.$handle().$new($($argument),*).await
            }
        )*}
    };
}

moved! {
    queues.get = fn queue(vhost: &str, name: &str) -> Option<Arc<QueueInfo>>;
    queues.owned = fn owned_queues() -> Vec<(Arc<QueueInfo>, QueueStats)>;
    mqtt_sessions.queue_of = fn session_queue(vhost: &str, session: &SessionInfo) -> Option<QueueId>;
    monitor.reach = fn reach() -> Reach;
}

moved! {
    queues.declare = async fn declare_queue(vhost: &str, name: &str, spec: QueueSpec) -> Result<Declared, DefineError>;
    queues.update =
        async fn update_queue(queue: &QueueInfo, edit: impl Fn(&mut QueueSpec) + Send + Sync + 'static) -> Result<Arc<QueueInfo>, DefineError>;
    queues.delete = async fn delete_queue(queue: QueueId, conditions: DeleteIf) -> Result<u64, QueueError>;
    queues.purge = async fn purge(queue: QueueId) -> Result<u64, QueueError>;
    queues.inspect = async fn inspect(queue: QueueId) -> Result<QueueStats, QueueError>;
    queues.touch = async fn touch(queue: QueueId) -> Result<QueueStats, QueueError>;
    queues.peek =
        async fn peek(queue: QueueId, ids: RangeInclusive<MessageId>, max: u32) -> Result<Vec<Delivery>, QueueError>;
    queues.peek_ready =
        async fn peek_ready(queue: QueueId, ids: RangeInclusive<MessageId>, max: u32) -> Result<Vec<Delivery>, QueueError>;
    queues.claims = async fn claims(queue: QueueId, filter: ClaimFilter) -> Result<Vec<Claim>, QueueError>;
    queues.extend_claims =
        async fn extend_claims(queue: QueueId, ids: Vec<MessageId>, timeout_ms: Option<u64>) -> Result<u64, QueueError>;
    queues.reclaim = async fn reclaim(queue: QueueId, reclaim: Reclaim) -> Result<Vec<Delivery>, QueueError>;
    queues.delete_messages = async fn delete_messages(queue: QueueId, ids: Vec<MessageId>) -> Result<u64, QueueError>;
    queues.trim = async fn trim(queue: QueueId, keep: u64, below: MessageId) -> Result<u64, QueueError>;
    queues.redrive = async fn redrive(queue: &QueueInfo, max: u64) -> Result<u64, QueueError>;
    topology.add_vhost = async fn add_vhost(name: &str) -> Result<bool, DefineError>;
    topology.delete_vhost = async fn delete_vhost(name: &str) -> Result<bool, DefineError>;
    topology.set_policy = async fn set_policy(policy: Policy) -> Result<bool, DefineError>;
    topology.delete_policy = async fn delete_policy(vhost: &str, name: &str) -> Result<bool, DefineError>;
    topology.declare_exchange = async fn declare_exchange(exchange: Exchange) -> Result<bool, DefineError>;
    topology.delete_exchange =
        async fn delete_exchange(vhost: &str, name: &str, if_unused: bool) -> Result<bool, DefineError>;
    topology.bind = async fn bind(binding: Binding) -> Result<(), DefineError>;
    topology.unbind = async fn unbind(binding: Binding) -> Result<bool, DefineError>;
    topology.set_settings = async fn set_settings(settings: Vec<(String, Option<Value>)>) -> Result<(), DefineError>;
    topology.import = async fn import(import: Import) -> Result<(), DefineError>;
    users.set =
        async fn set_user(name: &str, edit: impl Fn(&mut User) + Send + Sync + 'static) -> Result<bool, DefineError>;
    users.edit =
        async fn edit_user(name: &str, edit: impl Fn(&mut User) + Send + Sync + 'static) -> Result<(), DefineError>;
    users.add_first = async fn add_first_user(name: &str, password: PasswordHash) -> Result<bool, DefineError>;
    users.delete = async fn delete_user(name: &str) -> Result<bool, DefineError>;
    users.add_key = async fn add_key(new: NewKey) -> Result<Secret, DefineError>;
    users.delete_key = async fn delete_key(name: &str) -> Result<bool, DefineError>;
    users.add_token = async fn add_token() -> Result<Option<Secret>, DefineError>;
    users.delete_own_token = async fn delete_own_token() -> Result<(), DefineError>;
    retained_messages.get = async fn retained(vhost: &str, topic: &str) -> Result<Option<Retained>, TransactionError>;
    retained_messages.page =
        async fn retained_page(vhost: &str, filter: Option<&str>, after: Option<&[u8]>) -> Result<(Vec<Retained>, Option<Bytes>), TransactionError>;
    retained_messages.delete = async fn delete_retained(vhost: &str, topic: &str) -> Result<bool, TransactionError>;
    retained_messages.clear = async fn clear_retained(vhost: &str) -> Result<(), TransactionError>;
    mqtt_sessions.list = async fn sessions(vhost: &str) -> Result<Vec<SessionInfo>, SessionError>;
    mqtt_sessions.get = async fn session(vhost: &str, client_id: &str) -> Result<Option<SessionInfo>, SessionError>;
    mqtt_sessions.end = async fn end_session(vhost: &str, client_id: &str) -> Result<bool, SessionError>;
    mqtt_sessions.change_subscription =
        async fn change_subscription(vhost: &str, client_id: &str, text: &str, options: Option<SubscriptionOptions>) -> Option<Result<(), String>>;
    monitor.node_statuses = async fn node_statuses() -> Vec<(NodeId, Option<NodeStatus>)>;
    monitor.connections = async fn connections(filter: ConnectionFilter) -> (Vec<ConnectionInfo>, usize);
    monitor.consumers = async fn consumers(queue: QueueId) -> Vec<ConsumerInfo>;
    strings.get = async fn string(vhost: &str, name: &[u8]) -> Result<Option<StoredString>, TransactionError>;
    strings.names =
        async fn string_names(vhost: &str, from: u64, max: usize) -> Result<(Vec<Bytes>, Option<u64>), TransactionError>;
    application_records.get = async fn record(space: &str, key: &[u8]) -> Result<Option<Record>, TransactionError>;
    application_records.page =
        async fn records(space: &str, prefix: &[u8], after: Option<&[u8]>, max: usize) -> Result<RecordPage, TransactionError>;
}

/// The values of [`Broker::extension`].
#[derive(Default)]
pub(super) struct Extensions(Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>);

impl Extensions {
    /// The values may hold the broker, which would then never be freed.
    pub(super) fn clear(&self) {
        let dropped_outside_the_lock = std::mem::take(&mut *self.0.lock());
        drop(dropped_outside_the_lock);
    }
}

impl Broker {
    #[deprecated = "use `unauthenticated`"]
    pub fn at_door(&self, door: Door) -> Self {
        self.unauthenticated(door)
    }

    #[deprecated = "use `listener`"]
    pub fn door(&self) -> Door {
        self.listener()
    }

    /// Changes a queue's arguments for someone who has only the right to use the queue.
    #[deprecated = "use `queues().set_push_end`, `create_group` and `remove_group`"]
    pub async fn note_use(
        &self,
        queue: &QueueInfo,
        right: Right,
        edit: impl Fn(&mut BTreeMap<String, Value>) + Send + Sync + 'static,
    ) -> Result<Arc<QueueInfo>, DefineError> {
        self.check_queue(right, queue.id)?;
        Queues::new(self.services(), &Access::Own).update(queue, move |spec| edit(&mut spec.arguments)).await
    }

    /// This node's one value of a type. `make` runs the first time, and may not ask for an extension itself.
    #[deprecated = "keep such state in the adapter's own service"]
    pub fn extension<T: Any + Send + Sync>(&self, make: impl FnOnce() -> T) -> Arc<T> {
        let mut extensions = self.node.extensions.0.lock();
        let extension = extensions.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(make())).clone();
        extension.downcast().expect("stored under its own type")
    }

    /// Has this node answer calls of this name, in place of any earlier handler.
    #[deprecated = "use `reporter`"]
    pub fn answer_calls<F>(&self, name: &'static str, handler: impl Fn(Broker, Bytes) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Bytes> + Send + 'static,
    {
        let node = Arc::downgrade(&self.node);
        self.services().calls.serve(name, move |request| {
            let answer = node.upgrade().map(|node| handler(Broker { node, access: Access::Own }, request));
            async move { Some(answer?.await) }
        });
    }

    /// `None` if the node has no such handler, has left, or did not answer within five seconds.
    #[deprecated = "use `monitor()`"]
    pub async fn call(&self, node: NodeId, name: &str, request: Bytes) -> Option<Bytes> {
        self.services().calls.call(node, name, request).await
    }

    /// The answers of all nodes that gave one, this one included.
    #[deprecated = "use `monitor()`"]
    pub async fn call_all(&self, name: &str, request: Bytes) -> Vec<(NodeId, Bytes)> {
        self.services().calls.call_all(name, request).await
    }
}

impl StringTransaction {
    #[deprecated = "use `Broker::strings().get_in`"]
    pub async fn read(
        &mut self,
        broker: &Broker,
        vhost: &str,
        name: &[u8],
    ) -> Result<Option<StoredString>, TransactionError> {
        broker.strings().get_in(self, vhost, name).await
    }
}
