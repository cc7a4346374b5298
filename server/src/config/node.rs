//! The sections that belong to one node and cannot change while it runs. All others are [`triq_core::Settings`].

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use triq_core::{Limit, Size};

use crate::telemetry::Log;

#[derive(Serialize, Deserialize)]
pub(crate) struct NodeSections {
    pub fdb: Fdb,
    pub limits: Limits,
    pub log: Log,
    pub admin: Account,
    pub monitor: Account,
    pub tls: Tls,
    /// By kind, then by name.
    pub listeners: BTreeMap<String, BTreeMap<String, ListenerSection>>,
}

impl Default for NodeSections {
    fn default() -> Self {
        Self {
            fdb: Fdb { prefix: "triq".into() },
            limits: Limits { memory: None, free_disk: Size(256 << 20), max_connections: Limit(None) },
            log: Log::default(),
            admin: Account::named("admin"),
            monitor: Account::named("monitor"),
            tls: Tls::default(),
            listeners: BTreeMap::new(),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Fdb {
    /// Deployments with different prefixes can share a FoundationDB cluster.
    pub prefix: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Limits {
    /// Publishers are held back above this many resident bytes. By default it follows the machine.
    pub memory: Option<Size>,
    /// Publishers are held back while the data folder's disk has fewer bytes free.
    pub free_disk: Size,
    /// Of all protocols but HTTP together. The limit of open files may allow fewer.
    pub max_connections: Limit<u64>,
}

/// A user to make at start-up, if a password is given.
#[derive(Serialize, Deserialize)]
pub(crate) struct Account {
    pub username: String,
    #[serde(deserialize_with = "secret", serialize_with = "hidden")]
    pub password: Option<String>,
    pub password_file: Option<PathBuf>,
    /// Sets the password even if users exist.
    pub reset: bool,
}

impl Account {
    fn named(username: &str) -> Self {
        Self { username: username.into(), password: None, password_file: None, reset: false }
    }
}

fn hidden<S: serde::Serializer>(secret: &Option<String>, serializer: S) -> Result<S::Ok, S::Error> {
    secret.as_ref().map(|_| "******").serialize(serializer)
}

/// Serde's own error would repeat the value.
fn secret<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        _ => Err(serde::de::Error::custom("must be a string; put it in quotes")),
    }
}

/// Under EMQX's names for its `ssl_options`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tls {
    pub certfile: Option<PathBuf>,
    pub keyfile: Option<PathBuf>,
    /// What clients' certificates must be signed by.
    pub cacertfile: Option<PathBuf>,
    pub verify: Verify,
    pub fail_if_no_peer_cert: bool,
    pub peer_cert_as_username: CertificateName,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Verify {
    #[default]
    #[serde(rename = "verify_none")]
    None,
    #[serde(rename = "verify_peer")]
    Peer,
}

/// What part of a client's certificate names its user.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CertificateName {
    #[default]
    Disabled,
    Cn,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListenerSection {
    #[serde(deserialize_with = "address")]
    pub bind: Option<SocketAddr>,
    pub enable: bool,
    pub proxy_protocol: bool,
    pub max_connections: Limit<u64>,
    /// The listener's TLS options. Any that are left out come from the section `tls`.
    pub ssl_options: Tls,
}

impl Default for ListenerSection {
    fn default() -> Self {
        Self {
            bind: None,
            enable: true,
            proxy_protocol: false,
            max_connections: Limit(None),
            ssl_options: Tls::default(),
        }
    }
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = match Value::deserialize(deserializer)? {
        Value::Null => return Ok(None),
        Value::String(text) => text,
        port => port.to_string(),
    };
    crate::cli::socket_address(text.strip_prefix(':').filter(|port| !port.contains(':')).unwrap_or(&text))
        .map(Some)
        .map_err(serde::de::Error::custom)
}
