//! EMQX's `acl`, as a token or a service gives it.

use serde_json::{Map, Value};
use triq_core::access::{Grant, TopicRule};
use triq_core::topic::Pattern;

use super::fields::flag;

/// Each publish may go through all of them.
const RULES_MAX: usize = 1000;

/// What holds for a topic that no rule of a list applies to.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum NoMatch {
    Allow,
    Deny,
    /// It is for the authorisers to say.
    Ask,
}

/// `None` if the rules cannot be read.
pub(super) fn grant(answer: &Map<String, Value>, acl_key: &str, no_match: NoMatch) -> Option<Grant> {
    if answer.get("is_superuser").and_then(flag) == Some(true) {
        return Some(Grant::Everything);
    }
    let (mut rules, acl) = (Vec::new(), answer.get(acl_key).unwrap_or(&Value::Null));
    match acl {
        Value::Null => {}
        Value::Array(listed) => listed.iter().try_for_each(|rule| add_listed(&mut rules, rule.as_object()?))?,
        Value::Object(by_action) => {
            by_action.iter().try_for_each(|(action, filters)| add(&mut rules, true, action, filters.as_array()?))?;
        }
        _ => return None,
    }
    (rules.len() <= RULES_MAX).then_some(())?;
    match (no_match, acl.is_object()) {
        (NoMatch::Allow, false) => add(&mut rules, true, "all", &["#".into()])?,
        // The older form denies all that it does not list.
        (NoMatch::Ask, true) => add(&mut rules, false, "all", &["#".into()])?,
        _ => {}
    }
    Some(Grant::Topics(rules))
}

fn add_listed(rules: &mut Vec<TopicRule>, rule: &Map<String, Value>) -> Option<()> {
    let allows = match rule.get("permission")?.as_str()? {
        "allow" => true,
        "deny" => false,
        _ => return None,
    };
    let filters = match (rule.get("topic"), rule.get("topics")) {
        (Some(one), None) => std::slice::from_ref(one),
        (None, Some(several)) => several.as_array()?,
        _ => return None,
    };
    let is_conditional = rule.iter().any(|(key, value)| match key.as_str() {
        "permission" | "action" | "topic" | "topics" => false,
        "qos" => !value.as_array().is_some_and(|levels| (0..3).all(|level| levels.contains(&level.into()))),
        "retain" => value != "all",
        _ => true,
    });
    // Conditions are not checked, so such a rule allows nothing, or denies always.
    let filters = if allows && is_conditional { &[] } else { filters };
    add(rules, allows, rule.get("action")?.as_str()?, filters)
}

fn add(rules: &mut Vec<TopicRule>, allows: bool, action: &str, filters: &[Value]) -> Option<()> {
    let mut rule = TopicRule::default();
    (rule.allows, rule.on_write, rule.on_read) = match action {
        "publish" | "pub" => (allows, true, false),
        "subscribe" | "sub" => (allows, false, true),
        "all" => (allows, true, true),
        _ => return None,
    };
    for filter in filters {
        let filter = filter.as_str()?;
        let literal = filter.strip_prefix("eq ");
        (rule.is_literal, rule.filter) = (literal.is_some(), literal.unwrap_or(filter).into());
        Pattern::from_filter(&rule.filter).ok()?;
        rules.push(rule.clone());
    }
    Some(())
}
