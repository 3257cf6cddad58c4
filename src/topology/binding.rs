use tower_rabbitmq_layers::{HeaderValue, Headers};

/// A route from an exchange to a queue, or to another exchange.
///
/// ```
/// # use tower_rabbitmq::{Exchange, Topology, topology::Binding};
/// let topology = Topology::new()
///     .exchange(Exchange::headers("documents"))
///     .queue("invoices")
///     .binding(Binding::queue("invoices", "documents").argument("kind", "invoice"));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Binding {
    pub(crate) destination: String,
    pub(crate) is_to_exchange: bool,
    pub(crate) exchange: String,
    pub(crate) key: String,
    pub(crate) arguments: Headers,
    /// Whether it would take messages that are meant for other bindings, if it were made before those.
    pub(crate) comes_last: bool,
}

impl Binding {
    /// Brings messages from `exchange` to `queue`.
    pub fn queue(queue: impl Into<String>, exchange: impl Into<String>) -> Self {
        Self {
            destination: queue.into(),
            is_to_exchange: false,
            exchange: exchange.into(),
            key: String::new(),
            arguments: Headers::new(),
            comes_last: false,
        }
    }

    /// Brings messages from the exchange `source` to the exchange `destination`, which routes them on.
    pub fn exchange(destination: impl Into<String>, source: impl Into<String>) -> Self {
        Self { is_to_exchange: true, ..Self::queue(destination, source) }
    }

    /// Sets the routing key or pattern, which is empty by default.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = key.into();
        self
    }

    /// Sets an argument. A headers exchange routes a message that has all of them as headers, or any
    /// one of them if `x-match` is `any`.
    pub fn argument(mut self, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Self {
        self.arguments.insert(name, value);
        self
    }

    pub(crate) fn leads_to_queue(&self, name: &str) -> bool {
        !self.is_to_exchange && self.destination == name
    }

    pub(crate) fn involves_exchange(&self, name: &str) -> bool {
        self.exchange == name || (self.is_to_exchange && self.destination == name)
    }

    /// To the broker, the order of the arguments does not matter.
    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let has_all = |one: &Self, other: &Self| {
            one.arguments.iter().all(|(name, value)| other.arguments.get(name) == Some(value))
        };
        (&self.destination, self.is_to_exchange) == (&other.destination, other.is_to_exchange)
            && (&self.exchange, &self.key) == (&other.exchange, &other.key)
            && has_all(self, other)
            && has_all(other, self)
    }
}
