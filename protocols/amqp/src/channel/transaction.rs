//! `tx`: publishes and settlements that reach all their queues in one commit, or none.

use amq_protocol::protocol::tx::{self, AMQPMethod};
use triq_amqp_model::{Code, Exception};
use triq_core::{Client, Message, Parts, Settlement, Transaction, TransactionError};

use super::publishing::write_return;
use super::unacked::Held;
use super::{Channel, Mode, precondition_failed, unexpected_method};
use crate::state::ConnectionState;

#[derive(Default)]
pub(super) struct Pending {
    transaction: Transaction,
    pub publishes: usize,
    /// The mandatory publishes, each with its place among the publishes.
    returnable: Vec<(usize, Message)>,
    /// The acks, nacks and rejects, each with its delivery tag.
    pub settlements: Vec<(u64, Held, Settlement)>,
}

impl Pending {
    pub(super) fn publish(
        &mut self,
        by: &Client,
        parts: &Parts<'_>,
        blind_keys: &[&str],
        mandatory: bool,
    ) -> Result<(), Exception> {
        self.transaction.publish(by, parts, blind_keys).map_err(precondition_failed)?;
        self.returnable.extend(mandatory.then(|| (self.publishes, Message::new(parts))));
        self.publishes += 1;
        Ok(())
    }
}

impl Channel {
    pub(super) async fn tx_method(
        &mut self,
        state: &mut ConnectionState,
        method: AMQPMethod,
    ) -> Result<AMQPMethod, Exception> {
        match (method, &mut self.mode) {
            (AMQPMethod::Select(_), Mode::Confirm(_)) => {
                Err(precondition_failed("cannot switch from confirm to tx mode"))
            }
            (AMQPMethod::Select(_), mode) => {
                if let Mode::Plain = mode {
                    *mode = Mode::Transactional(Box::default());
                }
                Ok(AMQPMethod::SelectOk(tx::SelectOk {}))
            }
            (AMQPMethod::Commit(_), Mode::Transactional(pending)) => {
                commit(state, self.number, pending).await?;
                Ok(AMQPMethod::CommitOk(tx::CommitOk {}))
            }
            (AMQPMethod::Rollback(_), Mode::Transactional(_)) => {
                self.roll_back();
                Ok(AMQPMethod::RollbackOk(tx::RollbackOk {}))
            }
            (AMQPMethod::Commit(_) | AMQPMethod::Rollback(_), _) => {
                Err(precondition_failed("channel is not transactional"))
            }
            _ => Err(unexpected_method()),
        }
    }

    /// What was settled in the transaction is unacknowledged again, not requeued.
    pub(super) fn roll_back(&mut self) {
        if let Mode::Transactional(pending) = &mut self.mode {
            self.unacked.restore(std::mem::take(pending).settlements.into_iter().map(|(tag, held, _)| (tag, held)));
        }
    }
}

async fn commit(state: &mut ConnectionState, channel: u16, pending: &mut Pending) -> Result<(), Exception> {
    for (_, held, settlement) in &pending.settlements {
        pending.transaction.settle(&state.client, held.consumer, held.message, *settlement);
    }
    if !pending.transaction.is_empty() {
        let reached =
            state.broker.commit(std::mem::take(&mut pending.transaction)).await.map_err(|error| match error {
                TransactionError::Unavailable => {
                    Code::InternalError.because(format_args!("the transaction may or may not be committed: {error}"))
                }
                _ => precondition_failed(format_args!("partial tx completion refused, nothing was committed: {error}")),
            })?;
        for (place, message) in &pending.returnable {
            if reached.get(*place).is_some_and(|reached| reached.queues + reached.subscribers == 0) {
                write_return(&mut state.out, channel, &message.parts());
            }
        }
    }
    for (_, held, settlement) in std::mem::take(pending).settlements {
        state.client.settle(held.consumer, held.message, settlement);
    }
    Ok(())
}
