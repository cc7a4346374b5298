//! [`Rights`]: a [`Permission`] or a source's grant, with its placeholders filled in, ready to be matched.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use fancy_regex::{Regex, RegexBuilder};

use super::granted::{Scopes, TopicRules};
use super::user::{Permission, TopicPermission};
use crate::model::client_events::FIRST_LEVEL;
use crate::model::message::TOPIC_EXCHANGE;
use crate::model::rights::Right;
use crate::model::spec::SpecError;
use crate::model::topic::{Level, Pattern};

const BACKTRACKS_MAX: usize = 100_000;
const COMPILED_BYTES_MAX: usize = 1 << 20;
/// Stands for a client id where there is none.
const MATCHES_NOTHING: &str = r"[^\s\S]";

/// What the placeholders stand for.
#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub username: &'a str,
    pub vhost: &'a str,
    pub client_id: Option<&'a str>,
}

impl Values<'_> {
    /// In one pass, so that a value which looks like a placeholder stays as it is.
    fn fill(self, mut text: &str, write: impl Fn(Option<&str>) -> Option<String>) -> Option<String> {
        let (username, vhost) = (Some(self.username), Some(self.vhost));
        // The last three are RabbitMQ's spellings.
        let placeholders = [
            ("${clientid}", self.client_id),
            ("${username}", username),
            ("{client_id}", self.client_id),
            ("{username}", username),
            ("{vhost}", vhost),
        ];
        let mut filled = String::new();
        while let Some(next) = text.chars().next() {
            match placeholders.iter().find_map(|(name, value)| Some((text.strip_prefix(name)?, *value))) {
                Some((rest, value)) => (filled, text) = (filled + &write(value)?, rest),
                None => {
                    filled.push(next);
                    text = &text[next.len_utf8()..];
                }
            }
        }
        Some(filled)
    }

    fn expression(self, text: &str) -> String {
        let quoted = |value: Option<&str>| {
            Some(value.map_or(MATCHES_NOTHING.into(), |value| format!("(?:{})", fancy_regex::escape(value))))
        };
        self.fill(text, quoted).unwrap_or_default()
    }

    /// A value is only ever part of one level, and never a wildcard. Otherwise the client `a/b` would pass for `a`.
    pub(super) fn filter(self, text: &str) -> Option<Pattern> {
        let plain =
            |value: Option<&str>| value.filter(|it| !it.is_empty() && !it.contains(['/', '+', '#'])).map(String::from);
        let pattern = Pattern::from_filter(&self.fill(text, plain)?).ok()?;
        Some(Pattern { skips_system_topics: false, ..pattern })
    }
}

/// Compiled when it is first needed, since most of a fleet's connections never name a queue.
pub(super) struct Expression {
    text: String,
    compiled: OnceLock<Option<Box<Regex>>>,
}

fn compile(text: &str) -> Result<Regex, String> {
    RegexBuilder::new(text)
        .backtrack_limit(BACKTRACKS_MAX)
        .delegate_size_limit(COMPILED_BYTES_MAX)
        .build()
        .map_err(|error| error.to_string())
}

impl Expression {
    pub(super) fn new(text: &str, values: Values<'_>) -> Self {
        Self { text: values.expression(text), compiled: OnceLock::new() }
    }

    fn matches_all(&self) -> bool {
        matches!(self.text.as_str(), ".*" | "^.*" | "^.*$" | ".*$")
    }

    pub(super) fn matches(&self, name: &[u8]) -> bool {
        if self.text.is_empty() || self.matches_all() {
            return !self.text.is_empty();
        }
        let regex = self.compiled.get_or_init(|| compile(&self.text).ok().map(Box::new));
        regex.as_ref().is_some_and(|regex| regex.is_match(&String::from_utf8_lossy(name)).unwrap_or(false))
    }
}

struct ToWriteAndRead<T>(T, T);

impl<T> ToWriteAndRead<T> {
    fn to(&self, right: Right) -> &T {
        if right == Right::Read { &self.1 } else { &self.0 }
    }
}

struct Filters {
    allowed: Box<[Pattern]>,
    denied: Box<[Pattern]>,
}

impl Filters {
    fn new(texts: &[String], values: Values<'_>) -> Self {
        let denied = texts.iter().filter_map(|text| text.strip_prefix(TopicPermission::DENY));
        Self {
            allowed: texts.iter().filter_map(|text| values.filter(text)).collect(),
            // A denial that cannot be filled in must not be lost.
            denied: denied.map(|text| values.filter(text).unwrap_or_else(Pattern::everything)).collect(),
        }
    }

