//! Just enough of a Redis client to load a broker: `MQ` where there is one, and a stream with a group elsewhere.
//!
//! With `--groups`, every broker gets the stream commands.

use std::collections::VecDeque;

use bytes::{Buf, BytesMut};

use super::connection::{Connection, Consumer, Producer};
use super::options::{BenchArguments, Endpoint};
use crate::Failure;

const GROUP: &[u8] = b"bench";
const BLOCK_MS: &[u8] = b"1000";
/// A take gives at most 1,000 messages, so a larger window needs several at once.
const COUNT_MAX: u16 = 1000;

fn bulk(output: &mut BytesMut, word: &[u8]) {
    output.extend_from_slice(format!("${}\r\n", word.len()).as_bytes());
    output.extend_from_slice(word);
    output.extend_from_slice(b"\r\n");
}

/// The start of a command that has `more` further words.
fn command(output: &mut BytesMut, words: &[&[u8]], more: usize) {
    output.extend_from_slice(format!("*{}\r\n", words.len() + more).as_bytes());
    words.iter().for_each(|word| bulk(output, word));
}

enum Token<'a> {
    Array(usize),
    /// A bulk string's contents, and its whole encoding.
    Bulk(&'a [u8], &'a [u8]),
    Error(&'a [u8]),
    Other,
}

/// Takes the next token, if it is all there.
fn token<'a>(input: &mut &'a [u8]) -> Option<Token<'a>> {
    let whole = *input;
    let end = whole.iter().position(|byte| *byte == b'\n').filter(|end| *end >= 2)?;
    let (line, mut rest) = (&whole[1..end - 1], &whole[end + 1..]);
    let number = || line.iter().try_fold(0usize, |n, digit| Some(n * 10 + (*digit as char).to_digit(10)? as usize));
    let token = match (whole[0], matches!(whole[0], b'*' | b'$').then(number).flatten()) {
        (b'*', Some(length)) => Token::Array(length),
        (b'$', Some(length)) => {
            let content = &rest.get(..length + 2)?[..length];
            rest = &rest[length + 2..];
            Token::Bulk(content, &whole[..whole.len() - rest.len()])
        }
        (b'-', _) => Token::Error(line),
        _ => Token::Other,
    };
    *input = rest;
    Some(token)
}

fn said(error: &[u8]) -> Failure {
    format!("the broker said: {}", error.escape_ascii()).into()
}

/// For a command whose reply is one token. An error reply is the inner error.
async fn call(connection: &mut Connection, words: &[&[u8]]) -> Result<Result<(), Vec<u8>>, Failure> {
    command(&mut connection.output, words, 0);
    let parse = |whole: &[u8]| {
        let mut input = whole;
        let reply =
            token(&mut input).map(|token| if let Token::Error(text) = token { Err(text.to_vec()) } else { Ok(()) });
        Ok(reply.map(|reply| (reply, whole.len() - input.len())))
    };
    connection.reply(parse).await
}

/// Also returns whether the broker has `MQ`.
async fn open(endpoint: &Endpoint) -> Result<(Connection, bool), Failure> {
    let mut connection = Connection::open(endpoint).await?;
    if let Some((user, password)) = &endpoint.credentials {
        call(&mut connection, &[b"AUTH", user.as_bytes(), password.as_bytes()]).await?.map_err(|error| said(&error))?;
    }
    let has_mq = call(&mut connection, &[b"MQ", b"DLQLEN", GROUP]).await?.is_ok();
    Ok((connection, has_mq))
}

fn group_name(group: Option<u16>) -> Vec<u8> {
    group.map_or_else(|| GROUP.into(), |number| format!("g{number}").into())
}

pub(super) async fn declare(endpoint: &Endpoint, queues: &[String], groups: Option<u16>) -> Result<(), Failure> {
    let (mut connection, has_mq) = open(endpoint).await?;
    for queue in queues.iter().map(String::as_bytes) {
        for number in 0..groups.unwrap_or(1) {
            let group = group_name(groups.and(Some(number)));
            let words: &[&[u8]] = match has_mq && groups.is_none() {
                true => &[b"MQ", b"CREATE", queue, b"MAXDELIVERY", b"0"],
                false => &[b"XGROUP", b"CREATE", queue, &group, b"0", b"MKSTREAM"],
            };
            call(&mut connection, words)
                .await?
                .or_else(|error| if error.starts_with(b"BUSYGROUP") { Ok(()) } else { Err(said(&error)) })?;
        }
    }
    Ok(())
}

pub(super) async fn delete(endpoint: &Endpoint, queues: &[String]) -> Result<(), Failure> {
    let (mut connection, _) = open(endpoint).await?;
    let words: Vec<&[u8]> = [&b"DEL"[..]].into_iter().chain(queues.iter().map(String::as_bytes)).collect();
    call(&mut connection, &words).await?.map_err(|error| said(&error))
}

pub(super) struct Publisher {
    /// All that comes before the body.
    preamble: BytesMut,
}

