//! Describes workers to other teams, as an [AsyncAPI 3](https://www.asyncapi.com/docs/reference/specification/v3.0.0)
//! document.
//!
//! ```
//! use schemars::JsonSchema;
//! use serde::{Deserialize, Serialize};
//! use tower_rabbitmq::{asyncapi::{AsyncApi, Messages}, prelude::*};
//!
//! #[derive(Serialize, Deserialize, JsonSchema)] struct Charge { order: u64 }
//! #[derive(Serialize, Deserialize, JsonSchema)] struct Paid { order: u64 }
//! impl Contract for Charge { const TYPE: &str = "payment.charge"; }
//! impl Contract for Paid { const TYPE: &str = "order.paid"; }
//!
//! let charge = handler(async |Charge { order }| Outgoing::event("shop", Paid { order }));
//! let payments = Worker::new("payments", charge).bind("shop", Charge::TYPE);
//! let api = AsyncApi::new("Payments", "1.0.0")
//!     .worker(&payments, Messages::new().receives::<Charge>().publishes::<Paid>("shop"));
//! println!("{:#}", api.to_json());
//! ```

mod payloads;
mod section;

use std::borrow::Cow;

use schemars::JsonSchema;
use serde_json::{Value, json};
use tower_rabbitmq_layers::{Contract, format::names};

use self::{
    payloads::{Payloads, Typed},
    section::Section,
};
use crate::worker::{Outline, Worker};

const BINDING_VERSION: &str = "0.3.0";
const PARTITIONED: &str = "This exchange keeps order by key. A message names its key in two headers, as tower-rabbitmq's \
    guide to order describes. Without them it goes to the first partition.";

