//! The `MQ` subcommands that look after a queue: `PEEK`, `INFO`, `EXTEND`, `DLQLEN`, `REDRIVE` and `HELP`.

use std::sync::Arc;

use triq_core::{MessageId, QueueInfo, dead_letter_queue_name};

use super::{CommandResult, is, keys, mq, streams};
use crate::reply::Error;
use crate::request::{Args, number};
use crate::state::ConnectionState;

const HELP: [&str; 18] = [
    "MQ <subcommand> <key> [<arg> ...]. Subcommands are:",
    "CREATE <key> [MAXDELIVERY <n>] [ACKTIMEOUT <ms>] [BACKOFF <ms> [<longest-ms>]] [TTL <ms>] [MAXLEN <n>]",
    "       [OVERFLOW <mode>] [LASTVALUE <expression>] [TOPIC <filter>] [DEBOUNCE <ms>] [MAXBYTES <n>]",
    "       [TYPE queue|stream] [FROM <id|$>] [ORDERKEY <expression>] [DEDUP <ms>] [DEDUPKEY <expression>]",
    "PUSH <key> <field> <value> [...]: add a message, and return its id.",
    "POP <key> [COUNT <n>] [BLOCK <ms>]: claim messages.",
    "ACK <key> <id> [...]: finish with claimed messages.",
    "NACK <key> <id> [...]: return claimed messages for another attempt.",
    "EXTEND <key> <id> [...] [TIMEOUT <ms>]: start claims' time-outs afresh.",
    "PEEK <key> [COUNT <n>]: show the oldest ready messages, without claiming them.",
    "INFO <key>: show counts and options.",
    "DLQLEN <key>: count dead letters.",
    "REDRIVE <key> [COUNT <n>]: move dead letters back.",
    "DELAYED <key> [AFTER <id>] [COUNT <n>]: show messages that are not due yet. The key may be $delayed.",
    "CANCEL <key> <id> [...]: delete messages that are not due yet.",
    "SENDNOW <key> <id> [...]: make messages due.",
    "TRIGGER <key> <callback> [DEBOUNCE <ms>]: run a command after arrivals. An empty callback removes it.",
    "PUBLISH <key> <field> <value> [...]: add a message when TXN COMMIT comes.",
];

pub(super) fn help(state: &mut ConnectionState, _: Args<'_>) -> CommandResult {
    let out = state.pipeline.reply();
    out.array(HELP.len());
    HELP.into_iter().for_each(|line| out.status(line));
    Ok(())
}

pub(super) async fn existing(state: &mut ConnectionState, key: &[u8]) -> Result<Arc<QueueInfo>, Error> {
    let queue = keys::queue_to_read(state, key).await?.ok_or(Error::NO_QUEUE)?;
    Ok(state.broker.queues().as_queue(queue))
}

fn count_option(args: Args<'_>, subcommand: &str) -> Result<Option<u64>, Error> {
    match args.len() {
        1 => Ok(None),
        3 if is(&args[1], "count") => mq::count(&args[2]).map(Some),
        _ => Err(mq::arity(subcommand)),
    }
}

/// `MQ PEEK key [COUNT n]`
pub(super) async fn peek(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let max = count_option(args, "peek")?.unwrap_or(1).try_into().unwrap_or(u32::MAX);
    let queue = existing(state, &args[0]).await?;
    let found = state.broker.queues().peek_ready(queue.id, MessageId::MIN..=MessageId::MAX, max).await?;
    streams::write_entries(state.pipeline.reply(), &found);
    Ok(())
}

/// `MQ EXTEND key id [id …] [TIMEOUT ms]`
pub(super) async fn extend(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let has_timeout = args.len() > 3 && is(&args[args.len() - 2], "timeout");
    let timeout =
        || number(&args[args.len() - 1]).filter(|ms| *ms > 0).ok_or(Error::fixed("ERR invalid TIMEOUT value"));
    let timeout_ms = has_timeout.then(timeout).transpose()?;
    let ids = mq::message_ids(args.skip(1).iter().take(args.len() - if has_timeout { 3 } else { 1 }))?;
    let extended = match state.unlocked_queue(&args[0])? {
        Some(queue) => keys::or_empty(state.broker.queues().extend_claims(queue.id, ids, timeout_ms).await)?,
        None => 0,
    };
    state.pipeline.reply().count(extended);
    Ok(())
}

