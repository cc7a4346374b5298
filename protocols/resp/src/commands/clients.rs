//! `CLIENT`: naming a connection, and describing it or all of them.

use std::collections::HashSet;
use std::pin::pin;

use serde_json::{Value, json};
use triq_core::{ReportSubject, Role, string_position};

use super::{Command, CommandResult, is, ok};
use crate::reply::{Error, echo};
use crate::request::{Args, number};
use crate::state::ConnectionState;

const NAME_BYTES_MAX: usize = 255;
/// How many of a connection's subscriptions an operator is shown, and how much of each.
const SOURCES_NAMED_MAX: usize = 1000;
const SOURCE_BYTES_MAX: usize = 1024;

pub(super) const COMMANDS: &[Command] = &[Command::group(
    "client",
    &[
        Command::ahead("id", 2, id),
        Command::ahead("getname", 2, get_name),
        Command::ahead("setname", 3, set_name),
        Command::ahead("setinfo", 4, set_info),
        Command::ahead("info", 2, info),
        Command::alone("list", -2, |state, args| Box::pin(list(state, args))),
    ],
)];

/// Names stand in `CLIENT INFO`, whose fields are separated by spaces.
pub(super) fn plain_name<'a>(word: &'a [u8], what: &str) -> Result<&'a str, Error> {
    if word.len() > NAME_BYTES_MAX {
        return Err(Error::because(format_args!("{what} cannot be over {NAME_BYTES_MAX} bytes.")));
    }
    let name = str::from_utf8(word).ok().filter(|name| name.bytes().all(|byte| byte.is_ascii_graphic()));
    name.ok_or_else(|| Error::because(format_args!("{what} cannot contain spaces, newlines or special characters.")))
}

fn id(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    state.pipeline.reply().count(state.id);
    Ok(())
}

fn get_name(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let out = state.pipeline.reply();
    if state.is_named {
        out.bulk(&state.from)
    } else {
        out.null()
    }
    Ok(())
}

fn set_name(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    state.set_name(plain_name(&args[0], "Client names")?);
    ok(state)
}

fn set_info(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    match &args[0] {
        key if is(key, "lib-name") => state.library_name = plain_name(&args[1], "lib-name")?.into(),
        key if is(key, "lib-ver") => state.library_version = plain_name(&args[1], "lib-ver")?.into(),
        key => return Err(Error::because(format_args!("Unrecognized option '{}'", echo(key)))),
    }
    ok(state)
}

fn describe(state: &ConnectionState) -> String {
    let [channels, patterns, shard_channels] = state.subscriptions.counts();
    let user = state.client.identity().username.as_deref().unwrap_or("default");
    format!(
        "id={} addr={} name={} age={} flags={} db={} sub={channels} psub={patterns} ssub={shard_channels} user={} resp={} \
         lib-name={} lib-ver={}\n",
        state.id,
        state.origin.peer,
        if state.is_named { &state.from } else { "" },
        state.broker.now().ms_since(state.connected_at) / 1000,
        if state.subscriptions.is_empty() { "N" } else { "P" },
        state.database,
        user.replace(char::is_whitespace, "_"),
        if state.pipeline.is_resp3() { 3 } else { 2 },
        state.library_name,
        state.library_version,
    )
}

fn info(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let line = describe(state);
    state.pipeline.reply().text(&line);
    Ok(())
}

/// Answers what other connections have asked with [`ask_all`].
pub(crate) fn answer_questions(state: &ConnectionState) {
    state.reporter.answer(|subject| match subject {
        ReportSubject::RespConnections => vec![json!({
            "id": state.id, "user": state.client.identity().username, "is_subscribed": !state.subscriptions.is_empty(),
            "line": describe(state),
        })],
        ReportSubject::RespPatterns => {
            let hashes: Vec<u64> = state.subscriptions.patterns().map(string_position).collect();
            Vec::from_iter((!hashes.is_empty()).then(|| json!({ "vhost": state.vhost(), "hashes": hashes })))
        }
        ReportSubject::RespSources => sources(state).take(SOURCES_NAMED_MAX).collect(),
        _ => Vec::new(),
    });
}

fn sources(state: &ConnectionState) -> impl Iterator<Item = Value> {
    let streams = state.streams_read.iter().filter_map(|stream| state.broker.queues().by_id(*stream));
    let subscriptions = state.subscriptions.all().map(|(name, is_pattern)| {
        let name = String::from_utf8_lossy(&name[..name.len().min(SOURCE_BYTES_MAX)]);
        json!({"kind": if is_pattern { "pattern" } else { "channel" }, "name": name})
    });
    streams.map(|stream| json!({"kind": "stream", "name": stream.name})).chain(subscriptions)
}

/// The answers of the RESP connections on all nodes, this one included.
pub(super) async fn ask_all(state: &mut ConnectionState, subject: ReportSubject) -> Vec<Value> {
    let broker = state.broker.clone();
    let mut answers = pin!(broker.monitor().reports(subject));
    loop {
        tokio::select! {
            answers = &mut answers => return answers,
            () = state.reporter.asked() => answer_questions(state),
        }
    }
}

/// `CLIENT LIST [TYPE type | ID id …]`. A user who is no viewer sees only its own connections.
async fn list(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let (mut kind, mut ids) = (None, None);
    match args.get(0) {
        None => {}
        Some(option) if is(option, "type") && args.len() == 2 => {
            let known = ["normal", "pubsub", "master", "replica", "slave"].into_iter().find(|it| is(&args[1], it));
            kind = Some(known.ok_or_else(|| Error::because(format_args!("Unknown client type '{}'", echo(&args[1]))))?);
        }
        Some(option) if is(option, "id") && args.len() > 1 => {
            let given: Option<HashSet<u64>> = args.skip(1).iter().map(number).collect();
            ids = Some(given.ok_or(Error::fixed("ERR Invalid client ID"))?);
        }
        Some(_) => return Err(Error::SYNTAX),
    }
    let mut rows = ask_all(state, ReportSubject::RespConnections).await;
    let only_user = state.broker.user().filter(|_| state.broker.role() < Some(Role::Viewer));
    rows.retain(|row| {
        only_user.is_none_or(|user| row["user"] == user.name)
            && kind.is_none_or(|kind| kind == if row["is_subscribed"] == true { "pubsub" } else { "normal" })
            && ids.as_ref().is_none_or(|ids| row["id"].as_u64().is_some_and(|id| ids.contains(&id)))
    });
    rows.sort_by_key(|row| row["id"].as_u64());
    let lines: String = rows.iter().filter_map(|row| row["line"].as_str()).collect();
    state.pipeline.reply().text(&lines);
    Ok(())
}
