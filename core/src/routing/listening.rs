//! Whether a topic has any receiver, for messages that are not worth making without one.

use super::session_routes::SessionRoutes;
use super::subscribers::Subscribers;
use crate::catalog::Catalog;
use crate::model::message::{Address, Parts, Protocol};

/// Whether a queue, a subscriber or a persistent session may take a message without headers on this topic.
pub(crate) fn has_listener(
    (catalog, subscribers, sessions): (&Catalog, &Subscribers, &SessionRoutes),
    vhost: &str,
    topic: &[u8],
) -> bool {
    let parts = Parts::new(Protocol::Http, Address::Topic(topic), "", b"");
    let matches = catalog.read().route(vhost, &parts, &[]);
    !matches.queues.is_empty()
        || matches.depends_on_headers
        || !subscribers.audience(vhost, topic, None).is_empty()
        || !sessions.find(vhost, &matches.topics).is_empty()
}
