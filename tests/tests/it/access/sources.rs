//! Signing in by a token, or on the word of a service.

use std::sync::{Arc, Mutex};

use rumqttc::v5::mqttbytes::v5::ConnectReturnCode::{BadUserNamePassword, NotAuthorized};
use serde_json::{Value, json};
use triq_tests::{Cluster, Endpoints, eventually};

use super::Login;
use super::outside::{Mock, Signer, hs256, seconds_from_now, token};
use super::table::{ACTIONS, Action, Action::*, VIAS, attempt};
use crate::amqp::refusal;
use crate::mqtt::{Mqtt, clean, message, persistent};
use crate::triq;

const SECRET: &str = "a secret of the issuer's";

pub(super) fn by_secret() -> Value {
    json!({"mechanism": "jwt", "algorithm": "hmac-based", "secret": SECRET})
}

pub(super) fn login(node: &Endpoints, name: &str, password: impl Into<String>) -> Login {
    Login { node: *node, name: name.into(), password: password.into() }
}

pub(super) fn holder(node: &Endpoints, claims: Value) -> Login {
    login(node, "any", hs256(SECRET, claims))
}

async fn gets_in(who: &Login) -> bool {
    who.mqtt(clean("")).await.inspect_err(|code| assert!(matches!(code, BadUserNamePassword | NotAuthorized))).is_ok()
}

/// The administrator is at a node without sources.
pub(super) async fn start(config: Value) -> (Cluster, Login, Endpoints) {
    let mut cluster = Cluster::start(1).await;
    let (admin, node) = (Login::admin(&cluster[0]), cluster.add_node_with_sources(&config).await);
    (cluster, admin, node)
}

pub(super) fn rule(permission: &str, action: &str, topic: &str) -> Value {
    json!({"permission": permission, "action": action, "topic": topic})
}

