//! Fitting what a file says to the keys that exist.

use serde_json::{Map, Value};
use triq_core::FieldError;

/// What a real `emqx.conf` may hold, and triq lacks. Refusing these would keep such a file from being used as it is.
const EMQX_ONLY: &str = "
    a2a_registry actions ai alarm api_key banned bridges broker cluster
    config_backup_interval config_sync conn_congestion connectors
    crl_cache dashboard durable_sessions durable_storage exhook file_transfer flapping_detect force_gc force_shutdown
    gateway license message_transformation multi_tenancy node opentelemetry overload_protection plugins
    prometheus psk_authentication retainer rewrite rpc rule_engine schema_registry schema_validation slow_subs sources
    stats sys_topics sysmon telemetry topic_metrics trace zones
    delayed.max_delayed_messages mq.quota streams.quota streams.check_stream_status_interval
    log.audit log.console_handler log.file log.file_handlers log.throttling log.console.enable log.console.level
    log.console.payload_encode log.console.time_offset log.console.timestamp_format
    mqtt.await_rel_timeout mqtt.client_attrs_init mqtt.clientid_override mqtt.ignore_loop_deliver
    mqtt.keepalive_backoff mqtt.keepalive_check_interval mqtt.limiter mqtt.max_awaiting_rel
    mqtt.message_expiry_interval mqtt.mqueue_default_priority mqtt.mqueue_priorities mqtt.mqueue_store_qos0
    mqtt.peer_cert_as_clientid mqtt.response_information mqtt.retry_interval
    mqtt.max_session_expiry_interval mqtt.namespace_as_mountpoint mqtt.subscription_message_filter
    mqtt.strict_mode mqtt.subscription_max_qos_rules mqtt.upgrade_qos mqtt.use_username_as_clientid
    listeners.quic
";
/// The same, in any listener.
const EMQX_LISTENER_ONLY: &str = "
    acceptors access_rules bytes_burst bytes_rate enable_authn limiter max_conn_burst max_conn_rate
    messages_burst messages_rate mountpoint parse_unit proxy_protocol_timeout tcp_options websocket zone
    allow_log_packet_data_from tcp_backend
    ssl_options.managed_certs ssl_options.session_tickets ssl_options.user_lookup_fun
    ssl_options.ciphers ssl_options.client_renegotiation ssl_options.depth ssl_options.dhfile
    ssl_options.gc_after_handshake ssl_options.handshake_timeout ssl_options.hibernate_after
    ssl_options.honor_cipher_order ssl_options.log_level ssl_options.ocsp ssl_options.partial_chain
    ssl_options.reuse_sessions ssl_options.secure_renegotiate ssl_options.versions ssl_options.enable_crl_check
    ssl_options.cacerts ssl_options.password ssl_options.verify_peer_ext_key_usage
";
/// HOCON reads an unquoted number as one, even where a name is wanted.
const NAMES: [&str; 3] = ["fdb.prefix", "admin.username", "monitor.username"];
/// The sections whose fields depend on the kind of queue, and so are checked only when they are read.
pub(super) const OPEN_SECTIONS: [&str; 2] = ["mq.auto_create", "streams.auto_create"];

/// Refuses keys that `defaults` lacks, moves EMQX's own to `ignored`, and gives values the types that their keys want.
pub(super) fn fit(
    section: &mut Map<String, Value>,
    defaults: &Value,
    prefix: &str,
    ignored: &mut Vec<String>,
) -> Result<(), FieldError> {
    for (name, value) in std::mem::take(section) {
        let key = format!("{prefix}{name}");
        let is_open = OPEN_SECTIONS.contains(&key.as_str());
        let value = match (value, defaults.get(&name).or(defaults.get("*"))) {
            (_, None) if is_only_emqxs(&key) => {
                ignored.push(key);
                continue;
            }
            (_, None) => return Err(FieldError::new(key, unknown(&name, defaults, prefix))),
            (Value::Object(mut inner), Some(defaults @ Value::Object(_))) if !is_open => {
                fit(&mut inner, defaults, &format!("{key}."), ignored)?;
                inner.into()
            }
            // Serde's error would repeat the value, which may be a misplaced password.
            (_, Some(Value::Object(_))) if !is_open => {
                return Err(FieldError::new(key, "must be a section, in braces"));
            }
            // HOCON converts between strings and other simple values as they are asked for.
            (Value::String(text), Some(Value::Number(_) | Value::Bool(_))) => {
                serde_json::from_str(&text.to_ascii_lowercase()).unwrap_or(text.into())
            }
            (Value::String(text), Some(default)) if default == "infinity" => {
                text.parse::<u64>().map_or(text.into(), Value::from)
            }
            (Value::Number(number), Some(Value::String(_))) if NAMES.contains(&key.as_str()) => {
                number.to_string().into()
            }
            (value, _) => value,
        };
        section.insert(name, value);
    }
    Ok(())
}

