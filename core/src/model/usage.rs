//! How a queue is used as a list or as a stream with a group, which its first users settle.
//!
//! This is stored among the queue's arguments, so it is exported and imported with them.

use serde_json::Value;

use super::spec::QueueSpec;

pub(super) const PUSH_END: &str = "x-list-push-end";
const MADE_AS_LIST: &str = "x-list";
const CONSUMERS: &str = "x-group-consumers";
/// Pods that each make a consumer and never delete it would fill any list, so the oldest make way.
const CONSUMERS_MAX: usize = 100;
const GROUP: &str = "x-stream-group";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ListEnd {
    Left,
    Right,
}

impl ListEnd {
    fn name(self) -> &'static str {
        match self {
            Self::Left => "left",
            Self::Right => "right",
        }
    }
}

impl QueueSpec {
    /// For a queue that a push to a list makes.
    pub fn list(push_end: ListEnd) -> Self {
        let mut spec = Self::default();
        spec.arguments.insert(MADE_AS_LIST.into(), true.into());
        spec.set_push_end(push_end);
        spec
    }

    pub fn was_made_as_list(&self) -> bool {
        self.arguments.contains_key(MADE_AS_LIST)
    }

    /// The end of the list at which the newest messages are, once anything has been pushed.
    pub fn push_end(&self) -> Option<ListEnd> {
        let stored = self.arguments.get(PUSH_END)?;
        [ListEnd::Left, ListEnd::Right].into_iter().find(|end| stored == end.name())
    }

    /// The name of the one group that reads the queue as a stream. Once the queue has become a stream, that is its
    /// first group.
    pub fn group(&self) -> Option<&str> {
        self.arguments.get(GROUP)?.as_str()
    }

    /// The consumers that were made by name. Any other exists only while it has claims.
    pub fn listed_consumers(&self) -> impl Iterator<Item = &str> {
        self.arguments.get(CONSUMERS).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
    }

    pub(crate) fn list_consumer(&mut self, name: &str, is_listed: bool) {
        let others = self.listed_consumers().filter(|other| *other != name);
        let mut names: Vec<Value> = others.chain(is_listed.then_some(name)).map(Value::from).collect();
        names.drain(..names.len().saturating_sub(CONSUMERS_MAX));
        self.arguments.remove(CONSUMERS);
        self.arguments.extend((!names.is_empty()).then(|| (CONSUMERS.into(), names.into())));
    }

    pub(crate) fn set_push_end(&mut self, end: ListEnd) {
        self.arguments.insert(PUSH_END.into(), end.name().into());
    }

    pub(crate) fn set_group(&mut self, group: Option<&str>) {
        match group {
            Some(group) => self.arguments.insert(GROUP.into(), Value::from(group)),
            None => self.arguments.remove(GROUP),
        };
    }
}
