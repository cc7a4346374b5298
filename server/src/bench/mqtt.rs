//! Just enough of an MQTT 5 client to load a broker.

use bytes::{Buf, BufMut, BytesMut};

use super::connection::{Connection, Consumer, Producer};
use super::options::Endpoint;
use crate::Failure;

const PUBLISH: u8 = 3;
const PUBACK: u8 = 4;
const SUBACK: u8 = 9;
const DISCONNECT: u8 = 14;
const SESSION_EXPIRY: u8 = 0x11;
const RECEIVE_MAXIMUM: u8 = 0x21;
const NO_PROPERTIES: [u8; 1] = [0];

fn packet(output: &mut BytesMut, first: u8, parts: &[&[u8]]) {
    output.put_u8(first);
    let mut length: usize = parts.iter().map(|part| part.len()).sum();
    while length >= 128 {
        output.put_u8(length as u8 | 128);
        length >>= 7;
    }
    output.put_u8(length as u8);
    parts.iter().for_each(|part| output.extend_from_slice(part));
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

/// What a variable-length integer gives the length of, and what follows that.
fn split_counted(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let last = input.iter().take(4).position(|byte| byte & 128 == 0)?;
    let length = input[..=last].iter().rfold(0, |length, byte| length << 7 | usize::from(byte & 127));
    input[last + 1..].split_at_checked(length)
}

/// A packet's first byte and its content, and what follows it.
type Parsed<'a> = (u8, &'a [u8], &'a [u8]);

fn parse_packet(input: &[u8]) -> Result<Option<Parsed<'_>>, Failure> {
    match input.split_first().and_then(|(first, rest)| Some((*first, split_counted(rest)?))) {
        Some((first, (content, _))) if first >> 4 == DISCONNECT => Err(refused("the connection", content.first())),
        found => Ok(found.map(|(first, (content, rest))| (first, content, rest))),
    }
}

fn refused(what: &str, reason: Option<&u8>) -> Failure {
    format!("the broker refused {what} with reason {:#04x}", reason.unwrap_or(&0)).into()
}

async fn next_packet(connection: &mut Connection) -> Result<Vec<u8>, Failure> {
    connection
        .reply(|input| Ok(parse_packet(input)?.map(|(_, content, rest)| (content.to_vec(), input.len() - rest.len()))))
        .await
}

pub(super) struct Session {
    pub id: String,
    pub expiry_s: u32,
    /// Whether it goes on with what the broker has kept under this id.
    pub resumes: bool,
}

impl Session {
    pub(super) fn clean() -> Self {
        Self { id: format!("b{:08x}", fastrand::u32(..)), expiry_s: 0, resumes: false }
    }
}

/// What a CONNACK says.
pub(super) struct Accepted {
    pub has_session: bool,
    receive_maximum: u16,
}

pub(super) async fn open(
    endpoint: &Endpoint,
    session: &Session,
    window: u16,
) -> Result<(Connection, Accepted), Failure> {
    let mut connection = Connection::open(endpoint).await?;
    let sign_in = endpoint.credentials.as_ref().map(|(user, password)| [string(user), string(password)].concat());
    let flags = if sign_in.is_some() { 0xC0 } else { 0 } | u8::from(!session.resumes) << 1;
    let start = [&string("MQTT")[..], &[5, flags, 0, 0, 8, RECEIVE_MAXIMUM], &window.to_be_bytes()].concat();
    let expiry = [&[SESSION_EXPIRY][..], &session.expiry_s.to_be_bytes()].concat();
    packet(&mut connection.output, 0x10, &[&start, &expiry, &string(&session.id), &sign_in.unwrap_or_default()]);
    let connack = next_packet(&mut connection).await?;
    if connack.get(1) != Some(&0) {
        return Err(refused("the connection", connack.get(1)));
    }
    let properties = split_counted(&connack[2..]).map_or(&[][..], |(properties, _)| properties);
    let receive_maximum = receive_maximum(properties).unwrap_or(u16::MAX);
    Ok((connection, Accepted { has_session: connack[0] & 1 == 1, receive_maximum }))
}

/// Waits for the broker to close the connection, so that the port on this side is free again at once.
pub(super) async fn leave(mut connection: Connection) -> Result<(), Failure> {
    packet(&mut connection.output, DISCONNECT << 4, &[]);
    connection.flush().await?;
    while connection.exchange().await.is_ok() {}
    Ok(())
}

fn write_subscribe(output: &mut BytesMut, filter: &str, qos: u8) {
    packet(output, 0x82, &[&[0, 1], &NO_PROPERTIES, &string(filter), &[qos]]);
}

fn check_granted(suback: &[u8], qos: u8) -> Result<(), Failure> {
    if suback.last() == Some(&qos) { Ok(()) } else { Err(refused("the subscription", suback.last())) }
}

pub(super) async fn subscribe(connection: &mut Connection, filter: &str, qos: u8) -> Result<(), Failure> {
    write_subscribe(&mut connection.output, filter, qos);
    check_granted(&next_packet(connection).await?, qos)
}

/// Subscribes, and returns the body of the first message. The UNSUBSCRIBE goes out with whatever is sent next.
pub(super) async fn fetch_retained(connection: &mut Connection, filter: &str) -> Result<Vec<u8>, Failure> {
    write_subscribe(&mut connection.output, filter, 1);
    let (mut is_granted, mut body) = (false, None);
    loop {
        connection.exchange().await?;
        while let Some((first, content, rest)) = parse_packet(&connection.input)? {
            match first >> 4 {
                PUBLISH => body = Some(acknowledge(first, content, &mut connection.output)?.to_vec()),
                SUBACK => is_granted = check_granted(content, 1).map(|()| true)?,
                _ => {}
            }
            connection.input.advance(connection.input.len() - rest.len());
        }
        if let Some(body) = body.take_if(|_| is_granted) {
            packet(&mut connection.output, 0xA2, &[&[0, 2], &NO_PROPERTIES, &string(filter)]);
            return Ok(body);
        }
    }
}

