//! What clients ask about the server: `INFO`, `TIME`, `COMMAND` and `CONFIG GET`.

use super::{Action, Command, CommandResult, Run, all, is};
use crate::reply::{Error, Writer};
use crate::request::Args;
use crate::state::ConnectionState;

/// The Redis whose replies triq follows. Clients choose their commands by it.
pub(super) const REDIS_VERSION: &str = "7.4.0";

/// Redis's names for how triq persists: no snapshots, and a sync before each reply.
const CONFIG: [(&str, &str); 4] = [("save", ""), ("appendonly", "yes"), ("appendfsync", "always"), ("databases", "16")];

pub(super) const COMMANDS: &[Command] = &[
    Command::ahead("info", -1, info),
    Command::ahead("time", 1, time),
    Command::new(
        "command",
        -1,
        Action::Choose(
            &[
                Command::ahead("count", 2, command_count),
                Command::ahead("list", 2, command_list),
                Command::ahead("info", -2, command_info),
                Command::ahead("docs", -2, command_docs),
            ],
            Some(Run::Ahead(command_info)),
        ),
    ),
    Command::group("config", &[Command::ahead("get", -3, config_get)]),
];

/// `INFO [section …]`
fn info(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let server = format!(
        "redis_version:{REDIS_VERSION}\r\nserver_name:triq\r\ntriq_version:{}\r\nredis_mode:standalone\r\nprocess_id:{}",
        env!("CARGO_PKG_VERSION"),
        std::process::id(),
    );
    let sections = [
        ("Server", server.as_str()),
        ("Persistence", "loading:0"),
        ("Replication", "role:master\r\nconnected_slaves:0"),
        ("Cluster", "cluster_enabled:0"),
    ];
    let is_wanted = |title: &str| {
        args.len() == 0 || args.iter().any(|word| [title, "all", "default", "everything"].iter().any(|k| is(word, k)))
    };
    let wanted = sections.iter().filter(|(title, _)| is_wanted(title));
    let text: Vec<String> = wanted.map(|(title, lines)| format!("# {title}\r\n{lines}\r\n")).collect();
    state.pipeline.reply().text(&text.join("\r\n"));
    Ok(())
}

fn time(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let (ms, out) = (state.broker.now().0, state.pipeline.reply());
    out.array(2);
    [ms / 1000, ms % 1000 * 1000].into_iter().for_each(|part| out.bulk(part.to_string()));
    Ok(())
}

fn command_count(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    state.pipeline.reply().count(all().count() as u64);
    Ok(())
}

fn command_list(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let out = state.pipeline.reply();
    out.array(all().count());
    all().for_each(|command| out.bulk(command.name));
    Ok(())
}

/// `COMMAND` and `COMMAND INFO [name …]`
fn command_info(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    // The reply is a hundred times the size of the request.
    if args.len() > 1024 {
        return Err(Error::fixed("ERR COMMAND INFO takes at most 1024 names"));
    }
    let out = state.pipeline.reply();
    if args.len() == 0 {
        out.array(all().count());
        all().for_each(|command| describe(out, command.name, command));
        return Ok(());
    }
    out.array(args.len());
    for name in args.iter() {
        match all().find(|command| command.is_named(name)) {
            Some(command) => describe(out, command.name, command),
            None => out.null(),
        }
    }
    Ok(())
}

/// Flags, key positions, categories, tips and key specifications are left empty: they serve to spread commands over
/// shards and replicas, and any node takes any command.
fn describe(out: &mut Writer, name: &str, command: &Command) {
    out.array(10);
    out.bulk(name);
    out.integer(command.arity as i64);
    out.array(0);
    (0..3).for_each(|_| out.integer(0));
    (0..3).for_each(|_| out.array(0));
    let subcommands = if let Action::Choose(subcommands, _) = command.action { subcommands } else { &[] };
    out.array(subcommands.len());
    subcommands.iter().for_each(|sub| describe(out, &format!("{name}|{}", sub.name), sub));
}

/// `COMMAND DOCS [name …]`, which `redis-cli` completes names from. The manual is not repeated here.
fn command_docs(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let wanted = all().filter(|command| args.len() == 0 || args.iter().any(|name| command.is_named(name)));
    let out = state.pipeline.reply();
    out.map(wanted.clone().count());
    for command in wanted {
        out.bulk(command.name);
        out.map(2);
        ["summary", "", "group", "generic"].into_iter().for_each(|word| out.bulk(word));
    }
    Ok(())
}

/// `CONFIG GET name [name …]`
fn config_get(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let wanted = CONFIG.iter().filter(|(name, _)| args.iter().any(|word| word == b"*" || is(word, name)));
    let out = state.pipeline.reply();
    out.map(wanted.clone().count());
    wanted.flat_map(|(name, value)| [name, value]).for_each(|word| out.bulk(word));
    Ok(())
}
