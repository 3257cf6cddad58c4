//! Reads variables into a type. A settings file is made into variables first, so both are read alike.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::wire::{Error, Result};

/// Where settings are written, which decides how an error names one.
#[derive(Clone, Copy)]
pub(super) enum Spelling {
    Variable,
    File,
}

impl Spelling {
    pub(super) fn refuse(self, variable: &str, why: &str) -> Error {
        let name = match self {
            Self::Variable => variable.to_owned(),
            Self::File => variable.trim_start_matches(PREFIX).to_lowercase().replace("__", "."),
        };
        Error::invalid(format_args!("{}: {why}", name.escape_debug()))
    }
}

pub(super) const PREFIX: &str = "ACEMQ_";

pub(super) fn is_name_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '.' | '-')
}

/// Adds the variables that `value` stands for. `name` is its own, or the start of theirs.
pub(super) fn flatten(
    name: &str,
    value: Value,
    variables: &mut Vec<(String, String)>,
) -> Result<()> {
    let text = match value {
        Value::Null => return Ok(()),
        Value::Object(group) => {
            let separator = if name == PREFIX { "" } else { "__" };
            return group.into_iter().try_for_each(|(key, value)| {
                flatten(&format!("{name}{separator}{}", key.to_uppercase()), value, variables)
            });
        }
        _ if name == PREFIX => {
            return Err(Error::invalid("the settings must be a map of names to values"));
        }
        Value::String(text) => text,
        // YAML has read `0123` or `1e3` as a number by now, and how it was written is lost.
        _ if name.ends_with("PASSWORD") => {
            return Err(Spelling::File.refuse(name, "write it in quotes"));
        }
        Value::Array(_) if !name.starts_with("ACEMQ_TOPOLOGY__") => {
            return Err(Spelling::File.refuse(name, "it takes no list"));
        }
        other => other.to_string(),
    };
    variables.push((name.to_owned(), text));
    Ok(())
}

pub(super) fn read<T: DeserializeOwned>(
    variables: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
    spelling: Spelling,
) -> Result<T> {
    let mut ours = BTreeMap::new();
    for (name, value) in variables {
        let name = name.as_ref().to_uppercase();
        // Space may be part of a password; the line end of a mounted secret is not.
        let value = if name.ends_with("PASSWORD") {
            value.as_ref().trim_end_matches(['\r', '\n'])
        } else {
            value.as_ref().trim()
        };
        if name.starts_with(PREFIX) && !value.is_empty() {
            ours.insert(name, value.to_owned());
        }
    }
    remove_service_links(&mut ours);

    let source = config::Environment::with_prefix("ACEMQ")
        .prefix_separator("_")
        .separator("__")
        .source(Some(ours.clone().into_iter().collect()));
    let config = config::Config::builder().add_source(source).build().map_err(Error::invalid)?;
    serde_path_to_error::deserialize(config).map_err(|error| {
        let path =
            format!("{PREFIX}{}", error.path().to_string().replace('.', "__").to_uppercase());
        // A misspelt group is reported at the group, and the variable has the rest of the name.
        let variable = ours
            .keys()
            .find(|name| **name == path || name.starts_with(&format!("{path}__")))
            .unwrap_or(&path);
        spelling.refuse(variable, &without_the_value(&error.inner().to_string()))
    })
}

/// Kubernetes gives every pod `NAME_SERVICE_HOST`, `NAME_SERVICE_PORT…` and `NAME_PORT…` for each
/// Service of its namespace, and a Service may well be called `acemq-worker`.
fn remove_service_links(variables: &mut BTreeMap<String, String>) {
    let services: Vec<String> = variables
        .iter()
        .filter_map(|(name, value)| {
            let by_port = name.strip_suffix("_PORT").filter(|_| value.starts_with("tcp://"));
            name.strip_suffix("_SERVICE_HOST").or(by_port).map(str::to_owned)
        })
        .collect();
    variables.retain(|name, _| {
        let mut suffixes = services.iter().filter_map(|service| name.strip_prefix(service));
        !suffixes.any(|suffix| suffix.starts_with("_SERVICE_") || suffix.starts_with("_PORT"))
    });
}

/// Any value may be a secret that was put in the wrong variable. serde quotes it first, and ends
/// with what it expected.
fn without_the_value(complaint: &str) -> String {
    match complaint.rsplit_once(", expected ") {
        Some((_, expected)) if !complaint.starts_with("unknown field") => {
            format!("expected {expected}")
        }
        _ => complaint.to_owned(),
    }
}
