//! The rules for using a queue as a list, or as a stream with a group.
//!
//! Each is checked in the change of definitions that stores its outcome, so of two clients that race, one is refused.

use super::queues::Queues;
use crate::catalog::definitions::{DefineError, QueueInfo};
use crate::model::command::QueueError;
use crate::model::ids::MessageId;
use crate::model::rights::Right;
use crate::model::spec::QueueSpec;
use crate::model::usage::ListEnd;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum UsageError {
    #[error("a list here is first-in, first-out: push at one end and pop at the other")]
    PushedAtOtherEnd,
    #[error("the group exists")]
    GroupExists,
    #[error("a queue has one group, and this one has '{0}'")]
    HasOtherGroup(String),
    #[error("a group gets every entry of its queue, and cannot skip those there now: start it at 0")]
    WouldSkipMessages,
    #[error(transparent)]
    Queue(#[from] QueueError),
    #[error(transparent)]
    Define(#[from] DefineError),
}

impl Queues<'_> {
    /// Makes `end` the end that is pushed to, which can change only while no message is ready. Flush the client first,
    /// so that its own pushes count.
    pub async fn set_push_end(self, queue: &QueueInfo, end: ListEnd) -> Result<(), UsageError> {
        let seen = queue.spec.push_end();
        if seen.is_some_and(|seen| seen != end) && self.inspect(queue.id).await?.ready.count > 0 {
            return Err(UsageError::PushedAtOtherEnd);
        }
        self.edit_usage(queue, Right::Write, move |spec| match spec.push_end() {
            now if now != seen && now != Some(end) => Err(UsageError::PushedAtOtherEnd),
            _ => {
                spec.set_push_end(end);
                Ok(())
            }
        })
        .await
    }

    /// Names the queue's one group, which starts after the message `after`.
    pub async fn create_group(self, queue: &QueueInfo, group: &str, after: MessageId) -> Result<(), UsageError> {
        check_has_no_group(&queue.spec, group)?;
        if !self.peek(queue.id, MessageId::MIN..=after, 1).await?.is_empty() {
            return Err(UsageError::WouldSkipMessages);
        }
        let group = group.to_owned();
        self.edit_usage(queue, Right::Read, move |spec| {
            check_has_no_group(spec, &group).map(|()| spec.set_group(Some(&group)))
        })
        .await
    }

    /// `false` if the queue has no group of this name. The group's claims stay until they are settled.
    pub async fn remove_group(self, queue: &QueueInfo, group: &str) -> Result<bool, UsageError> {
        let group = group.to_owned();
        self.edit_usage(queue, Right::Read, move |spec| {
            let has_it = spec.group() == Some(&group);
            has_it.then(|| spec.set_group(None));
            Ok(has_it)
        })
        .await
    }

    /// Adds a name to [`QueueSpec::listed_consumers`], or takes it out. Returns whether it was there.
    pub async fn list_consumer(self, group: &QueueInfo, name: &str, is_listed: bool) -> Result<bool, UsageError> {
        let name = name.to_owned();
        self.edit_usage(group, Right::Read, move |spec| {
            let was_listed = spec.listed_consumers().any(|other| other == name);
            (was_listed != is_listed).then(|| spec.list_consumer(&name, is_listed));
            Ok(was_listed)
        })
        .await
    }

    /// Changes a queue's spec for someone who has only the right to the use in question.
    async fn edit_usage<T: Send + 'static>(
        self,
        queue: &QueueInfo,
        right: Right,
        edit: impl Fn(&mut QueueSpec) -> Result<T, UsageError> + Send + Sync + 'static,
    ) -> Result<T, UsageError> {
        self.check(right, queue.id).map_err(DefineError::from)?;
        let (id, missing) = (queue.id, DefineError::NoQueue(queue.name.clone()));
        let changed = self.services.catalog.change_queues(move |draft| {
            let queue = draft.current.queue_by_id(id).ok_or_else(|| missing.clone())?;
            let mut spec = queue.spec.clone();
            let outcome = edit(&mut spec);
            draft.update_queue(queue, &spec).map(|()| outcome)
        });
        changed.await?
    }
}

fn check_has_no_group(spec: &QueueSpec, wanted: &str) -> Result<(), UsageError> {
    match spec.group() {
        Some(group) if group == wanted => Err(UsageError::GroupExists),
        Some(other) => Err(UsageError::HasOtherGroup(other.into())),
        None => Ok(()),
    }
}
