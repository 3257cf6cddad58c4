use tower_rabbitmq_layers::{HeaderValue, Headers, format::new_id};

use super::SideNames;
use crate::wire::BrokerVersion;

pub(crate) const EXPIRES: &str = "x-expires";
/// Long enough for a broker to restart.
const TEMPORARY_EXPIRES_MILLIS: i32 = 5 * 60 * 1000;
const DAY_MILLIS: i64 = 24 * 3600 * 1000;
const SINGLE_ACTIVE_CONSUMER: &str = "x-single-active-consumer";
pub(crate) const QUEUE_TYPE: &str = "x-queue-type";
pub(crate) const DELIVERY_LIMIT: &str = "x-delivery-limit";

/// A queue to declare. It is durable.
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
}

/// What a queue is for, which decides what happens if it exists with other arguments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// The application chose its arguments.
    Application,
    /// The same, and nothing may be added to them.
    AsWritten,
    /// The application's too, but for one process, and with no side queues of its own.
    Temporary,
    /// A dead-letter or parked queue.
    SetAside,
    Rung,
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
        }
    }

    /// A queue of this process's own, for broadcasts. Its [name](Self::name) is `prefix`, a dot and a
    /// random part.
    ///
    /// It is a quorum queue, so it keeps its messages through a reconnect. [`Broker::close`](crate::Broker::close)
    /// deletes it, and RabbitMQ does so once it has had no consumer for five minutes.
    ///
    /// It gets no side queues. Retries wait in the consumer, and **a message that fails for good is
    /// logged, counted and dropped**, unless you [name](Self::side_names) a queue for such messages.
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

    /// Delivers to one consumer at a time, which keeps order across replicas.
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
    /// The subscriptions.
    pub consumers: u32,
}
