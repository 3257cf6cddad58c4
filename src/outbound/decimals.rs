//! Keeps a message that has a decimal header from ending the publishing connection.
//!
//! RabbitMQ crashes when it converts a decimal for a stream, and AMQP cannot ask where an exchange
//! leads. So such a message goes alone on a spare connection, until its route has taken one.

use std::{
    collections::HashSet,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tower_rabbitmq_layers::{HeaderValue, PublishError, PublishErrorKind};

use crate::{
    link::Link,
    transport::{Confirm, Connection, PublishRequest},
    wire::{Content, refusal::not_sent},
};

/// Routing keys can be computed without limit. Forgetting one costs a trial.
const MOST_ROUTES: usize = 4096;
const CRASHES_WITHIN: Duration = Duration::from_secs(1);
/// A publish can hear of the end of its connection just before the cause is known.
const CAUSE_FOLLOWS_WITHIN: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Decimals {
    /// It is locked for as long as a trial lasts, so that a crash has one suspect.
    spare: tokio::sync::Mutex<Option<Arc<dyn Connection>>>,
    proven: Mutex<Proven>,
}

/// A stream may be bound later, and its crash then ends the connection, so proof lasts only that long.
#[derive(Default)]
struct Proven {
    on: Option<Weak<dyn Connection>>,
    routes: HashSet<(String, String)>,
}

impl Decimals {
    pub(super) fn needs_a_trial(&self, content: &Content, usual: &Arc<dyn Connection>) -> bool {
        if decimal_in(content).is_none() {
            return false;
        }
        let (mut proven, usual) = (self.proven.lock(), Arc::downgrade(usual));
        if !proven.on.as_ref().is_some_and(|it| it.ptr_eq(&usual))
            || proven.routes.len() > MOST_ROUTES
        {
            *proven = Proven { on: Some(usual), routes: HashSet::new() };
        }
        !proven.routes.contains(&route_of(content))
    }

    /// Sends it, and waits until the broker has taken it or has crashed. A login that may have no spare uses the `usual` connection.
    pub(super) async fn try_out(
        &self,
        (request, mut confirm): (PublishRequest, Confirm),
        link: &Link,
        usual: Arc<dyn Connection>,
        deadline: Instant,
    ) -> Result<Confirm, PublishError> {
        let its_turn = async {
            let mut spare = self.spare.lock().await;
            if spare.as_ref().is_none_or(|it| it.status().read(|it| it.lost.is_some())) {
                let note = |cause: &_| tracing::warn!(%cause, "no spare connection, so a decimal takes its chance");
                *spare = link.dial_a_spare().await.inspect_err(note).ok();
            }
            spare
        };
        let spare = timeout_at(deadline, its_turn).await;
        let spare =
            spare.map_err(|_| not_sent("other messages with decimals are still on trial"))?;
        let (connection, content) = (spare.clone().unwrap_or(usual), request.content.clone());
        connection.publish(request);
        let answer = tokio::select! {
            biased;
            answer = confirm.by_the_deadline() => answer,
            true = outlives_a_publish(&*connection) => None,
        };
        let Some(Err(failure)) = answer else {
            self.proven.lock().routes.insert(route_of(&content));
            return Ok(if answer.is_some() { Confirm::given() } else { confirm });
        };
        if failure.kind() != PublishErrorKind::Unknown || !has_crashed(&*connection).await {
            return Err(failure);
        }
        let header = decimal_in(&content).unwrap_or_default();
        let why = format_args!(
            "RabbitMQ cannot write the decimal in the header {header:?} to a stream; send it as text"
        );
        Err(PublishError::new(PublishErrorKind::Invalid, why))
    }

    pub(super) async fn close(&self) {
        if let Some(spare) = self.spare.try_lock().ok().and_then(|mut spare| spare.take()) {
            spare.close().await;
        }
    }
}

/// A stalled queue may never confirm, and other trials must not wait for that. A crash comes as soon
/// as the publish is routed, and a new channel takes two round trips for that.
async fn outlives_a_publish(connection: &dyn Connection) -> bool {
    let has_answered = connection.ping().await.is_ok() && connection.ping().await.is_ok();
    sleep(CRASHES_WITHIN).await;
    has_answered && connection.ping().await.is_ok()
}

async fn has_crashed(connection: &dyn Connection) -> bool {
    let lost = connection.status().wait_for(|status| status.lost.clone());
    timeout(CAUSE_FOLLOWS_WITHIN, lost).await.is_ok_and(|cause| cause.is_a_crash())
}

fn route_of(content: &Content) -> (String, String) {
    (content.exchange.clone(), content.routing_key.clone())
}

/// The name of a header that holds one.
fn decimal_in(content: &Content) -> Option<&str> {
    content
        .properties
        .headers
        .iter()
        .find(|(_, value)| holds_a_decimal(value))
        .map(|(name, _)| name)
}

fn holds_a_decimal(value: &HeaderValue) -> bool {
    match value {
        HeaderValue::Decimal { .. } => true,
        HeaderValue::Array(values) => values.iter().any(holds_a_decimal),
        HeaderValue::Table(table) => table.iter().any(|(_, value)| holds_a_decimal(value)),
        _ => false,
    }
}