    fn allow(&self, asked: &Pattern) -> bool {
        self.allowed.iter().any(|it| covers(it, asked)) && !self.deny(asked)
    }

    fn deny(&self, asked: &Pattern) -> bool {
        self.denied.iter().any(|it| overlaps(it, asked))
    }
}

pub(super) struct Permitted {
    configure: Expression,
    names: ToWriteAndRead<Expression>,
    topics: Option<ToWriteAndRead<Filters>>,
    routing_keys: BTreeMap<String, ToWriteAndRead<Expression>>,
}

impl Permitted {
    fn names(&self, right: Right) -> &Expression {
        if right == Right::Configure { &self.configure } else { self.names.to(right) }
    }
}

pub(super) enum Rights {
    Stored(Box<Permitted>),
    Topics(TopicRules),
    Scopes(Scopes),
    /// None of its own: an authoriser is asked about everything.
    Asked,
}

impl Rights {
    pub(super) fn new(permission: &Permission, username: &str, vhost: &str, client_id: Option<&str>) -> Self {
        let values = Values { username, vhost, client_id };
        let both =
            |write: &str, read: &str| ToWriteAndRead(Expression::new(write, values), Expression::new(read, values));
        let filters = |texts: &[String]| Filters::new(texts, values);
        let routing_keys = permission.routing_keys.iter();
        Self::Stored(Box::new(Permitted {
            configure: Expression::new(&permission.configure, values),
            names: both(&permission.write, &permission.read),
            topics: permission.topics.as_ref().map(|it| ToWriteAndRead(filters(&it.write), filters(&it.read))),
            routing_keys: routing_keys
                .map(|(exchange, keys)| (exchange.clone(), both(&keys.write, &keys.read)))
                .collect(),
        }))
    }

    pub(super) fn on_name(&self, right: Right, name: &[u8]) -> bool {
        match self {
            Self::Stored(stored) => stored.names(right).matches(name),
            Self::Topics(rules) => rules.on_name(right, name),
            Self::Scopes(scopes) => scopes.on_name(right, name),
            Self::Asked => false,
        }
    }

    pub(super) fn on_every_name(&self, right: Right) -> bool {
        match self {
            Self::Stored(stored) => stored.names(right).matches_all(),
            Self::Topics(_) | Self::Asked => false,
            Self::Scopes(scopes) => scopes.on_every_name(right),
        }
    }

    /// `None` is every key.
    pub(super) fn on_routing_key(&self, right: Right, exchange: &str, key: Option<&[u8]>) -> bool {
        match self {
            Self::Stored(stored) => {
                let keys = stored.routing_keys.get(exchange).map(|keys| keys.to(right));
                keys.is_none_or(|keys| key.map_or(keys.matches_all(), |key| keys.matches(key)))
            }
            Self::Topics(_) => true,
            Self::Scopes(scopes) => scopes.on_routing_key(right, exchange, key),
            Self::Asked => false,
        }
    }

    /// Whether some topics are told from others.
    pub(super) fn narrows_topics(&self) -> bool {
        match self {
            Self::Stored(stored) => stored.topics.is_some() || stored.routing_keys.contains_key(TOPIC_EXCHANGE),
            Self::Topics(_) | Self::Asked => true,
            Self::Scopes(scopes) => scopes.narrows_topics(),
        }
    }

    /// On all that the pattern matches.
    pub(super) fn on_topics(&self, right: Right, pattern: &Pattern) -> bool {
        // Whoever reads names a binding key. Whoever writes names routing keys, of which a wildcard stands for any.
        let key = || (right == Right::Read || pattern.is_one_topic()).then(|| pattern.binding_key());
        let by_key = || self.on_routing_key(right, TOPIC_EXCHANGE, key().as_deref());
        let stored = match self {
            Self::Stored(stored) => stored,
            Self::Topics(rules) => return rules.on_topics(right, pattern),
            Self::Scopes(_) | Self::Asked => return by_key(),
        };
        let by_filters = match &stored.topics {
            Some(topics) => topics.to(right).allow(pattern),
            None => self.on_name(right, TOPIC_EXCHANGE.as_bytes()),
        };
        by_filters && (stored.routing_keys.is_empty() || by_key())
    }

