//! HOCON as EMQX's users write it, read into a tree that knows where each key came from.
//!
//! The parser is our own because the HOCON crates give no line numbers, and pass over an unclosed brace or quote in
//! silence.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

/// Of braces, brackets, dots and includes together. It bounds the recursion.
const DEPTH_MAX: usize = 64;
/// How much all substitutions together may copy. Each can double a value, or nest it deeper.
const SUBSTITUTED_BYTES_MAX: usize = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Document {
    pub root: Map<String, Value>,
    /// By dotted key, where it was last set: `triq.conf:12`.
    pub origins: BTreeMap<String, String>,
    substituted_bytes: usize,
}

impl Document {
    pub(super) fn read_file(&mut self, path: &Path) -> Result<(), String> {
        self.include(path, &[], 0)
    }

    fn include(&mut self, path: &Path, at: &[String], depth: usize) -> Result<(), String> {
        let name = path.display().to_string();
        let bytes = std::fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
        let text =
            decode(&bytes).ok_or_else(|| format!("{name} is not UTF-8 text, nor UTF-16 with a byte-order mark"))?;
        Parser { text: &text, rest: &text, file: Some(path), document: self, depth }.file(at)
    }

    /// Sets a key from a source other than a file. What is not one whole HOCON value is taken as it stands.
    pub(super) fn set_from(&mut self, origin: &str, key: &[String], text: &str) {
        let mut scratch = Self::default();
        let mut parser = Parser { text, rest: text.trim(), file: None, document: &mut scratch, depth: 0 };
        let value = parser.value().ok().flatten().filter(|_| parser.rest.is_empty());
        let dotted = key.join(".");
        self.origins.retain(|known, _| !known.starts_with(&format!("{dotted}.")));
        self.set(key, value.unwrap_or_else(|| text.into()), origin.into());
    }

    fn set(&mut self, key: &[String], value: Value, origin: String) {
        self.origins.insert(key.join("."), origin);
        if let Value::Object(nested) =
            key.iter().rev().fold(value, |inner, name| Map::from_iter([(name.clone(), inner)]).into())
        {
            merge(&mut self.root, nested);
        }
    }

    fn get(&self, key: &[String]) -> Option<&Value> {
        let (first, rest) = key.split_first()?;
        rest.iter().try_fold(self.root.get(first)?, |value, name| value.get(name))
    }

    /// Where a key was set. Failing that, where the nearest key around it was set, or a key inside that one.
    pub(super) fn origin(&self, mut key: &str) -> Option<&str> {
        loop {
            let inside =
                || self.origins.iter().find(|(known, _)| known.starts_with(&format!("{key}."))).map(|(_, it)| it);
            if let Some(origin) = self.origins.get(key).or_else(inside) {
                return Some(origin);
            }
            key = &key[..key.rfind(['.', '['])?];
        }
    }
}

/// Objects merge, and any other value replaces what was there.
pub(super) fn merge(into: &mut Map<String, Value>, from: Map<String, Value>) {
    for (name, value) in from {
        match (into.get_mut(&name), value) {
            (Some(Value::Object(old)), Value::Object(new)) => merge(old, new),
            (_, value) => drop(into.insert(name, value)),
        }
    }
}

fn decode(bytes: &[u8]) -> Option<String> {
    Some(triq_core::decode_text(bytes)?.replace("\r\n", "\n").replace('\r', "\n"))
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
    file: Option<&'a Path>,
    document: &'a mut Document,
    depth: usize,
}

impl<'a> Parser<'a> {
    /// Where `rest` starts.
    fn place(&self, rest: &str) -> String {
        let line = self.text[..self.text.len() - rest.len()].matches('\n').count() + 1;
        format!("{}:{line}", self.file.map_or("".into(), Path::to_string_lossy))
    }

    fn fail<T>(&self, rest: &str, problem: &str) -> Result<T, String> {
        // A problem quotes the text, which after this word may be part of a password.
        let before = self.text[..self.text.len() - rest.len()].rsplit('\n').next().unwrap_or_default();
        let is_in_password = before.split("password").skip(1).any(|after| !after.starts_with("_file"));
        let is_in_secret = ["secret", "headers"].iter().any(|word| before.contains(word));
        let problem = match (is_in_password, is_in_secret) {
            (true, _) => "this line is not valid; put the password in quotes",
            (_, true) => "this line is not valid; put the secret in quotes",
            _ => problem,
        };
        Err(format!("{}: {problem}", self.place(rest)))
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    fn take_until(&mut self, ends: impl Fn(&str, usize) -> bool) -> &'a str {
        let rest = self.rest;
        let end = rest.char_indices().map(|(at, _)| at).find(|at| ends(rest, *at)).unwrap_or(rest.len());
        self.rest = &rest[end..];
        &rest[..end]
    }

