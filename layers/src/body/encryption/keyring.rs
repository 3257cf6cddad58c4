use std::str::FromStr;

use super::key::{Key, KeyError, unwrapped};

/// The key that writes, and any others that only read.
///
/// It also parses from entries of the form `id=key`, between commas or on lines of their own. The
/// first writes, and a `#` at the start of a line or after a space begins a comment.
///
/// ```
/// # use tower_rabbitmq_layers::body::{KeyError, Keyring};
/// let keyring: Keyring = "2026-07=GkhGbjDpXUcGr7b2nIYYtw==, 2026-01=5d0e6a1cf3b84f7e9a2c41d8b7063e95".parse()?;
/// # Ok::<_, KeyError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Keyring {
    writer: Key,
    readers: Vec<Key>,
}

impl Keyring {
    /// A keyring that writes and reads with `key`.
    pub fn new(key: Key) -> Self {
        Self { writer: key, readers: Vec::new() }
    }

    /// Also reads what was written with `key`.
    ///
    /// # Errors
    /// If it has a key of that id already.
    pub fn also_read(mut self, key: Key) -> Result<Self, KeyError> {
        if self.find(key.id().as_bytes()).is_some() {
            return Err(KeyError::new("an earlier key has the same id"));
        }
        self.readers.push(key);
        Ok(self)
    }

    pub(super) fn writer(&self) -> &Key {
        &self.writer
    }

    pub(super) fn find(&self, id: &[u8]) -> Option<&Key> {
        std::iter::once(&self.writer).chain(&self.readers).find(|key| key.id().as_bytes() == id)
    }
}

impl FromStr for Keyring {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let lines =
            text.lines().map(without_comment).map(unwrapped).filter(|line| !line.starts_with('#'));
        let entries = lines.flat_map(|line| line.split(',')).map(unwrapped);
        let mut keyring: Option<Self> = None;
        for (entry, number) in entries.filter(|entry| !entry.is_empty()).zip(1..) {
            let grown = key_of(entry).and_then(|key| match keyring.take() {
                Some(keyring) => keyring.also_read(key),
                None => Ok(Self::new(key)),
            });
            let in_place = |error| KeyError::new(format!("entry {number} of the keyring: {error}"));
            keyring = Some(grown.map_err(in_place)?);
        }
        keyring.ok_or_else(|| KeyError::new("the keyring is empty; write it as `id=key,id=key`"))
    }
}

fn without_comment(line: &str) -> &str {
    let start =
        line.match_indices('#').map(|(at, _)| at).find(|&at| line[..at].ends_with([' ', '\t']));
    &line[..start.unwrap_or(line.len())]
}

fn key_of(entry: &str) -> Result<Key, KeyError> {
    // base64 may end in `=`, so a key with no id splits too.
    let parts = entry.split_once('=').filter(|(_, key)| !key.trim_matches('=').is_empty());
    let (id, key) = parts.ok_or_else(|| KeyError::new("it is not of the form `id=key`"))?;
    Key::parse(unwrapped(id), key)
}
