//! Whether a subscription may be made: by the settings, the user's rights and what it names.

use super::source::{Source, is_plain_queue_name};
use super::subscribing::SubscribeError;
use super::{Session, streams};
use crate::catalog::definitions::Definitions;
use crate::model::rights::{Denied, Right};
use crate::model::rules::is_dead_letter_queue_name;
use crate::model::settings::{AutoSubscription, MqttSettings, Settings};

impl Session {
    pub(super) fn admit(&self, text: &str, settings: &Settings) -> Result<Source, SubscribeError> {
        let has_streams = self.manager.definitions().extended_settings().streams.enable;
        let source = Source::parse(text, settings, has_streams)?;
        self.check_source(&source)?;
        let is_stream = streams::is_stream(text, &source);
        let mqtt = &settings.mqtt;
        match &source {
            _ if mqtt.max_subscriptions.0.is_some_and(|max| self.subscriptions.len() >= max as usize) => {
                Err(SubscribeError::TooMany)
            }
            _ if let Err(error) = check_is_on(text, &source, mqtt) => Err(error),
            Source::Queue { name, .. } if let Some(queue) = self.manager.queues().get(self.presence.vhost(), name) => {
                streams::check_prefix(&queue, is_stream).map(|()| source)
            }
            Source::Queue { name, filter } => {
                if let Some(spec) = filter.as_ref().and_then(|filter| self.auto_created(filter, is_stream)) {
                    let (access, definitions) = (&self.client.mailbox().access, self.manager.definitions());
                    access.check_spec(&definitions, (self.presence.vhost(), name), None, &spec)?;
                }
                check_new_name(text, name, filter.is_some()).map(|()| source)
            }
            _ => Ok(source),
        }
    }

    pub(super) fn check_source(&self, source: &Source) -> Result<(), Denied> {
        let (access, vhost) = (&self.client.mailbox().access, self.presence.vhost());
        match source {
            Source::Queue { name, .. } => access.check_queue_name(Right::Read, vhost, name.as_bytes()),
            Source::Topics(filter) | Source::Exclusive(filter) => access.check_own_filter(vhost, filter),
            Source::Group { filter, .. } => access.check_filter(vhost, filter),
        }
    }
}

/// Refuses a kind of subscription that the settings have turned off.
fn check_is_on(text: &str, source: &Source, mqtt: &MqttSettings) -> Result<(), SubscribeError> {
    match source {
        _ if !mqtt.wildcard_subscription && text.contains(['+', '#']) => Err(SubscribeError::WildcardsOff),
        Source::Group { .. } if !mqtt.shared_subscription => Err(SubscribeError::GroupsOff),
        Source::Exclusive(_) if !mqtt.exclusive_subscription => {
            Err(SubscribeError::Invalid("exclusive subscriptions are off (mqtt.exclusive_subscription)"))
        }
        _ => Ok(()),
    }
}

/// For a subscription to a queue that does not exist.
fn check_new_name(text: &str, name: &str, has_filter: bool) -> Result<(), SubscribeError> {
    // Escapes, or the suffix of a dead-letter queue, show that the client means a queue which something else will make.
    let is_expected = !has_filter && (text.contains('%') || is_dead_letter_queue_name(name));
    let problem = "a new queue's name may only hold letters, digits, `_`, `-` and `.`";
    (is_plain_queue_name(name) || is_expected).then_some(()).ok_or(SubscribeError::Invalid(problem))
}

impl AutoSubscription {
    /// Why the rule can give no client anything under these definitions.
    pub fn problem(&self, definitions: &Definitions) -> Option<String> {
        let (text, settings) = (self.filter(|_| Some("x".into()))?, definitions.settings());
        let checked =
            Source::parse(&text, settings, definitions.extended_settings().streams.enable).and_then(|source| {
                check_is_on(&text, &source, &settings.mqtt)?;
                match &source {
                    Source::Queue { name, filter }
                        if !definitions.vhosts().any(|it| definitions.queue(it, name).is_some()) =>
                    {
                        check_new_name(&text, name, filter.is_some())
                    }
                    _ if settings.delayed.enable && source.filter().is_some_and(|it| it.starts_with("$delayed/")) => {
                        Err(SubscribeError::Invalid("a delayed message arrives under its topic, without $delayed/"))
                    }
                    _ => Ok(()),
                }
            });
        checked.err().map(|error| error.to_string())
    }
}
