//! Plays a scenario under paused time.

use std::{collections::BTreeMap, convert::Infallible, future::pending, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};
use tower_rabbitmq::{
    control::SupervisorHandle,
    memory::{Overflow, Version},
    *,
};

use crate::{
    actor::{Actor, FORWARD_QUEUE},
    audit::{Promises, QueueRules, Violation, audit},
    faults::inflict,
    generate::LONGEST_WAIT,
    probe::{Event, Probe, Timeline},
    scenario::{Layer, Life, Policy, QueueKind, Scenario, Steer, Then, duration},
    stack::Blueprint,
};

pub(crate) const QUEUE: &str = "q";
const PROCESS: &str = "worker";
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

    pub(crate) fn violations(&self) -> Vec<Violation> {
        audit(&self.timeline, &self.promises)
    }
}

/// What outlives the processes.
struct World<'a> {
    scenario: &'a Scenario,
    memory: MemoryBroker,
    probe: Probe,
    stack: Blueprint,
    neighbour_stack: Option<Blueprint>,
    shared_permits: usize,
}

async fn play(scenario: &Scenario) -> Run {
    let world = World::new(scenario);
    if !scenario.queue.is_temporary() {
        let producer = Broker::connect(world.memory.url(), &Shutdown::new()).await.unwrap();
        fill_queues(&world.memory, &producer, scenario).await;
        producer.close().await.unwrap();
    }

    let (last, earlier) = scenario.lives.split_last().expect("a scenario has a process");
    for life in earlier {
        world.live(life, false, sleep(duration(life.shutdown_at))).await;
    }
    let finishing = async {
        sleep(duration(last.shutdown_at)).await;
        world.finish_the_work().await
    };
    let is_finished = world.live(last, true, finishing).await;

    let mut promises =
        BTreeMap::from([(QUEUE.to_owned(), world.stack.promises(rules_of(scenario)))]);
    if let Some(stack) = world.neighbour_stack {
        promises.insert(NEIGHBOUR_QUEUE.to_owned(), stack.promises(QueueRules::default()));
    }
    Run { timeline: world.probe.finish(is_finished), promises }
}

fn rules_of(scenario: &Scenario) -> QueueRules {
    QueueRules {
        allows_no_return: scenario.setup.delivery_limit == Some(0),
        length_limit: scenario.setup.length_limit,
        is_classic: !scenario.queue.is_quorum(),
        is_temporary: scenario.queue.is_temporary(),
    }
}

