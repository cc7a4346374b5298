//! What a page from another site can make a browser on this machine send.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use triq_tests::in_time;

use super::Login;
use crate::triq;

async fn status(address: std::net::SocketAddr, request: String) -> String {
    let (mut stream, mut start) = (TcpStream::connect(address).await.unwrap(), [0; 12]);
    stream.write_all(request.as_bytes()).await.unwrap();
    in_time(stream.read_exact(&mut start)).await.unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

#[tokio::test]
async fn foreign_hosts_and_origins_are_refused_while_loopback_is_trusted() {
    let triq = triq().arguments(&["--mqtt-ws", "127.0.0.1:0"]).start();
    let websocket = triq.address_of("mqtt-ws").unwrap();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                   Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Protocol: mqtt";
    let check = async |headers: &str, over_http: &str, over_websocket: &str| {
        for path in ["/api/overview", "/api/v5/queues", "/metrics"] {
            assert_eq!(
                status(triq.http, format!("GET {path} HTTP/1.1\r\n{headers}\r\n\r\n")).await,
                over_http,
                "{headers}"
            );
        }
        let request = format!("GET /mqtt HTTP/1.1\r\n{headers}\r\n{upgrade}\r\n\r\n");
        assert_eq!(status(websocket, request).await, over_websocket, "{headers}");
    };
    check("Host: localhost:1", "200", "101").await;
    check("Host: [::1]:1\r\nOrigin: http://[::1]:1", "200", "101").await;
    check("Host: localhost:1\r\nOrigin: http://localhost:2", "403", "101").await;
    check("Host: localhost:1\r\nOrigin: https://other.invalid", "403", "403").await;
    check("Host: localhost:1\r\nOrigin: null", "403", "403").await;
    // A name that its owner has pointed at this machine.
    check("Host: other.invalid:1\r\nOrigin: http://other.invalid:1", "403", "403").await;
    check("Host: other.invalid:1", "403", "403").await;

    Login::admin(&triq);
    check("Host: other.invalid:1", "401", "101").await;
    check("Host: localhost:1\r\nOrigin: https://other.invalid", "403", "101").await;
}
