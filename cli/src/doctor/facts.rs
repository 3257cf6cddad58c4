//! What is known of a queue and its side queues, and how RabbitMQ combines arguments and policies.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::{Map, Value};
use tower_rabbitmq::{
    HeaderValue, Headers,
    inspect::{BrokerVersion, Declaration, Layout},
    memory::Access,
};

// The keys of a policy. The argument for each has `x-` in front.
pub(super) const CONSUMER_TIMEOUT: &str = "consumer-timeout";
pub(super) const DEAD_LETTER_EXCHANGE: &str = "dead-letter-exchange";
pub(super) const DEAD_LETTER_KEY: &str = "dead-letter-routing-key";
pub(super) const DEAD_LETTER_STRATEGY: &str = "dead-letter-strategy";
pub(super) const DELAYED_RETRY: [&str; 3] =
    ["delayed-retry-type", "delayed-retry-min", "delayed-retry-max"];
pub(super) const DELIVERY_LIMIT: &str = "delivery-limit";
pub(super) const EXPIRES: &str = "expires";
pub(super) const LENGTH_LIMITS: [&str; 2] = ["max-length", "max-length-bytes"];
pub(super) const MESSAGE_TTL: &str = "message-ttl";
pub(super) const OVERFLOW: &str = "overflow";

