//! [`Reports`]: has connections describe themselves when an operator asks, in their own protocol's terms.
//!
//! The descriptions are therefore current, and cost nothing while nobody asks.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use super::Client;
use crate::cluster::calls::Calls;
use crate::model::ids::ClientId;
use crate::model::message::Protocol;

/// The request is a subject's name, with a space and a client's serial if only that is asked. The answer is a JSON array.
const CALL: &str = "amqp.report";
/// A connection that is waiting for the store for longer is left out.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// What a connection is asked to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReportSubject {
    Connections,
    Channels,
    Consumers,
    /// Asked of RESP connections, where the others are asked of AMQP's.
    RespConnections,
    /// The patterns that a RESP connection subscribes to.
    RespPatterns,
    /// The channels and patterns that a RESP connection subscribes to, and the keys of its last `XREAD`.
    RespSources,
}

impl ReportSubject {
    const ALL: [Self; 6] = [
        Self::Connections,
        Self::Channels,
        Self::Consumers,
        Self::RespConnections,
        Self::RespPatterns,
        Self::RespSources,
    ];

    fn is_for_resp(self) -> bool {
        matches!(self, Self::RespConnections | Self::RespPatterns | Self::RespSources)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Connections => "connections",
            Self::Channels => "channels",
            Self::Consumers => "consumers",
            Self::RespConnections => "resp-connections",
            Self::RespPatterns => "resp-patterns",
            Self::RespSources => "resp-sources",
        }
    }
}

#[derive(Default)]
struct Questions {
    is_resp: bool,
    waiting: Mutex<Vec<(ReportSubject, oneshot::Sender<Vec<Value>>)>>,
    arrived: Notify,
}

/// The connections of this node that have a [`Reporter`], by the serial of their client.
#[derive(Default)]
pub(crate) struct Reports(Mutex<HashMap<u64, Arc<Questions>>>);

impl Reports {
    pub(crate) fn serve(self: &Arc<Self>, calls: &Calls) {
        let reports = self.clone();
        calls.serve(CALL, move |request| reports.clone().answer(request));
    }

    /// The rows of every connection on every node.
    pub(crate) async fn collect(calls: &Calls, subject: ReportSubject) -> Vec<Value> {
        let answers = calls.call_all(CALL, subject.name().into()).await;
        answers.iter().flat_map(|(_, rows)| serde_json::from_slice::<Vec<Value>>(rows).unwrap_or_default()).collect()
    }

    pub(crate) async fn collect_one(calls: &Calls, client: ClientId, subject: ReportSubject) -> Vec<Value> {
        let rows = calls.call(client.node, CALL, format!("{} {}", subject.name(), client.serial).into()).await;
        rows.and_then(|rows| serde_json::from_slice(&rows).ok()).unwrap_or_default()
    }

    pub(crate) fn register(self: &Arc<Self>, client: &Client) -> Reporter {
        let is_resp = client.identity().protocol == Protocol::Resp;
        let (serial, questions) = (client.id().serial, Arc::new(Questions { is_resp, ..Questions::default() }));
        self.0.lock().insert(serial, questions.clone());
        Reporter { reports: self.clone(), serial, questions }
    }

    async fn answer(self: Arc<Self>, request: Bytes) -> Option<Bytes> {
        let mut words = str::from_utf8(&request).ok()?.split(' ');
        let (subject, only) = (words.next()?, words.next().and_then(|serial| serial.parse::<u64>().ok()));
        let subject = ReportSubject::ALL.into_iter().find(|known| known.name() == subject)?;
        let is_asked = |(serial, questions): &(&u64, &Arc<Questions>)| {
            questions.is_resp == subject.is_for_resp() && only.is_none_or(|only| only == **serial)
        };
        let ask = |questions: &Arc<Questions>| {
            let (asker, answer) = oneshot::channel();
            let mut waiting = questions.waiting.lock();
            waiting.retain(|(_, asker)| !asker.is_closed());
            waiting.push((subject, asker));
            questions.arrived.notify_one();
            answer
        };
        let answers: Vec<_> = self.0.lock().iter().filter(is_asked).map(|(_, questions)| ask(questions)).collect();
        let (deadline, mut rows) = (Instant::now() + ANSWER_TIMEOUT, Vec::new());
        for answer in answers {
            rows.extend(timeout_at(deadline, answer).await.into_iter().flatten().flatten());
        }
        Some(Value::from(rows).to_string().into())
    }
}

/// One connection's way to be asked about itself. The connection is listed until this is dropped.
pub struct Reporter {
    reports: Arc<Reports>,
    serial: u64,
    questions: Arc<Questions>,
}

impl Reporter {
    /// Returns when there is something to [`Self::answer`]. It is safe to cancel.
    pub async fn asked(&self) {
        self.questions.arrived.notified().await;
    }

    /// Answers each open question with the rows that `describe` gives for its subject.
    pub fn answer(&self, describe: impl Fn(ReportSubject) -> Vec<Value>) {
        let waiting = std::mem::take(&mut *self.questions.waiting.lock());
        // An asker that has stopped waiting needs no answer.
        waiting.into_iter().for_each(|(subject, asker)| drop(asker.send(describe(subject))));
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.reports.0.lock().remove(&self.serial);
    }
}
