//! [`Streams`]: reading a stream, changing its log, and making and moving its groups.
//!
//! A stream and a group are both queues, so they are declared, changed, inspected and deleted through [`Queues`].

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::queues::Queues;
use super::usage::UsageError;
use crate::catalog::definitions::{DefineError, QueueInfo};
use crate::model::command::{Op, QueueError, Reply};
use crate::model::ids::{MessageId, QueueId};
use crate::model::rights::Right;
use crate::model::spec::{QueueSpec, SpecError, check_queue_name};
use crate::model::stats::{QueueStats, Tally};
use crate::model::stream::{StreamMessage, StreamStart, group_queue_name};
use crate::runtime::log_reader::LogReader;

/// The first group of a queue that became a stream while it had consumers, and no group by name.
pub const UNNAMED_GROUP: &str = "mq:queue";

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StreamInfo {
    pub length: Tally,
    /// The id and offset of the oldest message.
    pub first: Option<(MessageId, u64)>,
    /// The highest id that has been given out.
    pub last_id: MessageId,
    /// How many messages have been added in all, which is the offset of the next.
    pub entries_added: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupInfo {
    /// The highest id that has been delivered, or else the one after which the group was last placed.
    pub last_delivered: MessageId,
    /// The offset of the next message that has never been delivered.
    pub entries_read: u64,
    /// How many messages wait for the group, now or after a back-off.
    pub lag: u64,
    pub stats: QueueStats,
}

/// What deleting a message from a stream does to groups that have not finished with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeleteMode {
    /// Claims on it stay, until they are settled or its body is asked for.
    #[default]
    KeepClaims,
    DropClaims,
    /// It stays in the stream if any group has not.
    IfFinished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deletion {
    Deleted,
    Missing,
    /// A group still needs it.
    Kept,
}

/// Works on streams, with the rights of a [`crate::Broker`] handle.
#[derive(Clone, Copy)]
pub struct Streams<'a>(pub(crate) Queues<'a>);

