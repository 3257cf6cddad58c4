//! Plays a scenario under paused time.

use std::{
    convert::Infallible,
    fmt,
    future::pending,
    iter::{once, repeat_n},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{sync::Semaphore, task::JoinSet, time::sleep};
use tower_rabbitmq::{
    control::SupervisorHandle,
    memory::{Access, Version},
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
    store::Store,
};

pub(crate) const QUEUE: &str = "q";
const NEIGHBOUR_QUEUE: &str = "neighbour";
const NEIGHBOUR_POLICY: Policy = Policy { max_attempts: 2, first_wait: 1000, rung_threshold: 1000 };
const KEYS: usize = 3;
/// A message is parked at 15 returns, and so is each duplicate of it that a fault has made. They take turns.
const MOST_CRASHES: usize = 300;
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

    world.memory().refuse_access(Access::Configure, QUEUE, scenario.setup.hides_arguments);

    let (last, earlier) = scenario.lives.split_last().expect("a scenario has a life");
    let mut names = (1..).map(|number| format!("worker {number}"));
    for (life, name) in earlier.iter().zip(&mut names) {
        application.live(name, life, false).await;
    }
    let after_a_crash = Life { faults: Vec::new(), steering: Vec::new(), ..last.clone() };
    for (life, name) in once(last).chain(repeat_n(&after_a_crash, MOST_CRASHES)).zip(names) {
        if application.live(name, life, true).await == End::AsPlanned {
            return;
        }
    }
    world.add(Event::GaveUp("a message keeps crashing the process".to_owned()));
}

#[derive(PartialEq)]
enum End {
    AsPlanned,
    Crashed,
}

fn promises_of(scenario: &Scenario, stack: &Blueprint) -> Promises {
    let mut promises = stack.promises();
    promises.delivery_limit = scenario.setup.delivery_limit.map(u32::from);
    promises.length_limit = scenario.setup.length_limit.map(|it| (it.messages, it.overflow()));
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
        QueueKind::ReplicatedWorkQueue => {
            Topology::new().replicated_work_queue(quorum, &scenario.policy.build())
        }
        QueueKind::Plain => Topology::new().queue(quorum),
        QueueKind::QuorumWithNoDeadLetterExchange => Topology::new().queue(quorum.as_written()),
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
            store: Store::new(world),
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

    /// Runs one process until its time is up, or a message kills it. The last stays for all the work.
    async fn live(&self, name: String, life: &Life, is_last: bool) -> End {
        let crash = self.stack.actor.crash.notified();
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

        let mut faults = JoinSet::new();
        for &fault in &life.faults {
            faults.spawn(inflict(
                self.world.clone(),
                broker.clone(),
                self.stack.store.clone(),
                fault,
            ));
        }

        let steering = self.steer(&broker, &handle, life, &shared_limit);
        let living = async {
            if is_last {
                steering.await;
                sleep(duration(life.shutdown_at)).await;
                self.world.settle(PATIENCE).await;
            } else {
                tokio::select! {
                    biased;
                    () = sleep(duration(life.shutdown_at)) => {}
                    never = steering.then(|()| pending::<Infallible>()) => match never {},
                }
            }
        };
        let end = tokio::select! {
            biased;
            () = crash => End::Crashed,
            () = living => End::AsPlanned,
        };
        if end == End::Crashed || (life.is_killed && !is_last) {
            process.crash().await;
        } else {
            process.stop().await;
        }
        broker.shutdown().trigger();
        faults.join_all().await;
        end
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
                    consumer.set_prefetch(prefetch).unwrap();
                }
                Steer::Restart => {
                    self.world.add(Event::StopBegan {
                        queue: QUEUE.to_owned(),
                        bound: duration(life.bound),
                    });
                    let failure = consumer.stop().await.err();
                    assert!(failure.is_none_or(|it| it.kind() == ErrorKind::DrainCutShort));
                    self.world.add(Event::Stopped);
                    let add = || {
                        let next = self.consumer(broker, QUEUE, life);
                        supervisor.add_group(
                            next,
                            life.subscriptions,
                            self.stack.build(shared_limit),
                        )
                    };
                    while let Err(refusal) = add().await {
                        assert_eq!(refusal.kind(), ErrorKind::AccessRefused, "{refusal}");
                        sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        }
    }
}
