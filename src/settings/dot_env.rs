//! The `.env` file, which other programs share. No error here quotes a value.
//!
//! adotenv reads it by python-dotenv's rules, under which one program's line does not disturb the next.
//! It expands a document as a whole or not at all, so each statement is expanded by itself: another
//! program's `${NAME:?}` must not stop ours.

use std::{collections::BTreeMap, fmt::Display, io::ErrorKind, path::Path};

use adotenv::{
    Dialect, Document, DoubleEscapes, ExpandOptions, ItemKind, ResolveError, ResolvedSegment,
    ResolvedSegmentKind, SingleEscapes,
};

use super::variables::{PREFIX, is_name_character};
use crate::wire::{Error, Result};

type Values = BTreeMap<String, String>;

/// As in a shell, `\$` in double quotes is a dollar sign, and single quotes keep every character.
const DIALECT: Dialect = Dialect::PYTHON_DOTENV
    .with_double_escapes(DoubleEscapes::PYTHON.union(DoubleEscapes::DOLLAR))
    .with_single_escapes(SingleEscapes::None);

/// The variables of the file, in its order.
pub(super) fn read(path: &Path) -> Result<Vec<(String, String)>> {
    // Python's virtual environments are folders that often have this name.
    if path.is_dir() {
        return Ok(Vec::new());
    }
    let bytes = match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        read => read.map_err(|error| Error::invalid(format_args!("cannot read .env: {error}")))?,
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);

    let mut variables = Vec::new();
    let mut earlier = Values::new();
    let mut line = 1;
    for item in adotenv::parse_with(&text, DIALECT).0.items() {
        if !matches!(item.kind(), ItemKind::Blank | ItemKind::Comment) {
            let statement = Statement { text: item.raw(), line };
            if let Some((name, value)) = statement.read(&earlier)? {
                earlier.insert(name.clone(), value.clone());
                variables.push((name, value));
            }
        }
        line += item.raw().lines().count();
    }
    Ok(variables)
}

/// One line, or several if a quote is open.
struct Statement<'a> {
    text: &'a str,
    line: usize,
}

impl Statement<'_> {
    /// `None` for a name with no value, and for what cannot be read and is not ours.
    fn read(&self, earlier: &Values) -> Result<Option<(String, String)>> {
        let (document, _) = adotenv::parse_with(self.text, DIALECT);
        let entry = document.entries().next().filter(|it| it.key().chars().all(is_name_character));
        let (name, value) = match entry {
            None => {
                return self.refuse_if_ours(self.text, "is not NAME=value, or leaves a quote open");
            }
            Some(entry) if entry.value().is_none() => return Ok(None),
            Some(entry) => match expand(&document, earlier) {
                Ok(value) => (entry.key().to_owned(), value),
                Err(error) => return self.refuse_if_ours(entry.key(), explain(&error)),
            },
        };
        if value.contains(char::REPLACEMENT_CHARACTER) {
            return self.refuse_if_ours(&name, "is not in UTF-8");
        }
        Ok(Some((name, value)))
    }

    /// Fails if one of our names is in `names`.
    fn refuse_if_ours<T>(&self, names: &str, why: impl Display) -> Result<Option<T>> {
        let words = names.split(|character| !is_name_character(character));
        match words
            .map(str::to_uppercase)
            .find(|word| word.starts_with(PREFIX) || word == super::MANAGEMENT_URL)
        {
            Some(name) => {
                Err(Error::invalid(format_args!("{name}: line {} of .env {why}", self.line)))
            }
            None => Ok(None),
        }
    }
}

/// The value of the document's one entry. A `${NAME}` that is not set is empty. A `$NAME` that is
/// not set stays, since it is more likely part of a password.
fn expand(document: &Document<'_>, earlier: &Values) -> Result<String, ResolveError> {
    // A shell exports `_`, which no file means to read.
    let environment = |name: &str| std::env::var(name).ok().filter(|_| name != "_");
    let look_up = |name: &str| environment(name).or_else(|| earlier.get(name).cloned());
    let resolved = document.resolve(look_up, &ExpandOptions::compose())?;
    let is_unset = |segment: &ResolvedSegment| {
        matches!(segment.kind, ResolvedSegmentKind::Unresolved { .. })
            && segment.value.starts_with("${")
    };
    let segments = resolved.entries().iter().flat_map(|entry| &entry.segments);
    Ok(segments.filter(|segment| !is_unset(segment)).map(|segment| &*segment.value).collect())
}

fn explain(error: &ResolveError) -> String {
    match error {
        ResolveError::Required { name, .. } => format!("needs {name}, which is not set"),
        _ => "expands to more than 1 MiB, or nests too deep".to_owned(),
    }
}
