//! The same few actions through the real client of each protocol, for tests that treat the protocols alike.

use std::time::Duration;

use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicPublishOptions};
use lapin::{BasicProperties, Confirmation};
use redis::aio::MultiplexedConnection;
use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Packet, PubAckReason, PublishProperties};
use rumqttc::v5::{AsyncClient, Event, EventLoop, MqttOptions};
use serde_json::json;
use triq_tests::{Endpoints, WAIT_LIMIT, in_time};

use crate::amqp::{Amqp, fields};

pub(crate) type Fallible<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
/// A body, and the value of its header `unit`.
pub(crate) type Reading = (Vec<u8>, Option<String>);
pub(crate) type Entries = Vec<(String, Vec<Vec<u8>>)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Via {
    Mqtt,
    Resp,
    Amqp,
}

pub(crate) const PROTOCOLS: [Via; 3] = [Via::Mqtt, Via::Resp, Via::Amqp];

pub(crate) async fn redis(node: &Endpoints) -> Fallible<MultiplexedConnection> {
    let config = redis::AsyncConnectionConfig::new()
        .set_response_timeout(Some(WAIT_LIMIT))
        .set_connection_timeout(Some(WAIT_LIMIT));
    Ok(redis::Client::open(node.redis_url())?.get_multiplexed_async_connection_with_config(&config).await?)
}

/// Runs one command, on a connection of its own.
pub(crate) async fn command<T: redis::FromRedisValue>(node: &Endpoints, line: &str) -> T {
    let words: Vec<&str> = line.split(' ').collect();
    redis::Cmd::new()
        .arg(words)
        .query_async(&mut redis(node).await.unwrap())
        .await
        .unwrap_or_else(|error| panic!("{line}: {error}"))
}

pub(crate) fn mqtt(node: &Endpoints, manual_acks: bool) -> (AsyncClient, EventLoop) {
    static COUNT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let id = format!("client-{}", COUNT.fetch_add(1, std::sync::atomic::Ordering::Relaxed));
    let mut options = MqttOptions::new(id, "127.0.0.1", node.mqtt.port());
    options.set_max_packet_size(Some(100 << 20)).set_manual_acks(manual_acks).set_keep_alive(Duration::from_secs(600));
    options.set_connection_timeout(WAIT_LIMIT.as_secs());
    AsyncClient::new(options, 1000)
}

pub(crate) async fn next_packet<T>(events: &mut EventLoop, pick: impl Fn(Packet) -> Option<T>) -> Fallible<T> {
    loop {
        if let Event::Incoming(packet) = events.poll().await?
            && let Some(picked) = pick(packet)
        {
            return Ok(picked);
        }
    }
}

pub(crate) enum Writer {
    Mqtt(AsyncClient, Box<EventLoop>),
    Resp(MultiplexedConnection),
    Amqp(Box<Amqp>),
}

impl Writer {
    pub(crate) async fn connect(via: Via, node: &Endpoints) -> Fallible<Self> {
        Ok(match via {
            Via::Mqtt => {
                let (client, events) = mqtt(node, false);
                Self::Mqtt(client, Box::new(events))
            }
            Via::Resp => Self::Resp(redis(node).await?),
            Via::Amqp => Self::Amqp(Box::new(Amqp::connect_to(&node.amqp_url()).await?)),
        })
    }

    /// Sends them all at once. `Ok` means that every one was confirmed.
    pub(crate) async fn send(&mut self, queue: &str, bodies: &[Vec<u8>], unit: &str) -> Fallible {
        self.send_with(queue, bodies, ("unit", unit)).await
    }

    /// With any header. `queue` may be `$topic/` and a topic.
    pub(crate) async fn send_with(&mut self, queue: &str, bodies: &[Vec<u8>], (name, value): (&str, &str)) -> Fallible {
        match self {
            Self::Mqtt(client, events) => {
                let topic = queue.strip_prefix("$topic/").map_or_else(|| format!("$queue/{queue}"), String::from);
                for body in bodies {
                    let properties =
                        PublishProperties { user_properties: vec![(name.into(), value.into())], ..Default::default() };
                    client
                        .publish_with_properties(topic.clone(), QoS::AtLeastOnce, false, body.clone(), properties)
                        .await?;
                }
                for _ in bodies {
                    match next_packet(
                        events,
                        |packet| if let Packet::PubAck(ack) = packet { Some(ack.reason) } else { None },
                    )
                    .await?
                    {
                        PubAckReason::Success => {}
                        reason => return Err(format!("{reason:?}").into()),
                    }
                }
            }
            Self::Resp(connection) => {
                let mut pipeline = redis::pipe();
                bodies
                    .iter()
                    .for_each(|body| _ = pipeline.cmd("MQ").arg(("PUSH", queue, "payload", body, name, value)));
                pipeline.query_async::<Vec<String>>(connection).await?;
            }
            Self::Amqp(amqp) => {
                let (mut confirms, options) = (Vec::new(), BasicPublishOptions { mandatory: true, immediate: false });
                for body in bodies {
                    let properties = BasicProperties::default().with_headers(fields(json!({ name: value })));
                    confirms.push(amqp.basic_publish("".into(), queue.into(), options, body, properties).await?);
                }
                for confirm in confirms {
                    match confirm.await? {
                        Confirmation::Ack(None) => {}
                        other => return Err(format!("{other:?}").into()),
                    }
                }
            }
        }
        Ok(())
    }
}

