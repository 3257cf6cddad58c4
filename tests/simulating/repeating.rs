//! The same seed gives the same run, or the report says that it does not.

use std::{collections::HashSet, thread};

use crate::*;

/// It fails when a message runs twice, and its timeline shows all that this crate makes up.
fn telling_ids_and_dates() -> Simulation<Log> {
    with_handler(numbers(4), |_, log, number| async move {
        let made = Outgoing::to_queue(QUEUE, "");
        let properties = made.properties();
        let queue = Queue::temporary("t");
        let date = tower_rabbitmq_layers::format::epoch_millis(format::now());
        log.call(format!("{:?} {} {date}", properties.message_id, queue.name()), |_| ()).await;
        write(&log, number).await;
        Outcome::ack()
    })
    .replicas(2)
    .check(|log, queues| assert_eq!(log.len(), queues.sent().len()))
}

#[test]
fn a_seed_gives_the_same_report_alone_and_on_threads_side_by_side() {
    let first = fails_with(telling_ids_and_dates(), Breach::CheckFailed);
    assert!(!first.to_string().contains("not repeatable"), "{first}");
    let seed = first.seed();
    let again =
        move || fails_with(telling_ids_and_dates().seeds(seed..seed + 1), Breach::CheckFailed);
    for other in [thread::spawn(again), thread::spawn(again), thread::spawn(again)] {
        assert_eq!(format!("{:#}", other.join().unwrap()), format!("{first:#}"));
    }
}

#[test]
fn ids_are_random_again_after_a_run() {
    let id_after_a_run = || {
        simulation::custom::Run::of(1, async |_| {});
        tower_rabbitmq_layers::format::new_id()
    };
    assert_ne!(id_after_a_run(), id_after_a_run());
}

fn in_the_order_of_a_hash_set() -> Simulation<Log> {
    with_handler(numbers(1), |_, log, _| async move {
        for item in (0..12).collect::<HashSet<_>>() {
            write(&log, item).await;
        }
        Outcome::ack()
    })
}

#[test]
fn the_order_of_a_hash_set_is_reported_unless_it_is_allowed() {
    assert_says(&fails_with(in_the_order_of_a_hash_set(), Breach::NotRepeatable), "HashMap");
    in_the_order_of_a_hash_set().allow(Breach::NotRepeatable).run();
}

#[test]
fn a_select_that_is_not_biased_is_reported() {
    let simulation = with_handler(numbers(8), |_, log, _| async move {
        let side = tokio::select! { () = async {} => "left", () = async {} => "right" };
        write(&log, side).await;
        Outcome::ack()
    });
    fails_with(simulation, Breach::NotRepeatable);
}

#[test]
fn a_real_failure_comes_first_and_says_that_it_may_not_repeat() {
    let simulation = in_the_order_of_a_hash_set().check(|log, _| assert!(log.len() <= 12));
    assert_says(&fails_with(simulation, Breach::CheckFailed), "may not fail again");
}

#[test]
fn random_ids_of_the_users_own_do_no_harm() {
    with_handler(numbers_in(Topology::new().queue(QUEUE).queue("out"), 2), |_, _, _| async {
        Outcome::ack().and_publish(Outgoing::to_queue("out", "").id(uuid::Uuid::new_v4()))
    })
    .run();
}
