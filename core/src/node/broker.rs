//! [`Broker`]: an adapter's handle to a running node.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::TryFutureExt;

use super::lifecycle::{self, BrokerOptions, StartError};
use super::monitor::Monitor;
use super::wiring::Node;
use crate::admin::delayed::DelayedMessages;
use crate::admin::queues::Queues;
use crate::admin::streams::Streams;
use crate::admin::topology::Topology;
use crate::admin::traces::Traces;
use crate::admin::users::Users;
use crate::catalog::access::{Access, Anonymous, Credentials, ListenerInfo, SignInError, SignInRefusal, User};
use crate::catalog::definitions::{Definitions, TooManyConnections};
use crate::client::Client;
use crate::client::reports::Reporter;
use crate::model::identity::{DEFAULT_VHOST, Identity};
use crate::model::ids::{ClientId, NodeId, QueueId};
use crate::model::message::{Parts, Protocol};
use crate::model::rights::{Denied, Right, Role};
use crate::model::settings::{ExtendedSettings, Settings};
use crate::model::time::Timestamp;
use crate::runtime::alarms::{Alarm, Resources};
use crate::runtime::services::Services;
use crate::sessions::{
    Attendance, OpenError, Publisher, RetainedMessages, Session, SessionError, SessionOptions, Sessions,
};
use crate::store::backup::Backup;
use crate::system::local::Stopped;
use crate::txn::records::ApplicationRecords;
use crate::txn::strings::Strings;
use crate::txn::transaction::{Committed, Reached, Transaction, TransactionError};

/// A handle to one running node, which does only what its holder may (see [`Self::sign_in`]). Clones share both.
///
/// Messages move through a [`Self::client`]. Everything else has a narrower handle: [`Self::queues`],
/// [`Self::topology`], [`Self::users`], [`Self::strings`], [`Self::mqtt_sessions`], [`Self::retained_messages`] and
/// [`Self::monitor`].
#[derive(Clone)]
pub struct Broker {
    pub(super) node: Arc<Node>,
    pub(super) access: Access,
}

/// The node.
impl Broker {
    /// Waits for as long as the store is unavailable.
    pub async fn start(options: BrokerOptions) -> Result<Self, StartError> {
        Self::start_with(options, ExtendedSettings::default()).await
    }

    /// As [`Self::start`], with the settings that `options` has no place for.
    pub async fn start_with(options: BrokerOptions, extended: ExtendedSettings) -> Result<Self, StartError> {
        Ok(Self { node: lifecycle::start(options, extended).await?, access: Access::Own })
    }

    /// Hands over the queues, asks the clients to close, commits what they settled, and leaves the cluster.
    pub async fn shut_down(&self) {
        lifecycle::shut_down(&self.node).await;
    }

    /// Stops at once and commits nothing more, as a crash would.
    pub fn halt(&self) {
        self.services().local.stop(Stopped::ShutDown);
    }

    pub async fn stopped(&self) -> Stopped {
        self.services().local.stopped().await
    }

    /// Why clients should not be sent here now, if they should not.
    pub fn unready_reason(&self) -> Option<String> {
        self.services().unready_reason()
    }

    pub fn node_id(&self) -> NodeId {
        self.services().local.id()
    }

    pub fn now(&self) -> Timestamp {
        self.services().local.now()
    }

    /// Runs a task until the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.services().local.spawn(task);
    }

    pub fn alarm(&self) -> Option<Alarm> {
        self.services().alarms.raised()
    }

    /// While there is an alarm, a client of this node that publishes has no room until the alarm ends.
    pub fn set_alarm(&self, alarm: Option<Alarm>) {
        self.services().alarms.set(alarm);
    }

    pub fn resources(&self) -> Resources {
        self.services().alarms.resources()
    }

    pub fn set_resources(&self, resources: Resources) {
        self.services().budget.follow_memory_limit(resources.memory_limit);
        self.services().alarms.set_resources(resources);
    }

    pub(crate) fn services(&self) -> &Arc<Services> {
        &self.node.services
    }
}

