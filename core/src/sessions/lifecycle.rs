//! Opening a session, by taking over or resuming any other of its name, and closing it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::directory::{self, Sessions};
use super::in_flight::InFlight;
use super::manager::SessionManager;
use super::presence::{Ending, Presence, Registration};
use super::publisher::Publisher;
use super::stored::{self, Head, Stored};
use super::subscribing::give_up;
use super::{Session, SessionError, SessionId};
use crate::catalog::access::Access;
use crate::catalog::definitions::{Binding, Target};
use crate::client::Client;
use crate::model::identity::Identity;
use crate::model::message::Message;
use crate::model::rights::Denied;
use crate::store::records::Record;

pub struct SessionOptions {
    /// Its name is the session's.
    pub identity: Identity,
    /// The name is fresh from [`Session::unique_name`], so there is no other session to look for.
    pub is_name_unique: bool,
    /// Discards any session of the same name, where it would otherwise be resumed.
    pub clean_start: bool,
    /// How long the session outlasts its connection. `u32::MAX` is for ever.
    pub expiry_s: u32,
    /// How many messages above QoS 0 the client can have unfinished. `mqtt.max_inflight` caps it.
    pub window: u16,
    /// Only to be shown.
    pub keep_alive_s: u16,
    pub will: Option<Will>,
}

/// What is published for a client whose connection ends without a goodbye.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Will {
    pub message: Message,
    /// It is dropped if the session is resumed within this time, and published sooner if the session ends.
    pub delay_s: u32,
}

/// What a client says as it leaves. The default is to say nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parting {
    pub drops_will: bool,
    /// In place of the one that a persistent session was opened with.
    pub expiry_s: Option<u32>,
}

impl Session {
    /// For a client that gives no name. It is within the 23 letters and digits that every client can hold.
    pub fn unique_name() -> String {
        let drawn = getrandom::u64().unwrap_or_default() ^ fastrand::u64(..);
        format!("triq{:03x}{drawn:016x}", fastrand::u16(..0x1000))
    }

    pub(crate) async fn open_as(
        manager: &Arc<SessionManager>,
        access: &Access,
        options: SessionOptions,
    ) -> Result<(Self, bool), SessionError> {
        let is_named = !options.is_name_unique;
        let mut client = Client::new(manager.services().clone(), options.identity.clone(), access.clone());
        options.will.iter().try_for_each(|will| client.check_publish(&will.message.parts(), &[]))?;
        if is_named && access.user().is_some() {
            check_is_theirs(manager, access, client.identity()).await?;
        }
        let presence = Presence::new(client.mailbox().clone(), &options, manager.now());
        let (presence, earlier) = Registration::new(manager, presence);
        let mqtt = &manager.settings().mqtt;
        let window = options.window.clamp(1, mqtt.max_inflight);
        client.mailbox().limit_waiting(mqtt.max_mqueue_len.0.map_or(usize::MAX, |max| max.get() as usize));
        let mut session = Self {
            manager: manager.clone(),
            id: SessionId(client.id()),
            in_flight: InFlight::new(&mut client, window.into()),
            client,
            publishing: Default::default(),
            subscriptions: Default::default(),
            retained: Default::default(),
            stored: None,
            will: options.will.map(Box::new),
            retry: None,
            retry_is_due: false,
            now: None,
            presence,
        };
        if let Some(earlier) = earlier {
            earlier.end(Ending::TakenOver).await;
        }
        if is_named && manager.services().local.is_clustered() {
            directory::take_over(manager, &session.presence).await?;
        }
        match session.start(is_named).await {
            Ok(resumed) => Ok((session, resumed)),
            Err(error) => {
                session.close(Parting { drops_will: true, expiry_s: None }).await;
                Err(error)
            }
        }
    }

    async fn start(&mut self, is_named: bool) -> Result<bool, SessionError> {
        // The last connection's farewell or a timer may get in between, but neither does so over and over.
        let mut claimed = Err(SessionError::TakenOver);
        for _ in 0..8 {
            if !matches!(claimed, Err(SessionError::TakenOver)) || self.presence.ending.get().is_some() {
                break;
            }
            claimed = self.claim(is_named).await;
        }
        let resumed = claimed?;
        if let Some(head) = &resumed {
            self.resume(head).await?;
        }
        self.auto_subscribe().await?;
        self.save().await?;
        self.presence.shared.lock().session = Some(self.id);
        Ok(resumed.is_some())
    }

    /// Makes the name's record this connection's, or removes it. Returns the head of the session to resume.
    async fn claim(&mut self, is_named: bool) -> Result<Option<Head>, SessionError> {
        let (manager, key) = (&self.manager, self.presence.key());
        let mut earlier = if is_named { stored::read(manager, &key).await? } else { None };
        if let Some((record, head)) =
            earlier.take_if(|(_, head)| self.presence.clean_start || head.has_expired(manager.now()))
        {
            stored::discard(manager, record, head).await?;
        }
        if let Some((record, head)) = earlier.take_if(|(_, head)| head.holder.is_some()) {
            // Its node has crashed or does not answer. It is closed as that node would have closed it, will and all.
            head.holder.into_iter().for_each(|holder| manager.services().connections.kick(holder));
            stored::attend(manager, record, head).await?;
            return Err(SessionError::TakenOver);
        }
        if earlier.is_none() && self.presence.expiry_s == 0 {
            return Ok(None);
        }
        let (record, earlier): (Option<Record>, Option<Head>) = earlier.unzip();
        self.id = earlier.as_ref().map_or(SessionId(self.client.id()), |head| head.id);
        {
            let mut shared = self.presence.shared.lock();
            shared.is_persistent = true;
            shared.subscriptions = earlier.iter().flat_map(|head| head.subscriptions.clone()).collect();
        }
        let record = stored::write(manager, &key, record.as_ref(), &self.head()).await?;
        self.stored = Some(Box::new(Stored { record, is_changed: false, consumer: None }));
        self.publishing.is_persistent = true;
        Ok(earlier)
    }