async fn fill_queues(memory: &MemoryBroker, producer: &Broker, scenario: &Scenario) {
    let quorum = match scenario.setup.delivery_limit {
        Some(limit) => Queue::quorum(QUEUE).argument("x-delivery-limit", i32::from(limit)),
        None => Queue::quorum(QUEUE),
    };
    let mut topology = match scenario.queue {
        QueueKind::WorkQueue => Topology::new().work_queue(quorum, &scenario.policy.build()),
        QueueKind::QuorumWithNoDeadLetterExchange => Topology::new().queue(quorum),
        QueueKind::Classic => Topology::new().queue(Queue::classic(QUEUE)),
        QueueKind::Exclusive => Topology::new().queue(Queue::classic(QUEUE).exclusive()),
        QueueKind::AutoDelete => Topology::new().queue(Queue::classic(QUEUE).auto_delete()),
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

    producer.declare(topology).await.unwrap();
    assert!(producer.publisher().send_all(messages).await.iter().all(Result::is_ok));
    if let Some(limit) = scenario.setup.length_limit {
        let overflow = if limit.drops_head { Overflow::DropHead } else { Overflow::RejectPublish };
        memory.limit_length(QUEUE, limit.messages, overflow);
    }
}

impl<'a> World<'a> {
    fn new(scenario: &'a Scenario) -> Self {
        let memory = MemoryBroker::new();
        if scenario.setup.counts_as_4_3 {
            memory.behave_as(Version::V4_3);
        }
        if let Some(timeout) = scenario.setup.consumer_timeout {
            memory.set_consumer_timeout(duration(timeout));
        }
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
            scenario,
            memory,
            probe,
        }
    }

    /// Runs one process, and shuts it down or kills it when `until` resolves.
    async fn live<T>(&self, life: &Life, is_last: bool, until: impl Future<Output = T>) -> T {
        let bound = duration(life.bound);
        let shutdown = Shutdown::builder().bound(bound).build();
        let broker =
            Broker::builder(self.memory.url()).name(PROCESS).connect(&shutdown).await.unwrap();
        if self.scenario.queue.is_temporary() {
            fill_queues(&self.memory, &broker, self.scenario).await;
        }
        self.memory.delay_confirms(duration(life.confirm_delay));
        self.memory.delay_acks(duration(life.ack_delay));
        let shared_limit = Arc::new(Semaphore::new(self.shared_permits));
        let supervisor = self.supervisor(&broker, life, &shared_limit);
        let handle = supervisor.handle();
        let running = tokio::spawn(supervisor.run());

        let health = Health::new(&broker).without("broker");
        let mut faults = JoinSet::new();
        for &fault in &life.faults {
            faults.spawn(inflict(self.memory.clone(), self.probe.clone(), health.clone(), fault));
        }

        let steering = self.steer(&broker, &handle, life, &shared_limit);
        let result = if is_last {
            steering.await;
            until.await
        } else {
            tokio::select! {
                biased;
                result = until => result,
                never = steering.then(|()| pending::<Infallible>()) => match never {},
            }
        };
        let failure = if life.is_killed && !is_last {
            self.memory.kill(PROCESS);
            running.abort();
            running.await.ok().and_then(Result::err)
        } else {
            self.probe.add(Event::DrainBegan { bound });
            shutdown.trigger();
            running.await.unwrap().err().filter(|it| it.kind() != ErrorKind::DrainCutShort)
        };
        self.probe.add(Event::ProcessEnded { failure: failure.map(|error| error.to_string()) });
        faults.join_all().await;
        result
    }

    fn supervisor(
        &self,
        broker: &Broker,
        life: &Life,
        shared_limit: &Arc<Semaphore>,
    ) -> Supervisor {
        let probed = |blueprint: &Blueprint| self.probe.around(blueprint.build(shared_limit));
        let consumer = |queue| self.consumer(broker, queue, life);
        let supervisor =
            Supervisor::new(broker).group(consumer(QUEUE), life.subscriptions, probed(&self.stack));
        match &self.neighbour_stack {
            Some(stack) => supervisor.consumer(consumer(NEIGHBOUR_QUEUE), probed(stack)),
            None => supervisor,
        }
    }

    fn consumer(&self, broker: &Broker, queue: &str, life: &Life) -> Consumer {
        let consumer = Consumer::new(broker, queue)
            .prefetch(life.prefetch)
            .wait_out_backoff(life.wait_out_backoff);
        match self.scenario.setup.consumer_timeout {
            Some(timeout) => consumer.consumer_timeout(duration(timeout)),
            None => consumer,
        }
    }

    /// Takes the life's steps one after another, each after its wait.
    async fn steer(
        &self,
        broker: &Broker,
        supervisor: &SupervisorHandle,
        life: &Life,
        shared_limit: &Arc<Semaphore>,
    ) {
        for &(wait, steer) in &life.steering {
            sleep(duration(wait)).await;
            let consumer = supervisor.consumer(QUEUE).expect("it has not been removed");
            self.probe.add(Event::Note(format!("Steering: {steer:?}")));
            match steer {
                Steer::PauseFor(time) => {
                    self.probe.add(Event::Paused { queue: QUEUE, is_paused: true });
                    consumer.pause();
                    sleep(duration(time)).await;
                    self.probe.add(Event::Paused { queue: QUEUE, is_paused: false });
                    consumer.resume();
                }
                Steer::Resize(prefetch) => {
                    let is_refused = consumer.set_prefetch(prefetch).is_err();
                    assert_eq!(is_refused, self.scenario.queue.is_temporary());
                }
                Steer::Restart => {
                    self.probe.add(Event::StopBegan { queue: QUEUE, bound: duration(life.bound) });
                    let failure = consumer.stop().await.err();
                    assert!(failure.is_none_or(|it| it.kind() == ErrorKind::DrainCutShort));
                    self.probe.add(Event::Stopped);
                    let stack = self.probe.around(self.stack.build(shared_limit));
                    let next = self.consumer(broker, QUEUE, life);
                    supervisor.add_group(next, life.subscriptions, stack).await.unwrap();
                }
            }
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
