//! Just enough of an AMQP 0-9-1 client to load a broker, on channel 1.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, BytesMut};

use super::connection::{Connection, Consumer, Producer};
use super::options::{BenchArguments, Endpoint};
use crate::Failure;

const METHOD: u8 = 1;
const HEADER: u8 = 2;
const BODY: u8 = 3;
const FRAME_END: u8 = 0xCE;
const FRAME_BYTES: usize = 131_072;
const NO_ARGUMENTS: [u8; 4] = [0; 4];

type Method = (u16, u16);
const CONNECTION_CLOSE: Method = (10, 50);
const CHANNEL_CLOSE: Method = (20, 40);
const DELIVER: Method = (60, 60);
const ACK: Method = (60, 80);
const NACK: Method = (60, 120);

fn frame(output: &mut BytesMut, kind: u8, channel: u16, parts: &[&[u8]]) {
    output.put_u8(kind);
    output.put_u16(channel);
    output.put_u32(parts.iter().map(|part| part.len() as u32).sum());
    parts.iter().for_each(|part| output.extend_from_slice(part));
    output.put_u8(FRAME_END);
}

fn method(output: &mut BytesMut, (class, method): Method, arguments: &[&[u8]]) {
    frame(output, METHOD, u16::from(class != 10), &[&class.to_be_bytes(), &method.to_be_bytes(), &arguments.concat()]);
}

fn short(text: &str) -> Vec<u8> {
    [&[text.len() as u8], text.as_bytes()].concat()
}

