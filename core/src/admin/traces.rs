//! [`Traces`]: following messages through all nodes, and the sample of those that were lost.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::catalog::access::Access;
use crate::catalog::definitions::Definitions;
use crate::model::message::{Address, TOPIC_EXCHANGE};
use crate::model::rights::{Denied, Role};
use crate::model::trace::{TraceEvent, TraceFilter, TracePage};
use crate::runtime::services::Services;
use crate::store::layout;

const CALL: &str = "trace";

#[derive(Serialize, Deserialize)]
enum Question {
    Follow(u64, TraceFilter),
    Losses(TraceFilter),
}

/// It is for viewers, since it names other users' connections. Bodies need a permission besides.
#[derive(Clone, Copy)]
pub struct Traces<'a> {
    pub(super) services: &'a Services,
    pub(super) access: &'a Access,
}

impl<'a> Traces<'a> {
    pub(crate) fn new(services: &'a Services, access: &'a Access) -> Self {
        Self { services, access }
    }

    /// An id for [`Self::follow`], which nobody else can guess.
    pub fn new_id(self) -> u64 {
        self.services.local.secret_number()
    }

    /// Starts or renews a trace on every node, and takes what it has seen since the last call. It consumes nothing, and
    /// ends when it has not been asked for ten seconds.
    pub async fn follow(self, id: u64, filter: TraceFilter) -> Result<TracePage, Denied> {
        let vhost = filter.vhost.clone();
        let mut page = self.ask(&Question::Follow(id, filter)).await?;
        let definitions = self.services.catalog.snapshot();
        for event in &mut page.events {
            if !self.may_read(&definitions, &vhost, event) {
                event.message.iter_mut().for_each(|message| message.body = None);
            }
        }
        Ok(page)
    }

    /// The latest unrouted, refused and dropped messages that the nodes have kept.
    pub async fn losses(self, filter: TraceFilter) -> Result<TracePage, Denied> {
        self.ask(&Question::Losses(filter)).await
    }

    async fn ask(self, question: &Question) -> Result<TracePage, Denied> {
        self.access.check_role(Role::Viewer)?;
        let mut all = TracePage { silent_nodes: self.services.catalog.members(), ..TracePage::default() };
        for (node, page) in self.services.calls.ask_all::<TracePage>(CALL, question).await {
            all.silent_nodes.retain(|silent| *silent != node);
            all.events.extend(page.events);
            all.missed += page.missed;
        }
        all.events.sort_by_key(|event| event.time);
        Ok(all)
    }

    /// Whether the holder could have seen the message anyway, by looking into a queue or by subscribing.
    fn may_read(self, definitions: &Definitions, vhost: &str, event: &TraceEvent) -> bool {
        let on_topic = event.message.as_ref().filter(|message| message.exchange == TOPIC_EXCHANGE);
        let topic = on_topic.map(|it| Address::Exchange { exchange: TOPIC_EXCHANGE, key: &it.key, also: Vec::new() });
        let queues = event.queues.iter().filter_map(|name| definitions.queue(vhost, name));
        self.access.may_read_message(vhost, queues.map(AsRef::as_ref), topic.map(|it| it.topic()).as_deref())
    }
}

/// Has this node answer the questions of all.
pub(crate) fn serve(services: &Arc<Services>) {
    let tracer = services.tracer.clone();
    services.calls.serve(CALL, move |question| {
        let page = postcard::from_bytes(&question).ok().and_then(|question| match question {
            Question::Follow(id, filter) => tracer.take(id, filter),
            Question::Losses(filter) => Some(TracePage { events: tracer.losses(&filter), ..TracePage::default() }),
        });
        std::future::ready(page.map(|page| layout::encode(&page)))
    });
    super::explain::serve(services);
}