#[tokio::test]
async fn each_source_gives_its_rights_over_each_protocol() {
    let all = json!([
        rule("allow", "publish", "$queue/inbox"),
        rule("deny", "all", "$queue/other"),
        rule("deny", "all", "other/#"),
        rule("allow", "all", "$queue/+"),
        rule("allow", "all", "#"),
    ]);
    let (given, published) = (Signer::new("given"), Signer::new("published"));
    let issuer = Mock::issuer(Arc::new(Mutex::new(json!([published.jwk()]))));
    let service = Mock::service(json!({"svc": {"result": "allow", "acl": all}, "bare": 204}));
    let backend = Mock::backend(|path, field| {
        let (name, key) = (field("name"), field("routing_key"));
        let allows = match path {
            "/user" => field("username") == "rabbit" && field("password") == "right",
            "/vhost" => field("vhost") == "/",
            "/topic" => key.starts_with("app."),
            _ => name.starts_with("app") || name == "amq.topic" || name == "inbox" && field("permission") == "write",
        };
        Some(if allows { "allow" } else { "deny" }.into())
    });
    let authorizer = Mock::authorizer(|asked| {
        let topic = asked["topic"].as_str()?;
        let is_own = topic.trim_start_matches("$queue/").starts_with("app") || topic == "$queue/inbox";
        let allows =
            is_own && (asked["username"] == "asks" || asked["username"] == "writes" && asked["action"] == "publish");
        Some((200, json!({"result": if allows { "allow" } else { "ignore" }}).to_string()))
    });
    let (_cluster, admin, node) =
        start(json!({"authorization": {"sources": [authorizer.as_authorizer("10s")]}, "authentication": [
            by_secret(),
            {"mechanism": "jwt", "algorithm": "public-key", "public_key": given.pem},
            {"mechanism": "jwt", "issuer": issuer.url, "resource_server_id": "mq"},
            service.as_source("10s"),
            backend.as_backend("get", "10s"),
        ]}))
        .await;
    let scoped = |scope: &str| {
        let claims =
            json!({"iss": issuer.url, "aud": ["mq"], "sub": "app", "exp": seconds_from_now(600), "scope": scope});
        login(&node, "any", published.sign(claims))
    };
    let scopes = "openid mq.configure:%2F/app* mq.write:*/app* mq.read:*/app* mq.write:*/inbox \
                  mq.write:*/amq.topic/{sub}.* mq.read:*/amq.topic/{sub}.*";
    let by_action = json!({"pub": ["app/#", "$queue/app"], "sub": ["$queue/app"]});
    let but_qos = json!([{"permission": "allow", "action": "all", "topic": "#", "qos": [0]}]);
    #[rustfmt::skip]
    let rows: [(&str, Login, &[Action]); 12] = [
        ("a secret, with a list",     holder(&node, json!({"acl": all})), &ACTIONS),
        ("a secret, by action",       holder(&node, json!({"acl": by_action})), &[Send, Receive, Publish]),
        ("no rules",                  holder(&node, json!({})), &[]),
        ("a rule with a condition",   holder(&node, json!({"acl": but_qos})), &[]),
        ("a public key",              login(&node, "app", given.sign(json!({"acl": {"pub": ["${username}/#"]}}))), &[Publish]),
        ("JWKS, with scopes",         scoped(scopes), &ACTIONS),
        ("scopes for somewhere else", scoped("mq.write:spare/* mq.read:spare/* other.write:*/*"), &[]),
        ("a service, with a list",    login(&node, "svc", "right"), &ACTIONS),
        ("an authoriser",             holder(&node, json!({"sub": "asks"})), &ACTIONS),
        ("an authoriser, to write",   holder(&node, json!({"sub": "writes"})), &[Send, Publish]),
        ("RabbitMQ's backend",        login(&node, "rabbit", "right"), &ACTIONS),
        ("a service, without rules",  login(&node, "bare", "right"), &[]),
    ];
    ["app", "other", "inbox"].into_iter().for_each(|queue| admin.declare(queue));
    for topic in ["app/t", "other/t"] {
        admin.must("POST", "/api/v5/publish", json!({"topic": topic, "payload": "m", "retain": true}));
    }
    for (label, who, allowed) in rows {
        for (via, action, scope) in
            VIAS.iter().flat_map(|via| ACTIONS.map(|it| [(*via, it, "app"), (*via, it, "other")])).flatten()
        {
            let queue = if action == Create { format!("{scope}-new") } else { scope.into() };
            let seen = attempt(&who, via, action, &queue, &format!("{scope}/t")).await;
            assert_eq!(
                seen,
                scope == "app" && allowed.contains(&action),
                "{label}: {action:?} in {scope} over {via:?}"
            );
            if action == Create {
                assert_eq!(admin.http("DELETE", &format!("/api/v5/queue/{queue}"), Value::Null).0 == 204, seen);
            }
        }
        assert_eq!(who.status("/api/overview"), 403, "{label}");
    }
    let admissions = service.requests().iter().filter(|request| !request.contains("rabbit")).count();
    assert_eq!((issuer.requests().len(), admissions), (2, 2), "keys and admissions are cached");

    let (watcher, root) = (scoped("mq.tag:monitoring"), scoped("mq.tag:administrator"));
    assert_eq!(
        [watcher.status("/api/overview"), watcher.status("/api/users"), root.status("/api/users")],
        [200, 403, 200]
    );
    let bearer = format!("Bearer {}", watcher.password);
    assert_eq!(node.try_request_with(&[("authorization", &bearer)], "GET", "/api/overview", None).unwrap().0, 200);
    let traded = node.request("POST", "/api/v5/login", Some(&json!({"username": "x", "password": root.password})));
    assert_eq!(traded.0, 403, "a token of triq's would outlive the issuer's");
}

