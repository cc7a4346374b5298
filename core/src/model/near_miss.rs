//! [`Miss`]: why a pattern that was probably meant for a topic does not match it.

use serde::{Deserialize, Serialize};

use super::topic::{self, Level, Pattern, has_word};

/// Comparing two words takes the product of their lengths, and nobody mistypes one that is longer.
const SPELLED_BYTES_MAX: usize = 100;
/// A topic is compared with very many patterns, so a longer one has no near misses.
const TOPIC_BYTES_MAX: usize = 512;

/// In the order of how sure it is that the one was meant for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Miss {
    Spaces,
    Case,
    Separators,
    Wildcard,
    SystemTopic,
    OtherVhost,
    Spelling,
    OtherExchange,
    Headers,
    ExtraLevel,
    MissingLevel,
}

impl Miss {
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Spaces => "They differ in spaces.",
            Self::Case => "They differ in upper and lower case.",
            Self::Separators => "A topic has / between its levels, and a routing key has a dot.",
            Self::Wildcard => {
                "Its wildcard is taken literally. A topic filter has + and #, a topic exchange has * and #, and a direct \
                 exchange has none."
            }
            Self::SystemTopic => "A filter that starts with a wildcard matches no topic that starts with $.",
            Self::OtherVhost => "It matches, but in another virtual host.",
            Self::Spelling => "They are spelled differently.",
            Self::OtherExchange => "It matches, but on an exchange that the message does not pass.",
            Self::Headers => "The message lacks the headers that it asks for.",
            Self::ExtraLevel => "The message has one level too many.",
            Self::MissingLevel => "The message has one level too few.",
        }
    }

    /// For two names that are not the same.
    pub(crate) fn between(wanted: &[u8], given: &[u8]) -> Option<Self> {
        WORD_MISSES.into_iter().find(|(_, is_alike)| is_alike(wanted, given)).map(|(miss, _)| miss)
    }

    /// For a pattern that does not match the topic.
    pub(crate) fn of(pattern: &Pattern, topic: &[u8]) -> Option<Self> {
        if topic.len() > TOPIC_BYTES_MAX {
            return None;
        }
        let levels = &pattern.levels[..];
        let fits = |levels: &[Level], topic: &[u8]| topic::levels_match(levels, topic, |a, b| a == b);
        let by_words = || WORD_MISSES.into_iter().find(|(_, is_alike)| topic::levels_match(levels, topic, is_alike));
        let separators = || topic.iter().enumerate().filter(|(_, byte)| **byte == b'/').map(|(at, _)| at);
        match () {
            () if fits(levels, topic) => has_word(levels).then_some(Self::SystemTopic),
            () if has_word(levels) && fits(levels, &topic::swap_separators(topic)) => Some(Self::Separators),
            () if with_wildcards(levels).is_some_and(|levels| fits(&levels, topic)) => Some(Self::Wildcard),
            () if let Some((miss, _)) = by_words() => Some(miss),
            () if !has_word(levels) => None,
            () if separators().next_back().is_some_and(|at| fits(levels, &topic[..at])) => Some(Self::ExtraLevel),
            () if separators().next().is_some_and(|at| fits(levels, &topic[at + 1..])) => Some(Self::ExtraLevel),
            () => {
                let shorter = [&levels[1..], &levels[..levels.len() - 1]];
                shorter.into_iter().any(|it| has_word(it) && fits(it, topic)).then_some(Self::MissingLevel)
            }
        }
    }
}

type IsAlike = fn(&[u8], &[u8]) -> bool;

/// Each allows what those before it allow.
const WORD_MISSES: [(Miss, IsAlike); 3] = [
    (Miss::Spaces, |a, b| a.trim_ascii() == b.trim_ascii()),
    (Miss::Case, |a, b| a.trim_ascii().eq_ignore_ascii_case(b.trim_ascii())),
    (Miss::Spelling, is_spelled_alike),
];

/// Words that differ only in their digits name different things, such as two devices.
fn is_spelled_alike(a: &[u8], b: &[u8]) -> bool {
    let (a, b) = (a.trim_ascii(), b.trim_ascii());
    let slips_max = (a.len().max(b.len()) / 3).min(2);
    if a.len().abs_diff(b.len()) > slips_max || a.len() > SPELLED_BYTES_MAX {
        return a.eq_ignore_ascii_case(b);
    }
    let (a, b) = (a.to_ascii_lowercase(), b.to_ascii_lowercase());
    let digits = |word: &[u8]| word.iter().copied().filter(u8::is_ascii_digit).collect::<Vec<_>>();
    digits(&a) == digits(&b) && strsim::generic_damerau_levenshtein(&a, &b) <= slips_max
}

/// The levels with every protocol's wildcards honoured. `None` if that changes nothing.
fn with_wildcards(levels: &[Level]) -> Option<Vec<Level>> {
    let wildcard = |level: &Level| match level {
        Level::Word(word) if matches!(**word, [b'+' | b'*']) => Some(Level::One),
        Level::Word(word) if matches!(**word, [b'#']) => Some(Level::Many),
        _ => None,
    };
    levels.iter().find_map(wildcard)?;
    Some(levels.iter().map(|level| wildcard(level).unwrap_or_else(|| level.clone())).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_usual_slip_is_named_and_unrelated_topics_are_not() {
        for (filter, topic, miss) in [
            ("shop/+/orders", "shop/eu/orders ", Some(Miss::Spaces)),
            ("shop/+/orders", "Shop/eu/orders", Some(Miss::Case)),
            ("shop/+/orders", "shop.eu.orders", Some(Miss::Separators)),
            ("shop/*/orders", "shop/eu/orders", Some(Miss::Wildcard)),
            ("+/load", "$SYS/load", Some(Miss::SystemTopic)),
            ("shop/+/orders", "shop/eu/odrers", Some(Miss::Spelling)),
            ("shop/#", "shops/eu", Some(Miss::Spelling)),
            ("shop/+/orders", "shop/eu/orders/", Some(Miss::ExtraLevel)),
            ("shop/+/orders", "/shop/eu/orders", Some(Miss::ExtraLevel)),
            ("shop/+/orders", "shop/eu", Some(Miss::MissingLevel)),
            ("shop/+/orders", "plant/eu/temperature", None),
            ("device/sensor17", "device/sensor18", None),
            ("a/b", "a/c", None),
            ("+", "a/b", None),
            ("a/#", "b/c", None),
        ] {
            assert_eq!(Miss::of(&Pattern::from_filter(filter).unwrap(), topic.as_bytes()), miss, "{filter} {topic}");
        }
    }
}
