//! The methods of the `queue` and `exchange` classes.

use amq_protocol::protocol::{exchange, queue};
use amq_protocol::types::{FieldTable, ShortString};
use bytes::BufMut;
use triq_amqp_model::encoding::put_short_string;
use triq_amqp_model::{Code, DIRECT_REPLY_TO, Exception, arguments, define, is_reply_queue};
use triq_core::{Binding, Declared, DeleteIf, Exchange, QueueError, QueueSpec, Target};

use super::{Channel, generated_name, unexpected_method};
use crate::method::{self, QUEUE_DECLARE_OK};
use crate::state::ConnectionState;

fn count(messages: u64) -> u32 {
    u32::try_from(messages).unwrap_or(u32::MAX)
}

impl Channel {
    /// An empty name stands for the queue that the channel declared last.
    pub(super) fn queue_name<'a>(&'a self, name: &'a str) -> Result<&'a str, Exception> {
        match name {
            "" => self.last_queue.as_deref().ok_or_else(|| Code::NotFound.because("no previously declared queue")),
            name => Ok(name),
        }
    }

    /// Returns the reply, unless it is written already or not wanted.
    pub(super) async fn queue_method(
        &mut self,
        state: &mut ConnectionState,
        method: queue::AMQPMethod,
    ) -> Result<Option<queue::AMQPMethod>, Exception> {
        use queue::AMQPMethod::*;
        let (reply, nowait) = match method {
            Declare(declare) => return self.declare_queue(state, declare).await.map(|()| None),
            Bind(bind) => {
                let binding = self.binding(state, &bind.exchange, &bind.queue, &bind.routing_key, &bind.arguments)?;
                check_exists(state, bind.exchange.as_str())?;
                state.find_queue(self.queue_name(bind.queue.as_str())?)?;
                define::bind(&state.broker, &binding).await?;
                (BindOk(queue::BindOk {}), bind.nowait)
            }
            Unbind(old) => {
                let binding = self.binding(state, &old.exchange, &old.queue, &old.routing_key, &old.arguments)?;
                if present(state.find_queue(self.queue_name(old.queue.as_str())?))?.is_some() {
                    define::unbind(&state.broker, &binding).await?;
                }
                (UnbindOk(queue::UnbindOk {}), false)
            }
            Purge(purge) => {
                let queue = state.find_queue(self.queue_name(purge.queue.as_str())?)?;
                let queue = define::as_queue(&state.broker, queue, "queue.purge")?;
                let purged = state.broker.queues().purge(queue.id).await;
                let purged = purged.map_err(|error| state.queue(&queue.name).queue_error(error))?;
                (PurgeOk(queue::PurgeOk { message_count: count(purged) }), purge.nowait)
            }
            Delete(delete) => {
                let conditions = DeleteIf { unused: delete.if_unused, empty: delete.if_empty };
                let deleted = delete_queue(state, self.queue_name(delete.queue.as_str())?, conditions).await;
                (DeleteOk(queue::DeleteOk { message_count: count(present(deleted)?.unwrap_or(0)) }), delete.nowait)
            }
            _ => return Err(unexpected_method()),
        };
        Ok((!nowait).then_some(reply))
    }

    /// If the queue's name and the key are both empty, the key is the name of the last declared queue.
    fn binding(
        &self,
        state: &ConnectionState,
        exchange: &ShortString,
        queue: &ShortString,
        key: &ShortString,
        arguments: &FieldTable,
    ) -> Result<Binding, Exception> {
        let name = self.queue_name(queue.as_str())?;
        let key = if queue.is_empty() && key.is_empty() { name } else { key.as_str() };
        define::binding(
            state.exchange(exchange.as_str()),
            Target::Queue(name.into()),
            key,
            method::arguments(arguments)?,
        )
    }

    async fn declare_queue(&mut self, state: &mut ConnectionState, declare: queue::Declare) -> Result<(), Exception> {
        let name = match declare.queue.as_str() {
            "" if !declare.passive => generated_name("amq.gen-")?,
            name => self.queue_name(name)?.into(),
        };
        let (messages, consumers) = if name == DIRECT_REPLY_TO || is_reply_queue(&name) {
            // This is how a responder asks whether the requester is still there.
            let is_there = name == DIRECT_REPLY_TO || state.broker.queues().get(state.vhost(), &name).is_some();
            is_there.then_some((0, 1)).ok_or_else(|| state.queue(&name).not_found())?
        } else {
            declare_and_count(state, &name, &declare).await?
        };
        if !declare.nowait {
            state.out.method(self.number, QUEUE_DECLARE_OK, |out| {
                put_short_string(out, name.as_bytes());
                out.put_u32(messages);
                out.put_u32(consumers);
            });
        }
        self.last_queue = Some(name);
        Ok(())
    }
}

