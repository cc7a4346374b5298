//! What clients send to set up, check and end a connection.

use triq_core::{Broker, Credentials};

use super::server::REDIS_VERSION;
use super::{Command, Multi, Outcome, is, ok, subscriptions};
use crate::reply::{Error, echo};
use crate::request::{Args, number};
use crate::session::Session;

const NAME_BYTES_MAX: usize = 255;

pub(super) const COMMANDS: &[Command] = &[
    Command::ahead("ping", -1, ping).even_if_subscribed(),
    Command::ahead("echo", 2, ping),
    // Replies that are still owed must be written in the version that was spoken when their commands ran.
    Command::alone("hello", -1, |session, args| Box::pin(hello(session, args))).even_for_strangers(),
    Command::alone("auth", -2, |session, args| Box::pin(auth(session, args))).even_for_strangers(),
    Command::ahead("select", 2, select),
    Command::ahead("quit", -1, quit).even_in_multi().even_if_subscribed().even_for_strangers(),
    Command::alone("reset", 1, |session, _| Box::pin(reset(session)))
        .even_for_strangers()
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
fn ping(session: &mut Session, args: Args<'_>) -> Outcome {
    match args.len() {
        0 | 1 if !session.subscriptions.is_empty() && !session.pipeline.is_resp3() => {
            let out = session.pipeline.reply();
            out.array(2);
            [b"pong", args.get(0).unwrap_or_default()].into_iter().for_each(|word| out.bulk(word));
        }
        0 => session.pipeline.reply().status("PONG"),
        1 => session.pipeline.reply().bulk(&args[0]),
        _ => return Err(Error::arity("ping")),
    }
    Ok(())
}

/// `HELLO [version [AUTH user password] [SETNAME name]]`
async fn hello(session: &mut Session, args: Args<'_>) -> Outcome {
    let resp3 = match args.get(0).map(number::<i64>) {
        None => session.pipeline.reply().resp3,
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
        Some((user, password)) => sign_in(session, user, password).await?,
        None if session.is_stranger() => {
            return Err(Error::fixed("NOAUTH HELLO needs AUTH <user> <pass> before or in it"));
        }
        None => {}
    }
    name.into_iter().for_each(|name| session.set_name(name));
    let out = session.pipeline.reply();
    out.resp3 = resp3;
    out.map(7);
    ["server", "triq", "version", REDIS_VERSION, "proto"].into_iter().for_each(|word| out.bulk(word));
    out.integer(if resp3 { 3 } else { 2 });
    out.bulk("id");
    out.count(session.client.id().serial);
    ["mode", "standalone", "role", "master", "modules"].into_iter().for_each(|word| out.bulk(word));
    out.array(0);
    Ok(())
}

/// `AUTH [user] password`
async fn auth(session: &mut Session, args: Args<'_>) -> Outcome {
    match args.len() {
        1 => sign_in(session, b"default", &args[0]).await?,
        2 => sign_in(session, &args[0], &args[1]).await?,
        _ => return Err(Error::SYNTAX),
    }
    ok(session)
}

/// A failure leaves the connection as it was.
async fn sign_in(session: &mut Session, user: &[u8], password: &[u8]) -> Outcome {
    let credentials = Credentials { username: Some(&String::from_utf8_lossy(user)), password: Some(password) };
    let broker = session.entrance.sign_in(credentials).await?;
    act_for(session, broker);
    Ok(())
}

/// What was begun under one user's rights does not go on under another's.
fn act_for(session: &mut Session, broker: Broker) {
    let is_same = (broker.role(), broker.user(), broker.key_id())
        == (session.broker.role(), session.broker.user(), session.broker.key_id());
    if !is_same {
        subscriptions::end_all(session);
        session.txn = None;
        session.replace_broker(broker);
    }
}

fn select(session: &mut Session, args: Args<'_>) -> Outcome {
    match number::<i64>(&args[0]).ok_or(Error::NOT_AN_INTEGER)? {
        0 => ok(session),
        _ => Err(Error::fixed("ERR DB index is out of range")),
    }
}

async fn reset(session: &mut Session) -> Outcome {
    subscriptions::end_all(session);
    (session.multi, session.txn) = (Multi::default(), None);
    let broker = session.entrance.without_credentials().await;
    act_for(session, broker);
    session.set_name("");
    let out = session.pipeline.reply();
    out.resp3 = false;
    out.status("RESET");
    Ok(())
}

fn quit(session: &mut Session, _: Args<'_>) -> Outcome {
    session.is_ending = true;
    ok(session)
}

/// Names stand in `CLIENT INFO`, whose fields are separated by spaces.
fn plain_name<'a>(word: &'a [u8], what: &str) -> Result<&'a str, Error> {
    if word.len() > NAME_BYTES_MAX {
        return Err(Error::because(format_args!("{what} cannot be over {NAME_BYTES_MAX} bytes.")));
    }
    let name = str::from_utf8(word).ok().filter(|name| name.bytes().all(|byte| byte.is_ascii_graphic()));
    name.ok_or_else(|| Error::because(format_args!("{what} cannot contain spaces, newlines or special characters.")))
}

fn client_id(session: &mut Session, _: Args<'_>) -> Outcome {
    session.pipeline.reply().count(session.client.id().serial);
    Ok(())
}

fn client_getname(session: &mut Session, _: Args<'_>) -> Outcome {
    let out = session.pipeline.reply();
    if session.is_named {
        out.bulk(&session.from)
    } else {
        out.null()
    }
    Ok(())
}

fn client_setname(session: &mut Session, args: Args<'_>) -> Outcome {
    session.set_name(plain_name(&args[0], "Client names")?);
    ok(session)
}

fn client_setinfo(session: &mut Session, args: Args<'_>) -> Outcome {
    match &args[0] {
        key if is(key, "lib-name") => session.library_name = plain_name(&args[1], "lib-name")?.into(),
        key if is(key, "lib-ver") => session.library_version = plain_name(&args[1], "lib-ver")?.into(),
        key => return Err(Error::because(format_args!("Unrecognized option '{}'", echo(key)))),
    }
    ok(session)
}

fn client_info(session: &mut Session, _: Args<'_>) -> Outcome {
    let identity = session.client.identity();
    let out = session.pipeline.reply();
    let line = format!(
        "id={} addr={} name={} db=0 user={} resp={} lib-name={} lib-ver={}\n",
        session.client.id().serial,
        identity.peer.map(|peer| peer.to_string()).unwrap_or_default(),
        if session.is_named { &session.from } else { "" },
        identity.username.as_deref().unwrap_or("default"),
        if out.resp3 { 3 } else { 2 },
        session.library_name,
        session.library_version,
    );
    out.text(&line);
    Ok(())
}
