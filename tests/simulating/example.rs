//! Each worker of the `mistakes` example is caught soon and briefly, and its twin passes.

use crate::*;

fn is_caught<T: Send + 'static>(mistaken: Simulation<T>, words: &[&str]) {
    let failure = fails_with(mistaken.seeds(0..200), Breach::CheckFailed);
    assert!(failure.timeline().to_string().lines().count() <= 15, "{failure}");
    words.iter().for_each(|words| assert_says(&failure, words));
}

fn passes<T: Send + 'static>(corrected: Simulation<T>) {
    let seeds = if std::env::var_os("TEST_LONG").is_some() { 10_000 } else { 1000 };
    corrected.seeds(0..seeds).run();
}

#[test]
fn a_double_charge_is_caught() {
    let least = "still fails with 1 message, 1 replica and 1 fault (LostAck)";
    is_caught(payments::mistaken(), &["was charged 2 times", least, "since its ack was lost"]);
}

#[test]
fn publishing_before_saving_is_caught() {
    is_caught(
        shipping::mistaken(),
        &["never shipped", "still fails with 1 message, 1 replica and no"],
    );
}

#[test]
fn depending_on_order_is_caught() {
    is_caught(
        addresses::mistaken(),
        &["the addresses are", "still fails with 2 messages, 1 replica and no"],
    );
}

#[test]
fn charging_with_a_key_passes() {
    passes(payments::corrected());
}

#[test]
fn saving_before_publishing_passes() {
    passes(shipping::corrected());
}

#[test]
fn ordering_by_key_passes() {
    passes(addresses::corrected());
}
