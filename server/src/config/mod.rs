//! [`Config`]: what a node is set up with: a HOCON file, `TRIQ_` variables over it, and flags over both.

mod command;
mod hocon;
mod keys;
mod listening;
mod node;

use serde_json::{Map, Value, json};
use triq_core::{Broker, ExtendedSettings, FieldError, Settings};

pub(crate) use command::ConfigCommand;
pub(crate) use listening::{ListenerConfig, Service};
pub(crate) use node::{Account, CertificateName, Tls, Verify};

use crate::Failure;
use crate::cli::ServeArguments;
use crate::sign_in::{self, Chain};
use hocon::{Document, merge};
use node::{ListenerSection, NodeSections};

pub(crate) struct Config {
    pub settings: Settings,
    pub extended: ExtendedSettings,
    pub node: NodeSections,
    pub listeners: Vec<ListenerConfig>,
    /// The keys that only EMQX has.
    ignored: Vec<String>,
}

fn object(value: impl serde::Serialize) -> Map<String, Value> {
    if let Value::Object(fields) = json!(value) { fields } else { Map::new() }
}

fn default_settings() -> Value {
    ExtendedSettings::default().join_tree(&Settings::default())
}

/// Every key that there is, with its default. `*` stands for any name.
fn schema() -> Value {
    let mut schema = default_settings();
    object(NodeSections::default()).into_iter().for_each(|(name, section)| schema[name] = section);
    for (kind, has_tls) in listening::kinds() {
        let mut listener = object(ListenerSection::default());
        listener.retain(|key, _| has_tls || key != "ssl_options");
        schema["listeners"][kind] = json!({"*": listener});
    }
    schema
}

impl Config {
    pub(crate) fn load(arguments: &ServeArguments) -> Result<Self, Failure> {
        let mut document = Document::default();
        arguments.config.iter().try_for_each(|path| document.read_file(path))?;
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Ok(Self::read(document, variables.collect(), arguments)?)
    }

    fn read(
        mut document: Document,
        mut variables: Vec<(String, String)>,
        arguments: &ServeArguments,
    ) -> Result<Self, String> {
        let schema = schema();
        // A whole section comes before the keys in it.
        variables.sort();
        for (name, text) in &variables {
            let Some(key) = name.strip_prefix("TRIQ_").map(str::to_ascii_lowercase) else { continue };
            // Kubernetes makes variables such as TRIQ_PORT for a service called triq. TRIQ_LOG is the level.
            if key.contains("__")
                || (schema.get(&key).is_some() && key != "log")
                || sign_in::KEYS.contains(&key.as_str())
            {
                // Whatever a password looks like, it is not HOCON.
                let is_secret = key.ends_with("__password") || key.ends_with("__secret");
                let text = if is_secret { &json!(text).to_string() } else { text };
                document.set_from(name, &key.split("__").map(String::from).collect::<Vec<_>>(), text);
            }
        }

        let mut tree = std::mem::take(&mut document.root);
        let chain = Chain::take(&mut tree);
        let (sources, mut ignored) = (chain.sources(), chain.ignored);
        keys::move_aliases(&mut tree);
        let read = keys::fit(&mut tree, &schema, "", &mut ignored).and_then(|()| {
            keys::translate_values(&mut tree, &mut ignored);
            let node = read_node_sections(&mut tree)?;
            let (settings, mut extended) = ExtendedSettings::split_tree(tree.into())?;
            extended.sign_in_sources = sources;
            let listeners = listening::choose(&node, arguments)?;
            Ok(Self { settings, extended, node, listeners, ignored })
        });
        read.map_err(|error| {
            let origin = document.origin(&error.field).unwrap_or("the configuration");
            format!("{origin}: {error}{}", keys::nearest_value(&error.problem).unwrap_or_default())
        })
    }

