use std::net::SocketAddr;

use metrics_exporter_prometheus::PrometheusHandle;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use triq_core::Broker;

/// The running broker, or why there is none now.
pub type BrokerSlot = watch::Receiver<Result<Broker, String>>;

#[derive(Clone)]
pub struct Service;

impl Service {
    pub fn new(_broker: BrokerSlot, _metrics: PrometheusHandle) -> Self {
        Self
    }

    /// Serves one connection until it ends.
    pub async fn serve(self, _stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, _peer: SocketAddr) {}
}
