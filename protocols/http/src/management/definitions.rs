//! `/api/definitions`: export and import, in the format of RabbitMQ's files.

use serde_json::{Value, json};
use triq_amqp_model::{Named, arguments, define};
use triq_core::{Binding, Definitions, Import, Matching, Role, Target};

use super::listing::merged;
use super::request::{Call, CallResult, Failure, Fields, created, ok};
use super::{bindings, exchanges, overview, policies, queues, users};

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
    let mut sections: [(&str, Vec<Value>); 5] = [
        ("parameters", Vec::new()),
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
        let vhosts: Vec<Value> = vhosts.iter().map(|name| json!({ "name": name })).collect();
        file = merged(file, json!({ "vhosts": vhosts, "users": [], "permissions": [] }));
        // A hash can be attacked at leisure, so it is only given to an administrator who asks.
        if call.is_set("users") {
            broker.check_role(Role::Administrator)?;
            file["users"] = broker.definitions().users().map(users::definition).collect();
            file["permissions"] = users::permissions(call, None, None).into();
            file["topic_permissions"] = users::topic_permissions(call, None, None).into();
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

    fn import(&mut self) -> Result<Import, Failure> {
        let vhosts = if self.only.is_some() { Vec::new() } else { self.file.objects("vhosts")? };
        Ok(Import {
            vhosts: vhosts.iter().map(|vhost| vhost.required("name").map(String::from)).collect::<Result<_, _>>()?,
            policies: self.section("policies", |vhost, entry| policies::read(vhost, entry.required("name")?, entry))?,
            exchanges: self
                .section("exchanges", |vhost, entry| match entry.required("name")? {
                    // Every virtual host has its own already.
                    name if name.is_empty() || name.starts_with("amq.") => Ok(None),
                    name => exchanges::read(Named::exchange(vhost, name), entry).map(Some),
                })?
                .into_iter()
                .flatten()
                .collect(),
            queues: self.section("queues", |vhost, entry| {
                let name = entry.required("name")?;
                Ok((vhost.into(), name.into(), queues::read(Named::queue(vhost, name), entry)?))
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

fn binding_problems(import: &Import, current: &Definitions) -> Vec<String> {
    let kinds = import.exchange_kinds(current);
    let problem = |binding: &Binding| {
        let kind = kinds(&binding.vhost, &binding.source)?;
        let exception = define::check_binding(binding, kind).err()?;
        Some(format!("'{}' in bindings: {}", binding.source, exception.detail))
    };
    import.bindings.iter().filter(|binding| !binding.arguments.is_empty()).filter_map(problem).collect()
}

/// Names the parts of a definitions file that triq ignores, and that the rest works without.
fn skipped(file: Fields<'_>, import: &Import, with_users: bool) -> Result<Vec<String>, Failure> {
    let mut skipped = Vec::new();
    for (key, kind) in ABOUT_USERS.into_iter().filter(|_| !with_users).chain(SKIPPED) {
        let entries = file.objects(key)?.into_iter().map(label).filter(|name| !BOOKKEEPING.contains(name));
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
    let mut import = reading.import()?;
    // The first user shuts out all who have no account, which must not come as a surprise.
    let with_users = only.is_none() && (call.broker.user().is_some() || call.is_set("users"));
    let (mut problems, mut skipped) = (reading.problems, skipped(call.body(), &import, with_users)?);
    if with_users {
        let imported = users::Imported::read(call).await?;
        import.users = imported.users.into_values().collect();
        problems.extend(imported.problems);
        skipped.extend(imported.skipped);
    }
    let (conflicts, replaced) = {
        let current = call.broker.definitions();
        problems.extend(import.problems(&current).into_iter().chain(binding_problems(&import, &current)));
        let replaced =
            import.users.iter().filter(|new| current.user(&new.name).is_some_and(|old| old.password != new.password));
        (conflicts(&import, &current), Value::from_iter(replaced.map(|user| &*user.name)))
    };
    if !problems.is_empty() {
        return Err(Failure::bad(format_args!("nothing was imported: {}", problems.join("; "))));
    }
    call.broker.topology().import(import).await?;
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
