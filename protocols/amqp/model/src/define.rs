//! Declaring, binding and deleting, with the checks that RabbitMQ makes.

use std::sync::Arc;

use serde_json::Value;
use triq_core::{
    Binding, Broker, ClientId, Declared, Exchange, ExchangeKind, Matching, QueueInfo, QueueSpec, StreamStart, Target,
    UsageError,
};

use crate::arguments::{self, Arguments, check_flag, check_value};
use crate::{Code, Exception, Named, streams};

const RESERVED_PREFIX: &str = "amq.";
pub const ALTERNATE_EXCHANGE: &str = "alternate-exchange";
const HEADER_MATCHES: [&str; 4] = ["all", "any", "all-with-x", "any-with-x"];

pub fn check_not_reserved(named: Named<'_>) -> Result<(), Exception> {
    if named.name.starts_with(RESERVED_PREFIX) { Err(named.reserved()) } else { Ok(()) }
}

pub fn check_not_default(exchange: &str) -> Result<(), Exception> {
    match exchange {
        "" => Err(Code::AccessRefused.because("operation not permitted on the default exchange")),
        _ => Ok(()),
    }
}

fn locked(queue: Named<'_>) -> Exception {
    Code::ResourceLocked.because(format_args!(
        "cannot obtain exclusive access to locked {queue}. It could be originally declared on another connection or \
         the exclusive property value does not match that of the original declaration."
    ))
}

/// A queue that `client` may use: one that is not exclusive to another.
pub fn find_queue(broker: &Broker, queue: Named<'_>, client: Option<ClientId>) -> Result<Arc<QueueInfo>, Exception> {
    match broker.queues().get(queue.vhost, queue.name) {
        None => Err(queue.not_found()),
        Some(found) if found.is_locked_against(client) => Err(locked(queue)),
        Some(found) => Ok(found),
    }
}

/// A virtual host's default type holds for a queue that names none, and that could be a quorum queue in RabbitMQ.
pub fn give_default_type(spec: &mut QueueSpec, default_type: Option<&str>) {
    if default_type == Some("quorum") && spec.durable && !spec.auto_delete && spec.exclusive_to.is_none() {
        spec.arguments.entry("x-queue-type".into()).or_insert("quorum".into());
    }
}

/// Makes the queue, or checks that the one that exists is equivalent.
pub async fn declare_queue(broker: &Broker, queue: Named<'_>, mut spec: QueueSpec) -> Result<Declared, Exception> {
    if spec.is_declared_stream() {
        streams::check_flags(queue, &spec)?;
    }
    let offset = queue.name.contains("::").then(|| spec.arguments.remove(streams::OFFSET)).flatten();
    let start = offset.map(|offset| streams::start(queue, &offset, broker.now())).transpose()?;
    let declared = match broker
        .queues()
        .get(queue.vhost, queue.name)
        .filter(|_| broker.may_see(queue.vhost, queue.name.as_bytes()))
    {
        Some(queue) => Declared { queue, created: false },
        None if let Some(start) = start => declare_group(broker, queue, start, spec.clone()).await?,
        None => {
            check_not_reserved(queue)?;
            let default_type = broker.topology().vhost_options(queue.vhost).and_then(|it| it.default_queue_type);
            give_default_type(&mut spec, default_type.as_deref());
            let declared = broker.queues().declare(queue.vhost, queue.name, spec.clone()).await;
            declared.map_err(|error| queue.define_error(error))?
        }
    };
    if declared.queue.spec.exclusive_to != spec.exclusive_to {
        return Err(locked(queue));
    }
    if start.is_some() && declared.queue.spec.group_of().is_none() {
        return Err(streams::wrong_type(queue, &declared.queue.spec, streams::OFFSET));
    }
    arguments::check_equivalent(queue, &spec, &declared.queue.spec)?;
    Ok(declared)
}

async fn declare_group(
    broker: &Broker,
    group: Named<'_>,
    start: StreamStart,
    spec: QueueSpec,
) -> Result<Declared, Exception> {
    let Some((stream, name)) = broker.streams().split_group_name(group.vhost, group.name) else {
        let (stream, vhost) = (group.name.rsplit_once("::").unwrap_or_default().0, group.vhost);
        return Err(Code::NotFound.because(format_args!("no stream '{stream}' in vhost '{vhost}' for this group")));
    };
    match broker.streams().create_group(&stream, name, start, spec).await {
        Ok(queue) => Ok(Declared { queue, created: true }),
        Err(UsageError::GroupExists) => Ok(Declared { queue: find_queue(broker, group, None)?, created: false }),
        Err(UsageError::Define(error)) => Err(group.define_error(error)),
        Err(UsageError::Queue(error)) => Err(Named::queue(group.vhost, &stream.name).queue_error(error)),
        Err(error) => Err(Code::PreconditionFailed.because(format_args!("cannot declare {group}: {error}"))),
    }
}

/// What a method for queues works on. A queue that has become a stream stands for its first group.
pub fn as_queue(broker: &Broker, queue: Arc<QueueInfo>, method: &str) -> Result<Arc<QueueInfo>, Exception> {
    let queue = broker.queues().as_queue(queue);
    if queue.spec.is_stream() {
        let named = Named::queue(&queue.vhost, &queue.name);
        return Err(Code::NotImplemented.because(format_args!("{method} not supported by stream queues {named}")));
    }
    Ok(queue)
}

