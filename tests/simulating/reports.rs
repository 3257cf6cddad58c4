//! What a failure prints, and what shrinking may not do.

use std::process::Command;

use crate::*;

#[test]
fn a_check_that_counts_on_every_message_keeps_them_all() {
    let simulation =
        with_handler(numbers(3), write_and_ack).check(|log, _| assert_eq!(log.len(), 3));
    let failure = fails_with(simulation, Breach::CheckFailed);
    let timeline = failure.timeline().to_string();
    assert_eq!(timeline.matches(" is sent to ").count(), 3, "{failure}");
    assert_says(&failure, "3 messages, 1 replica and 1 fault");
}

/// The second test in `docs/guide/testing.md`, whose page shows this timeline.
#[test]
fn the_manual_shows_what_a_failure_prints() {
    async fn pay(State(bank): State<Remote<Vec<u32>>>, Json(order): Json<u32>) {
        bank.call(format!("charge order {order}"), |charges| charges.push(order)).await;
    }
    let simulation = Simulation::new(Topology::new().queue("orders"), Vec::new)
        .messages(|| (1..=3).map(|order| Outgoing::to_queue("orders", Json(order))))
        .process(|broker, bank| Worker::new("orders", handler(pay).with_state(bank)).run(&broker))
        .check(|charges, queues| {
            assert!(charges.len() == queues.sent().len(), "charged {charges:?}")
        });
    let failure = fails_with(simulation, Breach::CheckFailed);
    println!("{failure}");

    // The times, and which order is left, change with any await that the consumer gains.
    let words = |text: &str| text.replace(|it: char| it.is_ascii_digit() || it == ' ', "");
    let page = words(include_str!("../../docs/guide/testing.md"));
    assert!(page.contains(&words(&failure.timeline().to_string())), "{failure}");
}

#[test]
fn users_text_stays_text() {
    const HOSTILE: &str = "a\u{1b}[2J\r\n     0 ms  forged\u{202e}é";
    let simulation = Simulation::new(Topology::new().queue(QUEUE), Log::new)
        .messages(|| [Outgoing::to_queue(QUEUE, HOSTILE).id(HOSTILE)])
        .process(|broker, log| {
            Consumer::new(&broker, QUEUE).run(handler(move || async move {
                write(&log, HOSTILE.repeat(1000)).await;
                Outcome::reject(HOSTILE)
            }))
        })
        .check(|_, _| panic!("{HOSTILE}"));
    let failure = fails_with(simulation, Breach::CheckFailed);
    for report in [format!("{failure}"), format!("{failure:#}")] {
        assert!(!report.contains(['\u{1b}', '\r', '\u{202e}']), "{report:?}");
        assert!(report.contains("forged\\u{202e}é"), "{report}");
        let is_sound = |line: &str| !line.starts_with("     0 ms  forged") && line.len() < 1000;
        assert!(report.lines().all(is_sound), "{report}");
    }
}

/// The test below runs this one in a process of its own, to see all that it prints.
#[test]
#[should_panic = "To run it again, set SIMULATION_SEED="]
fn run_panics_with_the_report() {
    payments::mistaken().run();
}

#[test]
fn a_failure_prints_one_panic_and_the_variable_replays_a_seed() {
    let output_with = |seed: &str| {
        let mut test = Command::new(std::env::current_exe().unwrap());
        test.args(["--exact", "reports::run_panics_with_the_report", "--nocapture"]);
        let output = test.env("SIMULATION_SEED", seed).env("RUST_BACKTRACE", "0").output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    let searched = output_with("");
    assert_eq!(searched.matches("panicked at").count(), 1, "{searched}");

    let later = payments::mistaken().seeds(100..300).try_run().unwrap_err();
    assert!(output_with(&format!(" {} ", later.seed())).contains(&later.to_string()));
    assert!(output_with("seven").contains(r#"SIMULATION_SEED is "seven""#));
}
