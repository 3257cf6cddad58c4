//! The audit's own tests: a clean run is doctored to show one fault, which the audit must find.

use std::time::Duration;

use serde_json::json;
use tower_rabbitmq::{
    HealthStatus, Message, Outcome,
    memory::{BrokerEvent, CloseCause},
    simulation::{
        Breach,
        custom::{Ending, Event, Run, Scenario as _},
    },
};

use crate::scenario::Scenario;

/// A run with no violation, of one process with one message at a time.
fn clean_run(
    layers: serde_json::Value,
    steps: &[serde_json::Value],
    faults: serde_json::Value,
) -> Run {
    clean_run_with(json!({}), layers, steps, faults)
}

fn clean_run_with(
    setup: serde_json::Value,
    layers: serde_json::Value,
    steps: &[serde_json::Value],
    faults: serde_json::Value,
) -> Run {
    let scenario = json!({
        "setup": setup,
        "jitter_seed": 0,
        "queue": "WorkQueue",
        "policy": { "max_attempts": 1, "first_wait": 0, "rung_threshold": 0 },
        "layers": layers,
        "batch_size": null,
        "uses_anyhow": false,
        "messages": steps.iter().map(|steps| json!({ "steps": steps })).collect::<Vec<_>>(),
        "neighbours": [],
        "lives": [{
            "prefetch": 1, "subscriptions": 1, "wait_out_backoff": false, "confirm_delay": 1,
            "shutdown_at": 0, "bound": 1000, "faults": faults,
        }],
    });
    let run = serde_json::from_value::<Scenario>(scenario).unwrap().play();
    assert_eq!(run.breaches(), [], "{:#}", run.timeline);
    run
}

/// One message, which is tried twice at most and ends its runs in these ways.
fn run_of(endings: &[serde_json::Value]) -> Run {
    let retry = json!([{ "Retry": { "max_attempts": 2, "first_wait": 100, "rung_threshold": 0 } }]);
    let steps = endings.iter().map(|then| json!([10, then])).collect();
    clean_run(retry, &[steps], json!([]))
}

/// The position of the last event that matches a pattern.
macro_rules! last {
    ($run:expr, $pattern:pat) => {
        $run.timeline.events.iter().rposition(|(_, event)| matches!(event, $pattern)).unwrap()
    };
}

trait Doctoring {
    fn breaches(&self) -> Vec<Breach>;
    fn assert_shows(&self, breach: Breach);
    fn event(&mut self, position: usize) -> &mut Event;
    fn end_first_run_with(&mut self, doctored: Ending);
    /// The routing key and the message of the last publish.
    fn last_publish(&mut self) -> (&mut String, &mut Message);
}

impl Doctoring for Run {
    fn breaches(&self) -> Vec<Breach> {
        self.violations().iter().map(|violation| violation.breach).collect()
    }

    #[track_caller]
    fn assert_shows(&self, breach: Breach) {
        assert!(self.breaches().contains(&breach), "{:?}\n{:#}", self.breaches(), self.timeline);
    }

    fn event(&mut self, position: usize) -> &mut Event {
        &mut self.timeline.events[position].1
    }

    fn end_first_run_with(&mut self, doctored: Ending) {
        let position = last!(self, Event::WorkEnded { work: 1, .. });
        *self.event(position) = Event::WorkEnded { work: 1, ending: doctored };
    }

    fn last_publish(&mut self) -> (&mut String, &mut Message) {
        let position = last!(self, Event::Broker(BrokerEvent::Published { .. }));
        match self.event(position) {
            Event::Broker(BrokerEvent::Published { routing_key, message, .. }) => {
                (routing_key, message)
            }
            _ => unreachable!(),
        }
    }
}

#[test]
fn an_ack_before_the_confirm_is_found() {
    let mut run = run_of(&[json!("Fatal")]);
    let confirm = last!(run, Event::Broker(BrokerEvent::Confirmed { .. }));
    let ack = last!(run, Event::Broker(BrokerEvent::Acked { .. }));
    run.timeline.events.swap(confirm, ack);
    run.assert_shows(Breach::AckedBeforeConfirm);
}

#[test]
fn an_ack_over_an_unfinished_delivery_is_found() {
    let mut run = run_of(&[json!("Ack")]);
    let end = last!(run, Event::WorkEnded { .. });
    let ack = last!(run, Event::Broker(BrokerEvent::Acked { .. }));
    run.timeline.events[end..=ack].rotate_right(1);
    run.assert_shows(Breach::AckedWithoutSuccess);
}

#[test]
fn a_copy_that_was_never_stored_is_found() {
    let mut run = run_of(&[json!("Fatal")]);
    let stored = last!(run, Event::Broker(BrokerEvent::Stored { .. }));
    run.timeline.events.remove(stored);
    run.assert_shows(Breach::Lost);
}

