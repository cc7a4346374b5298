//! Order by key, delay and de-duplication, as each protocol asks for them. They are declared on one node and used on another.

use lapin::BasicProperties;
use redis::Value;
use rumqttc::v5::mqttbytes::v5::{Publish, PublishProperties};
use serde_json::json;
use triq_tests::{Cluster, eventually};

use crate::amqp::{Amqp, fields, refusal};
use crate::mqtt::{Mqtt, message};
use crate::resp::{Entries, call, connect, try_call};

const BY_DEVICE: &str = "message.headers.properties.'User-Property'.device";

fn payloads(entries: &Entries) -> Vec<&str> {
    entries.iter().map(|(_, fields)| fields[1].as_str()).collect()
}

fn with_header(name: &str, value: serde_json::Value) -> BasicProperties {
    BasicProperties::default().with_headers(fields(json!({ name: value })))
}

#[tokio::test]
async fn one_message_of_a_key_is_out_at_a_time_however_the_queue_was_declared() {
    let cluster = Cluster::start(2).await;
    let (amqp, redis) = (Amqp::connect(&cluster[0]).await, &mut connect(&cluster[1]));
    amqp.declare("a", json!({ "x-order-key": BY_DEVICE })).await;
    call::<()>(redis, &format!("MQ CREATE r ORDERKEY {BY_DEVICE}"));
    for queue in ["a", "r"] {
        for body in ["x1", "x2", "y1"] {
            amqp.publish("", queue, body.as_bytes(), with_header("device", json!(body[..1]))).await.unwrap();
        }
        let out: Entries = call(redis, &format!("MQ POP {queue} COUNT 9"));
        assert_eq!(payloads(&out), ["x1", "y1"]);
        call::<()>(redis, &format!("MQ ACK {queue} {}", out[0].0));
        assert_eq!(amqp.drain(queue).await, ["x2"]);
    }
    let refused = try_call::<Value>(redis, "MQ CREATE r ORDERKEY message.from").unwrap_err().to_string();
    assert!(refused.contains("invalid ORDERKEY value"), "{refused}");
    let impossible = fields(json!({ "x-order-key": BY_DEVICE, "x-max-priority": 3 }));
    let refused = refusal(amqp.queue_declare("n".into(), Default::default(), impossible).await);
    assert!(refused.contains("invalid arg 'x-order-key'") && refused.contains("priorities"), "{refused}");
}

#[tokio::test]
async fn a_repeat_is_known_by_each_protocols_own_id() {
    let cluster = Cluster::start(2).await;
    let (amqp, redis) = (Amqp::connect(&cluster[0]).await, &mut connect(&cluster[1]));
    let id = |id: &str| BasicProperties::default().with_message_id(id.into());
    call::<()>(redis, "MQ CREATE q DEDUP 60000");
    for (body, message_id) in [("first", "1"), ("again", "1"), ("other", "2")] {
        assert!(amqp.publish("", "q", body.as_bytes(), id(message_id)).await.unwrap().is_ack());
    }
    let transactional = amqp.connection.create_channel().await.unwrap();
    transactional.tx_select().await.unwrap();
    transactional.basic_publish("".into(), "q".into(), Default::default(), b"in tx", id("2")).await.unwrap();
    transactional.tx_commit().await.unwrap();
    call::<()>(redis, "MQ PUSH q payload resp x-deduplication-header 1");
    assert_eq!(amqp.drain("q").await, ["first", "other"]);

    // The id outlasts a delayed exchange.
    let (kind, direct) =
        (lapin::ExchangeKind::Custom("x-delayed-message".into()), json!({ "x-delayed-type": "direct" }));
    amqp.exchange_declare("later".into(), kind, Default::default(), fields(direct)).await.unwrap();
    amqp.queue_bind("q".into(), "later".into(), "".into(), Default::default(), Default::default()).await.unwrap();
    for message_id in ["1", "3"] {
        let properties = with_header("x-delay", json!(1)).with_message_id(message_id.into());
        amqp.publish("later", "", message_id.as_bytes(), properties).await.unwrap();
    }
    assert_eq!(payloads(&call(redis, "MQ POP q COUNT 9 BLOCK 0")), ["3"]);

    amqp.declare("lavin", json!({ "x-message-deduplication": true, "x-deduplication-header": "k" })).await;
    for body in ["first", "again"] {
        amqp.publish("", "lavin", body.as_bytes(), with_header("k", json!(7))).await.unwrap();
    }
    assert_eq!(amqp.drain("lavin").await, ["first"]);

    let lines = ["IDMP p 1 * a 1", "IDMP p 1 * a 2", "IDMP q 1 * a 1", "IDMPAUTO p * a 1", "IDMPAUTO p * a 1"];
    let ids = lines.map(|line| call::<String>(redis, &format!("XADD s {line}")));
    assert_eq!((&ids[0], &ids[3], call::<u64>(redis, "XLEN s")), (&ids[1], &ids[4], 3));
    let mut multi = redis::pipe();
    multi.atomic().cmd("SET").arg(&["k", "v"]).ignore().cmd("XADD").arg(&["s", "IDMP", "p", "1", "*", "a", "3"]);
    assert_eq!((multi.query::<[String; 1]>(redis).unwrap(), call::<u64>(redis, "XLEN s")), ([ids[0].clone()], 3));
}