/// Rewrites the values that EMQX spells otherwise, or allows beyond triq's limits.
pub(super) fn translate_values(tree: &mut Map<String, Value>, notes: &mut Vec<String>) {
    let kinds = tree.get_mut("streams").and_then(|streams| streams.get_mut("auto_create")?.as_object_mut());
    for (kind, fields) in kinds.into_iter().flatten() {
        if fields.as_object_mut().is_some_and(|fields| fields.remove("read_max_unacked").is_some()) {
            notes.push(format!("streams.auto_create.{kind}.read_max_unacked"));
        }
    }
    let Some(mqtt) = tree.get_mut("mqtt").and_then(Value::as_object_mut) else { return };
    for (key, value) in mqtt {
        match (key.as_str(), value.as_u64()) {
            ("max_mqueue_len", Some(0)) => *value = "infinity".into(),
            ("idle_timeout", _) if value == "infinity" => *value = "3650d".into(),
            ("max_inflight", Some(32_768..=65_535)) => {
                notes.push("mqtt.max_inflight above 32767".into());
                *value = 32_767.into();
            }
            _ => {}
        }
    }
}

fn is_only_emqxs(key: &str) -> bool {
    let in_listener = key.strip_prefix("listeners.").and_then(|rest| rest.splitn(3, '.').nth(2));
    EMQX_ONLY.split_whitespace().any(|known| known == key)
        || EMQX_LISTENER_ONLY.split_whitespace().any(|known| Some(known) == in_listener)
}

/// Moves the keys that have another name or place in EMQX.
pub(super) fn move_aliases(tree: &mut Map<String, Value>) {
    let kinds = tree.get_mut("listeners").and_then(Value::as_object_mut).into_iter().flat_map(Map::values_mut);
    for listener in kinds.filter_map(Value::as_object_mut).flat_map(Map::values_mut).filter_map(Value::as_object_mut) {
        if let Some(value) = listener.remove("enabled") {
            listener.entry("enable").or_insert(value);
        }
    }
    // EMQX has this among its MQTT settings. Here it holds for every protocol.
    const KEY: &str = "peer_cert_as_username";
    if let Some(value) = tree.get_mut("mqtt").and_then(|mqtt| mqtt.as_object_mut()?.remove(KEY))
        && let Some(tls) = tree.entry("tls").or_insert(Map::new().into()).as_object_mut()
    {
        tls.entry(KEY).or_insert(value);
    }
}

fn nearest<'a>(word: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let (distance, nearest) = known.map(|known| (strsim::damerau_levenshtein(word, known), known)).min()?;
    (distance <= nearest.len().div_ceil(3)).then_some(nearest)
}

fn unknown(name: &str, defaults: &Value, prefix: &str) -> String {
    match nearest(name, defaults.as_object().into_iter().flat_map(Map::keys).map(String::as_str)) {
        Some(known) => format!("no such setting; did you mean {prefix}{known}?"),
        None => "no such setting".into(),
    }
}

/// What to add to serde's complaint about a word that is not among those it expected. It quotes them all, that one
/// first.
pub(super) fn nearest_value(problem: &str) -> Option<String> {
    let mut words = problem[problem.find("unknown ")?..].split('`').skip(1).step_by(2);
    Some(format!("; did you mean {}?", nearest(&words.next()?.to_ascii_lowercase(), words)?))
}
