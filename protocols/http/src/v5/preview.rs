//! `/preview`: what a change would do. Each route takes what the change itself does, and stores nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use triq_core::{ApplyTo, Broker, FieldError, Policy, PolicyMatch, Preview, Proposal, is_dead_letter_queue_name};

use super::extract::{Body, Name, Queue, Running, Vhost};
use super::queue_request::Request;
use super::rules::describe_warnings;
use super::{Error, settings};

const QUEUES_SHOWN_MAX: usize = 10;
/// Counting what sessions would lose reads them all, and is given up after this.
const SESSIONS_TIME_MAX: Duration = Duration::from_secs(10);

fn describe(preview: &Preview) -> Value {
    let losses = || preview.losses.iter();
    let shown = losses().take(QUEUES_SHOWN_MAX).map(|loss| {
        json!({"vhost": loss.queue.vhost, "name": loss.queue.name, "removed": loss.removed, "expiring": loss.expiring})
    });
    let dead_lettering = losses().filter(|loss| loss.queue.rules.dead_letter.is_some());
    json!({
        "has_effect": preview.has_effect,
        "removed": losses().map(|loss| loss.removed).sum::<u64>(),
        "may_dead_letter": dead_lettering.map(|loss| loss.removed).sum::<u64>(),
        "expiring": losses().map(|loss| loss.expiring).sum::<u64>(),
        "from_sessions": 0,
        "queue_count": preview.losses.len(),
        "queues": Value::from_iter(shown),
        "uncounted": preview.uncounted,
        "warnings": describe_warnings(&preview.warnings),
    })
}

async fn answer(broker: &Broker, proposal: Proposal) -> Result<Json<Value>, Error> {
    Ok(Json(describe(&broker.topology().preview(proposal).await?)))
}

pub(super) async fn new_queue(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let request = Request::read(body)?;
    answer(&broker, Proposal::NewQueue { vhost, name: request.name()?.into(), spec: request.new_queue()? }).await
}

pub(super) async fn new_stream(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    let request = Request::read(body)?;
    answer(&broker, Proposal::NewQueue { vhost, name: request.name()?.into(), spec: request.new_stream()? }).await
}

pub(super) async fn edit(
    Running(broker): Running,
    Queue(queue): Queue,
    Body(body): Body,
) -> Result<Json<Value>, Error> {
    answer(&broker, Proposal::EditQueue(queue.id, Request::read(body)?.edited(&queue)?)).await
}

#[derive(Deserialize)]
pub(super) struct PolicyFields {
    #[serde(default)]
    name: String,
    pattern: String,
    #[serde(default, rename = "apply-to")]
    apply_to: ApplyTo,
    #[serde(default)]
    priority: i64,
    #[serde(default)]
    definition: BTreeMap<String, Value>,
}

impl PolicyFields {
    fn in_vhost(self, vhost: String) -> Policy {
        let Self { name, pattern, apply_to, priority, definition } = self;
        Policy { vhost, name, pattern, apply_to, priority, definition }
    }
}

pub(super) async fn set_policy(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(name): Name,
    Body(fields): Body<PolicyFields>,
) -> Result<Json<Value>, Error> {
    answer(&broker, Proposal::SetPolicy(Policy { name, ..fields.in_vhost(vhost) })).await
}

pub(super) async fn delete_policy(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Name(name): Name,
) -> Result<Json<Value>, Error> {
    answer(&broker, Proposal::DeletePolicy { vhost, name }).await
}

/// A pattern that is not valid is no error here, since a form asks while it is being typed.
pub(super) async fn matches(
    Running(broker): Running,
    Vhost(vhost): Vhost,
    Body(fields): Body<PolicyFields>,
) -> Json<Value> {
    let (mut found, problem) = match broker.definitions().queues_matching(&fields.in_vhost(vhost)) {
        Ok(found) => (found, None),
        Err(error) => (Vec::new(), Some(error.problem)),
    };
    // Dead-letter queues come first, since they are the ones that nobody expects.
    fn place(found: &PolicyMatch) -> (bool, &str) {
        (!is_dead_letter_queue_name(&found.queue.name), &found.queue.name)
    }
    found.sort_unstable_by(|a, b| place(a).cmp(&place(b)));
    let shown = found
        .iter()
        .take(QUEUES_SHOWN_MAX)
        .map(|it| json!({"name": it.queue.name, "outranked_by": it.outranked_by.as_ref().map(|policy| &policy.name)}));
    Json(json!({
        "count": found.len(),
        "outranked": found.iter().filter(|it| it.outranked_by.is_some()).count(),
        "queues": Value::from_iter(shown),
        "problem": problem,
    }))
}

pub(super) async fn set_settings(
    Running(broker): Running,
    Body(sections): Body<BTreeMap<String, Map<String, Value>>>,
) -> Result<Json<Value>, Error> {
    let mut changes = Vec::new();
    for (section, sent) in sections {
        changes.extend(settings::changes(&broker, &section, sent)?);
    }
    let mut preview = broker.topology().preview(Proposal::Settings(changes)).await?;
    let known = settings::warnings(&broker.definitions());
    preview.warnings.extend(settings::warnings(&preview.definitions).into_iter().filter(|it| !known.contains(it)));

    let most = |settings: &triq_core::Settings| settings.mqtt.max_mqueue_len.0.map_or(u64::MAX, u64::from);
    let (most, most_now, mut from_sessions) = (most(preview.definitions.settings()), most(&broker.settings()), 0);
    if most < most_now {
        let counted = tokio::time::timeout(SESSIONS_TIME_MAX, count_beyond(&broker, most, &mut from_sessions)).await;
        if !matches!(counted, Ok(Ok(()))) {
            let problem = "Not all sessions could be counted, so more messages may be lost than is shown.";
            preview.warnings.push(FieldError::new("mqtt.max_mqueue_len", problem));
        }
    }
    Ok(Json(crate::merged(describe(&preview), json!({"from_sessions": from_sessions}))))
}

/// Adds to `total` what each session has waiting beyond `most`.
async fn count_beyond(broker: &Broker, most: u64, total: &mut u64) -> Result<(), Error> {
    let vhosts: Vec<String> = broker.definitions().vhosts().map(String::from).collect();
    for vhost in vhosts {
        let mut after = None;
        loop {
            let page = broker.mqtt_sessions().page(&vhost, after.as_deref(), usize::MAX).await?;
            let sessions = broker.mqtt_sessions().describe_all(&vhost, page.sessions).await?;
            *total += sessions.iter().map(|session| session.waiting.saturating_sub(most)).sum::<u64>();
            after = page.next;
            if after.is_none() {
                break;
            }
        }
    }
    Ok(())
}