    /// Spaces and a comment, up to the end of the line.
    fn skip_spaces(&mut self) {
        self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
        if self.rest.starts_with('#') || self.rest.starts_with("//") {
            self.take_until(|text, at| text[at..].starts_with('\n'));
        }
    }

    fn skip_lines(&mut self, commas_too: bool) {
        self.skip_spaces();
        while self.eat("\n") || commas_too && self.eat(",") {
            self.skip_spaces();
        }
    }

    fn deeper<T>(&mut self, levels: usize, read: impl FnOnce(&mut Self) -> Result<T, String>) -> Result<T, String> {
        self.depth += levels;
        if self.depth > DEPTH_MAX {
            return self.fail(self.rest, "this is nested too deeply");
        }
        read(self).inspect(|_| self.depth -= levels)
    }

    fn file(&mut self, at: &[String]) -> Result<(), String> {
        self.skip_lines(false);
        let opened = self.rest.starts_with('{').then_some(self.rest);
        self.eat("{");
        self.fields(at, opened)?;
        self.skip_lines(false);
        if self.rest.is_empty() { Ok(()) } else { self.fail(self.rest, "there is more after the last `}`") }
    }

    /// Reads the fields of the object at a key, up to the brace that closes the one at `opened`, or the end.
    fn fields(&mut self, at: &[String], opened: Option<&str>) -> Result<(), String> {
        loop {
            self.skip_lines(true);
            let start = self.rest;
            match (self.eat("}"), opened) {
                (true, Some(_)) => return Ok(()),
                (true, None) => return self.fail(start, "this `}` closes nothing"),
                (false, Some(opened)) if start.is_empty() => return self.fail(opened, "this `{` is never closed"),
                (false, None) if start.is_empty() => return Ok(()),
                _ => {}
            }
            let name = self.key()?;
            self.skip_spaces();
            if name == ["include"] && !self.rest.starts_with(['=', ':', '{', '\n']) {
                let path = self.file.and_then(Path::parent).unwrap_or(Path::new("")).join(self.included_path()?);
                self.deeper(8, |parser| parser.document.include(&path, at, parser.depth))?;
            } else {
                self.deeper(name.len(), |parser| parser.field(&[at, &name].concat(), start))?;
            }
        }
    }