    async fn resume(&mut self, head: &Head) -> Result<(), SessionError> {
        let progress = stored::read_progress(&self.manager, &self.presence.key()).await?;
        self.in_flight.restore(&mut self.client, progress.flights);
        self.publishing.receipts.restore(progress.receipts);
        for (text, subscription) in &head.subscriptions {
            // Its user has lost the right since.
            if self.check_source(&subscription.source).is_err() {
                self.presence.shared.lock().subscriptions.remove(text);
                self.note_change();
                give_up(&self.manager, &head.vhost, self.id, &subscription.source).await?;
                continue;
            }
            let installed = self.install(text, subscription.source.clone(), subscription.options).await;
            installed.map_err(|_| SessionError::Unavailable)?;
        }
        self.attach_own_queue().await;
        // A crash can come between a binding and the head that accounts for it.
        let queue = Target::Queue(self.id.queue_name());
        let bindings: Vec<Arc<Binding>> =
            self.manager.definitions().bindings_to(&head.vhost, &queue).cloned().collect();
        for binding in bindings {
            if !self.collects(&binding.key) {
                self.manager.topology().unbind(Binding::clone(&binding)).await?;
            }
        }
        Ok(())
    }

    /// Returns what the client has not finished with to its queues, publishes or stores the will, and ends the session
    /// or leaves it to expire.
    pub async fn close(mut self, parting: Parting) {
        self.will.take_if(|_| parting.drops_will);
        // What has been read is still sent on, though its sender will not hear of it.
        if let Err(error) = self.send_staged().await {
            tracing::debug!(client = ?self.client_id(), %error, "a closing session's unanswered publishes were not sent on");
        }
        self.in_flight.settle_received(&mut self.client);
        let mut head = self.head().left(self.manager.now());
        head.info.expiry_s = parting.expiry_s.unwrap_or(head.expiry_s);
        let was_open = self.presence.shared.lock().session.is_some();
        let leaving = self.stored.as_ref().map(|stored| {
            let mut transaction =
                stored::replacing(&self.manager, &stored.record.key, Some(&stored.record), Some(&head))?;
            // One that failed to open may not have read its progress yet.
            if was_open {
                self.write_progress(&mut transaction, self.publishing.receipts.saved())?;
            }
            Ok::<_, SessionError>(transaction)
        });
        let Self { manager, client, presence, .. } = self;
        // A node that is shutting down waits for its clients, and so for this one until the rest is done.
        let mut publisher = Publisher::acting_as(&manager, client.identity().clone(), Access::Own);
        client.close().await;
        let closed = async {
            let Some(leaving) = leaving else { return end_unstored(&manager, &mut publisher, head).await };
            manager.commit(leaving?).await?;
            manager.wake_timers();
            if head.expiry_s == 0 || head.will.is_some_and(|will| will.delay_s == 0) {
                let left = stored::read(&manager, &presence.key()).await?;
                if let Some((record, head)) = left.filter(|(_, head)| head.holder.is_none()) {
                    stored::attend(&manager, record, head).await?;
                }
            }
            Ok(())
        };
        // Timers, or the next connection of this name, finish what a stored session could not.
        if let Err(error) = closed.await {
            tracing::debug!(client = ?presence.client_id(), %error, "a session was not closed in full");
        }
    }
}

/// Taking over a session would give its messages to another user, or lose them. Deleting a user frees its sessions.
async fn check_is_theirs(
    manager: &Arc<SessionManager>,
    access: &Access,
    identity: &Identity,
) -> Result<(), SessionError> {
    let name = identity.name.as_deref().unwrap_or_default();
    let owner =
        Sessions::new(manager, &Access::Own).get(&identity.vhost, name).await?.and_then(|session| session.username);
    match owner.filter(|owner| Some(owner) != identity.username.as_ref() && manager.definitions().user(owner).is_some())
    {
        Some(_) => Err(access.refuse(Denied::Session, &identity.vhost, name.as_bytes()).into()),
        None => Ok(()),
    }
}

async fn end_unstored(
    manager: &Arc<SessionManager>,
    publisher: &mut Publisher,
    head: Head,
) -> Result<(), SessionError> {
    // First, so that whoever reads the will finds the exclusive subscriptions free.
    let mut given_up = Ok(());
    for subscription in head.subscriptions.values() {
        given_up = given_up.and(give_up(manager, &head.vhost, head.id, &subscription.source).await);
    }
    if let Some(will) = head.permitted_will(manager) {
        publisher.publish(vec![(will.message.clone(), None)]).await?;
    }
    given_up
}
