//! AMQP 0-9-1, through `lapin` and, for what no client would send, a bare socket.

mod consuming;
mod crossing;
mod dead_letters;
mod plugins;
mod publishing;
mod queues;
mod quorum;
pub(crate) mod raw;
mod routing;
mod streams;

use amq_protocol::types::parsing::parse_field_table;
use futures_util::StreamExt;
use lapin::message::Delivery;
use lapin::options::*;
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer, ErrorKind};
use serde_json::{Value, json};
use triq_amqp_model::table;
use triq_tests::{Endpoints, in_time};

pub(crate) fn fields(object: Value) -> FieldTable {
    let entries = table::from_json(object.as_object().unwrap()).unwrap();
    let encoded = [&(entries.len() as u32).to_be_bytes()[..], &entries].concat();
    parse_field_table(&encoded[..]).unwrap().1
}

pub(crate) fn headers(delivery: &Delivery) -> Value {
    let table = delivery.properties.headers().clone().unwrap_or_default();
    let encoded = amq_protocol::types::generation::gen_field_table(&table)(Vec::new().into()).unwrap().write;
    table::to_json(&encoded[4..]).into()
}

/// The code and text with which the broker closed the channel or connection.
#[track_caller]
pub(crate) fn refusal<T>(outcome: lapin::Result<T>) -> String {
    match outcome.map(drop).unwrap_err().kind() {
        ErrorKind::ProtocolError(error) => format!("{} {}", error.get_id(), error.get_message()),
        other => panic!("not closed by the broker: {other:?}"),
    }
}

fn body(delivery: &Delivery) -> String {
    String::from_utf8_lossy(&delivery.data).into()
}

async fn next(consumer: &mut Consumer) -> Delivery {
    in_time(consumer.next()).await.unwrap().unwrap()
}

fn requeue(requeue: bool) -> BasicNackOptions {
    BasicNackOptions { requeue, multiple: false }
}

/// A connection with one channel, in confirm mode.
pub(crate) struct Amqp {
    pub connection: Connection,
    pub channel: Channel,
}

impl std::ops::Deref for Amqp {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl Amqp {
    pub(crate) async fn connect(node: &Endpoints) -> Self {
        Self::connect_to(&node.amqp_url()).await.unwrap()
    }

    pub(crate) async fn connect_to(url: &str) -> lapin::Result<Self> {
        let connection = in_time(Connection::connect(url, ConnectionProperties::default())).await?;
        let channel = connection.create_channel().await?;
        channel.confirm_select(ConfirmSelectOptions::default()).await?;
        Ok(Self { connection, channel })
    }

    /// Another channel, without confirms.
    async fn other(&self) -> Channel {
        self.connection.create_channel().await.unwrap()
    }

    pub(crate) async fn declare(&self, queue: &str, arguments: Value) {
        self.queue_declare(queue.into(), QueueDeclareOptions::durable(), fields(arguments)).await.unwrap();
    }

    async fn try_declare(
        &self,
        queue: &str,
        options: QueueDeclareOptions,
        arguments: Value,
    ) -> lapin::Result<lapin::Queue> {
        self.other().await.queue_declare(queue.into(), options, fields(arguments)).await
    }

    /// How many messages are ready, if the queue exists.
    pub(crate) async fn depth(&self, queue: &str) -> Option<u32> {
        let passive = QueueDeclareOptions { passive: true, ..QueueDeclareOptions::default() };
        self.try_declare(queue, passive, json!({})).await.ok().map(|queue| queue.message_count())
    }

    async fn bind(&self, queue: &str, exchange: &str, key: &str, arguments: Value) {
        let options = QueueBindOptions::default();
        self.queue_bind(queue.into(), exchange.into(), key.into(), options, fields(arguments)).await.unwrap();
    }

    /// It is mandatory, so the confirmation tells whether it was returned.
    pub(crate) async fn publish(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> lapin::Result<Confirmation> {
        let options = BasicPublishOptions { mandatory: true, immediate: false };
        in_time(self.basic_publish(exchange.into(), key.into(), options, body, properties).await?).await
    }

    pub(crate) async fn send(&self, queue: &str, bodies: &[&str]) {
        for body in bodies {
            let confirmation = self.publish("", queue, body.as_bytes(), BasicProperties::default()).await.unwrap();
            assert!(matches!(confirmation, Confirmation::Ack(None)), "{confirmation:?}");
        }
    }

    pub(crate) async fn get(&self, queue: &str) -> Option<Delivery> {
        in_time(self.basic_get(queue.into(), BasicGetOptions::default())).await.unwrap().map(|got| got.delivery)
    }

    /// Takes and acknowledges all that is ready.
    pub(crate) async fn drain(&self, queue: &str) -> Vec<String> {
        let mut bodies = Vec::new();
        while let Some(got) = self.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap() {
            bodies.push(body(&got.delivery));
        }
        bodies
    }

    pub(crate) async fn consume(&self, queue: &str, arguments: Value) -> Consumer {
        self.basic_consume(queue.into(), "".into(), BasicConsumeOptions::default(), fields(arguments)).await.unwrap()
    }

    async fn prefetch(&self, count: u16, global: bool) {
        self.basic_qos(count, BasicQosOptions { global }).await.unwrap();
    }

    async fn close(self) {
        self.connection.close(200, "".into()).await.unwrap();
    }
}
