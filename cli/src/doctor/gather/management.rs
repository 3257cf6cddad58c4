//! What the management API shows of queues.
//!
//! Its statistics, and the effective policy among them, lag by seconds and can be turned off. So
//! this asks for none, and reads the policies themselves.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use fancy_regex::Regex;
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};
use tokio::sync::OnceCell;
use tower_rabbitmq::inspect::{BrokerVersion, Layout, Login};

use super::Found;
use crate::{
    doctor::{
        facts::{DeadLetterRouting, Kind, Patterns, Policy, QueueFacts},
        http::{Http, encode},
    },
    failed::{Failed, Result},
};

pub(in crate::doctor) struct Management {
    pub(in crate::doctor) http: Http,
    /// Encoded.
    pub(super) virtual_host: String,
    every_queue: OnceCell<BTreeMap<String, QueueFacts>>,
    /// By path. Most queues share their policies and their exchanges.
    answers: Mutex<HashMap<String, Option<Arc<dyn Any + Send + Sync>>>>,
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
    exclusive: Option<bool>,
    arguments: Map<String, Value>,
    state: Option<String>,
    /// Some versions have `null` for none, and some an empty text.
    policy: Option<String>,
    operator_policy: Option<String>,
    // A figure that the broker lacks may be an empty text too.
    messages: Option<Value>,
    messages_ready: Option<Value>,
    messages_unacknowledged: Option<Value>,
}

/// To count, the broker asks each queue of the virtual host.
#[derive(Clone, Copy, PartialEq)]
enum Counts {
    With,
    Without,
}

impl Management {
    pub(in crate::doctor) fn new(url: &str, login: &Login) -> Result<Self> {
        let (every_queue, answers) = Default::default();
        Ok(Self {
            http: Http::new(url, login)?,
            virtual_host: encode(&login.virtual_host),
            every_queue,
            answers,
        })
    }

    pub(in crate::doctor) async fn every_queue(
        &self,
        version: BrokerVersion,
    ) -> Result<&BTreeMap<String, QueueFacts>> {
        self.every_queue
            .get_or_try_init(|| async { self.list(version, &[String::new()], Counts::With).await })
            .await
    }

    pub(in crate::doctor) fn listed(&self, queue: &str) -> Option<&QueueFacts> {
        self.every_queue.get()?.get(queue)
    }

    pub(in crate::doctor) async fn counted(
        &self,
        version: BrokerVersion,
        parts: &[String],
    ) -> Result<Vec<QueueFacts>> {
        self.starting_with(version, parts, Counts::With).await
    }

    pub(super) async fn queues(&self, version: BrokerVersion, side: &Layout) -> Result<Found> {
        let names =
            [side.source().to_owned(), side.dead_letter(), side.parked(), side.rung_prefix()];
        let mut queues = self.starting_with(version, &names, Counts::Without).await?;
        queues.retain(|it| names[..3].contains(&it.name) || side.is_rung(&it.name));
        let (policies, of_operators) =
            (self.policies("policies").await?, self.policies("operator-policies").await?);
        let highest_priority =
            policies.iter().chain(&*of_operators).map(|it| it.priority).fold(0, i64::max);
        Ok(Found { queues, highest_priority: Some(highest_priority), ..Found::default() })
    }

    pub(in crate::doctor) async fn queues_named(
        &self,
        version: BrokerVersion,
        names: &[String],
    ) -> Result<Vec<QueueFacts>> {
        let mut queues = self.starting_with(version, names, Counts::Without).await?;
        queues.retain(|it| names.contains(&it.name));
        Ok(queues)
    }

    /// Sorted by name.
    async fn starting_with(
        &self,
        version: BrokerVersion,
        starts: &[String],
        counts: Counts,
    ) -> Result<Vec<QueueFacts>> {
        let listed;
        let queues = match self.every_queue.get() {
            Some(queues) => queues,
            None => {
                listed = self.list(version, starts, counts).await?;
                &listed
            }
        };
        let found: BTreeMap<_, _> = starts
            .iter()
            .flat_map(|start| {
                queues.range(start.clone()..).take_while(move |(name, _)| name.starts_with(start))
            })
            .collect();
        Ok(found.into_values().cloned().collect())
    }

