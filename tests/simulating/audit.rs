//! What is found with no check of the user's, and what is not taken for a mistake.

use std::{future::pending, time::Duration};

use tokio::time::sleep;
use tower_rabbitmq::simulation::Fault;

use crate::*;

fn with_an_outlet() -> Simulation<Log> {
    numbers_in(Topology::new().queue(QUEUE).queue("out"), 3)
}

#[test]
fn a_handler_that_ignores_a_failed_publish_is_found() {
    let simulation = with_handler(with_an_outlet(), |broker, _, number| async move {
        let _ = broker.publisher().send(Outgoing::to_queue("out", Json(number))).await;
        Outcome::ack()
    });
    assert_says(&fails_with(simulation, Breach::AckedBeforeConfirm), "never arrived");
}

#[test]
fn a_publish_that_is_left_to_another_task_is_found() {
    let simulation = with_handler(with_an_outlet(), |broker, _, number| async move {
        let message = Outgoing::to_queue("out", Json(number));
        tokio::spawn(async move { broker.publisher().send(message).await });
        Outcome::ack()
    });
    fails_with(simulation, Breach::AckedBeforeConfirm);
}

#[test]
fn an_optional_publish_may_fail() {
    with_handler(with_an_outlet(), |broker, _, number| async move {
        let optional = Outgoing::to_queue("out", Json(number)).mandatory(false);
        let _ = broker.publisher().send(optional).await;
        Outcome::ack()
    })
    .run();
}

#[test]
fn a_handler_may_fail_with_its_publish() {
    with_handler(with_an_outlet(), |broker, _, number| async move {
        let sent = broker.publisher().send(Outgoing::to_queue("out", Json(number))).await;
        sent.map_or_else(Outcome::retry, |()| Outcome::ack())
    })
    .run();
}

#[test]
fn a_publish_of_a_run_that_lost_its_channel_is_not_blamed_on_the_next_run() {
    with_handler(with_an_outlet(), |broker, log, number| async move {
        sleep(Duration::from_millis(fastrand::u64(..5000))).await;
        write(&log, number).await;
        let sent = broker.publisher().send(Outgoing::to_queue("out", Json(number))).await;
        sent.map_or_else(Outcome::retry, |()| Outcome::ack())
    })
    .replicas(2)
    .most_faults(5)
    .seeds(0..300)
    .run();
}

#[test]
fn a_rejection_that_leads_nowhere_is_a_lost_message() {
    let rejecting = || {
        numbers_in(Topology::new().queue(Queue::quorum(QUEUE).as_written()), 2).process(
            |broker, _| {
                let consumer = Consumer::new(&broker, QUEUE).reject_failures(true);
                consumer.run(handler(|| async { Outcome::reject("no stock") }))
            },
        )
    };
    assert_says(&fails_with(rejecting(), Breach::Lost), "no dead-letter exchange");
    rejecting().allow(Breach::Lost).run();
}

#[test]
fn a_message_that_the_broker_gives_up_at_its_delivery_limit_is_lost() {
    let queue = Queue::quorum(QUEUE).argument("x-delivery-limit", 0).as_written();
    let simulation = numbers_in(Topology::new().queue(queue), 3).process(|broker, _| {
        Consumer::new(&broker, QUEUE).check_at_start(false).run(handler(|| async {}))
    });
    let failure = fails_with(simulation.faults([(Fault::Crash, 1)]), Breach::Lost);
    assert_says(&failure, "1 message, 1 replica and 1 fault (Crash)");
}

