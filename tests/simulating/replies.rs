//! Request and reply: no request goes unanswered, and no caller gets another's answer.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower::ServiceBuilder;
use tower_rabbitmq::{
    reply::{ReplyLayer, RequestErrorKind, Requester},
    simulation::{Fault, Queues},
};

use crate::*;

const REFUSED_NUMBER: u32 = 3;
const REFUSAL: &str = "the handler rejected it: not that one";

/// A refused reply costs an attempt, so this outlasts every refusal of a run.
fn policy() -> RetryPolicy {
    RetryPolicy::fixed(100, Duration::from_secs(5))
}

fn topology() -> Topology {
    Topology::new().work_queue(QUEUE, &policy())
}

fn with_responder(simulation: Simulation<Log>) -> Simulation<Log> {
    simulation.replicas(2).process(|broker, log| {
        let double = handler(move |envelope: Envelope, Json(number): Json<u32>| async move {
            write(&log, number).await;
            match number {
                REFUSED_NUMBER => Outcome::reject("not that one"),
                2 if envelope.attempt() == 1 => Outcome::retry("not yet"),
                _ => Outcome::ack().and_publish(Outgoing::unaddressed(Json(number * 2))),
            }
        });
        let stack = ServiceBuilder::new()
            .layer(ReplyLayer::new())
            .layer(DeadLetterLayer::new())
            .layer(RetryRungLayer::new(policy()))
            .service(double);
        Consumer::new(&broker, QUEUE).run(stack)
    })
}

/// Asks again only after an error that a fault explains. A timeout is an answer of its own.
async fn ask(requester: &Requester, number: u32) -> String {
    use RequestErrorKind::*;
    loop {
        match requester.ask::<Json<u32>>(Outgoing::to_queue(QUEUE, Json(number))).await {
            Ok(Json(double)) => return double.to_string(),
            Err(error) => match error.kind() {
                ConnectionLost | NotSent | Nacked => sleep(Duration::from_secs(1)).await,
                kind => return error.reason().map_or(format!("{kind:?}"), str::to_owned),
            },
        }
    }
}

async fn requester(broker: &Broker) -> Result<Requester, Error> {
    Ok(Requester::start(broker).await?.timeout(Duration::from_secs(600)))
}

/// A client that asks for `numbers` at once, and panics unless it hears `expected`.
fn with_caller<const N: usize>(
    simulation: Simulation<Log>,
    numbers: [u32; N],
    expected: [&'static str; N],
) -> Simulation<Log> {
    simulation.client(move |broker, _| async move {
        let requester = requester(&broker).await.unwrap();
        assert_eq!(join_all(numbers.map(|number| ask(&requester, number))).await, expected);
    })
}

#[test]
fn each_call_gets_its_own_value_under_every_fault() {
    let simulation = with_responder(Simulation::new(topology(), Log::new));
    with_caller(simulation, [1, 2, 4, 5], ["2", "4", "8", "10"]).most_faults(5).run();
}

/// A reply queue that refuses the news of a failure does not get it, so that fault is left out.
#[test]
fn each_final_failure_is_told_through_crashes_and_lost_connections() {
    use Fault::*;
    let simulation = with_responder(Simulation::new(topology(), Log::new));
    with_caller(simulation, [1, REFUSED_NUMBER], ["2", REFUSAL])
        .faults([LostAck, LostConfirm, LostConnection, Deploy, Crash, Outage].map(|it| (it, 1)))
        .check(|_, queues| assert!(!queues.messages("q.dlq").is_empty()))
        .run();
}

#[test]
fn a_responder_that_acks_with_no_value_is_found_out() {
    let silent = with_handler(Simulation::new(topology(), Log::new), write_and_ack);
    let failure = fails_with(with_caller(silent, [1], ["2"]), Breach::Panicked);
    assert_says(&failure, "TimedOut");
}

/// A durable reply queue keeps every reply, where a requester would drop the repeats.
#[test]
fn every_request_is_answered_and_a_repeated_reply_keeps_its_id() {
    fn check(_: &Log, queues: &Queues) {
        let replies = queues.messages("replies");
        for request in queues.sent() {
            let is_own = |it: &&Message| it.envelope().correlation_id() == request.envelope().id();
            let own: BTreeMap<_, _> =
                replies.iter().filter(is_own).map(|it| (it.envelope().id(), it.body())).collect();
            let number: u32 = serde_json::from_slice(request.body()).unwrap();
            assert_eq!(Vec::from_iter(own.into_values()), [&(number * 2).to_string()]);
        }
    }
    let request =
        |number: u32| Outgoing::to_queue(QUEUE, Json(number)).header("acemq-reply-to", "replies");
    let simulation = Simulation::new(topology().queue("replies"), Log::new)
        .messages(move || [1, 2, 4].map(request));
    with_responder(simulation).most_faults(5).check(check).run();
}

#[test]
fn a_handler_that_asks_finishes_through_deploys_and_crashes_of_both_sides() {
    let simulation = Simulation::new(topology().queue("jobs"), Log::new)
        .messages(|| [1, 2, 4].map(|number| Outgoing::to_queue("jobs", Json(number))))
        .process(|broker, log| async move {
            let requester = requester(&broker).await?;
            let job = handler(move |Json(number): Json<u32>| async move {
                let answer = ask(&requester, number).await;
                write(&log, format!("{number} gave {answer}")).await;
            });
            Consumer::new(&broker, "jobs").run(job).await
        });
    with_responder(simulation)
        .check(|log, queues| {
            let mut heard: Vec<_> = log.iter().filter(|it| it.contains("gave")).cloned().collect();
            heard.sort();
            heard.dedup();
            let expected = queues.sent().iter().map(|job| {
                let number: u32 = serde_json::from_slice(job.body()).unwrap();
                format!("{number} gave {}", number * 2)
            });
            assert_eq!(heard, Vec::from_iter(expected));
        })
        .run();
}
