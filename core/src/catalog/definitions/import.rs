//! [`Import`]: many definitions at once, checked whole and then stored in a few large changes.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::Definitions;
use super::draft::{DefineError, Draft, PREDECLARED};
use super::policy::Policy;
use super::records::{Binding, Change, Definition, Exchange, ExchangeKind, Matching, Target, to_json};
use super::vhost::VhostOptions;
use crate::catalog::access::User;
use crate::model::spec::{QueueSpec, SpecError, check_name, check_queue_name};
use crate::model::stream::group_name_in;

/// One definition must fit in a stored value.
const DEFINITION_BYTES_MAX: usize = 64 << 10;

/// Queues and exchanges that exist are left as they are. Policies are replaced, and so are users, but for their keys.
#[derive(Clone, Debug, Default)]
pub struct Import {
    pub vhosts: Vec<String>,
    pub policies: Vec<Policy>,
    pub exchanges: Vec<Exchange>,
    /// Each with its virtual host and name.
    pub queues: Vec<(String, String, QueueSpec)>,
    pub bindings: Vec<Binding>,
    pub users: Vec<User>,
}

/// What an [`Import`] has no field for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ImportExtras {
    /// They replace those of the virtual hosts that they name, once the queues have been made.
    pub vhost_options: BTreeMap<String, VhostOptions>,
    /// By name. A user who is not among them keeps the same tags.
    pub user_tags: BTreeMap<String, Vec<String>>,
    /// By name, what each may peek at in each virtual host. A user who is not among them keeps the same.
    pub user_peeks: BTreeMap<String, BTreeMap<String, String>>,
}

fn check_size(definition: &impl serde::Serialize) -> Result<(), DefineError> {
    (to_json(definition).len() <= DEFINITION_BYTES_MAX).then_some(()).ok_or(DefineError::TooLarge)
}

impl Import {
    /// Tells the kind that an exchange has, or will have after the import, by its virtual host and name.
    pub fn exchange_kinds<'a>(&'a self, current: &'a Definitions) -> impl Fn(&str, &str) -> Option<ExchangeKind> + 'a {
        let mut imported: HashMap<&str, HashMap<&str, ExchangeKind>> = HashMap::default();
        for exchange in &self.exchanges {
            imported.entry(&exchange.vhost).or_default().insert(&exchange.name, exchange.kind);
        }
        move |vhost, name| {
            let predeclared = PREDECLARED.iter().find(|(known, _)| *known == name).map(|(_, kind)| *kind);
            let existing = current.exchange(vhost, name).map(|exchange| exchange.kind);
            predeclared.or(existing).or_else(|| imported.get(vhost)?.get(name).copied())
        }
    }

    /// All that would be refused, each with the name of the definition at fault.
    pub fn problems(&self, current: &Definitions) -> Vec<String> {
        let mut rest = self.clone();
        let mut problems = rest.remove_invalid(current);
        let added = rest.queues.iter().filter(|(vhost, name, _)| current.queue(vhost, name).is_none()).count() as u64;
        let most = current.settings.mq.max_queue_count;
        if added > 0 && current.visible_queues + added > most {
            problems.push(DefineError::TooManyQueues(most).to_string());
        }
        let mut added_to: BTreeMap<&str, u64> = BTreeMap::new();
        for (vhost, ..) in rest.queues.iter().filter(|(vhost, name, _)| current.queue(vhost, name).is_none()) {
            *added_to.entry(vhost).or_default() += 1;
        }
        problems.extend(added_to.into_iter().filter_map(|(name, added)| {
            let vhost = current.vhosts.get(name)?;
            let most = vhost.options.max_queues.filter(|most| vhost.visible_queues + added > *most)?;
            Some(format!("vhost '{name}' would have more queues than its limit of {most}"))
        }));
        let vhosts = current.vhosts().chain(rest.vhosts.iter().map(String::as_str)).collect();
        problems.extend(rest.user_problems(current, &vhosts));
        problems
    }

