//! [`Listing`]: `?search=&sort=&sort_reverse=`, and [`Selection`], which keeps one page of what is found.

use std::ops::Range;

use axum::Json;
use serde::Deserialize;
use serde_json::Value;
use triq_core::Search;

use super::Error;
use super::paging::Paging;

/// How far a sorted list can be paged, since all rows before the page are kept too. A search finds the rest.
const SORTED_ROWS_MAX: usize = 10_000;

/// `C` names the columns that the list can be sorted by.
#[derive(Deserialize)]
pub(super) struct Listing<C> {
    #[serde(default)]
    pub search: Search,
    pub sort: Option<C>,
    #[serde(default)]
    pub sort_reverse: bool,
}

/// What a row is sorted by.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Key {
    Number(u64),
    Text(String),
}

impl Key {
    pub(super) fn text(text: &str) -> Self {
        Self::Text(text.to_lowercase())
    }
}

impl<C: Copy> Listing<C> {
    pub(super) fn selection<T>(&self, paging: Paging) -> Result<Selection<C, T>, Error> {
        let (range, is_sorted) = (paging.range()?, self.sort.is_some() || self.sort_reverse);
        if is_sorted && range.end > SORTED_ROWS_MAX {
            let problem = format_args!("only the first {SORTED_ROWS_MAX} of a sorted list are given; use `search`");
            return Err(Error::field("page", problem));
        }
        Ok(Selection {
            range,
            column: self.sort,
            is_sorted,
            is_reversed: self.sort_reverse,
            rows: Vec::new(),
            count: 0,
        })
    }

    /// A page of items that are all at hand. Equal ones stay in their order.
    pub(super) fn reply<T: Copy>(
        &self,
        paging: Paging,
        found: impl IntoIterator<Item = T>,
        key: impl Fn(T, C) -> Key,
        describe: impl Fn(T) -> Value,
    ) -> Result<Json<Value>, Error> {
        let mut selection = self.selection(paging)?;
        found.into_iter().for_each(|item| selection.offer(|column| key(item, column), || item));
        let (page, count) = selection.finish();
        Ok(paging.reply(page.into_iter().map(describe).collect(), count))
    }
}

/// Counts the rows that it is offered, and keeps only those that may be on the page.
pub(super) struct Selection<C, T> {
    range: Range<usize>,
    column: Option<C>,
    is_sorted: bool,
    is_reversed: bool,
    rows: Vec<(Key, T)>,
    count: usize,
}

impl<C: Copy, T> Selection<C, T> {
    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn offer(&mut self, key: impl FnOnce(C) -> Key, row: impl FnOnce() -> T) {
        if self.is_sorted || self.range.contains(&self.count) {
            self.rows.push((self.column.map_or(Key::Number(self.count as u64), key), row()));
        }
        self.count += 1;
        if self.is_sorted && self.rows.len() > 2 * self.range.end {
            self.keep_first();
        }
    }

    fn keep_first(&mut self) {
        self.rows.sort_by(|(a, _), (b, _)| if self.is_reversed { b.cmp(a) } else { a.cmp(b) });
        self.rows.truncate(self.range.end);
    }

    /// The page, and how many rows there were in all.
    pub(super) fn finish(mut self) -> (Vec<T>, usize) {
        self.keep_first();
        let earlier = if self.is_sorted { self.range.start } else { 0 };
        (self.rows.into_iter().skip(earlier).map(|(_, row)| row).collect(), self.count)
    }
}
