//! The table of functions.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use super::value::{Failure, Outcome, TEXT_BYTES_MAX, Value, require};
use super::{encodings, strings};
use crate::model::topic::Pattern;

/// It is given a number of arguments that its function takes.
type Call = for<'a> fn(&[Value<'a>]) -> Outcome<'a>;

pub(super) struct Function {
    pub name: &'static str,
    pub arguments: RangeInclusive<usize>,
    pub body: Body,
}

#[derive(Clone, Copy)]
pub(super) enum Body {
    Plain(Call),
    Clock { unit_ms: u64 },
    // These evaluate only the arguments that they need, and forgive a path that the message lacks.
    If,
    Coalesce,
    IsEmpty,
}

pub(super) fn find(name: &str) -> Option<&'static Function> {
    FUNCTIONS.iter().find(|function| function.name == name)
}

const fn plain(name: &'static str, arguments: RangeInclusive<usize>, call: Call) -> Function {
    Function { name, arguments, body: Body::Plain(call) }
}

pub(super) static FUNCTIONS: &[Function] = &[
    plain("lower", 1..=1, |a| Ok(a[0].str()?.to_lowercase().into())),
    plain("upper", 1..=1, |a| Ok(a[0].str()?.to_uppercase().into())),
    plain("reverse", 1..=1, |a| Ok(a[0].str()?.chars().rev().collect::<String>().into())),
    plain("strlen", 1..=1, |a| Ok(Value::Integer(a[0].str()?.chars().count() as i64))),
    plain("ascii", 1..=1, |a| a[0].bytes()?.first().map(|byte| Value::Integer((*byte).into())).ok_or(Failure::Unfit)),
    plain("trim", 1..=2, |a| Ok(a[0].str()?.trim_matches(strings::trimmed(a)?).into())),
    plain("ltrim", 1..=2, |a| Ok(a[0].str()?.trim_start_matches(strings::trimmed(a)?).into())),
    plain("rtrim", 1..=2, |a| Ok(a[0].str()?.trim_end_matches(strings::trimmed(a)?).into())),
    plain("rm_prefix", 2..=2, |a| {
        Ok(a[0].bytes()?.strip_prefix(a[1].bytes()?).unwrap_or(a[0].bytes()?).to_vec().into())
    }),
    plain("substr", 2..=3, strings::substring),
    plain("nth", 2..=2, nth),
    plain("split", 2..=3, strings::split),
    plain("tokens", 2..=3, strings::tokens),
    plain("concat", 1..=2, |a| strings::join(b"", if let [list] = a { list.items()? } else { a })),
    plain("join_to_string", 1..=2, |a| match a {
        [separator, list] => strings::join(separator.bytes()?, list.items()?),
        _ => strings::join(b", ", a[0].items()?),
    }),
    plain("any_to_str", 1..=1, |a| Ok(Value::Text(a[0].clone().into_text()))),
    plain("pad", 2..=4, strings::pad),
    plain("replace", 3..=4, strings::replace),
    plain("find", 2..=3, strings::find),
    plain("regex_match", 2..=2, |a| a[1].regex()?.is_match(a[0].str()?).map(Value::from).map_err(|_| Failure::Unfit)),
    plain("regex_extract", 2..=2, strings::regex_extract),
    plain("regex_replace", 3..=3, strings::regex_replace),
    plain("sprintf_s", 2..=2, strings::format),
    plain("unescape", 1..=1, strings::unescape),
    plain("topic_split", 1..=1, |a| Value::list(a[0].bytes()?.split(|byte| *byte == b'/').map(<[u8]>::to_vec))),
    plain("topic_join", 1..=2, |a| strings::join(b"/", if let [list] = a { list.items()? } else { a })),
    plain("topic_match", 2..=2, |a| {
        Ok(Pattern::from_filter(a[1].str()?).map_err(|_| Failure::Unfit)?.matches(a[0].bytes()?).into())
    }),
    plain("json_value", 2..=2, |a| Ok(encodings::json_value(a[0].bytes()?, a[1].str()?))),
    plain("jwt_value", 2..=2, encodings::jwt_value),
    plain("base64_encode", 1..=3, encodings::base64_encode),
    plain("base64_decode", 1..=3, encodings::base64_decode),
    plain("bin2hexstr", 1..=1, |a| Ok(encodings::hex(a[0].bytes()?).to_uppercase().into())),
    plain("hexstr2bin", 1..=1, encodings::unhex),
    plain("int2hexstr", 1..=1, |a| {
        let number = a[0].integer()?;
        Ok(format!("{}{:X}", if number < 0 { "-" } else { "" }, number.unsigned_abs()).into())
    }),
    plain("hash", 2..=2, |a| Ok(encodings::hex(&encodings::digest(a[0].bytes()?, &a[1].text())?).into())),
    plain("map_to_range", 3..=3, |a| to_range(&a[0], a)),
    plain("hash_to_range", 3..=3, |a| to_range(&encodings::digest(b"sha256", &a[0].text())?.into(), a)),
    plain("str_eq", 2..=2, |a| Ok(by_text(a).is_eq().into())),
    plain("str_neq", 2..=2, |a| Ok(by_text(a).is_ne().into())),
    plain("str_lt", 2..=2, |a| Ok(by_text(a).is_lt().into())),
    plain("str_lte", 2..=2, |a| Ok(by_text(a).is_le().into())),
    plain("str_gt", 2..=2, |a| Ok(by_text(a).is_gt().into())),
    plain("str_gte", 2..=2, |a| Ok(by_text(a).is_ge().into())),
    plain("str_comp", 2..=2, |a| Ok(word_for(by_text(a)))),
    plain("num_eq", 2..=2, |a| Ok(by_number(a)?.is_eq().into())),
    plain("num_neq", 2..=2, |a| Ok(by_number(a)?.is_ne().into())),
    plain("num_lt", 2..=2, |a| Ok(by_number(a)?.is_lt().into())),
    plain("num_lte", 2..=2, |a| Ok(by_number(a)?.is_le().into())),
    plain("num_gt", 2..=2, |a| Ok(by_number(a)?.is_gt().into())),
    plain("num_gte", 2..=2, |a| Ok(by_number(a)?.is_ge().into())),
    plain("num_comp", 2..=2, |a| by_number(a).map(word_for)),
    plain("not", 1..=1, |a| match &*a[0].text() {
        b"true" => Ok(false.into()),
        b"false" => Ok(true.into()),
        _ => Err(Failure::Unfit),
    }),
    plain("is_empty_val", 1..=1, |a| Ok(a[0].is_empty().into())),
    plain("rand_str", 1..=1, |a| {
        require(a[0].count()? <= TEXT_BYTES_MAX)?;
        Ok(std::iter::repeat_with(fastrand::alphanumeric).take(a[0].count()?).collect::<String>().into())
    }),
    plain("rand_int", 1..=1, |a| {
        require(a[0].integer()? > 0)?;
        Ok(Value::Integer(fastrand::i64(1..=a[0].integer()?)))
    }),
    Function { name: "timestamp_s", arguments: 0..=0, body: Body::Clock { unit_ms: 1000 } },
    Function { name: "timestamp_ms", arguments: 0..=0, body: Body::Clock { unit_ms: 1 } },
    Function { name: "iif", arguments: 3..=3, body: Body::If },
    Function { name: "coalesce", arguments: 1..=usize::MAX, body: Body::Coalesce },
    Function { name: "is_empty", arguments: 1..=1, body: Body::IsEmpty },
];

