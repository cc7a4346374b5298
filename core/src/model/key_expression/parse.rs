//! The grammar:
//!
//! ```text
//! expression = path | name "(" [items] ")" | string | number | "true" | "false"
//! items      = item {"," item}
//! item       = expression | "[" [items] "]"
//! path       = name {"." (name | string)}
//! ```

use super::fields::Field;
use super::value::{Value, compile_regex};
use super::{Expression, KeyExpressionError, functions};

const TEXT_BYTES_MAX: usize = 1024;
const DEPTH_MAX: usize = 16;

type Parsed<T> = Result<T, KeyExpressionError>;

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

pub(super) fn parse(text: &str) -> Parsed<Expression> {
    let mut parser = Parser { text, rest: text };
    if text.len() > TEXT_BYTES_MAX {
        return parser.fail(text, format!("the expression is over {TEXT_BYTES_MAX} bytes"));
    }
    let expression = parser.expression(0)?;
    match parser.rest.trim_start() {
        "" => Ok(expression),
        rest => parser.fail(rest, "expected the end"),
    }
}

impl<'a> Parser<'a> {
    fn fail<T>(&self, at: &str, problem: impl Into<String>) -> Parsed<T> {
        let position = self.text[..self.text.len() - at.len()].chars().count() + 1;
        Err(KeyExpressionError { problem: problem.into(), position })
    }

    fn eat(&mut self, token: char) -> bool {
        self.rest.trim_start().strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    fn word(&mut self, also: &str) -> &'a str {
        let end = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && !also.contains(c));
        let (word, rest) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = rest;
        word
    }

    /// There are no escapes. `None` if no string starts here.
    fn string(&mut self) -> Parsed<Option<&'a str>> {
        let Some(quote) = self.rest.chars().next().filter(|c| matches!(c, '\'' | '"')) else { return Ok(None) };
        let Some((string, rest)) = self.rest[1..].split_once(quote) else {
            return self.fail(self.rest, "unclosed quote");
        };
        self.rest = rest;
        Ok(Some(string))
    }

    fn expression(&mut self, depth: usize) -> Parsed<Expression> {
        self.rest = self.rest.trim_start();
        let start = self.rest;
        if depth > DEPTH_MAX {
            return self.fail(start, format!("the expression is nested more than {DEPTH_MAX} deep"));
        }
        if let Some(string) = self.string()? {
            return Ok(Expression::Literal(string.into()));
        }
        match start.chars().next() {
            Some('[') if depth > 0 && self.eat('[') => self.items(']', depth).map(Expression::List),
            Some('0'..='9' | '+' | '-') => {
                let word = self.word("+-.");
                let float = || word.parse().ok().filter(|float: &f64| float.is_finite()).map(Value::Float);
                let number = word.parse().map(Value::Integer).ok().or_else(float);
                number.map_or_else(|| self.fail(start, "not a number"), |number| Ok(Expression::Literal(number)))
            }
            Some('a'..='z' | 'A'..='Z') => match (self.path()?.as_slice(), self.eat('(')) {
                (name, true) => self.call(&name.join("."), start, depth),
                // As in EMQX, these are words like any other.
                ([word @ ("true" | "false")], false) => Ok(Expression::Literal((*word).into())),
                (path, false) => Ok(Expression::Field(Field::new(path))),
            },
            _ => self.fail(start, "expected a path, a call, a string or a number"),
        }
    }

    fn path(&mut self) -> Parsed<Vec<&'a str>> {
        let mut segments = Vec::new();
        loop {
            segments.push(match self.string()? {
                Some(quoted) => quoted,
                None => match self.word("_-") {
                    "" => return self.fail(self.rest, "expected a name"),
                    name => name,
                },
            });
            let Some(rest) = self.rest.strip_prefix('.') else { return Ok(segments) };
            self.rest = rest;
        }
    }

    fn items(&mut self, close: char, depth: usize) -> Parsed<Vec<Expression>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() && !self.eat(',') {
                return self.fail(self.rest.trim_start(), format!("expected `,` or `{close}`"));
            }
            items.push(self.expression(depth + 1)?);
        }
        Ok(items)
    }

    fn call(&mut self, name: &str, start: &str, depth: usize) -> Parsed<Expression> {
        let Some(function) = functions::find(name) else {
            return self.fail(start, format!("there is no function `{name}`"));
        };
        let mut arguments = self.items(')', depth)?;
        if !function.arguments.contains(&arguments.len()) {
            return self.fail(start, format!("`{name}` cannot take {} arguments", arguments.len()));
        }
        if name.starts_with("regex_")
            && let Expression::Literal(pattern) = &arguments[1]
        {
            match compile_regex(&String::from_utf8_lossy(&pattern.text())) {
                Ok(regex) => arguments[1] = Expression::Regex(regex),
                Err(error) => return self.fail(start, format!("a bad regular expression ({error})")),
            }
        }
        if let ("hash", Some(Expression::Literal(algorithm))) = (name, arguments.first())
            && super::encodings::digest(&algorithm.text(), b"").is_err()
        {
            return self.fail(start, "there is no such hash algorithm");
        }
        Ok(Expression::Call(function, arguments))
    }
}
