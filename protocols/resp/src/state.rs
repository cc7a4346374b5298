//! [`ConnectionState`]: all that a command can see and change of its connection.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep_until};
use triq_core::{
    Answer, Broker, Client, Closing, Credentials, Event, Identity, MessageId, Protocol, QueueError, QueueId, QueueInfo,
    Reporter, Settlement, Ticket, Timestamp, Transfer, Wire,
};

use crate::commands::{Multi, Subscriptions, Txn, Unsaved, answer_questions};
use crate::pipeline::Pipeline;
use crate::reply::Error;

/// How much is read ahead while a command blocks, so that a client which goes away is noticed at once.
const READ_AHEAD_BYTES_MAX: usize = 1 << 20;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// What a connection needs in order to sign in, at first and again: its listener's broker handle, and its address.
pub(crate) struct Origin {
    pub unauthenticated: Broker,
    pub peer: SocketAddr,
}

impl Origin {
    pub(crate) async fn sign_in(&self, credentials: Credentials<'_>) -> Result<Broker, Error> {
        Ok(self.unauthenticated.sign_in(credentials, Protocol::Resp, self.peer).await?)
    }

    /// Signs in as the user that the client's certificate names, or anonymously while no user exists. Otherwise the
    /// login has no rights, and the client needs `AUTH`.
    pub(crate) async fn without_credentials(&self) -> Login {
        self.sign_in(Credentials::default()).await.and_then(|user| Login::new(user, 0)).unwrap_or_else(|_| {
            let nobody = self.unauthenticated.unauthenticated(self.unauthenticated.listener());
            Login { vhost: nobody.default_vhost().into(), entered: nobody.clone(), user: nobody, database: 0 }
        })
    }

    fn client(&self, broker: &Broker, vhost: String) -> Client {
        broker.client(Identity { protocol_version: 2, vhost, peer: Some(self.peer), ..Identity::new(Protocol::Resp) })
    }
}

/// A user in one of Redis's numbered databases, each of which is a virtual host.
pub(crate) struct Login {
    pub user: Broker,
    pub database: u8,
    pub vhost: String,
    /// The handle that is confined to `vhost`.
    pub entered: Broker,
}

impl Login {
    pub(crate) fn vhost_of(user: &Broker, database: u8) -> String {
        if database == 0 { user.default_vhost().into() } else { format!("db{database}") }
    }

    pub(crate) fn new(user: Broker, database: u8) -> Result<Self, Error> {
        let vhost = Self::vhost_of(&user, database);
        Ok(Self { entered: user.enter(&vhost, None)?, user, database, vhost })
    }

    /// A client that has yet to sign in counts towards no virtual host's limit.
    pub(crate) async fn check_connection_limit(&self) -> Result<(), Error> {
        if self.user.role().is_none() {
            return Ok(());
        }
        let checked = self.user.check_connection_limit(&self.vhost).await;
        checked
            .map_err(|limit| Error::because(format_args!("max number of clients reached: the virtual host's {limit}")))
    }
}

pub(crate) struct ConnectionState {
    pub origin: Origin,
    /// The handle that signing in gave, from which `broker` is made for each database.
    pub user: Broker,
    pub database: u8,
    pub broker: Broker,
    pub client: Client,
    /// The serial of the connection's first client. It gets another with each user and database.
    pub id: u64,
    pub connected_at: Timestamp,
    pub reporter: Reporter,
    pub pipeline: Pipeline,
    pub wire: Wire<Box<dyn Stream>>,
    pub closing: Pin<Box<dyn Future<Output = Closing> + Send>>,
    /// Input that came while a command was blocked.
    pub read_ahead: BytesMut,
    /// The length of the input before `read_ahead`, from the current command on.
    pub input_bytes: usize,
    /// The connection's name if `is_named`, and else its id. Its messages carry this as their sender.
    pub from: String,
    pub is_named: bool,
    pub library_name: String,
    pub library_version: String,
    pub subscriptions: Subscriptions,
    /// What its last `XREAD` named, for an operator to see.
    pub streams_read: Vec<QueueId>,
    pub multi: Multi,
    pub txn: Option<Box<Txn>>,
    pub unsaved: Unsaved,
    /// Takes whose messages are acknowledged as soon as they come.
    pub consuming: HashMap<Ticket, QueueId>,
    /// No further command is run, and the connection closes once the replies are out.
    pub is_ending: bool,
}