/// Counted from 1.
fn nth<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let place = a[0].count()?.checked_sub(1).ok_or(Failure::Unfit)?;
    Ok(a[1].items()?.get(place).cloned().unwrap_or_else(|| "".into()))
}

fn by_text(a: &[Value<'_>]) -> Ordering {
    a[0].text().cmp(&a[1].text())
}

fn by_number(a: &[Value<'_>]) -> Result<Ordering, Failure> {
    match (a[0].integer(), a[1].integer()) {
        (Ok(left), Ok(right)) => Ok(left.cmp(&right)),
        _ => a[0].number()?.partial_cmp(&a[1].number()?).ok_or(Failure::Unfit),
    }
}

fn word_for<'a>(ordering: Ordering) -> Value<'a> {
    match ordering {
        Ordering::Less => "lt",
        Ordering::Equal => "eq",
        Ordering::Greater => "gt",
    }
    .into()
}

/// Text is read as one big-endian number. The bounds are the second and third arguments, both included.
fn to_range<'a>(value: &Value<'_>, a: &[Value<'_>]) -> Outcome<'a> {
    let (low, high) = (i128::from(a[1].integer()?), i128::from(a[2].integer()?));
    require(low <= high && !value.is_empty())?;
    let span = high - low + 1;
    let remainder = match value {
        Value::Integer(number) => i128::from(*number).rem_euclid(span),
        _ => value.bytes()?.iter().fold(0, |remainder, byte| (remainder * 256 + i128::from(*byte)) % span),
    };
    Ok(Value::Integer((low + remainder) as i64))
}