fn check_exists(state: &ConnectionState, exchange: &str) -> Result<(), Exception> {
    let exists = state.broker.topology().exchange(state.vhost(), exchange).is_some();
    exists.then_some(()).ok_or_else(|| state.exchange(exchange).not_found())
}

/// Deleting or unbinding what is absent succeeds.
fn present<T>(outcome: Result<T, Exception>) -> Result<Option<T>, Exception> {
    match outcome {
        Err(exception) if exception.code == Code::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

async fn delete_queue(state: &ConnectionState, name: &str, conditions: DeleteIf) -> Result<u64, Exception> {
    let deleted = state.broker.queues().delete(state.find_queue(name)?.id, conditions).await;
    deleted.map_err(|error| state.queue(name).queue_error(error))
}

/// Returns how many messages are ready, and how many consumers there are.
async fn declare_and_count(
    state: &ConnectionState,
    name: &str,
    declare: &queue::Declare,
) -> Result<(u32, u32), Exception> {
    let (broker, named) = (&state.broker, state.queue(name));
    loop {
        let declared = if declare.passive {
            Declared { queue: state.find_queue(name)?, created: false }
        } else {
            let spec = arguments::to_spec(
                named,
                declare.durable,
                declare.auto_delete,
                method::arguments(&declare.arguments)?,
            )?;
            // An exclusive queue cannot outlive its connection, so storing its messages would gain nothing.
            let durable = spec.durable && !declare.exclusive;
            let spec = QueueSpec { durable, exclusive_to: declare.exclusive.then(|| state.client.id()), ..spec };
            if declare.queue.is_empty() {
                broker.queues().declare(named.vhost, name, spec).await.map_err(|error| named.define_error(error))?
            } else {
                define::declare_queue(broker, named, spec).await?
            }
        };
        if declared.created {
            return Ok((0, 0));
        }
        match broker.queues().touch(broker.queues().as_queue(declared.queue).id).await {
            Ok(stats) => return Ok((count(stats.ready.count), stats.consumers)),
            // The queue expired or was deleted just now. Once it is gone, the declaration makes a new one.
            Err(QueueError::Gone) if !declare.passive => tokio::time::sleep(std::time::Duration::from_millis(5)).await,
            Err(error) => return Err(named.queue_error(error)),
        }
    }
}

/// Returns the reply, if one is wanted.
pub(super) async fn exchange_method(
    state: &ConnectionState,
    method: exchange::AMQPMethod,
) -> Result<Option<exchange::AMQPMethod>, Exception> {
    use exchange::AMQPMethod::*;
    let broker = &state.broker;
    let binding = |source: &ShortString, destination: &ShortString, key: &ShortString, arguments| {
        let target = Target::Exchange(destination.to_string());
        define::binding(state.exchange(source.as_str()), target, key.as_str(), method::arguments(arguments)?)
    };
    let (reply, nowait) = match &method {
        Declare(declare) => {
            let named = state.exchange(declare.exchange.as_str());
            if declare.passive {
                define::check_not_default(named.name)?;
                check_exists(state, named.name)?;
            } else {
                let exchange = define::exchange(named, declare.kind.as_str(), method::arguments(&declare.arguments)?)?;
                let (durable, auto_delete, internal) = (declare.durable, declare.auto_delete, declare.internal);
                define::declare_exchange(broker, &Exchange { durable, auto_delete, internal, ..exchange }).await?;
            }
            (DeclareOk(exchange::DeclareOk {}), declare.nowait)
        }
        Delete(delete) => {
            define::delete_exchange(broker, state.exchange(delete.exchange.as_str()), delete.if_unused).await?;
            (DeleteOk(exchange::DeleteOk {}), delete.nowait)
        }
        Bind(new) => {
            define::bind(broker, &binding(&new.source, &new.destination, &new.routing_key, &new.arguments)?).await?;
            (BindOk(exchange::BindOk {}), new.nowait)
        }
        Unbind(old) => {
            define::unbind(broker, &binding(&old.source, &old.destination, &old.routing_key, &old.arguments)?).await?;
            (UnbindOk(exchange::UnbindOk {}), old.nowait)
        }
        _ => return Err(unexpected_method()),
    };
    Ok((!nowait).then_some(reply))
}
