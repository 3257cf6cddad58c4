use tower_rabbitmq_layers::{HeaderValue, Headers, format::new_id};

use super::{Declaration, SideNames};
use crate::wire::BrokerVersion;

pub(crate) const EXPIRES: &str = "x-expires";
/// Long enough for a broker to restart.
const TEMPORARY_EXPIRES_MILLIS: i32 = 5 * 60 * 1000;
const DAY_MILLIS: i64 = 24 * 3600 * 1000;
/// No number of deploys reaches it. RabbitMQ 3 would take -1, which means none, for 0.
const LIMIT_IN_ORDER: i32 = 1_000_000;
const SINGLE_ACTIVE_CONSUMER: &str = "x-single-active-consumer";
pub(crate) const QUEUE_TYPE: &str = "x-queue-type";
pub(crate) const DELIVERY_LIMIT: &str = "x-delivery-limit";
pub(crate) const MESSAGE_TTL: &str = "x-message-ttl";
pub(crate) const DEAD_LETTER_EXCHANGE: &str = "x-dead-letter-exchange";
pub(crate) const DEAD_LETTER_KEY: &str = "x-dead-letter-routing-key";
const DEAD_LETTER_STRATEGY: &str = "x-dead-letter-strategy";
const OVERFLOW: &str = "x-overflow";
pub(crate) const LENGTH_LIMITS: [&str; 2] = ["x-max-length", "x-max-length-bytes"];

/// A queue to declare. It is durable. If it has a length limit and no `x-overflow` that its type supports,
/// it refuses what would take it past that limit.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Queue {
    pub(crate) name: String,
    pub(crate) durable: bool,
    pub(crate) exclusive: bool,
    pub(crate) auto_delete: bool,
    pub(crate) arguments: Headers,
    pub(crate) role: Role,
    pub(crate) side_names: SideNames,
    /// Whether it is laid out for AceMQ, whose declarations of its side queues must then succeed.
    pub(crate) is_shared: bool,
    /// What it may have in place of its arguments, since RabbitMQ cannot change those of a queue
    /// that exists: what an earlier release, or our other layout, gave it.
    pub(crate) other_arguments: Vec<Headers>,
    /// The far end of a dead-letter route that the application did not ask for. It is declared only if
    /// the queue has that route.
    pub(crate) added_route: Vec<Declaration>,
}

/// What a queue is for, which decides what happens if it exists with other arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// The application chose its arguments.
    Application,
    /// The same, and nothing may be added to them.
    AsWritten,
    /// The application's too, but for one process, and with side queues that all such processes share.
    Temporary,
    /// A dead-letter or parked queue.
    SetAside,
    /// A rung that has one name: one of AceMQ's, or one of the delay queues.
    Rung,
    /// A rung for our retries, which takes its other name if an unsafe queue has the usual one.
    SafeRung,
}

impl Queue {
    /// A replicated queue. A plain name, where a `Queue` is asked for, means this.
    pub fn quorum(name: impl Into<String>) -> Self {
        Self::classic(name).argument(QUEUE_TYPE, "quorum")
    }