/// Resolves when the queue under one of a blocked command's keys has been declared or redefined.
pub(crate) type Redefinition = Pin<Box<dyn Future<Output = ()> + Send>>;

/// What makes a blocked command look at its keys again.
pub(crate) struct Watch {
    pub redefinition: Redefinition,
    /// Queues that it takes nothing from, each with the last id that it has seen there.
    pub arrivals: Vec<(QueueId, MessageId)>,
}

/// Why [`ConnectionState::block`] returned.
pub(crate) enum Woken {
    Answer(Ticket, Result<Answer, QueueError>),
    /// The time is up, a watched queue has been redefined, or the connection is ending.
    GaveUp,
}

impl ConnectionState {
    pub(crate) fn new(origin: Origin, login: Login, wire: Wire<Box<dyn Stream>>) -> Self {
        let Login { user, database, vhost, entered: broker } = login;
        let client = origin.client(&broker, vhost);
        Self {
            user,
            database,
            id: client.id().serial,
            connected_at: broker.now(),
            reporter: broker.reporter(&client),
            origin,
            from: client.id().to_string(),
            closing: Box::pin(client.closing()),
            broker,
            client,
            pipeline: Pipeline::default(),
            wire,
            read_ahead: BytesMut::new(),
            input_bytes: 0,
            is_named: false,
            library_name: String::new(),
            library_version: String::new(),
            subscriptions: Subscriptions::default(),
            streams_read: Vec::new(),
            multi: Multi::default(),
            txn: None,
            unsaved: Unsaved::default(),
            consuming: HashMap::new(),
            is_ending: false,
        }
    }

    pub(crate) fn needs_auth(&self) -> bool {
        self.broker.role().is_none()
    }

    /// Goes on as another user, or in another database. No reply may be owed.
    pub(crate) fn replace_login(&mut self, Login { user, database, vhost, entered }: Login) {
        self.client = self.origin.client(&entered, vhost);
        (self.reporter, self.broker) = (entered.reporter(&self.client), entered);
        (self.user, self.database) = (user, database);
        self.closing = Box::pin(self.client.closing());
        self.pipeline.forget_ignored();
        self.streams_read.clear();
        let name = if self.is_named { std::mem::take(&mut self.from) } else { String::new() };
        self.set_name(&name);
    }

    /// An empty name removes the connection's name.
    pub(crate) fn set_name(&mut self, name: &str) {
        self.is_named = !name.is_empty();
        self.from = if self.is_named { name.into() } else { self.client.id().to_string() };
        self.broker.name_client(&self.client, self.is_named.then_some(name));
    }

    pub(crate) fn vhost(&self) -> &str {
        &self.client.identity().vhost
    }

    pub(crate) fn queue(&self, key: &[u8]) -> Option<Arc<QueueInfo>> {
        self.broker.queues().get(self.vhost(), str::from_utf8(key).ok()?)
    }

