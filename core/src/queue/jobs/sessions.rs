//! The jobs for a caller that starts a new session, or leaves the cluster.

use crate::model::command::{ConsumerState, Settlement};
use crate::model::ids::NodeId;
use crate::queue::backlog::{LogCursor, MessageState};
use crate::queue::blocked::Step;
use crate::queue::callers::CallerSession;
use crate::queue::rules::{dispatch, lifetime, settlement};
use crate::queue::state::QueueState;

/// Starts a session. Until its [`ResumeJob`], the node has no consumers, and it is unknown which of them holds what.
pub(super) fn suspend(queue: &mut QueueState, node: NodeId) {
    queue.consumers.remove_all_on(node);
    queue.backlog.forget_consumers_on(node);
}

/// Restores a node's consumers from what the node says that they hold, and takes back whatever else the node had.
#[derive(Default)]
pub(super) struct ResumeJob {
    /// How many of the messages that the node has listed are matched with their consumers.
    matched: usize,
    unlisted: LogCursor,
}

impl ResumeJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, session: CallerSession, consumers: &[ConsumerState]) -> Step {
        // The node has yet to hear that the queue has become a stream, and then takes its consumers to the first group.
        if queue.extended.is_stream {
            return Ok(());
        }
        let node = session.node;
        let listed = consumers.iter().flat_map(|consumer| consumer.held.iter().map(|id| (consumer.id, *id)));
        for (consumer, id) in listed.skip(self.matched) {
            if let Some(at) = queue.backlog.find(id)? {
                match queue.backlog.message(at).state() {
                    MessageState::Held(by, None) if *by == node => queue.backlog.set_consumer(at, Some(consumer)),
                    // The last owner sent the message, and died before it committed that.
                    state if state.is_waiting() => {
                        let holder = MessageState::Held(node, Some(consumer));
                        dispatch::hand_out(queue, queue.commits.reserve(at)?, holder);
                    }
                    _ => {}
                }
            }
            self.matched += 1;
        }
        while let Some(at) = queue.backlog.next_held_by(node, &mut self.unlisted) {
            if *queue.backlog.message(at).state() == MessageState::Held(node, None) {
                settlement::end_delivery(queue, at, Settlement::Unsent)?;
            }
            self.unlisted.step();
        }
        for state in consumers {
            if let Some(rules) = state.rules {
                let holder = MessageState::Held(node, Some(state.id));
                let found = state.held.iter().filter_map(|id| queue.backlog.find_in_memory(*id));
                let in_flight = found.filter(|at| *queue.backlog.message(*at).state() == holder).count();
                queue.consumers.attach(session, state.id, rules, in_flight as u32);
            }
            queue.consumers.give_credit((node, state.id), state.credit);
        }
        lifetime::note_consumers_on(queue, node);
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct NodeLeftJob {
    held: LogCursor,
}

impl NodeLeftJob {
    pub(super) fn run(&mut self, queue: &mut QueueState, node: NodeId) -> Step {
        queue.consumers.remove_all_on(node);
        while let Some(at) = queue.backlog.next_held_by(node, &mut self.held) {
            settlement::end_delivery(queue, at, Settlement::Retry)?;
            self.held.step();
        }
        lifetime::note_consumers_on(queue, node);
        queue.callers.remove(node, &mut queue.commits)
    }
}
