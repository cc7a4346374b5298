//! [`ExtendedSettings`]: the settings that [`Settings`] has no field for.
//!
//! Programs build a `Settings` field by field, so it cannot gain one. New settings go here. To an operator there is only
//! one tree of settings, in which both kinds stand side by side.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{FieldError, Limit, RespSettings, Settings, Span, StreamSettings, span};
use crate::model::sources::SignInSources;
use crate::model::spec::SpecError;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExtendedSettings {
    pub mq: ExtendedMqSettings,
    pub mqtt: ExtendedMqttSettings,
    pub management: ManagementSettings,
    pub streams: StreamSettings,
    pub resp: RespSettings,
    /// Only the settings that a node starts with have them. See `Definitions::sign_in_sources`.
    #[serde(skip)]
    pub sign_in_sources: SignInSources,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExtendedMqSettings {
    /// How long a queue without consumers stays in memory after its last use.
    pub unload_after: Limit<Span>,
}

impl Default for ExtendedMqSettings {
    fn default() -> Self {
        Self { unload_after: Limit(Some(span("30s"))) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ExtendedMqttSettings {
    /// The first wait before a group tries again a message that a member has refused. Without one it is discarded.
    pub shared_subscription_retry: Limit<Span>,
    /// How many persistent sessions the cluster may have, connected or not.
    pub max_sessions: Limit<u32>,
}

impl Default for ExtendedMqttSettings {
    fn default() -> Self {
        Self { shared_subscription_retry: Limit(None), max_sessions: Limit(Some(10_000_000)) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ManagementSettings {
    /// Whether an administrator's export of the definitions has the users even if it does not ask for them.
    pub export_users: bool,
}

impl ExtendedSettings {
    /// Reads a tree that has both kinds of setting.
    pub fn split_tree(mut tree: Value) -> Result<(Settings, Self), FieldError> {
        let mut own = Value::from(Map::new());
        for (section, key, _) in Self::default().entries() {
            if let Some(value) = tree.get_mut(&section).and_then(|section| section.as_object_mut()?.remove(&key)) {
                own[&section][key] = value;
            }
        }
        if let Some(sections) = tree.as_object_mut() {
            sections.retain(|_, section| section.as_object().is_none_or(|section| !section.is_empty()));
        }
        let extended: Self = FieldError::read(&own)?;
        let waits = extended.mqtt.shared_subscription_retry.0.as_ref().is_none_or(|first| first.ms() > 0);
        FieldError::unless(waits, "mqtt.shared_subscription_retry", "must be at least 1ms")?;
        extended.streams.check()?;
        Ok((Settings::from_tree(&tree)?, extended))
    }

    /// The tree of all settings.
    pub fn join_tree(&self, settings: &Settings) -> Value {
        let mut tree = settings.to_tree();
        self.entries().into_iter().for_each(|(section, key, value)| tree[section][key] = value);
        tree
    }

    /// Lays stored settings, by dotted key, over those that a node was started with.
    pub(crate) fn overridden(
        &self,
        settings: &Settings,
        overrides: &BTreeMap<String, Value>,
    ) -> Result<(Settings, Self), SpecError> {
        if overrides.is_empty() {
            return Ok((settings.clone(), self.clone()));
        }
        let mut tree = self.join_tree(settings);
        for (key, value) in overrides {
            let slot = key.split('.').try_fold(&mut tree, |node, name| node.get_mut(name));
            *slot.ok_or_else(|| SpecError::new("settings", format!("{key}: no such setting")))? = value.clone();
        }
        Self::split_tree(tree).map_err(|error| SpecError::new("settings", error))
    }

    /// Each setting's section, key and value.
    fn entries(&self) -> Vec<(String, String, Value)> {
        let sections: BTreeMap<String, Map<String, Value>> =
            serde_json::to_value(self).and_then(serde_json::from_value).expect("each section is a struct");
        let all = sections.into_iter();
        all.flat_map(|(section, keys)| keys.into_iter().map(move |(key, value)| (section.clone(), key, value)))
            .collect()
    }
}
