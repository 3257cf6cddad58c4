//! Routing slips: every run ends, and one that forks is joined again.

use std::{collections::BTreeSet, time::Duration};

use tower::{ServiceBuilder, util::option_layer};
use tower_rabbitmq::{
    dedup::MemoryStore,
    simulation::{Fault, Queues},
    slip::{Itinerary, Pipeline, SlipLayer, Stop},
};

use crate::*;

#[derive(Default)]
struct Outside {
    handled: MemoryStore,
    /// The body and the id of each message that the last step ran.
    ends: Vec<(String, String)>,
}

fn pipeline() -> Pipeline {
    Pipeline::new("p", ["a", "b", "c"]).unwrap()
}

fn policy() -> RetryPolicy {
    RetryPolicy::fixed(3, Duration::from_secs(40))
}

/// Adds its queue's name to the body. The middle step fails its first attempt.
async fn sign(
    State(outside): State<Remote<Outside>>,
    message: Message,
    body: String,
) -> Result<Outgoing, BoxError> {
    let (queue, envelope) = (message.source().queue(), message.envelope());
    let signed = format!("{body} {queue}");
    let end = (queue == "p.c").then(|| (signed.clone(), envelope.id().to_owned()));
    outside.call(signed.clone(), |outside| outside.ends.extend(end)).await;
    if queue == "p.b" && envelope.attempt() == 1 {
        Err("busy")?;
    }
    Ok(Outgoing::unaddressed(signed))
}

/// Runs of both forms, through steps that are each a service of their own.
fn runs(deduplicates: bool) -> Simulation<Outside> {
    let topology = Topology::new().pipeline(&pipeline(), &policy());
    let mut simulation = Simulation::new(topology, Outside::default).messages(|| {
        let itinerary = Itinerary::starting_at(Stop::queue("p.a"))
            .then(Stop::exchange("p", "b"))
            .then(Stop::queue("p.c"));
        [pipeline().start("route"), itinerary.start("itinerary"), Outgoing::to_queue("p.a", "bare")]
    });
    for queue in ["p.a", "p.b", "p.c"] {
        simulation = simulation.process(move |broker, outside| {
            let dedup = DedupLayer::new(outside.with(|it| it.handled.clone()));
            let stack = ServiceBuilder::new()
                .layer(DeadLetterLayer::new())
                .layer(RetryRungLayer::new(policy()))
                .layer(option_layer(deduplicates.then_some(dedup)))
                .layer(SlipLayer::for_pipeline(&pipeline()))
                .service(handler(sign).with_state(outside));
            Consumer::new(&broker, queue).run(stack)
        });
    }
    simulation.most_faults(5)
}

fn assert_each_run_is_there_once<'a>(
    ends: impl Iterator<Item = &'a (String, String)>,
    queues: &Queues,
) {
    let mut bodies: Vec<_> = ends.map(|(body, _)| body.clone()).collect();
    let through_every_step =
        |first: &Message| format!("{} p.a p.b p.c", String::from_utf8_lossy(first.body()));
    let mut expected: Vec<_> = queues.sent().iter().map(through_every_step).collect();
    bodies.sort();
    expected.sort();
    assert_eq!(bodies, expected);
}

#[test]
fn every_run_ends_under_every_fault_and_its_forks_share_an_id() {
    for deduplicates in [false, true] {
        runs(deduplicates)
            .check(|outside, queues| {
                let distinct: BTreeSet<_> = outside.ends.iter().collect();
                assert_each_run_is_there_once(distinct.into_iter(), queues);
            })
            .seeds(0..100)
            .run();
    }
}

/// Crashes are left out: one between the last step's work and its record repeats that work, fork or no.
fn runs_that_must_end_once(deduplicates: bool) -> Simulation<Outside> {
    use Fault::*;
    runs(deduplicates)
        .faults([LostAck, LostConfirm, LostConnection, RefusedPublish, Deploy].map(|it| (it, 1)))
        .check(|outside, queues| assert_each_run_is_there_once(outside.ends.iter(), queues))
        .seeds(0..100)
}

#[test]
fn deduplication_joins_the_forks_that_would_end_twice_without_it() {
    runs_that_must_end_once(true).run();
    fails_with(runs_that_must_end_once(false), Breach::CheckFailed);
}
