//! Opening a session, by taking over or resuming any other of its name, and closing it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;

use super::asking::prepare_to_publish;
use super::directory;
use super::events::{Attendance, SessionTerms};
use super::feed::Feed;
use super::hold::Hold;
use super::in_flight::{Awaiting, InFlight};
use super::kept::KeptMessages;
use super::manager::SessionManager;
use super::owner::check_is_theirs;
use super::presence::{Ending, Presence, Registration};
use super::publisher::Publisher;
use super::source::Source;
use super::stored::{self, Stored};
use super::subscribing::give_up;
use super::wills::{self, SignedWill, Will};
use super::{Session, SessionError, SessionId};
use crate::catalog::access::Access;
use crate::client::Client;
use crate::model::client_events::Departure;
use crate::model::identity::Identity;
use crate::model::shard::{Opened, Opening, ShardError, ShardReply, ShardRequest, Tenure};
use crate::model::throttle::Throttle;
use crate::store::kinds::RecordKind;
use crate::store::records::Record;
use crate::store::shard_keys::of_connection;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    #[error("there are too many persistent sessions (mqtt.max_sessions)")]
    TooManySessions,
    #[error(transparent)]
    Session(#[from] SessionError),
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
    ) -> Result<(Self, bool), OpenError> {
        let is_named = !options.is_name_unique;
        let mut client = Client::new(manager.services().clone(), options.identity.clone(), access.clone());
        if let Some(Will { message, .. }) = &options.will {
            prepare_to_publish(manager, &client.mailbox().clone(), message).await;
            client.check_publish(&message.parts(), &[]).map_err(SessionError::from)?;
        }
        if is_named && access.user().is_some() {
            check_is_theirs(manager, access, client.identity(), options.clean_start).await?;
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
            attendance: None,
            presence,
        };
        if let Some(earlier) = earlier {
            earlier.hand_over(options.clean_start).await;
        }
        if is_named && manager.services().local.is_clustered() {
            directory::take_over(manager, &session.presence).await?;
        }
        match session.start(is_named).await {
            Ok(resumed) => {
                let Presence { ref mailbox, connected_at, keep_alive_s, clean_start, expiry_s, .. } =
                    **session.presence;
                let terms = SessionTerms { keep_alive_s, clean_start, expiry_s, window };
                session.attendance = Some(Attendance::with_terms(manager, mailbox, connected_at, Some(terms)));
                Ok((session, resumed))
            }
            Err(error) => {
                session.close(Parting { drops_will: true, expiry_s: None }).await;
                Err(error)
            }
        }
    }

    async fn start(&mut self, is_named: bool) -> Result<bool, OpenError> {
        if self.presence.ending.get().is_some() {
            return Err(SessionError::TakenOver.into());
        }
        if is_named || self.presence.expiry_s > 0 {
            self.claim().await?;
        }
        let is_resumed = self.id != SessionId(self.client.id());
        if is_resumed {
            self.resume().await?;
        }
        self.auto_subscribe().await?;
        self.save().await?;
        self.presence.mark_open(self.id, self.stored.is_some());
        if let Some(stored) = &mut self.stored {
            stored.hold.arm_will();
        }
        Ok(is_resumed)
    }

    /// Has the name's shard give this connection the session that it has, a new one, or none.
    async fn claim(&mut self) -> Result<(), OpenError> {
        static LOG: Throttle = Throttle::new();
        let (name, client) = (Bytes::from(self.presence.key()), self.client.id());
        let hold = Hold::new(&self.manager, name.clone(), client).map_err(SessionError::from)?;
        let (clean_start, expiry_s) = (self.presence.clean_start, self.presence.expiry_s);
        let may_be_stored = expiry_s > 0 || !clean_start;
        let details = if may_be_stored { self.presence.info_as(self.id).details() } else { Bytes::new() };
        let signed = |will: &Will| SignedWill::new(will, self.client.identity()).to_store(client, will.delay_s);
        let mut will = self.will.as_deref().filter(|_| may_be_stored).map(signed);
        let large_will = will.as_mut().filter(|(note, _)| note.is_large).map(|(_, record)| std::mem::take(record));
        let opening = Opening { name: name.clone(), client, clean_start, expiry_s, details, will, import: None };
        let opened = match hold.ask(ShardRequest::Open(Box::new(opening))).await {
            Ok(ShardReply::Opened(opened)) => opened,
            Ok(_) => {
                hold.forget();
                return Ok(());
            }
            Err(ShardError::TooManySessions) => {
                hold.forget();
                metrics::counter!("triq_sessions_refused_total").increment(1);
                if let Some(held_back) = LOG.allow(self.manager.now()) {
                    tracing::warn!(client = ?self.client_id(), held_back, "{}", OpenError::TooManySessions);
                }
                return Err(OpenError::TooManySessions);
            }
            Err(error) => return Err(SessionError::from(error).into()),
        };
        let Opened { slot, id, head, floor, unsure_until, keeps_records } = *opened;
        let (place, mailbox) = ((hold.shard(), Tenure { slot, client }), self.client.mailbox().clone());
        let feed = Feed::new(self.manager.services(), place, mailbox, floor, self.in_flight.size());
        let (head, changes) = (Record::as_stored(name, head), Vec::new());
        let stored = Stored {
            hold,
            head,
            feed,
            kept: None,
            changes,
            keeps_records,
            has_progress: false,
            is_progress_in_doubt: false,
            unsure_until,
            collected_until: 0,
        };
        (self.id, self.publishing.is_persistent) = (id, true);
        let stored = self.stored.insert(Box::new(stored));
        if let Some(record) = large_will {
            let mut transaction = stored.transaction().map_err(SessionError::from)?;
            transaction.put_in(RecordKind::Wills, &of_connection(client), record).map_err(SessionError::from)?;
            self.manager.commit(transaction).await.map_err(SessionError::from)?;
        }
        Ok(())
    }

    async fn resume(&mut self) -> Result<(), SessionError> {
        let Some(stored) = &mut self.stored else { return Ok(()) };
        if stored.keeps_records {
            let (progress, kept) = stored::read_exchanges(&self.manager, self.id).await?;
            stored.has_progress = !progress.is_empty();
            stored.kept = (!kept.is_empty()).then(|| Box::new(KeptMessages::restore(kept)));
            // The commit that stored the client's answer may not have been followed by the one that deletes the message.
            for (packet_id, ..) in progress.flights.flights.iter().filter(|it| it.1 == Awaiting::Completion) {
                stored.kept.iter_mut().for_each(|kept| kept.forget(*packet_id));
            }
            let resent = stored.kept.iter().flat_map(|kept| kept.awaiting_resend());
            self.in_flight.restore(&mut self.client, progress.flights, resent, stored.feed.floor());
            self.publishing.receipts.restore(progress.receipts);
        }
        let subscriptions = stored::read_subscriptions(&self.manager, stored.hold.shard(), stored.feed.tenure().slot);
        let mut lost = Vec::new();
        for (subscription, source) in subscriptions.await? {
            self.prepare(|session| session.check_source(&source)).await;
            // A session must not lose its subscriptions to an outage.
            if self.client.mailbox().access.has_authorizer_failed() {
                return Err(SessionError::Unavailable);
            }
            // Its user has lost the right since.
            if self.check_source(&source).is_err() {
                give_up(&self.manager, self.presence.vhost(), self.id, &source).await?;
                lost.push((subscription.text, source));
                continue;
            }
            let installed = self.install(&subscription.text, source, subscription.options, false).await;
            installed.map_err(|_| SessionError::Unavailable)?;
        }
        lost.iter().for_each(|(text, source)| self.note_change(text, source));
        Ok(())
    }

    /// Returns what the client has not finished with to its queues, publishes or stores the will, and ends the session
    /// or leaves it to expire.
    pub async fn close(self, parting: Parting) {
        self.close_because(parting, parting.drops_will.then_some(Departure::Normal)).await;
    }

    /// As [`Self::close`], with the reason that its client event gives. Without one it is why the broker asked for the
    /// close, or else a lost connection.
    pub async fn close_because(mut self, parting: Parting, why: Option<Departure>) {
        let why = why.or_else(|| self.dismissal()).unwrap_or(Departure::ConnectionLost);
        self.will.take_if(|_| parting.drops_will);
        self.subscriptions.leave_members();
        // What has been read is still sent on, though its sender will not hear of it.
        if let Err(error) = self.send_staged().await {
            tracing::debug!(client = ?self.client_id(), %error, "a closing session's unanswered publishes were not sent on");
        }
        self.settle_for_close();
        // One that failed to open may not have read its progress yet.
        let was_open = self.presence.shared.lock().session.is_some();
        if was_open && let Err(error) = self.save_for_resume().await {
            tracing::debug!(client = ?self.client_id(), %error, "a closing session's packet ids were not stored");
        }
        let Self { manager, id, client, presence, stored, will, subscriptions, attendance, .. } = self;
        let (connection, identity) = (client.id(), client.identity().clone());
        // A node that is shutting down waits for its clients, and so for this one until the rest is done.
        let mut publisher = Publisher::acting_as(&manager, identity.clone(), Access::Own);
        client.close().await;
        let closed = async {
            let Some(Stored { hold, feed, .. }) = stored.map(|stored| *stored) else {
                let sources = subscriptions.iter().map(|(_, it)| &it.source).filter(|it| it.has_records()).collect();
                let will = will.map(|will| SignedWill::new(&will, &identity));
                return end_unstored(&manager, &mut publisher, (presence.vhost(), id), sources, will).await;
            };
            let Parting { drops_will, expiry_s } = parting;
            let closing =
                hold.close(|it| (it.floor, it.expiry_s, it.drops_will) = (feed.floor(), expiry_s, drops_will));
            let is_at_once = will.is_some_and(|will| will.delay_s == 0) || expiry_s.unwrap_or(presence.expiry_s) == 0;
            match closing.await?.filter(|_| is_at_once) {
                Some(due) => wills::fire_now(&manager, due, connection).await,
                None => Ok(()),
            }
        };
        // Its shard and the timers finish what a stored session could not.
        if let Err(error) = closed.await {
            tracing::debug!(client = ?presence.client_id(), %error, "a session was not closed in full");
        }
        if let Some(attendance) = attendance {
            attendance.end(why).await;
        }
    }

    fn dismissal(&self) -> Option<Departure> {
        match self.presence.ending.get() {
            Some(Ending::TakenOver) if self.presence.is_discarded.load(Ordering::Relaxed) => Some(Departure::Discarded),
            Some(Ending::TakenOver) => Some(Departure::TakenOver),
            _ => self.attendance.as_ref()?.dismissal(),
        }
    }
}

async fn end_unstored(
    manager: &Arc<SessionManager>,
    publisher: &mut Publisher,
    (vhost, id): (&str, SessionId),
    sources: Vec<&Source>,
    will: Option<SignedWill>,
) -> Result<(), SessionError> {
    // First, so that whoever reads the will finds the exclusive subscriptions free.
    let mut given_up = Ok(());
    for source in sources {
        given_up = given_up.and(give_up(manager, vhost, id, source).await);
    }
    if let Some(will) = will.filter(|will| will.is_permitted(manager)) {
        publisher.publish(vec![(will.message, None)]).await?;
    }
    given_up
}
