//! The command table. To add a command, write its function in the file for its group and give it a row there.

mod adding;
mod claiming;
mod clients;
mod create;
mod delayed;
mod deleting;
mod exec;
mod groups;
mod handshake;
mod keys;
mod list_edits;
mod list_reads;
mod lists;
mod manage;
mod mq;
mod multi;
mod pending;
mod pubsub;
mod scanning;
mod server;
mod streams;
mod strings;
mod subscriptions;
mod taking;
mod topics;
mod trigger;
mod txn;
mod unsaved;

use std::pin::Pin;

pub(crate) use clients::answer_questions;
pub(crate) use exec::{Turn, next_in_exec};
pub(crate) use keys::why_no_queue;
pub(crate) use multi::Multi;
pub(crate) use subscriptions::Subscriptions;
use triq_core::Throttle;
pub(crate) use txn::Txn;
pub(crate) use unsaved::{Unsaved, save};

use crate::reply::{Error, echo};
use crate::request::Args;
use crate::state::ConnectionState;

/// A command that succeeds has written or promised exactly one reply. One that fails has done neither.
pub(crate) type CommandResult = Result<(), Error>;
pub(crate) type Running<'a> = Pin<Box<dyn Future<Output = CommandResult> + Send + 'a>>;

/// Each function is given the words after the command's name, as many as its row allows.
#[derive(Clone, Copy)]
pub(crate) enum Run {
    /// Runs without waiting for the replies before it, and does not hold up the commands after it.
    Ahead(fn(&mut ConnectionState, Args<'_>) -> CommandResult),
    /// Starts without waiting for the replies before it, and ends before the next starts.
    InTurn(for<'a> fn(&'a mut ConnectionState, Args<'a>) -> Running<'a>),
    /// Runs once all before it are answered, and ends before the next starts.
    Alone(for<'a> fn(&'a mut ConnectionState, Args<'a>) -> Running<'a>),
}

pub(crate) struct Command {
    /// In lower case.
    name: &'static str,
    /// As Redis states it: the number of words, names included, or minus the least number.
    arity: isize,
    action: Action,
    /// Whether it runs at once between `MULTI` and `EXEC`, and whether a RESP2 subscriber may send it.
    in_multi: bool,
    if_subscribed: bool,
    before_auth: bool,
    /// Whether what it writes inside `TXN` waits for the commit.
    joins_txn: bool,
}

enum Action {
    Run(Run),
    /// Subcommands, and what to do if none is named.
    Choose(&'static [Command], Option<Run>),
}

impl Command {
    const fn new(name: &'static str, arity: isize, action: Action) -> Self {
        Self { name, arity, action, in_multi: false, if_subscribed: false, before_auth: false, joins_txn: false }
    }

    const fn even_in_multi(self) -> Self {
        Self { in_multi: true, ..self }
    }

    const fn even_if_subscribed(self) -> Self {
        Self { if_subscribed: true, ..self }
    }

    const fn even_before_auth(self) -> Self {
        Self { before_auth: true, ..self }
    }

    const fn joining_txn(self) -> Self {
        Self { joins_txn: true, ..self }
    }

    const fn in_turn(
        name: &'static str,
        arity: isize,
        run: for<'a> fn(&'a mut ConnectionState, Args<'a>) -> Running<'a>,
    ) -> Self {
        Self::new(name, arity, Action::Run(Run::InTurn(run)))
    }

    const fn ahead(name: &'static str, arity: isize, run: fn(&mut ConnectionState, Args<'_>) -> CommandResult) -> Self {
        Self::new(name, arity, Action::Run(Run::Ahead(run)))
    }

    const fn alone(
        name: &'static str,
        arity: isize,
        run: for<'a> fn(&'a mut ConnectionState, Args<'a>) -> Running<'a>,
    ) -> Self {
        Self::new(name, arity, Action::Run(Run::Alone(run)))
    }

    const fn group(name: &'static str, subcommands: &'static [Command]) -> Self {
        Self::new(name, -2, Action::Choose(subcommands, None))
    }

    fn is_named(&self, word: &[u8]) -> bool {
        word.eq_ignore_ascii_case(self.name.as_bytes())
    }

    fn takes(&self, words: usize) -> bool {
        if self.arity < 0 { words >= self.arity.unsigned_abs() } else { words == self.arity.unsigned_abs() }
    }
}

/// The busiest come first.
const GROUPS: [&[Command]; 20] = [
    mq::COMMANDS,
    topics::COMMANDS,
    lists::COMMANDS,
    adding::COMMANDS,
    claiming::COMMANDS,
    streams::COMMANDS,
    strings::COMMANDS,
    multi::COMMANDS,
    keys::COMMANDS,
    list_edits::COMMANDS,
    txn::COMMANDS,
    deleting::COMMANDS,
    groups::COMMANDS,
    pending::COMMANDS,
    subscriptions::COMMANDS,
    handshake::COMMANDS,
    clients::COMMANDS,
    server::COMMANDS,
    scanning::COMMANDS,
    pubsub::COMMANDS,
];

fn all() -> impl Iterator<Item = &'static Command> + Clone {
    GROUPS.into_iter().flatten()
}

/// What to run for a request of at least one word, and the words to give it. `None` if it is held for `EXEC`.
pub(crate) fn admit<'a>(state: &mut ConnectionState, args: Args<'a>) -> Result<Option<(Run, Args<'a>)>, Error> {
    let Some(command) = all().find(|command| command.is_named(&args[0])) else {
        // A web page can make a browser send these, with commands of its choice in the body that follows.
        let is_http = [&b"post"[..], b"host:"].iter().any(|word| args[0].eq_ignore_ascii_case(word));
        state.multi.spoil();
        if is_http {
            return Ok(Some((Run::Ahead(refuse_http), args)));
        }
        report_unsupported(state, &args[0]);
        return Err(unknown_command(args));
    };
    if !command.before_auth && state.needs_auth() {
        return Err(Error::fixed("NOAUTH Authentication required."));
    }
    if !command.if_subscribed && !state.subscriptions.is_empty() && !state.pipeline.is_resp3() {
        let allowed = "only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this context";
        return Err(Error::because(format_args!("Can't execute '{}': {allowed}", command.name)));
    }
    let found = choose(command, args).inspect_err(|_| state.multi.spoil())?;
    if command.in_multi || !state.multi.is_open() {
        return Ok(Some(found));
    }
    state.multi.queue(args).inspect_err(|_| state.multi.spoil())?;
    state.pipeline.reply().status("QUEUED");
    Ok(None)
}

