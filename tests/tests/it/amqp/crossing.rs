//! Messages between AMQP and RESP.

use triq_tests::Cluster;

use super::*;

fn redis<T: redis::FromRedisValue>(node: &Endpoints, words: &[&str]) -> T {
    let mut connection = redis::Client::open(node.redis_url()).unwrap();
    redis::Cmd::new().arg(words).query(&mut connection).unwrap()
}

#[tokio::test]
async fn a_redis_worker_answers_a_direct_reply_request() {
    let cluster = Cluster::start(2).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    // A declaration is compared only in what it states.
    redis::<()>(&cluster[1], &["MQ", "CREATE", "q", "MAXLEN", "5"]);
    amqp.declare("q", json!({})).await;
    assert!(
        refusal(amqp.try_declare("q", QueueDeclareOptions::durable(), json!({ "x-max-length": 6 })).await)
            .starts_with("406")
    );

    let no_ack = BasicConsumeOptions { no_ack: true, ..Default::default() };
    let mut replies =
        amqp.basic_consume("amq.rabbitmq.reply-to".into(), "".into(), no_ack, Default::default()).await.unwrap();
    let request = BasicProperties::default()
        .with_reply_to("amq.rabbitmq.reply-to".into())
        .with_correlation_id("c-1".into())
        .with_headers(fields(json!({ "list": [1, "a"], "n": 7 })));
    amqp.publish("", "q", b"?", request).await.unwrap();

    let [(_, got)]: [(String, Vec<String>); 1] = redis::<Vec<_>>(&cluster[1], &["MQ", "POP", "q"]).try_into().unwrap();
    let reply_to = got[5].as_str();
    assert_eq!(got, ["payload", "?", "correlation_id", "c-1", "reply_to", reply_to, "list", r#"[1,"a"]"#, "n", "7"]);
    redis::<()>(&cluster[1], &["MQ", "PUSH", reply_to, "answer", "42", "correlation_id", "c-1"]);

    let reply = next(&mut replies).await;
    assert_eq!(body(&reply), r#"{"answer":"42","correlation_id":"c-1"}"#);
    assert_eq!(reply.properties.correlation_id(), &Some("c-1".into()));
    assert_eq!(reply.properties.content_type(), &Some("application/json".into()));
}

#[tokio::test]
async fn a_topic_is_a_routing_key_with_its_separators_swapped() {
    let cluster = Cluster::start(1).await;
    let amqp = Amqp::connect(&cluster[0]).await;
    amqp.declare("q", json!({ "x-topic-filter": "plant/#" })).await;
    redis::<()>(&cluster[0], &["PUBLISH", "plant/v1.2", "from redis"]);
    let got = amqp.get("q").await.unwrap();
    assert_eq!((got.exchange.as_str(), got.routing_key.as_str()), ("amq.topic", "plant.v1/2"));

    amqp.publish("amq.topic", "plant.a", b"from amqp", BasicProperties::default()).await.unwrap();
    let popped: Vec<(String, Vec<String>)> = redis(&cluster[0], &["MQ", "POP", "q"]);
    assert_eq!(popped[0].1, ["payload", "from amqp", "topic", "plant/a"]);
}
