//! Users, roles and permissions, over every protocol.

mod authorizers;
mod bans;
mod detours;
mod importing;
mod lifecycle;
pub(crate) mod outside;
mod peeking;
mod presence;
mod sender_headers;
mod sources;
mod table;
mod vhosts;
mod web_pages;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use redis::aio::MultiplexedConnection;
use rumqttc::v5::mqttbytes::v5::ConnectReturnCode;
use serde_json::{Value, json};
use triq_tests::{Endpoints, WAIT_LIMIT};

use crate::amqp::Amqp;
use crate::mqtt::{Hello, Mqtt};

/// Someone's way in to one node.
#[derive(Clone)]
pub(crate) struct Login {
    pub node: Endpoints,
    pub name: String,
    pub password: String,
}

impl Login {
    /// With the password that [`Self::add`] gives.
    pub(crate) fn new(node: &Endpoints, name: &str) -> Self {
        Self { node: *node, name: name.into(), password: format!("secret-of-{name}") }
    }

    /// Makes the first user.
    pub(crate) fn admin(node: &Endpoints) -> Self {
        let admin = Self::new(node, "root");
        let body = json!({"password": admin.password, "tags": "administrator"});
        assert_eq!(node.request("PUT", "/api/users/root", Some(&body)).0, 201);
        admin
    }

    pub(crate) fn at(&self, node: &Endpoints) -> Self {
        Self { node: *node, ..self.clone() }
    }

    /// A `null` permission is none.
    pub(crate) fn add(&self, name: &str, role: &str, permission: Value) -> Self {
        let user = Self::new(&self.node, name);
        self.must("PUT", &format!("/api/users/{name}"), json!({"password": user.password, "role": role}));
        if !permission.is_null() {
            self.must("PUT", &format!("/api/permissions/%2F/{name}"), permission);
        }
        user
    }

    fn key(&self, fields: Value) -> Self {
        let key = self.must("POST", "/api/v5/api_key", fields);
        let text = |field: &str| key[field].as_str().unwrap().into();
        Self { node: self.node, name: text("api_key"), password: text("api_secret") }
    }

    /// A `null` body is none.
    pub(crate) fn http(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.name, self.password)));
        let body = Some(&body).filter(|body| !body.is_null());
        let (status, text) = self.node.try_request_with(&[("authorization", &basic)], method, path, body).unwrap();
        (status, serde_json::from_str(&text).unwrap_or(text.into()))
    }

    #[track_caller]
    pub(crate) fn must(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, answer) = self.http(method, path, body);
        assert!((200..300).contains(&status), "{method} {path}: {status} {answer}");
        answer
    }

    fn status(&self, path: &str) -> u16 {
        self.http("GET", path, Value::Null).0
    }

    fn depth(&self, queue: &str) -> Option<u64> {
        self.http("GET", &format!("/api/v5/queue/{queue}"), Value::Null).1["depth"].as_u64()
    }

    fn declare(&self, queue: &str) {
        self.must("PUT", &format!("/api/queues/%2F/{queue}"), json!({"durable": true}));
    }

    async fn mqtt(&self, hello: Hello) -> Result<Mqtt, ConnectReturnCode> {
        hello.login(&self.name, &self.password).try_over(Mqtt::dial(&self.node).await).await
    }

    async fn amqp(&self) -> lapin::Result<Amqp> {
        Amqp::connect_to(&format!("amqp://{}:{}@{}/%2f", self.name, self.password, self.node.amqp)).await
    }

    pub(crate) async fn redis(&self) -> redis::RedisResult<MultiplexedConnection> {
        let client = redis::Client::open(format!("redis://{}:{}@{}", self.name, self.password, self.node.resp))?;
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(Some(WAIT_LIMIT));
        client.get_multiplexed_async_connection_with_config(&config.set_connection_timeout(Some(WAIT_LIMIT))).await
    }

    /// Runs commands on one connection, and gives the code of the first error.
    async fn resp(&self, commands: &[&[&str]]) -> Result<(), String> {
        let mut connection = self.redis().await.map_err(|_| "AUTH")?;
        for words in commands {
            let outcome = redis::Cmd::new().arg(words).exec_async(&mut connection).await;
            outcome.map_err(|error| error.code().unwrap_or_else(|| panic!("{words:?}: {error}")).to_owned())?;
        }
        Ok(())
    }
}
