use bytes::Bytes;
use tower_rabbitmq_layers::{
    HeaderValue, Message, MessageBuilder, Outgoing, Properties, PublishError, format::limits,
};

/// A message and its route.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Content {
    pub(crate) exchange: String,
    pub(crate) routing_key: String,
    pub(crate) properties: Properties,
    pub(crate) body: Bytes,
}

impl Content {
    pub(crate) fn to_queue(queue: impl Into<String>, properties: Properties, body: Bytes) -> Self {
        Self { exchange: String::new(), routing_key: queue.into(), properties, body }
    }

    /// Refuses what would close the channel or the connection under its neighbours.
    pub(crate) fn check(&self, frame_size: usize) -> Result<(), PublishError> {
        limits::check(&self.exchange, &self.routing_key, &self.properties, frame_size)
    }

    /// Every key that the broker routes it by: those in the `CC` and `BCC` headers, and its own.
    pub(crate) fn routing_keys(&self) -> impl Iterator<Item = &str> {
        let copies =
            ["CC", "BCC"].into_iter().filter_map(|name| match self.properties.headers.get(name) {
                Some(HeaderValue::Array(keys)) => Some(keys.iter().filter_map(HeaderValue::as_str)),
                _ => None,
            });
        copies.flatten().chain([self.routing_key.as_str()])
    }

    pub(crate) fn into_message(self) -> MessageBuilder {
        Message::builder()
            .route(self.exchange, self.routing_key)
            .properties(self.properties)
            .body(self.body)
    }
}

impl From<Outgoing> for Content {
    fn from(mut outgoing: Outgoing) -> Self {
        Self {
            exchange: outgoing.exchange().to_owned(),
            routing_key: outgoing.routing_key().to_owned(),
            properties: std::mem::take(outgoing.properties_mut()),
            body: outgoing.body().clone(),
        }
    }
}
