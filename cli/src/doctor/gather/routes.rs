//! Where the management API shows that a message goes.

use std::{collections::BTreeSet, sync::Arc};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};
use tower_rabbitmq_layers::format::topic_matches;

use super::management::{Management, named};
use crate::{
    doctor::{facts::DeadLetterRouting, http::encode},
    failed::Result,
};

#[derive(Deserialize)]
struct Exchange {
    #[serde(rename = "type")]
    kind: String,
    arguments: Map<String, Value>,
    policy: Option<String>,
}

#[derive(Deserialize)]
struct Binding {
    source: String,
    destination: String,
    destination_type: String,
    routing_key: String,
}

impl Management {
    /// Each exchange and key by which messages reach the queue, its own name among them.
    pub(super) async fn bindings_of(&self, queue: &str) -> Result<BTreeSet<(String, String)>> {
        let path = format!("queues/{}/{}/bindings", self.virtual_host, encode(queue));
        let bindings: Vec<Binding> = self.http.get(&path).await?;
        Ok(bindings.into_iter().map(|binding| (binding.source, binding.routing_key)).collect())
    }

    /// Where a message with this key goes when it leaves the queue `from`.
    pub(super) async fn route(
        &self,
        from: &str,
        exchange: &str,
        key: &str,
    ) -> Result<DeadLetterRouting> {
        let mut queues = BTreeSet::new();
        let mut seen = BTreeSet::new();
        let mut pending = vec![exchange.to_owned()];
        while let Some(exchange) = pending.pop() {
            if seen.insert(exchange.clone()) {
                self.follow(&exchange, key, &mut queues, &mut pending).await?;
            }
        }
        // The broker drops a dead letter that would come straight back.
        queues.remove(from);
        Ok(if queues.is_empty() {
            DeadLetterRouting::Nowhere
        } else {
            DeadLetterRouting::To(queues)
        })
    }

    /// Adds the queues and exchanges to which `exchange` passes a message with this key.
    async fn follow(
        &self,
        exchange: &str,
        key: &str,
        queues: &mut BTreeSet<String>,
        exchanges: &mut Vec<String>,
    ) -> Result<()> {
        let virtual_host = &self.virtual_host;
        if exchange.is_empty() {
            let path = format!("queues/{virtual_host}/{}?disable_stats=true", encode(key));
            if !key.is_empty()
                && (self.listed(key).is_some()
                    || self.http.find::<IgnoredAny>(&path).await?.is_some())
            {
                queues.insert(key.to_owned());
            }
            return Ok(());
        }

        let path = format!("exchanges/{virtual_host}/{}", encode(exchange));
        let found = self.recall::<Exchange>(format!("{path}?disable_stats=true")).await?;
        let Some(exchange) = found else { return Ok(()) };
        let all: Arc<Vec<Binding>> =
            self.recall(format!("{path}/bindings/source")).await?.unwrap_or_default();
        let bindings = all.iter().filter(|binding| match exchange.kind.as_str() {
            "direct" => binding.routing_key == key,
            "topic" => topic_matches(&binding.routing_key, key),
            // Other types do not go by the key, so any binding may match.
            _ => true,
        });
        let bindings: Vec<_> = bindings.collect();
        if bindings.is_empty() {
            exchanges.extend(self.alternate_of(&exchange).await?);
        }
        for binding in bindings {
            if binding.destination_type == "queue" {
                queues.insert(binding.destination.clone());
            } else {
                exchanges.push(binding.destination.clone());
            }
        }
        Ok(())
    }

    async fn alternate_of(&self, exchange: &Exchange) -> Result<Option<String>> {
        const KEY: &str = "alternate-exchange";
        let policies = self.policies("policies").await?;
        let policy = named(&policies, exchange.policy.as_deref())?;
        let alternate = exchange.arguments.get(KEY).or_else(|| policy?.definition.get(KEY));
        Ok(alternate.and_then(Value::as_str).map(str::to_owned))
    }
}
