//! Which groups each stream has, and the changes that concern both.

use std::sync::Arc;

use super::draft::{DefineError, Draft};
use super::{Change, Definition, Definitions, QueueInfo};
use crate::model::ids::{MessageId, QueueId};
use crate::model::options::ExtendedRules;
use crate::model::spec::{QueueSpec, SpecError, check_queue_name};
use crate::model::stream::{STREAM_GROUPS_MAX, group_name_in, group_queue_name};

impl QueueInfo {
    /// The group's own name, if the queue is a group.
    pub fn group_name(&self) -> Option<&str> {
        group_name_in(&self.name, self.spec.group_of()?).ok()
    }

    /// The name by which its users have known it. For a stream's first group, that is the stream's.
    pub fn familiar_name(&self) -> &str {
        self.spec.familiar_name(&self.name)
    }
}

impl Definitions {
    pub fn extended_rules(&self, queue: QueueId) -> &Arc<ExtendedRules> {
        self.extended_rules.get(&queue).unwrap_or(ExtendedRules::plain())
    }

    /// Oldest first.
    pub fn groups_of(&self, stream: QueueId) -> impl Iterator<Item = &Arc<QueueInfo>> {
        self.groups
            .range((stream, QueueId(0))..=(stream, QueueId(u64::MAX)))
            .filter_map(|(_, group)| self.queues.get(group))
    }

    /// The stream, if the queue is a group.
    pub fn stream_of(&self, group: &QueueInfo) -> Option<&Arc<QueueInfo>> {
        self.queue(&group.vhost, group.spec.group_of()?).filter(|stream| stream.spec.is_stream())
    }

    /// What a stream's name means to queue commands.
    pub fn first_group_of(&self, stream: &QueueInfo) -> Option<&Arc<QueueInfo>> {
        let name = group_queue_name(&stream.name, stream.spec.group().filter(|_| stream.spec.is_stream())?);
        self.queue(&stream.vhost, &name).filter(|group| group.spec.is_first_group())
    }
}

impl Draft<'_> {
    /// For a queue that is about to be added.
    pub(super) fn check_new_stream_or_group(&self, vhost: &str, name: &str, spec: &QueueSpec) -> Result<(), SpecError> {
        if spec.is_stream() {
            self.check_has_room_for_stream()?;
        }
        let Some(stream) = spec.group_of() else { return Ok(()) };
        let group = group_name_in(name, stream)?;
        let stream = self.current.queue(vhost, stream).filter(|stream| stream.spec.is_stream());
        let stream = stream.ok_or_else(|| SpecError::new("name", "does not begin with the name of a stream"))?;
        let drafted = self.changes.iter().find_map(|change| match change {
            Change::Put(Definition::Queue(record)) if record.id == stream.id => Some(&record.spec),
            _ => None,
        });
        let stream_spec = drafted.unwrap_or(&stream.spec);
        if spec.is_first_group() && !(stream_spec.keeps_acknowledged() && stream_spec.group() == Some(group)) {
            return Err(SpecError::new("x-first-group", "is only for the group that its stream names"));
        }
        if self.current.groups_of(stream.id).count() + self.queues_added() as usize >= STREAM_GROUPS_MAX {
            return Err(SpecError::new("name", format!("the stream has its limit of {STREAM_GROUPS_MAX} groups")));
        }
        Ok(())
    }

    fn check_has_room_for_stream(&self) -> Result<(), SpecError> {
        match self.current.extended.streams.max_stream_count.0 {
            Some(most) if self.current.stream_count + self.queues_added() >= most.into() => {
                Err(SpecError::new("streams", format!("the limit of {most} is reached (streams.max_stream_count)")))
            }
            _ => Ok(()),
        }
    }

    /// `first_group` only counts if the queue has no group.
    pub(crate) fn convert_to_stream(
        &mut self,
        queue: &QueueInfo,
        first_group: Option<&str>,
    ) -> Result<(), DefineError> {
        self.check_has_room_for_stream()?;
        let group = queue.spec.group().or(first_group);
        let mut spec = queue.spec.clone().keeping_acknowledged();
        spec.set_group(group);
        spec.check()?;
        self.put_queue(queue, &spec);
        let Some(name) = group.map(|group| group_queue_name(&queue.name, group)) else { return Ok(()) };
        check_queue_name(&name)?;
        group_name_in(&name, &queue.name)?;
        if self.current.queue(&queue.vhost, &name).is_some() {
            return Err(SpecError::new("name", format!("'{name}' is taken by a queue that is no group")).into());
        }
        let spec = queue.spec.for_its_first_group().into_group(&queue.name, MessageId::MIN, true);
        // Its consumers have nowhere else to go.
        self.add_queue_past_limit(&queue.vhost, &name, &spec).map(drop)
    }
}
