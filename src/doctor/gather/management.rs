//! What the management API shows.
//!
//! Its statistics, and the effective policy among them, lag by seconds and can be turned off. So
//! this asks for none, and reads the policies themselves.

use std::collections::{BTreeMap, BTreeSet};

use fancy_regex::Regex;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};
use tower_rabbitmq_layers::format::topic_matches;

use super::Found;
use crate::{
    doctor::{
        facts::{DeadLetterRouting, Kind, Patterns, Policy, QueueFacts},
        http::{Http, encode},
    },
    topology::SideQueues,
    transport::amqp::{Tls, login::Login},
    wire::{Error, ErrorKind, Result},
};

pub(in crate::doctor) struct Management {
    pub(in crate::doctor) http: Http,
    /// Encoded.
    virtual_host: String,
}

#[derive(Deserialize)]
struct Page {
    items: Vec<ListedQueue>,
    page_count: usize,
}

#[derive(Deserialize)]
struct ListedQueue {
    name: String,
    #[serde(rename = "type")]
    kind: Kind,
    durable: bool,
    auto_delete: bool,
    exclusive: bool,
    arguments: Map<String, Value>,
    /// Some versions have `null` for none, and some an empty text.
    policy: Option<String>,
}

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
    pub(in crate::doctor) fn new(url: &str, login: &Login, tls: &Tls) -> Result<Self> {
        Ok(Self { http: Http::new(url, login, tls)?, virtual_host: encode(&login.virtual_host) })
    }

    pub(super) async fn queues(&self, side: &SideQueues) -> Result<Found> {
        let parts = [side.source.clone(), side.dead_letter(), side.parked(), side.rung_prefix()];
        self.describe(self.list(&parts, |name| side.includes(name)).await?).await
    }

    pub(in crate::doctor) async fn queues_named(
        &self,
        names: &[String],
    ) -> Result<Vec<QueueFacts>> {
        let listed = self.list(names, |name| names.iter().any(|it| it == name)).await?;
        Ok(self.describe(listed).await?.queues)
    }

    async fn describe(&self, listed: Vec<ListedQueue>) -> Result<Found> {
        let policies = self.policies("policies").await?;
        let operator_policies = self.policies("operator-policies").await?;
        let priorities = policies.iter().chain(&operator_policies).map(|it| it.priority);
        let mut found =
            Found { highest_priority: Some(priorities.fold(0, i64::max)), ..Found::default() };
        for queue in listed {
            // Without statistics, 3.13 names a queue's policy but not its operator policy.
            let matching = operator_policies.iter().filter(|policy| applies(policy, &queue));
            found.queues.push(QueueFacts {
                operator_policy: matching.max_by_key(|policy| policy.priority).cloned(),
                policy: named(&policies, queue.policy.as_deref())?.cloned(),
                name: queue.name,
                kind: queue.kind,
                is_transient: !queue.durable,
                is_auto_delete: queue.auto_delete,
                is_exclusive: queue.exclusive,
                arguments: queue.arguments,
                route: DeadLetterRouting::default(),
            });
        }
        Ok(found)
    }

    /// The wanted queues among those that have one of `parts` in their name, sorted by name.
    async fn list(
        &self,
        parts: &[String],
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<ListedQueue>> {
        let is_covered = |part: &&String| parts.iter().any(|it| it != *part && part.contains(it));
        let mut queues = BTreeMap::new();
        for part in parts.iter().filter(|part| !is_covered(part)) {
            for number in 1.. {
                let path = format!(
                    "queues/{}?disable_stats=true&sort=name&page_size=500&page={number}&name={}",
                    self.virtual_host,
                    encode(part)
                );
                let page: Page = self.http.get(&path).await?;
                let wanted = page.items.into_iter().filter(|queue| is_wanted(&queue.name));
                queues.extend(wanted.map(|queue| (queue.name.clone(), queue)));
                if number >= page.page_count {
                    break;
                }
            }
        }
        Ok(queues.into_values().collect())
    }

    async fn policies(&self, kind: &str) -> Result<Vec<Policy>> {
        self.http.get(&format!("{kind}/{}", self.virtual_host)).await
    }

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
            if !key.is_empty() && self.http.find::<IgnoredAny>(&path).await?.is_some() {
                queues.insert(key.to_owned());
            }
            return Ok(());
        }

        let path = format!("exchanges/{virtual_host}/{}", encode(exchange));
        let found = self.http.find::<Exchange>(&format!("{path}?disable_stats=true")).await?;
        let Some(exchange) = found else { return Ok(()) };
        let mut bindings: Vec<Binding> = self.http.get(&format!("{path}/bindings/source")).await?;
        bindings.retain(|binding| match exchange.kind.as_str() {
            "direct" => binding.routing_key == key,
            "topic" => topic_matches(&binding.routing_key, key),
            // Other types do not go by the key, so any binding may match.
            _ => true,
        });
        if bindings.is_empty() {
            exchanges.extend(self.alternate_of(&exchange).await?);
        }
        for binding in bindings {
            if binding.destination_type == "queue" {
                queues.insert(binding.destination);
            } else {
                exchanges.push(binding.destination);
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

    /// `None` unless an administrator asks, about a login that the broker itself keeps.
    pub(super) async fn permissions(&self, username: &str) -> Result<Option<Patterns>> {
        let path = format!("permissions/{}/{}", self.virtual_host, encode(username));
        match self.http.find(&path).await {
            Err(refusal) if refusal.kind() == ErrorKind::AccessRefused => Ok(None),
            other => other,
        }
    }
}

fn named<'a>(policies: &'a [Policy], name: Option<&str>) -> Result<Option<&'a Policy>> {
    let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
    policies.iter().find(|policy| policy.name == name).map(Some).ok_or_else(|| {
        Error::connection(format_args!("the policy {name:?} changed while it was read; try again"))
    })
}

/// A pattern that cannot be evaluated here is taken to match, since a limit must not go unseen.
fn applies(policy: &Policy, queue: &ListedQueue) -> bool {
    // The broker passes over a policy that has a key for another type of queue.
    let (own_type, foreign_keys) = match queue.kind {
        Kind::Classic => ("classic_queues", &["delivery-limit", "target-group-size"][..]),
        Kind::Quorum => ("quorum_queues", &["ha-mode", "queue-version"][..]),
        Kind::Other => ("streams", &[][..]),
    };
    let matches = || Regex::new(&policy.pattern).and_then(|it| it.is_match(&queue.name));
    ["all", "queues", own_type].contains(&policy.apply_to.as_str())
        && !foreign_keys.iter().any(|key| policy.definition.contains_key(*key))
        && matches().unwrap_or(true)
}
