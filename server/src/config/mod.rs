//! [`Config`]: what a node is set up with, besides its flags: a HOCON file, and `TRIQ_` variables over it.

mod hocon;
mod keys;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use triq_core::{Broker, FieldError, Settings, Size};

use crate::Failure;
use crate::cli::ServeArguments;
use hocon::Document;

pub(crate) struct Config {
    pub settings: Settings,
    /// `fdb.prefix`: deployments with different prefixes can share a FoundationDB cluster.
    pub fdb_prefix: String,
    /// `limits.memory`: publishers are held back above this many resident bytes. By default it follows the machine.
    pub memory_budget: Option<u64>,
    /// `limits.free_disk`: publishers are held back while the data folder's disk has fewer bytes free.
    pub free_disk_floor: u64,
}

/// The sections that belong to one node and cannot change while it runs. All others are [`Settings`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct NodeSections {
    fdb: Fdb,
    limits: Limits,
}

#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Fdb {
    prefix: String,
}

impl Default for Fdb {
    fn default() -> Self {
        Self { prefix: "triq".into() }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(default)]
struct Limits {
    memory: Option<Size>,
    free_disk: Size,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: None, free_disk: Size(256 << 20) }
    }
}

impl Config {
    pub(crate) fn load(arguments: &ServeArguments) -> Result<Self, Failure> {
        let mut document = Document::default();
        arguments.config.iter().try_for_each(|path| document.read_file(path))?;
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let (config, ignored) = Self::read(document, variables.collect())?;
        if !ignored.is_empty() {
            tracing::warn!("these settings of EMQX have no effect in triq: {}", ignored.join(", "));
        }
        Ok(config)
    }

    /// Also returns the keys that it passed over.
    fn read(mut document: Document, mut variables: Vec<(String, String)>) -> Result<(Self, Vec<String>), String> {
        let node_defaults = serde_json::to_value(NodeSections::default()).expect("sections always encode");
        let node_sections = node_defaults.as_object().cloned().unwrap_or_default();
        let mut defaults = Settings::default().to_tree();
        node_sections.iter().for_each(|(name, section)| defaults[name] = section.clone());

        // A whole section comes before the keys in it.
        variables.sort();
        for (name, text) in &variables {
            let Some(key) = name.strip_prefix("TRIQ_").map(str::to_ascii_lowercase) else { continue };
            // Kubernetes makes variables such as TRIQ_PORT for a service called triq.
            if key.contains("__") || defaults.get(&key).is_some() {
                document.set_from(name, &key.split("__").map(String::from).collect::<Vec<_>>(), text);
            }
        }

        let (mut tree, mut ignored) = (std::mem::take(&mut document.root), Vec::new());
        let read = keys::fit(&mut tree, &defaults, "", &mut ignored).and_then(|()| {
            let node: NodeSections = FieldError::read(&tree.clone().into())?;
            tree.retain(|name, _| !node_sections.contains_key(name));
            Ok((Settings::from_tree(&tree.into())?, node))
        });
        let (settings, NodeSections { fdb, limits }) =
            read.map_err(|error| format!("{}: {error}", document.origin(&error.field).unwrap_or("the configuration")))?;
        let memory_budget = limits.memory.map(|size| size.0);
        Ok((Self { settings, fdb_prefix: fdb.prefix, memory_budget, free_disk_floor: limits.free_disk.0 }, ignored))
    }
}

/// A setting that was changed at run time wins over the file, which would puzzle whoever edits the file.
pub(crate) fn warn_of_overrides(broker: &Broker) {
    let definitions = broker.definitions();
    let trees = [&Settings::default(), definitions.base_settings(), definitions.settings()].map(Settings::to_tree);
    for key in definitions.overrides().keys() {
        let pointer = format!("/{}", key.replace('.', "/"));
        let [default, configured, stored] = trees.each_ref().map(|tree| tree.pointer(&pointer).unwrap_or(&Value::Null));
        if configured != stored && configured != default {
            tracing::warn!(%configured, %stored, "{key} was changed at run time, which overrides the configuration until it is reset");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, variables: &[(&str, &str)]) -> Result<(Config, Vec<String>), String> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Config::read(hocon::tests::parse(text)?, variables.collect())
    }

    fn error(text: &str, variables: &[(&str, &str)]) -> String {
        read(text, variables).err().expect("an error")
    }

    #[test]
    fn variables_override_the_file() {
        let text = "mq { gc_interval = 5M, max_queue_count = \"7\" }\nlimits.memory = 1gb";
        let variables = [
            ("TRIQ_MQ__GC_INTERVAL", "2h"),
            ("TRIQ_FDB__PREFIX", "42"),
            ("TRIQ_MAX_BODY_BYTES", "1MB"),
            ("TRIQ_AUTO_SUBSCRIBE__TOPICS", "[{topic = \"c/${clientid}\", qos = 1}]"),
            ("TRIQ_PORT", "tcp://10.0.0.1:1883"),
        ];
        let (Config { settings, fdb_prefix, memory_budget, .. }, _) = read(text, &variables).unwrap();
        assert_eq!((settings.mq.gc_interval.ms(), settings.mq.max_queue_count), (7_200_000, 7));
        assert_eq!((settings.max_body_bytes, memory_budget, fdb_prefix.as_str()), (1 << 20, Some(1 << 30), "42"));
        assert_eq!(settings.auto_subscribe.topics[0].topic, "c/${clientid}");
    }

    #[test]
    fn a_mistake_is_named_with_its_place_and_the_nearest_right_word() {
        let unknown = error("\nmq {\n  gc_intervall = 1h\n}", &[]);
        assert_eq!(unknown, "f:3: mq.gc_intervall: no such setting; did you mean mq.gc_interval?");
        let bad = error("mqtt.shared_subscription_strategy = stiky", &[]);
        assert!(bad.starts_with("f:1: mqtt.shared_subscription_strategy: unknown variant `stiky`, expected"), "{bad}");
        let variable = error("mq.gc_interval = 1h", &[("TRIQ_MQ__GC_INTERVAL", "soon")]);
        assert!(variable.starts_with("TRIQ_MQ__GC_INTERVAL: mq.gc_interval: \"soon\" is not a duration"), "{variable}");
        let rule = error("\nauto_subscribe.topics = [{topic = t, qos = 3}]", &[]);
        assert_eq!(rule, "f:2: auto_subscribe.topics[0].qos: must be 0, 1 or 2");
    }

    #[test]
    fn what_only_emqx_has_is_passed_over_by_name() {
        let text = "node { name = \"emqx@127.0.0.1\" }\nmqtt { retry_interval = 30s, max_qos_allowed = 1 }";
        let (config, ignored) = read(text, &[]).unwrap();
        assert_eq!(
            (config.settings.mqtt.max_qos_allowed, ignored),
            (1, vec!["mqtt.retry_interval".into(), "node".into()])
        );
    }
}