/// What the holder works with.
impl Broker {
    /// Makes the client for one connection.
    pub fn client(&self, identity: Identity) -> Client {
        Client::new(self.services().clone(), identity, self.access.clone())
    }

    /// Lists a connection in [`Monitor::reports`].
    pub fn reporter(&self, client: &Client) -> Reporter {
        self.node.reports.register(client)
    }

    /// Shows operators the name that a client has taken since it connected.
    pub fn name_client(&self, client: &Client, name: Option<&str>) {
        client.mailbox().set_name(name);
    }

    /// Has client events tell of a connection. A [`Session`] does this itself.
    pub fn announce(&self, client: &Client) -> Attendance {
        Attendance::begin(&self.node.sessions, client.mailbox())
    }

    /// Asks a client on any node to close, with [`crate::Closing::Kicked`]. It does not wait for that.
    pub fn kick(&self, client: ClientId) {
        self.services().connections.kick(client);
    }

    /// A snapshot, which holds no lock and never changes. A change that is made while a snapshot is kept has to copy
    /// the definitions, so look up single things through the handles, and keep this for listings.
    pub fn definitions(&self) -> Arc<Definitions> {
        self.services().catalog.snapshot()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.services().catalog.settings()
    }

    pub fn extended_settings(&self) -> Arc<ExtendedSettings> {
        self.services().catalog.read().extended_settings().clone()
    }

    pub fn queues(&self) -> Queues<'_> {
        Queues::new(self.services(), &self.access)
    }

    pub fn streams(&self) -> Streams<'_> {
        Streams(self.queues())
    }

    pub fn topology(&self) -> Topology<'_> {
        Topology::new(self.services(), &self.access)
    }

    pub fn users(&self) -> Users<'_> {
        Users::new(self.services(), &self.access)
    }

    pub fn strings(&self) -> Strings<'_> {
        Strings::new(self.services(), &self.access)
    }

    /// The records of a program that embeds the broker, which a [`Transaction`] writes.
    pub fn application_records(&self) -> ApplicationRecords<'_> {
        ApplicationRecords::new(self.services(), &self.access)
    }

    pub fn mqtt_sessions(&self) -> Sessions<'_> {
        Sessions::new(&self.node.sessions, &self.access)
    }

    pub fn retained_messages(&self) -> RetainedMessages<'_> {
        RetainedMessages::new(&self.node.sessions, &self.access)
    }

    pub fn delayed_messages(&self) -> DelayedMessages<'_> {
        DelayedMessages::new(self.services(), &self.access)
    }

    /// Begins a backup of all that is stored now. `None` if the store cannot give one, as FoundationDB cannot.
    pub fn backup(&self) -> Result<Option<Backup>, Denied> {
        self.check_role(Role::Administrator)?;
        Ok(Backup::begin(self.services().storage.store()))
    }

    pub fn traces(&self) -> Traces<'_> {
        Traces::new(self.services(), &self.access)
    }

    pub fn monitor(&self) -> Monitor<'_> {
        Monitor::new(self.services())
    }

    /// Starts at once, and goes on even if the future is dropped. It resolves when the queues have taken their messages
    /// in, with where each went. Flush the client first, or its earlier publishes may be overtaken.
    pub fn commit(
        &self,
        transaction: Transaction,
    ) -> impl Future<Output = Result<Vec<Reached>, TransactionError>> + Send + use<> {
        self.commit_with_ids(transaction).map_ok(|committed| committed.reached)
    }

    /// As [`Self::commit`], and also tells the ids that the messages were given.
    pub fn commit_with_ids(
        &self,
        transaction: Transaction,
    ) -> impl Future<Output = Result<Committed, TransactionError>> + Send + use<> {
        let allowed = self.strings().check_writes(&transaction);
        let allowed = allowed.and_then(|()| self.application_records().check_writes(&transaction));
        let committing = allowed.map(|()| transaction.commit_with_ids(self.services()));
        async move { committing?.await }
    }
}

