//! Deleting entries: `XDEL`, `XDELEX`, `XACKDEL` and trimming.

use triq_core::{Answer, DeleteMode, Deletion, MessageId, QueueId, QueueInfo, Right, Settlement, TAKE_MAX};

use super::{Command, CommandResult, groups, is, keys, streams, strings};
use crate::reply::Error;
use crate::request::{Args, number};
use crate::state::{ConnectionState, Woken};

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("xdel", -3, |state, args| Box::pin(delete(state, args))),
    Command::alone("xdelex", -5, |state, args| Box::pin(delete_each(state, args))),
    Command::alone("xackdel", -6, |state, args| Box::pin(acknowledge_and_delete(state, args))),
    Command::alone("xtrim", -4, |state, args| Box::pin(trim(state, args))),
];

fn mode(word: &[u8]) -> Option<DeleteMode> {
    let modes =
        [("keepref", DeleteMode::KeepClaims), ("delref", DeleteMode::DropClaims), ("acked", DeleteMode::IfFinished)];
    modes.into_iter().find(|(name, _)| is(word, name)).map(|(_, mode)| mode)
}

/// A queue drops what is acknowledged, so its group has finished with none of the entries that it has.
fn keeps_all(queue: &QueueInfo, mode: DeleteMode) -> bool {
    mode == DeleteMode::IfFinished && queue.spec.group().is_some()
}

/// The oldest entries go while there are more than `keep`, or their ids are under `below`.
#[derive(Clone, Copy)]
pub(super) struct Trim {
    keep: u64,
    below: MessageId,
    mode: DeleteMode,
}

#[derive(Default)]
pub(super) struct TrimOptions {
    bounds: Option<(u64, MessageId)>,
    mode: DeleteMode,
}

impl TrimOptions {
    /// If the words start with `MAXLEN | MINID [= | ~] threshold`, `LIMIT n` or a mode, takes that and returns the rest.
    /// Trimming is always exact, which `~` allows.
    pub(super) fn read<'a>(&mut self, words: Args<'a>) -> Result<Option<Args<'a>>, Error> {
        let option = &words[0];
        if let Some(mode) = mode(option) {
            self.mode = mode;
            return Ok(Some(words.skip(1)));
        } else if is(option, "limit") {
            strings::integer(words.get(1).ok_or(Error::SYNTAX)?)?;
            return Ok(Some(words.skip(2)));
        } else if !is(option, "maxlen") && !is(option, "minid") {
            return Ok(None);
        }
        let words = words.skip(1 + usize::from(matches!(words.get(1), Some(b"=" | b"~"))));
        let threshold = words.get(0).ok_or(Error::SYNTAX)?;
        let bounds = if is(option, "minid") {
            (u64::MAX, streams::id(threshold)?)
        } else {
            let keep = u64::try_from(strings::integer(threshold)?);
            (keep.map_err(|_| Error::fixed("ERR The MAXLEN argument must be >= 0."))?, MessageId::MIN)
        };
        match self.bounds.replace(bounds) {
            Some(_) => {
                Err(Error::fixed("ERR syntax error, MAXLEN and MINID options at the same time are not compatible"))
            }
            None => Ok(Some(words.skip(1))),
        }
    }

    pub(super) fn trim(self) -> Option<Trim> {
        self.bounds.map(|(keep, below)| Trim { keep, below, mode: self.mode })
    }
}

impl Trim {
    async fn run(self, state: &mut ConnectionState, queue: &QueueInfo) -> Result<u64, Error> {
        let Self { keep, below, mode } = self;
        keys::or_empty(match queue.spec.is_stream() {
            true => state.broker.streams().trim(queue.id, keep, below, mode).await,
            false if keeps_all(queue, mode) => Ok(0),
            false => state.broker.queues().trim(queue.id, keep, below).await,
        })
    }

    /// The entry's own reply is all that the client gets. A trim that fails is made up for by the next.
    pub(super) async fn follow_add(self, state: &mut ConnectionState, queue: QueueId) {
        if self.mode == DeleteMode::KeepClaims {
            state.pipeline.ignore(state.client.trim(queue, self.keep, self.below));
        } else if let Some(queue) = state.broker.queues().by_id(queue) {
            state.client.flush().await;
            let _ = self.run(state, &queue).await;
        }
    }
}

/// `XTRIM key MAXLEN | MINID … [KEEPREF | DELREF | ACKED]`
async fn trim(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (mut options, mut words) = (TrimOptions::default(), args.skip(1));
    while words.len() > 0 {
        words = options.read(words)?.ok_or(Error::SYNTAX)?;
    }
    let trim = options.trim().ok_or(Error::SYNTAX)?;
    let trimmed = match keys::queue_to_read(state, &args[0]).await? {
        Some(queue) => trim.run(state, &queue).await?,
        None => 0,
    };
    state.pipeline.reply().count(trimmed);
    Ok(())
}

