//! `triq serve`: from start-up to a clean stop.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;
use triq_core::{Broker, BrokerOptions, ClusterOptions, ExtendedSettings, StartError, Stopped};
use triq_storage::{Store, StoreStatus};

use crate::accounts::Accounts;
use crate::admission::Admission;
use crate::cli::ServeArguments;
use crate::config::{Config, ListenerConfig, Service};
use crate::link::TcpNetwork;
use crate::listeners::Adapters;
use crate::{Failure, alarms, listeners, panics, store, telemetry, tls};

/// How long connections get to close in good order once the broker has stopped.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

const STARTING: &str = "starting: waiting for the store";

struct StopSignals([Signal; 2]);

impl StopSignals {
    fn catch() -> std::io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}

pub(crate) fn run(arguments: &ServeArguments) -> Result<(), Failure> {
    panics::stop_the_process();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(16).build()?;
    // Before anything slow: the first process of a container never sees a signal that it does not catch yet.
    let (mut early, stop, hangup) = {
        let _inside = runtime.enter();
        (StopSignals::catch()?, StopSignals::catch()?, signal(SignalKind::hangup())?)
    };
    // Opening the store cannot be interrupted, and is as safe to cut short as anything else that it does.
    let stop_early = runtime.spawn(async move {
        early.next().await;
        std::process::exit(0)
    });
    let config = Config::load(arguments)?;
    telemetry::start_logging(config.node.log);
    config.warning().inspect(|warning| tracing::warn!("{warning}"));
    config.not_in_force().iter().for_each(|line| tracing::error!("{line}"));
    let admission = Admission::new(config.node.limits.max_connections.0);
    let opened = store::open(arguments, &config)?;
    stop_early.abort();
    let outcome = runtime.block_on(serve(arguments, config, opened.store.clone(), admission, stop, hangup));
    // The runtime goes first, since its tasks use the store.
    drop(runtime);
    outcome
}

async fn serve(
    arguments: &ServeArguments,
    config: Config,
    store: Arc<dyn Store>,
    admission: Admission,
    mut stop: StopSignals,
    hangup: Signal,
) -> Result<(), Failure> {
    let mut accounts = Some(Accounts::new(&config.node.admin, &config.node.monitor)?);
    let acceptors = listeners::acceptors(&config.listeners)?;
    let listeners = listeners::bind_all(&config.listeners, &acceptors, arguments.allow_anonymous)?;
    tokio::spawn(tls::watch_certificates(acceptors, hangup));
    let exposed = config.listeners.into_iter().find(|it| !(it.is_on_loopback() || arguments.allow_anonymous));
    let options =
        BrokerOptions { settings: config.settings, cluster: cluster_options(arguments)?, ..BrokerOptions::new(store) };
    let disk_floor = config.node.limits.free_disk.0;
    let status = store::watch_status(options.store.clone(), options.cluster.is_some(), disk_floor);
    let limits = alarms::Limits::new(config.node.limits.memory.map(|size| size.0), disk_floor, status.clone());

    let (slot, watched) = watch::channel(Err(STARTING.to_owned()));
    let http = triq_http::Service::new(watched.clone(), telemetry::start_metrics()?).with_allowance(limits.allowance());
    let connections = TaskTracker::new();
    let adapters = Adapters { slot: watched, http, allowance: limits.allowance(), connections: connections.clone() };
    let (mut for_clients, mut for_http) = (JoinSet::new(), JoinSet::new());
    for listener in listeners {
        listener.announce();
        let tasks = if listener.config.service == Service::Http { &mut for_http } else { &mut for_clients };
        let listener_limits = admission.for_listener(&listener.config);
        tasks.spawn(listener.run(adapters.clone(), listener_limits));
    }

    let outcome = loop {
        let broker = tokio::select! {
            started = start(&options, &config.extended) => started?,
            () = stop.next() => break Ok(()),
            never = explain_wait(&slot, status.clone()) => never,
        };
        // Only at the first start: a node that joins again must not undo what has been changed since.
        if let Some(accounts) = accounts.take()
            && let Err(failure) = admit(&broker, &accounts, exposed.as_ref()).await
        {
            broker.shut_down().await;
            break Err(failure);
        }
        crate::config::warn_of_overrides(&broker);
        tracing::info!(version = env!("CARGO_PKG_VERSION"), node = %broker.node_id(), "ready");
        slot.send_replace(Ok(broker.clone())).ok();
        let stopped = tokio::select! {
            stopped = broker.stopped() => stopped,
            () = stop.next() => Stopped::ShutDown,
            never = limits.watch(&broker) => never,
        };
        match stopped {
            Stopped::ShutDown => {
                tracing::info!("stopping");
                for_clients.abort_all();
                // A second signal means now.
                tokio::select! { () = broker.shut_down() => {}, () = stop.next() => broker.halt() }
                break Ok(());
            }
            Stopped::Evicted => {
                tracing::warn!("{stopped}; its clients are dropped, and it joins again");
                slot.send_replace(Err(format!("joining again: {stopped}"))).ok();
            }
            // Nobody knows what the disk holds after a failed write. Only a fresh start finds out.
            Stopped::StoreFailed(cause) => break Err(cause.into()),
        }
    };
    for_http.abort_all();
    adapters.http.close();
    connections.close();
    if tokio::time::timeout(CLOSE_TIMEOUT, connections.wait()).await.is_err() {
        tracing::info!(connections = connections.len(), "some connections did not close in time");
    }
    outcome
}