#[tokio::test]
async fn whatever_does_not_verify_is_refused_and_counted_and_no_secret_is_logged() {
    let (signer, stranger) = (Signer::new("k"), Signer::new("k"));
    let issuer = Mock::issuer(Arc::new(Mutex::new(json!([signer.jwk(), {"kty": "oct", "k": "b3Blbg"}]))));
    let lied_to = Signer::new("l");
    let liar = Mock::issuer(Arc::new(Mutex::new(json!([lied_to.jwk()]))));
    let long = json!({"result": "allow", "padding": "x".repeat(300_000)});
    let service = Mock::service(json!({
        "good": 200, "hangs": true, "fails": 500, "moves": 302, "nonsense": "<html>", "vague": {"result": "maybe"},
        "long": long, "renames": {"result": "allow", "clientid_override": "x"}, "garbles": {"result": "allow", "acl": [1]},
        "late": {"result": "allow", "expire_at": 1},
    }));
    let given = Signer::new("given");
    let config = json!({"admin": {"password": "secret-of-admin"}, "authentication": [
        {"mechanism": "jwt", "secret": SECRET, "verify_claims": {"device": "${username}"}},
        {"mechanism": "jwt", "public_key": given.pem},
        {"mechanism": "jwt", "issuer": issuer.url, "resource_server_id": "mq"},
        {"mechanism": "jwt", "issuer": format!("{}/lies", liar.url)},
        service.as_source("1s"),
    ]});
    let triq = triq().config(&config.to_string()).start();
    let mine = |mut claims: Value| {
        claims["device"] = "d".into();
        hs256(SECRET, claims)
    };
    let oauth = |edit: fn(&mut Value)| {
        let mut claims =
            json!({"iss": issuer.url, "aud": "mq", "sub": "s", "exp": seconds_from_now(600), "scope": "mq.read:*/*"});
        edit(&mut claims);
        claims
    };
    for who in [
        login(&triq, "d", mine(json!({}))),
        login(&triq, "d", signer.sign(oauth(|_| {}))),
        login(&triq, "good", "right"),
    ] {
        assert!(gets_in(&who).await);
    }
    let tokens = [
        ("bad_token", token(json!({"alg": "none"}), &json!({"device": "d"}), |_| Vec::new())),
        ("bad_token", hs256("a guess", json!({"device": "d"}))),
        ("bad_token", hs256(&given.pem, json!({}))),
        ("bad_token", hs256("open", oauth(|_| {}))),
        ("bad_token", stranger.sign(oauth(|_| {}))),
        ("bad_token", lied_to.sign(json!({"iss": format!("{}/lies", liar.url)}))),
        ("bad_token", mine(json!({"padding": "x".repeat(13_000)}))),
        ("expired", mine(json!({"exp": seconds_from_now(-1)}))),
        ("expired", mine(json!({"nbf": seconds_from_now(600)}))),
        ("wrong_claim", mine(json!({"exp": "never"}))),
        ("wrong_claim", hs256(SECRET, json!({"device": "another"}))),
        ("wrong_claim", signer.sign(oauth(|claims| claims["aud"] = "another".into()))),
        ("wrong_claim", signer.sign(oauth(|claims| claims["iss"] = "another".into()))),
        ("wrong_claim", signer.sign(oauth(|claims| drop(claims.as_object_mut().unwrap().remove("exp"))))),
        ("bad_rules", mine(json!({"acl": [rule("alow", "all", "#")]}))),
        ("bad_name", signer.sign(oauth(|claims| claims["sub"] = "a\0b".into()))),
        ("bad_name", signer.sign(oauth(|claims| claims["sub"] = "admin".into()))),
    ];
    let failures =
        ["hangs", "fails", "moves", "nonsense", "vague", "long", "renames"].map(|name| ("unavailable", name, "right"));
    let others = [
        ("denied", "good", "wrong"),
        ("unknown", "nobody", "right"),
        ("bad_rules", "garbles", "right"),
        ("expired", "late", "right"),
    ];
    let with_tokens = tokens.iter().map(|(outcome, token)| (*outcome, "d", token.as_str()));
    for (row, (outcome, name, password)) in with_tokens.chain(failures).chain(others).enumerate() {
        let count = || {
            let metrics = Login::new(&triq, "admin").must("GET", "/metrics", Value::Null);
            let series = format!("triq_outside_sign_ins_total{{outcome=\"{outcome}\"}} ");
            metrics.as_str().unwrap().lines().find_map(|line| line.strip_prefix(&series)?.parse::<u32>().ok()).unwrap()
        };
        let (who, before) = (login(&triq, name, password), count());
        assert!(!gets_in(&who).await, "row {row}");
        assert_eq!(count(), before + 1, "row {row}");
        assert!(
            who.amqp().await.is_err() && who.redis().await.is_err() && who.status("/api/whoami") == 401,
            "row {row}"
        );
    }
    assert!(issuer.requests().len() < 12, "an unknown key is not fetched for every token");
    assert!(!gets_in(&login(&triq, "admin", "right")).await);
    assert!(!service.requests().iter().any(|request| request.contains("admin")), "a stored user's password stays here");
    let (log, listed) = (triq.log(), Login::new(&triq, "admin").must("GET", "/api/v5/sign_in_sources", Value::Null));
    assert!(log.contains("sign_in_service_failed") && listed["sources"].as_array().unwrap().len() == 5, "{log}");
    assert!([SECRET, "eyJ", "right"].iter().all(|secret| !format!("{log}{listed}").contains(secret)), "{log}{listed}");
}

