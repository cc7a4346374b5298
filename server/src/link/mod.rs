//! [`TcpNetwork`]: links between nodes, as length-delimited postcard frames over TLS.
//!
//! The TLS handshake proves that both ends have the cluster's secret. Each then opens with a [`Hello`].

mod tls;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc};
use tokio_rustls::TlsStream;
use tokio_util::codec::{Framed, LengthDelimitedCodec};
use triq_core::{Clock, Frame, LINK_VERSION, Link, Network, NodeId, NodeRecord, Throttle};

use tls::Role;

const MAGIC: [u8; 4] = *b"triq";
/// Limits on a peer that has not proved itself yet: the size of a frame, the time, and how many such peers at once.
const HANDSHAKE_FRAME_BYTES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
const HANDSHAKES_AT_ONCE: usize = 256;
const FRAMES_PER_WRITE: usize = 256;

type FramedStream = Framed<TlsStream<TcpStream>, LengthDelimitedCodec>;

/// The first two fields must stay as they are in every version.
#[derive(Serialize, Deserialize)]
struct Hello {
    magic: [u8; 4],
    version: u32,
    node: NodeId,
}

pub(crate) struct TcpNetwork {
    socket: Arc<TcpListener>,
}

impl TcpNetwork {
    pub(crate) fn new(socket: TcpListener) -> Self {
        Self { socket: Arc::new(socket) }
    }
}

#[async_trait]
impl Network for TcpNetwork {
    fn listen(&self, own: NodeId, secret: Bytes) -> mpsc::Receiver<(NodeId, Link)> {
        static LOG: Throttle = Throttle::new();
        let (links, accepted) = mpsc::channel(16);
        let socket = self.socket.clone();
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES_AT_ONCE));
        tokio::spawn(async move {
            while let Ok(permit) = handshakes.clone().acquire_owned().await {
                let (stream, peer) = tokio::select! {
                    biased;
                    () = links.closed() => return,
                    accepted = crate::listeners::accept(&socket) => accepted,
                };
                let (links, secret) = (links.clone(), secret.clone());
                tokio::spawn(async move {
                    match in_time(handshake(stream, Role::Listener, own, &secret)).await {
                        Ok((node, framed)) => drop(links.send((node, carry(framed))).await),
                        Err(error) if LOG.allow(Clock::System.now()).is_some() => {
                            tracing::warn!(%peer, %error, "refused a node link")
                        }
                        Err(error) => tracing::debug!(%peer, %error, "refused a node link"),
                    }
                    drop(permit);
                });
            }
        });
        accepted
    }

    async fn connect(&self, own: NodeId, peer: &NodeRecord, secret: Bytes) -> io::Result<Link> {
        let (node, framed) = in_time(async {
            let stream = TcpStream::connect(&peer.address).await?;
            stream.set_nodelay(true)?;
            handshake(stream, Role::Dialler, own, &secret).await
        })
        .await?;
        if node != peer.id {
            return Err(io::Error::other("another node has its address now"));
        }
        Ok(carry(framed))
    }
}

async fn in_time<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    tokio::time::timeout(HANDSHAKE_TIMEOUT, step).await.map_err(|_| io::Error::from(io::ErrorKind::TimedOut))?
}

async fn exchange(framed: &mut FramedStream, sent: Bytes) -> io::Result<Bytes> {
    framed.send(sent).await?;
    Ok(framed.next().await.ok_or(io::ErrorKind::UnexpectedEof)??.freeze())
}

async fn handshake(stream: TcpStream, role: Role, own: NodeId, secret: &[u8]) -> io::Result<(NodeId, FramedStream)> {
    let stream = tls::secure(stream, role, secret).await?;
    let mut framed = LengthDelimitedCodec::builder().max_frame_length(HANDSHAKE_FRAME_BYTES).new_framed(stream);
    let theirs = exchange(&mut framed, encode(&Hello { magic: MAGIC, version: LINK_VERSION, node: own })?).await?;
    match postcard::from_bytes::<([u8; 4], u32)>(&theirs) {
        Ok((MAGIC, LINK_VERSION)) => {}
        Ok((MAGIC, version)) => {
            return Err(io::Error::other(format!("it speaks link version {version}, and this node {LINK_VERSION}")));
        }
        _ => return Err(io::Error::other("it is not a triq node")),
    }
    let hello: Hello = postcard::from_bytes(&theirs).map_err(io::Error::other)?;
    framed.codec_mut().set_max_frame_length(u32::MAX as usize);
    Ok((hello.node, framed))
}