impl Publisher {
    pub(super) async fn open(
        endpoint: &Endpoint,
        queue: &str,
        arguments: &BenchArguments,
    ) -> Result<(Connection, Self), Failure> {
        let (connection, has_mq) = open(endpoint).await?;
        let (has_mq, size) = (has_mq && arguments.groups.is_none(), arguments.size);
        let (queue, mut preamble) = (queue.as_bytes(), BytesMut::new());
        let words: [&[u8]; 4] =
            if has_mq { [b"MQ", b"PUSH", queue, b"payload"] } else { [b"XADD", queue, b"*", b"payload"] };
        command(&mut preamble, &words, 1);
        preamble.extend_from_slice(format!("${size}\r\n").as_bytes());
        Ok((connection, Self { preamble }))
    }
}

impl Producer for Publisher {
    fn publish(&mut self, body: &[u8], output: &mut BytesMut) {
        [&self.preamble, body, b"\r\n"].into_iter().for_each(|part| output.extend_from_slice(part));
    }

    fn take_confirmations(&mut self, connection: &mut Connection) -> Result<u64, Failure> {
        let (mut input, mut confirmed) = (&connection.input[..], 0);
        while let Some(reply) = token(&mut input) {
            if let Token::Error(error) = reply {
                return Err(said(error));
            }
            confirmed += 1;
        }
        connection.input.advance(connection.input.len() - input.len());
        Ok(confirmed)
    }
}

#[derive(PartialEq)]
enum Awaited {
    Messages,
    Acknowledgement,
}

pub(super) struct Subscriber {
    take: BytesMut,
    acknowledge: Vec<Vec<u8>>,
    awaited: VecDeque<Awaited>,
    /// For each array that the reply is inside of, how many of its elements are still to come.
    nesting: Vec<usize>,
    /// How deep in a reply an id is. Its fields are one deeper.
    id_depth: usize,
    is_payload: bool,
    ids: (usize, BytesMut),
}

impl Subscriber {
    pub(super) async fn open(
        endpoint: &Endpoint,
        queue: &str,
        group: Option<u16>,
        window: u16,
    ) -> Result<(Connection, Self), Failure> {
        let (mut connection, has_mq) = open(endpoint).await?;
        let (has_mq, group) = (has_mq && group.is_none(), group_name(group));
        let (queue, count, name) =
            (queue.as_bytes(), window.min(COUNT_MAX).to_string(), format!("c{}", fastrand::u32(..)));
        let (count, name) = (count.as_bytes(), name.as_bytes());
        let (words, acknowledge): (&[&[u8]], [&[u8]; 3]) = match has_mq {
            true => (&[b"MQ", b"POP", queue, b"COUNT", count, b"BLOCK", BLOCK_MS], [b"MQ", b"ACK", queue]),
            false => (
                &[b"XREADGROUP", b"GROUP", &group, name, b"COUNT", count, b"BLOCK", BLOCK_MS, b"STREAMS", queue, b">"],
                [b"XACK", queue, &group],
            ),
        };
        let mut take = BytesMut::new();
        command(&mut take, words, 0);
        let awaited: VecDeque<Awaited> = (0..window.div_ceil(COUNT_MAX)).map(|_| Awaited::Messages).collect();
        awaited.iter().for_each(|_| connection.output.extend_from_slice(&take));
        let (acknowledge, id_depth) = (acknowledge.map(<[u8]>::to_vec).into(), if has_mq { 2 } else { 4 });
        Ok((
            connection,
            Self {
                take,
                acknowledge,
                awaited,
                nesting: Vec::new(),
                id_depth,
                is_payload: false,
                ids: Default::default(),
            },
        ))
    }

    fn end_reply(&mut self, output: &mut BytesMut) {
        if self.awaited.pop_front() == Some(Awaited::Messages) {
            if self.ids.0 > 0 {
                command(
                    output,
                    &self.acknowledge.iter().map(Vec::as_slice).collect::<Vec<_>>(),
                    std::mem::take(&mut self.ids.0),
                );
                output.extend_from_slice(&self.ids.1);
                self.ids.1.clear();
                self.awaited.push_back(Awaited::Acknowledgement);
            }
            output.extend_from_slice(&self.take);
            self.awaited.push_back(Awaited::Messages);
        }
    }
}

impl Consumer for Subscriber {
    fn take_messages(&mut self, connection: &mut Connection, received: &mut dyn FnMut(&[u8])) -> Result<(), Failure> {
        let mut input = &connection.input[..];
        while let Some(token) = token(&mut input) {
            let depth = self.nesting.len();
            let is_value = self.nesting.last().is_some_and(|left| left % 2 == 1);
            self.nesting.last_mut().into_iter().for_each(|left| *left -= 1);
            match token {
                Token::Error(error) => return Err(said(error)),
                Token::Array(length) => self.nesting.push(length),
                Token::Bulk(_, encoded) if depth == self.id_depth => {
                    self.ids.0 += 1;
                    self.ids.1.extend_from_slice(encoded);
                }
                Token::Bulk(name, _) if depth > self.id_depth && !is_value => self.is_payload = name == b"payload",
                Token::Bulk(body, _) if depth > self.id_depth && self.is_payload => received(body),
                Token::Bulk(..) | Token::Other => {}
            }
            while self.nesting.pop_if(|left| *left == 0).is_some() {}
            if self.nesting.is_empty() {
                self.end_reply(&mut connection.output);
            }
        }
        connection.input.advance(connection.input.len() - input.len());
        Ok(())
    }

    fn is_settling(&self) -> bool {
        self.awaited.front() == Some(&Awaited::Acknowledgement)
    }
}
