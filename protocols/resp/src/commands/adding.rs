//! Adding entries: `XADD`, and the commands that decide their ids, `XSETID` and `XCFGSET`.

use std::sync::Arc;

use triq_core::{Marks, MessageId, QueueInfo, QueueSpec, Right, Timestamp, WantedId};

use super::deleting::{self, Trim};
use super::{Command, CommandResult, is, keys, mq, ok, streams, strings, taking};
use crate::reply::Error;
use crate::request::Args;
use crate::state::ConnectionState;

/// Redis's default, for a key that is sent `IDMP` and has no window.
const IDMP_WINDOW_MS: u64 = 100_000;
const ID_TOO_LARGE: Error = Error::fixed(
    "ERR an id's time must be under 2^44, and its sequence number under 2^20, and not both at their highest",
);

pub(super) const COMMANDS: &[Command] = &[
    Command::in_turn("xadd", -5, |state, args| Box::pin(add(state, args))),
    Command::alone("xsetid", -3, |state, args| Box::pin(set_last_id(state, args))),
    Command::alone("xcfgset", -4, |state, args| Box::pin(configure(state, args))),
];

/// The spec of a key that `XADD` or `XGROUP CREATE` makes.
pub(super) fn new_spec(state: &ConnectionState) -> QueueSpec {
    let spec = QueueSpec::default();
    if state.broker.extended_settings().resp.keep_acknowledged { spec.keeping_acknowledged() } else { spec }
}

/// `XADD key [NOMKSTREAM] [KEEPREF | DELREF | ACKED] [IDMP producer id | IDMPAUTO producer] [MAXLEN | MINID …] id field
/// value …`, with its options in any order.
struct Request<'a> {
    may_make: bool,
    trim: Option<Trim>,
    /// The producer, and its id for the entry unless the fields are that.
    idempotent: Option<(&'a [u8], Option<&'a [u8]>)>,
    id: Option<WantedId>,
    fields: Args<'a>,
}

impl<'a> Request<'a> {
    fn parse(mut words: Args<'a>) -> Result<Self, Error> {
        let (mut may_make, mut options, mut idempotent) = (true, deleting::TrimOptions::default(), None);
        while let Some(word) = words.get(0).filter(|word| *word != b"*") {
            words = match (words.get(1), words.get(2)) {
                _ if let Some(rest) = options.read(words)? => rest,
                _ if is(word, "nomkstream") => {
                    may_make = false;
                    words.skip(1)
                }
                (Some(producer), id) if is(word, "idmp") || is(word, "idmpauto") => {
                    let id = id.filter(|_| is(word, "idmp"));
                    if producer.is_empty() || id == Some(b"") || idempotent.replace((producer, id)).is_some() {
                        return Err(Error::fixed("ERR syntax error, IDMP takes one producer and id, neither empty"));
                    }
                    words.skip(2 + usize::from(id.is_some()))
                }
                _ => break,
            };
        }
        if words.len() < 3 || words.len().is_multiple_of(2) {
            return Err(Error::arity("xadd"));
        }
        let id = (words[0] != *b"*").then(|| wanted_id(&words[0])).transpose()?;
        if id.is_some() && idempotent.is_some() {
            return Err(Error::fixed("ERR syntax error, IDMP and IDMPAUTO can only be used with the id *"));
        }
        Ok(Self { may_make, trim: options.trim(), idempotent, id, fields: words.skip(1) })
    }

    fn marks(&self) -> Marks {
        let Some((producer, id)) = self.idempotent else {
            return self.id.map_or_else(Marks::default, |id| Marks::default().with_wanted_id(id));
        };
        let mut counted = Vec::new();
        for word in [producer].into_iter().chain(id).chain(self.fields.iter().filter(|_| id.is_none())) {
            counted.extend(word.len().to_be_bytes().iter().chain(word));
        }
        Marks::default().with_message_id(&counted)
    }
}

fn exact_id(word: &[u8]) -> Result<MessageId, Error> {
    streams::parse_id(word, 0)
        .and_then(|(id, is_exact)| if is_exact && id <= triq_core::WANTED_ID_MAX { Ok(id) } else { Err(ID_TOO_LARGE) })
}

fn wanted_id(word: &[u8]) -> Result<WantedId, Error> {
    match word.strip_suffix(b"-*") {
        Some(ms) if !ms.contains(&b'-') => Ok(WantedId::At(Timestamp(exact_id(ms)?.time().0))),
        _ => match exact_id(word)? {
            MessageId::MIN => Err(Error::fixed("ERR The ID specified in XADD must be greater than 0-0")),
            id => Ok(WantedId::Exactly(id)),
        },
    }
}

/// Only its stream can tell whether such an id is too low, which is too late for a transaction.
pub(super) fn has_own_id(args: Args<'_>) -> bool {
    Request::parse(args.skip(1)).is_ok_and(|request| request.id.is_some())
}

/// An entry that is about to be added.
pub(super) struct Adding<'a> {
    pub queue: Arc<QueueInfo>,
    pub fields: Args<'a>,
    pub marks: Marks,
    pub trim: Option<Trim>,
}