#[tokio::test]
async fn delayed_messages_are_listed_cancelled_and_sent_early() {
    let cluster = Cluster::start(2).await;
    let (redis, other) = (&mut connect(&cluster[0]), &mut connect(&cluster[1]));
    call::<()>(redis, "MQ CREATE q");
    for body in ["a", "b", "c"] {
        call::<()>(redis, &format!("MQ PUSH q payload {body} x-opt-delivery-delay 3600000"));
    }
    let list = |redis: &mut _, options: &str| {
        call::<Vec<(String, Vec<String>, u64)>>(redis, &format!("MQ DELAYED q{options}"))
    };
    let waiting = list(other, "");
    assert!(waiting.len() == 3 && waiting[0].2 > cluster.broker(0).now().0 + 3_000_000, "{waiting:?}");
    assert_eq!(list(other, &format!(" AFTER {} COUNT 1", waiting[0].0)), waiting[1..2]);
    assert_eq!(call::<u64>(other, &format!("MQ CANCEL q {} 1-1", waiting[0].0)), 1);
    assert_eq!(call::<u64>(other, &format!("MQ SENDNOW q {}", waiting[2].0)), 1);
    assert_eq!(payloads(&call(redis, "MQ POP q COUNT 9 BLOCK 0")), ["c"]);
    eventually(waiting[1..2].to_vec(), async || list(redis, "")).await;

    let mut mqtt = Mqtt::connect(&cluster[0]).await;
    mqtt.send_all("$delayed/3600/$queue/q", &["d", "e"]).await;
    let unrouted: Vec<(String, Vec<String>, u64)> = call(other, "MQ DELAYED $delayed");
    assert_eq!(unrouted[0].1, ["exchange", "", "topic", "q", "size", "1"]);
    assert_eq!(call::<u64>(other, &format!("MQ CANCEL $delayed {0} {0}", unrouted[0].0)), 1);
    assert_eq!(call::<u64>(other, &format!("MQ SENDNOW $delayed {}", unrouted[1].0)), 1);
    assert_eq!(payloads(&call(redis, "MQ POP q COUNT 9 BLOCK 0")), ["e"]);
}

#[tokio::test]
async fn each_protocol_says_why_a_delay_is_refused() {
    let cluster = Cluster::start(1).await;
    let (redis, mut mqtt) = (&mut connect(&cluster[0]), Mqtt::connect(&cluster[0]).await);
    ["MQ CREATE q", "MQ CREATE s TYPE stream"].into_iter().for_each(|line| call(redis, line));
    for (queue, delay, why) in
        [("q", "soon", "must be numbers"), ("q", "999999999999999", "ten years"), ("s", "1000", "takes no delayed")]
    {
        let pushed = try_call::<Value>(redis, &format!("MQ PUSH {queue} x-opt-delivery-delay {delay}"));
        let (amqp, properties) = (Amqp::connect(&cluster[0]).await, with_header("x-opt-delivery-delay", json!(delay)));
        let user_properties = vec![("x-opt-delivery-delay".into(), delay.into())];
        let properties_5 = Some(PublishProperties { user_properties, ..Default::default() });
        let publish = Publish { pkid: 1, properties: properties_5, ..message(&format!("$queue/{queue}"), "", 1) };
        mqtt.send(rumqttc::v5::mqttbytes::v5::Packet::Publish(publish)).await;
        let properties_rest = json!({ "user_properties": { "x-opt-delivery-delay": delay } });
        let by_rest = json!({ "topic": format!("$queue/{queue}"), "payload": "", "properties": properties_rest });
        let mut multi = redis::pipe();
        multi.atomic().set("k", "v").cmd("XADD").arg(&[queue, "*", "x-opt-delivery-delay", delay]);
        for said in [
            cluster[0].request("POST", "/api/v5/publish", Some(&by_rest)).1,
            multi.exec(redis).unwrap_err().to_string(),
            pushed.unwrap_err().to_string(),
            refusal(amqp.publish("", queue, b"", properties).await),
            crate::mqtt::text(&mqtt.reply().await.1),
        ] {
            assert!(said.contains(why), "{said}");
        }
    }
}

#[tokio::test]
async fn a_repeat_is_known_by_the_key_that_the_queue_was_declared_with() {
    let cluster = Cluster::start(2).await;
    let (amqp, redis) = (Amqp::connect(&cluster[0]).await, &mut connect(&cluster[1]));
    amqp.declare("a", json!({ "x-dedup-window": 60_000, "x-dedup-key": BY_DEVICE })).await;
    call::<()>(redis, &format!("MQ CREATE r DEDUP 60000 DEDUPKEY {BY_DEVICE}"));
    for queue in ["a", "r"] {
        for body in ["x1", "x2", "y1"] {
            amqp.publish("", queue, body.as_bytes(), with_header("device", json!(body[..1]))).await.unwrap();
        }
        assert_eq!(amqp.drain(queue).await, ["x1", "y1"]);
    }
}

#[tokio::test]
async fn a_returned_message_waits_as_rabbitmqs_retry_arguments_say() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    let retry = json!({"x-queue-type": "quorum", "x-delayed-retry-type": "all", "x-delayed-retry-min": 600_000});
    amqp.declare("q", retry).await;
    amqp.send("q", &["failing", "next"]).await;
    let requeue = lapin::options::BasicRejectOptions { requeue: true };
    amqp.get("q").await.unwrap().reject(requeue).await.unwrap();
    assert_eq!(amqp.drain("q").await, ["next"]);
    assert_eq!(crate::clients::count(&cluster[0], "q", "delayed").await, 1);
}
