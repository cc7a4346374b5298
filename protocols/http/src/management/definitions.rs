//! `/api/definitions`: export and import, in the format of RabbitMQ's files.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use triq_amqp_model::{Named, arguments, define};
use triq_core::{
    Binding, DefineError, Definitions, Exchange, Import, ImportExtras, Matching, Role, Target, Throttle, VhostOptions,
};

use super::listing::merged;
use super::request::{Call, CallResult, Failure, Fields, created, ok};
use super::vhosts::VhostFields;
use super::{bindings, exchanges, overview, policies, queues, users, vhosts};

const IMPORTED: [&str; 5] = ["vhosts", "policies", "exchanges", "queues", "bindings"];
/// Sections that an import leaves out, and what it calls their entries.
const SKIPPED: [(&str, &str); 2] = [("parameters", "parameter"), ("global_parameters", "global parameter")];
const ABOUT_USERS: [(&str, &str); 3] =
    [("users", "user"), ("permissions", "permissions of"), ("topic_permissions", "topic permissions of")];
/// RabbitMQ's bookkeeping, which nobody would miss.
const BOOKKEEPING: [&str; 3] = ["internal_cluster_id", "cluster_name", "cluster_tags"];

/// Exclusive queues end with their connections, and a topic filter goes among its queue's arguments.
pub(super) fn export(call: &Call, only: Option<&str>) -> CallResult {
    let (broker, vhosts) = (&call.broker, call.vhosts(only));
    let queues = queues::all(broker, only).into_iter().filter(|queue| queue.spec.exclusive_to.is_none());
    let exchanges = vhosts.iter().flat_map(|vhost| exchanges::all(&broker.definitions(), vhost));
    let exchanges = exchanges.filter(|exchange| !exchange.name.is_empty() && !exchange.name.starts_with("amq."));
    let is_lasting = |binding: &Binding| match &binding.target {
        _ if binding.source.is_empty() || binding.matching == Matching::Filter => false,
        Target::Queue(name) => {
            broker.queues().get(&binding.vhost, name).is_some_and(|queue| queue.spec.exclusive_to.is_none())
        }
        Target::Exchange(_) => true,
    };
    let bindings = vhosts.iter().flat_map(|vhost| bindings::all(broker, vhost)).filter(is_lasting);
    let limits = json!({ "component": vhosts::LIMITS_COMPONENT, "name": "limits" });
    let mut sections: [(&str, Vec<Value>); 5] = [
        ("parameters", vhosts::limits(call, only).into_iter().map(|row| merged(row, limits.clone())).collect()),
        ("policies", policies::rows(call, only)),
        ("queues", queues.map(|queue| queues::definition(&queue)).collect()),
        ("exchanges", exchanges.map(|exchange| exchanges::definition(&exchange)).collect()),
        ("bindings", bindings.map(|binding| bindings::definition(&binding)).collect()),
    ];
    let mut file = overview::versions();
    file["rabbit_version"] = file["rabbitmq_version"].clone();
    if only.is_some() {
        // An export of one virtual host does not name it, so that it can be imported into another.
        let rows = sections.iter_mut().flat_map(|(_, rows)| rows).filter_map(Value::as_object_mut);
        rows.for_each(|row| drop(row.remove("vhost")));
    } else {
        let vhosts: Vec<Value> = vhosts.iter().map(|name| vhosts::definition(call, name)).collect();
        file = merged(file, json!({ "vhosts": vhosts, "users": [], "permissions": [] }));
        // A hash can be attacked at leisure, so it is only given to an administrator who asks.
        let is_set_up_to = call.parameter("users").is_none() && broker.extended_settings().management.export_users;
        if call.is_set("users") || is_set_up_to && broker.role() == Some(Role::Administrator) {
            broker.check_role(Role::Administrator)?;
            file["users"] = users::definitions(call);
            file["permissions"] = users::permissions(call, None, None).into();
            file["topic_permissions"] = users::topic_permissions(call, None, None).into();
        } else if call.parameter("users").is_none() && broker.definitions().has_users() {
            static LOG: Throttle = Throttle::new();
            if LOG.allow(broker.now()).is_some() {
                tracing::warn!(
                    "definitions were exported without the users: an administrator gets them with ?users=true, or \
                     always with management.export_users = true"
                );
            }
        }
    }
    ok(merged(file, Value::from_iter(sections)))
}