/// Who the holder is, and what it may do.
impl Broker {
    /// The handle to give an adapter for a new connection. It can do nothing but [`Self::sign_in`].
    pub fn unauthenticated(&self, listener: ListenerInfo) -> Self {
        self.acting_as(Access::Unauthenticated(Arc::new(listener)))
    }

    /// What an unauthenticated handle was made with. Any other handle gives the default.
    pub fn listener(&self) -> ListenerInfo {
        if let Access::Unauthenticated(listener) = &self.access {
            (**listener).clone()
        } else {
            ListenerInfo::default()
        }
    }

    /// Whether being on this machine is all that a client needs, so that adapters must keep web pages out.
    pub fn trusts_this_machine(&self) -> bool {
        self.listener().anonymous == Anonymous::Local && self.services().catalog.read().is_open()
    }

    /// The handle that acts for whoever gave these credentials.
    pub async fn sign_in(
        &self,
        credentials: Credentials<'_>,
        protocol: Protocol,
        peer: SocketAddr,
    ) -> Result<Self, SignInError> {
        Ok(self.sign_in_as("", credentials, protocol, peer).await?)
    }

    /// As [`Self::sign_in`], for a client that has given its id, which a source of sign-ins may go by.
    pub async fn sign_in_as(
        &self,
        client_id: &str,
        credentials: Credentials<'_>,
        protocol: Protocol,
        peer: SocketAddr,
    ) -> Result<Self, SignInRefusal> {
        let access = self.node.authenticator.sign_in(self.listener(), credentials, client_id, protocol, peer).await?;
        Ok(self.acting_as(access))
    }

    /// Puts off the end of a sign-in that runs out, given a new token for the same name and rights.
    pub async fn renew(&self, secret: &[u8]) -> Result<(), SignInError> {
        self.node.authenticator.renew(&self.access, secret).await
    }

    /// How often this node's sources of sign-ins have admitted someone, and how often refused, by reason.
    pub fn sign_in_outcomes(&self) -> BTreeMap<&'static str, u64> {
        self.node.authenticator.outcomes()
    }

    /// How many sign-ins this node has refused, by reason.
    pub fn sign_in_refusals(&self) -> BTreeMap<&'static str, u64> {
        self.node.authenticator.refusals()
    }

    /// The handle for a connection to one virtual host. `client_id` is what `${clientid}` stands for.
    pub fn enter(&self, vhost: &str, client_id: Option<&str>) -> Result<Self, Denied> {
        Ok(self.acting_as(self.access.enter(self.topology().has_vhost(vhost), vhost, client_id)?))
    }

    /// Call this before a connection's client is made. It asks every node, but only if the virtual host has a limit.
    pub async fn check_connection_limit(&self, vhost: &str) -> Result<(), TooManyConnections> {
        let most = self.services().catalog.read().vhost_options(vhost).and_then(|options| options.max_connections);
        match most {
            Some(most) if Box::pin(self.monitor().connection_count(vhost)).await >= most => {
                metrics::counter!("triq_connections_refused_total").increment(1);
                Err(TooManyConnections(most))
            }
            _ => Ok(()),
        }
    }

    /// `None` for an unauthenticated handle.
    pub fn role(&self) -> Option<Role> {
        self.access.role()
    }

    /// The user that this handle acts for, which is none while none exists.
    pub fn user(&self) -> Option<&User> {
        self.access.user()
    }

    /// The id of the API key or token that the holder signed in with.
    pub fn key_id(&self) -> Option<&str> {
        self.access.key_id()
    }

    /// For protocols that name no virtual host.
    pub fn default_vhost(&self) -> &str {
        self.user().map_or(DEFAULT_VHOST, User::home_vhost)
    }

    pub fn check_role(&self, role: Role) -> Result<(), Denied> {
        self.access.check_role(role)
    }

    /// Whether a listing may show a queue or string of this name.
    pub fn may_see(&self, vhost: &str, name: &[u8]) -> bool {
        self.access.may_see(vhost, name)
    }

    /// Whether a listing may show all that is defined in the virtual host: to a viewer, or to a user who has the tag
    /// `management` and a permission there.
    pub fn may_survey(&self, vhost: &str) -> bool {
        self.access.may_survey(vhost)
    }

    /// Refuses anyone but a viewer, an administrator, and a user with the tag `management`.
    pub fn check_surveyor(&self) -> Result<(), Denied> {
        if self.access.has_management_tag() { Ok(()) } else { self.check_role(Role::Viewer) }
    }

    /// As [`Self::may_see`], for a queue that was asked for by name.
    pub fn check_sight(&self, vhost: &str, name: &str) -> Result<(), Denied> {
        if self.may_see(vhost, name.as_bytes()) || self.may_survey(vhost) {
            Ok(())
        } else {
            self.access.check_queue_name(Right::Read, vhost, name.as_bytes())
        }
    }

    pub fn check_queue(&self, right: Right, queue: QueueId) -> Result<(), Denied> {
        self.access.check_queue(right, &self.services().catalog, queue)
    }

    pub(super) fn acting_as(&self, access: Access) -> Self {
        Self { node: self.node.clone(), access }
    }
}

