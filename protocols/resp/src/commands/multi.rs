//! `MULTI`, `EXEC` and `DISCARD`, which clients wrap their pipelines in.
//!
//! The commands are held back, and then read again as if they had just been sent. `exec` makes their writes to strings
//! and their pushes one transaction.

use bytes::BytesMut;

use super::exec::Outcomes;
use super::list_reads::ListReads;
use super::{Command, CommandResult, ok};
use crate::reply::{Error, Writer};
use crate::request::Args;
use crate::state::ConnectionState;

const QUEUED_BYTES_MAX: usize = 128 << 20;

pub(super) const COMMANDS: &[Command] = &[
    Command::ahead("multi", 1, multi).even_in_multi(),
    Command::ahead("exec", 1, exec).even_in_multi().joining_txn(),
    Command::ahead("discard", 1, discard).even_in_multi(),
];

#[derive(Default)]
pub(crate) struct Multi {
    open: Option<Queued>,
    /// The queued commands that `EXEC` has released, for the connection to read next.
    released: Option<BytesMut>,
    /// How many of those commands are yet to run.
    pub(super) left: usize,
    pub(super) outcomes: Outcomes,
    pub(super) list_reads: ListReads,
    /// From `EXEC` until the last element of its reply is in the output.
    pub is_replying: bool,
}

#[derive(Default)]
struct Queued {
    requests: Writer,
    count: usize,
    is_spoilt: bool,
}

impl Multi {
    pub(super) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// A command that an `EXEC` runs does not block.
    pub(crate) fn is_running(&self) -> bool {
        self.left > 0
    }

    pub(crate) fn ran_one(&mut self) {
        self.left = self.left.saturating_sub(1);
        self.outcomes.ran_one();
        if self.left == 0 && !self.list_reads.is_empty() {
            self.list_reads = ListReads::default();
        }
    }

    pub(crate) fn take_released(&mut self) -> Option<BytesMut> {
        self.released.take()
    }

    /// After a command that could not be queued, `EXEC` runs none.
    pub(super) fn spoil(&mut self) {
        self.open.iter_mut().for_each(|queued| *queued = Queued { is_spoilt: true, ..Queued::default() });
    }

    pub(super) fn queue(&mut self, words: Args<'_>) -> CommandResult {
        let Some(queued) = self.open.as_mut().filter(|queued| !queued.is_spoilt) else { return Ok(()) };
        if queued.requests.bytes.len() + words.iter().map(<[u8]>::len).sum::<usize>() > QUEUED_BYTES_MAX {
            return Err(Error::fixed("ERR MULTI is over the limit of 128 MiB"));
        }
        queued.requests.array(words.len());
        words.iter().for_each(|word| queued.requests.bulk(word));
        queued.count += 1;
        Ok(())
    }
}

fn multi(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    if state.multi.is_open() {
        return Err(Error::fixed("ERR MULTI calls can not be nested"));
    }
    state.multi.open = Some(Queued::default());
    ok(state)
}

fn exec(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let queued = state.multi.open.take().ok_or(Error::fixed("ERR EXEC without MULTI"))?;
    if queued.is_spoilt {
        return Err(Error::fixed("EXECABORT Transaction discarded because of previous errors."));
    }
    state.pipeline.reply().array(queued.count);
    state.multi =
        Multi { released: Some(queued.requests.bytes), left: queued.count, is_replying: true, ..Multi::default() };
    Ok(())
}

fn discard(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    state.multi.open.take().ok_or(Error::fixed("ERR DISCARD without MULTI"))?;
    ok(state)
}