fn dead_letter_queue(state: &ConnectionState, key: &[u8]) -> Option<Arc<QueueInfo>> {
    // A stream's first group goes on using the dead-letter queue that it had as a queue.
    let first_group = state.queue(key).filter(|queue| queue.spec.is_first_group());
    let name = first_group.as_ref().and_then(|group| group.spec.group_of()).or(str::from_utf8(key).ok())?;
    state.queue(dead_letter_queue_name(name).as_bytes())
}

async fn count_dead_letters(state: &mut ConnectionState, key: &[u8]) -> Result<u64, Error> {
    let Some(queue) = dead_letter_queue(state, key) else { return Ok(0) };
    Ok(keys::or_empty(state.broker.queues().inspect(queue.id).await)?.total().count)
}

/// `MQ DLQLEN key`
pub(super) async fn dead_letter_count(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let count = count_dead_letters(state, &args[0]).await?;
    state.pipeline.reply().count(count);
    Ok(())
}

/// `MQ REDRIVE key [COUNT n]`. The key is a queue with a dead-letter queue of its own, or any queue of dead letters.
pub(super) async fn redrive(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let max = count_option(args, "redrive")?.unwrap_or(u64::MAX);
    let named = existing(state, &args[0]).await?;
    let source = match dead_letter_queue(state, &args[0]) {
        None if named.spec.max_deliveries.is_none() => Some(named),
        own => own,
    };
    let moved = if let Some(source) = source { state.broker.queues().redrive(&source, max).await? } else { 0 };
    state.pipeline.reply().count(moved);
    Ok(())
}

/// `MQ INFO key`. An option that is not set is nil.
pub(super) async fn info(state: &mut ConnectionState, args: Args<'_>) -> CommandResult {
    let named = keys::queue_to_read(state, &args[0]).await?.ok_or(Error::NO_QUEUE)?;
    // A queue that has become a stream keeps the rules for what arrives, and its first group has those for consumers.
    let (queue, dedup_ms) = (
        state.broker.queues().as_queue(named.clone()),
        state.broker.definitions().extended_rules(named.id).dedup_window_ms(),
    );
    let (stats, rules, spec) = (state.broker.queues().inspect(queue.id).await?, &queue.rules, &named.spec);
    let kind = if spec.is_stream() { "stream" } else { spec.group_of().map_or("queue", |_| "group") };
    let numbers = [
        ("ready", Some(stats.ready.count)),
        ("claimed", Some(stats.unacked.count)),
        ("delayed", Some(stats.delayed.count)),
        ("dead-letters", Some(count_dead_letters(state, &args[0]).await?)),
        ("bytes", Some(stats.total().bytes)),
        ("consumers", Some(stats.consumers.into())),
        ("oldest-age-ms", stats.oldest.map(|oldest| state.broker.now().ms_since(oldest))),
        ("acknowledged", Some(stats.counters.acknowledged)),
        ("maxdelivery", rules.attempts_max.map(u64::from)),
        ("acktimeout", Some(rules.ack_timeout_ms)),
        ("backoff", rules.backoff.map(|backoff| backoff.first_ms)),
        ("ttl", named.rules.ttl_ms),
        ("maxlen", named.rules.max_length),
        ("debounce", Some(named.rules.trigger_window_ms)),
        ("maxbytes", named.rules.max_length_bytes),
        ("dedup", dedup_ms),
    ];
    let texts = [
        ("overflow", Some(rules.overflow.name())),
        ("lastvalue", spec.last_value.as_deref()),
        ("topic", spec.topic_filter.as_deref()),
        ("trigger", spec.trigger.as_ref().map(|trigger| trigger.text.as_str())),
        ("type", Some(kind)),
        ("orderkey", spec.order_key()),
        ("dedupkey", spec.dedup_key()),
    ];
    let out = state.pipeline.reply();
    out.map(numbers.len() + texts.len());
    for (name, number) in numbers {
        out.bulk(name);
        if let Some(number) = number { out.count(number) } else { out.null() }
    }
    for (name, text) in texts {
        out.bulk(name);
        if let Some(text) = text { out.bulk(text) } else { out.null() }
    }
    Ok(())
}