    pub(crate) fn warning(&self) -> Option<String> {
        (!self.ignored.is_empty())
            .then(|| format!("these settings of EMQX have no effect in triq: {}", self.ignored.join(", ")))
    }

    pub(crate) fn not_in_force(&self) -> Vec<String> {
        sign_in::not_in_force(&self.extended.sign_in_sources)
    }

    /// The configuration as JSON, without passwords or sources of sign-ins.
    fn to_tree(&self) -> Value {
        object(self.extended.join_tree(&self.settings)).into_iter().chain(object(&self.node)).collect()
    }
}

/// Takes them out of the tree, and lays them over their defaults.
fn read_node_sections(tree: &mut Map<String, Value>) -> Result<NodeSections, FieldError> {
    let mut sections = object(NodeSections::default());
    for (kind, name, port) in listening::DEFAULTS {
        sections["listeners"][kind][name] = json!({"bind": port});
    }
    let given = sections.keys().filter_map(|name| tree.remove_entry(name)).collect();
    merge(&mut sections, given);
    // The section is checked on its own first, so that a mistake in it is not reported as a listener's.
    FieldError::read::<Tls>(&sections["tls"])
        .map_err(|error| FieldError::new(format!("tls.{}", error.field), error.problem))?;
    let mut template = object(ListenerSection::default());
    template["ssl_options"] = sections["tls"].clone();
    let kinds = sections["listeners"].as_object_mut().into_iter().flat_map(Map::values_mut);
    for listener in kinds.filter_map(Value::as_object_mut).flat_map(Map::values_mut).filter_map(Value::as_object_mut) {
        let own = std::mem::replace(listener, template.clone());
        merge(listener, own);
    }
    FieldError::read(&sections.into())
}

