//! What a [`Draft`] touches: whether it can share a commit with another, and whether it has to survive a crash.

use foldhash::HashMap;

use super::draft::Draft;
use super::records::{Binding, Change, Definition, Target};
use crate::model::spec::QueueSpec;

/// Queues and exchanges by virtual host, each with whether it is changed. One that only gains bindings is not.
#[derive(Default)]
pub(crate) struct Footprint(HashMap<(String, Target), bool>);

impl Footprint {
    fn add(&mut self, vhost: &str, target: Target, is_changed: bool) {
        *self.0.entry((vhost.into(), target)).or_default() |= is_changed;
    }

    /// `false`, and adds nothing, if either changes something that the other touches.
    pub(crate) fn try_add(&mut self, other: &Self) -> bool {
        let clashes = other.0.iter().any(|(end, theirs)| self.0.get(end).is_some_and(|ours| *ours || *theirs));
        if !clashes {
            self.0.extend(other.0.iter().map(|(end, is_changed)| (end.clone(), *is_changed)));
        }
        !clashes
    }
}

impl QueueSpec {
    /// Whether a node that runs alone removes the queue when it starts.
    pub(super) fn ends_with_its_node(&self) -> bool {
        !self.durable || self.exclusive_to.is_some()
    }
}

impl Draft<'_> {
    /// `None` if the draft does more than change queues and their bindings, or has not had room for all that it removes.
    pub(crate) fn footprint(&self) -> Option<Footprint> {
        if self.waits_for_leftovers || self.removals.is_spent() || !self.batch.guards.is_empty() {
            return None;
        }
        let mut footprint = Footprint::default();
        for change in &self.changes {
            let (Change::Put(definition) | Change::Remove(definition)) = change;
            match definition {
                Definition::Queue(queue) => {
                    footprint.add(&queue.vhost, Target::Queue(queue.name.clone()), true);
                    // A group depends on its stream, and streams on how many there are.
                    if matches!(change, Change::Put(_)) && (queue.spec.is_stream() || queue.spec.group_of().is_some()) {
                        return None;
                    }
                    // A virtual host with a limit gains one queue at a time. The default exchange stands for it.
                    if matches!(change, Change::Put(_)) && self.current.room_in_vhost(&queue.vhost) < u64::MAX {
                        footprint.add(&queue.vhost, Target::Exchange(String::new()), true);
                    }
                }
                Definition::Binding(Binding { vhost, source, target: target @ Target::Queue(_), .. }) => {
                    let is_removal = matches!(change, Change::Remove(_));
                    footprint.add(vhost, target.clone(), is_removal);
                    // Whether it goes depends on how many bindings it has left.
                    if self.current.exchange(vhost, source).is_some_and(|source| source.auto_delete) {
                        footprint.add(vhost, Target::Exchange(source.clone()), is_removal);
                    }
                }
                _ => return None,
            }
        }
        Some(footprint)
    }

    /// Whether a node that runs alone would start with the same definitions if this draft were lost.
    pub(crate) fn is_transient(&self) -> bool {
        let current = self.current;
        let is_transient = |vhost: &str, end: &Target| match end {
            // One that is not there yet is added by this draft, and is judged as that change.
            Target::Queue(name) => current.queue(vhost, name).is_none_or(|queue| queue.spec.ends_with_its_node()),
            Target::Exchange(name) => current.exchange(vhost, name).is_some_and(|exchange| !exchange.durable),
        };
        let was_transient = |id| current.queue_by_id(id).is_none_or(|queue| queue.spec.ends_with_its_node());
        self.changes.iter().all(|change| match change {
            Change::Put(Definition::Queue(queue)) => queue.spec.ends_with_its_node() && was_transient(queue.id),
            Change::Remove(Definition::Queue(queue)) => was_transient(queue.id),
            Change::Put(Definition::Exchange(exchange)) | Change::Remove(Definition::Exchange(exchange)) => {
                !exchange.durable
            }
            Change::Put(Definition::Binding(binding)) | Change::Remove(Definition::Binding(binding)) => {
                is_transient(&binding.vhost, &binding.target)
                    || is_transient(&binding.vhost, &Target::Exchange(binding.source.clone()))
            }
            _ => false,
        })
    }
}
