//! Redis's glob patterns: `*`, `?`, `[a-c]`, `[^a]` and `\` to escape.

pub(crate) fn matches(pattern: &[u8], text: &[u8]) -> bool {
    // Only the latest `*` ever needs to take more, which keeps the worst case at the product of the lengths.
    let (mut pattern, mut text, mut retry) = (pattern, text, None);
    loop {
        if let [b'*', rest @ ..] = pattern {
            (pattern, retry) = (rest, Some((rest, text)));
            continue;
        }
        let Some((byte, rest)) = text.split_first() else { return pattern.is_empty() };
        (pattern, text) = match (after_one(pattern, *byte), retry) {
            (Some(after), _) => (after, rest),
            (None, Some((after_star, [_, from @ ..]))) => *retry.insert((after_star, from)),
            (None, _) => return false,
        };
    }
}

/// The rest of the pattern, if its first item matches the byte.
fn after_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    match pattern {
        [b'?', rest @ ..] => Some(rest),
        [b'[', b'^', class @ ..] => after_class(class, byte, false),
        [b'[', class @ ..] => after_class(class, byte, true),
        [b'\\', literal, rest @ ..] | [literal, rest @ ..] => (*literal == byte).then_some(rest),
        [] => None,
    }
}

fn after_class(mut class: &[u8], byte: u8, wanted: bool) -> Option<&[u8]> {
    let mut found = false;
    loop {
        let (low, high, rest) = match class {
            [] => return (found == wanted).then_some(class),
            [b']', rest @ ..] => return (found == wanted).then_some(rest),
            [b'\\', one, rest @ ..] => (one, one, rest),
            [low, b'-', high, rest @ ..] => (low.min(high), low.max(high), rest),
            [one, rest @ ..] => (one, one, rest),
        };
        (found, class) = (found || (*low..=*high).contains(&byte), rest);
    }
}

/// What comes before the first character with a meaning.
pub(crate) fn literal_prefix(pattern: &[u8]) -> &[u8] {
    pattern.split(|byte| b"*?[\\".contains(byte)).next().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_match_as_in_redis() {
        for (pattern, text, expected) in [
            ("news.*", "news.art/x", true),
            ("h?llo", "hllo", false),
            ("h*l*o", "hello world, hello", true),
            ("h[a-e]llo", "hello", true),
            ("h[^e]llo", "hello", false),
            ("a\\*", "a*", true),
            ("a\\*", "ab", false),
            ("*", "", true),
            ("[", "a", false),
            (&"*a".repeat(200), &("a".repeat(2000) + "b"), false),
        ] {
            assert_eq!(super::matches(pattern.as_bytes(), text.as_bytes()), expected, "{pattern} on {text}");
        }
    }
}
