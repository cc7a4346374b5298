//! Consuming a stream, with RabbitMQ's arguments and refusals.

use std::sync::Arc;

use foldhash::HashSet;
use serde_json::Value;
use triq_amqp_model::arguments::Arguments;
use triq_amqp_model::{Code, Exception, Named, streams};
use triq_core::{ConsumeOptions, ConsumerId, Parts, QueueInfo, StreamFilter, StreamStart};

use super::{Channel, precondition_failed};
use crate::state::ConnectionState;

const FILTER: &str = "x-stream-filter";
const MATCH_UNFILTERED: &str = "x-stream-match-unfiltered";
const FILTER_VALUE: &[u8] = b"x-stream-filter-value";

/// Whether a consumer with these arguments reads a log. Otherwise it consumes a queue, which for a queue that has become
/// a stream is its first group.
pub(super) fn reads_log(
    state: &ConnectionState,
    queue: &Arc<QueueInfo>,
    arguments: &Arguments,
) -> Result<bool, Exception> {
    match [streams::OFFSET, FILTER].into_iter().find(|name| arguments.contains_key(*name)) {
        Some(_) if queue.spec.is_stream() => Ok(true),
        Some(argument) => Err(streams::wrong_type(state.queue(&queue.name), &queue.spec, argument)),
        None => Ok(state.broker.queues().as_queue(queue.clone()).spec.is_stream()),
    }
}

/// Unlike RabbitMQ's Bloom filter, it lets nothing else through.
fn filter(stream: Named<'_>, arguments: &Arguments) -> Result<Option<StreamFilter>, Exception> {
    let takes_unmarked = arguments.get(MATCH_UNFILTERED).map_or(Some(false), Value::as_bool);
    let takes_unmarked = takes_unmarked.ok_or_else(|| stream.invalid(MATCH_UNFILTERED, "expected a boolean"))?;
    let Some(wanted) = arguments.get(FILTER) else { return Ok(None) };
    let values = wanted.as_array().map_or(std::slice::from_ref(wanted), Vec::as_slice);
    let values: Option<HashSet<Vec<u8>>> = values.iter().map(|value| Some(value.as_str()?.into())).collect();
    let values = values.ok_or_else(|| stream.invalid(FILTER, "expected text, or an array of texts"))?;
    let is_wanted =
        move |parts: &Parts<'_>| parts.header(FILTER_VALUE).map_or(takes_unmarked, |it| values.contains(it));
    Ok(Some(Box::new(is_wanted)))
}

impl Channel {
    pub(super) async fn read_stream(
        &self,
        state: &mut ConnectionState,
        stream: &QueueInfo,
        arguments: &Arguments,
        no_ack: bool,
        options: ConsumeOptions,
    ) -> Result<ConsumerId, Exception> {
        let named = Named::queue(&stream.vhost, &stream.name);
        // Such a client has asked for a consumer's prefetch, and was given the channel's.
        let is_shared_by_request = !state.negotiated.expects_prefetch_by_channel();
        if self.prefetch == 0 && (is_shared_by_request || self.shared_prefetch == 0) {
            return Err(precondition_failed(format_args!("consumer prefetch count is not set for stream {named}")));
        } else if no_ack {
            let detail = format!("automatic acknowledgement not supported by stream {named}");
            return Err(Code::NotImplemented.because(detail));
        } else if self.shared_prefetch > 0 && is_shared_by_request {
            return Err(Code::NotImplemented.because(format_args!("{named} does not support global qos")));
        }
        let start = arguments.get(streams::OFFSET).map(|offset| streams::start(named, offset, state.broker.now()));
        let (start, filter) = (start.transpose()?.unwrap_or(StreamStart::Next), filter(named, arguments)?);
        state.client.read_stream(stream.id, start, filter, options).await.map_err(|error| named.queue_error(error))
    }
}
