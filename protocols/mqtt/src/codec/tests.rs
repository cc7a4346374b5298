//! The inputs on which other decoders go wrong, and properties of the whole codec.

use bytes::BytesMut;
use proptest::prelude::*;

use super::encode::{self, Encoder};
use super::*;

fn decode(version: Version, bytes: &[u8]) -> Result<Packet<'_>, Fault> {
    let frame = frame(bytes, usize::MAX)?.expect("a whole frame");
    assert_eq!(frame.bytes, bytes.len());
    frame.packet(version)
}

fn packet(first_byte: u8, body: &[u8]) -> Vec<u8> {
    [&[first_byte, body.len() as u8], body].concat()
}

#[test]
fn a_disconnect_may_stop_after_any_field() {
    let left = |code, session_expiry_s| Ok(Packet::Disconnect { code: Code(code), session_expiry_s });
    assert_eq!(decode(Version::V5, b"\xE0\x00"), left(0, None));
    assert_eq!(decode(Version::V5, b"\xE0\x01\x04"), left(4, None));
    assert_eq!(decode(Version::V5, b"\xE0\x07\x00\x05\x11\0\0\0\x09"), left(0, Some(9)));
}

#[test]
fn a_password_may_be_binary_and_mqtt_3_1_is_known() {
    let bytes = packet(0x10, b"\0\x06MQIsdp\x03\xC2\0\x3C\0\x01c\0\x01u\0\x02\xFF\0");
    assert_eq!(connect_version(&bytes), Ok(Some(Version::V31)));
    let Ok(Packet::Connect(connect)) = decode(Version::V31, &bytes) else { panic!("not a CONNECT") };
    assert_eq!((connect.client_id, connect.username, connect.password), ("c", Some("u"), Some(&b"\xFF\0"[..])));
}

#[test]
fn a_message_expiry_of_zero_is_valid() {
    let bytes = packet(0x30, b"\0\x01t\x05\x02\0\0\0\0body");
    let Ok(Packet::Publish(publish)) = decode(Version::V5, &bytes) else { panic!("not a PUBLISH") };
    assert_eq!((publish.properties.unwrap().message_expiry_s, publish.payload), (Some(0), &b"body"[..]));
}

#[test]
fn each_violation_has_its_reason_code() {
    let (malformed, protocol) = (Code::MALFORMED, Code::PROTOCOL_ERROR);
    let cases: &[(&str, u8, &[u8], Code)] = &[
        ("a property twice", 0x30, b"\0\x01t\x04\x01\x01\x01\x01", protocol),
        ("a property past its block", 0x30, b"\0\x01t\x02\x02\0\0\0\x01", malformed),
        ("a block past the packet", 0x30, b"\0\x01t\x09\x01\x01", malformed),
        ("a property of another packet", 0x30, b"\0\x01t\x03\x21\0\x01", malformed),
        ("a subscription identifier from a client", 0x30, b"\0\x01t\x02\x0B\x01", protocol),
        ("a wildcard in a response topic", 0x30, b"\0\x01t\x04\x08\0\x01#", protocol),
        ("NUL in a topic", 0x30, b"\0\x02t\0\0", malformed),
        ("a surrogate in a topic", 0x30, b"\0\x03\xED\xA0\x80\0", malformed),
        ("a wildcard in a topic", 0x30, b"\0\x01#\0", Code::TOPIC_INVALID),
        ("no topic and no alias", 0x30, b"\0\0\0", protocol),
        ("QoS 3", 0x36, b"\0\x01t\0\x01\0", malformed),
        ("DUP at QoS 0", 0x38, b"\0\x01t\0", malformed),
        ("packet identifier 0", 0x32, b"\0\x01t\0\0\0", protocol),
        ("reserved flags", 0x80, b"\0\x01\0\0\x01t\0", malformed),
        ("reserved options", 0x82, b"\0\x01\0\0\x01t\x40", malformed),
        ("Retain Handling 3", 0x82, b"\0\x01\0\0\x01t\x30", protocol),
        ("No Local on a shared subscription", 0x82, b"\0\x01\0\0\x0A$share/g/t\x04", protocol),
        ("subscription identifier 0", 0x82, b"\0\x01\x02\x0B\0\0\x01t\0", protocol),
        ("no filter", 0xA2, b"\0\x01\0", protocol),
        ("bytes after the end", 0xC0, b"\0", malformed),
        ("a server's packet", 0x20, b"\0\0\0", protocol),
        ("AUTH", 0xF0, b"", protocol),
        ("the reserved connect flag", 0x10, b"\0\x04MQTT\x05\x03\0\0\0\0\0", malformed),
        ("Receive Maximum 0", 0x10, b"\0\x04MQTT\x05\x02\0\0\x03\x21\0\0\0\0", protocol),
    ];
    for (what, first_byte, body, code) in cases {
        assert_eq!(decode(Version::V5, &packet(*first_byte, body)).map_err(|fault| fault.code), Err(*code), "{what}");
    }
}