/// A setting that was changed at run time wins over the file, which would puzzle whoever edits the file.
pub(crate) fn warn_of_overrides(broker: &Broker) {
    let definitions = broker.definitions();
    let trees = [
        default_settings(),
        definitions.base_extended_settings().join_tree(definitions.base_settings()),
        definitions.extended_settings().join_tree(definitions.settings()),
    ];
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

    fn read(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Config::read(hocon::tests::parse(text)?, variables.collect(), &ServeArguments::default())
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
        let Config { settings, node, .. } = read(text, &variables).unwrap();
        let (memory_budget, fdb_prefix) = (node.limits.memory.map(|size| size.0), node.fdb.prefix);
        assert_eq!((settings.mq.gc_interval.ms(), settings.mq.max_queue_count), (7_200_000, 7));
        assert_eq!((settings.max_body_bytes, memory_budget, fdb_prefix.as_str()), (1 << 20, Some(1 << 30), "42"));
        assert_eq!(settings.auto_subscribe.topics[0].topic, "c/${clientid}");
    }

    #[test]
    fn what_emqx_takes_is_taken_with_its_meaning_or_named() {
        let text = r#"
            mqtt { max_mqueue_len = 0, idle_timeout = infinity, max_inflight = 65535, subscription_message_filter = disable }
            listeners.tcp.default { enabled = true, bind = ":1884", max_connections = "5000", tcp_backend = socket }
            listeners.resp.default.enabled = false
        "#;
        let config = read(text, &[]).unwrap();
        let (mqtt, listener) = (&config.settings.mqtt, &config.listeners[0]);
        assert_eq!((mqtt.max_mqueue_len.0, mqtt.max_inflight), (None, 32_767));
        assert_eq!((listener.address.port(), listener.max_connections), (1884, Some(5000)));
        assert!(listener.is_on_loopback() && config.listeners.iter().all(|it| it.service != Service::Resp));
        let named =
            ["listeners.tcp.default.tcp_backend", "mqtt.subscription_message_filter", "mqtt.max_inflight above 32767"];
        assert_eq!(config.ignored, named);
    }

    #[test]
    fn the_settings_of_streams_are_read_as_emqx_writes_them() {
        let text = r#"
            streams {
              enable = auto, max_stream_count = 1000, gc_interval = "2h", regular_stream_retention_period = "1d"
              check_stream_status_interval = 10s
              auto_create {
                lastvalue = false
                regular { key_expression = message.topic, data_retention_period = 2d, read_max_unacked = 9 }
              }
            }
        "#;
        let Config { extended, ignored, .. } = read(text, &[("TRIQ_RESP__KEEP_ACKNOWLEDGED", "true")]).unwrap();
        let (streams, made) = (&extended.streams, extended.streams.auto_created("t/#").unwrap());
        assert!(streams.enable && extended.resp.keep_acknowledged);
        assert_eq!((streams.max_stream_count.0, streams.gc_interval.ms()), (Some(1000), 7_200_000));
        assert_eq!((made.stream_key(), made.retention_ms), (Some("message.topic"), Some(172_800_000)));
        assert_eq!(ignored, ["streams.check_stream_status_interval", "streams.auto_create.regular.read_max_unacked"]);
        // A change at run time goes through the tree again.
        let (_, again) = ExtendedSettings::split_tree(extended.join_tree(&Settings::default())).unwrap();
        assert_eq!(again.streams.auto_created("t/#"), Some(made));

        let last_value = read("streams.auto_create { regular = false, lastvalue {} }", &[]).unwrap().extended.streams;
        assert!(last_value.auto_created("t").unwrap().last_value.is_some());
        assert!(error("streams.auto_create.regular.max_deliveries = 3", &[]).ends_with("does not work with a stream"));
        assert!(error("streams.enabel = true", &[]).ends_with("did you mean streams.enable?"));
    }

    #[test]
    fn a_mistake_is_named_with_its_place_and_the_nearest_right_word() {
        let unknown = error("\nmq {\n  gc_intervall = 1h\n}", &[]);
        assert_eq!(unknown, "f:3: mq.gc_intervall: no such setting; did you mean mq.gc_interval?");
        let bad = error("mqtt.shared_subscription_strategy = stiky", &[]);
        assert!(bad.starts_with("f:1: mqtt.shared_subscription_strategy: unknown variant `stiky`, expected"), "{bad}");
        assert!(bad.ends_with("; did you mean sticky?"), "{bad}");
        assert!(!read("delayed.enable = FALSE", &[]).unwrap().settings.delayed.enable);
        let variable = error("mq.gc_interval = 1h", &[("TRIQ_MQ__GC_INTERVAL", "soon")]);
        assert!(variable.starts_with("TRIQ_MQ__GC_INTERVAL: mq.gc_interval: \"soon\" is not a duration"), "{variable}");
        let rule = error("\nauto_subscribe.topics = [{topic = t, qos = 3}]", &[]);
        assert_eq!(rule, "f:2: auto_subscribe.topics[0].qos: must be 0, 1 or 2");
    }

    #[test]
    fn a_password_is_taken_as_it_stands_and_never_repeated() {
        for password in ["007", "true", "\"quoted\"", "a#b ${HOME} ", "{x = 1}"] {
            let config = read("", &[("TRIQ_ADMIN__PASSWORD", password)]).unwrap();
            assert_eq!(config.node.admin.password.as_deref(), Some(password));
            assert_eq!(config.to_tree()["admin"]["password"], "******");
        }
        assert_eq!(error("admin.password = 31337", &[]), "f:1: admin.password: must be a string; put it in quotes");
        for text in ["admin.password = hun,ter2", "admin.password = hun${ter2}"] {
            assert_eq!(error(text, &[]), "f:1: this line is not valid; put the password in quotes");
        }
        assert_eq!(error("admin = hunter2", &[]), "f:1: admin: must be a section, in braces");
    }

    #[test]
    fn the_files_listeners_lie_over_the_defaults_and_a_flag_replaces_its_protocols() {
        let text = "tls { certfile = c, keyfile = k }\nlisteners.http.management.enable = false\n\
                    listeners.tcp.default { proxy_protocol = true, acceptors = 16 }\nlisteners.ws.default.bind = 8083\n\
                    listeners.ssl.devices { bind = \"[::1]:8883\", ssl_options { keyfile = own, versions = [tlsv1.3] } }";
        let listeners = |flags: &[&str]| {
            let arguments = <crate::cli::Cli as clap::Parser>::parse_from([&["triq"], flags].concat()).serve;
            let config = Config::read(hocon::tests::parse(text).unwrap(), Vec::new(), &arguments).unwrap();
            assert_eq!(
                config.ignored,
                ["listeners.ssl.devices.ssl_options.versions", "listeners.tcp.default.acceptors"]
            );
            let key =
                |it: &ListenerConfig| it.tls.as_ref().and_then(|tls| Some(tls.keyfile.as_ref()?.display().to_string()));
            let shown = |it: &ListenerConfig| {
                format!("{} {} {}", it.address.port(), it.is_proxied, key(it).unwrap_or_default())
            };
            config.listeners.iter().map(shown).collect::<Vec<_>>()
        };
        assert_eq!(
            listeners(&[]),
            ["1883 true ", "8883 false own", "8083 false ", "6379 false ", "5672 false ", "18083 false "]
        );
        assert_eq!(
            listeners(&["--mqtt", "proxy+tls://1", "--resp", "off"]),
            ["1 true k", "5672 false ", "18083 false "]
        );
        assert_eq!(
            error("\nlisteners.amqps.a.bind = 1", &[]),
            "f:2: listeners.amqps.a.ssl_options.certfile: is needed by a TLS listener"
        );
        assert!(error("listeners.tcp.a.bnid = 1", &[]).ends_with("did you mean listeners.tcp.a.bind?"));
        assert!(
            error("listeners.tcp.default.ssl_options.verify = verify_peer", &[])
                .ends_with("ssl_options: no such setting")
        );
        let unverified = "listeners.ssl.a.bind = 1\ntls { certfile = c, keyfile = k, peer_cert_as_username = cn }";
        assert_eq!(error(unverified, &[]), "f:2: tls.peer_cert_as_username: needs verify = verify_peer");
        assert!(error("tls.verify = peer", &[]).starts_with("f:1: tls.verify: unknown variant"));
    }

    /// The dotted keys of all that is not a section.
    fn leaves(tree: &Value, prefix: &str) -> Vec<String> {
        match tree.as_object().filter(|_| !keys::OPEN_SECTIONS.contains(&prefix.trim_end_matches('.'))) {
            Some(section) => {
                section.iter().flat_map(|(name, value)| leaves(value, &format!("{prefix}{name}."))).collect()
            }
            None => vec![prefix.trim_end_matches('.').into()],
        }
    }

    #[test]
    fn the_example_has_every_setting_at_its_default_and_the_manual_names_each() {
        assert_eq!(read(command::EXAMPLE, &[]).unwrap().to_tree(), read("", &[]).unwrap().to_tree());
        let example = hocon::tests::parse(command::EXAMPLE).unwrap().root.into();
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md")).unwrap();
        let mut missing = leaves(&schema(), "");
        missing.retain(|key| !key.starts_with("listeners."));
        missing.retain(|key| !(leaves(&example, "").contains(key) && manual.contains(&format!("`{key}`"))));
        assert_eq!(missing, [""; 0]);
    }

    #[test]
    fn what_only_emqx_has_is_passed_over_by_name() {
        let text = "node { name = \"emqx@127.0.0.1\" }\nmqtt { retry_interval = 30s, max_qos_allowed = 1 }";
        let config = read(text, &[]).unwrap();
        assert_eq!(
            (config.settings.mqtt.max_qos_allowed, config.ignored),
            (1, vec!["mqtt.retry_interval".into(), "node".into()])
        );
    }
}
