//! The functions that cut, join and rewrite text. Places and lengths count characters.

use super::value::{Failure, Outcome, TEXT_BYTES_MAX, Value, require};

/// The optional argument at a place, as a word.
fn option<'a>(a: &'a [Value<'_>], place: usize, default: &'a str) -> Result<&'a str, Failure> {
    a.get(place).map_or(Ok(default), Value::str)
}

/// Adds to a result, and fails before it can grow past the limit.
fn push(text: &mut Vec<u8>, more: &[u8]) -> Result<(), Failure> {
    require(text.len() + more.len() <= TEXT_BYTES_MAX).map(|()| text.extend_from_slice(more))
}

pub(super) fn trimmed(a: &[Value<'_>]) -> Result<impl Fn(char) -> bool, Failure> {
    let characters = a.get(1).map(Value::str).transpose()?;
    Ok(move |c: char| characters.map_or(c.is_whitespace(), |characters| characters.contains(c)))
}

pub(super) fn substring<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let length = a.get(2).map_or(Ok(usize::MAX), Value::count)?;
    Ok(a[0].str()?.chars().skip(a[1].count()?).take(length).collect::<String>().into())
}

pub(super) fn split<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (text, separator, mode) = (a[0].str()?, a[1].str()?, option(a, 2, "")?);
    require(!separator.is_empty())?;
    let is_kept = |piece: &&str| mode.ends_with("notrim") || !piece.is_empty();
    let cut = match mode {
        "" | "notrim" => return Value::list(text.split(separator).filter(is_kept)),
        "leading" | "leading_notrim" => text.split_once(separator),
        "trailing" | "trailing_notrim" => text.rsplit_once(separator),
        _ => return Err(Failure::Unfit),
    };
    Value::list(cut.map_or(vec![text], |(before, after)| vec![before, after]).into_iter().filter(is_kept))
}

pub(super) fn tokens<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (separators, at_lines) = (a[1].str()?, a.len() == 3);
    require(option(a, 2, "nocrlf")? == "nocrlf")?;
    let pieces = a[0].str()?.split(|c| separators.contains(c) || at_lines && matches!(c, '\r' | '\n'));
    Value::list(pieces.filter(|piece| !piece.is_empty()))
}

pub(super) fn join<'a>(separator: &[u8], items: &[Value<'_>]) -> Outcome<'a> {
    let mut text = Vec::new();
    for (place, item) in items.iter().enumerate() {
        push(&mut text, if place == 0 { b"" } else { separator })?;
        push(&mut text, &item.text())?;
    }
    Ok(text.into())
}

pub(super) fn pad<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (text, filler) = (a[0].str()?, option(a, 3, " ")?);
    let missing = a[1].count()?.saturating_sub(text.chars().count());
    require(missing.saturating_mul(filler.len()) <= TEXT_BYTES_MAX)?;
    let before = match option(a, 2, "trailing")? {
        "trailing" => 0,
        "leading" => missing,
        "both" => missing / 2,
        _ => return Err(Failure::Unfit),
    };
    Ok([&filler.repeat(before), text, &filler.repeat(missing - before)].concat().into())
}

pub(super) fn replace<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (text, old) = (a[0].str()?, a[1].str()?);
    let mode = match option(a, 3, "all")? {
        _ if old.is_empty() => return Ok(text.into()),
        "all" => "notrim".into(),
        side => format!("{side}_notrim"),
    };
    join(a[2].bytes()?, split(&[a[0].clone(), a[1].clone(), mode.into()])?.items()?)
}

pub(super) fn find<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (text, wanted) = (a[0].str()?, a[1].str()?);
    let found = match option(a, 2, "leading")? {
        "leading" => text.find(wanted),
        "trailing" => text.rfind(wanted),
        _ => return Err(Failure::Unfit),
    };
    Ok(found.map_or("", |at| &text[at..]).into())
}

/// The groups of the first match.
pub(super) fn regex_extract<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let captures = a[1].regex()?.captures(a[0].str()?).map_err(|_| Failure::Unfit)?;
    let groups = captures.iter().flat_map(|captures| captures.iter().skip(1));
    Value::list(groups.map(|group| group.map_or("", |group| group.as_str())))
}

/// In the replacement, `&` is the match, `\1` to `\9` are its groups, and a backslash makes anything else plain.
pub(super) fn regex_replace<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (text, regex, mut result, mut done) = (a[0].str()?, a[1].regex()?, Vec::new(), 0);
    for captures in regex.captures_iter(text) {
        let captures = captures.map_err(|_| Failure::Unfit)?;
        let group = |number: u8| captures.get(number.into()).map_or("", |group| group.as_str()).as_bytes();
        let whole = captures.get(0).ok_or(Failure::Unfit)?;
        push(&mut result, text.get(done..whole.start()).unwrap_or_default().as_bytes())?;
        done = whole.end();
        let mut rest = a[2].bytes()?;
        while !rest.is_empty() {
            let (piece, used) = match rest {
                [b'&', ..] => (group(0), 1),
                [b'\\', digit @ b'0'..=b'9', ..] => (group(digit - b'0'), 2),
                [b'\\', _, ..] => (&rest[1..2], 2),
                _ => (&rest[..1], 1),
            };
            push(&mut result, piece)?;
            rest = &rest[used..];
        }
    }
    push(&mut result, &text.as_bytes()[done..]).map(|()| result.into())
}

/// Erlang's `~s`, `~ts`, `~p`, `~w` and `~b` each write the next value, `~n` a new line and `~~` a tilde.
pub(super) fn format<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (mut rest, mut values, mut result) = (a[0].bytes()?, a[1].items()?.iter(), Vec::new());
    while !rest.is_empty() {
        let (piece, after) = match rest {
            [b'~', b'~', after @ ..] => (b"~".into(), after),
            [b'~', b'n', after @ ..] => (b"\n".into(), after),
            [b'~', b't', b's' | b'p', after @ ..] | [b'~', b's' | b'p' | b'w' | b'b' | b'B', after @ ..] => {
                (values.next().ok_or(Failure::Unfit)?.text(), after)
            }
            [b'~', ..] => return Err(Failure::Unfit),
            _ => (rest[..1].into(), &rest[1..]),
        };
        push(&mut result, &piece)?;
        rest = after;
    }
    require(values.next().is_none()).map(|()| result.into())
}

/// C's escapes, without the octal ones.
pub(super) fn unescape<'a>(a: &[Value<'a>]) -> Outcome<'a> {
    let (mut rest, mut result) = (a[0].str()?, String::new());
    while let Some((before, after)) = rest.split_once('\\') {
        let (escaped, used) = match after.chars().next().ok_or(Failure::Unfit)? {
            'x' => {
                let digits = after[1..].bytes().take_while(u8::is_ascii_hexdigit).count();
                (u32::from_str_radix(&after[1..=digits], 16).ok().and_then(char::from_u32), 1 + digits)
            }
            plain @ ('\\' | '\'' | '"' | '?') => (Some(plain), 1),
            letter => ("abtnvfr".find(letter).map(|place| char::from(7 + place as u8)), 1),
        };
        result.push_str(before);
        result.push(escaped.ok_or(Failure::Unfit)?);
        rest = &after[used..];
    }
    Ok((result + rest).into())
}