#[test]
fn an_oversized_packet_fails_on_its_header() {
    assert_eq!(frame(b"\x30\xFF\xFF\xFF\x7F", 1 << 20).unwrap_err().code, Code::PACKET_TOO_LARGE);
    assert_eq!(frame(b"\x30\xFF\xFF\xFF\xFF", usize::MAX).unwrap_err().code, Code::MALFORMED);
}

#[test]
fn a_reason_string_gives_way_to_the_clients_size_limit() {
    let (mut out, encoder) = (BytesMut::new(), Encoder { packet_bytes_max: 8, ..Encoder::new(Version::V5) });
    encoder.disconnect(&mut out, Fault::protocol("a long explanation"));
    assert_eq!(&out[..], b"\xE0\x02\x82\x00");
}

proptest! {
    #[test]
    fn a_publish_survives_the_round_trip_however_it_is_split(
        topic in "[^+#\0]{1,40}",
        user in prop::collection::vec(("[^\0]{0,9}", "[^\0]{0,9}"), 0..4),
        payload in prop::collection::vec(any::<u8>(), 0..300),
        (qos, retain, packet_id) in (0..3u8, any::<bool>(), 1..=u16::MAX),
        version in prop::sample::select(&[Version::V31, Version::V311, Version::V5][..]),
    ) {
        let (mut properties, mut out) = (PropertyWriter::default(), BytesMut::new());
        user.iter().for_each(|(name, value)| properties.user(name.as_bytes(), value.as_bytes()));
        let (topic, payload) = (topic.as_str(), payload.as_slice());
        let sent = encode::Publish { topic: topic.as_bytes(), qos, retain, duplicate: false, packet_id, properties: &properties, payload };
        Encoder::new(version).publish(&mut out, &sent).unwrap();

        for split in 0..out.len() {
            prop_assert_eq!(frame(&out[..split], usize::MAX), Ok(None));
        }
        let user: Vec<(&str, &str)> = user.iter().map(|(name, value)| (&**name, &**value)).collect();
        let properties = (version == Version::V5 && !user.is_empty()).then(|| Box::new(Properties { user, ..Properties::default() }));
        let expected = Publish { topic, qos, retain, packet_id: if qos == 0 { 0 } else { packet_id }, properties, payload };
        prop_assert_eq!(decode(version, &out), Ok(Packet::Publish(expected)));
    }

    #[test]
    fn a_damaged_packet_is_read_or_refused_without_a_panic(
        sample in prop::sample::select(vec![
            &b"\x10\x23\0\x04MQTT\x05\xEE\0\x3C\x03\x21\0\x05\0\x01c\x02\x01\x01\0\x01w\0\x01p\0\x01u\0\x02pw\0\0"[..],
            b"\x34\x15\0\x01t\0\x07\x0E\x26\0\x01a\0\x01b\x23\0\x01\x08\0\x01rx",
            b"\x82\x0E\0\x01\x03\x0B\x81\x01\0\x01t\x2E\0\x01#\x01",
            b"\x40\x08\0\x01\x80\x04\x1F\0\x01x",
        ]),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        let mut bytes = sample.to_vec();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        for split in 0..=bytes.len() {
            let _ = connect_version(&bytes[..split]);
        }
        if let Ok(Some(frame)) = frame(&bytes, usize::MAX) {
            prop_assert!(frame.bytes <= bytes.len());
            for version in [Version::V31, Version::V311, Version::V5] {
                let _ = frame.packet(version);
            }
        }
    }
}
