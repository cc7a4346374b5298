//! Subscribing to channels, by name or by glob pattern.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use triq_core::topic::Pattern;
use triq_core::{SubscribeOptions, TopicFilter, TopicMessage};

use super::{Command, CommandResult};
use crate::glob;
use crate::reply::{Error, Writer};
use crate::request::Args;
use crate::state::ConnectionState;

const SUBSCRIPTIONS_MAX: usize = 100_000;
pub(super) const NAME_BYTES_MAX: usize = 1024;
/// Messages only wait here while the reply to an `EXEC` is being written.
const HELD_MAX: usize = 10_000;

pub(super) const COMMANDS: &[Command] = &[
    Command::alone("subscribe", -2, |state, args| Box::pin(subscribe(state, args, Kind::Channel))).even_if_subscribed(),
    Command::alone("psubscribe", -2, |state, args| Box::pin(subscribe(state, args, Kind::Pattern)))
        .even_if_subscribed(),
    Command::alone("unsubscribe", -1, |state, args| Box::pin(unsubscribe(state, args, Kind::Channel)))
        .even_if_subscribed(),
    Command::alone("punsubscribe", -1, |state, args| Box::pin(unsubscribe(state, args, Kind::Pattern)))
        .even_if_subscribed(),
    Command::alone("ssubscribe", -2, |state, args| Box::pin(subscribe(state, args, Kind::Shard))).even_if_subscribed(),
    Command::alone("sunsubscribe", -1, |state, args| Box::pin(unsubscribe(state, args, Kind::Shard)))
        .even_if_subscribed(),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Channel,
    Pattern,
    /// A channel under the commands of Redis Cluster, whose replies have other names and their own count.
    Shard,
}

impl Kind {
    fn prefix(self) -> &'static [u8] {
        match self {
            Self::Channel => b"",
            Self::Pattern => b"p",
            Self::Shard => b"s",
        }
    }
}

type Name = (Kind, Arc<[u8]>);

#[derive(Default)]
pub(crate) struct Subscriptions {
    keys: BTreeMap<Name, u64>,
    names: HashMap<u64, Name>,
    last_key: u64,
    shard_count: usize,
    held: VecDeque<TopicMessage>,
}

impl Subscriptions {
    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub(super) fn patterns(&self) -> impl Iterator<Item = &[u8]> {
        let from_first = self.keys.range((Kind::Pattern, Arc::from([]))..).map(|(name, _)| name);
        from_first.take_while(|(kind, _)| *kind == Kind::Pattern).map(|(_, pattern)| &pattern[..])
    }

    /// Each channel and pattern, with whether it is a pattern.
    pub(super) fn all(&self) -> impl Iterator<Item = (&[u8], bool)> {
        self.keys.keys().map(|(kind, name)| (&name[..], *kind == Kind::Pattern))
    }

    /// Of channels, of patterns and of shard channels.
    pub(super) fn counts(&self) -> [usize; 3] {
        let patterns = self.patterns().count();
        [self.keys.len() - patterns - self.shard_count, patterns, self.shard_count]
    }

    pub(crate) fn has_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub(crate) fn hold(&mut self, message: TopicMessage) {
        if self.held.len() == HELD_MAX {
            self.held.pop_front();
            metrics::counter!("triq_topic_messages_dropped_total", "reason" => "slow_subscriber").increment(1);
        }
        self.held.push_back(message);
    }

    pub(crate) fn write_held(&mut self, out: &mut Writer) {
        for message in self.held.drain(..) {
            let Some((kind, name)) = self.names.get(&message.key) else { continue };
            let parts = message.message.parts();
            out.push(if *kind == Kind::Pattern { 4 } else { 3 });
            out.joined(&[kind.prefix(), b"message"]);
            out.bulk(name);
            if *kind == Kind::Pattern {
                out.bulk(parts.address.topic());
            }
            out.bulk(parts.body);
        }
    }
}

fn confirm(state: &mut ConnectionState, kind: Kind, what: &str, name: Option<&[u8]>) {
    let out = state.pipeline.reply();
    out.push(3);
    out.joined(&[kind.prefix(), what.as_bytes()]);
    if let Some(name) = name {
        out.bulk(name)
    } else {
        out.null()
    }
    let Subscriptions { keys, shard_count, .. } = &state.subscriptions;
    out.count(if kind == Kind::Shard { *shard_count } else { keys.len() - shard_count } as u64);
}

/// The subscribe commands give one reply for each name, which the reply to an `EXEC` has no place for.
fn refuse_in_multi(state: &ConnectionState) -> CommandResult {
    if state.multi.is_running() { Err(Error::fixed("ERR Command not allowed inside a transaction")) } else { Ok(()) }
}

async fn subscribe(state: &mut ConnectionState, args: Args<'_>, kind: Kind) -> CommandResult {
    refuse_in_multi(state)?;
    if args.iter().any(|name| name.len() > NAME_BYTES_MAX)
        || state.subscriptions.keys.len() + args.len() > SUBSCRIPTIONS_MAX
    {
        return Err(Error::fixed("ERR a connection can have 100000 subscriptions, with names of up to 1024 bytes"));
    }
    let pattern = |word| match kind {
        Kind::Channel | Kind::Shard => Pattern::exactly(word),
        Kind::Pattern => Pattern::starting_with(glob::literal_prefix(word)),
    };
    args.iter().try_for_each(|word| state.client.check_subscription(&pattern(word)))?;
    for word in args.iter() {
        let (all, name): (_, Name) = (&mut state.subscriptions, (kind, word.into()));
        if !all.keys.contains_key(&name) {
            all.last_key += 1;
            all.shard_count += usize::from(kind == Kind::Shard);
            all.keys.insert(name.clone(), all.last_key);
            all.names.insert(all.last_key, name.clone());
            let filter = (kind == Kind::Pattern)
                .then(|| Arc::new(move |topic: &[u8]| glob::matches(&name.1, topic)) as TopicFilter);
            state.client.subscribe_filtered(all.last_key, pattern(word), SubscribeOptions::default(), filter).await?;
        }
        confirm(state, kind, "subscribe", Some(word));
    }
    Ok(())
}

async fn unsubscribe(state: &mut ConnectionState, args: Args<'_>, kind: Kind) -> CommandResult {
    refuse_in_multi(state)?;
    let names: Vec<Name> = match args.len() {
        0 => state.subscriptions.keys.keys().filter(|name| name.0 == kind).cloned().collect(),
        _ => args.iter().map(|word| (kind, word.into())).collect(),
    };
    if names.is_empty() {
        confirm(state, kind, "unsubscribe", None);
    }
    for name in names {
        if let Some(key) = state.subscriptions.keys.remove(&name) {
            state.subscriptions.names.remove(&key);
            state.subscriptions.shard_count -= usize::from(kind == Kind::Shard);
            state.client.unsubscribe(key);
        }
        confirm(state, kind, "unsubscribe", Some(&name.1));
    }
    Ok(())
}

pub(super) fn end_all(state: &mut ConnectionState) {
    std::mem::take(&mut state.subscriptions.keys).into_values().for_each(|key| state.client.unsubscribe(key));
    state.subscriptions.names.clear();
    state.subscriptions.shard_count = 0;
}
