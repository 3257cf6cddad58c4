//! What `peek` prints of a message.

use std::io::{self, Write};

use serde_json::json;
use tower_rabbitmq::replay::Failure;

use crate::{
    bodies::readable_body,
    terminal::{age, header_text, print_json, printable},
};

pub(crate) fn print_failure(failure: &Failure, as_json: bool) -> io::Result<()> {
    let message = failure.message();
    let attempt = message.envelope().attempt();
    let body = readable_body(message).unwrap_or_else(|| message.body().clone());
    let body = String::from_utf8_lossy(&body);
    if as_json {
        return print_json(&json!({
            "state": failure.state(), "id": failure.id(), "type": failure.message_type(),
            "queue": failure.failed_on(), "reason": failure.reason(), "attempt": attempt,
            "age_seconds": failure.age().map(|age| age.as_secs()),
            "properties": message.properties(), "body": body, "body_bytes": message.body().len(),
        }));
    }
    let mut output = io::stdout().lock();
    let mut print =
        |label: &str, text: &str| writeln!(output, "{label:>6}  {}", printable(text, 1000));
    let state = format!("{:?}, at attempt {attempt}, {} old", failure.state(), age(failure.age()));
    print("id", &failure.id())?;
    print("type", failure.message_type())?;
    if let Some(queue) = failure.failed_on() {
        print("queue", queue)?;
    }
    print("state", &state.to_lowercase())?;
    print("reason", &failure.reason())?;
    for (name, value) in message.headers() {
        print("header", &format!("{name} = {}", header_text(value)))?;
    }
    print("body", &body)?;
    writeln!(output)
}
