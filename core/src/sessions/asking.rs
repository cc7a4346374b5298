//! Getting an authoriser's answers ahead of a session's checks.

use super::Session;
use super::manager::SessionManager;
use crate::model::message::Message;
use crate::routing::mailbox::Mailbox;

pub(super) async fn prepare_to_publish(manager: &SessionManager, sender: &Mailbox, message: &Message) {
    let Mailbox { access, identity, .. } = sender;
    access.prepare(|| access.check_send(&manager.definitions(), &identity.vhost, &message.parts(), &[])).await;
}

impl Session {
    /// As `Access::prepare`, for a check that needs the session.
    pub(super) async fn prepare<T, E>(&mut self, check: impl Fn(&Self) -> Result<T, E>) {
        let (mailbox, mut rounds) = (self.client.mailbox().clone(), 0);
        while mailbox.access.rehearse(|| check(self)) && mailbox.access.ask_authorizer(&mut rounds).await {}
    }
}
