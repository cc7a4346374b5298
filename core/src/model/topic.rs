//! Topics, routing keys, and the [`Pattern`]s that match them.
//!
//! A topic and a routing key are the same thing with `/` and `.` swapped. Matching is done on the topic form.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

/// Matching costs time for each level, so a pattern's depth is bounded.
pub const LEVELS_MAX: usize = 128;

/// Turns a topic into a routing key, or back.
pub fn swap_separators(name: &[u8]) -> Cow<'_, [u8]> {
    let swap = |byte: &u8| match byte {
        b'/' => b'.',
        b'.' => b'/',
        other => *other,
    };
    match name.iter().any(|byte| swap(byte) != *byte) {
        true => name.iter().map(swap).collect(),
        false => name.into(),
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FilterError {
    #[error("a topic filter cannot be empty")]
    Empty,
    #[error("a topic filter cannot hold a NUL character")]
    Nul,
    #[error("`+` and `#` must each be a whole level, and `#` the last")]
    Wildcard,
    #[error("a topic filter can have at most {LEVELS_MAX} levels and 65535 bytes")]
    TooLong,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Level {
    Word(Box<[u8]>),
    One,
    /// Zero or more levels.
    Many,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pattern {
    pub(crate) levels: Vec<Level>,
    /// A filter that starts with a wildcard matches no topic that starts with `$` (MQTT 5, 4.7.2).
    pub(crate) skips_system_topics: bool,
}

impl Pattern {
    /// A topic filter, such as `plant/+/temp` or `plant/#`.
    pub fn from_filter(filter: &str) -> Result<Self, FilterError> {
        match filter {
            "" => return Err(FilterError::Empty),
            _ if filter.contains('\0') => return Err(FilterError::Nul),
            _ if filter.len() > usize::from(u16::MAX) => return Err(FilterError::TooLong),
            _ => {}
        }
        let depth = filter.split('/').count();
        if depth > LEVELS_MAX {
            return Err(FilterError::TooLong);
        }
        let levels = filter.split('/').enumerate().map(|(index, level)| match level {
            "+" => Ok(Level::One),
            "#" if index + 1 == depth => Ok(Level::Many),
            _ if level.contains(['+', '#']) => Err(FilterError::Wildcard),
            _ => Ok(Level::Word(level.as_bytes().into())),
        });
        Ok(Self { levels: levels.collect::<Result<_, _>>()?, skips_system_topics: filter.starts_with(['+', '#']) })
    }

    /// A binding key, such as `plant.*.temp` or `#.temp`.
    pub fn from_binding_key(key: &[u8]) -> Self {
        Self::from_levels(&swap_separators(key), |level| match level {
            b"*" => Level::One,
            b"#" => Level::Many,
            _ => Level::Word(level.into()),
        })
    }

    /// Matches this one topic, whatever characters it holds.
    pub fn exactly(topic: &[u8]) -> Self {
        Self::from_levels(topic, |level| Level::Word(level.into()))
    }

    /// Matches at least every topic that starts with these bytes.
    pub fn starting_with(prefix: &[u8]) -> Self {
        let mut levels: Vec<Level> =
            prefix.split(|byte| *byte == b'/').map(|level| Level::Word(level.into())).collect();
        // The last level is only the start of one.
        levels.pop();
        levels.push(Level::Many);
        Self { levels, skips_system_topics: false }
    }

    pub fn everything() -> Self {
        Self { levels: vec![Level::Many], skips_system_topics: false }
    }

    /// Whether the pattern is within [`LEVELS_MAX`], as one made from a filter always is.
    pub fn is_within_limits(&self) -> bool {
        self.levels.len() <= LEVELS_MAX
    }

    pub(crate) fn is_one_topic(&self) -> bool {
        self.levels.iter().all(|level| matches!(level, Level::Word(_)))
    }

    /// Whether it is more than wildcards.
    pub(crate) fn has_word(&self) -> bool {
        has_word(&self.levels)
    }

    /// As [`Self::from_binding_key`] would take it.
    pub(crate) fn binding_key(&self) -> Vec<u8> {
        swap_separators(&self.spelled(b"*")).into()
    }

    /// As a topic filter, to be shown.
    pub(crate) fn filter(&self) -> String {
        String::from_utf8_lossy(&self.spelled(b"+")).into()
    }

    fn spelled(&self, one_level: &[u8]) -> Vec<u8> {
        let levels = self.levels.iter().map(|level| match level {
            Level::Word(word) => word,
            Level::One => one_level,
            Level::Many => b"#",
        });
        levels.collect::<Vec<_>>().join(&b'/')
    }

    pub fn matches(&self, topic: &[u8]) -> bool {
        !(self.skips_system_topics && is_system(topic)) && levels_match(&self.levels, topic, |a, b| a == b)
    }

    fn from_levels(topic: &[u8], level: impl Fn(&[u8]) -> Level) -> Self {
        Self { levels: levels(topic).map(level).collect(), skips_system_topics: false }
    }
}

/// `is_same` compares a word of the pattern with a level of the topic.
pub(super) fn levels_match(pattern: &[Level], topic: &[u8], is_same: impl Fn(&[u8], &[u8]) -> bool) -> bool {
    // As in a glob, only the latest `Many` ever needs to take more levels.
    let (mut topic, mut at, mut retry) = (levels(topic), 0, None);
    loop {
        if pattern.get(at) == Some(&Level::Many) {
            at += 1;
            retry = Some((at, topic.clone()));
            continue;
        }
        match (pattern.get(at), topic.next()) {
            (None, None) => return true,
            (Some(_), None) => return false,
            (Some(Level::One), Some(_)) => at += 1,
            (Some(Level::Word(word)), Some(level)) if is_same(word, level) => at += 1,
            _ => {
                let Some((after_many, from)) = &mut retry else { return false };
                from.next();
                (at, topic) = (*after_many, from.clone());
            }
        }
    }
}

pub(super) fn has_word(pattern: &[Level]) -> bool {
    pattern.iter().any(|level| matches!(level, Level::Word(_)))
}

/// The empty routing key has no levels, so `*` does not match it and `#` does.
pub(crate) fn levels(topic: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    topic.split(|byte| *byte == b'/').skip(usize::from(topic.is_empty()))
}

/// A topic that is too short to be that deep is not looked at.
pub fn is_deeper_than(topic: &[u8], most: usize) -> bool {
    topic.len() >= most && levels(topic).nth(most).is_some()
}

pub(crate) fn is_system(topic: &[u8]) -> bool {
    topic.first() == Some(&b'$')
}
