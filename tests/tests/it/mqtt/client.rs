//! [`Mqtt`]: an MQTT 5 client that does nothing unasked.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use rumqttc::v5::mqttbytes::v5::*;
use rumqttc::v5::mqttbytes::{QoS, qos};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use triq_tests::{Endpoints, in_time};

pub(crate) const PUBACK: u8 = 0x40;
pub(crate) const PUBREC: u8 = 0x50;
pub(crate) const PUBREL: u8 = 0x62;
pub(crate) const PUBCOMP: u8 = 0x70;

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Stream for S {}

/// What a CONNECT says.
#[derive(Clone)]
pub(crate) struct Hello {
    pub connect: Connect,
    pub will: Option<LastWill>,
    pub login: Option<Login>,
}

pub(crate) fn clean(client_id: &str) -> Hello {
    let properties = Some(ConnectProperties::new());
    let connect = Connect { keep_alive: 0, client_id: client_id.into(), clean_start: true, properties };
    Hello { connect, will: None, login: None }
}

/// Resumes its session, which lasts an hour.
pub(crate) fn persistent(client_id: &str) -> Hello {
    let mut hello = clean(client_id).with(|asked| asked.session_expiry_interval = Some(3600));
    hello.connect.clean_start = false;
    hello
}

impl Hello {
    pub(crate) fn with(mut self, edit: impl FnOnce(&mut ConnectProperties)) -> Self {
        edit(self.connect.properties.as_mut().unwrap());
        self
    }

    pub(crate) fn window(self, size: u16) -> Self {
        self.with(|asked| asked.receive_maximum = Some(size))
    }

    pub(crate) fn will(self, topic: &str, body: &str, delay_s: u32) -> Self {
        let properties = LastWillProperties {
            delay_interval: Some(delay_s),
            payload_format_indicator: None,
            message_expiry_interval: None,
            content_type: None,
            response_topic: None,
            correlation_data: None,
            user_properties: Vec::new(),
        };
        Self { will: Some(LastWill::new(topic, body, QoS::AtLeastOnce, false, Some(properties))), ..self }
    }

    pub(crate) fn login(self, username: &str, password: &str) -> Self {
        Self { login: Some(Login::new(username, password)), ..self }
    }

    pub(crate) async fn to(self, node: &Endpoints) -> Mqtt {
        self.over(Mqtt::dial(node).await).await
    }

    pub(crate) async fn over(self, client: Mqtt) -> Mqtt {
        self.try_over(client).await.unwrap()
    }

    pub(crate) async fn try_over(self, mut client: Mqtt) -> Result<Mqtt, ConnectReturnCode> {
        client.send(Packet::Connect(self.connect, self.will, self.login)).await;
        let Ok(Packet::ConnAck(granted)) = Packet::read(&mut client.frame().await.expect("a CONNACK"), None) else {
            panic!("not a CONNACK")
        };
        (client.resumed, client.granted) = (granted.session_present, granted.properties);
        if granted.code == ConnectReturnCode::Success { Ok(client) } else { Err(granted.code) }
    }
}

pub(crate) fn message(topic: &str, body: impl AsRef<[u8]>, level: u8) -> Publish {
    Publish::new(topic, qos(level).unwrap(), Bytes::copy_from_slice(body.as_ref()), None)
}

pub(crate) fn retained(topic: &str, body: &str) -> Publish {
    Publish { retain: true, ..message(topic, body, 1) }
}

