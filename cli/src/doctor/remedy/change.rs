//! A change to the broker, by whichever tool it is made.

use serde_json::{Map, Value};
use tower_rabbitmq::{inspect::Declaration, memory::Access};

use crate::doctor::facts::{Patterns, Permission};

pub(super) enum Change {
    Declare(Vec<Declaration>),
    Policy {
        is_operators: bool,
        name: String,
        pattern: String,
        priority: i64,
        definition: Map<String, Value>,
    },
    /// The patterns to configure, write and read.
    Permissions([String; 3]),
}

impl Change {
    /// A policy for this queue alone, so that the other queues keep theirs.
    pub(super) fn policy(
        is_operators: bool,
        queue: &str,
        priority: i64,
        definition: Map<String, Value>,
    ) -> Self {
        let name = format!("tower-rabbitmq-{}", queue.escape_debug());
        Self::Policy { is_operators, name, pattern: matching_only([queue]), priority, definition }
    }

    /// Keeps what the login has, since all three patterns are set at once.
    pub(super) fn grant(patterns: &Patterns, grants: &[Permission]) -> Self {
        Self::Permissions([Access::Configure, Access::Write, Access::Read].map(|access| {
            let granted = grants.iter().filter(|it| it.access == access);
            let resources: Vec<_> = granted.map(|it| it.resource.as_str()).collect();
            match patterns.of(access) {
                present if resources.is_empty() => present.to_owned(),
                "" | "^$" => matching_only(resources),
                present => format!("{present}|{}", matching_only(resources)),
            }
        }))
    }
}

/// A pattern that matches these names and no others.
fn matching_only<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let spell = |character: char| match character {
        _ if character.is_ascii_control() => format!(r"\x{:02x}", u32::from(character)),
        _ => character.to_string(),
    };
    let literal = |name| fancy_regex::escape(name).chars().map(spell).collect::<String>();
    format!("^({})$", names.into_iter().map(literal).collect::<Vec<_>>().join("|"))
}
