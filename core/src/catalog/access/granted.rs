//! The rights that a source of sign-ins grants, ready to be matched.

use super::rights::{Values, covers, overlaps};
use crate::model::client_events::FIRST_LEVEL;
use crate::model::message::TOPIC_EXCHANGE;
use crate::model::rights::Right;
use crate::model::sources::{Glob, Scope, TopicRule};
use crate::model::topic::Pattern;

const NAMES_LEVEL: &[u8] = b"$queue";

/// What rules about topics know a queue, an exchange or a string by.
pub(super) fn name_as_topic(name: &[u8]) -> Pattern {
    Pattern::exactly(&[NAMES_LEVEL, b"/", name].concat())
}

struct Rule {
    allows: bool,
    on_write: bool,
    on_read: bool,
    is_literal: bool,
    filter: Pattern,
}

pub(super) struct TopicRules(Box<[Rule]>);

impl TopicRules {
    pub(super) fn new(rules: &[TopicRule], values: Values<'_>) -> Self {
        let ready = |rule: &TopicRule| {
            let TopicRule { allows, on_write, on_read, .. } = *rule;
            let has_unknown = || rule.filter.replace("${clientid}", "c").replace("${username}", "u").contains("${");
            let filter = match rule.is_literal {
                true => Pattern::from_filter(&rule.filter).ok(),
                false => values.filter(&rule.filter).filter(|_| !has_unknown()),
            };
            let is_literal = rule.is_literal && filter.is_some();
            // A denial that cannot be filled in must not be lost.
            let filter = filter.or_else(|| (!allows).then(Pattern::everything))?;
            Some(Rule { allows, on_write, on_read, is_literal, filter })
        };
        Self(rules.iter().filter_map(ready).collect())
    }

    /// A denial applies if it matches anything that is asked for, or `#` would get round it.
    fn deciding(&self, right: Right, asked: &Pattern, counts: impl Fn(&Rule) -> bool) -> Option<&Rule> {
        let rules = self.0.iter().filter(|rule| if right == Right::Read { rule.on_read } else { rule.on_write });
        rules.filter(|rule| counts(rule)).find(|rule| match (rule.is_literal, rule.allows) {
            (true, _) => rule.filter.levels == asked.levels,
            (false, true) => covers(&rule.filter, asked),
            (false, false) => overlaps(&rule.filter, asked),
        })
    }

    fn allow(&self, right: Right, asked: &Pattern, counts: impl Fn(&Rule) -> bool) -> bool {
        self.deciding(right, asked, counts).is_some_and(|rule| rule.allows)
    }

    pub(super) fn deny(&self, right: Right, asked: &Pattern) -> bool {
        self.deciding(right, asked, |rule| !rule.allows).is_some()
    }

    pub(super) fn on_topics(&self, right: Right, asked: &Pattern) -> bool {
        self.allow(right, asked, |_| true)
    }

    pub(super) fn on_events(&self, right: Right, asked: &Pattern) -> bool {
        self.allow(right, asked, |rule| !rule.allows || rule.filter.names_system_topics())
    }

    pub(super) fn on_name(&self, right: Right, name: &[u8]) -> bool {
        if right == Right::Configure {
            return self.on_name(Right::Write, name) && self.on_name(Right::Read, name);
        }
        let asked = name_as_topic(name);
        // Whoever wrote `#` was thinking of topics, and not of every queue.
        self.allow(right, &asked, |rule| !rule.allows || rule.filter.levels.first() == asked.levels.first())
    }
}

/// Those for one virtual host.
pub(super) struct Scopes(Box<[Scope]>);

impl Scopes {
    /// `None` if there is none for it.
    pub(super) fn within(scopes: &[Scope], vhost: &str) -> Option<Self> {
        let fill = |glob: &Glob| glob.0.iter().map(|piece| piece.replace("{vhost}", vhost)).collect();
        let filled = |it: &Scope| Scope { name: fill(&it.name), routing_key: fill(&it.routing_key), ..it.clone() };
        let found: Box<[_]> = scopes.iter().filter(|it| it.vhost.matches(vhost.as_bytes())).map(filled).collect();
        (!found.is_empty()).then_some(Self(found))
    }

    fn on(&self, right: Right, name: &[u8]) -> impl Iterator<Item = &Scope> {
        self.0.iter().filter(move |scope| scope.right == right && scope.name.matches(name))
    }

    pub(super) fn on_name(&self, right: Right, name: &[u8]) -> bool {
        self.on(right, name).next().is_some()
    }

    pub(super) fn on_every_name(&self, right: Right) -> bool {
        self.0.iter().any(|scope| scope.right == right && scope.name.matches_all())
    }

    /// `None` is every key.
    pub(super) fn on_routing_key(&self, right: Right, exchange: &str, key: Option<&[u8]>) -> bool {
        let mut keys = self.on(right, exchange.as_bytes()).map(|scope| &scope.routing_key);
        keys.any(|keys| key.map_or(keys.matches_all(), |key| keys.matches(key)))
    }

    pub(super) fn on_events(&self, right: Right, key: &[u8]) -> bool {
        let names_them = |keys: &Glob| keys.0.first().is_some_and(|start| start.starts_with(FIRST_LEVEL));
        self.on(right, TOPIC_EXCHANGE.as_bytes()).any(|it| names_them(&it.routing_key) && it.routing_key.matches(key))
    }

    pub(super) fn narrows_topics(&self) -> bool {
        self.on(Right::Write, TOPIC_EXCHANGE.as_bytes()).any(|scope| !scope.routing_key.matches_all())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_rule_allows_queues_only_if_it_names_them() {
        let allows_jobs = |filter: &str| {
            let rule = TopicRule { allows: true, on_read: true, filter: filter.into(), ..TopicRule::default() };
            let values = Values { username: "", vhost: "/", client_id: None };
            TopicRules::new(&[rule], values).on_name(Right::Read, b"jobs")
        };
        assert_eq!(["$queue/#", "$queue/other", "#", "+/jobs"].map(allows_jobs), [true, false, false, false]);
    }

    #[test]
    fn making_a_queue_needs_the_rights_to_both_send_and_receive() {
        let allows = |(on_write, on_read): (bool, bool)| {
            let rule = TopicRule { allows: true, on_write, on_read, filter: "$queue/#".into(), ..TopicRule::default() };
            let values = Values { username: "", vhost: "/", client_id: None };
            TopicRules::new(&[rule], values).on_name(Right::Configure, b"jobs")
        };
        assert_eq!([(true, true), (true, false), (false, true)].map(allows), [true, false, false]);
    }

    proptest! {
        #[test]
        fn nothing_that_is_allowed_reaches_a_denied_topic(
            denied in "([ab+]/){0,2}[ab+#]",
            key in r"([ab*#]\.){0,2}[ab*#]",
            topics in proptest::collection::vec("([abc]/){0,3}[abc]", 50),
        ) {
            let rule = |allows, filter: &str| TopicRule { allows, on_read: true, filter: filter.into(), ..TopicRule::default() };
            let values = Values { username: "", vhost: "/", client_id: None };
            let rules = TopicRules::new(&[rule(false, &denied), rule(true, "#")], values);
            let (denied, asked) = (Pattern::from_filter(&denied).unwrap(), Pattern::from_binding_key(key.as_bytes()));
            for topic in topics.iter().map(String::as_bytes) {
                prop_assert_eq!(rules.on_topics(Right::Read, &Pattern::exactly(topic)), !denied.matches(topic));
                prop_assert!(!(rules.on_topics(Right::Read, &asked) && asked.matches(topic) && denied.matches(topic)));
            }
        }
    }
}