/// Makes the configured users, and refuses to go on if a listener would be open to anyone because no user exists.
async fn admit(broker: &Broker, accounts: &Accounts, exposed: Option<&ListenerConfig>) -> Result<(), Failure> {
    accounts.make(broker).await?;
    match exposed.filter(|_| broker.definitions().is_open()) {
        Some(ListenerConfig { asked_by, address, .. }) => Err(format!(
            "{asked_by} {address} is not on loopback, and no user exists: set TRIQ_ADMIN__PASSWORD to make the first, or \
             pass --allow-anonymous to let anyone who can reach it read and delete every message"
        )
        .into()),
        None => Ok(()),
    }
}

/// Adds the store's problem, while it has one, to the reason that the readiness probe gives for having no broker.
async fn explain_wait(slot: &watch::Sender<Result<Broker, String>>, mut status: watch::Receiver<StoreStatus>) -> ! {
    let reason = slot.borrow().as_ref().err().cloned().unwrap_or_default();
    while status.changed().await.is_ok() {
        let explained = status.borrow().problem.as_ref().map(|problem| format!("{reason}: {problem}"));
        drop(slot.send_replace(Err(explained.unwrap_or_else(|| reason.clone()))));
    }
    match std::future::pending::<std::convert::Infallible>().await {}
}

async fn start(options: &BrokerOptions, extended: &ExtendedSettings) -> Result<Broker, StartError> {
    loop {
        match Broker::start_with(options.clone(), extended.clone()).await {
            Err(error @ StartError::Join(_)) if options.cluster.is_some() => tracing::warn!(%error, "trying again"),
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn cluster_options(arguments: &ServeArguments) -> Result<Option<ClusterOptions>, Failure> {
    if arguments.fdb_cluster_file.is_none() {
        return Ok(None);
    }
    let wanted =
        arguments.cluster.ok_or("--fdb-cluster-file needs --cluster ADDR, on which the other nodes reach this one")?;
    if wanted.ip().is_unspecified() && arguments.cluster_advertise.is_none() {
        return Err(format!(
            "other nodes cannot dial {wanted}; give --cluster this node's own address, or add --cluster-advertise"
        )
        .into());
    }
    let socket = listeners::bind("--cluster", wanted)?;
    let bound = socket.local_addr()?;
    tracing::info!("listening for cluster on {bound}");
    let address = arguments.cluster_advertise.clone().unwrap_or_else(|| bound.to_string());
    Ok(Some(ClusterOptions { address, network: Arc::new(TcpNetwork::new(socket)) }))
}
