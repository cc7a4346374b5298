//! What clients send to set up, check and end a connection.

use triq_core::{Credentials, DefineError};

use super::clients::plain_name;
use super::server::REDIS_VERSION;
use super::{Command, CommandResult, Multi, is, ok, subscriptions};
use crate::reply::{Error, echo};
use crate::request::{Args, number};
use crate::state::{ConnectionState, Login};

const DATABASES: u8 = 16;

pub(super) const COMMANDS: &[Command] = &[
    Command::ahead("ping", -1, ping).even_if_subscribed(),
    Command::ahead("echo", 2, ping),
    // Replies that are still owed must be written in the version that was spoken when their commands ran.
    Command::alone("hello", -1, |state, args| Box::pin(hello(state, args))).even_before_auth(),
    Command::alone("auth", -2, |state, args| Box::pin(auth(state, args))).even_before_auth(),
    Command::alone("select", 2, |state, args| Box::pin(select(state, args))),
    Command::ahead("quit", -1, quit).even_in_multi().even_if_subscribed().even_before_auth(),
    Command::alone("reset", 1, |state, _| Box::pin(reset(state)))
        .even_before_auth()
        .even_in_multi()
        .even_if_subscribed(),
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
    out.count(state.id);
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
    let user = state.origin.sign_in(credentials).await?;
    user.prepare_to_enter(&Login::vhost_of(&user, state.database)).await;
    let login = Login::new(user, state.database)?;
    // A pool gives its connections a new token before the old one runs out.
    let goes_on = is_same_user(state, &login) && state.broker.renew(password).await.is_ok();
    switch_to(state, login, goes_on).await
}

fn is_same_user(state: &ConnectionState, login: &Login) -> bool {
    let (old, new) = (&state.broker, &login.entered);
    (new.role(), new.user(), new.key_id()) == (old.role(), old.user(), old.key_id())
}

/// Switches the connection to another user or database. Whatever it began before is ended.
async fn switch_to(state: &mut ConnectionState, login: Login, is_same_user: bool) -> CommandResult {
    let is_same_vhost = !state.needs_auth() && login.vhost == state.vhost();
    if !is_same_vhost {
        login.check_connection_limit().await?;
    }
    if !(is_same_user && login.vhost == state.vhost()) {
        subscriptions::end_all(state);
        state.txn = None;
        state.replace_login(login);
    } else {
        state.database = login.database;
    }
    Ok(())
}

/// `SELECT index`
async fn select(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let index = number::<i64>(&args[0]).ok_or(Error::NOT_AN_INTEGER)?;
    let database = u8::try_from(index).ok().filter(|index| *index < DATABASES);
    let database = database.ok_or(Error::fixed("ERR DB index is out of range"))?;
    if database == state.database {
        return ok(state);
    }
    if state.txn.is_some() || !state.subscriptions.is_empty() {
        return Err(Error::fixed("ERR SELECT is not allowed inside TXN, or with subscriptions"));
    }
    let vhost = Login::vhost_of(&state.user, database);
    if !state.user.topology().has_vhost(&vhost) {
        state.user.topology().add_vhost(&vhost).await.map_err(|error| match error {
            DefineError::Denied(_) => {
                Error(format!("NOPERM only an administrator can make the virtual host {vhost}").into())
            }
            error => error.into(),
        })?;
    }
    switch_to(state, Login::new(state.user.clone(), database)?, true).await?;
    ok(state)
}

async fn reset(state: &mut ConnectionState) -> CommandResult {
    let login = state.origin.without_credentials().await;
    let is_same_user = is_same_user(state, &login);
    switch_to(state, login, is_same_user).await?;
    subscriptions::end_all(state);
    (state.multi, state.txn) = (Multi::default(), None);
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
