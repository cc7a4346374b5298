//! [`Preview`]: what a change of a queue, a policy or the settings would do, found without making it.

use std::sync::Arc;

use serde_json::Value;

use super::losses::{Changed, Loss, count_losses, is_stricter};
use crate::catalog::access::Access;
use crate::catalog::definitions::{DefineError, Definitions, Draft, Policy, QueueInfo};
use crate::model::ids::QueueId;
use crate::model::rights::Role;
use crate::model::rules::{DeadLetterTarget, dead_letter_queue_name, is_dead_letter_queue_name};
use crate::model::settings::FieldError;
use crate::model::spec::QueueSpec;
use crate::runtime::services::Services;

const WARNINGS_MAX: usize = 5;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Proposal {
    NewQueue {
        vhost: String,
        name: String,
        spec: QueueSpec,
    },
    EditQueue(QueueId, QueueSpec),
    SetPolicy(Policy),
    DeletePolicy {
        vhost: String,
        name: String,
    },
    /// As [`crate::Topology::set_settings`] takes them.
    Settings(Vec<(String, Option<Value>)>),
}

#[non_exhaustive]
pub struct Preview {
    /// As they would be. A new queue is not among them.
    pub definitions: Arc<Definitions>,
    /// Whether anything would hold that does not now.
    pub has_effect: bool,
    /// The greatest first.
    pub losses: Vec<Loss>,
    /// How many queues would get a lower limit, and did not say in time what they would lose.
    pub uncounted: u64,
    /// The first few of what the change would newly get wrong.
    pub warnings: Vec<FieldError>,
}

impl Preview {
    pub(super) async fn of(services: &Services, access: &Access, proposal: Proposal) -> Result<Self, DefineError> {
        access.check_role(Role::Administrator)?;
        let current = services.catalog.snapshot();
        let mut draft = Draft::new(&current, 0);
        match &proposal {
            Proposal::NewQueue { vhost, name, spec } => return Self::of_new_queue(&current, vhost, name, spec),
            Proposal::EditQueue(id, spec) => {
                let queue = current.queue_by_id(*id).ok_or_else(|| DefineError::NoQueue(id.0.to_string()))?;
                draft.edit_queue(queue, spec.clone())?;
            }
            Proposal::SetPolicy(policy) => _ = draft.set_policy(policy)?,
            Proposal::DeletePolicy { vhost, name } => _ = draft.remove_policy(vhost, name),
            Proposal::Settings(settings) => draft.set_settings(settings)?,
        }
        let mut next = Definitions::clone(&current);
        let mut affected = next.apply(draft.version(), draft.changes).queues;
        affected.sort_unstable();
        affected.dedup();
        let both = |id| Some((current.queue_by_id(id)?.clone(), next.queue_by_id(id)?.clone()));
        let changed: Vec<_> = affected.into_iter().filter_map(both).collect();

        let mut warnings = Vec::new();
        let mut has_effect = changed.iter().any(|(old, new)| {
            (&old.rules, &old.spec.topic_filter, current.extended_rules(old.id))
                != (&new.rules, &new.spec.topic_filter, next.extended_rules(new.id))
        });
        if let Proposal::EditQueue(id, _) = proposal {
            for (old, new) in changed.iter().filter(|(old, _)| old.id == id) {
                warnings
                    .extend(next.overruled(new, &old.spec).into_iter().chain(new_warnings(&current, old, &next, new)));
            }
        } else {
            warnings.extend(capped_dead_letters(&current, &next, &changed));
            let named = changed.iter().flat_map(|(old, new)| {
                let name = |it: FieldError| FieldError::new(it.field, format!("{}: {}", new.name, it.problem));
                new_warnings(&current, old, &next, new).into_iter().map(name)
            });
            warnings.extend(named.take(WARNINGS_MAX));
            has_effect |= current.differs_beyond_queues(&next);
        }
        // A change of the definitions has to copy them for as long as this is held.
        drop(current);
        let (losses, uncounted) = count_losses(services, changed).await;
        Ok(Self { definitions: Arc::new(next), has_effect, losses, uncounted, warnings })
    }

    fn of_new_queue(
        current: &Arc<Definitions>,
        vhost: &str,
        name: &str,
        spec: &QueueSpec,
    ) -> Result<Self, DefineError> {
        spec.check()?;
        let warnings = current.warnings_for_new(vhost, name, spec);
        Ok(Self { definitions: current.clone(), has_effect: true, losses: Vec::new(), uncounted: 0, warnings })
    }
}

fn new_warnings(current: &Definitions, old: &QueueInfo, next: &Definitions, new: &QueueInfo) -> Vec<FieldError> {
    let mut warnings = next.warnings(new);
    if !warnings.is_empty() {
        let known = current.warnings(old);
        warnings.retain(|warning| !known.contains(warning));
    }
    warnings
}

/// A pattern that is meant for some queues also matches their `::mq:dlq`, unless it ends in `$`.
fn capped_dead_letters(current: &Definitions, next: &Definitions, changed: &[Changed]) -> Option<FieldError> {
    let existing = changed.iter().filter(|(_, new)| is_dead_letter_queue_name(&new.name)).cloned();
    // Such a queue is only made for its first dead letter.
    let future = changed.iter().filter_map(|(_, source)| {
        source.rules.dead_letter.as_ref().filter(|target| **target == DeadLetterTarget::OwnQueue)?;
        let name = dead_letter_queue_name(source.familiar_name());
        let under =
            |it: &Definitions| it.queue_info(source.id, source.vhost.clone(), name.clone(), QueueSpec::default());
        next.queue(&source.vhost, &name).is_none().then(|| (under(current), under(next)))
    });
    let mut capped = existing.chain(future).filter(|(old, new)| is_stricter(&old.rules, &new.rules));
    let (_, first) = capped.next()?;
    let names = match capped.count() {
        0 => first.name.clone(),
        more => format!("{} and {more} more", first.name),
    };
    let pattern = &first.policy.as_ref()?.pattern;
    let rest = pattern.strip_prefix('^').filter(|rest| !rest.contains('|'));
    let rest = rest.map_or_else(|| format!(".*({pattern})"), String::from);
    let advice = format!("The pattern ^(?!.*::mq:dlq$){rest} spares them.");
    Some(FieldError::new("pattern", format!("This also limits {names}, so dead letters can be lost. {advice}")))
}