#[tokio::test]
async fn rsa_keys_work_as_pem_and_as_jwks() {
    // Signed with OpenSSL, by a key that was not kept.
    let rsa: Value = serde_json::from_str(include_str!("rsa.json")).unwrap();
    let issuer = Mock::issuer(Arc::new(Mutex::new(json!([rsa["jwk"]]))));
    let mut cluster = Cluster::start(0).await;
    let endpoint = format!("{}/keys", issuer.url);
    for source in [
        json!({"mechanism": "jwt", "public_key": rsa["pem"]}),
        json!({"mechanism": "jwt", "use_jwks": true, "endpoint": endpoint}),
    ] {
        let node = cluster.add_node_with_sources(&json!({"authentication": source})).await;
        for token in rsa["tokens"].as_array().unwrap().iter().filter_map(Value::as_str) {
            assert!(gets_in(&login(&node, "", token)).await);
            assert!(!gets_in(&login(&node, "", token.replace(".eyJzdWIiOiJyc2EifQ.", ".eyJzdWIiOiJyc2IifQ."))).await);
        }
        assert_eq!(
            clean("").try_over(Mqtt::dial(&node).await).await.err(),
            Some(NotAuthorized),
            "a source ends the open mode"
        );
    }
}

#[tokio::test]
async fn keys_follow_their_issuers_rotation() {
    let (old, new) = (Signer::new("old"), Signer::new("new"));
    let keys = Arc::new(Mutex::new(json!([old.jwk()])));
    let issuer = Mock::issuer(keys.clone());
    let (_cluster, _, node) =
        start(json!({"authentication": {"mechanism": "jwt", "endpoint": format!("{}/keys", issuer.url)}})).await;
    let [old, by_new] = [&old, &new].map(|signer| login(&node, "d", signer.sign(json!({}))));
    assert!(gets_in(&old).await && !gets_in(&by_new).await);
    *keys.lock().unwrap() = json!([new.jwk()]);
    eventually(true, async || gets_in(&by_new).await).await;
    assert!(!gets_in(&old).await);
    assert!(issuer.requests().len() <= 3);
}

#[tokio::test]
async fn an_issuer_that_fails_or_hangs_lets_nobody_in_and_is_not_asked_for_each_token() {
    let signer = Signer::new("k");
    let keys = json!({"keys": [signer.jwk()]}).to_string();
    let issuer = Mock::start(move |_, request| match request.split(' ').nth(1)? {
        "/fails" => Some((500, keys.clone())),
        "/nonsense" => Some((200, "<html>".into())),
        "/long" => Some((200, " ".repeat(300_000) + &keys)),
        _ => None,
    });
    let source =
        |path| json!({"mechanism": "jwt", "endpoint": format!("{}/{path}", issuer.url), "request_timeout": "1s"});
    let (_cluster, admin, node) =
        start(json!({"authentication": (["hangs", "fails", "nonsense", "long"].map(source))})).await;
    let who = login(&node, "d", signer.sign(json!({})));
    assert_eq!(futures_util::future::join_all([(); 20].map(|()| gets_in(&who))).await, [false; 20]);
    assert!((4..=8).contains(&issuer.requests().len()));
    assert_eq!(
        admin.at(&node).must("GET", "/api/v5/sign_in_sources", Value::Null)["refusals"],
        json!({"unavailable": 20})
    );
}

