//! Reading methods. Those sent once for each message are read in place; the rest go through `amq-protocol`.

use amq_protocol::frame::WriteContext;
use amq_protocol::protocol::{AMQPClass, parse_class};
use amq_protocol::types::FieldTable;
use amq_protocol::types::generation::gen_field_table;
use triq_amqp_model::arguments::Arguments;
use triq_amqp_model::encoding::{Malformed, Reader};
use triq_amqp_model::{Code, Exception, Named, streams, table};
use triq_core::Settlement;

use crate::frame::Frame;

/// A class, and a method in it.
pub(crate) type MethodId = (u16, u16);

pub(crate) const BASIC: u16 = 60;
pub(crate) const CONNECTION_CLOSE: MethodId = (10, 50);
pub(crate) const CONNECTION_CLOSE_OK: MethodId = (10, 51);
pub(crate) const CHANNEL_OPEN: MethodId = (20, 10);
pub(crate) const CHANNEL_CLOSE: MethodId = (20, 40);
pub(crate) const CHANNEL_CLOSE_OK: MethodId = (20, 41);
pub(crate) const QUEUE_DECLARE_OK: MethodId = (50, 11);
pub(crate) const QOS: MethodId = (BASIC, 10);
pub(crate) const CONSUME_OK: MethodId = (BASIC, 21);
pub(crate) const CANCEL: MethodId = (BASIC, 30);
pub(crate) const CANCEL_OK: MethodId = (BASIC, 31);
pub(crate) const PUBLISH: MethodId = (BASIC, 40);
pub(crate) const RETURN: MethodId = (BASIC, 50);
pub(crate) const DELIVER: MethodId = (BASIC, 60);
pub(crate) const GET: MethodId = (BASIC, 70);
pub(crate) const GET_OK: MethodId = (BASIC, 71);
pub(crate) const ACK: MethodId = (BASIC, 80);
pub(crate) const REJECT: MethodId = (BASIC, 90);
pub(crate) const NACK: MethodId = (BASIC, 120);

fn fields<'a>(method: &Frame<'a>) -> Reader<'a> {
    Reader(method.payload.get(4..).unwrap_or_default())
}

#[derive(Clone, Copy)]
pub(crate) struct Publish<'a> {
    pub exchange: &'a str,
    pub key: &'a [u8],
    pub mandatory: bool,
}

impl<'a> Publish<'a> {
    pub(crate) fn read(method: &Frame<'a>, vhost: &str) -> Result<Self, Exception> {
        let mut reader = fields(method);
        let (_ticket, exchange, key, flags) =
            (reader.u16()?, reader.short_string()?, reader.short_string()?, reader.u8()?);
        reader.end()?;
        if flags & 2 != 0 {
            return Err(Code::NotImplemented.because("immediate=true"));
        }
        let no_exchange = |_| Named::exchange(vhost, &String::from_utf8_lossy(exchange)).not_found();
        Ok(Self { exchange: str::from_utf8(exchange).map_err(no_exchange)?, key, mandatory: flags & 1 != 0 })
    }
}

/// `basic.ack`, `basic.nack` or `basic.reject`.
#[derive(Clone, Copy)]
pub(crate) struct Settle {
    pub tag: u64,
    pub multiple: bool,
    pub settlement: Settlement,
}

impl Settle {
    pub(crate) fn read(method: &Frame<'_>) -> Result<Self, Malformed> {
        let mut reader = fields(method);
        let (tag, flags) = (reader.u64()?, reader.u8()?);
        reader.end()?;
        let (first, second) = (flags & 1 != 0, flags & 2 != 0);
        let failure = |requeue| if requeue { Settlement::Retry } else { Settlement::Reject };
        let (multiple, settlement) = match method.method_id() {
            ACK => (first, Settlement::Ack),
            NACK => (first, failure(second)),
            _ => (false, failure(first)),
        };
        Ok(Self { tag, multiple, settlement })
    }
}

pub(crate) fn read(method: &Frame<'_>) -> Result<AMQPClass, Exception> {
    // The library skips this field.
    if method.method_id() == QOS
        && let size @ 1.. = fields(method).u32()?
    {
        return Err(Code::NotImplemented.because(format_args!("prefetch_size!=0 ({size})")));
    }
    match parse_class(method.payload) {
        Ok(([], class)) => Ok(class),
        _ => {
            let (class, id) = method.method_id();
            Err(Code::FrameError.because(format_args!("cannot decode method {id} of class {class}")))
        }
    }
}

pub(crate) fn arguments(fields: &FieldTable) -> Result<Arguments, Exception> {
    let written = gen_field_table(fields)(WriteContext::from(Vec::new()));
    let written = written.map_err(|_| Code::SyntaxError.because("a name in the table holds NUL"))?.write;
    let entries = Reader(&written).long_string()?;
    table::check(entries)?;
    let mut arguments: Arguments = table::to_json(entries).into_iter().collect();
    if let Some(time) = table::get(entries, streams::OFFSET).filter(|offset| offset.tag == b'T') {
        arguments.insert(streams::OFFSET.into(), serde_json::json!({ streams::TIMESTAMP: time.to_json() }));
    }
    Ok(arguments)
}
