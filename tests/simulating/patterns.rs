//! Sound workers of many shapes pass, and their runs last until their work is done.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::sleep;
use tower::ServiceBuilder;
use tower_rabbitmq::{dedup::MemoryStore, simulation::Queues, topology::SideNames};

use crate::*;

fn has_each_number(log: &Log, queues: &Queues) {
    assert_eq!(log.iter().collect::<BTreeSet<_>>().len(), queues.sent().len(), "{log:?}");
}

#[test]
fn a_message_that_waits_a_year_in_another_queue_is_waited_for() {
    let year = i64::try_from(Duration::from_secs(365 * 24 * 3600).as_millis()).unwrap();
    let waiting = Queue::classic("waiting")
        .argument("x-message-ttl", year)
        .argument("x-dead-letter-exchange", "")
        .argument("x-dead-letter-routing-key", QUEUE);
    let topology = Topology::new().queue(QUEUE).queue(waiting).bind("waiting", "amq.topic", "#");
    let simulation = Simulation::new(topology, Log::new).messages(|| {
        (1..=3).map(|number| Outgoing::to_exchange("amq.topic", "later", Json(number)))
    });
    with_handler(simulation, write_and_ack).seeds(0..60).check(has_each_number).run();
}

#[test]
fn a_client_is_waited_for_and_outlives_the_crashes() {
    with_handler(numbers(0), write_and_ack)
        .client(|broker, _| async move {
            for number in 1..=3 {
                sleep(Duration::from_secs(3600)).await;
                while broker
                    .publisher()
                    .send(Outgoing::to_queue(QUEUE, Json(number)))
                    .await
                    .is_err()
                {
                    sleep(Duration::from_secs(1)).await;
                }
            }
        })
        .check(|log, _| assert_eq!(log.iter().collect::<BTreeSet<_>>().len(), 3))
        .run();
}

#[test]
fn an_outbox_whose_relay_polls_is_waited_for() {
    async fn relay(broker: Broker, outbox: Remote<Vec<Outgoing>>) -> Result<(), BoxError> {
        while !broker.shutdown().is_draining() {
            if let Some(first) = outbox.call("read the outbox", |it| it.first().cloned()).await {
                // A refusal ends the process, and the next one sends the message.
                broker.publisher().send(first).await?;
                outbox.call("delete it", |it| drop(it.remove(0))).await;
            }
            sleep(Duration::from_secs(5)).await;
        }
        Ok(())
    }
    Simulation::new(Topology::new().queue(QUEUE).queue("out"), Vec::new)
        .messages(|| (1..=3).map(|number| Outgoing::to_queue(QUEUE, Json(number))))
        .process(|broker, outbox: Remote<Vec<Outgoing>>| {
            let relay = relay(broker.clone(), outbox.clone());
            let save = handler(move |Json(number): Json<u32>| async move {
                let message = Outgoing::to_queue("out", Json(number));
                outbox.call("save", |outbox| outbox.push(message)).await;
            });
            Supervisor::new(&broker)
                .consumer(Consumer::new(&broker, QUEUE), save)
                .task("relay", relay)
                .run()
        })
        .check(|outbox, queues| assert!(outbox.is_empty() && queues.messages("out").len() >= 3))
        .seeds(0..100)
        .run();
}

#[test]
fn two_services_pass_messages_on() {
    let first = with_handler(
        numbers_in(Topology::new().queue(QUEUE).queue("next"), 3),
        |_, _, number| async move {
            let copies = ["next", "next"].map(|queue| Outgoing::to_queue(queue, Json(number)));
            copies.into_iter().fold(Outcome::ack(), Outcome::and_publish)
        },
    );
    first
        .process(|broker, log| {
            let stack =
                handler(move |Json(number): Json<u32>| async move { write(&log, number).await });
            Consumer::new(&broker, "next").run(stack)
        })
        .replicas(2)
        .check(has_each_number)
        .run();
}

#[test]
fn retries_deduplication_and_side_queues_of_any_name_pass() {
    let policy = RetryPolicy::exponential(3, Duration::from_secs(40));
    let queue = Queue::quorum(QUEUE).side_names(SideNames::default().dead_letter_queue("failures"));
    let topology = Topology::new().work_queue(queue, &policy);
    Simulation::new(topology.clone(), MemoryStore::new)
        .messages(|| {
            let foreign = Outgoing::raw("", QUEUE, Properties::default(), "3");
            ["1", "2", "not JSON"]
                .map(|body| Outgoing::to_queue(QUEUE, body))
                .into_iter()
                .chain([foreign])
        })
        .process(move |broker, store| {
            let topology = topology.clone();
            let stack = ServiceBuilder::new()
                .layer(DeadLetterLayer::new())
                .layer(RetryRungLayer::new(policy.clone()))
                .layer(DedupLayer::new(store.with(|store| store.clone())).allow_missing_id(true))
                .service(handler(|Json(number): Json<u32>| async move {
                    if number == 2 { Ok(()) } else { Err("no stock") }
                }));
            async move {
                broker.declare(topology).await?;
                Consumer::new(&broker, QUEUE).run(stack).await
            }
        })
        .replicas(2)
        .most_faults(6)
        .check(|_, queues| assert!(queues.messages("failures").len() >= 2))
        .run();
}

#[test]
fn batches_pass() {
    numbers(6)
        .process(|broker, log| {
            let stack = batch(move |numbers: Vec<Json<u32>>| {
                let log = log.clone();
                let lines: Vec<_> = numbers.iter().map(|number| number.0.to_string()).collect();
                async move { log.call("write a batch", |log| log.extend(lines)).await }
            });
            Consumer::new(&broker, QUEUE).run(stack.max_size(4))
        })
        .replicas(2)
        .check(has_each_number)
        .run();
}

#[test]
fn a_job_that_ends_when_its_queue_is_empty_passes() {
    numbers(3)
        .process(|broker, log| {
            let stack =
                handler(move |Json(number): Json<u32>| async move { write(&log, number).await });
            Consumer::new(&broker, QUEUE).stop_when_empty().run(stack)
        })
        .check(has_each_number)
        .run();
}

#[test]
fn a_temporary_queue_may_go_with_its_messages() {
    numbers(0)
        .process(|broker, log| async move {
            let queue = Queue::temporary("events");
            let name = queue.name().to_owned();
            broker.declare(Topology::new().queue(queue)).await?;
            let _ = broker
                .publisher()
                .send_all([1, 2].map(|it| Outgoing::to_queue(&name, Json(it))))
                .await;
            let stack = handler(move |Json(number): Json<u32>| async move {
                write(&log, number).await;
                Outcome::reject("nobody minds")
            });
            Consumer::new(&broker, name).run(stack).await
        })
        .run();
}

#[tokio::test]
async fn it_runs_inside_an_async_test() {
    with_handler(numbers(2), write_and_ack).check(has_each_number).run();
}
