//! A part of the document whose entries have ids.

use std::{collections::HashMap, hash::Hash};

use serde_json::{Map, Value, json};

/// An id has fewer kinds of character than a name in RabbitMQ, so two names may ask for the same one. `K`
/// tells such entries apart.
#[derive(Debug)]
pub(super) struct Section<K> {
    path: &'static str,
    ids: HashMap<K, String>,
    entries: Map<String, Value>,
}

impl<K: Eq + Hash> Section<K> {
    pub(super) fn at(path: &'static str) -> Self {
        Self { path, ids: HashMap::new(), entries: Map::new() }
    }

    /// The id and the entry of `key`, which is described if it is new.
    pub(super) fn enter(
        &mut self,
        key: K,
        name: &str,
        describe: impl FnOnce() -> Value,
    ) -> (String, &mut Value) {
        let id = self.ids.entry(key).or_insert_with(|| {
            let mut id =
                name.replace(|it: char| !it.is_ascii_alphanumeric() && !".-".contains(it), "_");
            while id.is_empty() || self.entries.contains_key(&id) {
                id.push('_');
            }
            id
        });
        (id.clone(), self.entries.entry(&*id).or_insert_with(describe))
    }

    pub(super) fn reference(&self, id: &str) -> Value {
        json!({ "$ref": format!("#/{}/{id}", self.path) })
    }

    pub(super) fn entries(&self) -> &Map<String, Value> {
        &self.entries
    }
}
