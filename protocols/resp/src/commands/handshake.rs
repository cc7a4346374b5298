//! What clients send to set up, check and end a connection.

use triq_core::{Broker, Credentials};

use super::server::REDIS_VERSION;
use super::{Command, CommandResult, Multi, is, ok, subscriptions};
use crate::reply::{Error, echo};
use crate::request::{Args, number};
use crate::state::ConnectionState;

const NAME_BYTES_MAX: usize = 255;

pub(super) const COMMANDS: &[Command] = &[
    Command::ahead("ping", -1, ping).even_if_subscribed(),
    Command::ahead("echo", 2, ping),
    // Replies that are still owed must be written in the version that was spoken when their commands ran.
    Command::alone("hello", -1, |state, args| Box::pin(hello(state, args))).even_before_auth(),
    Command::alone("auth", -2, |state, args| Box::pin(auth(state, args))).even_before_auth(),
    Command::ahead("select", 2, select),
    Command::ahead("quit", -1, quit).even_in_multi().even_if_subscribed().even_before_auth(),
    Command::alone("reset", 1, |state, _| Box::pin(reset(state)))
        .even_before_auth()
        .even_in_multi()
        .even_if_subscribed(),
    Command::group(
        "client",
        &[
            Command::ahead("id", 2, client_id),
            Command::ahead("getname", 2, client_getname),
            Command::ahead("setname", 3, client_setname),
            Command::ahead("setinfo", 4, client_setinfo),
            Command::ahead("info", 2, client_info),
        ],
    ),
];

/// `PING [message]` and `ECHO message`
fn ping(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    match args.len() {
        0 | 1 if !state.subscriptions.is_empty() && !state.pipeline.is_resp3() => {
            let out = state.pipeline.reply();
            out.array(2);
            [b"pong", args.get(0).unwrap_or_default()].into_iter().for_each(|word| out.bulk(word));
        }
        0 => state.pipeline.reply().status("PONG"),
        1 => state.pipeline.reply().bulk(&args[0]),
        _ => return Err(Error::arity("ping")),
    }
    Ok(())
}

/// `HELLO [version [AUTH user password] [SETNAME name]]`
async fn hello(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let resp3 = match args.get(0).map(number::<i64>) {
        None => state.pipeline.reply().resp3,
        Some(Some(version @ (2 | 3))) => version == 3,
        Some(Some(_)) => return Err(Error::fixed("NOPROTO unsupported protocol version")),
        Some(None) => return Err(Error::fixed("ERR Protocol version is not an integer or out of range")),
    };
    let (mut options, mut name, mut credentials) = (args.skip(1), None, None);
    while let Some(option) = options.get(0) {
        if is(option, "auth") && options.len() >= 3 {
            (credentials, options) = (options.get(1).zip(options.get(2)), options.skip(3));
        } else if let Some(word) = options.get(1).filter(|_| is(option, "setname")) {
            (name, options) = (Some(plain_name(word, "Client names")?), options.skip(2));
        } else {
            return Err(Error::because(format_args!("Syntax error in HELLO option '{}'", echo(option))));
        }
    }
    match credentials {
        Some((user, password)) => sign_in(state, user, password).await?,
        None if state.needs_auth() => {
            return Err(Error::fixed("NOAUTH HELLO needs AUTH <user> <pass> before or in it"));
        }
        None => {}
    }
    name.into_iter().for_each(|name| state.set_name(name));
    let out = state.pipeline.reply();
    out.resp3 = resp3;
    out.map(7);
    ["server", "triq", "version", REDIS_VERSION, "proto"].into_iter().for_each(|word| out.bulk(word));
    out.integer(if resp3 { 3 } else { 2 });
    out.bulk("id");
    out.count(state.client.id().serial);
    ["mode", "standalone", "role", "master", "modules"].into_iter().for_each(|word| out.bulk(word));
    out.array(0);
    Ok(())
}

/// `AUTH [user] password`
async fn auth(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    match args.len() {
        1 => sign_in(state, b"default", &args[0]).await?,
        2 => sign_in(state, &args[0], &args[1]).await?,
        _ => return Err(Error::SYNTAX),
    }
    ok(state)
}

/// A failure leaves the connection as it was.
async fn sign_in(state: &mut ConnectionState, user: &[u8], password: &[u8]) -> CommandResult {
    let credentials = Credentials { username: Some(&String::from_utf8_lossy(user)), password: Some(password) };
    let broker = state.origin.sign_in(credentials).await?;
    act_for(state, broker);
    Ok(())
}

/// Switches the connection to another user. Whatever it began under the old user's rights is ended.
fn act_for(state: &mut ConnectionState, broker: Broker) {
    let is_same = (broker.role(), broker.user(), broker.key_id())
        == (state.broker.role(), state.broker.user(), state.broker.key_id());
    if !is_same {
        subscriptions::end_all(state);
        state.txn = None;
        state.replace_broker(broker);
    }
}

fn select(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    match number::<i64>(&args[0]).ok_or(Error::NOT_AN_INTEGER)? {
        0 => ok(state),
        _ => Err(Error::fixed("ERR DB index is out of range")),
    }
}

async fn reset(state: &mut ConnectionState) -> CommandResult {
    subscriptions::end_all(state);
    (state.multi, state.txn) = (Multi::default(), None);
    let broker = state.origin.without_credentials().await;
    act_for(state, broker);
    state.set_name("");
    let out = state.pipeline.reply();
    out.resp3 = false;
    out.status("RESET");
    Ok(())
}

fn quit(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    state.is_ending = true;
    ok(state)
}

/// Names stand in `CLIENT INFO`, whose fields are separated by spaces.
fn plain_name<'a>(word: &'a [u8], what: &str) -> Result<&'a str, Error> {
    if word.len() > NAME_BYTES_MAX {
        return Err(Error::because(format_args!("{what} cannot be over {NAME_BYTES_MAX} bytes.")));
    }
    let name = str::from_utf8(word).ok().filter(|name| name.bytes().all(|byte| byte.is_ascii_graphic()));
    name.ok_or_else(|| Error::because(format_args!("{what} cannot contain spaces, newlines or special characters.")))
}

fn client_id(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    state.pipeline.reply().count(state.client.id().serial);
    Ok(())
}

fn client_getname(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let out = state.pipeline.reply();
    if state.is_named {
        out.bulk(&state.from)
    } else {
        out.null()
    }
    Ok(())
}

fn client_setname(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    state.set_name(plain_name(&args[0], "Client names")?);
    ok(state)
}

fn client_setinfo(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    match &args[0] {
        key if is(key, "lib-name") => state.library_name = plain_name(&args[1], "lib-name")?.into(),
        key if is(key, "lib-ver") => state.library_version = plain_name(&args[1], "lib-ver")?.into(),
        key => return Err(Error::because(format_args!("Unrecognized option '{}'", echo(key)))),
    }
    ok(state)
}

fn client_info(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let identity = state.client.identity();
    let out = state.pipeline.reply();
    let line = format!(
        "id={} addr={} name={} db=0 user={} resp={} lib-name={} lib-ver={}\n",
        state.client.id().serial,
        identity.peer.map(|peer| peer.to_string()).unwrap_or_default(),
        if state.is_named { &state.from } else { "" },
        identity.username.as_deref().unwrap_or("default"),
        if out.resp3 { 3 } else { 2 },
        state.library_name,
        state.library_version,
    );
    out.text(&line);
    Ok(())
}
