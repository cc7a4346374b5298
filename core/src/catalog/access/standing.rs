//! [`Standing`]: all that a principal may do in one virtual host, by its own rights or by an authoriser's word.

use super::granted::name_as_topic;
use super::inquiry::Asking;
use super::rights::Rights;
use crate::model::authorizer::{Decision, Question};
use crate::model::identity::DEFAULT_VHOST;
use crate::model::message::TOPIC_EXCHANGE;
use crate::model::rights::Right;
use crate::model::rules::covers_queue;
use crate::model::topic::{Level, Pattern};

pub(super) struct Standing<'a> {
    rights: &'a Rights,
    vhost: &'a str,
    asking: &'a Asking,
}

fn text(bytes: &[u8]) -> Option<String> {
    str::from_utf8(bytes).ok().map(String::from)
}

/// A filter that matches at least what the pattern does.
fn filter(pattern: &Pattern) -> Option<String> {
    let end = pattern.levels.iter().position(|level| *level == Level::Many).map_or(usize::MAX, |many| many + 1);
    let levels = pattern.levels.iter().take(end).map(|level| match level {
        Level::Word(word) => word,
        Level::One => &b"+"[..],
        Level::Many => b"#",
    });
    text(&levels.collect::<Vec<_>>().join(&b'/'))
}

impl<'a> Standing<'a> {
    /// `None` if the principal may not enter the virtual host.
    pub(super) fn new(rights: &'a Rights, vhost: &'a str, asking: &'a Asking) -> Option<Self> {
        let may_enter = !matches!(rights, Rights::Asked)
            || asking.decision(|| Some(Question::Vhost { vhost: vhost.into() })) == Decision::Allow;
        may_enter.then_some(Self { rights, vhost, asking })
    }

    /// For what no rule of its own allows. The authoriser is not asked about what one denies.
    fn ask_about_topics(&self, right: Right, pattern: &Pattern) -> Decision {
        // A service would take a wildcard in a topic to write for plain text.
        let can_ask = self.vhost == DEFAULT_VHOST && (right == Right::Read || pattern.is_one_topic());
        match self.rights {
            Rights::Asked if !self.on_exchange(right, TOPIC_EXCHANGE.as_bytes()) => Decision::Deny,
            Rights::Asked => self.ask_about_key(right, TOPIC_EXCHANGE, &pattern.binding_key()),
            rights if !can_ask || !rights.leaves_open(right, pattern) => Decision::Deny,
            rights => match self.asking.decision(|| Some(Question::Topics { right, filter: filter(pattern)? })) {
                Decision::AllowByDefault if matches!(rights, Rights::Stored(_)) => Decision::Deny,
                decision => decision,
            },
        }
    }

    fn ask_about_key(&self, right: Right, exchange: &str, key: &[u8]) -> Decision {
        let (vhost, exchange) = (self.vhost.into(), exchange.into());
        self.asking.decision(|| Some(Question::RoutingKey { vhost, right, exchange, key: text(key)? }))
    }

    /// For a queue or a string, without regard to dead-letter queues.
    pub(super) fn on_name(&self, right: Right, name: &[u8]) -> bool {
        match self.rights {
            Rights::Asked => {
                let question = || Some(Question::Queue { vhost: self.vhost.into(), right, name: text(name)? });
                self.asking.decision(question) == Decision::Allow
            }
            Rights::Topics(_) if right == Right::Configure => {
                self.on_name(Right::Write, name) && self.on_name(Right::Read, name)
            }
            Rights::Topics(rules) => {
                rules.on_name(right, name) || self.ask_about_topics(right, &name_as_topic(name)) == Decision::Allow
            }
            rights => rights.on_name(right, name),
        }
    }

    pub(super) fn on_queue(&self, right: Right, name: &[u8]) -> bool {
        covers_queue(name, |name| self.on_name(right, name))
    }

    pub(super) fn on_exchange(&self, right: Right, name: &[u8]) -> bool {
        let Rights::Asked = self.rights else { return self.on_name(right, name) };
        let question = || Some(Question::Exchange { vhost: self.vhost.into(), right, name: text(name)? });
        self.asking.decision(question) == Decision::Allow
    }

    pub(super) fn on_every_name(&self, right: Right) -> bool {
        self.rights.on_every_name(right)
    }

    /// `None` is every key. As in RabbitMQ, a service is asked only about the keys of topic exchanges.
    pub(super) fn on_routing_key(&self, right: Right, exchange: &str, is_topic: bool, key: Option<&[u8]>) -> bool {
        match self.rights {
            Rights::Asked => !is_topic || allows(self.ask_about_key(right, exchange, key.unwrap_or(b"#"))),
            rights => rights.on_routing_key(right, exchange, key),
        }
    }

    pub(super) fn narrows_topics(&self) -> bool {
        self.rights.narrows_topics()
    }

    /// On all that the pattern matches.
    pub(super) fn on_topics(&self, right: Right, pattern: &Pattern) -> bool {
        if self.rights.on_topics(right, pattern) {
            return true;
        }
        let decision = self.ask_about_topics(right, pattern);
        if decision == Decision::Allow && right == Right::Read && pattern.may_match_events() {
            self.asking.note_events(pattern);
        }
        allows(decision)
    }

    /// As [`Self::on_topics`], by a rule or an answer that is about client events.
    pub(super) fn on_events(&self, right: Right, pattern: &Pattern) -> bool {
        if self.rights.on_events(right, pattern) {
            return true;
        }
        let is_allowed = self.ask_about_topics(right, pattern) == Decision::Allow;
        if is_allowed && right == Right::Read {
            self.asking.note_events(pattern);
        }
        is_allowed
    }
}

fn allows(decision: Decision) -> bool {
    matches!(decision, Decision::Allow | Decision::AllowByDefault)
}