/// For a holder of whose rights some are an authoriser's to give. No check waits for one, so a refusal may only mean that
/// it has yet to be asked. An adapter either prepares for a request, or asks after its refusal and then repeats it.
impl Broker {
    #[inline]
    pub fn has_authorizer(&self) -> bool {
        self.access.has_authorizer()
    }

    /// Asks what the last checks could not decide. `false` if there was nothing, so that their refusals stand.
    /// `rounds` starts at 0 for each request, and bounds how often that is repeated.
    pub async fn ask_authorizer(&self, rounds: &mut u32) -> bool {
        self.access.ask_authorizer(rounds).await
    }

    /// Call it before each batch of a connection's requests. Answers run out only then.
    pub fn forget_old_answers(&self) {
        self.access.forget_old_answers();
    }

    /// Gets the answers that [`Self::enter`] needs.
    pub async fn prepare_to_enter(&self, vhost: &str) {
        self.access.prepare(|| self.enter(vhost, None)).await;
    }

    /// Gets the answers that publishing a message needs.
    pub async fn prepare_to_publish(&self, vhost: &str, parts: &Parts<'_>, blind_keys: &[&str]) {
        let catalog = &self.services().catalog;
        self.access.prepare(|| self.access.check_send(&catalog.read(), vhost, parts, blind_keys)).await;
    }

    /// Gets the answers that committing a transaction's strings needs.
    pub async fn prepare_to_commit(&self, transaction: &Transaction) {
        self.access.prepare(|| self.strings().check_writes(transaction)).await;
    }
}

impl Session {
    /// Also returns whether it resumed an earlier session.
    pub async fn open(broker: &Broker, options: SessionOptions) -> Result<(Self, bool), SessionError> {
        Self::try_open(broker, options).await.map_err(|error| match error {
            OpenError::Session(error) => error,
            OpenError::TooManySessions => SessionError::Unavailable,
        })
    }

    /// As [`Self::open`], and tells a refusal by `mqtt.max_sessions` from a failure.
    pub async fn try_open(broker: &Broker, options: SessionOptions) -> Result<(Self, bool), OpenError> {
        Self::open_as(&broker.node.sessions, &broker.access, options).await
    }
}

impl Publisher {
    pub fn new(broker: &Broker, identity: Identity) -> Self {
        Self::acting_as(&broker.node.sessions, identity, broker.access.clone())
    }
}
