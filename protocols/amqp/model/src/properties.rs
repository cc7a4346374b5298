//! [`Properties`]: the flags and property list of a content header, read in place (AMQP 0-9-1, 4.2.6.1).

use std::ops::{Index, IndexMut};

use bytes::BufMut;
use serde_json::{Map, Value};

use crate::encoding::{Malformed, Reader, SHORT_STRING_BYTES_MAX, put_long_string, put_short_string};
use crate::table::{self, Field};

/// The properties that triq reads or sets. Each one's value is its index in [`ALL`].
#[derive(Clone, Copy)]
pub enum Property {
    ContentType = 0,
    Headers = 2,
    DeliveryMode = 3,
    Priority = 4,
    CorrelationId = 5,
    ReplyTo = 6,
    Expiration = 7,
    UserId = 11,
}

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Table,
    /// Unsigned, of this many bytes.
    Number(usize),
}

const ALL: [(&str, Kind); 14] = [
    ("content_type", Kind::Text),
    ("content_encoding", Kind::Text),
    ("headers", Kind::Table),
    ("delivery_mode", Kind::Number(1)),
    ("priority", Kind::Number(1)),
    ("correlation_id", Kind::Text),
    ("reply_to", Kind::Text),
    ("expiration", Kind::Text),
    ("message_id", Kind::Text),
    ("timestamp", Kind::Number(8)),
    ("type", Kind::Text),
    ("user_id", Kind::Text),
    ("app_id", Kind::Text),
    ("cluster_id", Kind::Text),
];

const fn flag(place: usize) -> u16 {
    0x8000 >> place
}

/// Each value's bytes, without their length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Properties<'a>([Option<&'a [u8]>; ALL.len()]);

impl<'a> Index<Property> for Properties<'a> {
    type Output = Option<&'a [u8]>;

    fn index(&self, property: Property) -> &Self::Output {
        &self.0[property as usize]
    }
}

impl IndexMut<Property> for Properties<'_> {
    fn index_mut(&mut self, property: Property) -> &mut Self::Output {
        &mut self.0[property as usize]
    }
}

impl<'a> Properties<'a> {
    /// Splits encoded properties into their values. The table of headers is not checked.
    pub fn read(encoded: &'a [u8]) -> Result<Self, Malformed> {
        let (mut reader, mut properties) = (Reader(encoded), Self::default());
        let mut flags = reader.u16()?;
        while flags != 0 {
            let place = flags.leading_zeros() as usize;
            properties.0[place] = Some(match ALL.get(place).ok_or(Malformed::Flags)?.1 {
                Kind::Text => reader.short_string()?,
                Kind::Table => reader.long_string()?,
                Kind::Number(width) => reader.bytes(width)?,
            });
            flags ^= flag(place);
        }
        reader.end().map(|()| properties)
    }

    pub fn headers(&self) -> &'a [u8] {
        self[Property::Headers].unwrap_or_default()
    }

    fn present(&self) -> impl Iterator<Item = (usize, &'a [u8])> {
        self.0.into_iter().enumerate().filter_map(|(place, value)| Some((place, value?)))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.present().map(|(_, value)| 4 + value.len()).sum::<usize>() + 2);
        out.put_u16(self.present().map(|(place, _)| flag(place)).sum());
        for (place, value) in self.present() {
            match ALL[place].1 {
                Kind::Text => put_short_string(&mut out, value),
                Kind::Table => put_long_string(&mut out, value),
                Kind::Number(_) => out.put_slice(value),
            }
        }
        out
    }

    pub fn to_json(&self) -> Map<String, Value> {
        let json = |kind, value: &[u8]| match kind {
            Kind::Text => Field::string(value).to_json(),
            Kind::Table => table::to_json(value).into(),
            Kind::Number(_) => value.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)).into(),
        };
        self.present().map(|(place, value)| (ALL[place].0.into(), json(ALL[place].1, value))).collect()
    }
}

/// Encodes properties by their names. Other names are ignored, and an error names the property that is not valid.
pub fn from_json(object: &Map<String, Value>) -> Result<Vec<u8>, &'static str> {
    let mut values = [const { None }; ALL.len()];
    for (slot, (name, kind)) in values.iter_mut().zip(ALL) {
        let Some(value) = object.get(name).filter(|value| !value.is_null()) else { continue };
        let text = value.as_str().map(String::from).or_else(|| value.as_u64().map(|number| number.to_string()));
        let bytes = match kind {
            Kind::Text => text.filter(|text| text.len() <= SHORT_STRING_BYTES_MAX).map(String::into_bytes),
            // The Erlang that RabbitMQ is written in shows an empty table as an empty array.
            Kind::Table if value.as_array().is_some_and(Vec::is_empty) => Some(Vec::new()),
            Kind::Table => value.as_object().and_then(|object| table::from_json(object).ok()),
            Kind::Number(width) => text
                .and_then(|text| text.parse::<u64>().ok())
                .filter(|number| number.leading_zeros() as usize >= 64 - 8 * width)
                .map(|number| number.to_be_bytes()[8 - width..].to_vec()),
        };
        *slot = Some(bytes.ok_or(name)?);
    }
    Ok(Properties(values.each_ref().map(Option::as_deref)).encode())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #[test]
        fn any_choice_of_properties_comes_back(chosen: u16, text in ".{0,9}", number: u8) {
            let value = |kind| match kind {
                Kind::Text => json!(text),
                Kind::Table => json!({ "a": [number] }),
                Kind::Number(_) => json!(number),
            };
            let chosen = ALL.iter().enumerate().filter(|(place, _)| chosen & flag(*place) != 0);
            let object: Map<_, _> = chosen.map(|(_, (name, kind))| (name.to_string(), value(*kind))).collect();
            let encoded = from_json(&object).unwrap();
            let properties = Properties::read(&encoded).unwrap();
            prop_assert_eq!((&properties.encode(), properties.to_json()), (&encoded, object));
            for cut in 0..encoded.len() {
                prop_assert_eq!(Properties::read(&encoded[..cut]), Err(Malformed::Truncated));
            }
        }
    }

    #[test]
    fn spare_flags_and_bytes_are_refused() {
        assert_eq!(Properties::read(&[0, 1, 0, 0]), Err(Malformed::Flags));
        assert_eq!(Properties::read(&[0, 0, 0]), Err(Malformed::Trailing));
    }
}
