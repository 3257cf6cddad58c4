//! Plays a scenario under paused time.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tower_rabbitmq::*;

use crate::{
    actor::{Actor, FORWARD_QUEUE},
    audit::{Audit, Promises},
    generate::LONGEST_WAIT,
    probe::{Event, Probe, Timeline},
    scenario::{Fault, FaultKind, Layer, Life, Policy, QueueKind, Scenario, Then, duration},
    stack::Blueprint,
};

const QUEUE: &str = "q";
const NEIGHBOUR_QUEUE: &str = "neighbour";
const NEIGHBOUR_POLICY: Policy = Policy { max_attempts: 2, first_wait: 1000, rung_threshold: 1000 };
const KEYS: usize = 3;
/// The last process is given up if no work starts for this long.
const PATIENCE: Duration = duration(2 * LONGEST_WAIT);
/// Scripts are finite, so a run that starts this much work is going round in circles.
const MOST_WORK: usize = 100_000;

/// What a scenario came to.
#[derive(Clone)]
pub(crate) struct Run {
    pub(crate) timeline: Timeline,
    pub(crate) promises: BTreeMap<String, Promises>,
}

impl Run {
    pub(crate) fn of(scenario: &Scenario) -> Self {
        fastrand::seed(scenario.jitter_seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(play(scenario))
    }

    pub(crate) fn audit(&self) -> Audit {
        Audit::of(&self.timeline, self.promises.clone())
    }
}

/// What outlives the processes.
struct World {
    memory: MemoryBroker,
    probe: Probe,
    stack: Blueprint,
    neighbour_stack: Option<Blueprint>,
    shared_permits: usize,
}

async fn play(scenario: &Scenario) -> Run {
    let world = World::new(scenario);
    fill_queues(&world.memory, scenario).await;

    let (last, earlier) = scenario.lives.split_last().expect("a scenario has a process");
    for life in earlier {
        world.live(life, sleep(duration(life.shutdown_at))).await;
    }
    let finishing = async {
        sleep(duration(last.shutdown_at)).await;
        world.finish_the_work().await
    };
    let is_finished = world.live(last, finishing).await;

    let mut promises = BTreeMap::from([(QUEUE.to_owned(), world.stack.promises())]);
    promises.extend(world.neighbour_stack.map(|it| (NEIGHBOUR_QUEUE.to_owned(), it.promises())));
    Run { timeline: world.probe.finish(is_finished), promises }
}

async fn fill_queues(memory: &MemoryBroker, scenario: &Scenario) {
    let mut topology = match scenario.queue {
        QueueKind::WorkQueue => Topology::new().work_queue(QUEUE, &scenario.policy.build()),
        QueueKind::QuorumWithNoDeadLetterExchange => Topology::new().queue(QUEUE),
        QueueKind::Classic => Topology::new().queue(Queue::classic(QUEUE)),
    };
    let scripts = scenario.messages.iter().chain(&scenario.neighbours);
    if scripts
        .flat_map(|script| &script.steps)
        .any(|step| matches!(step.1, Then::AckAndForward | Then::AckAndPublish))
    {
        topology = topology.queue(FORWARD_QUEUE);
    }
    if !scenario.neighbours.is_empty() {
        topology = topology.work_queue(NEIGHBOUR_QUEUE, &NEIGHBOUR_POLICY.build());
    }
    let numbered = |queue, count| {
        (0..count).map(move |id: usize| {
            Outgoing::to_queue(queue, "body").id(id).message_type((id % KEYS).to_string())
        })
    };
    let messages = numbered(QUEUE, scenario.messages.len())
        .chain(numbered(NEIGHBOUR_QUEUE, scenario.neighbours.len()));

    let producer = Broker::connect(memory.url(), &Shutdown::new()).await.unwrap();
    producer.declare(topology).await.unwrap();
    assert!(producer.publisher().send_all(messages).await.iter().all(Result::is_ok));
    producer.close().await.unwrap();
}

impl World {
    fn new(scenario: &Scenario) -> Self {
        let memory = MemoryBroker::new();
        let probe = Probe::new(&memory);
        let blueprint = |layers, batch_size, scripts| Blueprint {
            layers,
            batch_size,
            actor: Actor::new(&probe, scripts, scenario.uses_anyhow),
            store: Default::default(),
        };
        let shared_permits = scenario.layers.iter().find_map(|layer| match *layer {
            Layer::SharedLimit(permits) => Some(permits),
            _ => None,
        });
        let mut neighbour_layers = vec![Layer::Retry(NEIGHBOUR_POLICY)];
        neighbour_layers.extend(shared_permits.map(Layer::SharedLimit));
        Self {
            stack: blueprint(scenario.layers.clone(), scenario.batch_size, &scenario.messages),
            neighbour_stack: (!scenario.neighbours.is_empty())
                .then(|| blueprint(neighbour_layers, None, &scenario.neighbours)),
            shared_permits: shared_permits.unwrap_or(0),
            memory,
            probe,
        }
    }