async fn add(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let Some(Adding { queue, fields, marks, trim }) = prepare(state, args).await? else { return Ok(()) };
    mq::push_fields(state, &queue.name, fields, marks)?;
    if let Some(trim) = trim {
        trim.follow_add(state, queue.id).await;
    }
    Ok(())
}

/// Checks an `XADD`, and makes its key fit for it. With `None`, there is nothing to add and it has been answered.
pub(super) async fn prepare<'a>(state: &mut ConnectionState, args: Args<'a>) -> Result<Option<Adding<'a>>, Error> {
    let request = Request::parse(args.skip(1))?;
    let mut queue = match state.queue(&args[0]) {
        Some(queue) => queue,
        None if request.may_make => {
            let spec = if request.id.is_some() { QueueSpec::default().keeping_acknowledged() } else { new_spec(state) };
            keys::queue_to_write(state, &args[0], spec).await?
        }
        None => {
            keys::queue_to_read(state, &args[0]).await?;
            state.pipeline.reply().null();
            return Ok(None);
        }
    };
    if request.trim.is_some() {
        // Nobody waits for the trim's answer, so its refusal would go unseen.
        state.broker.check_queue(Right::Read, queue.id)?;
    }
    if let Some(id) = request.id.filter(|_| !queue.spec.is_stream()) {
        // An id that is refused must not change what the key is.
        state.client.flush().await;
        id.following(taking::last_id(state, &queue).await?).ok_or(Error::ID_TOO_LOW)?;
        queue = state.broker.streams().convert(&queue, None).await?;
    }
    if request.idempotent.is_some() && state.broker.definitions().extended_rules(queue.id).dedup_window_ms().is_none() {
        let give_window =
            |spec: &mut QueueSpec| spec.set_dedup_window_ms(spec.dedup_window_ms().or(Some(IDMP_WINDOW_MS)));
        state.broker.queues().update(&queue, give_window).await?;
    }
    Ok(Some(Adding { queue, fields: request.fields, marks: request.marks(), trim: request.trim }))
}

/// `XSETID key id [ENTRIESADDED n] [MAXDELETEDID id]`
async fn set_last_id(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    const TOO_LOW: Error = Error::fixed("ERR The ID specified in XSETID is smaller than the target stream top item");
    let (id, mut added) = (exact_id(&args[1])?, None);
    if !args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    for (option, value) in args.skip(2).pairs() {
        if is(option, "entriesadded") {
            let count = u64::try_from(strings::integer(value)?);
            added = Some(count.map_err(|_| Error::fixed("ERR entries_added must be positive"))?);
        } else if !is(option, "maxdeletedid") {
            return Err(Error::SYNTAX);
        } else if streams::id(value)? > id {
            return Err(Error::fixed(
                "ERR The ID specified in XSETID is smaller than the provided max_deleted_entry_id",
            ));
        }
    }
    let queue = keys::queue_to_read(state, &args[0]).await?.ok_or(Error::NO_KEY)?;
    let stats = state.broker.queues().inspect(queue.id).await?;
    if id < stats.last_id {
        return Err(TOO_LOW);
    }
    let counted = match queue.spec.is_stream() {
        true => state.broker.streams().info(queue.id).await?.entries_added,
        false => stats.counters.arrived,
    };
    if added.is_some_and(|added| added < stats.total().count) {
        return Err(Error::fixed("ERR The entries_added specified in XSETID is smaller than the target stream length"));
    } else if added.is_some_and(|added| added != counted) {
        return Err(Error::because(format_args!("ENTRIESADDED must be {counted}: it numbers the stream's offsets")));
    }
    let stream = state.broker.streams().convert(&queue, None).await?;
    if state.broker.streams().set_last_id(stream.id, id).await? { ok(state) } else { Err(TOO_LOW) }
}

/// `XCFGSET key [IDMP-DURATION seconds] [IDMP-MAXSIZE n]`. All ids within the window are kept, which is at least `n`.
async fn configure(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let mut window_ms = None;
    if args.len().is_multiple_of(2) {
        return Err(Error::SYNTAX);
    }
    for (option, value) in args.skip(1).pairs() {
        let is_duration = is(option, "idmp-duration");
        let (name, most) = if is_duration { ("IDMP-DURATION", 86_400) } else { ("IDMP-MAXSIZE", 10_000) };
        match strings::integer(value)? {
            _ if !is(option, name) => return Err(Error::SYNTAX),
            number if !(1..=most).contains(&number) => {
                return Err(Error::because(format_args!("{name} must be between 1 and {most}")));
            }
            seconds => window_ms = is_duration.then_some(seconds.unsigned_abs() * 1000).or(window_ms),
        }
    }
    let queue = keys::queue_to_read(state, &args[0]).await?.ok_or(Error::NO_KEY)?;
    let set_window = move |spec: &mut QueueSpec| spec.set_dedup_window_ms(window_ms.or(spec.dedup_window_ms()));
    state.broker.queues().update(&queue, set_window).await?;
    ok(state)
}
