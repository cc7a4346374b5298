//! [`Unsaved`]: consecutive `SET`s of one pipeline, which share a commit.
//!
//! None is answered before that commit, and it is made before any other command runs or any other reply is written.

use triq_core::{StoredString, StringTransaction, TransactionError};

use super::is;
use crate::reply::Error;
use crate::request::Args;
use crate::state::ConnectionState;

/// With either, the commit is made at once. Together they keep well within what one transaction takes.
const COMMANDS_MAX: usize = 1024;
const BYTES_MAX: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct Unsaved {
    strings: Vec<(Vec<u8>, StoredString)>,
    bytes: usize,
}

impl Unsaved {
    /// Whether the waiting `SET`s have to be saved before this request.
    pub(crate) fn must_precede(&self, args: Args<'_>) -> bool {
        !self.strings.is_empty() && !["set", "setex", "psetex"].iter().any(|name| is(&args[0], name))
    }
}

/// Promises the reply to a command that overwrites one string.
pub(super) async fn add(state: &mut ConnectionState, key: &[u8], string: StoredString) {
    let unsaved = &mut state.unsaved;
    unsaved.bytes += key.len() + string.value.len();
    unsaved.strings.push((key.into(), string));
    if unsaved.strings.len() >= COMMANDS_MAX || unsaved.bytes >= BYTES_MAX {
        save(state).await;
    }
}

/// Commits the waiting `SET`s, and writes their replies.
pub(crate) async fn save(state: &mut ConnectionState) {
    if !state.unsaved.strings.is_empty() {
        let strings = std::mem::take(&mut state.unsaved).strings;
        Box::pin(commit_and_answer(state, strings)).await;
    }
}

async fn commit_and_answer(state: &mut ConnectionState, strings: Vec<(Vec<u8>, StoredString)>) {
    let together = commit(state, &strings).await;
    for string in strings.chunks(1) {
        let outcome = match together {
            // One that is refused, as for its name, must not fail the others.
            Err(error) if error != TransactionError::Unavailable && strings.len() > 1 => commit(state, string).await,
            outcome => outcome,
        };
        match outcome {
            Ok(()) => state.pipeline.reply().ok(),
            Err(error) => state.pipeline.reply().error(&Error::from(error)),
        }
    }
}

async fn commit(state: &mut ConnectionState, strings: &[(Vec<u8>, StoredString)]) -> Result<(), TransactionError> {
    let (mut writes, vhost) = (StringTransaction::default(), &state.client.identity().vhost);
    strings.iter().try_for_each(|(key, string)| writes.write(vhost, key, Some(string.clone())))?;
    state.broker.prepare_to_commit(&writes.transaction).await;
    state.broker.commit(writes.transaction).await.map(drop)
}
