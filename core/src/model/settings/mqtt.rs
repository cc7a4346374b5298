//! The settings of sessions and their subscriptions, under EMQX's names.

use std::num::{NonZeroU16, NonZeroU64};

use serde::{Deserialize, Serialize};

use super::units::{Limit, Size, Span};
use super::{FieldError, span};
use crate::model::subscription::SubscriptionOptions;
use crate::model::topic::Pattern;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MqttSettings {
    /// How long a connection may take to send its CONNECT.
    pub idle_timeout: Span,
    /// Without one, a packet may hold any body that `max_body_bytes` allows.
    pub max_packet_size: Limit<Size>,
    pub max_clientid_len: u16,
    pub max_qos_allowed: u8,
    /// A filter is also held to [`crate::topic::LEVELS_MAX`].
    pub max_topic_levels: NonZeroU16,
    pub max_topic_alias: u16,
    pub max_subscriptions: Limit<u32>,
    /// Caps a client's Receive Maximum.
    pub max_inflight: u16,
    /// The server's own Receive Maximum.
    pub receive_maximum: NonZeroU16,
    /// How many messages a session or a group keeps waiting, before the oldest are dropped.
    pub max_mqueue_len: Limit<NonZeroU64>,
    /// For a persistent session whose protocol version cannot state one.
    pub session_expiry_interval: Limit<Span>,
    /// In seconds, in place of what an MQTT 5 client asks for.
    pub server_keepalive: Limit<u16>,
    pub keepalive_multiplier: f64,
    pub retain_available: bool,
    pub wildcard_subscription: bool,
    pub shared_subscription: bool,
    pub shared_subscription_strategy: Sharing,
    pub shared_subscription_initial_sticky_pick: Sharing,
    pub exclusive_subscription: bool,
}

impl Default for MqttSettings {
    fn default() -> Self {
        Self {
            idle_timeout: span("15s"),
            max_packet_size: Limit(None),
            max_clientid_len: u16::MAX,
            max_qos_allowed: 2,
            max_topic_levels: NonZeroU16::new(128).expect("not zero"),
            max_topic_alias: 1024,
            max_subscriptions: Limit(Some(100_000)),
            max_inflight: 1024,
            receive_maximum: NonZeroU16::new(8192).expect("not zero"),
            max_mqueue_len: Limit(NonZeroU64::new(100_000)),
            session_expiry_interval: Limit(Some(span("2h"))),
            server_keepalive: Limit(None),
            keepalive_multiplier: 1.5,
            retain_available: true,
            wildcard_subscription: true,
            shared_subscription: true,
            shared_subscription_strategy: Sharing::RoundRobin,
            shared_subscription_initial_sticky_pick: Sharing::Random,
            exclusive_subscription: false,
        }
    }
}

impl MqttSettings {
    /// Half of all tags, since a resumed session may hold as many again from its last connection.
    const INFLIGHT_MAX: u16 = u16::MAX / 2;

    pub(super) fn check(&self) -> Result<(), FieldError> {
        use Sharing::{HashClientid, HashTopic, Local, Random};
        let first_pick = self.shared_subscription_initial_sticky_pick;
        let packet_bytes = self.max_packet_size.0.map_or(u64::MAX, |size| size.0);
        [
            (self.idle_timeout.ms() > 0, "idle_timeout", "must be at least 1ms"),
            (packet_bytes >= 32, "max_packet_size", "must be at least 32 bytes"),
            (self.max_clientid_len >= 23, "max_clientid_len", "must be at least 23"),
            (self.max_qos_allowed <= 2, "max_qos_allowed", "must be 0, 1 or 2"),
            ((1..=Self::INFLIGHT_MAX).contains(&self.max_inflight), "max_inflight", "must be from 1 to 32767"),
            ((1.0..=65535.0).contains(&self.keepalive_multiplier), "keepalive_multiplier", "must be from 1 to 65535"),
            (
                matches!(first_pick, Random | Local | HashClientid | HashTopic),
                "shared_subscription_initial_sticky_pick",
                "must be random, local, hash_clientid or hash_topic",
            ),
        ]
        .into_iter()
        .try_for_each(|(holds, field, problem)| FieldError::unless(holds, field, problem))
    }
}

/// Which member of a group gets a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharing {
    Random,
    /// Each publisher's messages go round the members.
    RoundRobin,
    RoundRobinPerGroup,
    /// A publisher keeps to one member until that leaves.
    Sticky,
    /// At random, preferring members on the publisher's node.
    Local,
    HashClientid,
    HashTopic,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AutoSubscribe {
    pub topics: Vec<AutoSubscription>,
}

/// A subscription that every session gets when it connects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AutoSubscription {
    /// A filter, which may hold `${clientid}`, `${username}`, `${host}` and `${port}`.
    pub topic: String,
    #[serde(default)]
    pub qos: u8,
    /// Retain Handling, Retain As Published and No Local.
    #[serde(default)]
    pub rh: u8,
    #[serde(default)]
    pub rap: u8,
    #[serde(default)]
    pub nl: u8,
}

impl AutoSubscribe {
    pub const RULES_MAX: usize = 20;

    fn check_rule(rule: &AutoSubscription) -> Result<(), FieldError> {
        let example = rule.filter(|name| ["clientid", "username", "host", "port"].contains(&name).then(|| "x".into()));
        let problem = "the placeholders are ${clientid}, ${username}, ${host} and ${port}";
        Pattern::from_filter(&example.ok_or_else(|| FieldError::new("topic", problem))?)
            .map_err(|error| FieldError::new("topic", error))?;
        rule.options().map(drop)
    }

    pub(super) fn check(&self) -> Result<(), FieldError> {
        FieldError::unless(self.topics.len() <= Self::RULES_MAX, "topics", "there can be at most 20 rules")?;
        let mut rules = self.topics.iter().enumerate();
        rules.try_for_each(|(at, rule)| Self::check_rule(rule).map_err(|error| error.within(&format!("topics[{at}]"))))
    }
}

impl AutoSubscription {
    pub fn options(&self) -> Result<SubscriptionOptions, FieldError> {
        FieldError::unless(self.qos <= 2, "qos", "must be 0, 1 or 2")?;
        FieldError::unless(self.rap <= 1, "rap", "must be 0 or 1")?;
        FieldError::unless(self.nl <= 1, "nl", "must be 0 or 1")?;
        Ok(SubscriptionOptions {
            qos: self.qos,
            no_local: self.nl == 1,
            retain_as_published: self.rap == 1,
            retain_handling: self.rh.try_into().map_err(|()| FieldError::new("rh", "must be 0, 1 or 2"))?,
            id: None,
        })
    }

    /// The filter with its placeholders filled in, or `None` if one has no value.
    pub(crate) fn filter(&self, value: impl Fn(&str) -> Option<String>) -> Option<String> {
        let (mut filter, mut rest) = (String::new(), self.topic.as_str());
        while let Some((before, after)) = rest.split_once("${") {
            let (name, after) = after.split_once('}')?;
            filter.extend([before, &value(name)?]);
            rest = after;
        }
        Some(filter + rest)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DelayedSettings {
    /// Whether `$delayed/` delays a publish.
    pub enable: bool,
}

impl Default for DelayedSettings {
    fn default() -> Self {
        Self { enable: true }
    }
}
