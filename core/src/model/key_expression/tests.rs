//! Expressions against one message, and what is refused when they are compiled.

use proptest::prelude::*;

use super::*;
use crate::model::identity::Identity;
use crate::model::message::{Address, Header, Protocol};
use crate::model::time::Timestamp;

const NOW: Timestamp = Timestamp(1_700_000_000_123);

/// `$F`, `$T` and `$P` stand for the publisher `dev-7`, the topic `a/b/c` and a JSON body.
fn key(expression: &str) -> Option<String> {
    let address = Address::Exchange { exchange: "amq.topic", key: b"a.b.c", also: Vec::new() };
    let mut parts = Parts::new(Protocol::Amqp, address, "dev-7", br#"{"k":{"n":2.50},"id":18446744073709551615}"#);
    parts.headers = vec![Header { name: b"a.b", value: b"old" }, Header { name: b"a.b", value: b"new" }];
    let sender = Identity::new(Protocol::Amqp);
    let context = KeyContext { parts: &parts, sender: Some(&sender), now: &|| NOW, node: NodeId(0) };
    let text = expression.replace("$F", "message.from").replace("$T", "message.topic").replace("$P", "message.payload");
    let expression = KeyExpression::parse(&text).unwrap_or_else(|error| panic!("{text}: {error}"));
    expression.evaluate(&context).map(|key| String::from_utf8_lossy(&key).into())
}

#[test]
fn paths_and_functions_give_their_keys() {
    for (expression, expected) in [
        (" $F ", "dev-7"),
        ("message.headers.properties.'User-Property'.\"a.b\"", "new"),
        ("message.headers.username", ""),
        ("any_to_str(message.flags)", r#"{"dup":false,"retain":false}"#),
        ("concat([$F, ':', 1, -2.50, 1.0e2])", "dev-7:1-2.5100.0"),
        ("concat(upper($F), lower('É'))", "DEV-7é"),
        ("concat([strlen('größe'), reverse('aé'), ascii('A')])", "5éa65"),
        ("concat([trim(' a '), ltrim('xxbx', 'x'), rtrim('xcyx', 'xy')])", "abxxc"),
        ("concat(substr($F, 1, 2), rm_prefix($F, 'dev-'))", "ev7"),
        ("nth(2, tokens($T, '/'))", "b"),
        ("join_to_string(tokens(unescape('a\\nb c\\x41'), ' ', 'nocrlf'))", "a, b, cA"),
        ("nth(4, topic_split($T))", ""),
        ("nth(1, split($T, '/', 'trailing'))", "a/b"),
        ("join_to_string('|', split(',a,,b', ','))", "a|b"),
        ("join_to_string('|', split(',a,,b', ',', 'leading_notrim'))", "|a,,b"),
        ("concat([find($T, '/'), find($T, '/', 'trailing'), find($T, 'x')])", "/b/c/c"),
        ("concat(replace($T, '/', '.', 'leading'), replace($T, '/', ''))", "a.b/cabc"),
        ("concat(pad('7', 3, 'leading', '0'), pad('x', 4, 'both'))", "007 x  "),
        (r"nth(1, regex_extract($F, '(?<=-)(\d)'))", "7"),
        (r"regex_replace($T, '(\w)/', '[\1&]')", "[aa/][bb/]c"),
        ("regex_match($F, concat('^d', 'ev'))", "true"),
        ("sprintf_s('~s~~~p', [$F, 1])", "dev-7~1"),
        ("topic_join(topic_join(['a', 'b']), topic_match($T, 'a/#'))", "a/b/true"),
        ("json_value($P, 'k.n')", "2.5"),
        ("json_value($P, 'id')", "18446744073709551615"),
        ("json_value($F, 'x')", ""),
        ("concat($F, json_value($P, 'x'))", "dev-7undefined"),
        ("jwt_value('e30.eyJzdWIiOiJhbm4ifQ.x', 'sub')", "ann"),
        ("base64_encode(hexstr2bin('fbFF'), 'urlsafe', 'no_padding')", "-_8"),
        ("concat(bin2hexstr(base64_decode('+/8=')), int2hexstr(-255))", "FBFF-FF"),
        ("concat([map_to_range('AB', 0, 9), map_to_range(-1, 0, 9), hash_to_range($F, 1, 8)])", "695"),
        ("concat([str_lt('10', '9'), num_lt('10', 9), num_comp(1, 1.0), str_comp('b', 'a')])", "truefalseeqgt"),
        ("coalesce(message.x, '', $F, upper(1))", "dev-7"),
        ("coalesce(regex_extract($F, '(x)?(v)'))", "v"),
        ("concat([iif(message.flags.retain, 1, 2), iif(message.x, upper(1), 3), iif(false, 4, 5)])", "234"),
        ("concat([is_empty(message.x), not(is_empty_val($F))])", "truetrue"),
        ("concat(strlen(rand_str(5)), rand_int(1))", "51"),
    ] {
        assert_eq!(key(expression).as_deref(), Some(expected), "{expression}");
    }
}

#[test]
fn the_clock_is_the_brokers() {
    assert_eq!(key("timestamp_ms()"), Some(NOW.0.to_string()));
}

#[test]
fn each_hash_of_abc_ends_as_its_standard_says() {
    for (algorithm, end) in [
        ("md4", "0ae87aa6729d"),
        ("md5", "3f7d28e17f72"),
        ("sha1", "c26c9cd0d89d"),
        ("sha224", "b3f7e36c9da7"),
        ("sha256", "ff61f20015ad"),
        ("sha384", "eca134c825a7"),
        ("sha512", "c94fa54ca49f"),
        ("sha3_224", "94ad73b46fdf"),
        ("sha3_256", "e24511431532"),
        ("sha3_384", "edf228376d25"),
        ("sha3_512", "f8274eec53f0"),
        ("shake128", "ddb793fbcba7"),
        ("shake256", "ea37e78b5739"),
        ("blake2b", "86edd4009923"),
        ("blake2s", "9b4c86675982"),
    ] {
        assert!(key(&format!("hash('{algorithm}', 'abc')")).unwrap().ends_with(end), "{algorithm}");
    }
}

#[test]
fn a_message_has_no_key_where_an_expression_fails() {
    for expression in [
        "message.headers.properties.User-Property.missing",
        "$P.k",
        "message.flags",
        "split($T, '/')",
        "json_value($P, 'k')",
        "jwt_value($F, 'sub')",
        "coalesce(upper(1), 'not reached')",
        "pad('', 99999999999)",
        "replace(pad('', 60000), ' ', pad('', 60000))",
        r"regex_match(pad('', 99, 'both', 'a'), '^(a|a|aa)+\1b')",
    ] {
        assert_eq!(key(expression), None, "{expression}");
    }
}

#[test]
fn what_can_be_known_at_creation_is_refused_then() {
    for (text, error) in [
        ("", "expected a path, a call, a string or a number at character 1"),
        ("message.", "expected a name at character 9"),
        ("message.'a", "unclosed quote at character 9"),
        ("concat(", "expected a path, a call, a string or a number at character 8"),
        ("concat('a' 'b')", "expected `,` or `)` at character 12"),
        ("upper(getenv('HOME'))", "there is no function `getenv` at character 7"),
        ("lists.nth(1, [1])", "there is no function `lists.nth` at character 1"),
        ("concat(1, 2, 3)", "`concat` cannot take 3 arguments at character 1"),
        ("hash('crc', 'a')", "there is no such hash algorithm at character 1"),
        ("regex_match('a', '(')", "a bad regular expression"),
        (&"upper(".repeat(20), "the expression is nested more than 16 deep"),
        (&"a".repeat(1025), "the expression is over 1024 bytes"),
    ] {
        let found = KeyExpression::parse(text).unwrap_err().to_string();
        assert!(found.starts_with(error), "{text}: {found}");
    }
}

/// An expression, and the key that it must give.
fn written() -> impl Strategy<Value = (String, String)> {
    let leaf = prop_oneof![
        "[^'$]{0,4}".prop_map(|text| (format!("'{text}'"), text)),
        any::<i64>().prop_map(|number| (number.to_string(), number.to_string())),
        Just(("message.from".to_owned(), "dev-7".to_owned())),
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop::collection::vec(inner, 1..4).prop_map(|items| {
            let (texts, keys): (Vec<String>, String) = items.into_iter().unzip();
            (format!("concat([{}])", texts.join(" , ")), keys)
        })
    })
}

proptest! {
    #[test]
    fn an_expression_gives_what_was_written_and_is_refused_if_cut_anywhere((text, expected) in written()) {
        let text = format!("concat([{text}])");
        prop_assert_eq!(key(&text), Some(expected));
        // Up to its first bracket, it is a path.
        for (cut, _) in text.char_indices().skip("concat(".len()) {
            prop_assert!(KeyExpression::parse(&text[..cut]).is_err(), "{}", &text[..cut]);
        }
    }

    #[test]
    fn any_text_is_compiled_or_refused_within_its_length(text in r#"(concat\(|message|[.,()\[\]'" é1e-])*"#) {
        if let Err(error) = KeyExpression::parse(&text) {
            prop_assert!(error.position <= text.chars().count() + 1);
        }
    }

    #[test]
    fn no_function_panics_whatever_it_is_given(
        function in prop::sample::select(functions::FUNCTIONS.iter().map(|it| (it.name, it.arguments.clone())).collect::<Vec<_>>()),
        arguments in prop::collection::vec(r"(-?[0-9]|9223372036854775807|-9223372036854775808|'[a~\\xé&/]{0,4}'|'both'|\[1, 'é'\])", 4),
    ) {
        let (name, counts) = function;
        for count in counts.take_while(|count| *count <= 4) {
            let text = format!("{name}({})", arguments[..count].join(", "));
            if KeyExpression::parse(&text).is_ok() {
                key(&text);
            }
        }
    }
}
