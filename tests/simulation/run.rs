//! Plays a scenario, and records what happened.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tower_rabbitmq::*;

use crate::{
    audit::Record,
    scenario::{Fault, Life, QueueKind, Scenario},
    stack::{Script, key},
};

pub(crate) async fn run(scenario: &Scenario) -> Record {
    let (memory, record) = (MemoryBroker::new(), Arc::new(Mutex::new(Record::default())));
    let script = Script {
        scenario: Arc::new(scenario.clone()),
        record: record.clone(),
        store: Default::default(),
    };

    let producer = Broker::connect(memory.url(), &Shutdown::new()).await.unwrap();
    let topology = match scenario.queue {
        QueueKind::WorkQueue => Topology::new().work_queue("q", &scenario.policy),
        QueueKind::QuorumWithNoDeadLetterExchange => Topology::new().queue("q"),
        QueueKind::Classic => Topology::new().queue(Queue::classic("q")),
    };
    producer.declare(topology).await.unwrap();
    let message =
        |number| Outgoing::to_queue("q", "body").id(number).message_type(key(number).to_string());
    assert!(
        producer
            .publisher()
            .send_all((0..scenario.scripts.len()).map(message))
            .await
            .iter()
            .all(Result::is_ok)
    );
    producer.close().await.unwrap();

    for life in &scenario.lives {
        live(&memory, &script, life, sleep(life.shutdown_at)).await;
    }
    let calm = Life {
        prefetch: 5,
        subscriptions: 1,
        wait_out_backoff: false,
        confirm_delay: Duration::ZERO,
        shutdown_at: Duration::ZERO,
        bound: Duration::from_secs(60),
        faults: Vec::new(),
    };
    live(&memory, &script, &calm, async {
        let settled = timeout(Duration::from_secs(3600), memory.settled()).await;
        record.lock().settled = settled.is_ok();
    })
    .await;

    let mut record = record.lock().clone();
    record.protocol_errors = memory.protocol_errors();
    record.open_connections = memory.connections();
    record.queued = memory.queues().iter().flat_map(|queue| memory.messages(queue)).collect();
    record
}

async fn live(
    memory: &MemoryBroker,
    script: &Script,
    life: &Life,
    until: impl Future<Output = ()>,
) {
    memory.delay_confirms(life.confirm_delay);
    let broker = Broker::connect(memory.url(), &Shutdown::builder().bound(life.bound).build())
        .await
        .unwrap();
    let consumer =
        Consumer::new(&broker, "q").prefetch(life.prefetch).wait_out_backoff(life.wait_out_backoff);
    let running = tokio::spawn(
        Supervisor::new(&broker).group(consumer, life.subscriptions, script.stack()).run(),
    );

    let mut faults = JoinSet::new();
    for &(begins, lasts, fault) in &life.faults {
        faults.spawn(inflict(memory.clone(), script.clone(), begins, lasts, fault));
    }

    until.await;
    script.record.lock().tell("shutdown".to_owned());
    let triggered = Instant::now();
    broker.shutdown().trigger();
    let ended = running.await.unwrap();
    {
        let mut record = script.record.lock();
        record.tell(format!("closed: {ended:?}"));
        record.longest_overrun =
            record.longest_overrun.max(triggered.elapsed().saturating_sub(life.bound));
        record
            .failures
            .extend(ended.err().filter(|error| error.kind() != ErrorKind::DrainCutShort));
    }
    faults.join_all().await;
}

async fn inflict(
    memory: MemoryBroker,
    script: Script,
    begins: Duration,
    lasts: Duration,
    fault: Fault,
) {
    sleep(begins).await;
    script.record.lock().tell(format!("{fault:?} for {lasts:?}"));
    let queues = memory.queues();
    let refuse = |index: usize, how| memory.refuse_publishes(&queues[index % queues.len()], how);
    match fault {
        Fault::Cut => memory.cut_connections(),
        Fault::CancelConsumer => memory.cancel_consumers("q"),
        Fault::Outage => {
            memory.set_reachable(false);
            memory.cut_connections();
        }
        Fault::Refuse(how, index) => refuse(index, Some(how)),
        Fault::Block => memory.block("low on memory"),
        Fault::SlowConfirms => memory.delay_confirms(lasts),
    }
    sleep(lasts).await;
    match fault {
        Fault::Cut | Fault::CancelConsumer => {}
        Fault::Outage => memory.set_reachable(true),
        Fault::Refuse(_, index) => refuse(index, None),
        Fault::Block => memory.unblock(),
        Fault::SlowConfirms => memory.delay_confirms(Duration::ZERO),
    }
}