pub(crate) fn filter(text: &str, level: u8) -> Filter {
    Filter::new(text, qos(level).unwrap())
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub(crate) struct Mqtt {
    stream: Box<dyn Stream>,
    input: BytesMut,
    /// What came while it waited for something else.
    inbox: VecDeque<Publish>,
    last_id: u16,
    pub resumed: bool,
    pub granted: Option<ConnAckProperties>,
}

impl Mqtt {
    pub(crate) fn new(stream: impl Stream + 'static) -> Self {
        let (input, inbox) = Default::default();
        Self { stream: Box::new(stream), input, inbox, last_id: 0, resumed: false, granted: None }
    }

    /// Without a CONNECT.
    pub(crate) async fn dial(node: &Endpoints) -> Self {
        let stream = TcpStream::connect(node.mqtt).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self::new(stream)
    }

    pub(crate) async fn connect(node: &Endpoints) -> Self {
        clean("").to(node).await
    }

    pub(crate) async fn write(&mut self, bytes: &[u8]) {
        in_time(self.stream.write_all(bytes)).await.unwrap();
    }

    pub(crate) async fn send(&mut self, packet: Packet) {
        let mut bytes = BytesMut::new();
        packet.write(&mut bytes, None).unwrap();
        self.write(&bytes).await;
    }

    /// The next whole packet, or `None` once the connection has closed.
    pub(crate) async fn frame(&mut self) -> Option<BytesMut> {
        loop {
            if let Ok(header) = check(self.input.iter(), None) {
                return Some(self.input.split_to(header.frame_length()));
            }
            self.input.reserve(64 << 10);
            in_time(self.stream.read_buf(&mut self.input)).await.ok().filter(|bytes| *bytes > 0)?;
        }
    }

    /// The next packet that is not a PUBLISH, if it is short: its first byte, and what follows its length.
    pub(crate) async fn reply(&mut self) -> (u8, Vec<u8>) {
        loop {
            let mut frame = self.frame().await.expect("a reply");
            match Packet::read(&mut frame.clone(), None) {
                Ok(Packet::Publish(publish)) => self.inbox.push_back(publish),
                _ => return (frame[0], frame.split_off(2).into()),
            }
        }
    }

    /// The reason code of the next reply, which must be this acknowledgement.
    pub(crate) async fn expect(&mut self, kind: u8, packet_id: u16) -> u8 {
        let (first_byte, body) = self.reply().await;
        assert_eq!((first_byte, &body[..2]), (kind, &packet_id.to_be_bytes()[..]), "{}", text(&body));
        body.get(2).copied().unwrap_or(0)
    }

    pub(crate) async fn answer(&mut self, kind: u8, packet_id: u16, code: u8) {
        let [high, low] = packet_id.to_be_bytes();
        self.write(&[kind, 3, high, low, code]).await;
    }

    fn next_id(&mut self) -> u16 {
        self.last_id += 1;
        self.last_id
    }

    /// Goes through the whole exchange, and returns the reason code.
    pub(crate) async fn publish(&mut self, publish: Publish) -> u8 {
        let (level, pkid) = (publish.qos, self.next_id());
        self.send(Packet::Publish(Publish { pkid, ..publish })).await;
        if level == QoS::AtMostOnce {
            return 0;
        }
        let code = self.expect(if level == QoS::AtLeastOnce { PUBACK } else { PUBREC }, pkid).await;
        if level == QoS::ExactlyOnce && code < 0x80 {
            self.answer(PUBREL, pkid, 0).await;
            assert_eq!(self.expect(PUBCOMP, pkid).await, 0);
        }
        code
    }

    /// Publishes them at QoS 1 in one write, and expects none to be refused.
    pub(crate) async fn send_all(&mut self, topic: &str, bodies: &[impl AsRef<[u8]>]) {
        let (mut bytes, first) = (BytesMut::new(), self.last_id + 1);
        for body in bodies {
            Publish { pkid: self.next_id(), ..message(topic, body, 1) }.write(&mut bytes).unwrap();
        }
        self.write(&bytes).await;
        for pkid in first..=self.last_id {
            assert!(self.expect(PUBACK, pkid).await < 0x80);
        }
    }

    pub(crate) async fn subscribe(&mut self, text: &str, level: u8) -> u8 {
        self.subscribe_with(filter(text, level), None).await
    }

    pub(crate) async fn subscribe_with(&mut self, filter: Filter, id: Option<usize>) -> u8 {
        let properties = id.map(|id| SubscribeProperties { id: Some(id), user_properties: Vec::new() });
        let pkid = self.next_id();
        self.send(Packet::Subscribe(Subscribe { pkid, filters: vec![filter], properties })).await;
        self.last_code(0x90).await
    }

    /// With a `stream-offset`. An error is the whole SUBACK, which has the reason.
    pub(crate) async fn subscribe_from(&mut self, topic: &str, level: u8, offset: &str) -> Result<(), String> {
        let user_properties = vec![("stream-offset".into(), offset.into())];
        let (pkid, properties) = (self.next_id(), Some(SubscribeProperties { id: None, user_properties }));
        self.send(Packet::Subscribe(Subscribe { pkid, filters: vec![filter(topic, level)], properties })).await;
        let (_, body) = self.reply().await;
        if body.last() < Some(&0x80) { Ok(()) } else { Err(text(&body)) }
    }

    pub(crate) async fn unsubscribe(&mut self, text: &str) -> u8 {
        let pkid = self.next_id();
        self.send(Packet::Unsubscribe(Unsubscribe { pkid, ..Unsubscribe::new(text, None) })).await;
        self.last_code(0xB0).await
    }

    async fn last_code(&mut self, kind: u8) -> u8 {
        let (first_byte, body) = self.reply().await;
        assert_eq!(first_byte, kind, "{}", text(&body));
        *body.last().unwrap()
    }

    /// Returns once the broker has acted on all that was sent. It also returns what has come and not been taken.
    pub(crate) async fn ping(&mut self) -> Vec<Publish> {
        self.write(b"\xC0\0").await;
        assert_eq!(self.reply().await.0, 0xD0);
        self.inbox.drain(..).collect()
    }

    pub(crate) async fn is_served(&mut self) -> bool {
        self.stream.write_all(b"\xC0\0").await.is_ok() && self.frame().await.is_some_and(|frame| frame[0] == 0xD0)
    }

    /// Unacknowledged.
    pub(crate) async fn next(&mut self) -> Publish {
        if let Some(publish) = self.inbox.pop_front() {
            return publish;
        }
        match Packet::read(&mut self.frame().await.expect("a message"), None) {
            Ok(Packet::Publish(publish)) => publish,
            other => panic!("not a message: {other:?}"),
        }
    }

    pub(crate) async fn acknowledge(&mut self, publish: &Publish) {
        match publish.qos {
            QoS::AtMostOnce => {}
            QoS::AtLeastOnce => self.answer(PUBACK, publish.pkid, 0).await,
            QoS::ExactlyOnce => {
                self.answer(PUBREC, publish.pkid, 0).await;
                assert_eq!(self.expect(PUBREL, publish.pkid).await, 0);
                self.answer(PUBCOMP, publish.pkid, 0).await;
            }
        }
    }

    /// Acknowledged.
    pub(crate) async fn receive(&mut self) -> Publish {
        let publish = self.next().await;
        self.acknowledge(&publish).await;
        publish
    }

    pub(crate) async fn bodies(&mut self, count: usize) -> Vec<String> {
        let mut bodies = Vec::new();
        for _ in 0..count {
            bodies.push(text(&self.receive().await.payload));
        }
        bodies
    }

    /// The reason code of the DISCONNECT with which the broker closes the connection.
    pub(crate) async fn dismissal(mut self) -> u8 {
        let (first_byte, body) = self.reply().await;
        assert_eq!((first_byte, self.frame().await), (0xE0, None));
        body[0]
    }

    /// Returns once the broker has closed the session.
    pub(crate) async fn disconnect(mut self) {
        self.write(b"\xE0\0").await;
        while self.frame().await.is_some() {}
    }

    /// As a network failure does, and returns once the broker has closed the session.
    pub(crate) async fn vanish(mut self) {
        // It fails if the broker has closed the connection already.
        let _ = self.stream.shutdown().await;
        while self.frame().await.is_some() {}
    }
}
