//! What is accepted in a queue's definition and cannot do what it says. Refusing it would break programs that declare
//! things in another order, or that have always declared it so.

use super::{Definitions, QueueInfo};
use crate::model::ids::QueueId;
use crate::model::key_expression::KeyExpression;
use crate::model::message::{Address, Parts, Protocol, TOPIC_EXCHANGE};
use crate::model::options::ExtendedRules;
use crate::model::rule_sources::RuleSource;
use crate::model::rules::DeadLetterTarget;
use crate::model::settings::FieldError;
use crate::model::spec::QueueSpec;

impl Definitions {
    /// Each is a sentence, under the name that the REST API has for the field.
    pub fn warnings(&self, queue: &QueueInfo) -> Vec<FieldError> {
        let spec = &queue.spec;
        let keyless = if spec.last_value.is_some() { "discarded" } else { "stored without one" };
        let expressions = [
            ("key_expression", spec.last_value.as_deref().or(spec.stream_key()), keyless),
            ("order_key", spec.order_key(), "unordered"),
            ("dedup_key", spec.dedup_key(), "never taken for a duplicate"),
        ];
        let paths = expressions.into_iter().filter_map(|(field, text, fate)| {
            let expression = KeyExpression::parse(text?).ok()?;
            let path = expression.impossible_path()?;
            let problem = format!("No message has {path}, which a key expression reads. One without a key is {fate}.");
            Some(FieldError::new(field, problem))
        });
        let spaces = spec.topic_filter.as_ref().filter(|filter| filter.trim() != *filter).map(|filter| {
            FieldError::new("topic_filter", format!("The topic filter {filter:?} starts or ends with a space."))
        });
        let target = self.dead_letter_problem(queue).map(|problem| FieldError::new("dead_letter_exchange", problem));
        paths.chain(spaces).chain(target).collect()
    }

    /// As [`Self::warnings`] for a queue that is yet to be made, with the fields that it states in vain.
    pub fn warnings_for_new(&self, vhost: &str, name: &str, spec: &QueueSpec) -> Vec<FieldError> {
        let queue = self.queue_info(QueueId(0), vhost.into(), name.into(), spec.clone());
        let unstated = if spec.is_stream() { QueueSpec::stream() } else { QueueSpec::collecting("") };
        self.overruled(&queue, &unstated).into_iter().chain(self.warnings(&queue)).collect()
    }

    fn dead_letter_problem(&self, queue: &QueueInfo) -> Option<String> {
        let DeadLetterTarget::Exchange { exchange, key } = queue.rules.dead_letter.as_ref()? else { return None };
        let (vhost, lost) = (&queue.vhost, |why: String| Some(format!("Dead letters are lost: {why}.")));
        if !exchange.is_empty() && self.exchange(vhost, exchange).is_none() {
            return lost(format!("there is no exchange {exchange:?}"));
        }
        let Some(key) = key else {
            let leads_on = exchange == TOPIC_EXCHANGE
                || self.bindings_from(vhost, exchange).next().is_some()
                || self.alternate_of(vhost, exchange).is_some();
            return match exchange.is_empty() {
                true => Some("Dead letters have no routing key, so they go back to this queue or are lost.".into()),
                false if leads_on => None,
                false => lost(format!("nothing is bound to the exchange {exchange:?}")),
            };
        };
        let address = Address::Exchange { exchange, key: key.as_bytes(), also: Vec::new() };
        let route = self.route(vhost, &Parts::new(Protocol::Http, address, "", b""), &[]);
        match route.queues.as_slice() {
            // Subscribers come and go, and headers differ from one message to the next.
            _ if !route.topics.is_empty() || route.depends_on_headers => None,
            [] if exchange.is_empty() => lost(format!("there is no queue {key:?}")),
            [] => lost(format!("the exchange {exchange:?} has no binding for {key:?}")),
            [only] if only.spec.group_of().is_some() => lost(format!("{:?} is a group, which takes none", only.name)),
            [only] if only.spec.last_value.is_some() && only.id != queue.id => {
                Some(format!("Dead letters replace each other: {:?} keeps only the last of each key.", only.name))
            }
            _ => None,
        }
    }

    /// The fields that differ from `before`, and whose new values do not hold because something else decides.
    pub(crate) fn overruled(&self, queue: &QueueInfo, before: &QueueSpec) -> Vec<FieldError> {
        let (sources, rules) = (self.rule_sources(queue), &queue.rules);
        let window_ms = ExtendedRules::resolve(&queue.spec, self.rules_of_policy(queue)).dedup_window_ms();
        let differs = |read: fn(&QueueSpec) -> Option<u64>, in_force: Option<u64>| {
            read(&queue.spec) != read(before) && read(&queue.spec) != in_force
        };
        let attempts = differs(|spec| spec.max_deliveries.map(u64::from), rules.attempts_max.map(u64::from));
        let bytes = differs(|spec| spec.max_length_bytes, rules.max_length_bytes);
        let has_lost_exchange = before.dead_letter_exchange.is_some() && queue.spec.dead_letter_exchange.is_none();
        let checks = [
            ("data_retention_period", "retention", differs(|spec| spec.retention_ms, rules.ttl_ms), sources.ttl),
            ("max_length", "length limit", differs(|spec| spec.max_length, rules.max_length), sources.max_length),
            ("max_length_bytes", "size limit", bytes, sources.max_length_bytes),
            ("max_deliveries", "delivery limit", attempts, sources.max_deliveries),
            ("dedup_window", "window", differs(QueueSpec::dedup_window_ms, window_ms), sources.dedup_window),
            ("dead_letter_exchange", "place for dead letters", has_lost_exchange, sources.dead_letters),
        ];
        let explain = |(field, rule, is_overruled, source): (&str, &str, bool, Option<RuleSource>)| {
            let decider = match source.filter(|_| is_overruled)? {
                RuleSource::Queue => return None,
                RuleSource::Argument(name) => format!("the argument {name}"),
                RuleSource::Policy => format!("the policy {}", queue.policy.as_ref()?.name),
                RuleSource::Setting(key) => format!("the setting {key}"),
            };
            Some(FieldError::new(field, format!("The new {rule} does not hold, because {decider} decides it.")))
        };
        checks.into_iter().filter_map(explain).collect()
    }
}