    /// The queues that have one of `parts` in their name.
    async fn list(
        &self,
        version: BrokerVersion,
        parts: &[String],
        counts: Counts,
    ) -> Result<BTreeMap<String, QueueFacts>> {
        let mut listed = Vec::new();
        for part in parts {
            if parts.iter().any(|it| it != part && part.contains(it)) {
                continue;
            }
            for number in 1.. {
                let path = format!(
                    "queues/{}?disable_stats=true&enable_queue_totals={}&sort=name&page_size=500&page={number}&name={}",
                    self.virtual_host,
                    counts == Counts::With,
                    encode(part)
                );
                let page: Page = self.http.get(&path).await?;
                listed.extend(page.items);
                if number >= page.page_count {
                    break;
                }
            }
        }
        let (policies, of_operators) =
            (self.policies("policies").await?, self.policies("operator-policies").await?);
        let describe = |queue: ListedQueue| {
            Ok((queue.name.clone(), queue.describe(version, &policies, &of_operators)?))
        };
        listed.into_iter().map(describe).collect()
    }

    pub(super) async fn policies(&self, kind: &str) -> Result<Arc<Vec<Policy>>> {
        let path = format!("{kind}/{}", self.virtual_host);
        self.recall(path.clone()).await?.ok_or_else(|| self.http.no_such(&path))
    }

    /// As [`Http::find`], which it asks only once for a path.
    pub(super) async fn recall<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        path: String,
    ) -> Result<Option<Arc<T>>> {
        let known = self.answers.lock().get(&path).cloned();
        if let Some(known) = known {
            return Ok(known.and_then(|it| it.downcast().ok()));
        }
        let answer = self.http.find::<T>(&path).await?.map(Arc::new);
        self.answers.lock().insert(path, answer.clone().map(|it| it as _));
        Ok(answer)
    }

    /// `None` unless an administrator asks, about a login that the broker itself keeps.
    pub(super) async fn permissions(&self, username: &str) -> Result<Option<Patterns>> {
        self.http
            .find_if_allowed(&format!("permissions/{}/{}", self.virtual_host, encode(username)))
            .await
    }
}

impl ListedQueue {
    fn describe(
        self,
        version: BrokerVersion,
        policies: &[Policy],
        of_operators: &[Policy],
    ) -> Result<QueueFacts> {
        // Without statistics, older versions name a queue's policy but not its operator policy.
        let operator_policy = match named(of_operators, self.operator_policy.as_deref())? {
            None if version.is_before(4, 2) => of_operators
                .iter()
                .filter(|it| applies(it, &self, version))
                .max_by_key(|it| it.priority),
            named => named,
        };
        let count = |figure: Option<Value>| figure?.as_u64();
        Ok(QueueFacts {
            operator_policy: operator_policy.cloned(),
            policy: named(policies, self.policy.as_deref())?.cloned(),
            name: self.name,
            kind: self.kind,
            ready: count(self.messages_ready),
            unacked: count(self.messages_unacknowledged),
            total: count(self.messages),
            is_down: self
                .state
                .is_some_and(|it| ["down", "stopped", "crashed", "minority"].contains(&&*it)),
            is_transient: !self.durable,
            is_auto_delete: self.auto_delete,
            is_exclusive: self.exclusive == Some(true),
            arguments: self.arguments,
            route: DeadLetterRouting::default(),
        })
    }
}

pub(super) fn named<'a>(policies: &'a [Policy], name: Option<&str>) -> Result<Option<&'a Policy>> {
    let Some(name) = name.filter(|name| !name.is_empty()) else { return Ok(None) };
    policies.iter().find(|policy| policy.name == name).map(Some).ok_or_else(|| {
        Failed::because(format_args!("the policy {name:?} changed while it was read; try again"))
    })
}

/// A pattern that cannot be evaluated here is taken to match, since a limit must not go unseen.
fn applies(policy: &Policy, queue: &ListedQueue, version: BrokerVersion) -> bool {
    // RabbitMQ 3 passes over a policy that has a key for another type of queue.
    let (own_type, foreign_keys) = match queue.kind {
        Kind::Classic => ("classic_queues", &["delivery-limit", "target-group-size"][..]),
        Kind::Quorum => ("quorum_queues", &["ha-mode", "queue-version"][..]),
        Kind::Stream | Kind::Other => ("streams", &[][..]),
    };
    let matches = || Regex::new(&policy.pattern).and_then(|it| it.is_match(&queue.name));
    ["all", "queues", own_type].contains(&policy.apply_to.as_str())
        && !(version.is_before(4, 0)
            && foreign_keys.iter().any(|key| policy.definition.contains_key(*key)))
        && matches().unwrap_or(true)
}
