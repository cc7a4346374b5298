//! `PUBSUB`: who subscribes, on all nodes. As in Redis, a channel's count leaves out the subscribers of patterns.

use std::collections::HashSet;

use triq_core::ReportSubject;
use triq_core::topic::Pattern;

use super::{Command, CommandResult, clients};
use crate::glob;
use crate::reply::Error;
use crate::request::Args;
use crate::state::ConnectionState;

const NAMES_MAX: usize = 1024;
const CHANNELS_MAX: usize = 100_000;

pub(super) const COMMANDS: &[Command] = &[Command::group(
    "pubsub",
    &[
        Command::alone("numsub", -2, |state, args| Box::pin(count(state, args))),
        Command::alone("shardnumsub", -2, |state, args| Box::pin(count(state, args))),
        Command::alone("numpat", 2, |state, _| Box::pin(count_patterns(state))),
        Command::alone("channels", -2, |state, args| Box::pin(channels(state, args))),
        Command::alone("shardchannels", -2, |state, args| Box::pin(channels(state, args))),
    ],
)];

/// `PUBSUB NUMSUB [channel …]`
async fn count(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if args.len() > NAMES_MAX || args.iter().any(|name| name.len() > super::subscriptions::NAME_BYTES_MAX) {
        return Err(Error::fixed("ERR PUBSUB NUMSUB takes 1024 names, of up to 1024 bytes"));
    }
    args.iter().try_for_each(|name| state.client.check_subscription(&Pattern::exactly(name)))?;
    let (vhost, names) = (state.vhost().to_owned(), args.iter().map(<[u8]>::to_vec).collect());
    let counts = state.broker.monitor().subscriber_counts(vhost, names).await;
    let out = state.pipeline.reply();
    out.array(2 * args.len());
    for (name, count) in args.iter().zip(counts) {
        out.bulk(name);
        out.count(count);
    }
    Ok(())
}

/// `PUBSUB NUMPAT`: how many different patterns are subscribed to in the virtual host.
async fn count_patterns(state: &mut ConnectionState) -> CommandResult {
    let rows = clients::ask_all(state, ReportSubject::RespPatterns).await;
    let hashes = rows.iter().filter(|row| row["vhost"] == state.vhost()).filter_map(|row| row["hashes"].as_array());
    let count = hashes.flatten().filter_map(|hash| hash.as_u64()).collect::<HashSet<_>>().len();
    state.pipeline.reply().count(count as u64);
    Ok(())
}

/// `PUBSUB CHANNELS [pattern]`. It shows only what the user may subscribe to.
async fn channels(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    if args.len() > 1 {
        return Err(Error::arity("pubsub|channels"));
    }
    let (vhost, pattern) = (state.vhost().to_owned(), args.get(0).unwrap_or(b"*"));
    let prefix = glob::literal_prefix(pattern).to_vec();
    let found = state.broker.monitor().subscribed_topics(vhost, prefix, CHANNELS_MAX).await;
    let mut names = found.ok_or(Error::fixed("ERR too many channels start as this pattern does"))?;
    names.retain(|name| {
        glob::matches(pattern, name) && state.client.check_subscription(&Pattern::exactly(name)).is_ok()
    });
    let out = state.pipeline.reply();
    out.array(names.len());
    names.iter().for_each(|name| out.bulk(name));
    Ok(())
}
