//! Running an `EXEC` so that its writes to strings and its pushes are one transaction.
//!
//! The commands that can *join* a transaction are run ahead of their turns and committed, and their replies are kept.
//! Then every command has its turn: one that joined gives its reply, and any other *follows*, which is to say it runs now.
//! A command may only be moved ahead of followers that name none of its keys. At one that may not, the transaction ends
//! and another begins.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use bytes::BytesMut;
use triq_core::{
    Address, Client, ListEnd, Marks, MessageId, Parts, QueueId, QueueInfo, TOPIC_AS_QUEUE_PREFIX, TransactionError,
    string_position,
};

use super::adding::{self, Adding};
use super::deleting::Trim;
use super::{CommandResult, Run, Txn, all, choose, is, keys, lists, mq, strings};
use crate::fields::{self, Scratch};
use crate::reply::Error;
use crate::request::{Args, Parser};
use crate::state::ConnectionState;

/// More writes than this never fit in one transaction.
const COMMANDS_MAX: usize = 65_536;
/// After this many conflicts, each further try waits a moment.
const EAGER_TRIES: usize = 8;
const NOT_RUN: Error = Error::fixed("EXECABORT not run, because the writes of this MULTI failed");
/// How the errors start that Redis would give too. As there, they leave the other commands alone.
const MISTAKES: [&str; 8] = [
    "WRONGTYPE",
    "ERR syntax error",
    "ERR value is not",
    "ERR wrong number of arguments",
    "ERR invalid expire time",
    "ERR increment or decrement",
    "ERR Invalid stream ID",
    "ERR The MAXLEN",
];

/// What the connection is to do with the next command of an `EXEC`.
pub(crate) enum Turn {
    Run,
    Answered,
    /// Ask again once every earlier command has its reply.
    AwaitsReplies,
}

/// What has been decided for the next commands.
#[derive(Default)]
pub(super) struct Outcomes {
    next: VecDeque<Outcome>,
    has_failed: bool,
}

impl Outcomes {
    pub(super) fn ran_one(&mut self) {
        self.next.pop_front();
    }
}

enum Outcome {
    Follows,
    Written(BytesMut),
    Failed(Error),
    /// Of the elements that the transaction pushed to the list, `pushed` are this command's and those before.
    Length {
        list: QueueId,
        pushed: u64,
        later: u64,
    },
    Added {
        queue: QueueId,
        place: usize,
        id: Option<MessageId>,
        trim: Option<Trim>,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    ReadsStrings,
    WritesStrings,
    Pushes(ListEnd),
    AddsEntry,
    PushesFields,
    Follows,
    /// Nothing may be moved ahead of it: it depends on all keys, or changes what they mean.
    Barrier,
}

impl Part {
    /// With the keys of a command that could join.
    fn of<'a>(args: Args<'a>) -> (Self, impl Iterator<Item = &'a [u8]> + Clone) {
        let (first, all, pairs) = ((1, 1, 1), (1, usize::MAX, 1), (1, usize::MAX, 2));
        let (part, (skipped, most, step)) = match &args[0].to_ascii_lowercase()[..] {
            b"get" | b"ttl" | b"pttl" | b"type" => (Self::ReadsStrings, first),
            b"mget" | b"exists" => (Self::ReadsStrings, all),
            b"set" | b"setex" | b"psetex" | b"setnx" | b"getdel" | b"incr" | b"decr" | b"incrby" | b"expire"
            | b"pexpire" | b"persist" => (Self::WritesStrings, first),
            b"del" | b"unlink" => (Self::WritesStrings, all),
            b"mset" => (Self::WritesStrings, pairs),
            b"lpush" => (Self::Pushes(ListEnd::Left), first),
            b"rpush" => (Self::Pushes(ListEnd::Right), first),
            b"xadd" if !adding::has_own_id(args.skip(1)) => (Self::AddsEntry, first),
            b"mq" if is(&args[1], "push") => (Self::PushesFields, (2, 1, 1)),
            b"txn" | b"select" | b"auth" | b"hello" | b"keys" | b"scan" | b"dbsize" => (Self::Barrier, first),
            _ => (Self::Follows, first),
        };
        (part, args.skip(skipped).iter().take(most).step_by(step))
    }
}

/// Reads the commands that `EXEC` has released, whose arities have been checked.
struct Requests<'a> {
    parser: Parser,
    rest: &'a [u8],
}

impl<'a> Requests<'a> {
    fn new(input: &'a [u8]) -> Self {
        Self { parser: Parser::default(), rest: input }
    }

    fn next(&mut self) -> Option<Args<'_>> {
        self.rest = &self.rest[self.parser.finish()..];
        self.parser.parse(self.rest, self.rest.len()).ok()?
    }
}