fn encode(value: &impl Serialize) -> io::Result<Bytes> {
    postcard::to_stdvec(value).map(Bytes::from).map_err(io::Error::other)
}

/// Moves frames between the socket and a [`Link`] until either ends.
fn carry(framed: FramedStream) -> Link {
    let (for_broker, Link { outgoing: received, incoming: mut to_send }) = Link::pair();
    let (mut sink, mut stream) = framed.split();
    let write = async move {
        let mut frames: Vec<Frame> = Vec::new();
        while to_send.recv_many(&mut frames, FRAMES_PER_WRITE).await > 0 {
            for frame in frames.drain(..) {
                sink.feed(encode(&frame)?).await?;
            }
            sink.flush().await?;
        }
        io::Result::Ok(())
    };
    tokio::spawn(async move {
        let read = async {
            while let Some(bytes) = stream.next().await {
                let _ = received.send(postcard::from_bytes(&bytes?).map_err(io::Error::other)?);
            }
            Ok(())
        };
        // The last branch is for a peer that has stopped reading, which would keep a write waiting for good.
        let outcome =
            tokio::select! { ended = write => ended, ended = read => ended, () = received.closed() => Ok(()) };
        if let Err(error) = outcome {
            tracing::debug!(%error, "a node link broke");
        }
    });
    for_broker
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What each end of a connection makes of the other.
    async fn meet(
        listener_secret: &'static [u8],
        dial: impl AsyncFnOnce(TcpStream) -> io::Result<NodeId>,
    ) -> [Result<NodeId, String>; 2] {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let listen =
            async { Ok(handshake(socket.accept().await?.0, Role::Listener, NodeId(1), listener_secret).await?.0) };
        let (listener, dialler) =
            tokio::join!(listen, dial(TcpStream::connect(socket.local_addr().unwrap()).await.unwrap()));
        [listener, dialler].map(|outcome: io::Result<NodeId>| outcome.map_err(|error| error.to_string()))
    }

    #[tokio::test]
    async fn only_nodes_with_the_same_secret_link() {
        let dial = async |stream| Ok(handshake(stream, Role::Dialler, NodeId(2), b"secret").await?.0);
        assert_eq!(meet(b"secret", dial).await, [Ok(NodeId(2)), Ok(NodeId(1))]);
        let [listener, dialler] = meet(b"another", dial).await;
        assert!(listener.is_err() && dialler.unwrap_err().ends_with("it does not have this cluster's secret"));
    }

    #[tokio::test]
    async fn a_peer_without_tls_is_told_nothing() {
        let plain = async |stream| {
            let mut framed = Framed::new(stream, LengthDelimitedCodec::new());
            framed.send(encode(&Hello { magic: MAGIC, version: LINK_VERSION, node: NodeId(2) })?).await?;
            framed.next().await.ok_or(io::ErrorKind::UnexpectedEof)?.map(|_| NodeId(0))
        };
        assert!(meet(b"secret", plain).await.iter().all(Result::is_err));
    }

    #[tokio::test]
    async fn another_link_version_is_refused_by_name() {
        let newer = async |stream| {
            let mut framed =
                Framed::new(tls::secure(stream, Role::Dialler, b"secret").await?, LengthDelimitedCodec::new());
            exchange(&mut framed, encode(&(MAGIC, 99u32))?).await.map(|_| NodeId(0))
        };
        assert!(meet(b"secret", newer).await[0].as_ref().unwrap_err().contains("link version 99"));
    }
}
