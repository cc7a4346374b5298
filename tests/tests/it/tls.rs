//! TLS and the PROXY protocol, on every listener.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rumqttc::v5::mqttbytes::v5::ConnectReturnCode;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use triq_tests::{Endpoints, Launch, Triq, eventually, in_time};

use crate::access::Login;
use crate::access::outside::Mock;
use crate::clients::{PROTOCOLS, command, receive, send};
use crate::mqtt::{Mqtt, clean, message};
use crate::triq;

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub(crate) fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, common_name: &str) -> (rcgen::Certificate, KeyPair) {
        let (mut params, key) = (CertificateParams::new(["127.0.0.1".into()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, common_name);
        (params.signed_by(&key, &self.0).unwrap(), key)
    }

    fn write_files(&self, folder: &Path) {
        let (certificate, key) = self.issue("server");
        for (name, pem) in [("cert", certificate.pem()), ("key", key.serialize_pem()), ("ca", self.0.pem())] {
            std::fs::write(folder.join(format!("{name}.pem")), pem).unwrap();
        }
    }

    /// A triq that has its certificate, with the files in `folder`.
    pub(crate) fn launch(&self, folder: &Path) -> Launch {
        self.write_files(folder);
        let files = [("CERTFILE", "cert.pem"), ("KEYFILE", "key.pem"), ("CACERTFILE", "ca.pem")];
        files.iter().fold(triq(), |launch, (key, file)| {
            launch.env(&format!("TRIQ_TLS__{key}"), folder.join(file).to_str().unwrap())
        })
    }

    fn trusting(&self, own: Option<(rcgen::Certificate, KeyPair)>) -> TlsConnector {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        #[expect(deprecated)]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let config = match own {
            Some((certificate, key)) => {
                let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
                builder.with_client_auth_cert(vec![certificate.der().clone()], key).unwrap()
            }
            None => builder.with_no_client_auth(),
        };
        Arc::new(config).into()
    }
}

/// `prelude` goes first, in the clear.
async fn dial(connector: &TlsConnector, to: SocketAddr, prelude: &str) -> std::io::Result<TlsStream<TcpStream>> {
    let mut stream = TcpStream::connect(to).await?;
    stream.set_nodelay(true)?;
    stream.write_all(prelude.as_bytes()).await?;
    in_time(connector.connect(to.ip().into(), stream)).await
}

/// Lets a client that knows no TLS reach a listener that has it.
async fn tunnel(connector: &TlsConnector, to: SocketAddr, prelude: &'static str) -> SocketAddr {
    let (socket, connector) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), connector.clone());
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = socket.accept().await {
            let mut far = dial(&connector, to, prelude).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    address
}

async fn tunnels(triq: &Triq, connector: &TlsConnector, prelude: &'static str) -> Endpoints {
    let to = async |listener: &str| tunnel(connector, triq.address_of(listener).unwrap(), prelude).await;
    Endpoints {
        mqtt: to("mqtt-tls").await,
        resp: to("resp-tls").await,
        amqp: to("amqp-tls").await,
        http: to("http-tls").await,
    }
}

/// HTTP also has a plain listener, for the probe.
fn on_every_listener(launch: Launch, scheme: &str) -> Triq {
    let address = format!("{scheme}://127.0.0.1:0");
    let flags = ["--mqtt", "--mqtt-ws", "--resp", "--amqp", "--http"];
    let launch = flags.iter().fold(launch, |launch, flag| launch.arguments(&[flag, &address]));
    launch.arguments(&["--http", "127.0.0.1:0"]).start()
}

