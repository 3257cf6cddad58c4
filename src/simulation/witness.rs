//! Records each call of a process's stacks, and its answer.

use std::sync::Arc;

use futures_util::FutureExt;
use tower_rabbitmq_layers::{Message, Outcome};

use super::{event::Event, process::Life, world::World};
use crate::{
    broker::witness::{Answer, Witness},
    transport::memory::record::delivery_number,
};

impl Witness for Life {
    fn watch(self: Arc<Self>, message: &Message, call: &mut dyn FnMut() -> Answer) -> Answer {
        // A call with a withdrawn message only passes a permit on.
        let delivery = delivery_number(message).filter(|_| !message.is_withdrawn());
        let record = delivery.map(|delivery| Call::begin(&self.world, delivery, message));
        let answer = call();
        let note = move |outcome: Outcome| {
            if let Some(mut record) = record {
                record.outcome = Some(without_side_effects(&outcome));
            }
            outcome
        };
        async move { self.while_alive(answer).await }.map(note).boxed()
    }
}

/// An outcome can hold a claim, a permit or a turn until it is dropped, which a clone would put off.
fn without_side_effects(outcome: &Outcome) -> Outcome {
    let mut copy = Outcome::ack().with_verdict(outcome.verdict());
    if outcome.error().is_some() {
        copy = copy.with_error(outcome.error_text());
    }
    if let Some(delay) = outcome.delay() {
        copy = copy.with_delay(delay);
    }
    if let Some(destination) = outcome.destination() {
        copy = copy.with_destination(destination.clone());
    }
    outcome.publishes().iter().cloned().fold(copy, Outcome::and_publish)
}

/// Records how a call ended when it is dropped.
struct Call {
    world: World,
    delivery: u64,
    outcome: Option<Outcome>,
}

impl Call {
    fn begin(world: &World, delivery: u64, message: &Message) -> Self {
        world.add(Event::Called { delivery, attempt: message.envelope().attempt() });
        Self { world: world.clone(), delivery, outcome: None }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let delivery = self.delivery;
        self.world.add(match self.outcome.take() {
            Some(outcome) => Event::Answered { delivery, outcome },
            None => Event::CallDropped { delivery },
        });
    }
}
