//! Field tables, read in place, with the type tags that RabbitMQ and its clients really use.
//!
//! A table here is its entries, without the length that goes before them.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::BufMut;
use serde_json::{Map, Value};

use crate::encoding::{Malformed, Reader, SHORT_STRING_BYTES_MAX, put_long_string, put_short_string};

/// How deep tables may be nested, which bounds recursion. Clients' own parsers allow at least this much.
const DEPTH_MAX: usize = 32;

/// A value's type, and its bytes without their length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<'a> {
    pub tag: u8,
    pub bytes: &'a [u8],
}

/// `None` for a type whose values start with their length.
fn width(tag: u8) -> Result<Option<usize>, Malformed> {
    Ok(Some(match tag {
        b'V' => 0,
        b't' | b'b' | b'B' => 1,
        b's' | b'u' => 2,
        b'I' | b'i' | b'f' => 4,
        b'D' => 5,
        b'l' | b'L' | b'd' | b'T' => 8,
        b'S' | b'x' | b'A' | b'F' => return Ok(None),
        other => return Err(Malformed::FieldType(other)),
    }))
}

impl<'a> Field<'a> {
    pub fn new(tag: u8, bytes: &'a [u8]) -> Self {
        Self { tag, bytes }
    }

    /// A string, or a byte array if it is not UTF-8, which some clients would choke on as a string.
    pub fn string(bytes: &'a [u8]) -> Self {
        Self { tag: if str::from_utf8(bytes).is_ok() { b'S' } else { b'x' }, bytes }
    }

    fn read(reader: &mut Reader<'a>) -> Result<Self, Malformed> {
        let tag = reader.u8()?;
        let bytes = match width(tag)? {
            Some(width) => reader.bytes(width)?,
            None => reader.long_string()?,
        };
        Ok(Self { tag, bytes })
    }

    pub fn write(self, out: &mut Vec<u8>) {
        out.push(self.tag);
        if width(self.tag) == Ok(None) { put_long_string(out, self.bytes) } else { out.put_slice(self.bytes) }
    }

    fn check(self, depth: usize) -> Result<(), Malformed> {
        let mut reader = Reader(self.bytes);
        match self.tag {
            b'A' | b'F' if depth == DEPTH_MAX => return Err(Malformed::TooDeep),
            b'A' | b'F' => {}
            _ => return Ok(()),
        }
        while !reader.0.is_empty() {
            if self.tag == b'F' {
                reader.short_string()?;
            }
            Self::read(&mut reader)?.check(depth + 1)?;
        }
        Ok(())
    }

    pub fn as_string(self) -> Option<&'a [u8]> {
        matches!(self.tag, b'S' | b'x').then_some(self.bytes)
    }

    /// An integer of any width.
    pub fn as_integer(self) -> Option<i64> {
        let sign = match self.tag {
            b'b' | b's' | b'I' | b'l' | b'L' => -i64::from(*self.bytes.first()? >> 7),
            b'B' | b'u' | b'i' => 0,
            _ => return None,
        };
        Some(self.bytes.iter().fold(sign, |value, byte| value << 8 | i64::from(*byte)))
    }

    /// Nothing, unless it is an array.
    pub fn items(self) -> impl Iterator<Item = Field<'a>> + Clone {
        let mut reader = Reader(if self.tag == b'A' { self.bytes } else { &[] });
        std::iter::from_fn(move || Self::read(&mut reader).ok())
    }

    /// Converts a field of a table that has passed [`check`]. A string that is not UTF-8 comes as base64.
    pub fn to_json(self) -> Value {
        let mut reader = Reader(self.bytes);
        let value = match self.tag {
            b't' => reader.u8().map(|byte| (byte != 0).into()),
            b'f' => reader.array().map(|bytes| f32::from_be_bytes(bytes).into()),
            b'd' => reader.array().map(|bytes| f64::from_be_bytes(bytes).into()),
            b'D' => reader.u8().and_then(|scale| Ok((f64::from(reader.u32()?) / 10f64.powi(scale.into())).into())),
            b'T' => reader.u64().map(Value::from),
            b'S' | b'x' => Ok(text_or_base64(self.bytes).into()),
            b'A' => Ok(self.items().map(Self::to_json).collect()),
            b'F' => Ok(to_json(self.bytes).into()),
            _ => Ok(self.as_integer().into()),
        };
        value.unwrap_or_default()
    }

    /// The value as protocols without typed headers see it: a string as it is, void as nothing, and the rest as JSON.
    pub fn append_text(self, out: &mut Vec<u8>) {
        match self.tag {
            b'S' | b'x' | b'V' => out.put_slice(self.bytes),
            _ => serde_json::to_writer(out, &self.to_json()).expect("a vector takes any JSON"),
        }
    }
}

pub fn text_or_base64(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| BASE64_STANDARD.encode(bytes).into(), Cow::Borrowed)
}

