//! [`MemoryNetwork`]: links between nodes that run in one process.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::catalog::definitions::NodeRecord;
use crate::cluster::{ClusterOptions, Frame, Link, Network};
use crate::model::ids::NodeId;
use crate::store::layout;

#[derive(Default)]
pub struct MemoryNetwork(Mutex<State>);

#[derive(Default)]
struct State {
    listeners: BTreeMap<NodeId, mpsc::Sender<(NodeId, Link)>>,
    links: Vec<([NodeId; 2], AbortHandle)>,
    isolated: BTreeSet<NodeId>,
    bytes_to: Arc<Mutex<BTreeMap<NodeId, usize>>>,
}

impl MemoryNetwork {
    pub fn options(self: &Arc<Self>) -> ClusterOptions {
        ClusterOptions { address: "memory".into(), network: self.clone() }
    }

    /// Breaks a node's links, and loses what was on them.
    pub fn cut(&self, node: NodeId) {
        self.0.lock().links.extract_if(.., |(ends, _)| ends.contains(&node)).for_each(|(_, carrier)| carrier.abort());
    }

    /// While set, the node has no links.
    pub fn set_isolated(&self, node: NodeId, isolated: bool) {
        if isolated {
            self.0.lock().isolated.insert(node);
            self.cut(node);
        } else {
            self.0.lock().isolated.remove(&node);
        }
    }

    pub fn bytes_sent_to(&self, node: NodeId) -> usize {
        self.0.lock().bytes_to.lock().get(&node).copied().unwrap_or(0)
    }
}

#[async_trait]
impl Network for MemoryNetwork {
    fn listen(&self, own: NodeId, _secret: Bytes) -> mpsc::Receiver<(NodeId, Link)> {
        let (links, accepted) = mpsc::channel(64);
        self.0.lock().listeners.insert(own, links);
        accepted
    }

    async fn connect(&self, own: NodeId, peer: &NodeRecord, _secret: Bytes) -> io::Result<Link> {
        let mut state = self.0.lock();
        let reachable = !state.isolated.contains(&own) && !state.isolated.contains(&peer.id);
        let ((dialler, near), (far, listener)) = (Link::pair(), Link::pair());
        let accepted =
            state.listeners.get(&peer.id).filter(|_| reachable).and_then(|links| links.try_send((own, listener)).ok());
        accepted.ok_or(io::ErrorKind::ConnectionRefused)?;
        let ends = [own, peer.id];
        let bytes_to = state.bytes_to.clone();
        let carry = move |mut from: mpsc::UnboundedReceiver<Frame>, to: mpsc::UnboundedSender<Frame>, receiver| {
            let bytes_to = bytes_to.clone();
            async move {
                while let Some(frame) = from.recv().await {
                    // Through bytes and a delay, so that nothing works here that would not on a wire.
                    let mut frames = vec![layout::encode(&frame)];
                    frames.extend(std::iter::from_fn(|| from.try_recv().ok()).map(|frame| layout::encode(&frame)));
                    tokio::time::sleep(std::time::Duration::from_millis(1)).await;
                    for bytes in frames {
                        *bytes_to.lock().entry(receiver).or_default() += bytes.len();
                        let _ = to.send(layout::decode(b"frame", &bytes).expect("a frame decodes"));
                    }
                }
            }
        };
        let (there, back) = (carry(near.incoming, far.outgoing, peer.id), carry(far.incoming, near.outgoing, own));
        let carrier = tokio::spawn(async move {
            tokio::select! { biased; () = there => {}, () = back => {} }
        });
        state.links.push((ends, carrier.abort_handle()));
        Ok(dialler)
    }
}
