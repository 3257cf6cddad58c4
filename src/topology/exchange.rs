use tower_rabbitmq_layers::{HeaderValue, Headers};

/// An exchange to declare. It is durable.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Exchange {
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) arguments: Headers,
}

impl Exchange {
    /// An exchange of any type that the broker knows, such as `x-consistent-hash`.
    pub fn new(name: impl Into<String>, kind: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            kind: kind.into(),
            durable: true,
            auto_delete: false,
            arguments: Headers::new(),
        }
    }

    /// Routes by patterns, where `*` is one word and `#` is any number.
    pub fn topic(name: impl Into<String>) -> Self {
        Self::new(name, "topic")
    }

    /// Routes by the exact key.
    pub fn direct(name: impl Into<String>) -> Self {
        Self::new(name, "direct")
    }

    /// Routes to every bound queue.
    pub fn fanout(name: impl Into<String>) -> Self {
        Self::new(name, "fanout")
    }

    /// Routes by a message's headers, which it compares with each [binding's](super::Binding::argument) arguments.
    pub fn headers(name: impl Into<String>) -> Self {
        Self::new(name, "headers")
    }

    /// Sets an argument, such as `alternate-exchange`.
    pub fn argument(mut self, name: impl AsRef<str>, value: impl Into<HeaderValue>) -> Self {
        self.arguments.insert(name, value);
        self
    }
}
