//! Delayed messages: each arrives, and none early, whatever happens to the relays.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;
use tower_rabbitmq::{delay::Relay, simulation::Queues};

use crate::*;

const SECONDS: [u64; 4] = [1, 45, 3600, 366 * 24 * 3600];

struct Arrivals {
    start: Instant,
    /// The delay that each asked for, and the time that had passed.
    seen: Vec<(u64, Duration)>,
}

async fn arrive(State(arrivals): State<Remote<Arrivals>>, Json(seconds): Json<u64>) {
    let now = Instant::now();
    arrivals.call(format!("note {seconds}"), |it| it.seen.push((seconds, now - it.start))).await;
}

fn reminders() -> Simulation<Arrivals> {
    let topology = Topology::new().delay_queues().queue(QUEUE);
    let delayed =
        |seconds| Outgoing::to_queue(QUEUE, Json(seconds)).delay(Duration::from_secs(seconds));
    Simulation::new(topology, || Arrivals { start: Instant::now(), seen: Vec::new() })
        .messages(move || SECONDS.map(delayed))
        .process(|broker, arrivals| {
            Consumer::new(&broker, QUEUE).run(handler(arrive).with_state(arrivals))
        })
        .check(each_has_arrived_and_none_early)
}

fn each_has_arrived_and_none_early(arrivals: &Arrivals, queues: &Queues) {
    for &(seconds, after) in &arrivals.seen {
        assert!(after >= Duration::from_secs(seconds), "{seconds} s were cut to {after:?}");
    }
    let distinct: BTreeSet<_> = arrivals.seen.iter().map(|(seconds, _)| seconds).collect();
    assert_eq!(distinct.len(), queues.sent().len());
}

#[test]
fn each_arrives_and_none_early_under_every_fault() {
    for replicas in [1, 2] {
        reminders()
            .process(|broker, _| {
                let relay = Relay::new(&broker);
                relay.consumer().run(relay)
            })
            .replicas(replicas)
            .most_faults(5)
            .seeds(0..100)
            .run();
    }
}

#[test]
fn a_handler_may_delay_what_its_outcome_publishes() {
    let follow_up = |Json(number): Json<u32>| async move {
        let later = Outgoing::to_queue("out", Json(number)).delay(Duration::from_secs(60));
        Outcome::ack().and_publish(later)
    };
    numbers_in(Topology::new().delay_queues().queue(QUEUE).queue("out"), 3)
        .process(move |broker, log| {
            let relay = Relay::new(&broker);
            let note = move |body: String| async move { write(&log, body).await };
            Supervisor::new(&broker)
                .consumer(Consumer::new(&broker, QUEUE), handler(follow_up))
                .consumer(relay.consumer(), relay)
                .consumer(Consumer::new(&broker, "out"), handler(note))
                .run()
        })
        .check(|log, queues| assert_eq!(BTreeSet::from_iter(log).len(), queues.sent().len()))
        .run();
}

#[test]
fn a_worker_that_runs_no_relay_is_found_out() {
    fails_with(reminders(), Breach::Unfinished);
}
