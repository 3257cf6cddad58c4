//! Requests to the management API, for a POSIX shell in which `API_LOGIN` is `user:password`.

use serde_json::{Value, json};
use tower_rabbitmq::inspect::Declaration;

use super::Change;
use crate::doctor::{
    facts::{Facts, as_json},
    http::encode,
};

/// None without the management API, whose address is then not known.
pub(super) fn commands(facts: &Facts, change: &Change) -> Vec<String> {
    let Some(base) = &facts.management_url else { return Vec::new() };
    let request = |method: &str, kind: &str, path: String, body: Value| {
        let url = format!("{base}/{kind}/{}/{path}", encode(&facts.virtual_host));
        let rest = shell_words::join([
            "-X",
            method,
            "-H",
            "content-type:application/json",
            &url,
            "-d",
            &body.to_string(),
        ]);
        format!("curl -fsS -u \"$API_LOGIN\" {rest}")
    };
    let declare = |step: &Declaration| match step {
        // The broker refuses an exchange that exists with another type, and it serves as it is.
        Declaration::Exchange { name, kind } => {
            request("PUT", "exchanges", encode(name), json!({"type": kind, "durable": true}))
                + " || true"
        }
        Declaration::Queue(it) => request(
            "PUT",
            "queues",
            encode(&it.name),
            json!({"durable": true, "arguments": as_json(&it.arguments)}),
        ),
        Declaration::Binding { queue, exchange, key } => {
            let path = format!("e/{}/q/{}", encode(exchange), encode(queue));
            request("POST", "bindings", path, json!({"routing_key": key}))
        }
    };
    match change {
        Change::Declare(steps) => steps.iter().map(declare).collect(),
        Change::Policy { is_operators, name, pattern, priority, definition } => {
            let kind = if *is_operators { "operator-policies" } else { "policies" };
            let body = json!({"pattern": pattern, "apply-to": "queues", "priority": priority, "definition": definition});
            vec![request("PUT", kind, encode(name), body)]
        }
        Change::Permissions([configure, write, read]) => {
            let body = json!({"configure": configure, "write": write, "read": read});
            vec![request("PUT", "permissions", encode(&facts.access.username), body)]
        }
    }
}
