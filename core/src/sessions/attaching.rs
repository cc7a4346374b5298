//! Attaching a session to queues: its groups', and those that it names, which may have to be made or awaited.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::source::{Source, is_plain_queue_name};
use super::subscriptions::SubscriptionState;
use super::{Session, groups, streams};
use crate::admin::queues::Queues;
use crate::catalog::definitions::QueueInfo;
use crate::client::ConsumeOptions;
use crate::model::command::QueueError;
use crate::model::ids::ConsumerId;
use crate::model::stream::StreamStart;
use crate::model::throttle::Throttle;

/// For an internal queue, which is only ever out of reach for a moment.
const SOON: Duration = Duration::from_millis(100);

static LOGS: [Throttle; 4] = [const { Throttle::new() }; 4];

impl Session {
    /// Logs a line of the kind that `event` starts with, unless there has just been one.
    pub(super) fn warn(&self, subscription: &str, event: &str) {
        let kinds = ["mq_queue_missing", "mq_filter_differs", "mq_auto_create_failed"];
        let kind = kinds.iter().position(|kind| event.starts_with(kind)).unwrap_or(kinds.len());
        if let Some(held_back) = LOGS[kind].allow(self.manager.now()) {
            tracing::warn!(client = ?self.client_id(), ?subscription, held_back, "{event}");
        }
    }

    pub(super) async fn attach_waiting(&mut self) {
        let waiting = self.subscriptions.iter().filter(|(_, it)| it.pattern.is_none() && it.consumer.is_none());
        for key in waiting.map(|(key, _)| key).collect::<Vec<_>>() {
            self.attach(key).await;
        }
    }

    /// Gives a subscription to a group or a queue its consumer, or has that tried again later.
    pub(super) async fn attach(&mut self, key: u64) {
        let Some(subscription) = self.subscriptions.get(key) else { return };
        let (text, source, start) = (subscription.text.clone(), subscription.source.clone(), subscription.start);
        let (mut consumer, mut state) = (subscription.consumer, SubscriptionState::Active);
        let window = (subscription.options.qos > 0).then_some(self.in_flight.window);
        let options = ConsumeOptions { window, ..ConsumeOptions::default() };
        match &source {
            Source::Group { group, filter } if consumer.is_none() => {
                consumer = self.attach_to_group(group, filter, options).await;
                if consumer.is_none() {
                    self.retry_after(SOON);
                }
            }
            Source::Queue { name, filter } => {
                // All that a stream which is made from now on will hold is new to the subscriber.
                let is_missing = self.manager.queues().get(self.presence.vhost(), name).is_none();
                let start = start.map(|it| if is_missing && it == StreamStart::Next { StreamStart::First } else { it });
                start.inspect(|start| self.subscriptions.set_start(key, *start));
                let queue = self.find_queue(key, &text, name, filter.as_deref(), start.is_some()).await;
                let queue = queue.filter(|queue| streams::check_prefix(queue, start.is_some()).is_ok());
                if let Some(queue) = queue.as_ref().filter(|_| consumer.is_none()) {
                    consumer = match start {
                        Some(start) => self.client.read_stream(queue.id, start, None, options).await.ok(),
                        None => {
                            self.client.consume(self.manager.queues().as_queue(queue.clone()).id, options).await.ok()
                        }
                    };
                }
                if consumer.is_none() {
                    self.warn(
                        &text,
                        "mq_queue_missing: a subscription waits for a queue that is missing or in exclusive use",
                    );
                    self.retry_after(Duration::from_millis(self.settings().mq.find_queue_retry_interval.ms()));
                } else if filter.is_some() && queue.is_some_and(|queue| queue.spec.topic_filter != *filter) {
                    self.warn(&text, "mq_filter_differs: the queue keeps its own topic filter");
                    state = SubscriptionState::FilterDiffers;
                }
            }
            _ => {}
        }
        self.subscriptions.set_consumer(key, consumer);
        self.subscriptions
            .join_members(key, |consumer| groups::LiveMember::new(&self.manager, &self.client, consumer, key));
        self.presence.set_state(&text, consumer.map_or(SubscriptionState::Waiting, |_| state));
    }

    async fn attach_to_group(&mut self, group: &str, filter: &str, options: ConsumeOptions) -> Option<ConsumerId> {
        let group = groups::Group::new(self.presence.vhost(), group, filter);
        // The last member to leave takes the queue with it, and may be doing so now.
        for _ in 0..10 {
            match self.client.consume(group.declare(&self.manager).await.ok()?, options).await {
                Err(QueueError::Gone) => tokio::time::sleep(SOON / 10).await,
                outcome => return outcome.ok(),
            }
        }
        None
    }

    async fn find_queue(
        &mut self,
        key: u64,
        text: &str,
        name: &str,
        filter: Option<&str>,
        is_stream: bool,
    ) -> Option<Arc<QueueInfo>> {
        let vhost = self.presence.vhost();
        let has_failed = self.subscriptions.get(key).is_some_and(|it| it.awaits_creation);
        self.subscriptions.set_awaits_creation(key, false);
        if let Some(queue) = self.manager.queues().get(vhost, name) {
            return Some(queue).filter(|queue| !queue.is_locked_against(None));
        }
        // A queue that is deleted under its subscribers stays deleted.
        let is_first_try = self.presence.state_of(text) != Some(SubscriptionState::Waiting);
        let filter = filter.filter(|_| (is_first_try || has_failed) && is_plain_queue_name(name))?;
        let as_user = Queues::new(self.manager.services(), &self.client.mailbox().access);
        match as_user.declare(vhost, name, self.auto_created(filter, is_stream)?).await {
            Ok(declared) => {
                if declared.created && is_stream {
                    tracing::info!(stream = name, ?filter, "stream_created: a subscription made a stream");
                } else if declared.created {
                    let shared = format!("$share/{text}");
                    let last_value = declared.queue.spec.last_value.is_some();
                    tracing::info!(
                        queue = name,
                        ?filter,
                        last_value,
                        "mq_queue_created: a subscription made a queue; for a shared subscription without one, use {shared:?}"
                    );
                }
                Some(declared.queue)
            }
            Err(error) => {
                self.subscriptions.set_awaits_creation(key, true);
                self.warn(text, &format!("mq_auto_create_failed: {error}"));
                None
            }
        }
    }

    /// Its queue has been deleted.
    pub(super) fn consumer_ended(&mut self, consumer: ConsumerId) {
        if let Some((key, subscription)) = self.subscriptions.of_consumer(consumer) {
            self.presence.set_state(&subscription.text, SubscriptionState::Waiting);
            self.subscriptions.set_consumer(key, None);
            self.subscriptions.set_start(key, StreamStart::First);
            self.retry_is_due = true;
        }
    }

    fn retry_after(&mut self, pause: Duration) {
        let due = Instant::now() + pause.min(Duration::from_secs(u32::MAX.into()));
        if self.retry.as_ref().is_none_or(|retry| retry.deadline() > due) {
            self.retry = Some(Box::pin(sleep_until(due)));
        }
    }
}
