//! `/metrics`: the recorder's series, then those that are read at each scrape.
//!
//! The recorder cannot forget a series, so a queue's are among the latter, and go when the queue goes.

mod process;
mod queues;
mod streams;

use std::fmt::Write;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use triq_core::Broker;

use crate::Shared;

/// Text in Prometheus's format.
#[derive(Default)]
pub(crate) struct Page(String);

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.0).into_response()
    }
}

impl Page {
    /// A name that ends in `_total` is a counter. Each sample has its labels, in braces or empty. With none, there is no
    /// family.
    fn family<L: AsRef<str>>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (L, f64)>) {
        self.family_of(if name.ends_with("_total") { "counter" } else { "gauge" }, name, help, samples);
    }

    pub(crate) fn family_of<L: AsRef<str>>(
        &mut self,
        kind: &str,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (L, f64)>,
    ) {
        for (at, (labels, value)) in samples.into_iter().enumerate() {
            // A string takes all that is written to it.
            if at == 0 {
                let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
            }
            let _ = writeln!(self.0, "{name}{} {value}", labels.as_ref());
        }
    }

    fn single(&mut self, name: &str, help: &str, value: Option<f64>) {
        self.family(name, help, value.map(|value| ("", value)));
    }
}

/// These three are all that the text format escapes in a label's value.
fn escape(value: &str) -> String {
    value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

pub(crate) async fn scrape(State(shared): State<Shared>) -> Result<impl IntoResponse, StatusCode> {
    let broker = shared.broker().map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    // With many queues or open files, this takes too long for a thread that serves clients.
    let written = tokio::task::spawn_blocking(move || {
        let mut page = Page(shared.metrics.render());
        process::write(&mut page);
        write_node(&mut page, &broker);
        queues::write(&mut page, &broker);
        page
    });
    written.await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}

fn write_node(page: &mut Page, broker: &Broker) {
    let (reach, resources) = (broker.monitor().reach(), broker.resources());
    let is_ready = broker.unready_reason().is_none();
    let version = concat!("{version=\"", env!("CARGO_PKG_VERSION"), "\"}");
    page.family("triq_build_info", "Always 1. Its label has the version.", [(version, 1.0)]);
    for (name, help, value) in [
        ("triq_ready", "1 while the node serves clients.", Some(is_ready.into())),
        ("triq_store_reachable", "1 while the store answers.", Some(reach.store.into())),
        ("triq_cluster_nodes", "Members, as this node last saw them.", Some(reach.members as u64)),
        ("triq_cluster_links", "Other members that this node has a link to.", Some(reach.linked as u64)),
        ("triq_memory_limit_bytes", "Resident memory above which publishers are held back.", resources.memory_limit),
        ("triq_disk_free_bytes", "Free space on the store's disk, or its fullest server.", resources.disk_free),
        ("triq_disk_free_limit_bytes", "Free space below which publishers are held back.", resources.disk_free_limit),
    ] {
        page.single(name, help, value.map(|value: u64| value as f64));
    }
}
