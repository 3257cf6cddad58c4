//! The `TOPOLOGY__` group.

use serde::Deserialize;
use serde_json::{Map, Value};
use tower_rabbitmq_layers::{HeaderValue, Headers, RetryPolicy};

use super::values::list;
use crate::topology::{Declaration, Exchange, Queue, SideQueues, Topology};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TopologyGroup {
    #[serde(deserialize_with = "list")]
    queues: Vec<QueueEntry>,
    #[serde(deserialize_with = "list")]
    exchanges: Vec<ExchangeEntry>,
    #[serde(deserialize_with = "list")]
    bindings: Vec<BindingEntry>,
    declare_retry_rungs: Option<bool>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct QueueEntry {
    name: String,
    durable: Option<bool>,
    quorum: Option<bool>,
    #[serde(default)]
    auto_delete: bool,
    #[serde(default)]
    exclusive: bool,
    #[serde(default)]
    dead_letter: bool,
    #[serde(default)]
    args: Map<String, Value>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct ExchangeEntry {
    name: String,
    kind: Option<String>,
    durable: Option<bool>,
    #[serde(default)]
    auto_delete: bool,
    #[serde(default)]
    args: Map<String, Value>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct BindingEntry {
    queue: String,
    exchange: String,
    #[serde(default)]
    routing_key: String,
}

impl TopologyGroup {
    pub(super) fn topology(&self, policy: &RetryPolicy) -> Topology {
        let mut topology = Topology::new();
        for ExchangeEntry { name, kind, durable, auto_delete, args } in &self.exchanges {
            let exchange = Exchange::new(name, kind.as_deref().unwrap_or("topic").to_lowercase());
            let (durable, auto_delete) = (durable.unwrap_or(true), *auto_delete);
            topology = topology.exchange(Exchange {
                durable,
                auto_delete,
                arguments: table(args),
                ..exchange
            });
        }
        for entry in &self.queues {
            let queue = Queue { is_shared: true, ..entry.queue() };
            let side = SideQueues::of_declared(&queue);
            let queue = if entry.dead_letter { side.wire(queue) } else { queue };
            let queue = queue.unless_it_exists(Queue::refusing_when_full);
            topology = topology.with([Declaration::Queue(queue)]);
            if entry.dead_letter {
                topology = topology.with(side.declare_set_aside());
            }
            if self.declare_retry_rungs.unwrap_or(true) {
                topology = topology.with_rungs(&side, policy);
            }
        }
        self.bindings
            .iter()
            .fold(topology, |topology, it| topology.bind(&it.queue, &it.exchange, &it.routing_key))
    }
}

impl QueueEntry {
    fn queue(&self) -> Queue {
        let (durable, exclusive, auto_delete) =
            (self.durable.unwrap_or(true), self.exclusive, self.auto_delete);
        let is_quorum = self.quorum.unwrap_or(durable && !exclusive && !auto_delete);
        let queue = if is_quorum { Queue::quorum(&self.name) } else { Queue::classic(&self.name) };
        let queue = Queue { durable, exclusive, auto_delete, ..queue };
        self.args.iter().fold(queue, |queue, (name, json)| queue.argument(name, value(json)))
    }
}

fn table(json: &Map<String, Value>) -> Headers {
    json.iter().map(|(name, json)| (name, value(json))).collect()
}

fn value(json: &Value) -> HeaderValue {
    match json {
        Value::Null => HeaderValue::Void,
        Value::Bool(it) => (*it).into(),
        Value::Number(it) => {
            it.as_i64().map_or_else(|| it.as_f64().unwrap_or_default().into(), Into::into)
        }
        Value::String(it) => it.as_str().into(),
        Value::Array(it) => it.iter().map(value).collect::<Vec<_>>().into(),
        Value::Object(it) => table(it).into(),
    }
}