pub fn check(table: &[u8]) -> Result<(), Malformed> {
    Field::new(b'F', table).check(0)
}

/// In order, duplicates included.
pub fn entries(table: &[u8]) -> impl Iterator<Item = (&[u8], Field<'_>)> + Clone {
    let mut reader = Reader(table);
    std::iter::from_fn(move || Some((reader.short_string().ok()?, Field::read(&mut reader).ok()?)))
}

pub fn get<'a>(table: &'a [u8], name: &str) -> Option<Field<'a>> {
    entries(table).find(|(found, _)| *found == name.as_bytes()).map(|(_, field)| field)
}

pub fn put(table: &mut Vec<u8>, name: impl AsRef<[u8]>, field: Field<'_>) {
    put_short_string(table, name.as_ref());
    field.write(table);
}

/// A copy without the entries that `is_unwanted` picks by name.
pub fn without(table: &[u8], is_unwanted: impl Fn(&[u8]) -> bool) -> Vec<u8> {
    let mut rest = Vec::with_capacity(table.len());
    entries(table).filter(|(name, _)| !is_unwanted(name)).for_each(|(name, field)| put(&mut rest, name, field));
    rest
}

/// Converts a table that has passed [`check`].
pub fn to_json(table: &[u8]) -> Map<String, Value> {
    entries(table).map(|(name, field)| (String::from_utf8_lossy(name).into(), field.to_json())).collect()
}

pub fn from_json(object: &Map<String, Value>) -> Result<Vec<u8>, Malformed> {
    let mut table = Vec::new();
    for (name, value) in object {
        if name.len() > SHORT_STRING_BYTES_MAX {
            return Err(Malformed::TooLong);
        }
        put_short_string(&mut table, name.as_bytes());
        write_json(value, &mut table)?;
    }
    Ok(table)
}

fn write_json(value: &Value, out: &mut Vec<u8>) -> Result<(), Malformed> {
    match value {
        Value::Null => Field::new(b'V', &[]).write(out),
        Value::Bool(flag) => Field::new(b't', &[u8::from(*flag)]).write(out),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => Field::new(b'l', &integer.to_be_bytes()).write(out),
            None => Field::new(b'd', &number.as_f64().unwrap_or_default().to_be_bytes()).write(out),
        },
        Value::String(text) => Field::new(b'S', text.as_bytes()).write(out),
        Value::Array(values) => {
            let mut items = Vec::new();
            values.iter().try_for_each(|value| write_json(value, &mut items))?;
            Field::new(b'A', &items).write(out);
        }
        Value::Object(object) => Field::new(b'F', &from_json(object)?).write(out),
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_map, vec};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            (-1e9..1e9).prop_map(Value::from),
            ".{0,5}".prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 20, 4, |inner| {
            prop_oneof![
                vec(inner.clone(), 0..4).prop_map(Value::from),
                btree_map(".{0,5}", inner, 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #[test]
        fn json_comes_back_and_a_cut_table_is_refused(value in json()) {
            let object = Map::from_iter([("key".to_owned(), value)]);
            let table = from_json(&object).unwrap();
            prop_assert_eq!((check(&table), to_json(&table)), (Ok(()), object));
            for cut in 1..table.len() {
                prop_assert_eq!(check(&table[..cut]), Err(Malformed::Truncated));
            }
        }

        #[test]
        fn whatever_passes_the_check_is_copied_exactly(table in vec(proptest::sample::select(&b"\0\0\0\x01\x02VtsSAF"[..]), 0..14)) {
            if check(&table).is_ok() {
                prop_assert_eq!(without(&table, |_| false), table);
            }
        }
    }

    #[test]
    fn numbers_of_every_width_are_read() {
        let ones = [0xff; 8];
        for (tag, width, expected) in [
            (b'b', 1, json!(-1)),
            (b'B', 1, json!(255)),
            (b's', 2, json!(-1)),
            (b'u', 2, json!(65_535)),
            (b'I', 4, json!(-1)),
            (b'i', 4, json!(u32::MAX)),
            (b'L', 8, json!(-1)),
            (b'T', 8, json!(u64::MAX)),
        ] {
            assert_eq!(Field::new(tag, &ones[..width]).to_json(), expected);
        }
        assert_eq!(Field::new(b'D', &[2, 0, 0, 0, 125]).to_json(), json!(1.25));
    }

    #[test]
    fn nesting_and_types_are_checked() {
        let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!({ "a": inner }));
        let checked = |depth| check(&from_json(nested(depth).as_object().unwrap()).unwrap());
        assert_eq!((checked(DEPTH_MAX), checked(DEPTH_MAX + 1)), (Ok(()), Err(Malformed::TooDeep)));
        assert_eq!(check(b"\x01aU\0\0"), Err(Malformed::FieldType(b'U')));
    }
}