    /// A queue on one node, whatever the default type of the virtual host.
    pub fn classic(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            durable: true,
            exclusive: false,
            auto_delete: false,
            arguments: Headers::new(),
            role: Role::Application,
            side_names: SideNames::default(),
            is_shared: false,
            other_arguments: Vec::new(),
            added_route: Vec::new(),
        }
    }

    /// A queue of this process's own, for broadcasts. Its [name](Self::name) is `prefix`, a dot and a
    /// random part.
    ///
    /// It is a quorum queue, so it keeps its messages through a reconnect. [`Broker::close`](crate::Broker::close)
    /// deletes it, and RabbitMQ does so once it has had no consumer for five minutes.
    ///
    /// Its retries wait in the consumer. What fails for good goes to `{prefix}.dlq` or
    /// `{prefix}.parked`, which all processes share. To drop that instead, use
    /// [`Consumer::reject_failures`](crate::Consumer::reject_failures).
    pub fn temporary(prefix: impl AsRef<str>) -> Self {
        let name = format!("{}.{}", prefix.as_ref(), new_id().simple());
        Self {
            role: Role::Temporary,
            ..Self::quorum(name).argument(EXPIRES, TEMPORARY_EXPIRES_MILLIS)
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Names its side queues, for [`Topology::work_queue`](crate::Topology::work_queue) and for the
    /// consumers of the broker that declares it.
    pub fn side_names(mut self, names: SideNames) -> Self {
        self.side_names = names;
        self
    }

    /// Sets an argument, such as `x-max-length`.
    pub fn argument(mut self, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Self {
        self.arguments.insert(name, value);
        self
    }

    /// Declares it with no argument but those that you gave it. Use this for a queue that another
    /// program declares too, since RabbitMQ refuses whoever declares it differently.
    pub fn as_written(self) -> Self {
        let role = if self.role == Role::Application { Role::AsWritten } else { self.role };
        Self { role, ..self }
    }

    /// Delivers to one consumer at a time, which keeps order across replicas. A new quorum queue also gets
    /// a delivery limit of a million, unless you set one, since each deploy returns what the consumer holds.
    pub fn single_active_consumer(self) -> Self {
        self.argument(SINGLE_ACTIVE_CONSUMER, true)
    }

    /// Makes it a classic queue that belongs to this broker's connection, and goes with it.
    pub fn exclusive(mut self) -> Self {
        self.arguments.remove(QUEUE_TYPE);
        Self { exclusive: true, ..self }
    }

    /// Makes it a classic queue that is deleted when its last consumer leaves.
    pub fn auto_delete(mut self) -> Self {
        self.arguments.remove(QUEUE_TYPE);
        Self { auto_delete: true, ..self }
    }

    /// Makes `change`, and goes on accepting a queue that exists without it.
    pub(crate) fn unless_it_exists(self, change: impl FnOnce(Self) -> Self) -> Self {
        let before = self.arguments.clone();
        let mut changed = change(self);
        if changed.arguments != before {
            changed.other_arguments.push(before);
        }
        changed
    }

    /// The queue as the first release declared it.
    pub(crate) fn without_additions(&self) -> Self {
        let all = self.other_arguments.iter().chain([&self.arguments]);
        let arguments = all.min_by_key(|arguments| arguments.len()).cloned().unwrap_or_default();
        Self { arguments, other_arguments: Vec::new(), added_route: Vec::new(), ..self.clone() }
    }

    /// A full queue drops its oldest message unless it is told otherwise, and confirms the new one. And
    /// RabbitMQ ignores the strategy `at-least-once` of a queue that would, even if it has no limit.
    pub(crate) fn refusing_when_full(self) -> Self {
        let needs_to = self.drops_when_full() || self.asks_for_at_least_once();
        if needs_to && self.role != Role::AsWritten && !self.has_an_overflow() {
            self.argument(OVERFLOW, "reject-publish")
        } else {
            self
        }
    }

    /// Near its delivery limit a message is replaced by a copy, which would break the order. The consumer
    /// parks one that keeps crashing the process, whatever the limit.
    pub(crate) fn outlasting_deploys(self) -> Self {
        let is_open = self.role == Role::Application && !self.has(DELIVERY_LIMIT);
        if self.is_quorum() && self.has_single_active_consumer() && is_open {
            self.argument(DELIVERY_LIMIT, LIMIT_IN_ORDER)
        } else {
            self
        }
    }

    pub(crate) fn drops_when_full(&self) -> bool {
        !self.is_stream()
            && LENGTH_LIMITS.iter().any(|limit| self.has(limit))
            && (!self.has_an_overflow() || self.text(OVERFLOW) == Some("drop-head"))
    }

    /// A quorum queue accepts `reject-publish-dlx`, and then acts as if it had no overflow.
    pub(crate) fn has_an_overflow(&self) -> bool {
        self.has(OVERFLOW)
            && !(self.is_quorum() && self.text(OVERFLOW) == Some("reject-publish-dlx"))
    }

    /// Has it keep each dead letter until the next queue has confirmed that. Only a quorum queue that
    /// refuses when full can, and what the application has chosen stays.
    pub(crate) fn dead_lettering_at_least_once(self) -> Self {
        let may_refuse = !self.has_an_overflow() || self.text(OVERFLOW) == Some("reject-publish");
        let is_open = self.role != Role::AsWritten && !self.has(DEAD_LETTER_STRATEGY);
        if self.is_quorum() && self.has(DEAD_LETTER_EXCHANGE) && may_refuse && is_open {
            self.argument(DEAD_LETTER_STRATEGY, "at-least-once")
                .argument(OVERFLOW, "reject-publish")
        } else {
            self
        }
    }

    pub(crate) fn dead_letters_at_least_once(&self) -> bool {
        self.asks_for_at_least_once() && self.text(OVERFLOW) == Some("reject-publish")
    }

    fn asks_for_at_least_once(&self) -> bool {
        self.is_quorum() && self.text(DEAD_LETTER_STRATEGY) == Some("at-least-once")
    }

    /// Whether it would drop a message at its delivery limit, and is ours to mend. One that the
    /// application has told to shed old messages would fill a dead-letter queue with those.
    pub(crate) fn needs_a_dead_letter_route(&self) -> bool {
        let sheds = self.has(MESSAGE_TTL) || self.text(OVERFLOW) == Some("drop-head");
        self.role == Role::Application
            && self.is_quorum()
            && !self.has(DEAD_LETTER_EXCHANGE)
            && !sheds
    }

    pub(crate) fn has(&self, argument: &str) -> bool {
        self.arguments.contains_key(argument)
    }

    /// Whether it expires sooner than a pause may well last.
    pub(crate) fn expires_soon(&self) -> bool {
        self.number(EXPIRES).is_some_and(|millis| millis < DAY_MILLIS)
    }

    /// Whether it may be deleted while it has no consumer.
    pub(crate) fn needs_a_consumer(&self) -> bool {
        self.auto_delete || self.exclusive || self.expires_soon()
    }

    /// RabbitMQ 4.3 refuses such a queue.
    pub(crate) fn is_transient(&self) -> bool {
        !self.durable && !self.exclusive
    }

    pub(crate) fn has_single_active_consumer(&self) -> bool {
        self.arguments.get(SINGLE_ACTIVE_CONSUMER) == Some(&HeaderValue::Bool(true))
    }

    pub(crate) fn is_quorum(&self) -> bool {
        self.text(QUEUE_TYPE) == Some("quorum")
    }

    pub(crate) fn is_classic(&self) -> bool {
        self.text(QUEUE_TYPE).is_none_or(|kind| kind == "classic")
    }

    pub(crate) fn text(&self, argument: &str) -> Option<&str> {
        self.arguments.get(argument)?.as_str()
    }

    pub(crate) fn number(&self, argument: &str) -> Option<i64> {
        self.arguments.get(argument)?.as_i64()
    }

    /// How often a message may return to it, unless a policy says otherwise; `None` for no limit.
    pub(crate) fn delivery_limit(&self, version: BrokerVersion) -> Option<u64> {
        version.delivery_limit(self.number(DELIVERY_LIMIT)).filter(|_| self.is_quorum())
    }
}

impl From<&str> for Queue {
    fn from(name: &str) -> Self {
        Self::quorum(name)
    }
}

impl From<&String> for Queue {
    fn from(name: &String) -> Self {
        Self::quorum(name)
    }
}

impl From<String> for Queue {
    fn from(name: String) -> Self {
        Self::quorum(name)
    }
}

/// What the broker says of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStatus {
    /// The messages that wait. Those that a consumer holds are not counted.
    pub messages: u32,
    /// The subscriptions. On a quorum queue, those that stand by for a single active one are not counted.
    pub consumers: u32,
}
