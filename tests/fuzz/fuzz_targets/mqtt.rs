//! MQTT packets of each version, with or without a valid CONNECT before them, and with or without valid lengths.

#![no_main]

use triq_core::Protocol;
use triq_fuzz::{MQTT_5_CONNECT, parts, piece_bytes, serve};

const CONNECTS: [&[u8]; 8] = [
    b"",
    b"",
    b"\x10\x0F\0\x06MQIsdp\x03\x02\0\0\0\x01c",
    b"\x10\x0D\0\x04MQTT\x04\x02\0\0\0\x01c",
    // These two have sessions that are stored.
    b"\x10\x0D\0\x04MQTT\x04\0\0\0\0\x01c",
    b"\x10\x13\0\x04MQTT\x05\0\0\0\x05\x11\0\0\0\x09\0\x01c",
    MQTT_5_CONNECT,
    MQTT_5_CONNECT,
];

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, data)) = data.split_first() else { return };
    let mut input = CONNECTS[usize::from(choice & 7)].to_vec();
    if choice & 8 == 0 {
        input.extend(data);
    } else {
        for (first_byte, body) in parts(data) {
            let length = body.len() as u8;
            let header: &[u8] = if length < 128 { &[first_byte, length] } else { &[first_byte, length, 1] };
            input.extend([header, body].concat());
        }
    }
    serve(Protocol::Mqtt, &input, piece_bytes(choice));
});