#[tokio::test]
async fn a_connection_ends_with_its_token_unless_it_is_renewed() {
    let (_cluster, _, node) = start(json!({"authentication": by_secret()})).await;
    let until = |seconds, sub, topic| {
        holder(&node, json!({"sub": sub, "exp": seconds_from_now(seconds), "acl": {"all": [topic]}}))
    };
    let brief = until(4, "d", "t");
    let (mqtt, mut redis) = (brief.mqtt(clean("")).await.unwrap(), brief.redis().await.unwrap());
    let (lapsing, renewed) = (brief.amqp().await.unwrap(), brief.amqp().await.unwrap());
    let mut pooled = brief.redis().await.unwrap();
    redis::cmd("AUTH").arg(until(600, "d", "t").password).exec_async(&mut pooled).await.unwrap();
    let renew = async |amqp: &crate::amqp::Amqp, with: Login| {
        amqp.connection.update_secret(with.password.as_str().into(), "why".into()).await
    };
    renew(&renewed, until(600, "d", "t")).await.unwrap();
    for wrong in [until(600, "another", "t"), until(600, "d", "#"), until(-1, "d", "t"), login(&node, "", "junk")] {
        let why = refusal(renew(&until(600, "d", "t").amqp().await.unwrap(), wrong).await);
        assert!(why.starts_with("530 "), "{why}");
    }

    assert_eq!(mqtt.dismissal().await, 0x98);
    eventually(true, async || redis::cmd("PING").exec_async(&mut redis).await.is_err()).await;
    eventually(false, async || lapsing.connection.status().connected()).await;
    renewed.publish("amq.topic", "t", b"m", lapin::BasicProperties::default()).await.unwrap();
    redis::cmd("PUBLISH").arg(&["t", "m"]).exec_async(&mut pooled).await.unwrap();
}

#[tokio::test]
async fn sessions_wills_and_denials_hold_for_a_tokens_holder_across_nodes() {
    let config = json!({"authentication": by_secret(), "authorization": {"no_match": "allow"}});
    let (mut cluster, admin, node) = start(config.clone()).await;
    let other = cluster.add_node_with_sources(&config).await;
    let acl = json!([rule("allow", "all", "d/${clientid}/#"), rule("deny", "all", "d/#"), rule("deny", "sub", "eq +")]);
    let [owner, rival] = ["owner", "rival"].map(|sub| holder(&node, json!({"sub": sub, "acl": acl})));
    let mut watcher = admin.mqtt(clean("")).await.unwrap();
    watcher.subscribe("d/#", 1).await;
    admin.declare("jobs");

    assert_eq!(owner.mqtt(clean("a").will("d/b/gone", "m", 0)).await.err(), Some(NotAuthorized));
    let mut client = owner.mqtt(persistent("a").will("d/a/gone", "gone", 0)).await.unwrap();
    for (filter, code) in
        [("d/a/#", 1), ("free", 1), ("d/b/t", 0x87), ("#", 0x87), ("+/b/t", 0x87), ("+", 0x87), ("$queue/jobs", 0x87)]
    {
        assert_eq!(client.subscribe(filter, 1).await, code, "{filter}");
    }
    assert_eq!(rival.at(&other).mqtt(persistent("a")).await.err(), Some(NotAuthorized));
    assert_eq!(rival.mqtt(clean("+")).await.unwrap().publish(message("d/a/t", "m", 1)).await, 0x87);
    client.vanish().await;
    assert_eq!(watcher.bodies(1).await, ["gone"]);
    assert_eq!(rival.at(&other).mqtt(persistent("a")).await.err(), Some(NotAuthorized));
    assert_eq!(rival.at(&other).mqtt(clean("a")).await.err(), Some(NotAuthorized));
    assert!(owner.at(&other).mqtt(persistent("a")).await.is_ok());
}