/// An AsyncAPI document. It names no server, and making it needs none. A payload is described as it is before
/// any compression or encryption.
#[derive(Debug)]
#[must_use]
pub struct AsyncApi {
    info: Value,
    channels: Section<Channel>,
    operations: Section<(String, Channel)>,
    messages: Section<Body>,
    payloads: Payloads,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Body {
    /// Only its message's type is known.
    Unknown(String),
    Typed {
        name: &'static str,
        version: u16,
        schema_id: Cow<'static, str>,
        as_sent: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Channel {
    Queue(String),
    Route { exchange: String, key: &'static str },
}

/// The typed messages of one worker.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Messages {
    received: Vec<Typed>,
    /// Each with its exchange.
    published: Vec<(String, Typed)>,
}

impl Messages {
    /// None so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// The worker takes `M`.
    pub fn receives<M: Contract + JsonSchema>(mut self) -> Self {
        self.received.push(Typed::of::<M>());
        self
    }

    /// The worker sends `M` to `exchange`, as [`Outgoing::event`](crate::Outgoing::event) does.
    pub fn publishes<M: Contract + JsonSchema>(mut self, exchange: impl Into<String>) -> Self {
        self.published.push((exchange.into(), Typed::of::<M>()));
        self
    }
}

impl AsyncApi {
    /// A document with no workers, for this version of your service.
    pub fn new(title: &str, version: &str) -> Self {
        Self {
            info: json!({ "title": title, "version": version }),
            channels: Section::at("channels"),
            operations: Section::at("operations"),
            messages: Section::at("components/messages"),
            payloads: Payloads::new(),
        }
    }

    /// Adds a worker's queue, its bindings and its `messages`. If it was made of a saga or of a router with no
    /// layer around it, the types that `messages` leaves out are listed too, with no schema.
    pub fn worker<S>(mut self, worker: &Worker<S>, messages: Messages) -> Self {
        let (outline, Messages { received, published }) = (worker.outline(), messages);
        let queue = outline.queue.name();
        let mut taken: Vec<_> =
            received.iter().map(|typed| self.typed_message(typed, false)).collect();
        for name in outline.types.iter().filter(|&name| received.iter().all(|it| it.name != name)) {
            taken.push(
                self.messages.enter(Body::Unknown(name.clone()), name, || message_named(name)).0,
            );
        }

        let channel = Channel::Queue(queue.to_owned());
        let receive = json!({ "action": "receive", "bindings": amqp(json!({ "ack": true })) });
        self.add_operation(queue, channel, || queue_channel(&outline), receive, taken);
        for (exchange, typed) in published {
            let sent = vec![self.typed_message(&typed, !typed.is_sent_as_it_is_read())];
            let send = json!({ "action": "send", "bindings": amqp(json!({ "deliveryMode": 2 })) });
            let channel = Channel::Route { exchange: exchange.clone(), key: typed.name };
            self.add_operation(queue, channel, || route_channel(&exchange, typed.name), send, sent);
        }
        self
    }

    /// The document. `{:#}` prints it with indentation.
    pub fn to_json(&self) -> Value {
        json!({
            "asyncapi": "3.0.0",
            "info": self.info,
            "channels": self.channels.entries(),
            "operations": self.operations.entries(),
            "components": {
                "messages": self.messages.entries(),
                "schemas": self.payloads.definitions(),
            },
        })
    }

    /// Gives its id.
    fn typed_message(&mut self, typed: &Typed, as_sent: bool) -> String {
        let Typed { name, version, .. } = *typed;
        let describe = || {
            let mut message = message_named(name);
            message["contentType"] = json!("application/json");
            message["payload"] = self.payloads.schema(typed, as_sent);
            message["headers"]["properties"][names::VERSION] = json!({ "const": version });
            // A message that has no version counts as having the first.
            if version != 1 {
                message["headers"]["required"] = json!([names::TYPE, names::VERSION]);
            }
            message
        };
        let body = Body::Typed { schema_id: typed.schema_id.clone(), name, version, as_sent };
        self.messages.enter(body, &format!("{name}.v{version}"), describe).0
    }

    fn add_operation(
        &mut self,
        worker: &str,
        channel: Channel,
        describe_channel: impl FnOnce() -> Value,
        mut operation: Value,
        messages: Vec<String>,
    ) {
        let (channel_name, name) = match &channel {
            Channel::Queue(queue) => (queue.clone(), format!("{worker}.receive")),
            Channel::Route { exchange, key } => {
                (format!("{exchange}.{key}"), format!("{worker}.send.{key}"))
            }
        };
        let (channel_id, described) =
            self.channels.enter(channel.clone(), &channel_name, describe_channel);
        for id in &messages {
            described["messages"][id] = self.messages.reference(id);
        }
        operation["channel"] = self.channels.reference(&channel_id);
        operation["messages"] = json!([]);
        let (_, operation) =
            self.operations.enter((worker.to_owned(), channel), &name, || operation);
        if let Value::Array(listed) = &mut operation["messages"] {
            for id in messages {
                let reference = self.channels.reference(&format!("{channel_id}/messages/{id}"));
                if !listed.contains(&reference) {
                    listed.push(reference);
                }
            }
        }
    }
}

fn amqp(mut binding: Value) -> Value {
    binding["bindingVersion"] = json!(BINDING_VERSION);
    json!({ "amqp": binding })
}

fn message_named(name: &str) -> Value {
    json!({
        "name": name,
        "headers": { "type": "object", "properties": { names::TYPE: { "const": name } }, "required": [names::TYPE] },
        "bindings": amqp(json!({ "messageType": name })),
    })
}

/// AsyncAPI would read these characters as parts of a URI template. The binding or the message has the name too.
fn address(name: &str) -> Option<&str> {
    Some(name).filter(|name| !name.contains(['{', '}', '?', '#']))
}

fn route_channel(exchange: &str, key: &str) -> Value {
    json!({ "address": address(key), "bindings": amqp(json!({ "is": "routingKey", "exchange": { "name": exchange } })) })
}

/// AsyncAPI has no field for what a queue is bound to, or for partitions, so those are extensions.
fn queue_channel(&Outline { queue, bindings, partitions, .. }: &Outline<'_>) -> Value {
    let name = queue.name();
    let mut channel = match partitions {
        Some(count) => {
            let mut channel = route_channel(name, name);
            channel["x-partitions"] = json!(count);
            channel["description"] = json!(PARTITIONED);
            channel
        }
        None => {
            let queue = json!({
                "name": name, "durable": queue.durable, "exclusive": queue.exclusive, "autoDelete": queue.auto_delete,
            });
            json!({ "address": address(name), "bindings": amqp(json!({ "is": "queue", "queue": queue })) })
        }
    };
    channel["x-bound-to"] = bindings
        .iter()
        .map(|(exchange, key)| json!({ "exchange": exchange, "routingKey": key }))
        .collect();
    channel
}
