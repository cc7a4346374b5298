//! `TXN` and `MQ PUBLISH`: writes to strings and messages for any queues, which take effect in one commit.

use std::collections::BTreeSet;

use triq_core::{Address, NAME_BYTES_MAX, StringTransaction, TOPIC_AS_QUEUE_PREFIX};

use super::{Command, CommandResult, create, is, keys, mq, ok};
use crate::fields::{self, Scratch};
use crate::reply::{Error, echo};
use crate::request::Args;
use crate::state::ConnectionState;

pub(super) const COMMANDS: &[Command] = &[Command::alone("txn", -2, |state, args| Box::pin(txn(state, args)))];

#[derive(Default)]
pub(crate) struct Txn {
    pub writes: StringTransaction,
    queues: BTreeSet<String>,
    /// Whether one of the transaction's commands has failed.
    pub is_spoilt: bool,
    /// Whether the commit depends on every string that was read, and not only on those that were changed.
    pub guards_reads: bool,
}

impl Txn {
    /// The transaction of an `EXEC`, which is tried again if what it read changes, or one of its queues is deleted.
    pub(super) fn for_exec() -> Box<Self> {
        let mut txn = Box::new(Self { guards_reads: true, ..Self::default() });
        txn.writes.transaction.require_queues();
        txn
    }
}

async fn txn(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    const NOT_OPEN: Error = Error::fixed("ERR not in a cross-store transaction");
    match &args[0] {
        word if is(word, "begin") && state.txn.is_some() => {
            return Err(Error::fixed("ERR already in a cross-store transaction"));
        }
        word if is(word, "begin") => state.txn = Some(Box::default()),
        word if is(word, "abort") => drop(state.txn.take().ok_or(NOT_OPEN)?),
        word if is(word, "commit") => {
            let txn = state.txn.take().ok_or(NOT_OPEN)?;
            if txn.is_spoilt {
                return Err(Error::fixed("EXECABORT Transaction discarded because of previous errors."));
            }
            for name in &txn.queues {
                keys::queue_to_write(state, name.as_bytes(), create::default_spec()).await?;
            }
            state.broker.prepare_to_commit(&txn.writes.transaction).await;
            state.broker.commit(txn.writes.transaction).await?;
        }
        word => {
            return Err(Error::because(format_args!(
                "Unknown TXN subcommand or wrong number of arguments for '{}'",
                echo(word)
            )));
        }
    }
    ok(state)
}

/// `MQ PUBLISH key field value [field value …]`
pub(super) fn publish(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if args.len().is_multiple_of(2) {
        return Err(mq::arity("publish"));
    }
    let queue = state.queue(&args[0]);
    let txn = state
        .txn
        .as_mut()
        .ok_or(Error::fixed("ERR MQ PUBLISH requires an active transaction (use TXN BEGIN first)"))?;
    let name = str::from_utf8(&args[0])
        .ok()
        .filter(|name| (1..=NAME_BYTES_MAX).contains(&name.len()))
        .ok_or(Error::BAD_NAME)?;
    let mut scratch = Scratch::default();
    let parts = fields::to_parts(Address::Queue(name), &state.from, args.skip(1), &mut scratch);
    mq::check_for_transaction(&state.client, queue.as_deref(), &parts)?;
    txn.writes.transaction.publish(&state.client, &parts, &[])?;
    if !name.starts_with(TOPIC_AS_QUEUE_PREFIX) {
        txn.queues.insert(name.into());
    }
    ok(state)
}
