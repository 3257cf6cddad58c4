//! `tower_rabbitmq::simulation`, as a user meets it.

#[path = "../../examples/mistakes/addresses.rs"]
mod addresses;
#[path = "../../examples/shop/checkout.rs"]
mod checkout;
#[path = "../../examples/shop/messages.rs"]
mod messages;
#[path = "../../examples/mistakes/payments.rs"]
mod payments;
#[path = "../../examples/shop/services.rs"]
mod services;
#[path = "../../examples/mistakes/shipping.rs"]
mod shipping;

mod audit;
mod delays;
mod example;
mod faults;
mod partitions;
mod patterns;
mod repeating;
mod replies;
mod reports;
mod shop;
mod slips;
mod streams;

use tower_rabbitmq::{
    simulation::{Breach, Failure, Remote, Simulation},
    *,
};

const QUEUE: &str = "q";

/// A state that keeps whatever a test wants to look at.
type Log = Vec<String>;

/// The numbers from 1 to `count` in [`QUEUE`], and no process yet.
fn numbers(count: u32) -> Simulation<Log> {
    numbers_in(Topology::new().queue(QUEUE), count)
}

fn numbers_in(topology: Topology, count: u32) -> Simulation<Log> {
    Simulation::new(topology, Log::new)
        .messages(move || (1..=count).map(|number| Outgoing::to_queue(QUEUE, Json(number))))
        .seeds(0..60)
}

/// Adds a process that gives each number to `work`.
fn with_handler<F>(
    simulation: Simulation<Log>,
    work: impl Fn(Broker, Remote<Log>, u32) -> F + Clone + Send + Sync + 'static,
) -> Simulation<Log>
where
    F: Future<Output = Outcome> + Send + 'static,
{
    simulation.process(move |broker, log| {
        let work = work.clone();
        let consumer = Consumer::new(&broker, QUEUE);
        consumer
            .run(handler(move |Json(number): Json<u32>| work(broker.clone(), log.clone(), number)))
    })
}

async fn write(log: &Remote<Log>, line: impl ToString) {
    let line = line.to_string();
    log.call(format!("write {line}"), |log| log.push(line)).await;
}

async fn write_and_ack(_: Broker, log: Remote<Log>, number: u32) -> Outcome {
    write(&log, number).await;
    Outcome::ack()
}

#[track_caller]
fn fails_with<T: Send + 'static>(simulation: Simulation<T>, breach: Breach) -> Failure {
    let failure = simulation.try_run().expect_err("the simulation passed");
    assert_eq!(failure.breach(), breach, "{failure}");
    failure
}

#[track_caller]
fn assert_says(failure: &Failure, words: &str) {
    assert!(failure.to_string().contains(words), "no {words:?} in\n{failure}");
}
