//! Users coming, changing and going; their tokens and keys; and guessing at their passwords.

use rumqttc::v5::mqttbytes::v5::ConnectReturnCode;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use triq_tests::{Cluster, Endpoints, eventually, in_time};

use super::Login;
use crate::mqtt::{Mqtt, clean, message};
use crate::triq;

fn with_token(node: &Endpoints, token: &Value, method: &str, path: &str) -> u16 {
    let bearer = format!("Bearer {}", token.as_str().unwrap());
    node.try_request_with(&[("authorization", &bearer)], method, path, None).unwrap().0
}

fn log_in(who: &Login) -> (u16, Value) {
    who.node.json("POST", "/api/v5/login", Some(&json!({"username": who.name, "password": who.password})))
}

#[tokio::test]
async fn the_first_user_closes_the_door_on_every_node() {
    let cluster = Cluster::start(2).await;
    let (anonymous, mut redis) = (Mqtt::connect(&cluster[1]).await, crate::clients::redis(&cluster[1]).await.unwrap());
    let (status, why) = cluster[0].request("PUT", "/api/users/device", Some(&json!({"password": "p"})));
    assert!(status == 400 && why.contains("an administrator with a password must exist"), "{why}");

    let admin = Login::admin(&cluster[0]);

    assert_eq!(anonymous.dismissal().await, 0x98);
    eventually(true, async || redis::cmd("PING").exec_async(&mut redis).await.is_err()).await;
    assert_eq!(clean("").try_over(Mqtt::dial(&cluster[1]).await).await.err(), Some(ConnectReturnCode::NotAuthorized));
    assert!(crate::amqp::Amqp::connect_to(&cluster[1].amqp_url()).await.is_err());
    admin.add("device", "client", Value::Null);
    for (method, body) in
        [("DELETE", Value::Null), ("PUT", json!({"role": "viewer"})), ("PUT", json!({"password_hash": ""}))]
    {
        assert_eq!(admin.http(method, "/api/users/root", body).0, 400);
    }
    for user in ["device", "root"] {
        admin.must("DELETE", &format!("/api/users/{user}"), Value::Null);
    }
    assert_eq!(cluster[1].json("GET", "/api/whoami", None).1["open"], true);
}

