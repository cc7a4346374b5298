//! Keeping out client ids, users and addresses.

use rumqttc::v5::mqttbytes::v5::ConnectReturnCode::Banned;
use serde_json::{Value, json};
use triq_tests::{Cluster, eventually};

use super::Login;
use super::outside::seconds_from_now;
use crate::mqtt::clean;
use crate::triq;

const BANS: &str = "/api/v5/banned";

#[tokio::test]
async fn a_ban_closes_and_refuses_on_every_node_until_it_is_lifted() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let [device, other] = ["device", "other"].map(|name| admin.add(name, "client", json!({})).at(&cluster[1]));
    let key = admin.key(json!({"name": "k", "user": "device"})).at(&cluster[1]);
    for (kind, who) in [("clientid", "a/b"), ("username", "device"), ("peerhost", "::ffff:127.0.0.1")] {
        let client = device.mqtt(clean("a/b")).await.unwrap();
        admin.must("POST", BANS, json!({"as": kind, "who": who}));
        assert_eq!(client.dismissal().await, 0x98, "{kind}");
        assert_eq!(device.mqtt(clean("a/b")).await.err(), Some(Banned), "{kind}");
        let others_ways = [key.amqp().await.is_ok(), device.redis().await.is_ok(), device.status("/api/whoami") == 200];
        assert_eq!(others_ways, [kind == "clientid"; 3], "{kind}");
        assert_eq!(other.mqtt(clean("c")).await.is_ok(), kind != "peerhost", "{kind}");
        let path = format!("{BANS}/{kind}/{}", who.replace('/', "%2F"));
        assert_eq!([(); 2].map(|()| admin.http("DELETE", &path, Value::Null).0), [204, 404]);
    }
    assert_eq!(device.http("POST", BANS, json!({"as": "username", "who": "other"})).0, 403);
    for (kind, who, until) in [("peerhost", "host", None), ("clientid_re", ".*", None), ("username", "u", Some(1))] {
        assert_eq!(admin.http("POST", BANS, json!({"as": kind, "who": who, "until": until})).0, 400, "{kind}");
    }
}

#[tokio::test]
async fn bans_outlast_a_restart_and_end_in_time() {
    let mut triq = triq().start();
    let ban = |who: &str, until: Value| json!({"as": "clientid", "who": who, "until": until});
    assert_eq!(triq.request("POST", BANS, Some(&ban("long", "2999-01-01T08:00:00+08:00".into()))).0, 200);
    triq.restart();
    assert_eq!(triq.request("POST", BANS, Some(&ban("brief", seconds_from_now(3).into()))).0, 200);
    let gets_in = async |id| clean(id).try_over(crate::mqtt::Mqtt::dial(&triq).await).await.is_ok();
    assert!(!gets_in("brief").await && !gets_in("long").await);
    assert_eq!(triq.metric("triq_sign_in_refusals_total{reason=\"banned\"}"), Some(2.0));
    eventually(true, async || gets_in("brief").await).await;
    let listed = triq.json("GET", BANS, None).1;
    assert_eq!(
        (&listed["meta"]["count"], &listed["data"][0]["until"]),
        (&json!(1), &json!("2999-01-01T00:00:00.000Z"))
    );
    assert!(triq.json("GET", "/api/v5/sign_in_sources", None).1["refusals"]["banned"].as_u64() >= Some(2));
    assert_eq!(triq.request("DELETE", BANS, None).0, 204);
    assert!(gets_in("long").await);
}
