//! [`Search`]: text that a person looks for.

use serde::{Deserialize, Serialize};

/// It ignores case, and the spaces around what was typed. An empty one is found in everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Search(String);

impl Search {
    pub fn new(typed: &str) -> Self {
        Self(typed.trim().to_lowercase())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_in(&self, text: &str) -> bool {
        self.is_empty() || text.to_lowercase().contains(&self.0)
    }

    pub fn is_in_any(&self, texts: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
        self.is_empty() || texts.into_iter().any(|text| self.is_in(text.as_ref()))
    }
}

impl From<String> for Search {
    fn from(typed: String) -> Self {
        Self::new(&typed)
    }
}

impl From<Search> for String {
    fn from(search: Search) -> Self {
        search.0
    }
}
