//! Topic aliases (3.3.2.3.4). Each direction has its own, and they last as long as the connection.

use std::collections::HashMap;

use crate::codec::{Code, Fault};

pub(crate) struct InboundAliases {
    max: u16,
    topics: Vec<Box<str>>,
}

impl InboundAliases {
    pub(crate) fn new(max: u16) -> Self {
        Self { max, topics: Vec::new() }
    }

    /// A topic sets the alias, and an empty one reads it.
    pub(crate) fn resolve(&mut self, alias: u16, topic: &str) -> Result<&str, Fault> {
        Fault::new(Code::TOPIC_ALIAS_INVALID, "the topic alias is 0 or over the maximum")
            .when(alias == 0 || alias > self.max)?;
        if self.topics.len() < alias.into() {
            self.topics.resize(alias.into(), Box::default());
        }
        let known = &mut self.topics[usize::from(alias) - 1];
        if !topic.is_empty() && **known != *topic {
            *known = topic.into();
        }
        Fault::protocol("the topic alias has not been set").when(known.is_empty())?;
        Ok(known)
    }
}

/// The aliases that the server sets. The first topics get one each, and keep it.
pub(crate) struct OutboundAliases {
    max: u16,
    aliases: HashMap<Box<[u8]>, u16>,
}

pub(crate) enum Alias {
    Known(u16),
    /// An unused alias. Call [`OutboundAliases::set`] once the client has been sent it.
    Free(u16),
}

impl OutboundAliases {
    /// These two limits bound the memory of a connection's aliases, however many aliases its client would take.
    const COUNT_MAX: u16 = 256;
    const TOPIC_BYTES_MAX: usize = 512;

    pub(crate) fn new(max: u16) -> Self {
        Self { max: max.min(Self::COUNT_MAX), aliases: HashMap::new() }
    }

    pub(crate) fn find(&self, topic: &[u8]) -> Option<Alias> {
        if self.max == 0 || topic.len() > Self::TOPIC_BYTES_MAX {
            return None;
        }
        let next = self.aliases.len() as u16 + 1;
        self.aliases.get(topic).copied().map(Alias::Known).or((next <= self.max).then_some(Alias::Free(next)))
    }

    pub(crate) fn set(&mut self, topic: &[u8], alias: u16) {
        self.aliases.insert(topic.into(), alias);
    }
}