    /// Call this before looking at the keys, so that no change falls between the look and the wait.
    pub(crate) fn watch<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) -> Watch {
        let names = keys.filter_map(|key| str::from_utf8(key).ok());
        Watch { redefinition: self.broker.queues().watch(self.vhost(), names), arrivals: Vec::new() }
    }

    /// A queue that this connection may take from or change, if there is one of that name.
    pub(crate) fn unlocked_queue(&self, key: &[u8]) -> Result<Option<Arc<QueueInfo>>, Error> {
        match self.queue(key) {
            Some(queue) if queue.is_locked_against(None) => {
                Err(Error::fixed("ERR the queue is exclusive to another connection"))
            }
            queue => Ok(queue),
        }
    }

    /// Whether topic messages must wait, because the elements of an `EXEC`'s reply are still being written.
    pub(crate) fn is_amid_reply(&mut self) -> bool {
        self.multi.is_replying &= self.multi.is_running() || !self.pipeline.is_settled();
        self.multi.is_replying
    }

    pub(crate) fn handle_event(&mut self, event: Event) {
        match event {
            Event::Confirmed(confirmation) => self.pipeline.confirmed(confirmation),
            Event::Answer(ticket, answer) => {
                if !self.consuming.is_empty()
                    && let (Some(queue), Ok(taken)) = (self.consuming.remove(&ticket), &answer)
                {
                    self.settle_without_reply(queue, taken, Settlement::Ack);
                }
                self.pipeline.answered(ticket, answer);
            }
            Event::Topic(message) => self.subscriptions.hold(message),
            // No command makes a consumer.
            Event::Delivery(..) | Event::Ended(_) => {}
        }
        if self.subscriptions.has_held() && !self.is_amid_reply() {
            self.subscriptions.write_held(self.pipeline.out_of_turn());
        }
    }

    /// Settles claims without a reply to the client.
    pub(crate) fn settle_without_reply(&mut self, queue: QueueId, taken: &Answer, settlement: Settlement) {
        if let Answer::Messages(found, _) = taken
            && !found.is_empty()
        {
            let ticket = self.client.settle_claims(queue, found.iter().map(|found| found.id).collect(), settlement);
            self.pipeline.ignore(ticket);
        }
    }

    /// A connection that is ending writes nothing while it blocks, and has only a few answers left to hear.
    fn has_room_for_events(&self) -> bool {
        self.is_ending || self.pipeline.has_room_for_events()
    }

    /// Waits for an answer with one of the tickets, while earlier replies go on being written. Without a deadline it
    /// waits as long as the client stays. With `None` for `until` it waits regardless, for an answer that is sure to
    /// come.
    pub(crate) async fn block(
        &mut self,
        tickets: &[Ticket],
        until: Option<Deadline>,
        watch: Option<Redefinition>,
    ) -> Woken {
        let mut watch = watch.unwrap_or_else(|| Box::pin(std::future::pending()));
        self.wire.announce(0);
        self.wire.watch_for_close(until.is_some());
        loop {
            while self.has_room_for_events()
                && let Some(event) = self.client.next_event()
            {
                match event {
                    Event::Topic(_) if self.is_ending => {}
                    Event::Answer(ticket, answer) if tickets.contains(&ticket) => return Woken::Answer(ticket, answer),
                    event => self.handle_event(event),
                }
            }
            self.client.flush().await;
            if until.is_some() && self.is_ending {
                return Woken::GaveUp;
            }
            // A client that has only finished sending is owed the replies that need no waiting.
            let may_read = until.is_some() && self.input_bytes + self.read_ahead.len() < READ_AHEAD_BYTES_MAX;
            let has_room = self.has_room_for_events();
            let deadline = until.and_then(|until| until.0);
            tokio::select! {
                () = self.client.wait(), if has_room => {}
                transfer = self.wire.transfer(&mut self.read_ahead, self.pipeline.output(), may_read), if !self.is_ending => {
                    self.is_ending = !matches!(transfer, Ok(Transfer::Read | Transfer::Wrote));
                }
                () = self.reporter.asked() => answer_questions(self),
                () = &mut watch => return Woken::GaveUp,
                _ = &mut self.closing, if !self.is_ending => self.is_ending = true,
                () = async { sleep_until(deadline.unwrap_or_else(Instant::now)).await }, if deadline.is_some() => {
                    return Woken::GaveUp;
                }
            }
        }
    }
}

/// When a blocking command gives up. `None` is never.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(pub Option<Instant>);

impl Deadline {
    /// As in Redis, 0 means never.
    pub(crate) fn after_ms(ms: u64) -> Self {
        Self((ms > 0).then(|| Instant::now().checked_add(std::time::Duration::from_millis(ms))).flatten())
    }

    /// For a command that does not block.
    pub(crate) fn now() -> Self {
        Self(Some(Instant::now()))
    }

    pub(crate) fn has_passed(self) -> bool {
        self.0.is_some_and(|at| at <= Instant::now())
    }
}
