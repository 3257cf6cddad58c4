//! Each fault does what it says, and only those that were chosen strike.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tower_rabbitmq::simulation::Fault;

use crate::*;

fn has_no_repeats(log: &Log, _: &simulation::Queues) {
    assert_eq!(log.len(), log.iter().collect::<BTreeSet<_>>().len());
}

#[test]
fn the_faults_that_repeat_work_do() {
    for (fault, words) in [
        (Fault::LostAck, "its ack was lost"),
        (Fault::LostConnection, "worker 1 loses its connection"),
        (Fault::Crash, "worker 1 crashes"),
        (Fault::Outage, "the broker goes away"),
    ] {
        let simulation = with_handler(numbers(3), write_and_ack).check(has_no_repeats);
        assert_says(&fails_with(simulation.faults([(fault, 1)]), Breach::CheckFailed), words);
    }
}

#[test]
fn deploys_repeat_nothing_and_a_weight_of_zero_never_strikes() {
    let lives = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = lives.clone();
    numbers(3)
        .process(|broker, log| {
            log.with(|log| log.push(format!("start {}", log.len())));
            let stack =
                handler(move |Json(number): Json<u32>| async move { write(&log, number).await });
            Consumer::new(&broker, QUEUE).prefetch(1).run(stack)
        })
        .faults([(Fault::Deploy, 1), (Fault::Crash, 0)])
        .check(has_no_repeats)
        .check(move |log, _| seen.lock().extend([log.len() - 3]))
        .run();
    assert!(lives.lock().is_superset(&[2, 3].into()), "{lives:?}");
}

#[test]
fn faults_strike_in_proportion_to_their_weights() {
    let deploys_and_crashes = |weights: [u32; 2]| {
        let logs = Arc::new(Mutex::new(Vec::new()));
        let seen = logs.clone();
        numbers(2)
            .process(|broker, log| async move {
                log.with(|log| log.push("start".into()));
                let stack = handler(|| tokio::time::sleep(Duration::from_millis(5)));
                let ended = Consumer::new(&broker, QUEUE).run(stack).await;
                log.with(|log| log.push("end".into()));
                ended
            })
            .faults([Fault::Deploy, Fault::Crash].into_iter().zip(weights))
            .most_faults(1)
            .seeds(0..200)
            .check(move |log, _| seen.lock().push(log.join(" ")))
            .run();
        ["start end start end", "start start end"]
            .map(|story| logs.lock().iter().filter(|log| *log == story).count())
    };
    let [deploys, crashes] = deploys_and_crashes([9, 1]);
    assert!(deploys > 4 * crashes && crashes > 0, "{deploys} deploys, {crashes} crashes");
    let [deploys, crashes] = deploys_and_crashes([1, 9]);
    assert!(crashes > 4 * deploys && deploys > 0, "{deploys} deploys, {crashes} crashes");
}

#[test]
fn a_lost_confirm_makes_a_second_copy_and_a_refusal_makes_none() {
    let publishing = |fault| {
        let simulation = numbers_in(Topology::new().queue(QUEUE).queue("out"), 2);
        with_handler(simulation, |_, _, number| async move {
            Outcome::ack().and_publish(Outgoing::to_queue("out", Json(number)))
        })
        .faults([(fault, 1)])
        .check(|_, queues| assert_eq!(queues.messages("out").len(), queues.sent().len()))
    };
    assert_says(
        &fails_with(publishing(Fault::LostConfirm), Breach::CheckFailed),
        "gets no confirm",
    );
    publishing(Fault::RefusedPublish).run();
}

#[test]
fn a_crash_strikes_between_any_two_awaits_and_the_handler_gets_no_further() {
    let reached = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = reached.clone();
    with_handler(numbers(1), |_, log, _| async move {
        // None of these takes any time.
        for step in 0..4 {
            log.with(|log| log.push(step.to_string()));
            tokio::task::yield_now().await;
        }
        Outcome::ack()
    })
    .faults([(Fault::Crash, 1)])
    .most_faults(1)
    .seeds(0..200)
    .check(move |log, _| seen.lock().extend([log.concat()]))
    .run();
    let expected = ["0123", "00123", "010123", "0120123", "01230123"];
    assert_eq!(*reached.lock(), expected.map(String::from).into());
}

#[test]
fn a_task_that_a_handler_spawns_dies_with_its_process() {
    let simulation = with_handler(numbers(2), |_, log, number| async move {
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            write(&log, number).await;
        });
        Outcome::ack()
    })
    .check(|log, queues| assert!(log.iter().collect::<BTreeSet<_>>().len() == queues.sent().len()));
    let failure = fails_with(simulation.faults([(Fault::Crash, 1)]), Breach::CheckFailed);
    assert_says(&failure, "1 message, 1 replica and 1 fault (Crash)");
}

#[test]
fn a_race_between_replicas_needs_two() {
    let counting = |replicas| {
        numbers(3)
            .process(|broker, log| {
                let count = handler(move || async move {
                    let count = log.call("read the count", |log| log.len()).await;
                    log.call("write the count", |log| log.resize(count + 1, String::new())).await;
                });
                Consumer::new(&broker, QUEUE).prefetch(1).run(count)
            })
            .faults([])
            .replicas(replicas)
            .check(|log, queues| assert_eq!(log.len(), queues.sent().len()))
    };
    counting(1).run();
    assert_says(
        &fails_with(counting(3), Breach::CheckFailed),
        "with 2 messages, 2 replicas and no",
    );
}