/// All that comes back before the connection ends, however it ends.
async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin, request: &[u8]) -> String {
    let mut bytes = Vec::new();
    let _ = stream.write_all(request).await;
    let _ = in_time(stream.read_to_end(&mut bytes)).await;
    String::from_utf8_lossy(&bytes).into()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn every_protocol_works_through_tls_behind_a_proxy() {
    const HEADER: &str = "PROXY TCP4 127.1.2.3 127.0.0.1 4567 1\r\n";
    let (authority, folder) = (Authority::new(), tempfile::tempdir().unwrap());
    let (triq, connector) = (on_every_listener(authority.launch(folder.path()), "proxy+tls"), authority.trusting(None));
    let node = tunnels(&triq, &connector, HEADER).await;

    command::<()>(&node, "MQ CREATE q").await;
    let bodies = [vec![7; 3 << 20], b"small".to_vec()];
    for via in PROTOCOLS {
        send(via, &node, "q", &bodies, "u").await.unwrap();
        assert!(receive(via, &node, "q", 2).await.iter().map(|(body, _)| body).eq(&bodies), "{via:?}");
    }
    let _client = clean("c").to(&node).await;
    let shown = node.json("GET", "/api/v5/clients/c", None).1;
    assert_eq!((&shown["ip_address"], &shown["port"]), (&json!("127.1.2.3"), &json!(4567)));

    let stream = dial(&connector, triq.address_of("mqtt-ws-tls").unwrap(), HEADER).await.unwrap();
    let request = tokio_tungstenite::tungstenite::ClientRequestBuilder::new("ws://localhost/mqtt".parse().unwrap());
    assert_eq!(
        tokio_tungstenite::client_async(request.with_sub_protocol("mqtt"), stream).await.unwrap().1.status(),
        101
    );

    // The listener is on loopback, but this client is not.
    let resp = triq.address_of("resp-tls").unwrap();
    let from_afar = dial(&connector, resp, "PROXY TCP4 192.0.2.1 127.0.0.1 1 1\r\n").await.unwrap();
    assert!(answer(from_afar, b"PING\r\nQUIT\r\n").await.starts_with("-NOAUTH"));
    assert!(dial(&connector, resp, "").await.is_err());
    let in_the_clear = answer(TcpStream::connect(resp).await.unwrap(), format!("{HEADER}PING\r\n").as_bytes()).await;
    assert!(!in_the_clear.contains("PONG"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_certificate_signs_in_the_user_that_it_names() {
    let (authority, folder) = (Authority::new(), tempfile::tempdir().unwrap());
    let launch = authority.launch(folder.path()).config("tls { verify = verify_peer, peer_cert_as_username = cn }");
    let triq = on_every_listener(launch, "tls");
    let admin = Login::admin(&triq);
    admin.must("PUT", "/api/users/sensor", json!({}));
    admin.must("PUT", "/api/permissions/%2F/sensor", json!({"topics": {"write": ["${username}"]}}));
    let node = tunnels(&triq, &authority.trusting(Some(authority.issue("sensor"))), "").await;

    let mut client = Mqtt::connect(&node).await;
    assert_eq!(
        (client.publish(message("sensor", "m", 1)).await, client.publish(message("t", "m", 1)).await),
        (0x10, 0x87)
    );
    assert_eq!(command::<u64>(&node, "PUBLISH sensor m").await, 0);
    assert_eq!(node.json("GET", "/api/whoami", None).1["name"], "sensor");
    let _amqp =
        crate::amqp::Amqp::connect_to(&format!("amqp://{}/%2f?auth_mechanism=external", node.amqp)).await.unwrap();
    assert_eq!(admin.must("GET", "/api/connections", Value::Null)[0]["user"], "sensor");
    let as_another = clean("").login("root", "").try_over(Mqtt::dial(&node).await).await;
    assert_eq!(as_another.err(), Some(ConnectReturnCode::BadUserNamePassword));
    assert_eq!(admin.at(&node).must("GET", "/api/whoami", Value::Null)["name"], "root");

    let resp = triq.address_of("resp-tls").unwrap();
    for (own, expected) in
        [(None, "-NOAUTH"), (Some(authority.issue("nobody")), "-NOAUTH"), (Some(Authority::new().issue("root")), "")]
    {
        let stream = dial(&authority.trusting(own), resp, "").await.unwrap();
        assert_eq!(answer(stream, b"PING\r\nQUIT\r\n").await.split(' ').next(), Some(expected));
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_service_is_given_the_name_in_a_certificate_and_no_other() {
    let service = Mock::start(|_, request| {
        let result = if request.contains(r#""username":"sensor""#) { "allow" } else { "deny" };
        Some((200, json!({"result": result, "acl": {"pub": ["${username}"]}}).to_string()))
    });
    let tls = json!({"verify": "verify_peer", "peer_cert_as_username": "cn"});
    let config =
        json!({"tls": tls, "admin": {"password": "secret-of-admin"}, "authentication": service.as_source("10s")});
    let (authority, folder) = (Authority::new(), tempfile::tempdir().unwrap());
    let triq = on_every_listener(authority.launch(folder.path()).config(&config.to_string()), "tls");
    let admin = Login::new(&triq, "admin");
    admin.add("stored", "client", json!({}));
    let with_certificate = async |name| tunnels(&triq, &authority.trusting(Some(authority.issue(name))), "").await;

    let (sensor, other) = (with_certificate("sensor").await, with_certificate("other").await);
    for hello in [clean(""), clean("").login("other", "p")] {
        let mut client = hello.to(&sensor).await;
        let codes = [client.publish(message("sensor", "m", 1)).await, client.publish(message("other", "m", 1)).await];
        assert_eq!(codes, [0x10, 0x87]);
    }
    let as_sensor = clean("").login("sensor", "p").try_over(Mqtt::dial(&other).await).await;
    assert_eq!(as_sensor.err(), Some(ConnectReturnCode::BadUserNamePassword));
    let with_password = Login { node: sensor, name: "other".into(), password: "p".into() };
    assert_eq!(with_password.must("GET", "/api/whoami", Value::Null)["name"], "sensor");

    Mqtt::connect(&with_certificate("stored").await).await;
    assert!(!service.requests().iter().any(|request| request.contains("stored")), "a stored user needs no source");
}

#[tokio::test]
async fn new_certificates_are_taken_without_a_restart_and_bad_ones_are_not() {
    let (old, new, folder) = (Authority::new(), Authority::new(), tempfile::tempdir().unwrap());
    let launch = old.launch(folder.path()).config("tls { verify = verify_peer, fail_if_no_peer_cert = true }");
    let triq = launch.clone().arguments(&["--resp", "tls://127.0.0.1:0"]).start();
    let resp = triq.address_of("resp-tls").unwrap();
    let is_served = async |connector: TlsConnector| match dial(&connector, resp, "").await {
        Ok(stream) => answer(stream, b"PING\r\nQUIT\r\n").await.starts_with("+PONG"),
        Err(_) => false,
    };
    let client_of = |authority: &Authority| authority.trusting(Some(authority.issue("client")));
    assert!(
        is_served(client_of(&old)).await && !is_served(old.trusting(None)).await && !is_served(client_of(&new)).await
    );
    let standing = dial(&client_of(&old), resp, "").await.unwrap();

    std::fs::write(folder.path().join("key.pem"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    triq.signal(Signal::HUP);
    eventually(true, async || triq.log().contains("tls_reload_failed")).await;
    assert!(is_served(client_of(&old)).await);
    let refusal = launch.arguments(&["--resp", "tls://127.0.0.1:0"]).refusal();
    assert!(refusal.starts_with("triq: cannot use ") && refusal.contains("key.pem"), "{refusal}");

    new.write_files(folder.path());
    eventually(true, async || is_served(client_of(&new)).await).await;
    assert!(!is_served(client_of(&old)).await && answer(standing, b"PING\r\nQUIT\r\n").await.starts_with("+PONG"));
}