/// A durable exchange, for the caller to set the flags of.
pub fn exchange(named: Named<'_>, kind: &str, arguments: Arguments) -> Result<Exchange, Exception> {
    check_not_default(named.name)?;
    let refuse = |detail: &str| Code::PreconditionFailed.because(detail);
    if kind == Exchange::DELAYED && arguments.get(Exchange::DELAYED_TYPE).is_some_and(|inner| inner == kind) {
        return Err(refuse("Invalid argument, 'x-delayed-message' can't be used for 'x-delayed-type'"));
    }
    let exchange = Exchange::of_type(named.vhost, named.name, kind, arguments).ok_or_else(|| match kind {
        Exchange::DELAYED => refuse("Invalid argument, 'x-delayed-type' must be an existing exchange type"),
        _ => refuse(&format!("unknown exchange type '{kind}'")),
    })?;
    let text = |name: &str| {
        exchange.arguments.get(name).map(arguments::text).transpose().map_err(|problem| named.invalid(name, problem))
    };
    if exchange.routes_by_hash() {
        match (text(Exchange::HASH_HEADER)?.or(text(Exchange::HASH_ON)?), text(Exchange::HASH_PROPERTY)?) {
            (Some(_), Some(_)) => return Err(refuse("hash-header and hash-property are mutually exclusive")),
            (_, Some(property)) if !Exchange::HASH_PROPERTIES.contains(&&*property) => {
                return Err(refuse(&format!("Unsupported property: {property}")));
            }
            _ => {}
        }
    }
    Ok(Exchange { alternate: text(ALTERNATE_EXCHANGE)?, ..exchange })
}

/// The arguments that decide how an exchange of this type routes.
pub fn routing_arguments(exchange: &Exchange) -> Vec<&'static str> {
    let hashing = [Exchange::HASH_HEADER, Exchange::HASH_ON, Exchange::HASH_PROPERTY];
    let of_type = hashing.into_iter().filter(|_| exchange.routes_by_hash());
    of_type.chain(exchange.is_delayed().then_some(Exchange::DELAYED_TYPE)).chain([ALTERNATE_EXCHANGE]).collect()
}

/// Makes the exchange, or checks that the one that exists is equivalent. Returns whether it is new.
pub async fn declare_exchange(broker: &Broker, exchange: &Exchange) -> Result<bool, Exception> {
    let named = Named::exchange(&exchange.vhost, &exchange.name);
    loop {
        let current = broker.topology().exchange(named.vhost, named.name);
        if let Some(current) = current {
            return check_exchanges_equivalent(exchange, &current).map(|()| false);
        }
        check_not_reserved(named)?;
        if broker.topology().declare_exchange(exchange.clone()).await.map_err(|error| named.define_error(error))? {
            return Ok(true);
        }
    }
}

pub fn check_exchanges_equivalent(received: &Exchange, current: &Exchange) -> Result<(), Exception> {
    let named = Named::exchange(&current.vhost, &current.name);
    check_value(named, "type", Some(&received.type_name().into()), Some(&current.type_name().into()))?;
    check_flag(named, "durable", received.durable, current.durable)?;
    check_flag(named, "auto_delete", received.auto_delete, current.auto_delete)?;
    check_flag(named, "internal", received.internal, current.internal)?;
    let compare = |name| check_value(named, name, received.arguments.get(name), current.arguments.get(name));
    routing_arguments(current).into_iter().try_for_each(compare)
}

/// `false` if there was none.
pub async fn delete_exchange(broker: &Broker, exchange: Named<'_>, if_unused: bool) -> Result<bool, Exception> {
    check_not_default(exchange.name)?;
    if exchange.name.starts_with(RESERVED_PREFIX) {
        return Err(Code::AccessRefused.because(format_args!("deletion of system {exchange} not allowed")));
    }
    broker
        .topology()
        .delete_exchange(exchange.vhost, exchange.name, if_unused)
        .await
        .map_err(|error| exchange.define_error(error))
}

pub fn binding(source: Named<'_>, target: Target, key: &str, arguments: Arguments) -> Result<Binding, Exception> {
    check_not_default(source.name)?;
    if let Target::Exchange(name) = &target {
        check_not_default(name)?;
    }
    // The core puts the source's real kind in place of this one.
    let matching = Matching::Key(ExchangeKind::Direct);
    Ok(Binding { vhost: source.vhost.into(), source: source.name.into(), target, key: key.into(), matching, arguments })
}

/// Checks the arguments of a binding from an exchange of this kind.
pub fn check_binding(binding: &Binding, source: ExchangeKind) -> Result<(), Exception> {
    let is_known = |mode: &&Value| HEADER_MATCHES.iter().any(|known| mode == known);
    match binding.arguments.get("x-match").filter(|mode| source == ExchangeKind::Headers && !is_known(mode)) {
        Some(mode) => Err(Code::PreconditionFailed
            .because(format_args!("Invalid x-match field value {mode}; expected all, any, all-with-x, or any-with-x"))),
        None => Ok(()),
    }
}

pub async fn bind(broker: &Broker, binding: &Binding) -> Result<(), Exception> {
    let source = Named::exchange(&binding.vhost, &binding.source);
    let kind = broker.topology().exchange(source.vhost, source.name).map(|exchange| exchange.kind);
    check_binding(binding, kind.ok_or_else(|| source.not_found())?)?;
    broker.topology().bind(binding.clone()).await.map_err(|error| source.define_error(error))
}

/// `false` if there was no such binding.
pub async fn unbind(broker: &Broker, binding: &Binding) -> Result<bool, Exception> {
    let source = Named::exchange(&binding.vhost, &binding.source);
    broker.topology().unbind(binding.clone()).await.map_err(|error| source.define_error(error))
}