#[tokio::test]
async fn a_stranger_on_resp_can_only_sign_in_and_holds_little() {
    let cluster = Cluster::start(1).await;
    Login::admin(&cluster[0]).add("default", "client", json!({"read": ".*"}));
    let talk = async |input: &[u8]| {
        let (mut stream, mut output) = (tokio::net::TcpStream::connect(cluster[0].resp).await.unwrap(), String::new());
        stream.write_all(input).await.unwrap();
        in_time(stream.read_to_string(&mut output)).await.unwrap();
        output
            .lines()
            .filter(|line| line.starts_with(['+', '-']))
            .map(|line| line.split(' ').next().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    let script = "PING\nHELLO 3\nAUTH wrong\nINFO\nAUTH secret-of-default\nPING\nSET k v\nRESET\nPING\n\
                  HELLO 2 AUTH root secret-of-root\nSET k v\nQUIT\n";
    let expected =
        ["-NOAUTH", "-NOAUTH", "-WRONGPASS", "-NOAUTH", "+OK", "+PONG", "-NOPERM", "+RESET", "-NOAUTH", "+OK", "+OK"];
    assert_eq!(talk(script.as_bytes()).await, expected);
    assert_eq!(talk(&[&b"*2\r\n$4\r\nAUTH\r\n$1000000\r\n"[..], &[b'x'; 20_000]].concat()).await, ["-NOAUTH"]);
}

#[tokio::test]
async fn tokens_and_keys_work_on_every_node_until_they_end() {
    let cluster = Cluster::start(2).await;
    let admin = Login::admin(&cluster[0]);
    let viewer = admin.add("v", "viewer", json!({"read": ".*"}));
    let [first, second] = [(); 2].map(|()| log_in(&viewer).1["token"].clone());
    let reads = |token| with_token(&cluster[1], token, "GET", "/api/overview");
    assert_eq!((reads(&first), with_token(&cluster[1], &first, "GET", "/api/users")), (200, 403));
    assert_eq!(with_token(&cluster[1], &first, "POST", "/api/v5/logout"), 204);
    assert_eq!((reads(&first), reads(&second)), (401, 200));

    let key = admin.key(json!({"name": "k", "user": "v"})).at(&cluster[1]);
    let (by_key, mut by_password) = (key.mqtt(clean("")).await.unwrap(), viewer.mqtt(clean("")).await.unwrap());
    admin.must("PUT", "/api/users/v", json!({"password": "another"}));
    assert_eq!((reads(&second), viewer.status("/metrics"), key.status("/metrics")), (401, 401, 200));
    assert_eq!(log_in(&key).0, 401);
    admin.must("DELETE", "/api/v5/api_key/k", Value::Null);
    assert_eq!((by_key.dismissal().await, key.status("/metrics"), by_password.is_served().await), (0x98, 401, true));

    assert_eq!(admin.key(json!({"name": "old", "expired_at": "2020-01-01T00:00:00Z"})).status("/metrics"), 401);
}

#[tokio::test]
async fn a_user_keeps_to_its_virtual_hosts() {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    let user = admin.add("u", "client", Value::Null);
    admin.must("PUT", "/api/vhosts/shop", json!({}));
    admin.must("PUT", "/api/users/u", json!({"default_vhost": "shop"}));
    admin.must("PUT", "/api/permissions/shop/u", json!({"configure": ".*", "write": ".*", "read": ".*"}));
    admin.declare("q");

    user.resp(&[&["MQ", "CREATE", "q"]]).await.unwrap();
    assert_eq!(user.mqtt(clean("")).await.unwrap().publish(message("$queue/q", "m", 1)).await, 0);
    assert_eq!((user.depth("q"), admin.depth("q?vhost=shop"), admin.depth("q")), (Some(1), Some(1), Some(0)));
    assert_eq!((user.status("/api/queues/%2F/q"), user.amqp().await.is_err()), (403, true));

    admin.must("DELETE", "/api/vhosts/shop", Value::Null);
    assert_eq!(admin.must("GET", "/api/permissions", Value::Null), json!([]));
}

#[tokio::test]
async fn a_client_stays_in_its_first_virtual_host_when_it_is_granted_a_second() {
    let cluster = Cluster::start(1).await;
    let admin = Login::admin(&cluster[0]);
    let user = admin.add("u", "client", Value::Null);
    for (vhost, queue) in [("shop", "first"), ("archive", "second")] {
        admin.must("PUT", &format!("/api/vhosts/{vhost}"), json!({}));
        let permission = json!({"configure": ".*", "write": ".*", "read": ".*"});
        admin.must("PUT", &format!("/api/permissions/{vhost}/u"), permission);
        user.resp(&[&["MQ", "CREATE", queue]]).await.unwrap();
        assert_eq!(admin.depth(&format!("{queue}?vhost=shop")), Some(0));
    }
}

#[tokio::test]
async fn guessing_is_limited_over_all_protocols_and_no_secret_is_logged_or_shown() {
    let password = "secret-of-admin";
    let mut triq =
        triq().env("TRIQ_ADMIN__PASSWORD", password).env("TRIQ_LOG", "trace,fjall=warn,lsm_tree=warn").start();
    let admin = Login::new(&triq, "admin");
    let (fleet, key) = (admin.add("fleet", "viewer", json!({"read": ".*"})), admin.key(json!({"name": "k"})));
    let guess = |number: usize| Login { password: format!("secret-guess-{number}"), ..fleet.clone() };

    // One outdated password, however often it is tried, keeps nobody out.
    (0..20).for_each(|_| assert_eq!(guess(0).status("/metrics"), 401));
    assert_eq!(fleet.status("/metrics"), 200);
    for number in 0..3 {
        assert_eq!(guess(10 + number).mqtt(clean("")).await.err(), Some(ConnectReturnCode::BadUserNamePassword));
        assert!(guess(20 + number).redis().await.is_err() && guess(30 + number).amqp().await.is_err());
    }
    assert_eq!((fleet.status("/metrics"), log_in(&fleet).0, admin.status("/metrics")), (429, 429, 200));
    assert_eq!(fleet.mqtt(clean("")).await.err(), Some(ConnectReturnCode::ConnectionRateExceeded));

    let mut said = triq.log();
    for path in ["/api/users", "/api/users/fleet", "/api/definitions", "/api/v5/api_key", "/metrics"] {
        said += &admin.must("GET", path, Value::Null).to_string();
    }
    assert!(said.contains("sign_in_failed") && said.contains("triq_sign_in_failures_total"));
    triq.stop();
    let stored = std::process::Command::new("grep").args(["-rl", "secret-of-"]).arg(triq.data_dir()).output().unwrap();
    assert_eq!(stored.status.code(), Some(1));
    for secret in ["secret-", "argon2", &key.password] {
        assert!(!said.contains(secret), "{secret}");
    }
}

#[test]
fn the_configuration_makes_the_first_administrator_and_can_reset_it() {
    let folder = tempfile::tempdir().unwrap();
    let (file, data) = (folder.path().join("password"), folder.path().join("data"));
    std::fs::write(&file, "\u{FEFF}secret-of-ops\r\n").unwrap();
    let start = |reset: &str| {
        let launch = triq().arguments(&["--data-dir", data.to_str().unwrap()]).env("TRIQ_ADMIN__RESET", reset);
        let launch = launch.env("TRIQ_ADMIN__USERNAME", "ops").env("TRIQ_ADMIN__PASSWORD_FILE", file.to_str().unwrap());
        launch.env("TRIQ_MONITOR__PASSWORD", "secret-of-monitor").start()
    };
    let triq = start("false");
    let monitor = Login::new(&triq, "monitor");
    assert_eq!(
        (monitor.status("/metrics"), monitor.status("/api/users"), triq.request("GET", "/metrics", None).0),
        (200, 403, 401)
    );
    Login::new(&triq, "ops").must("PUT", "/api/users/ops", json!({"password": "forgotten"}));
    drop(triq);

    for (reset, status) in [("false", 401), ("true", 200)] {
        let triq = start(reset);
        assert_eq!(Login::new(&triq, "ops").status("/api/users"), status);
        assert_eq!(triq.log().contains("has no effect without `reset = true`"), status == 401);
    }
}

#[tokio::test]
async fn users_move_with_a_definitions_file_only_when_that_is_asked_for() {
    // Each hash is Base64 of a salt, and SHA-256 of that salt and the password: `secret-of-app`, then `guest`.
    let user = |name, hash, tags| json!({"name": name, "password_hash": hash, "hashing_algorithm": "rabbit_password_hashing_sha256", "tags": tags});
    let file = json!({
        "users": [user("app", "c2FsdFjsa1VibRghtOXzSudMPY44ghg9vMfR+RsAwXSFsIVI", json!(["management"])), user("guest", "c2FsdDRwMuw4kgNZhm0cEYx1m4NAR6BCdplxDdFbnDjbRIKq", json!(["administrator"]))],
        "permissions": [
            {"user": "app", "vhost": "/", "configure": "^app", "write": ".*", "read": ".*"},
            {"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"},
        ],
        "topic_permissions": [{"user": "app", "vhost": "/", "exchange": "amq.topic", "write": "^app", "read": ".*"}],
    });
    let (first, second) = (Cluster::start(1).await, Cluster::start(1).await);
    assert_eq!(first[0].json("POST", "/api/definitions", Some(&file)).1["skipped"][0], "user 'app'");
    assert_eq!(first[0].request("POST", "/api/definitions?users=true", Some(&file)).0, 400);

    let admin = Login::admin(&first[0]);
    assert_eq!(
        admin.must("POST", "/api/definitions", file)["skipped"],
        json!(["user 'guest', whose password everyone knows"])
    );
    let exported = admin.must("GET", "/api/definitions?users=true", Value::Null);
    assert_eq!(second[0].request("POST", "/api/definitions?users=true", Some(&exported)).0, 204);

    assert_eq!(admin.at(&second[0]).must("GET", "/api/definitions?users=true", Value::Null), exported);
    let app = Login::new(&second[0], "app");
    assert_eq!(app.resp(&[&["MQ", "CREATE", "app"], &["PUBLISH", "app/t", "m"]]).await, Ok(()));
    assert_eq!(app.resp(&[&["PUBLISH", "t", "m"]]).await, Err("NOPERM".into()));
}

#[tokio::test]
async fn a_resp_connection_that_signs_in_again_hears_every_answer() {
    use tokio::io::AsyncReadExt;
    let triq = triq().start();
    let admin = Login::admin(&triq);
    admin.resp(&[&["RPUSH", "k", "a"]]).await.unwrap();
    let auth = format!("AUTH root {}\n", admin.password);
    let script = format!("{auth}LPOP k\nRESET\n{auth}{}QUIT\n", "RPUSH k b\n".repeat(3));
    let (mut stream, mut replies) = (crate::back_pressure::say(triq.resp, script.as_bytes()).await, String::new());
    triq_tests::in_time(stream.read_to_string(&mut replies)).await.unwrap();
    assert!(replies.ends_with(":1\r\n:2\r\n:3\r\n+OK\r\n"), "{replies}");
}
