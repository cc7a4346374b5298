//! [`Cluster`]: several nodes in the test's own process, sharing an in-memory store.
//!
//! It runs the real cluster logic and the real adapters on real sockets, wherever the tests run. It does not stand for
//! FoundationDB, which has tests of its own.

use std::net::SocketAddr;
use std::sync::Arc;

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use triq_core::testing::MemoryNetwork;
use triq_core::{Broker, BrokerOptions, DEFAULT_VHOST, ExtendedSettings, Settings};
use triq_storage::MemoryStore;

use crate::Endpoints;

pub struct Cluster {
    pub store: Arc<MemoryStore>,
    pub network: Arc<MemoryNetwork>,
    options: BrokerOptions,
    extended: ExtendedSettings,
    nodes: Vec<(Broker, Endpoints)>,
    /// The nodes' own, so that a test may block.
    runtime: Option<Runtime>,
}

impl std::ops::Index<usize> for Cluster {
    type Output = Endpoints;

    fn index(&self, node: usize) -> &Endpoints {
        &self.nodes[node].1
    }
}

impl Cluster {
    pub async fn start(nodes: usize) -> Self {
        Self::start_with(nodes, Settings::default()).await
    }

    pub async fn start_with(nodes: usize, settings: Settings) -> Self {
        Self::start_from(nodes, |store| BrokerOptions { settings, ..BrokerOptions::new(store) }).await
    }

    /// `options` is given [`Self::store`], and may put something in front of it.
    pub async fn start_from(nodes: usize, options: impl FnOnce(Arc<MemoryStore>) -> BrokerOptions) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().ok();
        let store: Arc<MemoryStore> = Arc::default();
        let network = Arc::<MemoryNetwork>::default();
        let mut cluster = Self {
            options: BrokerOptions { cluster: Some(network.options()), ..options(store.clone()) },
            extended: ExtendedSettings::default(),
            store,
            network,
            nodes: Vec::new(),
            runtime,
        };
        for _ in 0..nodes {
            cluster.add_node().await;
        }
        cluster
    }

    /// Adds a node whose sources of sign-ins are as this configuration says.
    pub async fn add_node_with_sources(&mut self, config: &serde_json::Value) -> Endpoints {
        self.extended.sign_in_sources = triq::sign_in_sources(config.as_object().expect("a section").clone());
        let node = self.add_node().await;
        self[node]
    }

    /// Returns its number.
    pub async fn add_node(&mut self) -> usize {
        self.nodes.push(self.run(start_node(self.options.clone(), self.extended.clone())).await);
        self.nodes.len() - 1
    }

    /// For what no client can do or see. `halt` on it is a crash.
    pub fn broker(&self, node: usize) -> &Broker {
        &self.nodes[node].0
    }

    /// As SIGTERM does.
    pub async fn shut_down(&self, node: usize) {
        let broker = self.broker(node).clone();
        self.run(async move { broker.shut_down().await }).await;
    }

    /// The number of the node that owns a queue of the default virtual host.
    pub fn owner_of(&self, queue: &str) -> usize {
        let (live, _) = self.nodes.iter().find(|(broker, _)| broker.unready_reason().is_none()).expect("a live node");
        let definitions = live.definitions();
        let owner = definitions.owner_of(definitions.queue(DEFAULT_VHOST, queue).expect("the queue"));
        self.nodes.iter().position(|(broker, _)| Some(broker.node_id()) == owner).expect("an owner")
    }

    async fn run<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> T {
        self.runtime.as_ref().expect("a runtime").spawn(task).await.unwrap()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.nodes.iter().for_each(|(broker, _)| broker.halt());
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn start_node(options: BrokerOptions, extended: ExtendedSettings) -> (Broker, Endpoints) {
    let broker = Broker::start_with(options, extended).await.unwrap();
    let (slot, watched) = tokio::sync::watch::channel(Ok(broker.clone()));
    let service = triq_http::Service::new(watched, PrometheusBuilder::new().build_recorder().handle());
    // The slot stays open for as long as the node runs.
    broker.spawn(async move { slot.closed().await });
    let endpoints = Endpoints {
        mqtt: listen(&broker, triq_mqtt::serve).await,
        resp: listen(&broker, triq_resp::serve).await,
        amqp: listen(&broker, triq_amqp::serve).await,
        http: listen(&broker, move |stream, peer, _| service.clone().serve(stream, peer)).await,
    };
    (broker, endpoints)
}

async fn listen<F>(broker: &Broker, serve: impl Fn(TcpStream, SocketAddr, Broker) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output = ()> + Send + 'static,
{
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, served) = (socket.local_addr().unwrap(), broker.clone());
    broker.spawn(async move {
        while let Ok((stream, peer)) = socket.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(serve(stream, peer, served.clone()));
        }
    });
    address
}