fn long(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn field(name: &str, value: &str) -> Vec<u8> {
    match value.parse::<i64>() {
        Ok(number) => [&short(name)[..], b"l", &number.to_be_bytes()].concat(),
        Err(_) => [short(name), vec![b'S'], long(value.as_bytes())].concat(),
    }
}

/// The kind and payload of the first frame, and its whole length.
fn parse_frame(input: &[u8]) -> Option<(u8, &[u8], usize)> {
    let size = u32::from_be_bytes(*input.get(3..)?.first_chunk()?) as usize;
    Some((input[0], &input.get(7..8 + size)?[..size], 8 + size))
}

fn parse_method(mut payload: &[u8]) -> Result<(Method, &[u8]), Failure> {
    let method = (payload.try_get_u16()?, payload.try_get_u16()?);
    if method == CONNECTION_CLOSE || method == CHANNEL_CLOSE {
        let text = payload.get(3..).and_then(|text| text.get(..usize::from(payload[2]))).unwrap_or_default();
        return Err(format!("the broker said: {}", text.escape_ascii()).into());
    }
    Ok((method, payload))
}

async fn next_method(connection: &mut Connection) -> Result<(), Failure> {
    connection
        .reply(|input| {
            parse_frame(input).map(|(_, payload, length)| parse_method(payload).map(|_| ((), length))).transpose()
        })
        .await
}

async fn call(connection: &mut Connection, name: Method, arguments: &[&[u8]]) -> Result<(), Failure> {
    method(&mut connection.output, name, arguments);
    next_method(connection).await
}

pub(super) async fn open(endpoint: &Endpoint) -> Result<Connection, Failure> {
    let mut connection = Connection::open(endpoint).await?;
    connection.output.extend_from_slice(b"AMQP\0\0\x09\x01");
    next_method(&mut connection).await?;
    let (user, password) = endpoint.credentials.clone().unwrap_or(("guest".into(), "guest".into()));
    let response = long(format!("\0{user}\0{password}").as_bytes());
    call(&mut connection, (10, 11), &[&NO_ARGUMENTS, &short("PLAIN"), &response, &short("en_US")]).await?;
    method(&mut connection.output, (10, 31), &[&1u16.to_be_bytes(), &(FRAME_BYTES as u32).to_be_bytes(), &[0, 0]]);
    call(&mut connection, (10, 40), &[&short("/"), &[0, 0]]).await?;
    call(&mut connection, (20, 10), &[&[0]]).await?;
    Ok(connection)
}

pub(super) fn group_queue(stream: &str, group: u16) -> String {
    format!("{stream}::g{group}")
}

pub(super) async fn declare(endpoint: &Endpoint, queues: &[String], arguments: &BenchArguments) -> Result<(), Failure> {
    const DURABLE: u8 = 2;
    let mut connection = open(endpoint).await?;
    let kind = if arguments.uses_streams() { Some("stream") } else { arguments.queue_type.as_deref() };
    let mut table = kind.map_or_else(Vec::new, |kind| field("x-queue-type", kind));
    table.extend(arguments.argument.iter().flat_map(|it| field(&it.name, &it.value)));
    for queue in queues {
        call(&mut connection, (50, 10), &[&[0, 0], &short(queue), &[DURABLE], &long(&table)]).await?;
        for group in 0..arguments.groups.unwrap_or(0) {
            let (name, start) = (short(&group_queue(queue, group)), long(&field("x-stream-offset", "first")));
            call(&mut connection, (50, 10), &[&[0, 0], &name, &[DURABLE], &start]).await?;
        }
    }
    Ok(())
}

pub(super) async fn delete(endpoint: &Endpoint, queues: &[String]) -> Result<(), Failure> {
    let mut connection = open(endpoint).await?;
    for queue in queues {
        call(&mut connection, (50, 40), &[&[0, 0], &short(queue), &[0]]).await?;
    }
    Ok(())
}

/// Declares an exclusive queue, binds it and deletes it, and waits for each answer.
pub(super) async fn use_briefly(connection: &mut Connection, queue: &str) -> Result<(), Failure> {
    const EXCLUSIVE: u8 = 4;
    let queue = short(queue);
    call(connection, (50, 10), &[&[0, 0], &queue, &[EXCLUSIVE], &NO_ARGUMENTS]).await?;
    call(connection, (50, 20), &[&[0, 0], &queue, &short("amq.direct"), &queue, &[0], &NO_ARGUMENTS]).await?;
    call(connection, (50, 40), &[&[0, 0], &queue, &[0]]).await
}

/// A number in the properties that differs from one message to the next. It has a fixed width, so that it can be
/// written into frames that are built once.
struct Varying {
    place: usize,
    next: u64,
    values: u64,
}

impl Varying {
    const BLANK: &str = "0000000000000000";

    fn write_next(&mut self, frames: &mut [u8]) {
        for (digit, at) in frames[self.place..][..Self::BLANK.len()].iter_mut().rev().zip(0..) {
            *digit = b"0123456789abcdef"[(self.next >> (4 * at)) as usize & 15];
        }
        self.next = (self.next + 1) % self.values;
    }
}

/// The method and header frames of a message.
fn preamble(queue: &str, arguments: &BenchArguments) -> (BytesMut, Vec<Varying>) {
    const HEADERS: u16 = 0x2000;
    const DELIVERY_MODE: u16 = 0x1000;
    const MESSAGE_ID: u16 = 0x0080;
    const PERSISTENT: u8 = 2;
    let mut headers: Vec<u8> = arguments.header.iter().flat_map(|it| field(&it.name, &it.value)).collect();
    if arguments.keys.is_some() {
        headers.extend([short("key"), vec![b'S'], long(Varying::BLANK.as_bytes())].concat());
    }
    let (mut flags, mut properties, mut ends) = (DELIVERY_MODE, Vec::new(), Vec::new());
    if !headers.is_empty() {
        flags |= HEADERS;
        properties.extend(long(&headers));
        ends.extend(arguments.keys.map(|keys| (properties.len(), 0, keys)));
    }
    properties.push(PERSISTENT);
    if arguments.message_ids {
        flags |= MESSAGE_ID;
        properties.extend(short(Varying::BLANK));
        // A random start keeps producers and runs from repeating each other's ids.
        ends.push((properties.len(), fastrand::u64(..u64::MAX), u64::MAX));
    }
    let (mut frames, size) = (BytesMut::new(), u64::from(arguments.size).to_be_bytes());
    method(&mut frames, (60, 40), &[&[0, 0], &short(""), &short(queue), &[0]]);
    frame(&mut frames, HEADER, 1, &[&[0, 60, 0, 0], &size, &flags.to_be_bytes(), &properties]);
    let start = frames.len() - 1 - properties.len();
    let varying = |(end, next, values)| Varying { place: start + end - Varying::BLANK.len(), next, values };
    (frames, ends.into_iter().map(varying).collect())
}

pub(super) struct Publisher {
    preamble: BytesMut,
    varying: Vec<Varying>,
    /// All up to this tag are confirmed, and so are these after it.
    confirmed_through: u64,
    confirmed_early: BTreeSet<u64>,
}

impl Publisher {
    pub(super) async fn open(
        endpoint: &Endpoint,
        queue: &str,
        arguments: &BenchArguments,
    ) -> Result<(Connection, Self), Failure> {
        let mut connection = open(endpoint).await?;
        call(&mut connection, (85, 10), &[&[0]]).await?;
        let (preamble, varying) = preamble(queue, arguments);
        Ok((connection, Self { preamble, varying, confirmed_through: 0, confirmed_early: BTreeSet::new() }))
    }

    fn confirmed(&self) -> u64 {
        self.confirmed_through + self.confirmed_early.len() as u64
    }
}

impl Producer for Publisher {
    fn publish(&mut self, body: &[u8], output: &mut BytesMut) {
        self.varying.iter_mut().for_each(|number| number.write_next(&mut self.preamble));
        output.extend_from_slice(&self.preamble);
        body.chunks(FRAME_BYTES - 8).for_each(|chunk| frame(output, BODY, 1, &[chunk]));
    }

    fn take_confirmations(&mut self, connection: &mut Connection) -> Result<u64, Failure> {
        let before = self.confirmed();
        while let Some((kind, payload, length)) = parse_frame(&connection.input) {
            match (kind == METHOD).then(|| parse_method(payload)).transpose()? {
                Some((ACK, mut arguments)) => {
                    let (tag, multiple) = (arguments.try_get_u64()?, arguments.try_get_u8()? & 1 == 1);
                    if multiple || tag == self.confirmed_through + 1 {
                        self.confirmed_through = self.confirmed_through.max(tag);
                    } else {
                        self.confirmed_early.insert(tag);
                    }
                    while let Some(&first) =
                        self.confirmed_early.first().filter(|first| **first <= self.confirmed_through + 1)
                    {
                        self.confirmed_early.pop_first();
                        self.confirmed_through = self.confirmed_through.max(first);
                    }
                }
                Some((NACK, _)) => return Err("the broker refused a message".into()),
                _ => {}
            }
            connection.input.advance(length);
        }
        Ok(self.confirmed() - before)
    }
}

#[derive(Default)]
pub(super) struct Subscriber {
    tag: u64,
    size: usize,
    /// Only used for a body of several frames.
    body: Vec<u8>,
}

impl Subscriber {
    pub(super) async fn open(
        endpoint: &Endpoint,
        queue: &str,
        arguments: &BenchArguments,
    ) -> Result<(Connection, Self), Failure> {
        let mut connection = open(endpoint).await?;
        call(&mut connection, (60, 10), &[&[0; 4], &arguments.window.to_be_bytes(), &[0]]).await?;
        let reads_stream = arguments.uses_streams() && arguments.groups.is_none();
        let start = long(&if reads_stream { field("x-stream-offset", "first") } else { Vec::new() });
        call(&mut connection, (60, 20), &[&[0, 0], &short(queue), &short("b"), &[0], &start]).await?;
        Ok((connection, Self::default()))
    }
}

impl Consumer for Subscriber {
    fn take_messages(&mut self, connection: &mut Connection, received: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
        let (mut input, mut whole) = (&connection.input[..], None);
        while let Some((kind, payload, length)) = parse_frame(input) {
            match kind {
                METHOD => {
                    if let (DELIVER, arguments) = parse_method(payload)? {
                        self.tag = arguments.get(2..).unwrap_or_default().try_get_u64()?;
                    }
                }
                HEADER => self.size = payload.get(4..).unwrap_or_default().try_get_u64()? as usize,
                BODY if payload.len() == self.size => {
                    received(payload);
                    whole = Some(self.tag);
                }
                BODY => {
                    self.body.extend_from_slice(payload);
                    if self.body.len() >= self.size {
                        received(&std::mem::take(&mut self.body));
                        whole = Some(self.tag);
                    }
                }
                _ => {}
            }
            input = &input[length..];
        }
        connection.input.advance(connection.input.len() - input.len());
        const MULTIPLE: u8 = 1;
        whole.into_iter().for_each(|tag| method(&mut connection.output, ACK, &[&tag.to_be_bytes(), &[MULTIPLE]]));
        Ok(())
    }
}
