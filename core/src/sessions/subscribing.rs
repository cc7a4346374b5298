//! Making and ending a session's subscriptions.

use std::sync::Arc;

use super::directory::SubscriptionInfo;
use super::manager::SessionManager;
use super::source::Source;
use super::subscriptions::{Subscription, SubscriptionState};
use super::{Session, SessionError, exclusive, groups, streams};
use crate::catalog::definitions::DefineError;
use crate::model::rights::Denied;
use crate::model::shard::SubscriptionChange;
use crate::model::spec::QueueSpec;
use crate::model::subscription::{RetainHandling, SubscriptionOptions};
use crate::routing::subscribers::SubscribeOptions;
use crate::txn::transaction::TransactionError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubscribeError {
    #[error("{0}")]
    Invalid(&'static str),
    #[error("wildcards are off (mqtt.wildcard_subscription)")]
    WildcardsOff,
    #[error("shared subscriptions are off (mqtt.shared_subscription)")]
    GroupsOff,
    #[error("another client has this exclusive subscription")]
    Taken,
    #[error("the client has too many subscriptions (mqtt.max_subscriptions)")]
    TooMany,
    #[error("the store is unavailable")]
    Unavailable,
    #[error(transparent)]
    Denied(#[from] Denied),
}

impl From<TransactionError> for SubscribeError {
    fn from(_: TransactionError) -> Self {
        Self::Unavailable
    }
}

impl From<SessionError> for SubscribeError {
    fn from(_: SessionError) -> Self {
        Self::Unavailable
    }
}

impl From<DefineError> for SubscribeError {
    fn from(error: DefineError) -> Self {
        if error == DefineError::TooLarge { Self::Invalid("the topic filter is too long") } else { Self::Unavailable }
    }
}

impl Session {
    /// Returns the QoS that it grants. A subscription with the same text is replaced.
    pub async fn subscribe(&mut self, text: &str, options: SubscriptionOptions) -> Result<u8, SubscribeError> {
        self.subscribe_from(text, options, None).await
    }

    /// As [`Self::subscribe`]. A subscription to a stream starts, or starts again, at `stream_offset`: `earliest`,
    /// `latest`, or a Unix time in microseconds.
    pub async fn subscribe_from(
        &mut self,
        text: &str,
        mut options: SubscriptionOptions,
        stream_offset: Option<&str>,
    ) -> Result<u8, SubscribeError> {
        let settings = self.settings();
        self.prepare(|session| session.admit(text, &settings)).await;
        let existing = self.subscriptions.key_of(text).and_then(|key| self.subscriptions.get(key));
        let starts_collecting =
            existing.is_some_and(|it| it.pattern.is_some() && it.options.qos == 0) && options.qos > 0;
        let (is_new, source) = match existing {
            Some(existing) => (false, existing.source.clone()),
            None => (true, self.admit(text, &settings)?),
        };
        let qos_max = if let Source::Queue { .. } = source { 1 } else { 2 };
        options.qos = options.qos.min(settings.mqtt.max_qos_allowed).min(qos_max);
        if let Some(offset) = stream_offset.filter(|_| streams::is_stream(text, &source)) {
            let start = streams::read_offset(offset)?;
            let key = self.subscriptions.put(text, source.clone(), options);
            self.subscriptions.set_start(key, start);
            if let Some(consumer) = self.subscriptions.set_consumer(key, None) {
                self.client.cancel(consumer).await;
            }
        }
        if let Some(stored) = self.stored.as_mut().filter(|_| source.has_records()) {
            stored.keep_records().await?;
        }
        if let Source::Exclusive(filter) = &source {
            exclusive::lock(&self.manager, &self.presence, self.id, filter).await?;
        }
        // The end of a session finds its memberships by its subscriptions. And the shard must collect for a subscription
        // before that stops taking messages straight from their topic.
        let is_stored_first = starts_collecting || is_new && matches!(source, Source::Group { .. });
        if let Some(stored) = self.stored.as_mut().filter(|_| is_stored_first) {
            stored.changes.push(SubscriptionChange::Put(source.to_store(text, options)));
            stored.save_subscriptions().await?;
        }
        let installed = self.install(text, source.clone(), options, is_new).await;
        self.note_change(text, &source);
        let key = installed?;
        let wants_retained = match options.retain_handling {
            RetainHandling::Always => true,
            RetainHandling::IfNew => is_new,
            RetainHandling::Never => false,
        };
        if let Some(filter) = self.subscriptions.get(key).and_then(|it| it.source.own_filter())
            && wants_retained
        {
            self.retained.add(key, filter);
        }
        Ok(options.qos)
    }

    /// The queue or stream that a subscription with this filter makes, if the settings have it make one.
    pub(super) fn auto_created(&self, filter: &str, is_stream: bool) -> Option<QueueSpec> {
        let definitions = self.manager.definitions();
        match is_stream {
            true => definitions.extended_settings().streams.auto_created(filter),
            false => definitions.settings().mq.auto_create.spec(filter),
        }
    }

    /// Has messages start to flow. All that can fail comes first, and is harmless to repeat or to leave behind.
    pub(super) async fn install(
        &mut self,
        text: &str,
        source: Source,
        options: SubscriptionOptions,
        is_new: bool,
    ) -> Result<u64, SubscribeError> {
        let queued = self.stored.is_some() && options.qos > 0;
        if let Source::Group { group, filter } = &source {
            let group = groups::Group::new(self.presence.vhost(), group, filter);
            let member = || groups::Member {
                session: self.id,
                client_id: self.presence.client_id().into(),
                subscription: text.into(),
            };
            let member = self.stored.is_some().then(member);
            group.join(&self.manager, member, is_new).await?;
        }
        let old = self.subscriptions.key_of(text).and_then(|key| self.subscriptions.get(key)).map(|old| old.options);
        let listed = SubscriptionInfo { source: source.clone(), options, state: SubscriptionState::Active };
        self.presence.shared.lock().subscriptions.insert(text.into(), listed);
        let key = self.subscriptions.put(text, source, options);
        let Some(Subscription { pattern: Some(pattern), .. }) = self.subscriptions.get(key) else {
            // Only deliveries that are acknowledged count against the window, so that takes another consumer.
            if old.is_some_and(|old| (old.qos > 0) != (options.qos > 0))
                && let Some(consumer) = self.subscriptions.set_consumer(key, None)
            {
                self.client.cancel(consumer).await;
            }
            self.attach(key).await;
            return Ok(key);
        };
        let pattern = pattern.clone();
        if options.qos > 0 {
            self.in_flight.include_topic_messages(&mut self.client);
        }
        if old.is_none_or(|old| (old.qos, old.no_local) != (options.qos, options.no_local)) {
            let live = SubscribeOptions { qos: options.qos, no_local: options.no_local, merged: true, queued };
            self.client.subscribe(key, pattern, live).await?;
        }
        Ok(key)
    }

    /// `false` if there is no subscription with this text.
    pub async fn unsubscribe(&mut self, text: &str) -> bool {
        let Some(key) = self.subscriptions.key_of(text) else { return false };
        let Some(subscription) = self.subscriptions.remove(key) else { return false };
        self.presence.shared.lock().subscriptions.remove(text);
        self.client.unsubscribe(key);
        self.retained.remove(key);
        self.note_change(text, &subscription.source);
        match (&subscription.source, subscription.consumer) {
            (Source::Queue { .. }, Some(consumer)) => {
                self.in_flight.disown(&mut self.client, consumer);
                self.client.detach(consumer).await;
            }
            // What a member has been sent stays its own to acknowledge.
            (_, Some(consumer)) => self.client.cancel(consumer).await,
            (_, None) => {}
        }
        if let Err(error) = give_up(&self.manager, self.presence.vhost(), self.id, &subscription.source).await {
            tracing::debug!(%error, "what a subscription held is left to be swept");
        }
        true
    }

    /// Has the next save tell a persistent session's shard how a subscription now stands.
    pub(super) fn note_change(&mut self, text: &str, source: &Source) {
        let uncollected = source.own_filter().filter(|filter| self.stored.is_some() && !self.collects(filter));
        let Some(stored) = &mut self.stored else { return };
        stored.changes.push(match self.subscriptions.key_of(text).and_then(|key| self.subscriptions.get(key)) {
            Some(subscription) => SubscriptionChange::Put(source.to_store(text, subscription.options)),
            None => SubscriptionChange::Remove(text.into()),
        });
        stored.changes.extend(uncollected.map(|filter| SubscriptionChange::StopCollecting(filter.into())));
    }

    fn collects(&self, filter: &str) -> bool {
        let keys = [filter, &format!("$exclusive/{filter}")].map(|text| self.subscriptions.key_of(text));
        keys.into_iter().flatten().filter_map(|key| self.subscriptions.get(key)).any(|it| it.options.qos > 0)
    }

    pub(super) async fn auto_subscribe(&mut self) -> Result<(), SessionError> {
        let (settings, presence) = (self.settings(), self.presence.clone());
        let identity = &presence.mailbox.identity;
        let value = |name: &str| match name {
            "clientid" => identity.name.clone(),
            "username" => identity.username.clone(),
            "host" => identity.peer.map(|peer| peer.ip().to_string()),
            "port" => identity.peer.map(|peer| peer.port().to_string()),
            _ => None,
        };
        for rule in &settings.auto_subscribe.topics {
            // A client that calls itself `#` must not get everyone's messages.
            let Some(text) = rule.filter(|name| value(name).filter(|text| !text.contains(['+', '#']))) else {
                continue;
            };
            match self.subscribe(&text, rule.options().unwrap_or_default()).await {
                Err(SubscribeError::Unavailable) => return Err(SessionError::Unavailable),
                Err(error) => self.warn(&text, &format!("auto_subscribe_failed: {error}")),
                Ok(_) => {}
            }
        }
        Ok(())
    }
}

/// Lets go of what a subscription holds outside its session.
pub(super) async fn give_up(
    manager: &Arc<SessionManager>,
    vhost: &str,
    session: super::SessionId,
    source: &Source,
) -> Result<(), SessionError> {
    match source {
        Source::Exclusive(filter) => exclusive::unlock(manager, vhost, session, filter).await,
        Source::Group { group, filter } => groups::Group::new(vhost, group, filter).leave(manager, session).await,
        Source::Topics(_) | Source::Queue { .. } => Ok(()),
    }
}