/// `XDEL key id …`
async fn delete(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let mut deleted = 0;
    match keys::queue_to_read(state, &args[0]).await? {
        Some(stream) if stream.spec.is_stream() => {
            for some in streams::ids(args.skip(1))?.chunks(TAKE_MAX as usize) {
                let outcomes = delete_from(state, &stream, some, DeleteMode::KeepClaims).await?;
                deleted += outcomes.into_iter().filter(|outcome| *outcome == Deletion::Deleted).count() as u64;
            }
        }
        Some(queue) => {
            let ids = streams::ids(args.skip(1))?;
            deleted = keys::or_empty(state.broker.queues().delete_messages(queue.id, ids).await)?;
        }
        None => {}
    }
    state.pipeline.reply().count(deleted);
    Ok(())
}

async fn delete_from(
    state: &mut ConnectionState,
    queue: &QueueInfo,
    ids: &[MessageId],
    mode: DeleteMode,
) -> Result<Vec<Deletion>, Error> {
    if queue.spec.is_stream() {
        return keys::or_empty(state.broker.streams().delete_messages(queue.id, ids, mode).await);
    }
    let (queues, mut outcomes) = (state.broker.queues(), Vec::new());
    for &id in ids {
        let (count, outcome) = match keeps_all(queue, mode) {
            true => (keys::or_empty(queues.peek(queue.id, id..=id, 1).await)?.len() as u64, Deletion::Kept),
            false => (keys::or_empty(queues.delete_messages(queue.id, vec![id]).await)?, Deletion::Deleted),
        };
        outcomes.push(if count > 0 { outcome } else { Deletion::Missing });
    }
    Ok(outcomes)
}

/// `[KEEPREF | DELREF | ACKED] IDS n id …`, in either order. An id that no entry can have is given as `0-0`.
fn parse_ids(words: Args<'_>) -> Result<(DeleteMode, Vec<MessageId>), Error> {
    let (before, after) = (mode(&words[0]), mode(&words[words.len() - 1]));
    let words = words.skip(before.is_some().into());
    if words.len() < 3 || !is(&words[0], "ids") || before.and(after).is_some() {
        return Err(Error::SYNTAX);
    }
    let count = words.len() - 2 - usize::from(after.is_some());
    if number(&words[1]) != Some(count) || !(1..=TAKE_MAX as usize).contains(&count) {
        return Err(Error::fixed("ERR The `numids` parameter must match the number of arguments, from 1 to 1000"));
    }
    let read = |word| streams::parse_id(word, 0).map(|(id, is_exact)| if is_exact { id } else { MessageId::MIN });
    let ids = words.skip(2).iter().take(count).map(read).collect::<Result<_, _>>()?;
    Ok((before.or(after).unwrap_or_default(), ids))
}

/// Ids that `outcomes` does not reach were missing.
fn write_outcomes(state: &mut ConnectionState, count: usize, outcomes: impl IntoIterator<Item = Deletion>) {
    let out = state.pipeline.reply();
    out.array(count);
    for outcome in outcomes.into_iter().chain(std::iter::repeat(Deletion::Missing)).take(count) {
        out.integer(match outcome {
            Deletion::Deleted => 1,
            Deletion::Kept => 2,
            _ => -1,
        });
    }
}

/// `XDELEX key [mode] IDS n id …`
async fn delete_each(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (mode, ids) = parse_ids(args.skip(1))?;
    let outcomes = match keys::queue_to_read(state, &args[0]).await? {
        Some(queue) => delete_from(state, &queue, &ids, mode).await?,
        None => Vec::new(),
    };
    write_outcomes(state, ids.len(), outcomes);
    Ok(())
}

/// `XACKDEL key group [mode] IDS n id …`. It passes over an entry that is not pending in the group.
async fn acknowledge_and_delete(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (mode, ids) = parse_ids(args.skip(2))?;
    let queue = keys::queue_to_read(state, &args[0]).await?;
    let Some((group, queue)) = queue.and_then(|queue| Some((groups::find(state, &queue, &args[1])?, queue))) else {
        write_outcomes(state, ids.len(), []);
        return Ok(());
    };
    state.broker.check_queue(Right::Read, queue.id)?;
    // One request each, since a count would not say which were pending. They still share a commit.
    let tickets: Vec<_> =
        ids.iter().map(|id| state.client.settle_claims(group.id, vec![*id], Settlement::Ack)).collect();
    let (mut acknowledged, mut failure) = (Vec::new(), Ok(()));
    for _ in &tickets {
        match state.block(&tickets, None, None).await {
            Woken::Answer(ticket, Ok(Answer::Count(1))) => acknowledged.push(ticket),
            Woken::Answer(_, Err(error)) => failure = failure.and(keys::or_empty::<()>(Err(error))),
            _ => {}
        }
    }
    failure?;
    let were_pending: Vec<bool> = tickets.iter().map(|ticket| acknowledged.contains(ticket)).collect();
    let doomed: Vec<_> = ids.iter().zip(&were_pending).filter_map(|(id, was)| was.then_some(*id)).collect();
    // A queue has deleted them already.
    let deletions = if queue.spec.is_stream() { delete_from(state, &queue, &doomed, mode).await? } else { Vec::new() };
    let mut deletions = deletions.into_iter();
    let outcome = |was_pending| match was_pending {
        true => deletions.next().filter(|it| *it == Deletion::Kept).unwrap_or(Deletion::Deleted),
        false => Deletion::Missing,
    };
    write_outcomes(state, ids.len(), were_pending.into_iter().map(outcome));
    Ok(())
}