/// `input` starts with the command whose turn it is.
pub(crate) async fn next_in_exec(state: &mut ConnectionState, input: &[u8]) -> Turn {
    if !state.multi.list_reads.is_empty() {
        Requests::new(input).next().into_iter().for_each(|args| state.multi.list_reads.forget_changed_by(args));
    }
    if state.multi.outcomes.next.is_empty() && !state.multi.outcomes.has_failed && state.txn.is_none() {
        let parts = survey(state, input, state.multi.left.min(COMMANDS_MAX));
        if needs_transaction(&parts) && !state.pipeline.is_settled() {
            return Turn::AwaitsReplies;
        }
        state.multi.outcomes = transact(state, input, parts).await;
    }
    let Outcomes { next, has_failed } = &mut state.multi.outcomes;
    // A follower may have to wait for its turn, so its outcome stays until it has run.
    match next.front_mut().map_or(Outcome::Follows, |outcome| std::mem::replace(outcome, Outcome::Follows)) {
        Outcome::Follows if *has_failed => state.pipeline.reply().error(&NOT_RUN),
        Outcome::Follows => return Turn::Run,
        Outcome::Written(reply) => state.pipeline.reply().bytes.extend_from_slice(&reply),
        Outcome::Failed(error) => state.pipeline.reply().error(&error),
        Outcome::Length { list, pushed, later } => {
            let ticket = state.client.count_ready(list);
            lists::reply_with_length(state, ticket, pushed, later);
        }
        Outcome::Added { queue, id, trim, .. } => {
            state.pipeline.reply().id(id.unwrap_or(MessageId::MIN));
            if let Some(trim) = trim {
                trim.follow_add(state, queue).await;
            }
        }
    }
    Turn::Answered
}

/// The parts of the next commands, up to `max`, for as far as one transaction can reach.
fn survey(state: &ConnectionState, input: &[u8], max: usize) -> Vec<Part> {
    let (mut requests, mut parts) = (Requests::new(input), Vec::new());
    // Keys go by their hashes. Any word of a follower may be a key.
    let (mut pushed_by, mut followers_words) = (HashMap::new(), HashSet::new());
    // The followers that come before any command that joins.
    let (mut leading, mut leading_words) = (0, HashSet::new());
    while parts.len() < max
        && let Some(args) = requests.next()
    {
        let (part, mut keys) = Part::of(args);
        let joins = keys.clone().all(|key| match part {
            Part::ReadsStrings | Part::WritesStrings => {
                state.queue(key).is_none() && !pushed_by.contains_key(&string_position(key))
            }
            _ if key.starts_with(TOPIC_AS_QUEUE_PREFIX.as_bytes()) => false,
            // A push at the other end has to see that the list is not empty.
            Part::Pushes(_) => match pushed_by.insert(string_position(key), part) {
                Some(earlier @ Part::Pushes(_)) => earlier == part,
                _ => true,
            },
            Part::AddsEntry | Part::PushesFields => {
                pushed_by.entry(string_position(key)).or_insert(part);
                true
            }
            Part::Follows | Part::Barrier => false,
        }) && part != Part::Follows;
        if joins && keys.clone().any(|key| leading_words.contains(&string_position(key))) {
            // They run first, which leaves the writes together.
            parts.truncate(leading);
            break;
        } else if part == Part::Barrier || joins && keys.any(|key| followers_words.contains(&string_position(key))) {
            break;
        } else if joins {
            parts.push(part);
        } else {
            let is_leading = parts.len() == leading;
            let words = if is_leading { &mut leading_words } else { &mut followers_words };
            words.extend(args.skip(1).iter().map(string_position));
            leading += usize::from(is_leading);
            parts.push(Part::Follows);
        }
    }
    parts
}

fn needs_transaction(parts: &[Part]) -> bool {
    // Even one write must be known to be stored before a follower runs, which may acknowledge the job that led to it.
    parts.len() > 1 && parts.iter().any(|part| !matches!(part, Part::ReadsStrings | Part::Follows))
}

