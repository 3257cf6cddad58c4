use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt, mem,
    ops::Index,
    sync::{Arc, OnceLock},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{HeaderValue, names::intern, table::PlainTable};

/// Room for an envelope, and for what a dead letter adds to it.
const USUAL_LENGTH: usize = 12;

/// An AMQP field table: a message's headers, or a queue's arguments.
#[derive(Clone)]
pub struct Headers(Form);

/// Sorted by name, with each name once. For a dozen entries that is faster than any map.
type Entries = Vec<(Cow<'static, str>, HeaderValue)>;

#[derive(Clone)]
enum Form {
    Decoded(Entries),
    /// As it arrived, until it is changed.
    Undecoded(Arc<(PlainTable, OnceLock<Entries>)>),
}

impl Default for Headers {
    fn default() -> Self {
        Self(Form::Decoded(Vec::new()))
    }
}

impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.entries() == other.entries()
    }
}

impl Headers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    pub(super) fn undecoded(table: PlainTable) -> Self {
        Self(Form::Undecoded(Arc::new((table, OnceLock::new()))))
    }

    /// The value under `name`.
    pub fn get(&self, name: &str) -> Option<&HeaderValue> {
        self.position(name).map(|index| &self.entries()[index].1)
    }

    /// The value under `name`, [as text](HeaderValue::as_str).
    pub fn text(&self, name: &str) -> Option<&str> {
        self.as_bytes().map_or_else(|| self.get(name)?.as_str(), |table| table.text(name))
    }

    /// The value under `name`, [as an integer](HeaderValue::as_i64).
    pub fn integer(&self, name: &str) -> Option<i64> {
        self.as_bytes()
            .map_or_else(|| self.get(name)?.as_i64(), |table| table.value(name)?.as_i64())
    }

    /// The value under `name`, to change.
    pub fn get_mut(&mut self, name: &str) -> Option<&mut HeaderValue> {
        self.position(name).map(|index| &mut self.entries_mut()[index].1)
    }

    /// Whether there is a value under `name`.
    pub fn contains_key(&self, name: &str) -> bool {
        self.as_bytes().map_or_else(|| self.position(name).is_some(), |table| table.has(name))
    }

    /// Sets `name`, and returns the value that it had.
    pub fn insert(
        &mut self,
        name: impl AsRef<str>,
        value: impl Into<HeaderValue>,
    ) -> Option<HeaderValue> {
        let name = name.as_ref();
        let entries = self.entries_mut();
        match search(entries, name) {
            Ok(index) => Some(mem::replace(&mut entries[index].1, value.into())),
            Err(index) => {
                entries.insert(index, (intern(name), value.into()));
                None
            }
        }
    }

    /// Removes `name`, and returns the value that it had.
    pub fn remove(&mut self, name: &str) -> Option<HeaderValue> {
        self.position(name).map(|index| self.entries_mut().remove(index).1)
    }

    /// Keeps the entries for which `keep` is true.
    pub fn retain(&mut self, mut keep: impl FnMut(&str, &HeaderValue) -> bool) {
        self.entries_mut().retain(|(name, value)| keep(name, value));
    }

    /// The entries, sorted by name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &HeaderValue)> {
        self.entries().iter().map(|(name, value)| (&**name, value))
    }

    /// The entries, sorted by name, with values to change.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut HeaderValue)> {
        self.entries_mut().iter_mut().map(|(name, value)| (&**name, value))
    }

    /// The names, sorted.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|(name, _)| name)
    }

    /// The values, sorted by name.
    pub fn values(&self) -> impl Iterator<Item = &HeaderValue> {
        self.iter().map(|(_, value)| value)
    }

    /// Removes every entry.
    pub fn clear(&mut self) {
        *self = Self::new();
    }

    /// How many entries there are.
    pub fn len(&self) -> usize {
        self.entries().len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.entries().is_empty()
    }

    /// `None` once it has been decoded.
    pub(super) fn as_bytes(&self) -> Option<&PlainTable> {
        let Form::Undecoded(shared) = &self.0 else { return None };
        shared.1.get().is_none().then_some(&shared.0)
    }

    fn entries(&self) -> &Entries {
        match &self.0 {
            Form::Decoded(entries) => entries,
            Form::Undecoded(shared) => {
                shared.1.get_or_init(|| extended(Vec::new(), shared.0.entries()))
            }
        }
    }

    fn entries_mut(&mut self) -> &mut Entries {
        if let Form::Undecoded(shared) = &self.0 {
            self.0 = Form::Decoded(extended(Vec::new(), shared.0.entries()));
        }
        match &mut self.0 {
            Form::Decoded(entries) => entries,
            Form::Undecoded(_) => unreachable!("it has just been decoded"),
        }
    }

    fn position(&self, name: &str) -> Option<usize> {
        if self.as_bytes().is_some_and(|table| !table.has(name)) {
            return None;
        }
        if self.len() > 2 * USUAL_LENGTH {
            return search(self.entries(), name).ok();
        }
        // Most names differ in length, which a test for equality sees without reading them.
        self.keys().position(|other| other == name)
    }
}

