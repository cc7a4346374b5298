//! A key expression, and after a NUL the body of a message that it is evaluated on.

#![no_main]

use triq_core::{Address, Header, KeyExpression, Parts, Protocol};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut halves = data.splitn(2, |byte| *byte == 0);
    let Some(Ok(text)) = halves.next().map(str::from_utf8) else { return };
    let body = halves.next().unwrap_or(br#"{"a":[1,2.5,"b"]}"#);
    match KeyExpression::parse(text) {
        Ok(expression) => {
            let mut parts = Parts::new(Protocol::Mqtt, Address::Topic(b"a/b/c"), "d\u{e9}v-7", body);
            parts.headers = vec![Header { name: b"a", value: body }];
            triq_core::testing::key_of(&expression, &parts);
        }
        Err(error) => assert!((1..=text.chars().count() + 1).contains(&error.position), "{error}"),
    }
});
