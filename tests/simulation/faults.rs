//! Does a scenario's faults to the broker.

use std::time::Duration;

use tokio::time::sleep;
use tower_rabbitmq::{
    Broker, Health, PublishFault,
    memory::Access,
    simulation::custom::{Event, World},
};

use crate::{
    run::QUEUE,
    scenario::{Fault, FaultKind, duration},
    store::Store,
};

pub(crate) async fn inflict(world: World, broker: Broker, store: Store, fault: Fault) {
    let Fault { begins, lasts, kind } = fault;
    let memory = world.memory();
    sleep(duration(begins)).await;
    // A consumer does not start without that permission, which has a test of its own.
    if matches!(kind, FaultKind::RefuseWriting) && broker.subscribed().await.is_err() {
        return;
    }
    world.add(Event::Fault(format!("{kind:?} for {lasts} ms")));
    let mut queues = memory.queues();
    queues.retain(|queue| queue.starts_with(QUEUE));
    let queue =
        |index: usize| queues.get(index % queues.len().max(1)).map_or(QUEUE, String::as_str);
    let set = |is_on: bool| match kind {
        FaultKind::Cut if is_on => memory.cut_connections(),
        FaultKind::CancelConsumer if is_on => memory.cancel_consumers(QUEUE),
        FaultKind::Cut | FaultKind::CancelConsumer => {}
        FaultKind::Outage if is_on => {
            memory.set_reachable(false);
            memory.cut_connections();
        }
        FaultKind::Outage => memory.set_reachable(true),
        FaultKind::Restart if is_on => memory.stop(),
        FaultKind::Restart => memory.start(),
        FaultKind::Nack(index) => {
            memory.refuse_publishes(queue(index), is_on.then_some(PublishFault::Nack))
        }
        FaultKind::Return(index) => {
            memory.refuse_publishes(queue(index), is_on.then_some(PublishFault::Return))
        }
        FaultKind::Stall(index) => memory.stall_queue(queue(index), is_on),
        FaultKind::Block if is_on => memory.block("low on memory"),
        FaultKind::Block => memory.unblock(),
        FaultKind::SlowConfirms => {
            memory.delay_confirms(if is_on { duration(lasts) } else { Duration::ZERO })
        }
        FaultKind::RefuseWriting => memory.refuse_access(Access::Write, "amq.default", is_on),
        FaultKind::SilentStore => store.set_silent(is_on),
        FaultKind::LowerSizeLimit => {
            memory.set_max_message_size(if is_on { 0 } else { usize::MAX })
        }
    };

    set(true);
    sleep(duration(lasts)).await;
    let report = Health::new(&broker).without("broker").report().await;
    let exists = memory.queues().iter().any(|queue| queue == QUEUE);
    world.add(Event::HealthChecked {
        status: report.status(),
        detail: report.detail().to_owned(),
        queue: QUEUE.to_owned(),
        waiting: if exists { memory.messages(QUEUE).len() } else { 0 },
    });
    set(false);
}