/// Retains a message on each topic, or with an empty body removes what is retained there.
pub(super) async fn retain_all(
    endpoint: &Endpoint,
    topics: impl Iterator<Item = String>,
    body: &[u8],
) -> Result<(), Failure> {
    const WINDOW: u64 = 1000;
    let (mut connection, mut publisher) = Publisher::open(endpoint, &Session::clean(), &[], 1).await?;
    let (mut topics, mut unconfirmed) = (topics.peekable(), 0);
    while unconfirmed > 0 || topics.peek().is_some() {
        for topic in topics.by_ref().take((publisher.window_max().min(WINDOW) - unconfirmed) as usize) {
            let id = publisher.next_id().to_be_bytes();
            packet(&mut connection.output, PUBLISH << 4 | 0b11, &[&string(&topic), &id, &NO_PROPERTIES, body]);
            unconfirmed += 1;
        }
        connection.exchange().await?;
        unconfirmed = unconfirmed.saturating_sub(publisher.take_confirmations(&mut connection)?);
    }
    Ok(())
}

/// Returns a PUBLISH's body.
fn acknowledge<'a>(first: u8, mut content: &'a [u8], output: &mut BytesMut) -> Result<&'a [u8], Failure> {
    let topic = usize::from(content.try_get_u16()?);
    content = content.get(topic..).ok_or("a malformed PUBLISH")?;
    if first & 0b110 != 0 {
        let [high, low] = content.try_get_u16()?.to_be_bytes();
        output.extend_from_slice(&[PUBACK << 4, 2, high, low]);
    }
    Ok(split_counted(content).ok_or("a malformed PUBLISH")?.1)
}

fn receive_maximum(mut properties: &[u8]) -> Option<u16> {
    let counted = |bytes: &[u8]| Some(2 + usize::from(u16::from_be_bytes(*bytes.first_chunk()?)));
    loop {
        // MQTT 5, 3.2.2.3, has the type of each.
        let length = match properties.try_get_u8().ok()? {
            RECEIVE_MAXIMUM => return properties.try_get_u16().ok(),
            0x24 | 0x25 | 0x28..=0x2A => 1,
            0x13 | 0x22 => 2,
            0x11 | 0x27 => 4,
            0x26 => counted(properties).and_then(|name| Some(name + counted(properties.get(name..)?)?))?,
            _ => counted(properties)?,
        };
        properties = properties.get(length..)?;
    }
}

pub(super) struct Publisher {
    /// It publishes to each in turn.
    topics: Vec<Vec<u8>>,
    sent: usize,
    qos: u8,
    last_id: u16,
    window_max: u16,
}

impl Publisher {
    pub(super) async fn open(
        endpoint: &Endpoint,
        session: &Session,
        topics: &[String],
        qos: u8,
    ) -> Result<(Connection, Self), Failure> {
        let (connection, accepted) = open(endpoint, session, 1).await?;
        let topics = topics.iter().map(|topic| string(topic)).collect();
        Ok((connection, Self { topics, sent: 0, qos, last_id: 0, window_max: accepted.receive_maximum }))
    }

    fn next_id(&mut self) -> u16 {
        self.last_id = self.last_id.checked_add(1).unwrap_or(1);
        self.last_id
    }
}

impl Producer for Publisher {
    fn publish(&mut self, body: &[u8], output: &mut BytesMut) {
        let id = &self.next_id().to_be_bytes()[..2 * usize::from(self.qos)];
        let topic = &self.topics[self.sent % self.topics.len()];
        packet(output, PUBLISH << 4 | self.qos << 1, &[topic, id, &NO_PROPERTIES, body]);
        self.sent += 1;
    }

    fn take_confirmations(&mut self, connection: &mut Connection) -> Result<u64, Failure> {
        let (mut input, mut confirmed) = (&connection.input[..], 0);
        while let Some((first, content, rest)) = parse_packet(input)? {
            if first >> 4 == PUBACK && content.get(2).is_some_and(|reason| *reason >= 0x80) {
                return Err(refused("a message", content.get(2)));
            }
            confirmed += u64::from(first >> 4 == PUBACK);
            input = rest;
        }
        connection.input.advance(connection.input.len() - input.len());
        Ok(confirmed)
    }

    fn window_max(&self) -> u64 {
        if self.qos == 0 { u64::MAX } else { self.window_max.into() }
    }
}

pub(super) struct Subscriber;

impl Subscriber {
    pub(super) async fn open(
        endpoint: &Endpoint,
        filter: &str,
        qos: u8,
        window: u16,
    ) -> Result<(Connection, Self), Failure> {
        let (mut connection, _) = open(endpoint, &Session::clean(), window).await?;
        subscribe(&mut connection, filter, qos).await?;
        Ok((connection, Self))
    }
}

impl Consumer for Subscriber {
    fn take_messages(&mut self, connection: &mut Connection, received: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
        let mut input = &connection.input[..];
        while let Some((first, content, rest)) = parse_packet(input)? {
            if first >> 4 == PUBLISH {
                received(acknowledge(first, content, &mut connection.output)?);
            }
            input = rest;
        }
        connection.input.advance(connection.input.len() - input.len());
        Ok(())
    }
}
