//! Shared subscriptions, with the members on different nodes.

use futures_util::future::select_all;
use serde_json::json;
use triq_tests::Cluster;

use super::*;
use crate::triq;

/// One member on each node.
async fn members(cluster: &Cluster, text: &str) -> Vec<Mqtt> {
    let mut members = Vec::new();
    for node in 0..3 {
        let mut member = clean("").window(100).to(&cluster[node]).await;
        member.subscribe(text, 1).await;
        // Its credit has reached the queue once the queue has answered something later.
        let queue = cluster.broker(node).definitions().all_queues().map(|queue| queue.id).max().unwrap();
        cluster.broker(node).queues().inspect(queue).await.unwrap();
        members.push(member);
    }
    members
}

/// The bodies that each member gets, until there are `count` in all.
async fn shares(members: &mut [Mqtt], count: usize) -> Vec<Vec<String>> {
    let mut shares = vec![Vec::new(); members.len()];
    for _ in 0..count {
        let (publish, member, _) = select_all(members.iter_mut().map(|member| Box::pin(member.next()))).await;
        shares[member].push(text(&publish.payload));
    }
    shares
}

/// Publishers `a` on the first node and `b` on the second take turns to send 12 messages each, named after themselves.
async fn shares_under(cluster: &Cluster, strategy: &str, topic: impl Fn(&str, usize) -> usize) -> Vec<[usize; 2]> {
    put(&cluster[2], "/configs/mqtt", json!({"shared_subscription_strategy": strategy}));
    let mut members = members(cluster, &format!("$share/g/{strategy}/+")).await;
    let mut publishers = [("a", clean("a").to(&cluster[0]).await), ("b", clean("b").to(&cluster[1]).await)];
    for turn in 0..12 {
        for (name, publisher) in &mut publishers {
            publisher.send_all(&format!("{strategy}/{}", topic(name, turn)), &[&name]).await;
        }
    }
    let count = |share: &[String], name| share.iter().filter(|body| *body == name).count();
    shares(&mut members, 24).await.iter().map(|share| [count(share, "a"), count(share, "b")]).collect()
}

#[tokio::test]
async fn each_strategy_picks_as_it_says() {
    let cluster = Cluster::start(3).await;
    let by_turn = |_: &str, turn| turn;
    let keeps_publishers_whole = |shares: Vec<[usize; 2]>| shares.concat().iter().all(|count| count % 12 == 0);
    assert_eq!(shares_under(&cluster, "round_robin", by_turn).await, [[4, 4]; 3]);
    assert_eq!(shares_under(&cluster, "round_robin_per_group", by_turn).await, [[4, 4]; 3]);
    assert_eq!(shares_under(&cluster, "local", by_turn).await, [[12, 0], [0, 12], [0, 0]]);
    assert!(keeps_publishers_whole(shares_under(&cluster, "sticky", by_turn).await));
    assert!(keeps_publishers_whole(shares_under(&cluster, "hash_clientid", by_turn).await));
    let by_topic = shares_under(&cluster, "hash_topic", by_turn).await;
    assert!(by_topic.iter().all(|[a, b]| a == b && *a < 12), "{by_topic:?}");
    // By chance, about once in 10^10 runs.
    assert!(!keeps_publishers_whole(shares_under(&cluster, "random", by_turn).await));
}

#[tokio::test]
async fn what_a_member_leaves_unacknowledged_goes_to_one_that_is_online() {
    let cluster = Cluster::start(2).await;
    let (mut leaver, mut publisher) = (persistent("leaver").to(&cluster[0]).await, Mqtt::connect(&cluster[1]).await);
    leaver.subscribe("$share/g/t", 2).await;
    publisher.publish(message("t", "in flight", 1)).await;
    leaver.next().await;
    leaver.vanish().await;
    publisher.send_all("t", &["while away"]).await;

    let mut other = Mqtt::connect(&cluster[1]).await;
    other.subscribe("$share/g/t", 2).await;
    publisher.send_all("t", &numbers(0..2)).await;

    assert_eq!(other.bodies(4).await, ["in flight", "while away", "0", "1"]);
}

#[tokio::test]
async fn what_a_member_is_sent_at_qos_2_goes_to_no_other_even_after_a_crash() {
    let mut node = triq().start();
    let (mut passing, mut publisher) = (Mqtt::connect(&node).await, Mqtt::connect(&node).await);
    let mut member = persistent("m").to(&node).await;
    member.subscribe("$share/g/t", 2).await;
    publisher.publish(message("t", "the member's", 2)).await;
    let sent = member.next().await;
    member.vanish().await;
    passing.subscribe("$share/g/t", 2).await;
    publisher.publish(message("t", "lost with its clean session", 2)).await;
    assert_eq!(passing.next().await.payload, "lost with its clean session");
    passing.disconnect().await;
    publisher.send_all("t", &["for another"]).await;
    assert_eq!(node.metric("triq_topic_messages_dropped_total{reason=\"member_left\"}"), Some(1.0));
    node.restart();

    let mut other = Mqtt::connect(&node).await;
    other.subscribe("$share/g/t", 2).await;
    assert_eq!(other.bodies(1).await, ["for another"]);
    let resent = persistent("m").to(&node).await.next().await;
    assert_eq!((resent.dup, resent.pkid, resent.payload), (true, sent.pkid, sent.payload));
}

