//! What MQTT makes of the messages of other protocols, and they of its own.

use lapin::BasicProperties;
use lapin::options::{BasicGetOptions, BasicPublishOptions};
use rumqttc::v5::mqttbytes::v5::{Publish, PublishProperties};
use serde_json::json;

use super::*;
use crate::amqp::Amqp;
use crate::triq;

async fn amqp_publish(amqp: &Amqp, exchange: &str, key: &str, properties: BasicProperties) {
    let options = BasicPublishOptions::default();
    amqp.basic_publish(exchange.into(), key.into(), options, b"body", properties).await.unwrap().await.unwrap();
}

#[tokio::test]
async fn what_mqtt_cannot_carry_is_escaped_and_blocks_nothing() {
    let node = triq().start();
    create_queue(&node, "q", "#", json!({}));
    let amqp = Amqp::connect(&node).await;
    for key in ["", "a+.#", "v1/2.x"] {
        amqp_publish(&amqp, "amq.topic", key, BasicProperties::default()).await;
    }
    let mut resp = redis::Client::open(node.redis_url()).unwrap().get_connection().unwrap();
    let long = "é".repeat(40_000);
    let mut push = redis::cmd("MQ");
    push.arg(&["PUSH", "q", "payload", "x"]).arg(&b"n\0"[..]).arg(&b"\xFF"[..]).arg(&[
        "long",
        &long,
        "correlation_id",
        &long,
    ]);
    push.exec(&mut resp).unwrap();

    let mut client = Mqtt::connect(&node).await;
    client.subscribe("$queue/q", 1).await;
    for topic in ["%", "a%2B/%23", "v1.2/x"] {
        assert_eq!(text(&client.receive().await.topic), topic);
    }
    let headers = client.receive().await.properties.unwrap().user_properties;
    let whole = |name: &str| headers.iter().filter(|it| it.0 == name).map(|it| it.1.as_str()).collect::<String>();
    assert_eq!(whole("n%00"), "%FF");
    assert!(whole("long") == long && whole("correlation_id") == long);
}

#[tokio::test]
async fn a_reply_reaches_the_requester_in_either_direction() {
    let node = triq().start();
    let (amqp, mut client) = (Amqp::connect(&node).await, Mqtt::connect(&node).await);
    for queue in ["requests", "replies/+"] {
        amqp.declare(queue, json!({})).await;
    }
    let take =
        async |queue: &str| amqp.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await.unwrap().unwrap();
    client.subscribe("me/#", 1).await;

    let properties = Some(PublishProperties { response_topic: Some("me/v1.2".into()), ..Default::default() });
    client.publish(Publish { properties, ..message("$queue/requests", "?", 1) }).await;
    let reply_to = take("requests").await.properties.reply_to().clone().unwrap();
    amqp_publish(&amqp, "", reply_to.as_str(), BasicProperties::default()).await;
    assert_eq!(text(&client.receive().await.topic), "me/v1.2");

    let request = BasicProperties::default().with_reply_to("replies/+".into()).with_correlation_id("c-1".into());
    amqp_publish(&amqp, "amq.topic", "me.ask", request).await;
    let asked = client.receive().await.properties.unwrap();
    assert_eq!(asked.correlation_data.unwrap(), "c-1");
    assert_eq!(client.publish(message(&asked.response_topic.unwrap(), "!", 1)).await, 0);
    assert_eq!(take("replies/+").await.data, b"!");
}