    /// Whether these rights are a list of topics, and have nothing against the pattern.
    pub(super) fn leaves_open(&self, right: Right, pattern: &Pattern) -> bool {
        match self {
            Self::Stored(stored) if stored.routing_keys.contains_key(TOPIC_EXCHANGE) => false,
            Self::Stored(stored) => stored.topics.as_ref().is_some_and(|topics| !topics.to(right).deny(pattern)),
            Self::Topics(rules) => !rules.deny(right, pattern),
            Self::Scopes(_) | Self::Asked => false,
        }
    }

    /// As [`Self::on_topics`], by a grant that names `$SYS`. One on all topics was not meant for client events.
    pub(super) fn on_events(&self, right: Right, pattern: &Pattern) -> bool {
        let stored = match self {
            Self::Stored(stored) => stored,
            Self::Topics(rules) => return rules.on_events(right, pattern),
            Self::Scopes(scopes) => return scopes.on_events(right, &pattern.binding_key()),
            Self::Asked => return false,
        };
        let is_named = match &stored.topics {
            Some(topics) => topics.to(right).allowed.iter().any(|it| it.names_system_topics() && covers(it, pattern)),
            None => {
                stored.routing_keys.get(TOPIC_EXCHANGE).is_some_and(|keys| keys.to(right).text.contains(FIRST_LEVEL))
            }
        };
        is_named && self.on_topics(right, pattern)
    }
}

/// Whether a topic filter matches every topic that `asked` does.
pub(super) fn covers(filter: &Pattern, asked: &Pattern) -> bool {
    let mut asked = asked.levels.iter();
    for level in &filter.levels {
        match (level, asked.next()) {
            (Level::Many, _) => return true,
            (Level::One, Some(Level::One | Level::Word(_))) => {}
            (Level::Word(_), Some(word)) if word == level => {}
            _ => return false,
        }
    }
    asked.next().is_none()
}

/// Whether some topic may match both. It errs towards yes.
pub(super) fn overlaps(one: &Pattern, other: &Pattern) -> bool {
    let (mut one, mut other) = (one.levels.iter(), other.levels.iter());
    loop {
        match (one.next(), other.next()) {
            (Some(Level::Many), _) | (_, Some(Level::Many)) | (None, None) => return true,
            (Some(Level::Word(one)), Some(Level::Word(other))) if one != other => return false,
            (Some(_), Some(_)) => {}
            _ => return false,
        }
    }
}

impl Permission {
    fn expressions(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let keys = self.routing_keys.values().flat_map(|keys| [("write", &keys.write), ("read", &keys.read)]);
        [("configure", &self.configure), ("write", &self.write), ("read", &self.read)].into_iter().chain(keys)
    }

    fn filters(&self) -> impl Iterator<Item = &String> {
        self.topics.iter().flat_map(|topics| topics.write.iter().chain(&topics.read))
    }

    pub(super) fn names_the_client(&self) -> bool {
        let mut texts = self.expressions().map(|(_, text)| text).chain(self.filters());
        texts.any(|text| text.contains("${clientid}") || text.contains("{client_id}"))
    }
}

/// Any values will do for finding out whether a text is valid.
const SAMPLE: Values<'static> = Values { username: "u", vhost: "v", client_id: Some("c") };

fn misspelt(field: &'static str, text: &str) -> SpecError {
    SpecError::new(field, format_args!("{text:?} has a placeholder other than ${{clientid}} and ${{username}}"))
}

pub(super) fn check_expression(field: &'static str, text: &str) -> Result<(), SpecError> {
    match SAMPLE.expression(text) {
        _ if matches!(text, "" | ".*") => Ok(()),
        filled if filled.contains("${") => Err(misspelt(field, text)),
        filled => compile(&filled).map(drop).map_err(|error| SpecError::new(field, format_args!("{text:?}: {error}"))),
    }
}

