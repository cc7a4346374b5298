//! RESP requests, as they come or as arrays of the input's words, in either version.

#![no_main]

use triq_core::Protocol;
use triq_fuzz::{piece_bytes, serve};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, data)) = data.split_first() else { return };
    let mut input = if choice & 1 == 0 { Vec::new() } else { b"HELLO 3\r\n".to_vec() };
    if choice & 2 != 0 {
        input.extend(b"MQ PUSH q payload 1\r\nMQ PUSH q a b\r\nMQ POP q\r\nSET s 1\r\nRPUSH l a b\r\n");
    }
    if choice & 12 == 0 {
        input.extend(data);
    } else {
        for line in data.split(|byte| *byte == b'\n') {
            let words: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
            input.extend(format!("*{}\r\n", words.len()).bytes());
            for word in words {
                input.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
            }
        }
    }
    serve(Protocol::Resp, &input, piece_bytes(choice));
});