impl<'a> Streams<'a> {
    fn log(self, stream: QueueId) -> Result<LogReader<'a>, QueueError> {
        self.0.check(Right::Read, stream)?;
        self.reader(stream)
    }

    /// As [`Self::log`], for what changes nothing.
    fn log_to_peek(self, stream: QueueId) -> Result<LogReader<'a>, QueueError> {
        if self.0.access.has_peek_on(&self.0.services.catalog, stream) { self.reader(stream) } else { self.log(stream) }
    }

    fn reader(self, stream: QueueId) -> Result<LogReader<'a>, QueueError> {
        self.0.by_id(stream).filter(|queue| queue.spec.is_stream()).ok_or(QueueError::Gone)?;
        Ok(LogReader(self.0.services, stream))
    }

    /// The first messages with an id of at least `from`. Fewer than `max` may come before the end of the log, but only
    /// there do none.
    pub async fn read(self, stream: QueueId, from: MessageId, max: u32) -> Result<Vec<StreamMessage>, QueueError> {
        let (log, mut after) = (self.log_to_peek(stream)?, from.previous());
        loop {
            let mut page = log.page(after, max.max(1)).await?;
            let (through, has_more) = (page.through, page.has_more());
            page.messages.truncate(max as usize);
            after = page.messages.last().map_or(through, |last| last.id);
            let messages = log.open(page.messages).await?;
            if !messages.is_empty() || !has_more && after == through || max == 0 {
                return Ok(messages);
            }
        }
    }

    /// The id after which a reader begins.
    pub async fn seek(self, stream: QueueId, start: StreamStart) -> Result<MessageId, QueueError> {
        self.log_to_peek(stream)?.seek(start).await
    }

    pub async fn info(self, stream: QueueId) -> Result<StreamInfo, QueueError> {
        self.0.access.check_sight(&self.0.services.catalog, stream)?;
        self.0.by_id(stream).filter(|queue| queue.spec.is_stream()).ok_or(QueueError::Gone)?;
        let page = LogReader(self.0.services, stream).page(MessageId::MIN, 1).await?;
        let (first, bounds) = (page.messages.first().map(|first| (first.id, first.offset)), page.bounds);
        Ok(StreamInfo { length: bounds.length, first, last_id: bounds.last_id, entries_added: bounds.next_offset })
    }

    /// Has the stream give out only ids above this one. `false` if it has given out a higher one: ids never fall.
    pub async fn set_last_id(self, stream: QueueId, id: MessageId) -> Result<bool, QueueError> {
        self.0.check(Right::Write, stream)?;
        Ok(self.0.services.ports.ask(stream, Op::RaiseLastId(id)).await?.count() > 0)
    }

    /// Says what became of each.
    pub async fn delete_messages(
        self,
        stream: QueueId,
        ids: &[MessageId],
        mode: DeleteMode,
    ) -> Result<Vec<Deletion>, QueueError> {
        let (ports, groups) = (&self.log(stream)?.0.ports, self.groups(stream));
        let (mut outcomes, mut doomed) = (vec![Deletion::Missing; ids.len()], Vec::new());
        let mut unfinished = std::collections::BTreeSet::new();
        if mode == DeleteMode::IfFinished {
            for reply in self.ask_each(&groups, || Op::Unfinished(ids.into())).await? {
                unfinished.extend(if let Reply::Ids(ids) = reply { ids } else { Vec::new() });
            }
        }
        // One request each, since a count would not say which were found. They still share commits.
        let asked = ids.iter().map(|id| match unfinished.contains(id) {
            true => ports.ask(stream, Op::Peek { ids: *id..=*id, max: 1, only_ready: false }),
            false => ports.ask(stream, Op::Delete(vec![*id])),
        });
        for ((reply, outcome), id) in try_join_all(asked).await?.into_iter().zip(&mut outcomes).zip(ids) {
            match reply {
                Reply::Messages(found, _) if !found.is_empty() => *outcome = Deletion::Kept,
                Reply::Count(1) => *outcome = Deletion::Deleted,
                _ => {}
            }
            doomed.extend((!unfinished.contains(id)).then_some(*id));
        }
        let delete = if mode == DeleteMode::DropClaims { Op::Delete } else { Op::DeleteReady };
        self.ask_each(&groups, || delete(doomed.clone())).await?;
        Ok(outcomes)
    }

    /// As [`Queues::trim`], with a choice about the groups. Returns how many were deleted.
    pub async fn trim(self, stream: QueueId, keep: u64, below: MessageId, mode: DeleteMode) -> Result<u64, QueueError> {
        let (log, groups) = (self.log(stream)?, self.groups(stream));
        let mut spared_from = MessageId::MAX;
        if mode == DeleteMode::IfFinished {
            // The position is asked first: a message that is taken in between the two is then still counted.
            for reply in self.ask_each(&groups, || Op::Position).await? {
                spared_from =
                    spared_from.min(if let Reply::Position(at) = reply { at.0.after.next() } else { MessageId::MIN });
            }
            let oldest = || Op::Peek { ids: MessageId::MIN..=MessageId::MAX, max: 1, only_ready: false };
            for reply in self.ask_each(&groups, oldest).await? {
                let Reply::Messages(found, _) = reply else { return Err(QueueError::Unavailable) };
                spared_from = spared_from.min(found.first().map_or(MessageId::MAX, |oldest| oldest.id));
            }
        }
        let trimmed = log.0.ports.ask(stream, Op::Trim { keep, below, spared_from }).await?.count();
        if mode == DeleteMode::DropClaims {
            let below = log.page(MessageId::MAX, 0).await?.bounds.first_id;
            self.ask_each(&groups, || Op::Trim { keep: u64::MAX, below, spared_from: MessageId::MAX }).await?;
        }
        Ok(trimmed)
    }

    /// A group that is deleted meanwhile is left out.
    async fn ask_each(self, groups: &[Arc<QueueInfo>], op: impl Fn() -> Op) -> Result<Vec<Reply>, QueueError> {
        let asked = groups.iter().map(|group| self.0.services.ports.ask(group.id, op()));
        futures_util::future::join_all(asked)
            .await
            .into_iter()
            .filter(|reply| !matches!(reply, Err(QueueError::Gone)))
            .collect()
    }

    /// Oldest first.
    pub fn groups(self, stream: QueueId) -> Vec<Arc<QueueInfo>> {
        self.0.services.catalog.read().groups_of(stream).cloned().collect()
    }

    /// By the group's own name.
    pub fn group(self, stream: &QueueInfo, name: &str) -> Option<Arc<QueueInfo>> {
        let queue = self.0.get(&stream.vhost, &group_queue_name(&stream.name, name));
        queue.filter(|queue| queue.spec.group_of() == Some(&stream.name))
    }

    /// The stream and the group's own name, for a queue's name that could be a group's. A stream's name may have `::` in
    /// it too, so the longest is taken.
    pub fn split_group_name<'n>(self, vhost: &str, name: &'n str) -> Option<(Arc<QueueInfo>, &'n str)> {
        let stream = |at| self.0.get(vhost, &name[..at]).filter(|queue| queue.spec.is_stream());
        name.rmatch_indices("::").find_map(|(at, _)| Some((stream(at)?, &name[at + 2..])))
    }

    /// Needs `read` on the stream and `configure` on the group. Fails with [`UsageError::GroupExists`] if it does. The
    /// first group of a stream that [`QueueSpec::keeps_acknowledged`] is what the stream's name means to queue commands.
    pub async fn create_group(
        self,
        stream: &QueueInfo,
        name: &str,
        start: StreamStart,
        spec: QueueSpec,
    ) -> Result<Arc<QueueInfo>, UsageError> {
        let after = self.seek(stream.id, start).await?;
        let (id, group, access) = (stream.id, name.to_owned(), self.0.access.clone());
        let missing = DefineError::NoQueue(stream.name.clone());
        let created = self.0.services.catalog.change(move |draft| {
            let stream = draft.current.queue_by_id(id).ok_or_else(|| missing.clone())?;
            let name = group_queue_name(&stream.name, &group);
            match draft.current.queue(&stream.vhost, &name) {
                Some(queue) if queue.spec.group_of() == Some(&stream.name) => return Ok(None),
                Some(_) => return Err(SpecError::new("name", "is taken by a queue that is no group").into()),
                None => check_queue_name(&name)?,
            }
            let is_first = stream.spec.keeps_acknowledged() && draft.current.first_group_of(stream).is_none();
            let spec = spec.clone().into_group(&stream.name, after, is_first);
            access.check_spec(draft.current, (&stream.vhost, &name), None, &spec)?;
            if is_first {
                let mut spec = stream.spec.clone();
                spec.set_group(Some(&group));
                draft.update_queue(stream, &spec)?;
            }
            let id = draft.add_queue(&stream.vhost, &name, &spec)?;
            Ok(Some(draft.current.queue_info(id, stream.vhost.clone(), name, spec)))
        });
        created.await?.ok_or(UsageError::GroupExists)
    }

    /// Of the messages before its new position, the group keeps those that it has delivered and not finished with. All
    /// after it come again, as new. Needs `read` on the group and on its stream.
    pub async fn move_group(self, group: &QueueInfo, start: StreamStart) -> Result<(), QueueError> {
        self.0.check(Right::Read, group.id)?;
        let (_, stream) = self.0.services.catalog.stream_of_group(group.id).ok_or(QueueError::Gone)?;
        let after = self.log(stream)?.seek(start).await?;
        self.0.services.ports.ask(group.id, Op::Seek(after)).await.map(drop)
    }

    pub async fn group_info(self, group: QueueId) -> Result<GroupInfo, QueueError> {
        let stats = self.0.inspect(group).await?;
        let Reply::Position(position) = self.0.services.ports.ask(group, Op::Position).await? else {
            return Err(QueueError::Unavailable);
        };
        let (last_delivered, entries_read) = (position.0.last_delivered, position.0.entries_read.unwrap_or(0));
        Ok(GroupInfo { last_delivered, entries_read, lag: stats.ready.count + stats.delayed.count, stats })
    }

    /// Turns a queue into a stream in place, which needs `configure` on it. A stream is left as it is.
    ///
    /// Its messages stay. Its consumers, its claims and its rules for them go to its first group, which starts at the
    /// first message. That is the group that the queue has, or else `first_group`, or else [`UNNAMED_GROUP`] if anything
    /// has ever been delivered from the queue or is waiting for it.
    pub async fn convert(self, queue: &QueueInfo, first_group: Option<&str>) -> Result<Arc<QueueInfo>, UsageError> {
        if !queue.spec.is_stream() {
            self.0.check(Right::Configure, queue.id).map_err(DefineError::from)?;
            // First, since a take that is served between the two questions then counts as a delivery.
            let details = self.0.services.ports.ask(queue.id, Op::Details).await?;
            let is_awaited = matches!(details, Reply::Details(details) if details.has_waiting_takes);
            let stats = self.0.inspect(queue.id).await?;
            let is_consumed = is_awaited || stats.consumers > 0 || stats.counters.delivered > 0;
            let wanted = first_group.or(is_consumed.then_some(UNNAMED_GROUP)).map(String::from);
            let (id, missing) = (queue.id, DefineError::NoQueue(queue.name.clone()));
            let converted = self.0.services.catalog.change(move |draft| {
                let queue = draft.current.queue_by_id(id).ok_or_else(|| missing.clone())?;
                if queue.spec.is_stream() { Ok(()) } else { draft.convert_to_stream(queue, wanted.as_deref()) }
            });
            converted.await?;
        }
        Ok(self.0.by_id(queue.id).ok_or(QueueError::Gone)?)
    }
}