/// Reads a file, going on after a problem so that all of them can be named.
struct Reading<'a> {
    file: Fields<'a>,
    /// The virtual host of the path, which overrides those in the file.
    only: Option<&'a str>,
    problems: Vec<String>,
}

impl<'a> Reading<'a> {
    /// `read` is given each entry with its virtual host.
    fn section<T>(
        &mut self,
        key: &str,
        read: impl Fn(&str, Fields<'a>) -> Result<T, Failure>,
    ) -> Result<Vec<T>, Failure> {
        let mut items = Vec::new();
        for entry in self.file.objects(key)? {
            match self.only.map_or_else(|| entry.required("vhost"), Ok).and_then(|vhost| read(vhost, entry)) {
                Ok(item) => items.push(item),
                Err(failure) => self.problems.push(format!("'{}' in {key}: {}", label(entry), failure.reason)),
            }
        }
        Ok(items)
    }

    /// The options of the virtual hosts that the file says something of, laid over those that they have.
    fn vhost_options(&mut self, current: &Definitions) -> Result<BTreeMap<String, VhostOptions>, Failure> {
        let mut all: BTreeMap<String, VhostOptions> = BTreeMap::new();
        let described = if self.only.is_some() { Vec::new() } else { self.file.objects("vhosts")? };
        let limits = self.file.objects("parameters")?.into_iter().filter(|entry| is_vhost_limits(*entry));
        for (entry, is_parameter) in described.into_iter().map(|it| (it, false)).chain(limits.map(|it| (it, true))) {
            let name = self.only.map_or_else(|| entry.required(if is_parameter { "vhost" } else { "name" }), Ok)?;
            let known = all.get(name).or(current.vhost_options(name)).cloned();
            let read = || {
                if is_parameter && known.is_none() {
                    return Err(DefineError::NoVhost(name.into()).into());
                }
                let mut options = known.unwrap_or_default();
                if !is_parameter {
                    VhostFields::read(entry)?.apply(&mut options);
                }
                vhosts::apply_limits(&entry.object(if is_parameter { "value" } else { "limits" })?, &mut options)?;
                options.check().map(|()| options).map_err(Failure::bad)
            };
            match read() {
                Ok(options) => drop(all.insert(name.into(), options)),
                Err(failure) => self.problems.push(format!("options of vhost '{name}': {}", failure.reason)),
            }
        }
        Ok(all)
    }

    /// `default_type` gives a virtual host's type of queue.
    fn import(&mut self, default_type: impl Fn(&str) -> Option<String>) -> Result<Import, Failure> {
        let vhosts = if self.only.is_some() { Vec::new() } else { self.file.objects("vhosts")? };
        Ok(Import {
            vhosts: vhosts.iter().map(|vhost| vhost.required("name").map(String::from)).collect::<Result<_, _>>()?,
            policies: self.section("policies", |vhost, entry| policies::read(vhost, entry.required("name")?, entry))?,
            exchanges: self
                .section("exchanges", |vhost, entry| match entry.required("name")? {
                    // Every virtual host has its own already.
                    name if name.is_empty() || name.starts_with("amq.") => Ok(None),
                    name => {
                        let exchange = exchanges::read(Named::exchange(vhost, name), entry)?;
                        Ok(Some(Exchange { durable: entry.flag_or("durable", true)?, ..exchange }))
                    }
                })?
                .into_iter()
                .flatten()
                .collect(),
            queues: self.section("queues", |vhost, entry| {
                let name = entry.required("name")?;
                let mut spec = queues::read(Named::queue(vhost, name), entry)?;
                // Unlike a declaration, a file means durable unless it says otherwise.
                spec.durable = entry.flag_or("durable", true)?;
                if entry.text("type")? != Some("classic") {
                    define::give_default_type(&mut spec, default_type(vhost).as_deref());
                }
                Ok((vhost.into(), name.into(), spec))
            })?,
            bindings: self.section("bindings", |vhost, entry| {
                let destination = entry.required("destination")?.into();
                let target = match entry.required("destination_type")? {
                    "queue" => Target::Queue(destination),
                    "exchange" => Target::Exchange(destination),
                    _ => return Err(Failure::bad("'destination_type' must be queue or exchange")),
                };
                bindings::read(Named::exchange(vhost, entry.required("source")?), target, entry)
            })?,
            users: Vec::new(),
        })
    }
}

fn label(entry: Fields<'_>) -> &str {
    ["name", "user", "source"].iter().find_map(|key| entry.0.get(*key)?.as_str()).unwrap_or_default()
}

fn is_vhost_limits(parameter: Fields<'_>) -> bool {
    parameter.0.get("component").is_some_and(|component| component == vhosts::LIMITS_COMPONENT)
}

/// Names the fields of virtual hosts and users that triq does not honour.
fn skipped_fields(file: Fields<'_>, with_users: bool) -> Result<Vec<String>, Failure> {
    let mut skipped = Vec::new();
    for vhost in file.objects("vhosts")? {
        let ignored = VhostFields::read(vhost).into_iter().flat_map(|fields| fields.ignored);
        skipped.extend(ignored.map(|key| format!("{key} of vhost '{}'", label(vhost))));
    }
    for user in file.objects("users")?.into_iter().filter(|_| with_users) {
        if !user.object("limits").is_ok_and(|limits| limits.is_empty()) {
            skipped.push(format!("limits of user '{}'", label(user)));
        }
        skipped.extend(users::tags_not_honoured(user).map(|tag| format!("tag '{tag}' of user '{}'", label(user))));
    }
    Ok(skipped)
}

/// Leaves out the bindings whose arguments their exchange would refuse, and says why.
fn remove_invalid_bindings(import: &mut Import, current: &Definitions) -> Vec<String> {
    let (mut bindings, mut problems) = (std::mem::take(&mut import.bindings), Vec::new());
    let kinds = import.exchange_kinds(current);
    let problem = |binding: &Binding| {
        let kind = kinds(&binding.vhost, &binding.source)?;
        let exception = define::check_binding(binding, kind).err()?;
        Some(format!("'{}' in bindings: {}", binding.source, exception.detail))
    };
    bindings.retain(|it| it.arguments.is_empty() || problem(it).map(|problem| problems.push(problem)).is_none());
    drop(kinds);
    import.bindings = bindings;
    problems
}

/// Names the parts of a definitions file that triq ignores, and that the rest works without.
fn skipped(file: Fields<'_>, import: &Import, with_users: bool) -> Result<Vec<String>, Failure> {
    let mut skipped = skipped_fields(file, with_users)?;
    for (key, kind) in ABOUT_USERS.into_iter().filter(|_| !with_users).chain(SKIPPED) {
        let entries = file
            .objects(key)?
            .into_iter()
            .filter(|it| !is_vhost_limits(*it))
            .map(label)
            .filter(|name| !BOOKKEEPING.contains(name));
        skipped.extend(entries.map(|name| format!("{kind} '{name}'")));
    }
    let is_known =
        |key: &str| IMPORTED.contains(&key) || ABOUT_USERS.iter().chain(&SKIPPED).any(|(known, _)| *known == key);
    let sections = file.0.iter().filter(|(_, entries)| entries.as_array().is_some_and(|entries| !entries.is_empty()));
    skipped.extend(sections.filter(|(key, _)| !is_known(key)).map(|(key, _)| format!("section '{key}'")));
    for (vhost, name, spec) in &import.queues {
        let unknown = spec.arguments.keys().filter(|key| key.starts_with("x-") && !arguments::is_known(key));
        skipped.extend(unknown.map(|key| format!("argument '{key}' of {}", Named::queue(vhost, name))));
    }
    for exchange @ Exchange { vhost, name, arguments, .. } in &import.exchanges {
        let known = define::routing_arguments(exchange);
        let unknown = arguments.keys().filter(|key| key.starts_with("x-") && !known.contains(&key.as_str()));
        skipped.extend(unknown.map(|key| format!("argument '{key}' of {}", Named::exchange(vhost, name))));
    }
    Ok(skipped)
}

/// Queues and exchanges that exist in another form. They are left as they are.
fn conflicts(import: &Import, current: &Definitions) -> Vec<String> {
    let queues = import.queues.iter().filter_map(|(vhost, name, spec)| {
        arguments::check_equivalent(Named::queue(vhost, name), spec, &current.queue(vhost, name)?.spec).err()
    });
    let exchanges = import.exchanges.iter().filter_map(|exchange| {
        define::check_exchanges_equivalent(exchange, current.exchange(&exchange.vhost, &exchange.name)?).err()
    });
    queues.chain(exchanges).map(|exception| exception.detail).collect()
}

pub(super) async fn import(call: &Call, only: Option<&str>) -> CallResult {
    let mut reading = Reading { file: call.body(), only, problems: Vec::new() };
    let mut extras = ImportExtras::default();
    extras.vhost_options = reading.vhost_options(&call.broker.definitions())?;
    let mut import = reading.import(|vhost| {
        let options = extras.vhost_options.get(vhost).cloned().or_else(|| call.broker.topology().vhost_options(vhost));
        options?.default_queue_type
    })?;
    // The first user shuts out all who have no account, which must not come as a surprise.
    let with_users = only.is_none() && (call.broker.user().is_some() || call.is_set("users"));
    let (mut problems, mut skipped) = (reading.problems, skipped(call.body(), &import, with_users)?);
    {
        let current = call.broker.definitions();
        problems.extend(remove_invalid_bindings(&mut import, &current));
        problems.extend(import.remove_invalid(&current));
        let imported: BTreeSet<&String> = import.vhosts.iter().collect();
        extras.vhost_options.retain(|vhost, _| current.has_vhost(vhost) || imported.contains(vhost));
    }
    if call.is_set("skip_unsupported") {
        skipped.append(&mut problems);
    }
    let mut users_left_out = Vec::new();
    if with_users {
        let imported = users::Imported::read(call).await?;
        for (name, record) in imported.users {
            import.users.push(record.user);
            extras.user_peeks.insert(name, record.peek);
        }
        extras.user_tags = imported.tags;
        problems.extend(imported.problems);
        users_left_out = imported.skipped;
    }
    let (conflicts, replaced) = {
        let current = call.broker.definitions();
        problems.extend(import.problems(&current));
        let replaced =
            import.users.iter().filter(|new| current.user(&new.name).is_some_and(|old| old.password != new.password));
        (conflicts(&import, &current), Value::from_iter(replaced.map(|user| &*user.name)))
    };
    if !problems.is_empty() {
        // The user that was left out may be why no administrator remains.
        problems.extend(users_left_out.iter().map(|user| format!("{user}, is never imported")));
        return Err(Failure::bad(format_args!("nothing was imported: {}", problems.join("; "))));
    }
    skipped.append(&mut users_left_out);
    call.broker.topology().import_with(import, extras).await?;
    if !(skipped.is_empty() && conflicts.is_empty()) {
        tracing::warn!(?skipped, ?conflicts, "definitions were imported, but for these");
    }
    // RabbitMQ's tools expect 204, even where a queue is left as it was.
    if skipped.is_empty() && !call.is_set("report") {
        Ok(created(false))
    } else {
        let about_users = if with_users { json!({ "passwords_replaced": replaced }) } else { json!({}) };
        ok(merged(json!({ "skipped": skipped, "left_as_they_were": conflicts }), about_users))
    }
}
