//! AMQP frames on an open channel, above all the content frames: properties, header tables and bodies.

#![no_main]

use triq_core::Protocol;
use triq_fuzz::{amqp_frame, amqp_opening, parts, piece_bytes, serve};

fn publish(key: &[u8], properties: &[u8], body_bytes: u8) -> Vec<u8> {
    let method = [&b"\0\x3C\0\x28\0\0\x09amq.topic"[..], &[key.len() as u8], key, b"\x01"].concat();
    let header = [&b"\0\x3C\0\0\0\0\0\0\0\0\0"[..], &[body_bytes], properties].concat();
    [amqp_frame(1, 1, &method), amqp_frame(2, 1, &header)].concat()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, data)) = data.split_first() else { return };
    let mut input = if choice & 15 == 0 { Vec::new() } else { amqp_opening() };
    for (selector, bytes) in parts(data) {
        let as_table = || [&b"\x20\0\0\0\0"[..], &[bytes.len() as u8], bytes].concat();
        input.extend(match selector & 7 {
            0 => bytes.to_vec(),
            1 => publish(b"k", bytes, 0),
            2 => publish(b"k", &as_table(), 0),
            3 => publish(bytes, b"\0\0", selector >> 3),
            4 => amqp_frame(3, 1, bytes),
            5 => amqp_frame(selector >> 4, selector >> 3 & 1, bytes),
            _ => {
                let class = [20, 40, 50, 60, 60, 60, 85, 90][usize::from(selector >> 5)];
                amqp_frame(1, 1, &[&[0, class, 0], bytes].concat())
            }
        });
    }
    serve(Protocol::Amqp, &input, piece_bytes(choice));
});
