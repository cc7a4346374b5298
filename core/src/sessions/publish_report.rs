//! [`PublishReport`]: all that one publish did, for a person who sends a message to see what happens.

use std::sync::Arc;

use futures_util::future::join_all;

use super::SessionError;
use super::publisher::Publisher;
use super::publishing::Outcome;
use crate::catalog::definitions::QueueInfo;
use crate::model::command::{Objection, Op, Reply};
use crate::model::marks::due_time;
use crate::model::message::Message;
use crate::model::stats::{Counters, Reason, Removal};

/// The counters of this many of a message's queues are compared.
const WATCHED_MAX: usize = 16;

#[derive(Debug)]
#[non_exhaustive]
pub struct PublishReport {
    pub outcome: Outcome,
    /// How many queues and stored sessions confirmed it.
    pub stored: u32,
    /// Those of another node count as one.
    pub subscribers: u32,
    /// Why some queue did not take it, even if others did.
    pub objection: Option<Objection>,
    /// Whether its headers make it wait in its queues.
    pub is_delayed: bool,
    /// The queues that removed a message because of it, this one or another, each with the reason's name. A queue is
    /// left out if the sender may not see it, or if other messages arrived there at the same moment.
    pub removals: Vec<(String, &'static str)>,
}

impl Publisher {
    /// As [`Self::publish`]. It also asks the message's queues for their counts, before and after.
    pub async fn publish_and_report(
        &mut self,
        message: Message,
        delay_s: Option<u32>,
    ) -> Result<PublishReport, SessionError> {
        let (parts, vhost) = (message.parts(), self.client.identity().vhost.clone());
        let mut queues = self.manager.definitions().route_now(&vhost, &parts, &[]).queues;
        queues.retain(|it| {
            delay_s.is_none() && !it.spec.internal && self.client.mailbox().access.may_see(&vhost, it.name.as_bytes())
        });
        queues.truncate(WATCHED_MAX);
        let before = self.counters_of(&queues).await;
        self.last_confirmation = None;
        let outcome = self.publish(vec![(message.clone(), delay_s)]).await?.remove(0);
        let (after, confirmation) = (self.counters_of(&queues).await, self.last_confirmation);

        let mut removals = Vec::new();
        for ((queue, before), after) in queues.iter().zip(before).zip(after) {
            let Some((before, after)) = before.zip(after).filter(|(before, after)| after.arrived == before.arrived + 1)
            else {
                continue;
            };
            let on_arrival = [Reason::NoKey, Reason::Refused, Reason::Superseded, Reason::MaxLength].map(Removal::For);
            let risen = on_arrival.into_iter().chain([Removal::Duplicate]).filter(|it| after.of(*it) > before.of(*it));
            removals.extend(risen.map(|removal| (queue.name.clone(), removal.name())));
        }
        let now = self.manager.now();
        Ok(PublishReport {
            outcome,
            stored: confirmation.map_or(0, |it| it.stored),
            subscribers: confirmation.map_or(0, |it| it.subscribers),
            objection: confirmation.and_then(|it| it.objection().or_else(|| self.objection_to(&message))),
            is_delayed: due_time(&parts, || now).is_ok_and(|due| due.is_some_and(|due| due.at > now)),
            removals,
        })
    }

    fn counters_of<'a>(&self, queues: &'a [Arc<QueueInfo>]) -> impl Future<Output = Vec<Option<Counters>>> + use<'a> {
        let ports = self.manager.services().ports.clone();
        async move {
            let replies = join_all(queues.iter().map(|queue| ports.ask(queue.id, Op::Inspect { as_use: false }))).await;
            replies.into_iter().map(|reply| Some(reply.and_then(Reply::stats).ok()?.counters)).collect()
        }
    }
}