fn search(entries: &Entries, name: &str) -> Result<usize, usize> {
    entries.binary_search_by(|(other, _)| (**other).cmp(name))
}

fn extended(
    mut entries: Entries,
    more: impl IntoIterator<Item = (impl AsRef<str>, impl Into<HeaderValue>)>,
) -> Entries {
    for (name, value) in more {
        if entries.is_empty() {
            entries.reserve(USUAL_LENGTH);
        }
        entries.push((intern(name.as_ref()), value.into()));
    }
    // Sorted once, since inserting each would take quadratic time on a publisher's huge table.
    if !entries.is_sorted_by(|(one, _), (next, _)| one < next) {
        // Of the entries with one name, the last must come first, where `dedup_by` keeps it.
        entries.reverse();
        entries.sort_by(|(one, _), (other, _)| one.cmp(other));
        entries.dedup_by(|(one, _), (other, _)| one == other);
    }
    entries
}

impl<K: AsRef<str>, V: Into<HeaderValue>> Extend<(K, V)> for Headers {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, more: I) {
        self.0 = Form::Decoded(extended(mem::take(self.entries_mut()), more));
    }
}

impl<K: AsRef<str>, V: Into<HeaderValue>> FromIterator<(K, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        let mut headers = Self::new();
        headers.extend(entries);
        headers
    }
}

impl<K: AsRef<str>, V: Into<HeaderValue>, const N: usize> From<[(K, V); N]> for Headers {
    fn from(entries: [(K, V); N]) -> Self {
        Self::from_iter(entries)
    }
}

/// Panics if there is no value under the name, as a map does.
impl Index<&str> for Headers {
    type Output = HeaderValue;

    #[track_caller]
    fn index(&self, name: &str) -> &HeaderValue {
        self.get(name).expect("no entry found for key")
    }
}

impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Headers").field(&BTreeMap::from_iter(self.iter())).finish()
    }
}

impl Serialize for Headers {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        BTreeMap::<String, HeaderValue>::deserialize(deserializer).map(Self::from_iter)
    }
}

impl<'a> IntoIterator for &'a Headers {
    type Item = (&'a str, &'a HeaderValue);
    type IntoIter = Box<dyn Iterator<Item = Self::Item> + Send + Sync + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        Box::new(self.iter())
    }
}

impl IntoIterator for Headers {
    type Item = (String, HeaderValue);
    type IntoIter = Box<dyn Iterator<Item = Self::Item> + Send + Sync>;

    fn into_iter(mut self) -> Self::IntoIter {
        Box::new(
            mem::take(self.entries_mut())
                .into_iter()
                .map(|(name, value)| (name.into_owned(), value)),
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_entries() -> impl Strategy<Value = Vec<(String, i32)>> {
        prop::collection::vec(("[a-f]{0,2}", any::<i32>()), 0..60)
    }

    proptest! {
        #[test]
        fn it_acts_as_a_sorted_map(
            collected in any_entries(),
            inserted in any_entries(),
            extended in any_entries(),
            removed in any_entries(),
        ) {
            let valued = |(name, number)| (name, HeaderValue::from(number));
            let mut headers = Headers::from_iter(collected.clone());
            let mut map = BTreeMap::from_iter(collected.into_iter().map(valued));
            for (name, value) in inserted.into_iter().map(valued) {
                prop_assert_eq!(headers.insert(&name, value.clone()), map.insert(name, value));
            }
            headers.extend(extended.clone());
            map.extend(extended.into_iter().map(valued));
            for (name, _) in removed {
                prop_assert_eq!(headers.get(&name), map.get(&name));
                prop_assert_eq!(headers.remove(&name), map.remove(&name));
            }
            prop_assert_eq!(Vec::from_iter(headers), Vec::from_iter(map));
        }
    }
}