#[tokio::test]
async fn a_slow_service_gets_few_calls_and_holds_up_nobody_else() {
    let service = Mock::service(json!({"hangs": true, "good": 204}));
    let mut source = service.as_source("60s");
    source["pool_size"] = 2.into();
    let (_cluster, admin, node) = start(json!({"authentication": [by_secret(), source]})).await;
    let known = login(&node, "good", "right");
    assert!(gets_in(&known).await);
    let hanging = login(&node, "hangs", "right");
    let waiting = futures_util::future::join_all([(); 20].map(|()| gets_in(&hanging)));
    let meanwhile = async {
        eventually(3, async || service.requests().len()).await;
        for who in [known, holder(&node, json!({})), admin.at(&node)] {
            assert!(gets_in(&who).await);
        }
    };
    tokio::select! { _ = waiting => panic!("the service has not answered"), () = meanwhile => {} }
    assert_eq!(service.requests().len(), 3);
}

#[tokio::test]
async fn a_name_stays_text_in_a_services_request() {
    let service = Mock::start(|_, _| Some((204, String::new())));
    let source = |method| {
        let (url, headers) = (format!("{}/u/${{username}}?v=1", service.url), json!({"x-client": "${clientid}"}));
        let source = json!({"mechanism": "password_based", "backend": "http", "method": method, "url": url,
                            "headers": headers, "body": {"name": "${username}"}});
        json!({"authentication": source})
    };
    let (mut cluster, _, getter) = start(source("get")).await;
    let poster = cluster.add_node_with_sources(&source("post")).await;
    let name = "a/b?c&d=\"${password}\"";
    assert!(gets_in(&login(&getter, name, "p")).await && gets_in(&login(&poster, name, "p")).await);
    assert!(!gets_in(&login(&getter, "..", "p")).await);
    assert!(login(&getter, "a", "p").mqtt(clean("c\r\nx-admin: 1")).await.is_err());
    let [get, post]: [String; 2] = service.requests().try_into().unwrap();
    let encoded = "a%2Fb%3Fc%26d%3D%22%24%7Bpassword%7D%22";
    assert!(get.starts_with(&format!("GET /u/{encoded}?v=1&name={encoded} HTTP/1.1\r\n")), "{get}");
    assert!(post.ends_with(&json!({"name": name}).to_string()), "{post}");
}

#[tokio::test]
async fn what_triq_lacks_lets_nobody_in_and_is_named() {
    let jwt = by_secret();
    let mut misspelt = by_secret();
    misspelt["verify_claim"] = json!({"aud": "mq"});
    let authorization = json!({"no_match": "allow", "sources": [{"type": "file", "path": "acl.conf"}]});
    let by_qos = json!({"no_match": "allow", "sources": [{"type": "http", "url": "http://localhost/${qos}"}]});
    let own = json!({"tcp": {"default": {"authentication": [{"mechanism": "scram"}]}}});
    for (config, named, admits) in [
        (json!({"authentication": [{"mechanism": "password_based", "backend": "ldap"}]}), "authentication.1", false),
        (json!({"authentication": 7}), "authentication.1", false),
        (json!({"authentication": misspelt}), "authentication.1", false),
        (json!({"authentication": [{"mechanism": "cinfo"}, jwt]}), "authentication.1", false),
        (json!({"authentication": jwt, "listeners": own}), "listeners.tcp.default.authentication", false),
        (json!({"authentication": jwt, "authorization": authorization}), "authorization.sources.1", true),
        (json!({"authentication": jwt, "authorization": by_qos}), "authorization.sources.1", true),
    ] {
        let triq = triq().config(&config.to_string()).start();
        assert!(triq.log().contains(&format!("{named} is not in force: ")), "{config}");
        assert!(
            clean("").try_over(Mqtt::dial(&triq).await).await.is_err()
                && triq.request("GET", "/api/users", None).0 == 401
        );
        let client = holder(&triq, json!({})).mqtt(clean("")).await;
        assert_eq!(client.is_ok(), admits, "{config}");
        if let Ok(mut client) = client {
            assert_eq!(client.subscribe("t", 1).await, 0x87);
        }
    }
}