pub(super) fn check(permission: &Permission) -> Result<(), SpecError> {
    permission.expressions().try_for_each(|(field, text)| check_expression(field, text))?;
    permission.filters().try_for_each(|text| {
        let filter = text.strip_prefix(TopicPermission::DENY).unwrap_or(text);
        match SAMPLE.fill(filter, |value| value.map(String::from)).unwrap_or_default() {
            filled if filled.contains("${") => Err(misspelt("topics", text)),
            filled => Pattern::from_filter(&filled)
                .map(drop)
                .map_err(|error| SpecError::new("topics", format_args!("{text:?}: {error}"))),
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::catalog::access::KeyPermission;
    use crate::model::sources::{Glob, Scope, TopicRule};

    const EVENTS: &str = "$SYS/brokers/#";

    fn device(client_id: Option<&str>) -> Rights {
        let topics =
            Some(TopicPermission { write: vec!["d/${clientid}/#".into()], read: vec!["u/${username}".into()] });
        let permission = Permission { write: "^(all|in-${clientid})$".into(), topics, ..Permission::default() };
        Rights::new(&permission, "${clientid}", "/", client_id)
    }

    #[test]
    fn a_value_is_never_read_as_a_pattern() {
        let may_write =
            |client_id, topic: &str| device(client_id).on_topics(Right::Write, &Pattern::exactly(topic.as_bytes()));
        assert!(may_write(Some("a"), "d/a/t") && !may_write(Some("a"), "d/b/t"));
        for client_id in [Some("+"), Some("#"), Some("a/t"), Some(""), None] {
            assert!(!may_write(client_id, "d/a/t") && !may_write(client_id, "d//t"), "{client_id:?}");
        }
        assert!(device(Some("a")).on_topics(Right::Read, &Pattern::exactly(b"u/${clientid}")));
        assert!(
            device(Some(".*")).on_name(Right::Write, b"in-.*") && !device(Some(".*")).on_name(Right::Write, b"in-a")
        );
        assert!(device(None).on_name(Right::Write, b"all") && !device(None).on_name(Right::Write, b"in-"));
    }

    fn filter(text: &str) -> Pattern {
        Pattern::from_filter(text).unwrap()
    }

    fn reading(filters: &[&str]) -> Permission {
        let read = filters.iter().copied().map(String::from).collect();
        Permission { topics: Some(TopicPermission { write: Vec::new(), read }), ..Permission::default() }
    }

    /// Every topic, narrowed by a rule on routing keys.
    fn keyed(read: &str) -> Permission {
        let routing_keys = [(TOPIC_EXCHANGE.into(), KeyPermission { write: "^out".into(), read: read.into() })].into();
        Permission { write: ".*".into(), read: ".*".into(), routing_keys, ..Permission::default() }
    }

    fn stored(permission: &Permission) -> Rights {
        Rights::new(permission, "u", "/", None)
    }

    /// A denial starts with `!`, and a literal rule with `=`.
    fn ruled(rules: &[&str]) -> Rights {
        let rule = |text: &&str| TopicRule {
            allows: !text.starts_with('!'),
            on_write: false,
            on_read: true,
            filter: text.trim_start_matches(['!', '=']).into(),
            is_literal: text.contains('='),
        };
        let values = Values { username: "u", vhost: "/", client_id: None };
        Rights::Topics(TopicRules::new(&rules.iter().map(rule).collect::<Vec<_>>(), values))
    }

    fn scoped(right: Right, globs: [&str; 3]) -> Option<Rights> {
        let globs = globs.map(|glob| Glob::from_iter(glob.split('*').map(String::from)));
        Scopes::within(&[Scope::new(right, globs)], "prod").map(Rights::Scopes)
    }

    #[test]
    fn a_wildcard_is_granted_only_by_one_that_is_as_wide() {
        let rights = stored(&reading(&["a/+"]));
        let allows = |asked| rights.on_topics(Right::Read, &filter(asked));
        assert_eq!(["a/b", "a/+", "a/#", "a/b/c", "a", "b/b"].map(allows), [true, true, false, false, false, false]);
    }

    #[test]
    fn a_wildcard_to_write_needs_every_routing_key() {
        let rights = stored(&keyed("^in"));
        assert!(rights.on_topics(Right::Write, &filter("out/1")) && !rights.on_topics(Right::Write, &filter("out/#")));
        assert!(rights.on_topics(Right::Read, &filter("in/#")) && !rights.on_topics(Right::Read, &filter("out/1")));
    }

    #[test]
    fn client_events_need_a_grant_that_names_them_and_no_denial() {
        let scope = |key| scoped(Right::Read, ["*", "*", key]).unwrap();
        let cases = [
            (stored(&reading(&["$SYS/#"])), true),
            (stored(&reading(&["#"])), false),
            (stored(&reading(&["#", "$SYS/other"])), false),
            (stored(&reading(&["$SYS/#", "#deny $SYS/brokers/a"])), false),
            (stored(&keyed(r"^\$SYS")), true),
            (stored(&keyed(".*")), false),
            (ruled(&["$SYS/#"]), true),
            (ruled(&["#"]), false),
            (ruled(&["!#", "$SYS/#"]), false),
            (scope("$SYS.*"), true),
            (scope("$SYS.other"), false),
            (scope("*"), false),
        ];
        for (number, (rights, expected)) in cases.iter().enumerate() {
            assert_eq!(rights.on_events(Right::Read, &filter(EVENTS)), *expected, "case {number}");
        }
    }

    #[test]
    fn an_authoriser_is_left_only_the_topics_that_a_list_does_not_deny() {
        let left_open = |rights: Rights| ["a", "secret", "+"].map(|it| rights.leaves_open(Right::Read, &filter(it)));
        assert_eq!(left_open(stored(&reading(&["#deny secret"]))), [true, false, false]);
        assert_eq!(left_open(ruled(&["a", "!secret"])), [true, false, false]);
        assert_eq!(left_open(stored(&Permission::default())), [false; 3]);
        assert_eq!(left_open(stored(&Permission { topics: reading(&[]).topics, ..keyed(".*") })), [false; 3]);
    }

    #[test]
    fn a_rule_that_cannot_be_filled_in_allows_nothing_or_denies_everything() {
        let allows = |rules: &[&str], asked| ruled(rules).on_topics(Right::Read, &filter(asked));
        assert!(allows(&["${username}"], "u") && !allows(&["${other}"], "${other}") && !allows(&["${clientid}"], "a"));
        for denial in ["!${clientid}", "!${other}", "!=#/invalid"] {
            assert!(!allows(&[denial, "#"], "a"), "{denial}");
        }
    }

    #[test]
    fn a_literal_rule_is_about_its_own_filter_alone() {
        let allows = |rules: &[&str]| ["a/#", "a/b"].map(|asked| ruled(rules).on_topics(Right::Read, &filter(asked)));
        assert_eq!([allows(&["=a/#"]), allows(&["!=a/#", "#"])], [[true, false], [false, true]]);
    }

    #[test]
    fn a_denial_reaches_queues_without_naming_them() {
        let allows = |rules: &[&str]| ruled(rules).on_name(Right::Read, b"q");
        assert_eq!([allows(&["!other", "$queue/q"]), allows(&["!#", "$queue/q"])], [true, false]);
    }

    #[test]
    fn a_scope_grants_one_right_on_its_own_names_and_keys() {
        assert!(scoped(Right::Write, ["test", "*", "*"]).is_none());
        let narrow = scoped(Right::Write, ["p*", "{vhost}-*", "{vhost}.*"]).unwrap();
        assert!(narrow.on_name(Right::Write, b"prod-a"));
        assert!(!narrow.on_name(Right::Read, b"prod-a") && !narrow.on_name(Right::Write, b"test-a"));
        let keys = [Some(&b"prod.1"[..]), Some(b"test.1"), None];
        assert_eq!(keys.map(|key| narrow.on_routing_key(Right::Write, "prod-a", key)), [true, false, false]);
        assert!(!narrow.on_every_name(Right::Write));

        let wide = scoped(Right::Write, ["*"; 3]).unwrap();
        assert!(wide.on_every_name(Right::Write) && !wide.on_every_name(Right::Read));
        assert!(!wide.narrows_topics() && scoped(Right::Write, ["*", "*", "a.*"]).unwrap().narrows_topics());
    }

    #[test]
    fn the_client_id_is_noticed_in_any_part_and_either_spelling() {
        assert!(keyed("^{client_id}").names_the_client() && reading(&["a/${clientid}"]).names_the_client());
        assert!(!keyed("^{username}").names_the_client());
    }

    #[test]
    fn a_permission_with_a_bad_pattern_or_an_unknown_placeholder_is_refused() {
        for good in [keyed("^${username}"), reading(&["a/${clientid}/#", "#deny a/+"])] {
            assert_eq!(check(&good), Ok(()));
        }
        for bad in [keyed("("), keyed("${user}"), reading(&["a/${user}"]), reading(&["#deny #/a"])] {
            assert!(check(&bad).is_err(), "{bad:?}");
        }
    }

    proptest! {
        #[test]
        fn what_is_covered_matches_no_topic_that_the_filter_does_not(
            filter in "([ab+]/){0,2}[ab+#]",
            key in r"([ab*#]\.){0,2}[ab*#]",
            topics in proptest::collection::vec("([abc]/){0,3}[abc]", 50),
        ) {
            let (filter, asked) = (Pattern::from_filter(&filter).unwrap(), Pattern::from_binding_key(key.as_bytes()));
            prop_assert!(covers(&filter, &filter));
            for topic in topics.iter().map(String::as_bytes).filter(|topic| asked.matches(topic)) {
                prop_assert!(!covers(&filter, &asked) || filter.matches(topic));
            }
        }
    }
}
