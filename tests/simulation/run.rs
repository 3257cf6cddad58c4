//! Plays a scenario under paused time.

use std::{convert::Infallible, fmt, future::pending, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};
use tower_rabbitmq::{
    control::SupervisorHandle,
    memory::Version,
    simulation::custom::{self, Event, Promises, Run, World},
    *,
};

use crate::{
    actor::{Actor, FORWARD_QUEUE},
    faults::inflict,
    generate::LONGEST_WAIT,
    scenario::{Layer, Life, Policy, QueueKind, Scenario, Steer, Then, duration},
    shrink::smaller_than,
    stack::Blueprint,
};

pub(crate) const QUEUE: &str = "q";
const NEIGHBOUR_QUEUE: &str = "neighbour";
const NEIGHBOUR_POLICY: Policy = Policy { max_attempts: 2, first_wait: 1000, rung_threshold: 1000 };
const KEYS: usize = 3;
/// The last process is given up if no work starts for this long.
const PATIENCE: Duration = duration(2 * LONGEST_WAIT);

impl custom::Scenario for Scenario {
    fn play(&self) -> Run {
        Run::of(self.jitter_seed, async |world| play(self, world).await)
    }

    fn smaller(&self) -> impl Iterator<Item = Self> {
        smaller_than(self).into_iter()
    }
}

/// As it is stored in `scenarios/`.
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).unwrap())
    }
}

/// What outlives the processes.
struct Application<'a> {
    scenario: &'a Scenario,
    world: World,
    stack: Blueprint,
    neighbour_stack: Option<Blueprint>,
    shared_permits: usize,
}

async fn play(scenario: &Scenario, world: World) {
    let application = Application::new(scenario, &world);
    world.promise(QUEUE, promises_of(scenario, &application.stack));
    if let Some(stack) = &application.neighbour_stack {
        world.promise(NEIGHBOUR_QUEUE, stack.promises());
    }
    if !scenario.queue.is_temporary() {
        let producer = world.connect("producer", Duration::from_secs(20)).await;
        fill_queues(world.memory(), producer.broker(), scenario).await;
        producer.broker().close().await.unwrap();
        producer.stop().await;
    }

    for (index, life) in scenario.lives.iter().enumerate() {
        let is_last = index + 1 == scenario.lives.len();
        let until = async {
            sleep(duration(life.shutdown_at)).await;
            if is_last {
                world.settle(PATIENCE).await;
            }
        };
        application.live(format!("worker {}", index + 1), life, is_last, until).await;
    }
}

fn promises_of(scenario: &Scenario, stack: &Blueprint) -> Promises {
    let mut promises = stack.promises();
    promises.allows_no_return = scenario.setup.delivery_limit == Some(0);
    promises.length_limit = scenario.setup.length_limit.map(|it| (it.messages, it.overflow()));
    promises.is_classic = !scenario.queue.is_quorum();
    promises.is_temporary = scenario.queue.is_temporary();
    promises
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
        memory.limit_length(QUEUE, limit.messages, limit.overflow());
    }
}

impl<'a> Application<'a> {
    fn new(scenario: &'a Scenario, world: &World) -> Self {
        let memory = world.memory();
        if scenario.setup.counts_as_4_3 {
            memory.behave_as(Version::V4_3);
        }
        if let Some(timeout) = scenario.setup.consumer_timeout {
            memory.set_consumer_timeout(duration(timeout));
        }
        let blueprint = |layers, batch_size, scripts| Blueprint {
            layers,
            batch_size,
            actor: Actor::new(world, scripts, scenario.uses_anyhow),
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
            world: world.clone(),
        }
    }

    /// Runs one process, and shuts it down or kills it when `until` resolves.
    async fn live(
        &self,
        name: String,
        life: &Life,
        is_last: bool,
        until: impl Future<Output = ()>,
    ) {
        let memory = self.world.memory();
        let mut process = self.world.connect(name, duration(life.bound)).await;
        let broker = process.broker().clone();
        if self.scenario.queue.is_temporary() {
            fill_queues(memory, &broker, self.scenario).await;
        }
        memory.delay_confirms(duration(life.confirm_delay));
        memory.delay_acks(duration(life.ack_delay));
        let shared_limit = Arc::new(Semaphore::new(self.shared_permits));
        let supervisor = self.supervisor(&broker, life, &shared_limit);
        let handle = supervisor.handle();
        process.start(supervisor.run().map(|result| match result {
            Err(error) if error.kind() != ErrorKind::DrainCutShort => Err(error),
            _ => Ok(()),
        }));

        let health = Health::new(&broker).without("broker");
        let mut faults = JoinSet::new();
        for &fault in &life.faults {
            faults.spawn(inflict(self.world.clone(), health.clone(), fault));
        }

        let steering = self.steer(&broker, &handle, life, &shared_limit);
        if is_last {
            steering.await;
            until.await;
        } else {
            tokio::select! {
                biased;
                () = until => {}
                never = steering.then(|()| pending::<Infallible>()) => match never {},
            }
        }
        if life.is_killed && !is_last {
            process.crash().await;
        } else {
            process.stop().await;
        }
        faults.join_all().await;
    }

    fn supervisor(
        &self,
        broker: &Broker,
        life: &Life,
        shared_limit: &Arc<Semaphore>,
    ) -> Supervisor {
        let consumer = |queue| self.consumer(broker, queue, life);
        let supervisor = Supervisor::new(broker).group(
            consumer(QUEUE),
            life.subscriptions,
            self.stack.build(shared_limit),
        );
        match &self.neighbour_stack {
            Some(stack) => {
                supervisor.consumer(consumer(NEIGHBOUR_QUEUE), stack.build(shared_limit))
            }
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
            self.world.add(Event::Note(format!("Steering: {steer:?}")));
            match steer {
                Steer::PauseFor(time) => {
                    self.world.add(Event::Paused { queue: QUEUE.to_owned(), is_paused: true });
                    consumer.pause();
                    sleep(duration(time)).await;
                    self.world.add(Event::Paused { queue: QUEUE.to_owned(), is_paused: false });
                    consumer.resume();
                }
                Steer::Resize(prefetch) => {
                    let is_refused = consumer.set_prefetch(prefetch).is_err();
                    assert_eq!(is_refused, self.scenario.queue.is_temporary());
                }
                Steer::Restart => {
                    self.world.add(Event::StopBegan {
                        queue: QUEUE.to_owned(),
                        bound: duration(life.bound),
                    });
                    let failure = consumer.stop().await.err();
                    assert!(failure.is_none_or(|it| it.kind() == ErrorKind::DrainCutShort));
                    self.world.add(Event::Stopped);
                    let stack = self.stack.build(shared_limit);
                    let next = self.consumer(broker, QUEUE, life);
                    supervisor.add_group(next, life.subscriptions, stack).await.unwrap();
                }
            }
        }
    }
}