/// A client that pipelines has sent `TXN COMMIT` before it hears that a part has failed.
pub(crate) fn note_failure(state: &mut ConnectionState, args: Args<'_>) {
    let Some(txn) = &mut state.txn else { return };
    let named = all().find(|command| command.is_named(&args[0])).and_then(|command| match command.action {
        Action::Choose(subcommands, _) => subcommands.iter().find(|sub| args.get(1).is_some_and(|it| sub.is_named(it))),
        Action::Run(_) => Some(command),
    });
    // An unknown command may have been meant as a part of the transaction.
    txn.is_spoilt |= named.is_none_or(|command| command.joins_txn);
}

fn choose<'a>(command: &Command, args: Args<'a>) -> Result<(Run, Args<'a>), Error> {
    let is_mq = command.name == "mq";
    match command.action {
        _ if !command.takes(args.len()) => Err(Error::arity(if is_mq { "MQ" } else { command.name })),
        Action::Run(run) => Ok((run, args.skip(1))),
        Action::Choose(_, Some(run)) if args.len() == 1 => Ok((run, args.skip(1))),
        Action::Choose(subcommands, _) => match subcommands.iter().find(|sub| sub.is_named(&args[1])) {
            Some(sub @ Command { action: Action::Run(run), .. }) if sub.takes(args.len()) => Ok((*run, args.skip(2))),
            Some(sub) if is_mq => Err(mq::arity(sub.name)),
            Some(sub) => Err(Error::arity(&format!("{}|{}", command.name, sub.name))),
            None if is_mq => Err(Error::fixed("ERR unknown MQ subcommand")),
            None => Err(Error::because(format_args!("unknown subcommand '{}'", echo(&args[1])))),
        },
    }
}

/// Some job libraries take the error for an empty queue, so the operator may be the only one who can notice.
fn report_unsupported(state: &ConnectionState, command: &[u8]) {
    static LOG: Throttle = Throttle::new();
    metrics::counter!("triq_resp_unsupported_commands_total").increment(1);
    if let Some(held_back) = LOG.allow(state.broker.now()) {
        let (command, client, library, peer) = (echo(command), &state.from, &state.library_name, state.origin.peer);
        tracing::warn!(?command, ?client, ?library, %peer, held_back, "a client sent a Redis command that triq lacks");
    }
}

fn unknown_command(args: Args<'_>) -> Error {
    const ABSENT: [(&str, &[&str]); 5] = [
        ("Lua scripts or functions", &["eval", "evalsha", "eval_ro", "evalsha_ro", "script", "fcall", "function"]),
        (
            "hashes",
            &["hset", "hmset", "hsetnx", "hget", "hmget", "hgetall", "hdel", "hincrby", "hexists", "hlen", "hkeys"],
        ),
        ("sets", &["sadd", "srem", "smembers", "sismember", "scard", "spop"]),
        ("sorted sets", &["zadd", "zrem", "zrange", "zrangebyscore", "zcard", "zscore", "zpopmin", "bzpopmin"]),
        ("WATCH; use TXN", &["watch"]),
    ];
    if let Some((what, _)) = ABSENT.iter().find(|(_, names)| names.iter().any(|name| is(&args[0], name))) {
        return Error::because(format_args!("unknown command '{}': triq has no {what}", echo(&args[0])));
    }
    let first: String = args.skip(1).iter().take(4).map(|word| format!("'{}' ", echo(word))).collect();
    Error::because(format_args!("unknown command '{}', with args beginning with: {first}", echo(&args[0])))
}

fn refuse_http(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    state.is_ending = true;
    Err(Error::fixed("ERR Protocol error: this port speaks RESP, not HTTP"))
}

/// Whether `word` is `keyword`, in any case.
fn is(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}

fn ok(state: &mut ConnectionState) -> CommandResult {
    state.pipeline.reply().ok();
    Ok(())
}