/// Commits the commands that join, as many as fit in a transaction.
async fn transact(state: &mut ConnectionState, input: &[u8], mut parts: Vec<Part>) -> Outcomes {
    let (mut tries, mut rounds) = (0, 0);
    while needs_transaction(&parts) {
        state.client.flush().await;
        // The replies of strings' commands are caught in the empty output.
        let earlier_replies = std::mem::take(state.pipeline.output());
        let attempted = attempt(state, input, &parts).await;
        (state.txn, *state.pipeline.output()) = (None, earlier_replies);
        let (reached, error) = match attempted {
            Ok(next) => return Outcomes { next, has_failed: false },
            Err(failure) => failure,
        };
        if error.is_denial() && state.broker.ask_authorizer(&mut rounds).await {
            parts = survey(state, input, parts.len());
            continue;
        }
        let is_too_large = error == TransactionError::TooLarge.into();
        let fitting = if reached < parts.len() { reached } else { parts.len() / 2 };
        // The attempt or another client may have made a queue under one of the keys.
        let again = survey(state, input, if is_too_large { fitting } else { parts.len() });
        tries += 1;
        if tries == strings::TRIES || again == parts && error != TransactionError::Conflict.into() {
            let failed = |part| if part == Part::Follows { Outcome::Follows } else { Outcome::Failed(error.clone()) };
            return Outcomes { next: parts.into_iter().map(failed).collect(), has_failed: true };
        }
        if tries > EAGER_TRIES {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        parts = again;
    }
    Outcomes { next: parts.iter().map(|_| Outcome::Follows).collect(), has_failed: false }
}

/// A failure comes with how many commands had been added.
async fn attempt(
    state: &mut ConnectionState,
    input: &[u8],
    parts: &[Part],
) -> Result<VecDeque<Outcome>, (usize, Error)> {
    state.txn = Some(Txn::for_exec());
    let (mut requests, mut outcomes) = (Requests::new(input), VecDeque::new());
    let (mut messages, mut reply_bytes) = (Messages::default(), 0);
    while let Some(&part) = parts.get(outcomes.len())
        && let Some(args) = requests.next()
    {
        let outcome = match join(state, part, args, &mut messages).await {
            Ok(outcome) => outcome,
            Err(error) if MISTAKES.iter().any(|start| error.0.starts_with(start)) => Outcome::Failed(error),
            Err(error) => return Err((outcomes.len(), error)),
        };
        reply_bytes += if let Outcome::Written(reply) = &outcome { reply.len() } else { 0 };
        Error::check_reply_size(reply_bytes).map_err(|_| (outcomes.len(), TransactionError::TooLarge.into()))?;
        outcomes.push_back(outcome);
    }
    let transaction = state.txn.take().unwrap_or_default().writes.transaction;
    if transaction.is_empty() {
        return Ok(outcomes);
    }
    let ids = state.broker.commit_with_ids(transaction).await.map_err(|error| (parts.len(), error.into()))?.ids;
    for outcome in &mut outcomes {
        match outcome {
            Outcome::Length { list, pushed, later } => *later = messages.by_queue[list] - *pushed,
            Outcome::Added { place, id, .. } => *id = ids[*place],
            _ => {}
        }
    }
    Ok(outcomes)
}

/// How many messages the transaction has.
#[derive(Default)]
struct Messages {
    count: usize,
    by_queue: HashMap<QueueId, u64>,
}

impl Messages {
    fn add(
        &mut self,
        txn: &mut Option<Box<Txn>>,
        by: &Client,
        queue: &QueueInfo,
        parts: &Parts<'_>,
        marks: Marks,
    ) -> CommandResult {
        mq::check_for_transaction(by, Some(queue), parts)?;
        txn.get_or_insert_with(Txn::for_exec).writes.transaction.publish_marked(by, parts, &[], marks)?;
        self.count += 1;
        *self.by_queue.entry(queue.id).or_default() += 1;
        Ok(())
    }
}

/// Adds one command to the connection's transaction.
async fn join(
    state: &mut ConnectionState,
    part: Part,
    args: Args<'_>,
    messages: &mut Messages,
) -> Result<Outcome, Error> {
    let adding = match part {
        Part::Follows | Part::Barrier => return Ok(Outcome::Follows),
        Part::ReadsStrings | Part::WritesStrings => {
            let command = all().find(|command| command.is_named(&args[0])).map(|command| choose(command, args));
            let Some((Run::Alone(run), args)) = command.transpose()? else { return Ok(Outcome::Follows) };
            run(state, args).await?;
            None
        }
        Part::Pushes(end) => {
            let list = lists::queue_to_push(state, &args[1], end).await?;
            for body in args.skip(2).iter() {
                messages.add(
                    &mut state.txn,
                    &state.client,
                    &list,
                    &lists::element(&list, &state.from, body),
                    Marks::default(),
                )?;
            }
            return Ok(Outcome::Length { list: list.id, pushed: messages.by_queue[&list.id], later: 0 });
        }
        Part::AddsEntry => adding::prepare(state, args.skip(1)).await?,
        Part::PushesFields if args.len().is_multiple_of(2) => return Err(mq::arity("push")),
        Part::PushesFields => match state.queue(&args[2]) {
            Some(queue) => Some(Adding { queue, fields: args.skip(3), marks: Marks::default(), trim: None }),
            None => return Err(keys::why_no_queue(state, &args[2]).await),
        },
    };
    let Some(Adding { queue, fields, marks, trim }) = adding else {
        return Ok(Outcome::Written(state.pipeline.output().split()));
    };
    let (place, mut scratch) = (messages.count, Scratch::default());
    let parts = fields::to_parts(Address::Queue(&queue.name), &state.from, fields, &mut scratch);
    messages.add(&mut state.txn, &state.client, &queue, &parts, marks)?;
    Ok(Outcome::Added { queue: queue.id, place, id: None, trim })
}
