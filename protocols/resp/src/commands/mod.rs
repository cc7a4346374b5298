//! The command table. To add a command, write its function in the file for its group and give it a row there.

mod create;
mod handshake;
mod mq;
mod server;
mod topics;

use std::pin::Pin;

use crate::reply::{Error, echo};
use crate::request::Args;
use crate::session::Session;

/// A command that succeeds has written or promised exactly one reply. One that fails has done neither.
pub(crate) type Outcome = Result<(), Error>;
pub(crate) type Running<'a> = Pin<Box<dyn Future<Output = Outcome> + Send + 'a>>;

/// Either function is given the words after the command's name, as many as its row allows.
#[derive(Clone, Copy)]
pub(crate) enum Run {
    /// Runs without waiting for the replies before it, and does not hold up the commands after it.
    Ahead(fn(&mut Session, Args<'_>) -> Outcome),
    /// Runs once all before it are answered, and ends before the next starts.
    Alone(for<'a> fn(&'a mut Session, Args<'a>) -> Running<'a>),
}

pub(crate) struct Command {
    /// In lower case.
    name: &'static str,
    /// As Redis states it: the number of words, names included, or minus the least number.
    arity: isize,
    action: Action,
}

enum Action {
    Run(Run),
    /// Subcommands, and what to do if none is named.
    Choose(&'static [Command], Option<Run>),
}

impl Command {
    const fn ahead(name: &'static str, arity: isize, run: fn(&mut Session, Args<'_>) -> Outcome) -> Self {
        Self { name, arity, action: Action::Run(Run::Ahead(run)) }
    }

    const fn alone(
        name: &'static str,
        arity: isize,
        run: for<'a> fn(&'a mut Session, Args<'a>) -> Running<'a>,
    ) -> Self {
        Self { name, arity, action: Action::Run(Run::Alone(run)) }
    }

    const fn group(name: &'static str, subcommands: &'static [Command]) -> Self {
        Self { name, arity: -2, action: Action::Choose(subcommands, None) }
    }

    fn is_named(&self, word: &[u8]) -> bool {
        word.eq_ignore_ascii_case(self.name.as_bytes())
    }

    fn takes(&self, words: usize) -> bool {
        if self.arity < 0 { words >= self.arity.unsigned_abs() } else { words == self.arity.unsigned_abs() }
    }
}

/// The busiest come first.
const GROUPS: [&[Command]; 4] = [mq::COMMANDS, topics::COMMANDS, handshake::COMMANDS, server::COMMANDS];

fn all() -> impl Iterator<Item = &'static Command> + Clone {
    GROUPS.into_iter().flatten()
}

/// What to run for a request of at least one word, and the words to give it.
pub(crate) fn find(args: Args<'_>) -> Result<(Run, Args<'_>), Error> {
    let Some(command) = all().find(|command| command.is_named(&args[0])) else {
        // A web page can make a browser send these, with commands of its choice in the body that follows.
        let is_http = [&b"post"[..], b"host:"].iter().any(|word| args[0].eq_ignore_ascii_case(word));
        return if is_http { Ok((Run::Ahead(refuse_http), args)) } else { Err(unknown_command(args)) };
    };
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

fn unknown_command(args: Args<'_>) -> Error {
    let first: String = args.skip(1).iter().take(4).map(|word| format!("'{}' ", echo(word))).collect();
    Error::because(format_args!("unknown command '{}', with args beginning with: {first}", echo(&args[0])))
}

fn refuse_http(session: &mut Session, _: Args<'_>) -> Outcome {
    session.is_ending = true;
    Err(Error::fixed("ERR Protocol error: this port speaks RESP, not HTTP"))
}

/// Whether `word` is `keyword`, in any case.
fn is(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}

fn ok(session: &mut Session) -> Outcome {
    session.pipeline.reply().ok();
    Ok(())
}
