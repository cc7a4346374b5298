//! [`Publisher`]: publishing for HTTP, wills and delayed messages, which have no session.

use std::sync::Arc;

use super::asking::prepare_to_publish;
use super::manager::SessionManager;
use super::publishing::{Outcome, Publishing};
use super::receiving::SessionEvent;
use super::{SessionError, retained};
use crate::catalog::access::Access;
use crate::client::{Client, Confirmation, Event};
use crate::model::command::{Objection, Refusal};
use crate::model::entry::History;
use crate::model::identity::Identity;
use crate::model::message::Message;
use crate::txn::transaction::{Transaction, TransactionError};

/// Publishes as a session does, for a sender that has none.
pub struct Publisher {
    pub(super) manager: Arc<SessionManager>,
    pub(super) client: Client,
    /// That of the last message that was routed.
    pub(super) last_confirmation: Option<Confirmation>,
}

impl Publisher {
    pub(crate) fn acting_as(manager: &Arc<SessionManager>, identity: Identity, access: Access) -> Self {
        Self {
            manager: manager.clone(),
            client: Client::new(manager.services().clone(), identity, access),
            last_confirmation: None,
        }
    }

    /// Sends messages in order, each with its delay, and returns what became of them. It waits even at QoS 0.
    pub async fn publish(&mut self, messages: Vec<(Message, Option<u32>)>) -> Result<Vec<Outcome>, SessionError> {
        let mut publishing = Publishing::default();
        for (message, delay_s) in messages {
            prepare_to_publish(&self.manager, &self.client.mailbox().clone(), &message).await;
            publishing.stage_confirmed(&self.client, message, delay_s);
        }
        let mut outcomes = Vec::new();
        while publishing.has_staged() {
            publishing.send_next_run(&self.manager, &mut self.client).await?;
            self.client.flush().await;
            while publishing.awaits_confirmation() {
                if let Some(SessionEvent::Published { outcome, .. }) = publishing.next_answer() {
                    outcomes.push(outcome);
                    continue;
                }
                match self.client.next_event() {
                    Some(Event::Confirmed(confirmation)) => {
                        publishing.confirm(*self.last_confirmation.insert(confirmation))
                    }
                    Some(_) => {}
                    None => tokio::select! {
                        () = self.client.wait() => {}
                        _ = self.manager.services().local.stopped() => return Err(SessionError::Unavailable),
                    },
                }
            }
        }
        Ok(outcomes)
    }

    /// For a message that was refused: what is wrong with it, more exactly than its [`Outcome`] can say.
    pub fn objection_to(&self, message: &Message) -> Option<Objection> {
        self.client.explain_refusal(&message.parts())
    }

    /// Sends messages that were stored, in one commit with `removal` if they fit in one, and otherwise before it.
    pub(super) async fn publish_stored(
        &mut self,
        messages: &[Message],
        removal: Transaction,
    ) -> Result<(), SessionError> {
        let messages: Vec<_> = messages.iter().map(|message| (message.clone(), None)).collect();
        self.publish_with_histories(&messages, removal).await
    }

    /// As [`Self::publish_stored`], where some may be dead letters.
    pub(super) async fn publish_with_histories(
        &mut self,
        messages: &[(Message, Option<Arc<History>>)],
        removal: Transaction,
    ) -> Result<(), SessionError> {
        match self.commit_stored(messages, removal.clone()).await {
            Ok(()) => Ok(()),
            Err(error @ (TransactionError::Conflict | TransactionError::Unavailable)) => Err(error.into()),
            Err(_) => {
                let outcomes =
                    self.publish(messages.iter().map(|(message, _)| (message.clone(), None)).collect()).await?;
                if outcomes.contains(&Outcome::Refused(Refusal::Unavailable)) {
                    return Err(SessionError::Unavailable);
                }
                Ok(self.manager.commit(removal).await.map(drop)?)
            }
        }
    }

    /// Sends messages that were stored in one commit with `transaction`, or not at all.
    pub(super) async fn commit_stored(
        &self,
        messages: &[(Message, Option<Arc<History>>)],
        mut transaction: Transaction,
    ) -> Result<(), TransactionError> {
        transaction.leave_refusals_to_queues();
        for (message, history) in messages {
            retained::write(&mut transaction, &self.manager, &self.client.identity().vhost, message)?;
            history.iter().for_each(|history| transaction.add_history(history.clone()));
            transaction.publish(&self.client, &message.parts(), &message.blind_keys())?;
        }
        self.manager.commit(transaction).await.map(drop)
    }
}