#[test]
fn a_wrong_queue_is_found() {
    let mut run = run_of(&[json!("Fatal")]);
    *run.last_publish().0 = "q.parked".to_owned();
    run.assert_shows(Breach::WrongQueue);
    run.assert_shows(Breach::UndeservedParking);
}

#[test]
fn a_dead_letter_with_no_reason_is_found() {
    let mut run = run_of(&[json!("Fatal")]);
    let (_, message) = run.last_publish();
    let mut properties = message.properties().clone();
    properties.headers.remove("x-acemq-error").unwrap();
    *message = Message::builder().properties(properties).body(message.body().clone()).build();
    assert_eq!(run.breaches(), [Breach::WrongReason]);
}

#[test]
fn a_double_run_is_found() {
    let mut run = run_of(&[json!("Ack")]);
    let start = last!(run, Event::WorkStarted { .. });
    let end = last!(run, Event::WorkEnded { .. });
    let again = run.timeline.events[start..=end].to_vec();
    run.timeline.events.splice(start..start, again);
    assert_eq!(run.breaches(), [Breach::RepeatedRun]);
}

#[test]
fn a_fault_excuses_only_the_duplicates_of_the_delivery_that_it_touched() {
    let cuts = json!([
        { "begins": 50, "lasts": 0, "kind": "Cut" },
        { "begins": 5000, "lasts": 0, "kind": "Cut" },
    ]);
    let mut run = clean_run(json!([]), &[json!([[100, "Ack"]]), json!([[10_000, "Ack"]])], cuts);
    let cut = last!(
        run,
        Event::Broker(BrokerEvent::ChannelClosed { cause: CloseCause::ConnectionCut, .. })
    );
    if let Event::Broker(BrokerEvent::ChannelClosed { cause, .. }) = run.event(cut) {
        *cause = CloseCause::Client;
    }
    let violations = run.violations();
    assert_eq!(run.breaches(), [Breach::RepeatedRun]);
    assert!(violations[0].detail.starts_with("message \"1\" "), "{}", violations[0]);
}

#[test]
fn a_second_copy_is_found() {
    let mut run = run_of(&[json!("Fatal")]);
    let sent = last!(run, Event::Broker(BrokerEvent::Published { .. }));
    let confirmed = last!(run, Event::Broker(BrokerEvent::Confirmed { .. }));
    let again = run.timeline.events[sent..=confirmed].to_vec();
    run.timeline.events.splice(sent..sent, again);
    assert_eq!(run.breaches(), [Breach::ExtraCopy]);
}

#[test]
fn an_overtaking_is_found() {
    let mut run = clean_run(json!([]), &[json!([[10, "Defer"]]), json!([])], json!([]));
    run.promises.get_mut("q").unwrap().order_by = Some(|_| "the same for all".to_owned());
    assert_eq!(run.breaches(), [Breach::Overtaken]);
}

#[test]
fn more_or_fewer_attempts_than_the_policy_gives_are_found() {
    let mut run = run_of(&[json!("Fail"), json!("Fail")]);
    run.promises.get_mut("q").unwrap().max_attempts = 1;
    run.assert_shows(Breach::TooManyAttempts);
    run.promises.get_mut("q").unwrap().max_attempts = 3;
    assert_eq!(run.breaches(), [Breach::UndeservedDeadLetter]);
}

#[test]
fn an_attempt_that_is_charged_for_a_deferral_is_found() {
    let mut run = run_of(&[json!("Fail")]);
    run.end_first_run_with(Ending::Deferred { wait: None });
    assert_eq!(run.breaches(), [Breach::ChargedWithoutFailure]);
}

#[test]
fn a_failure_that_is_deferred_is_found() {
    let mut run = run_of(&[json!("Defer")]);
    run.end_first_run_with(Ending::Failed { error: "out of stock", wait: None });
    assert_eq!(run.breaches(), [Breach::FailedWithoutCharge]);
}

#[test]
fn a_wait_that_is_cut_short_is_found() {
    let mut run = run_of(&[json!({ "DeferFor": 500 })]);
    run.end_first_run_with(Ending::Deferred { wait: Some(Duration::from_millis(600)) });
    assert_eq!(run.breaches(), [Breach::Early]);
}

#[test]
fn an_ack_that_is_held_up_is_found() {
    let mut run = run_of(&[json!("Fatal")]);
    let ack = last!(run, Event::Broker(BrokerEvent::Acked { .. }));
    run.timeline.events[ack..].iter_mut().for_each(|(at, _)| *at += Duration::from_secs(1));
    assert_eq!(run.breaches(), [Breach::Late]);
}