    /// Leaves out each definition, other than a user, that would be refused, and says why.
    pub fn remove_invalid(&mut self, current: &Definitions) -> Vec<String> {
        let (mut problems, mut seen) = (Vec::new(), HashSet::default());
        let mut vhosts: HashSet<String> = current.vhosts().map(String::from).collect();
        let mut is_valid = |kind: &'static str, vhost: &str, name: &str, rest: Result<(), DefineError>| {
            let outcome = match kind == "vhost" || vhosts.contains(vhost) {
                false => Err(DefineError::NoVhost(vhost.into())),
                true if kind == "binding from" => rest,
                true if !seen.insert((kind, vhost.to_owned(), name.to_owned())) => {
                    Err(SpecError::new("name", "is listed twice").into())
                }
                true => check_name(name).map_err(DefineError::from).and(rest),
            };
            vhosts.extend((kind == "vhost" && outcome.is_ok()).then(|| name.to_owned()));
            outcome.map_err(|error| problems.push(format!("{kind} '{name}' in vhost '{vhost}': {error}"))).is_ok()
        };
        self.vhosts.retain(|vhost| is_valid("vhost", vhost, vhost, Ok(())));
        self.policies.retain(|policy| {
            is_valid("policy", &policy.vhost, &policy.name, check_size(policy).and(policy.check().map_err(Into::into)))
        });
        self.exchanges.retain(|exchange| is_valid("exchange", &exchange.vhost, &exchange.name, check_size(exchange)));
        self.queues.retain(|(vhost, name, spec)| {
            let checked = check_queue_name(name).and(spec.check()).map_err(Into::into);
            is_valid("queue", vhost, name, check_size(spec).and(checked))
        });
        let streams =
            self.queues.iter().filter(|(vhost, name, spec)| spec.is_stream() && current.queue(vhost, name).is_none());
        let streams: HashSet<(String, String)> =
            streams.map(|(vhost, name, _)| (vhost.clone(), name.clone())).collect();
        self.queues.retain(|(vhost, name, spec)| {
            let Some(stream) = spec.group_of() else { return true };
            let exists = current.queue(vhost, stream).is_some_and(|queue| queue.spec.is_stream());
            let has_stream = (exists || streams.contains(&(vhost.clone(), stream.into()))).then_some(());
            let checked =
                group_name_in(name, stream).and(has_stream.ok_or(SpecError::new("x-group-of", "names no stream")));
            is_valid("group", vhost, name, checked.map_err(Into::into))
        });
        let mut bindings = std::mem::take(&mut self.bindings);
        let queues: HashSet<(&str, &str)> = self.queues.iter().map(|(vhost, name, _)| (&**vhost, &**name)).collect();
        let has_queue =
            |vhost: &str, name: &str| queues.contains(&(vhost, name)) || current.queue(vhost, name).is_some();
        let kinds = self.exchange_kinds(current);
        let new: HashMap<_, _> = self.exchanges.iter().map(|it| ((&*it.vhost, &*it.name), it)).collect();
        bindings.retain(|it| {
            let source = current.exchange(&it.vhost, &it.source).or(new.get(&(&*it.vhost, &*it.source)).copied());
            let weighed = source.map_or(Ok(()), |source| source.check_weight(it)).map_err(Into::into);
            is_valid("binding from", &it.vhost, &it.source, check_binding(it, &kinds, has_queue).and(weighed))
        });
        drop(kinds);
        self.bindings = bindings;
        problems
    }

    fn user_problems(&self, current: &Definitions, vhosts: &HashSet<&str>) -> Vec<String> {
        let problem = |user: &User| {
            let missing = user.permissions.keys().chain(&user.default_vhost).find(|it| !vhosts.contains(it.as_str()));
            let has_vhosts = missing.map_or(Ok(()), |vhost| Err(DefineError::NoVhost(vhost.clone())));
            let error = has_vhosts.and(check_size(user)).and(user.check().map_err(Into::into)).err()?;
            Some(format!("user '{}': {error}", user.name))
        };
        let mut draft = Draft::new(current, 0);
        draft
            .changes
            .extend(self.users.iter().map(|user| Change::Put(Definition::User(Box::new(user.clone().into())))));
        self.users
            .iter()
            .filter_map(problem)
            .chain(draft.check_an_administrator_remains().err().map(|error| error.to_string()))
            .collect()
    }
}

fn check_binding(
    binding: &Binding,
    kinds: impl Fn(&str, &str) -> Option<ExchangeKind>,
    has_queue: impl Fn(&str, &str) -> bool,
) -> Result<(), DefineError> {
    let kind_of = |name: &str| kinds(&binding.vhost, name).ok_or_else(|| DefineError::NoExchange(name.into()));
    let kind = kind_of(&binding.source)?;
    match &binding.target {
        Target::Exchange(name) => drop(kind_of(name)?),
        Target::Queue(name) if has_queue(&binding.vhost, name) => {}
        Target::Queue(name) => return Err(DefineError::NoQueue(name.clone())),
    }
    Binding { matching: Matching::Key(kind), ..binding.clone() }.check_key()?;
    check_size(binding)
}