#[tokio::test]
async fn messages_of_qos_0_are_shared_among_the_members_of_all_nodes() {
    let cluster = Cluster::start(3).await;
    let (mut members, mut publisher) = (members(&cluster, "$share/g/t").await, Mqtt::connect(&cluster[0]).await);
    // The nodes have heard of all members once they have heard of a later subscription from each.
    for member in &mut members {
        member.subscribe("later", 0).await;
    }
    for body in numbers(0..12) {
        publisher.publish(message("t", body, 0)).await;
    }
    assert_eq!(shares(&mut members, 12).await.iter().map(Vec::len).collect::<Vec<_>>(), [4; 3]);
}

#[tokio::test]
async fn a_group_lasts_as_long_as_its_last_member() {
    let mut node = triq().start();
    let mut member = persistent("m").to(&node).await;
    member.subscribe("$share/g/t", 1).await;
    let mut passing = Mqtt::connect(&node).await;
    member.disconnect().await;
    passing.subscribe("$share/g/t", 1).await;
    passing.disconnect().await;
    Mqtt::connect(&node).await.send_all("t", &["kept"]).await;
    node.restart();

    let mut member = persistent("m").to(&node).await;
    assert_eq!(member.bodies(1).await, ["kept"]);
    member.unsubscribe("$share/g/t").await;
    assert_eq!(member.publish(message("t", "unheard", 1)).await, 0x10);
}

#[tokio::test]
async fn each_group_gets_one_copy_and_no_retained_message() {
    let node = triq().config("mq.enable = false").start();
    let mut publisher = Mqtt::connect(&node).await;
    publisher.publish(retained("t/1", "retained")).await;
    let mut members = Vec::new();
    for text in ["$share/g/t/1", "$share/g/t/1", "$queue/t/1", "$share/$queue/t/1"] {
        members.push_mut(Mqtt::connect(&node).await).subscribe(text, 0).await;
    }
    publisher.send_all("t/1", &["live"; 4]).await;
    assert_eq!(shares(&mut members, 8).await, [["live"; 2]; 4]);
    for bad in ["$share/g", "$share//t", "$share/+/t", "$share/g/$share/h/t"] {
        assert_eq!(publisher.subscribe(bad, 0).await, 0x8F, "{bad}");
    }
}

#[tokio::test]
async fn a_message_that_a_member_refuses_is_discarded_unless_a_setting_has_it_tried_again() {
    let cluster = Cluster::start(1).await;
    let (mut member, mut publisher) = (Mqtt::connect(&cluster[0]).await, Mqtt::connect(&cluster[0]).await);
    member.subscribe("$share/g/t", 2).await;
    for (qos, answer) in [(1, PUBACK), (2, PUBREC)] {
        publisher.publish(message("t", "bad", qos)).await;
        let bad = member.next().await;
        member.answer(answer, bad.pkid, 0x99).await;
        member.ping().await;
        publisher.publish(message("t", "next", 1)).await;
        assert_eq!(member.bodies(1).await, ["next"]);
    }

    put(&cluster[0], "/configs/mqtt", json!({ "shared_subscription_retry": "300ms" }));
    publisher.publish(message("t", "bad", 1)).await;
    let (bad, refused_at) = (member.next().await, std::time::Instant::now());
    member.answer(PUBACK, bad.pkid, 0x80).await;
    assert_eq!(member.bodies(1).await, ["bad"]);
    assert!(refused_at.elapsed().as_millis() >= 290, "it came back without a back-off");
}

#[tokio::test]
async fn no_client_can_take_the_name_of_a_groups_queue() {
    let cluster = Cluster::start(1).await;
    let mut redis = redis::Client::open(cluster[0].redis_url()).unwrap();
    for name in ["$share/g/t", "$session/any"] {
        let refusal = redis::cmd("RPUSH").arg(&[name, "x"]).exec(&mut redis).unwrap_err();
        assert!(refusal.to_string().contains("the broker's own queues"), "{refusal}");
    }
    let mut member = Mqtt::connect(&cluster[0]).await;
    assert_eq!(member.subscribe("$share/g/t", 1).await, 1);
}