    /// EMQX also takes a path without quotes, which ends at a space.
    fn included_path(&mut self) -> Result<String, String> {
        if self.rest.starts_with('"') {
            return self.quoted();
        }
        let end = self.rest.find(|c: char| c.is_whitespace() || matches!(c, ',' | '}' | '#'));
        let (path, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        Ok(path.into())
    }

    fn field(&mut self, key: &[String], start: &str) -> Result<(), String> {
        let (origin, is_assigned) = (self.place(start), self.eat("=") || self.eat(":"));
        self.skip_lines(false);
        let opened = self.rest;
        if self.eat("{") {
            self.document.set(key, Map::new().into(), origin);
            return self.fields(key, Some(opened));
        }
        if !is_assigned {
            return self.fail(start, &format!("expected `=`, `:` or `{{` after `{}`", key.join(".")));
        }
        if let Some(value) = self.value()? {
            self.document.set(key, value, origin);
        }
        self.skip_spaces();
        match self.rest.chars().next() {
            None | Some('\n' | ',' | '}') => Ok(()),
            Some(found) => self.fail(self.rest, &format!("unexpected `{found}`; quote the value, or end the line")),
        }
    }

    fn key(&mut self) -> Result<Vec<String>, String> {
        let mut key = Vec::new();
        loop {
            key.push(match self.rest.starts_with('"') {
                true => self.quoted()?,
                false => match self
                    .take_until(|text, at| !text[at..].starts_with(|c: char| c.is_alphanumeric() || "_-".contains(c)))
                {
                    "" => return self.fail(self.rest, "expected a key"),
                    name => name.into(),
                },
            });
            if !self.eat(".") {
                return Ok(key);
            }
        }
    }

    /// `None` for an optional substitution that has no value.
    fn value(&mut self) -> Result<Option<Value>, String> {
        let opened = self.rest;
        if self.eat("[") {
            return self.deeper(1, |parser| parser.array(opened)).map(Some);
        }
        if self.eat("{") {
            // This value has no key, so it is built under one that no file can name, and taken out again.
            let key = [format!("\0{}", self.depth)];
            self.document.set(&key, Map::new().into(), String::new());
            self.deeper(1, |parser| parser.fields(&key, Some(opened)))?;
            return Ok(self.document.root.remove(&key[0]));
        }
        self.concatenation()
    }

    fn array(&mut self, opened: &str) -> Result<Value, String> {
        let mut items = Vec::new();
        loop {
            self.skip_lines(true);
            match self.eat("]") {
                true => return Ok(items.into()),
                false if self.rest.is_empty() => return self.fail(opened, "this `[` is never closed"),
                false => items.extend(self.value()?),
            }
        }
    }

    /// Words, quoted strings and substitutions on one line. One alone keeps its type, and several make a string.
    fn concatenation(&mut self) -> Result<Option<Value>, String> {
        let ends_word = |text: &str, at: usize| {
            // `#` as a level of a topic filter is no comment, whatever HOCON says.
            let is_comment = text[at..].starts_with('#') && !text[..at].ends_with('/') || text[at..].starts_with("//");
            is_comment
                || text[at..].starts_with(['\n', ',', '{', '}', '[', ']', '=', '"'])
                || text[at..].starts_with("${")
        };
        let (start, mut pieces, mut is_optional) = (self.rest, Vec::<Value>::new(), false);
        loop {
            if self.rest.starts_with('"') {
                pieces.push(self.quoted()?.into());
            } else if self.eat("${") {
                is_optional = true;
                pieces.extend(self.substitution()?);
            } else {
                let word = self.take_until(ends_word);
                let is_last = !(self.rest.starts_with('"') || self.rest.starts_with("${"));
                let word = if is_last { word.trim_end() } else { word };
                let typed = serde_json::from_str(word).ok().filter(|_| is_last && pieces.is_empty());
                pieces.extend((!word.is_empty()).then(|| typed.unwrap_or_else(|| word.into())));
                if is_last {
                    break;
                }
            }
        }
        let text = |piece: &Value| piece.as_str().map_or_else(|| piece.to_string(), String::from);
        match pieces.len() {
            0 if !is_optional => self.fail(start, "expected a value"),
            0 | 1 => Ok(pieces.pop()),
            _ => Ok(Some(pieces.iter().map(text).collect::<String>().into())),
        }
    }

    /// `${key}` or `${?key}`: a key that was set earlier, or else a variable of the environment.
    fn substitution(&mut self) -> Result<Option<Value>, String> {
        let (start, is_optional) = (self.rest, self.eat("?"));
        let key = self.key()?;
        if !self.eat("}") {
            return self.fail(start, "this `${` is never closed");
        }
        let name = key.join(".");
        let value = self.document.get(&key).cloned().or_else(|| std::env::var(&name).ok().map(Value::from));
        self.document.substituted_bytes += value.as_ref().map_or(0, |value| value.to_string().len());
        match value {
            _ if self.document.substituted_bytes > SUBSTITUTED_BYTES_MAX => {
                self.fail(start, "the substitutions add up to more than 1 MiB")
            }
            None if !is_optional => {
                self.fail(start, &format!("`${{{name}}}` is not set; a placeholder needs quotes around it"))
            }
            value => Ok(value),
        }
    }

    fn quoted(&mut self) -> Result<String, String> {
        let start = self.rest;
        if self.eat("\"\"\"") {
            let raw = self.take_until(|text, at| text[at..].starts_with("\"\"\"") && !text[at + 3..].starts_with('"'));
            return if self.eat("\"\"\"") {
                Ok(unindent(raw))
            } else {
                self.fail(start, "this `\"\"\"` is never closed")
            };
        }
        let mut strings = serde_json::Deserializer::from_str(start).into_iter::<String>();
        let Some(Ok(text)) = strings.next() else {
            return self.fail(start, "this string is not closed on its line, or has a bad escape");
        };
        self.rest = &start[strings.byte_offset()..];
        Ok(text)
    }
}

/// EMQX's `"""~ … ~"""` leaves out the tildes, and the indentation that all lines share.
fn unindent(raw: &str) -> String {
    let Some(block) = raw.strip_prefix("~\n") else { return raw.into() };
    let block = block.strip_suffix('~').unwrap_or(block);
    let indent = |line: &str| line.len() - line.trim_start_matches(' ').len();
    let shared = block.lines().filter(|line| !line.trim().is_empty()).map(indent).min().unwrap_or(0);
    block.split('\n').map(|line| &line[shared.min(indent(line))..]).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    pub(in crate::config) fn parse(bytes: impl AsRef<[u8]>) -> Result<Document, String> {
        let (mut document, text) = (Document::default(), decode(bytes.as_ref()).unwrap());
        Parser { text: &text, rest: &text, file: Some(Path::new("f")), document: &mut document, depth: 0 }.file(&[])?;
        Ok(document)
    }

    fn tree(bytes: impl AsRef<[u8]>) -> Value {
        parse(bytes).unwrap().root.into()
    }

    #[test]
    fn a_file_loads_the_same_however_it_was_written_or_saved() {
        let plain = "a {\n  b = 1h\n  c = [1, {d = true}]\n}\n";
        let utf16: Vec<u8> = format!("\u{FEFF}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let expected = json!({"a": {"b": "1h", "c": [1, {"d": true}]}});
        assert_eq!(tree(utf16), expected);
        for text in [
            plain,
            "\u{FEFF}a {\r\n\tb = 1h # one\r\n\tc = [\r\n1 // two\r\n{d: true},\r\n]\r\n}",
            r#"{"a": {"b": "1h", "c": [1, {"d": true}]}}"#,
            "a.b = old\na.\"c\" : [1, {d = true}], a\n{ b = 1h }",
        ] {
            assert_eq!(tree(text), expected, "{text}");
        }
    }

    #[test]
    fn values_keep_what_was_written() {
        let text = "a = 127.0.0.1:1883\nb = größe x \nc = t/# # why\nd = \"${clientid}\"\ne = ${a}\"/\"x\nf = ${?NO_SUCH}\n\
                    g = \"\"\"~\n    one\n      \"two\"\n~\"\"\"";
        let expected = json!({
            "a": "127.0.0.1:1883", "b": "größe x", "c": "t/#", "d": "${clientid}", "e": "127.0.0.1:1883/x",
            "g": "one\n  \"two\"\n",
        });
        assert_eq!(tree(text), expected);
    }

    #[test]
    fn a_syntax_error_names_its_line() {
        for (text, error) in [
            ("mq {\n  a = 1\n  }\n}\n", "f:4: this `}` closes nothing"),
            ("a = 1\nb {\n  c = 2\n", "f:2: this `{` is never closed"),
            ("\na = \"open\nb = 2", "f:2: this string is not closed"),
            ("a = [1,\n2", "f:1: this `[` is never closed"),
            ("a\nb = 1", "f:1: expected `=`, `:` or `{` after `a`"),
            ("a = 1 b = 2", "f:1: unexpected `=`"),
            ("a = t/${clientid}", "f:1: `${clientid}` is not set"),
            (&format!("a = {}", "[".repeat(100)), "f:1: this is nested too deeply"),
        ] {
            let found = parse(text).unwrap_err();
            assert!(found.starts_with(error), "{text}: {found}");
        }
    }

    #[test]
    fn substitutions_cannot_grow_without_bound() {
        for line in ["a = [${a}, ${a}]\n", "a = [${a}]\n"] {
            let error = parse(format!("a = 1\n{}", line.repeat(5000))).unwrap_err();
            assert!(error.ends_with("more than 1 MiB"), "{error}");
        }
    }

    proptest! {
        #[test]
        fn a_section_comes_back_and_is_refused_if_cut_anywhere(
            fields in prop::collection::btree_map("[a-h]{1,4}", prop::collection::vec(".{0,5}", 0..3), 0..4),
        ) {
            let lines: String = fields.iter().map(|(name, items)| format!("  {name} = {} # note\n", json!(items))).collect();
            let text = format!("section {{\n{lines}}}");
            prop_assert_eq!(tree(&text), json!({"section": fields}));
            for (cut, _) in text.char_indices().skip(1) {
                prop_assert!(parse(&text[..cut]).is_err_and(|error| error.starts_with("f:")), "{}", &text[..cut]);
            }
        }

        #[test]
        fn any_text_is_read_or_refused_with_a_line(text in r#"([a.=:,#/~ \n"{}\[\]é1]|\$\{|""")*"#) {
            if let Err(error) = parse(&text) {
                prop_assert!(error.starts_with("f:"), "{error}");
            }
        }

        #[test]
        fn json_is_read_as_json(map in prop::collection::btree_map(".*", prop::collection::vec(".*", 0..3), 0..4)) {
            prop_assert_eq!(tree(serde_json::to_string_pretty(&map).unwrap()), json!(map));
        }
    }
}
