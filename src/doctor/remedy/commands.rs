//! `rabbitmqctl` commands, for a POSIX shell.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use crate::{
    doctor::facts::{Facts, Patterns, Permission, as_json},
    link::queues::as_sent_to,
    topology::Declaration,
    transport::memory::Access,
};

/// An import makes what is missing, and leaves what exists as it is.
pub(super) fn declare(facts: &Facts, steps: &[Declaration]) -> String {
    let mut definitions = BTreeMap::<_, Vec<_>>::new();
    for step in steps {
        let (list, mut entry) = match step {
            Declaration::Exchange(it) => (
                "exchanges",
                json!({"name": it.name, "type": it.kind, "durable": true, "auto_delete": false, "arguments": {}}),
            ),
            Declaration::Queue(it) => {
                let arguments = as_json(&as_sent_to(facts.version, it).arguments);
                (
                    "queues",
                    json!({"name": it.name, "durable": true, "auto_delete": false, "arguments": arguments}),
                )
            }
            Declaration::Binding(it) => (
                "bindings",
                json!({
                    "source": it.exchange, "routing_key": it.key, "arguments": {},
                    "destination": it.destination, "destination_type": "queue",
                }),
            ),
        };
        entry["vhost"] = json!(facts.virtual_host);
        definitions.entry(list).or_default().push(entry);
    }
    let definitions = json!(definitions).to_string();
    // With no file named, rabbitmqctl waits for ever once it has any other argument, such as a node.
    let import = "rabbitmqctl import_definitions /dev/stdin";
    format!("printf %s {} | {import}", shell_words::quote(&definitions))
}

/// A policy for this queue alone, so that the other queues keep theirs.
pub(super) fn policy(
    facts: &Facts,
    action: &str,
    queue: &str,
    priority: i64,
    definition: &Map<String, Value>,
) -> String {
    let arguments = [
        "--apply-to",
        "queues",
        "--priority",
        &priority.to_string(),
        &format!("tower-rabbitmq-{}", queue.escape_debug()),
        &matching_only([queue]),
        &json!(definition).to_string(),
    ];
    rabbitmqctl(facts, action, &arguments)
}

/// Keeps what the login has, since the command sets all three patterns.
pub(super) fn grant(facts: &Facts, patterns: &Patterns, grants: &[Permission]) -> String {
    let [configure, write, read] = [Access::Configure, Access::Write, Access::Read].map(|access| {
        let granted = grants.iter().filter(|it| it.access == access);
        let resources: Vec<_> = granted.map(|it| it.resource.as_str()).collect();
        match patterns.of(access) {
            present if resources.is_empty() => present.to_owned(),
            "" | "^$" => matching_only(resources),
            present => format!("{present}|{}", matching_only(resources)),
        }
    });
    rabbitmqctl(
        facts,
        "set_permissions",
        &["--", &facts.access.username, &configure, &write, &read],
    )
}

fn rabbitmqctl(facts: &Facts, action: &str, arguments: &[&str]) -> String {
    let virtual_host = shell_words::quote(&facts.virtual_host);
    format!("rabbitmqctl {action} --vhost={virtual_host} {}", shell_words::join(arguments))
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
