//! What a query can ask of any list: `name`, `sort`, `page` and `columns`.

use std::cmp::Ordering;

use fancy_regex::RegexBuilder;
use serde_json::{Value, json};

use super::request::{Call, CallResult, Failure, ok};
pub(super) use crate::merged;

const PAGE_SIZE: usize = 100;
const PAGE_SIZE_MAX: usize = 500;
const BACKTRACKS_MAX: usize = 10_000;

/// A column's name has a dot for each level.
fn at<'a>(row: &'a Value, column: &str) -> Option<&'a Value> {
    column.split('.').try_fold(row, |value, key| value.get(key))
}

fn compare(a: Option<&Value>, b: Option<&Value>) -> Ordering {
    match (a, b) {
        (Some(Value::String(a)), Some(Value::String(b))) => a.cmp(b),
        (Some(Value::Bool(a)), Some(Value::Bool(b))) => a.cmp(b),
        _ => {
            let rank = |value: Option<&Value>| {
                let number = value.and_then(Value::as_f64).unwrap_or(f64::MIN);
                (value.is_some_and(Value::is_string), value.is_some_and(Value::is_boolean), number)
            };
            rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal)
        }
    }
}

/// Which items a query wants, before they are made into rows.
pub(super) struct Selection<T> {
    pub items: Vec<T>,
    total: usize,
    filtered: usize,
    /// The page's number and size, if there are pages.
    page: Option<(usize, usize)>,
    is_cut: bool,
}

impl<T> Selection<T> {
    /// `items` are in their default order. Unless the query sorts, only those of its page are kept.
    pub(super) fn new(call: &Call, mut items: Vec<T>, name_of: impl Fn(&T) -> &str) -> Result<Self, Failure> {
        let total = items.len();
        match call.parameter("name").filter(|name| !name.is_empty()) {
            Some(pattern) if call.is_set("use_regex") => {
                let pattern =
                    RegexBuilder::new(pattern).backtrack_limit(BACKTRACKS_MAX).build().map_err(Failure::bad)?;
                items.retain(|item| pattern.is_match(name_of(item)).unwrap_or(false));
            }
            Some(part) => {
                let part = part.to_lowercase();
                items.retain(|item| name_of(item).to_lowercase().contains(&part));
            }
            None => {}
        }
        let number = |name, most| {
            let parse = |text: &str| text.parse().ok().filter(|number| (1..=most).contains(number));
            let invalid = || Failure::bad(format_args!("'{name}' must be from 1 to {most}"));
            call.parameter(name).map(|text| parse(text).ok_or_else(invalid)).transpose()
        };
        let size = number("page_size", PAGE_SIZE_MAX)?.unwrap_or(PAGE_SIZE);
        let page = number("page", items.len().div_ceil(size).max(1))?.map(|page| (page, size));
        let (filtered, is_cut) = (items.len(), call.parameter("sort").is_none());
        Ok(Self { items: if is_cut { cut(items, page) } else { items }, total, filtered, page, is_cut })
    }

    /// `rows` are made from [`Self::items`].
    pub(super) fn answer(self, call: &Call, mut rows: Vec<Value>) -> CallResult {
        if let Some(column) = call.parameter("sort") {
            rows.sort_by(|a, b| compare(at(a, column), at(b, column)));
            if call.is_set("sort_reverse") {
                rows.reverse();
            }
        }
        let rows = if self.is_cut { rows } else { cut(rows, self.page) };
        let rows: Vec<Value> = rows.into_iter().map(|row| columns(call, row)).collect();
        let Some((page, size)) = self.page else { return ok(rows) };
        let counts = json!({
            "total_count": self.total, "filtered_count": self.filtered, "item_count": rows.len(),
            "page": page, "page_size": size, "page_count": self.filtered.div_ceil(size),
        });
        ok(merged(counts, Value::from_iter([("items", rows)])))
    }
}

fn cut<T>(items: Vec<T>, page: Option<(usize, usize)>) -> Vec<T> {
    match page {
        Some((page, size)) => items.into_iter().skip((page - 1) * size).take(size).collect(),
        None => items,
    }
}

/// Columns that the row lacks are left out.
fn columns(call: &Call, row: Value) -> Value {
    let Some(columns) = call.parameter("columns").filter(|columns| !columns.is_empty()) else { return row };
    let mut picked = json!({});
    for column in columns.split(',') {
        if let Some(value) = at(&row, column) {
            *column.split('.').fold(&mut picked, |slot, key| &mut slot[key]) = value.clone();
        }
    }
    picked
}

pub(super) fn many(call: &Call, rows: Vec<Value>) -> CallResult {
    let mut selection = Selection::new(call, rows, |row| row["name"].as_str().unwrap_or_default())?;
    let rows = std::mem::take(&mut selection.items);
    selection.answer(call, rows)
}

pub(super) fn one(call: &Call, row: Option<Value>) -> CallResult {
    ok(columns(call, row.ok_or_else(Failure::not_found)?))
}