pub(super) struct Facts {
    pub(super) version: BrokerVersion,
    pub(super) virtual_host: String,
    pub(super) side: Layout,
    /// Those of the source, its side queues and the queues that get what its workers reject, that
    /// exist and could be read.
    pub(super) queues: Vec<QueueFacts>,
    pub(super) missing: BTreeSet<String>,
    /// What a consumer with these settings declares, or expects to be there.
    pub(super) expected: Vec<Declaration>,
    /// Where the retry exchange sends a message that has the source's name as its key.
    pub(super) return_route: DeadLetterRouting,
    /// That of any policy in the virtual host; `None` if policies could not be read.
    pub(super) highest_priority: Option<i64>,
    /// Up to `/api`, with no login.
    pub(super) management_url: Option<String>,
    pub(super) access: AccessFacts,
    pub(super) not_checked: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct QueueFacts {
    pub(crate) name: String,
    /// These two are `None` if they were not asked for, or not given.
    pub(crate) ready: Option<u64>,
    pub(crate) unacked: Option<u64>,
    /// With those that the broker keeps back.
    pub(crate) total: Option<u64>,
    pub(crate) is_down: bool,
    pub(super) kind: Kind,
    pub(super) is_transient: bool,
    pub(super) is_auto_delete: bool,
    pub(super) is_exclusive: bool,
    pub(super) arguments: Map<String, Value>,
    pub(super) policy: Option<Policy>,
    pub(super) operator_policy: Option<Policy>,
    /// Where its dead letters go.
    pub(super) route: DeadLetterRouting,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    #[default]
    Classic,
    Quorum,
    Stream,
    /// A plugin's type.
    #[serde(other)]
    Other,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Policy {
    pub(super) name: String,
    pub(super) pattern: String,
    pub(super) apply_to: String,
    pub(super) priority: i64,
    pub(super) definition: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum DeadLetterRouting {
    #[default]
    NoExchange,
    /// The exchange is missing, or no queue but the one that the message left would get it.
    Nowhere,
    To(BTreeSet<String>),
    /// The exchange exists, and AMQP does not show its bindings.
    Unseen,
}

#[derive(Default)]
pub(super) struct AccessFacts {
    pub(super) username: String,
    /// What consuming needs, and the login lacks.
    pub(super) to_consume: Vec<Permission>,
    /// What declaring the side queues needs, and the login lacks.
    pub(super) to_declare: Vec<Permission>,
    pub(super) patterns: Option<Patterns>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Permission {
    pub(super) access: Access,
    pub(super) resource: String,
}

/// A login's permissions in one virtual host.
#[derive(Debug, Deserialize)]
pub(super) struct Patterns {
    configure: String,
    write: String,
    read: String,
}

impl Patterns {
    pub(super) fn of(&self, access: Access) -> &str {
        match access {
            Access::Configure => &self.configure,
            Access::Write => &self.write,
            Access::Read => &self.read,
        }
    }
}

impl Facts {
    pub(super) fn queue(&self, name: &str) -> Option<&QueueFacts> {
        self.queues.iter().find(|queue| queue.name == name)
    }

    pub(super) fn has_management(&self) -> bool {
        self.highest_priority.is_some()
    }

    pub(super) fn source(&self) -> Option<&QueueFacts> {
        self.queue(self.side.source())
    }

    pub(super) fn is_of_a_stream(&self) -> bool {
        self.source().is_some_and(QueueFacts::is_stream)
    }

    /// The queues in which failed messages wait for a person.
    pub(super) fn holders(&self) -> impl Iterator<Item = &QueueFacts> {
        let is_holder = |name: &str| name != self.side.source() && !self.side.is_rung(name);
        self.queues.iter().filter(move |queue| is_holder(&queue.name))
    }

    /// Those that have a twin are left to other clients, and so left out.
    pub(super) fn rungs(&self) -> impl Iterator<Item = &QueueFacts> {
        let has_twin = |name| self.queue(&Layout::twin_of(name)).is_some();
        self.queues.iter().filter(move |it| self.side.is_rung(&it.name) && !has_twin(&it.name))
    }
}

impl DeadLetterRouting {
    pub(super) fn may_keep_messages(&self) -> bool {
        matches!(self, Self::To(_) | Self::Unseen)
    }

    pub(super) fn may_reach(&self, queue: &str) -> bool {
        match self {
            Self::To(queues) => queues.contains(queue),
            other => *other == Self::Unseen,
        }
    }
}

impl QueueFacts {
    pub(crate) fn is_stream(&self) -> bool {
        self.kind == Kind::Stream
    }

    pub(crate) fn has_dead_letter_exchange(&self) -> bool {
        self.text(DEAD_LETTER_EXCHANGE).is_some()
    }

    /// Whether whoever declared it meant it to go away.
    pub(crate) fn is_temporary(&self) -> bool {
        self.is_exclusive || self.is_auto_delete || self.argument(EXPIRES).is_some()
    }

    /// Whether AMQP answers for it, and does not take the question for a use that puts off its expiry.
    pub(crate) fn can_be_asked(&self) -> bool {
        !self.is_exclusive && !self.is_down && self.number(EXPIRES).is_none()
    }

    /// What makes it hide a message for a while after that has been put back, as RabbitMQ 4.3 can.
    pub(crate) fn delayed_retry(&self) -> Option<String> {
        let is_on = self.text(DELAYED_RETRY[0]).is_some_and(|kind| kind != "disabled");
        (is_on && self.kind == Kind::Quorum).then(|| self.origins(&DELAYED_RETRY))
    }

    pub(super) fn argument(&self, key: &str) -> Option<&Value> {
        self.arguments.get(&format!("x-{key}"))
    }

    /// The operator's first, since it overrides the other.
    fn in_policies(&self, key: &str) -> impl Iterator<Item = &Value> {
        let policies = self.operator_policy.iter().chain(&self.policy);
        policies.filter_map(move |policy| policy.definition.get(key))
    }

    fn numbers(&self, key: &str) -> impl Iterator<Item = i64> {
        self.argument(key).into_iter().chain(self.in_policies(key)).filter_map(Value::as_i64)
    }

    /// Of several numbers, the least is in effect.
    pub(super) fn number(&self, key: &str) -> Option<i64> {
        self.numbers(key).min()
    }

    pub(super) fn text(&self, key: &str) -> Option<&str> {
        let argument = self.argument(key);
        let policy = self.in_policies(key).next();
        if self.prefers_policy(key) { policy.or(argument) } else { argument.or(policy) }?.as_str()
    }

    pub(super) fn prefers_policy(&self, key: &str) -> bool {
        self.kind == Kind::Quorum && key == OVERFLOW
    }

    /// How often a message may return to it; `None` for no limit.
    pub(super) fn delivery_limit(&self, version: BrokerVersion) -> Option<u64> {
        let mut settings: Vec<_> = self.numbers(DELIVERY_LIMIT).map(Some).collect();
        if settings.is_empty() {
            settings.push(None);
        }
        let limits = settings.into_iter().filter_map(|setting| version.delivery_limit(setting));
        limits.min().filter(|_| self.kind == Kind::Quorum)
    }

    pub(super) fn length_limits(&self) -> Vec<&'static str> {
        LENGTH_LIMITS.into_iter().filter(|key| self.number(key).is_some()).collect()
    }

    pub(super) fn refuses_when_full(&self) -> bool {
        match self.text(OVERFLOW) {
            Some("reject-publish") => true,
            // A quorum queue does not know this one, and drops its oldest instead.
            Some("reject-publish-dlx") => self.kind == Kind::Classic,
            _ => false,
        }
    }

    /// Whether it keeps a dead letter until a queue has taken it.
    pub(super) fn dead_letters_at_least_once(&self) -> bool {
        self.kind == Kind::Quorum
            && self.text(DEAD_LETTER_STRATEGY) == Some("at-least-once")
            && self.refuses_when_full()
    }

    /// Each place that sets one of `keys`, as `message-ttl 5000 in the policy "short"`.
    pub(super) fn origins(&self, keys: &[&str]) -> String {
        let mut origins = Vec::new();
        for key in keys {
            origins.extend(self.argument(key).map(|it| format!("the argument x-{key} {it}")));
            let policies = [("policy", &self.policy), ("operator policy", &self.operator_policy)];
            for (kind, policy) in policies {
                if let Some(policy) = policy
                    && let Some(value) = policy.definition.get(*key)
                {
                    origins.push(format!("{key} {value} in the {kind} {:?}", policy.name));
                }
            }
        }
        if origins.is_empty() { "the broker's default".to_owned() } else { origins.join(", and ") }
    }
}

/// Arguments as the management API shows them. Those of other types play no part in any check.
pub(super) fn as_json(arguments: &Headers) -> Map<String, Value> {
    let convert = |value: &HeaderValue| match value {
        HeaderValue::Bool(flag) => Some(Value::from(*flag)),
        other => other.as_i64().map(Value::from).or(other.as_str().map(Value::from)),
    };
    arguments.iter().filter_map(|(name, value)| Some((name.to_owned(), convert(value)?))).collect()
}