pub(crate) async fn send(via: Via, node: &Endpoints, queue: &str, bodies: &[Vec<u8>], unit: &str) -> Fallible {
    in_time(async { Writer::connect(via, node).await?.send(queue, bodies, unit).await }).await
}

/// Receives and acknowledges so many messages, and returns when the broker has had the acknowledgements.
pub(crate) async fn receive(via: Via, node: &Endpoints, queue: &str, count: usize) -> Vec<Reading> {
    let mut readings = Vec::new();
    match via {
        Via::Mqtt => {
            let (client, mut events) = mqtt(node, false);
            client.subscribe(format!("$queue/{queue}"), QoS::AtLeastOnce).await.unwrap();
            while readings.len() < count {
                let is_publish = |packet| if let Packet::Publish(publish) = packet { Some(publish) } else { None };
                let publish = in_time(next_packet(&mut events, is_publish)).await.unwrap();
                let mut properties = publish.properties.into_iter().flat_map(|properties| properties.user_properties);
                readings.push((
                    publish.payload.into(),
                    properties.find(|(name, _)| name == "unit").map(|(_, value)| value),
                ));
            }
            client.unsubscribe(format!("$queue/{queue}")).await.unwrap();
            in_time(next_packet(&mut events, |packet| matches!(packet, Packet::UnsubAck(_)).then_some(())))
                .await
                .unwrap();
        }
        Via::Resp => {
            while readings.len() < count {
                let entries: Entries =
                    command(node, &format!("MQ POP {queue} COUNT {} BLOCK 0", count - readings.len())).await;
                let ids: Vec<&str> = entries.iter().map(|(id, _)| id.as_str()).collect();
                assert_eq!(command::<usize>(node, &format!("MQ ACK {queue} {}", ids.join(" "))).await, ids.len());
                for (_, fields) in &entries {
                    let field = |name: &[u8]| fields.chunks(2).find(|pair| pair[0] == name).map(|pair| pair[1].clone());
                    readings.push((
                        field(b"payload").unwrap(),
                        field(b"unit").map(|unit| String::from_utf8(unit).unwrap()),
                    ));
                }
            }
        }
        Via::Amqp => {
            let amqp = Amqp::connect(node).await;
            let mut consumer = amqp.consume(queue, json!({})).await;
            while readings.len() < count {
                let delivery = in_time(consumer.next()).await.unwrap().unwrap();
                delivery.ack(BasicAckOptions::default()).await.unwrap();
                let unit = delivery
                    .properties
                    .headers()
                    .as_ref()
                    .and_then(|headers| headers.inner().get("unit")?.as_long_string());
                readings.push((delivery.data.clone(), unit.map(ToString::to_string)));
            }
            amqp.connection.close(200, "".into()).await.unwrap();
        }
    }
    readings
}

/// Takes and acknowledges all that is ready, and returns the bodies.
pub(crate) async fn drain(node: &Endpoints, queue: &str) -> Vec<String> {
    let mut bodies = Vec::new();
    while let entries = command::<Entries>(node, &format!("MQ POP {queue} COUNT 1000")).await
        && !entries.is_empty()
    {
        let ids: Vec<&str> = entries.iter().map(|(id, _)| id.as_str()).collect();
        command::<usize>(node, &format!("MQ ACK {queue} {}", ids.join(" "))).await;
        bodies.extend(entries.iter().map(|(_, fields)| String::from_utf8_lossy(&fields[1]).into_owned()));
    }
    bodies
}

/// One of the counts of `MQ INFO`.
pub(crate) async fn count(node: &Endpoints, queue: &str, what: &str) -> u64 {
    let info: std::collections::HashMap<String, redis::Value> = command(node, &format!("MQ INFO {queue}")).await;
    redis::from_redis_value(info[what].clone()).unwrap()
}