    /// Runs one process, and shuts it down when `until` resolves.
    async fn live<T>(&self, life: &Life, until: impl Future<Output = T>) -> T {
        self.memory.delay_confirms(duration(life.confirm_delay));
        let bound = duration(life.bound);
        let shutdown = Shutdown::builder().bound(bound).build();
        let broker = Broker::connect(self.memory.url(), &shutdown).await.unwrap();
        let running = tokio::spawn(self.supervisor(&broker, life).run());

        let mut faults = JoinSet::new();
        for &fault in &life.faults {
            faults.spawn(inflict(self.memory.clone(), self.probe.clone(), fault));
        }

        let result = until.await;
        self.probe.add(Event::DrainBegan { bound });
        shutdown.trigger();
        let failure =
            running.await.unwrap().err().filter(|it| it.kind() != ErrorKind::DrainCutShort);
        self.probe.add(Event::ProcessEnded { failure: failure.map(|error| error.to_string()) });
        faults.join_all().await;
        result
    }

    fn supervisor(&self, broker: &Broker, life: &Life) -> Supervisor {
        let shared_limit = Arc::new(Semaphore::new(self.shared_permits));
        let probed = |blueprint: &Blueprint| self.probe.around(blueprint.build(&shared_limit));
        let consumer = |queue| {
            Consumer::new(broker, queue)
                .prefetch(life.prefetch)
                .wait_out_backoff(life.wait_out_backoff)
        };
        let supervisor =
            Supervisor::new(broker).group(consumer(QUEUE), life.subscriptions, probed(&self.stack));
        match &self.neighbour_stack {
            Some(stack) => supervisor.consumer(consumer(NEIGHBOUR_QUEUE), probed(stack)),
            None => supervisor,
        }
    }

    /// Whether the queues were emptied.
    async fn finish_the_work(&self) -> bool {
        loop {
            let before = self.probe.work_started();
            if timeout(PATIENCE, self.memory.settled()).await.is_ok() {
                return true;
            }
            if self.probe.work_started() == before || before > MOST_WORK {
                return false;
            }
        }
    }
}

async fn inflict(memory: MemoryBroker, probe: Probe, Fault { begins, lasts, kind }: Fault) {
    sleep(duration(begins)).await;
    probe.add(Event::Note(format!("Fault: {kind:?} for {lasts} ms")));
    let mut queues = memory.queues();
    queues.retain(|queue| queue.starts_with(QUEUE));
    let queue = |index: usize| &queues[index % queues.len()];
    match kind {
        FaultKind::Cut => memory.cut_connections(),
        FaultKind::CancelConsumer => memory.cancel_consumers(QUEUE),
        FaultKind::Outage => {
            memory.set_reachable(false);
            memory.cut_connections();
        }
        FaultKind::Nack(index) => memory.refuse_publishes(queue(index), Some(PublishFault::Nack)),
        FaultKind::Return(index) => {
            memory.refuse_publishes(queue(index), Some(PublishFault::Return))
        }
        FaultKind::Stall(index) => memory.stall_queue(queue(index), true),
        FaultKind::Block => memory.block("low on memory"),
        FaultKind::SlowConfirms => memory.delay_confirms(duration(lasts)),
    }
    sleep(duration(lasts)).await;
    match kind {
        FaultKind::Cut | FaultKind::CancelConsumer => {}
        FaultKind::Outage => memory.set_reachable(true),
        FaultKind::Nack(index) | FaultKind::Return(index) => {
            memory.refuse_publishes(queue(index), None)
        }
        FaultKind::Stall(index) => memory.stall_queue(queue(index), false),
        FaultKind::Block => memory.unblock(),
        FaultKind::SlowConfirms => memory.delay_confirms(Duration::ZERO),
    }
}