#[test]
fn a_handler_that_hangs_stalls_its_queue() {
    let simulation = with_handler(numbers(4), |_, _, number| async move {
        if number == 3 { pending().await } else { Outcome::ack() }
    });
    let failure = fails_with(simulation, Breach::Unfinished);
    assert_says(&failure, r#""q" has 1 message left"#);
    assert_says(&failure, "still fails with 1 message, 1 replica and no fault");
}

#[test]
fn a_message_that_goes_round_for_ever_ends_the_run() {
    let simulation = with_handler(numbers(2), |_, _, _| async { Outcome::defer() });
    let failure = fails_with(simulation.most_steps(3000), Breach::Unfinished);
    assert_says(&failure, "does not end");
    assert!(failure.to_string().lines().count() < 60, "{failure}");
}

#[test]
fn a_handler_that_polls_or_yields_for_ever_ends_the_run() {
    for is_timed in [true, false] {
        let simulation = with_handler(numbers(1), move |_, _, _| async move {
            loop {
                if is_timed {
                    sleep(Duration::from_secs(1)).await
                } else {
                    tokio::task::yield_now().await
                }
            }
        });
        assert_says(&fails_with(simulation.most_steps(3000), Breach::Unfinished), "does not end");
    }
}

#[test]
fn a_blocked_thread_is_reported() {
    let (release, held) = std::sync::mpsc::channel::<()>();
    let held = std::sync::Arc::new(parking_lot::Mutex::new(held));
    let simulation = with_handler(numbers(1), move |_, _, _| {
        let _ = held.lock().recv();
        async { Outcome::ack() }
    });
    let failure = fails_with(simulation.time_limit(Duration::from_millis(50)), Breach::Blocked);
    assert_says(&failure, "blocks its thread");
    drop(release);
}

#[test]
fn a_panic_in_a_handler_fails_the_run_unless_it_is_allowed() {
    let panicking = || {
        with_handler(numbers(3), |_, _, number| async move {
            assert!(number != 2, "two is unlucky");
            Outcome::ack()
        })
    };
    assert_says(&fails_with(panicking(), Breach::Panicked), "two is unlucky");
    panicking()
        .allow(Breach::Panicked)
        .check(|_, queues| assert!(!queues.messages("q.dlq").is_empty()))
        .run();
}

#[test]
fn a_process_that_cannot_start_is_found() {
    let simulation =
        numbers(1).process(|broker, _| Consumer::new(&broker, "typo").run(handler(|| async {})));
    assert_says(&fails_with(simulation, Breach::ProcessFailed), "typo");
}

#[test]
fn a_process_that_ignores_the_shutdown_is_found() {
    let simulation = numbers(1).process(|broker, _| async move {
        Consumer::new(&broker, QUEUE).run(handler(|| async {})).await?;
        pending::<Result<(), Error>>().await
    });
    fails_with(simulation, Breach::SlowClose);
}

#[test]
fn a_task_that_makes_every_shutdown_fail_is_found() {
    let simulation = numbers(1).process(|broker, _| {
        Supervisor::new(&broker)
            .consumer(Consumer::new(&broker, QUEUE), handler(|| async {}))
            .task("endless", pending::<Result<(), BoxError>>())
            .run()
    });
    fails_with(simulation, Breach::ProcessFailed);
}

#[test]
fn a_run_that_tests_nothing_does_not_pass() {
    let idle = numbers(1).process(|_, _| async { Ok::<_, Error>(()) });
    assert_says(&fails_with(idle, Breach::Unfinished), "nothing was tested");

    let unroutable = with_handler(numbers_in(Topology::new(), 1), write_and_ack);
    assert_says(&fails_with(unroutable, Breach::Unfinished), "cannot be sent");
}

#[test]
fn a_simulation_with_no_messages_does_not_pass() {
    let failure = fails_with(with_handler(numbers(0), write_and_ack), Breach::Unfinished);
    assert_says(&failure, "no message was sent");
}

#[test]
#[should_panic = "give it a `process`"]
fn a_simulation_with_no_process_is_refused() {
    numbers(1).run();
}

#[test]
#[should_panic = "no seed to play"]
fn a_simulation_with_no_seed_is_refused() {
    with_handler(numbers(1), write_and_ack).seeds(5..5).run();
}
