//! Text as people's editors save it.

use std::borrow::Cow;

/// Reads UTF-8, or UTF-16 that starts with a byte-order mark. `None` for anything else.
pub fn decode_text(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // UTF-16 without its mark can pass for UTF-8, but no text holds a zero byte.
    (!is_malformed && !text.contains('\0')).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::decode_text;

    #[test]
    fn text_is_read_by_its_byte_order_mark_and_never_guessed() {
        for saved in [&b"a\xC3\xA9"[..], b"\xEF\xBB\xBFa\xC3\xA9", b"\xFF\xFEa\0\xE9\0", b"\xFE\xFF\0a\0\xE9"] {
            assert_eq!(decode_text(saved).as_deref(), Some("aé"));
        }
        for unmarked in [&b"a\0b\0"[..], b"\0a\0b", b"a\xE9", b"\xFF\xFEa"] {
            assert_eq!(decode_text(unmarked), None);
        }
    }
}
