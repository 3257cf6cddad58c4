//! `rabbitmqctl` commands, for a POSIX shell.

use std::collections::BTreeMap;

use serde_json::json;
use tower_rabbitmq::inspect::Declaration;

use super::Change;
use crate::doctor::facts::{Facts, as_json};

pub(super) fn command(facts: &Facts, change: &Change) -> String {
    match change {
        Change::Declare(steps) => import(facts, steps),
        Change::Policy { is_operators, name, pattern, priority, definition } => {
            let action = if *is_operators { "set_operator_policy" } else { "set_policy" };
            let (priority, definition) = (priority.to_string(), json!(definition).to_string());
            rabbitmqctl(
                facts,
                action,
                &["--apply-to", "queues", "--priority", &priority, name, pattern, &definition],
            )
        }
        Change::Permissions([configure, write, read]) => rabbitmqctl(
            facts,
            "set_permissions",
            &["--", &facts.access.username, configure, write, read],
        ),
    }
}

/// It makes what is missing, and leaves what exists as it is.
fn import(facts: &Facts, steps: &[Declaration]) -> String {
    let mut definitions = BTreeMap::<_, Vec<_>>::new();
    for step in steps {
        let (list, mut entry) = match step {
            Declaration::Exchange { name, kind } => (
                "exchanges",
                json!({"name": name, "type": kind, "durable": true, "auto_delete": false, "arguments": {}}),
            ),
            Declaration::Queue(it) => (
                "queues",
                json!({"name": it.name, "durable": true, "auto_delete": false, "arguments": as_json(&it.arguments)}),
            ),
            Declaration::Binding { queue, exchange, key } => (
                "bindings",
                json!({
                    "source": exchange, "routing_key": key, "arguments": {},
                    "destination": queue, "destination_type": "queue",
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

fn rabbitmqctl(facts: &Facts, action: &str, arguments: &[&str]) -> String {
    let virtual_host = shell_words::quote(&facts.virtual_host);
    format!("rabbitmqctl {action} --vhost={virtual_host} {}", shell_words::join(arguments))
}
