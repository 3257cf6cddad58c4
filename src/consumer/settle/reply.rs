//! Sends one of an outcome's publishes, which may be a reply to an address in Spring AMQP's form.

use tower_rabbitmq_layers::{Outgoing, PublishError, PublishErrorKind, format::names};

use crate::publisher::Publisher;

/// Spring writes a reply address as `exchange/key`, and a queue's name may have a slash too. So the
/// reply goes to the queue if there is one, and otherwise to the exchange.
pub(super) async fn send(
    publisher: &Publisher,
    mut outgoing: Outgoing,
) -> Result<(), PublishError> {
    let Some((exchange, key)) = as_exchange_and_key(&outgoing) else {
        return publisher.send_patiently(outgoing).await;
    };
    match publisher.send_patiently(outgoing.clone()).await {
        Err(error) if error.kind() == PublishErrorKind::Unroutable => {}
        sent => return sent,
    }
    outgoing.set_address(exchange, key);
    match publisher.send_patiently(outgoing.mandatory(false)).await {
        // There is no such exchange either, so the caller has gone.
        Err(error) if error.kind() == PublishErrorKind::Unroutable => Ok(()),
        // The broker has just answered, so the login may not write there. That is not waited for without end.
        Err(error) if error.kind() == PublishErrorKind::NotSent => {
            Err(PublishError::new(PublishErrorKind::Unroutable, error))
        }
        sent => sent,
    }
}

fn as_exchange_and_key(outgoing: &Outgoing) -> Option<(String, String)> {
    let (exchange, key) = outgoing.routing_key().split_once('/')?;
    let is_a_reply = outgoing.exchange().is_empty()
        && outgoing.properties().headers.contains_key(names::IS_REPLY);
    // The reply layer makes only such a reply mandatory.
    (is_a_reply && outgoing.is_mandatory()).then(|| (exchange.to_owned(), key.to_owned()))
}