#[test]
fn a_success_that_the_stack_answers_with_a_requeue_is_found() {
    let mut run = run_of(&[json!("Ack")]);
    let answer = last!(run, Event::Answered { .. });
    *run.event(answer) = Event::Answered { delivery: 1, outcome: Outcome::requeue() };
    run.assert_shows(Breach::RepeatedRun);
}

#[test]
fn a_start_in_the_drain_is_found() {
    let mut run = run_of(&[json!("Ack")]);
    let start = last!(run, Event::WorkStarted { .. });
    let drain = last!(run, Event::DrainBegan { .. });
    run.timeline.events[start..=drain].rotate_right(1);
    assert_eq!(run.breaches(), [Breach::StartedInDrain]);
}

#[test]
fn a_start_in_a_pause_is_found() {
    let mut run = run_of(&[json!("Ack")]);
    let start = last!(run, Event::WorkStarted { .. });
    let pause =
        (run.timeline.events[start].0, Event::Paused { queue: "q".to_owned(), is_paused: true });
    run.timeline.events.insert(start, pause);
    assert_eq!(run.breaches(), [Breach::StartedInPause]);
}

#[test]
fn a_stuck_message_that_health_hides_or_that_holds_up_others_is_found() {
    let refusal = json!([{ "begins": 0, "lasts": 100_000, "kind": "LowerSizeLimit" }]);
    let mut run = clean_run(json!([]), &[json!([[10, "Fatal"]])], refusal);
    let check = last!(run, Event::HealthChecked { .. });
    let doctored = |status, detail: &str, waiting| Event::HealthChecked {
        status,
        detail: detail.to_owned(),
        queue: "q".to_owned(),
        waiting,
    };

    *run.event(check) = doctored(HealthStatus::Up, "", 0);
    assert_eq!(run.breaches(), [Breach::HiddenStall]);
    *run.event(check) = doctored(HealthStatus::Degraded, "1 message is held for the queue", 1);
    assert_eq!(run.breaches(), [Breach::Stalled]);
}

#[test]
fn a_silent_store_that_health_hides_is_found() {
    let silence = json!([{ "begins": 0, "lasts": 20_000, "kind": "SilentStore" }]);
    let messages = [json!([[10, {"RetryAfter": 10}]])];
    let retry = json!({"Retry": {"max_attempts": 2, "first_wait": 10, "rung_threshold": 0}});
    let mut run = clean_run(json!([retry, "Dedup"]), &messages, silence);
    let check = last!(run, Event::HealthChecked { .. });
    let Event::HealthChecked { detail, .. } = run.event(check) else { unreachable!() };
    detail.clear();
    assert_eq!(run.breaches(), [Breach::HiddenStall]);
}

#[test]
fn a_message_that_waits_until_the_consumer_timeout_is_found() {
    let mut run = clean_run_with(
        json!({ "consumer_timeout": 30_000 }),
        json!([]),
        &[json!([[40_000, "Ack"]])],
        json!([]),
    );
    run.timeline.events.retain(|(_, event)| !matches!(event, Event::Called { delivery: 1, .. }));
    assert_eq!(run.breaches(), [Breach::TimedOutWaiting]);
}

#[test]
fn a_message_that_the_broker_takes_on_no_listed_ground_is_found() {
    let cut = json!([{ "begins": 5, "lasts": 0, "kind": "Cut" }]);
    let mut run =
        clean_run_with(json!({ "delivery_limit": 0 }), json!([]), &[json!([[10, "Ack"]])], cut);
    run.promises.get_mut("q").unwrap().delivery_limit = None;
    assert_eq!(run.breaches(), [Breach::UndeservedDeadLetter]);
}

#[test]
fn a_connection_that_outlives_its_process_is_found() {
    let clean = run_of(&[json!("Ack")]);
    let mut run = clean.clone();
    let closed = last!(run, Event::Broker(BrokerEvent::Disconnected { .. }));
    run.timeline.events.remove(closed);
    assert_eq!(run.breaches(), [Breach::LeftOpen]);

    let mut run = clean;
    let opened = last!(run, Event::Broker(BrokerEvent::Connected { .. }));
    run.timeline.events.push(run.timeline.events[opened].clone());
    assert_eq!(run.breaches(), [Breach::LeftOpen]);
}

#[test]
fn a_process_that_closes_late_or_fails_is_found() {
    let clean = run_of(&[json!("Ack")]);
    let end = last!(clean, Event::ProcessEnded { .. });
    let mut run = clean.clone();
    run.timeline.events[end].0 += Duration::from_secs(4);
    assert_eq!(run.breaches(), [Breach::SlowClose]);

    let mut run = clean;
    if let Event::ProcessEnded { failure, .. } = run.event(end) {
        *failure = Some("it gave up".to_owned());
    }
    assert_eq!(run.breaches(), [Breach::ProcessFailed]);
}
