//! What to do next with a delayed message. There is no I/O here, and the time is passed in.
//!
//! A relay goes by its own clock. One that is far ahead would deliver a year's messages early, which
//! cannot be undone, so a message is delivered only if the broker's clock has about reached its due
//! time too. The broker tells its time in the `x-death` header, when a message leaves a rung.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tower_rabbitmq_layers::{HeaderValue, Headers, format::delay};

use crate::topology::{SideQueues, delay_queues::RUNGS};

/// How far two clocks may differ, and still be in step. The shortest rung is taken with up to 2 s
/// left, and the broker's time is in whole seconds.
const TOLERANCE: Duration = Duration::from_secs(3);
/// A wait this short keeps a prefetch slot about as long as a trip through a rung would.
const LONGEST_SLEEP: Duration = Duration::from_millis(50);
/// A publisher's clock may be ahead of ours.
const FURTHEST_AHEAD: Duration = delay::LONGEST.saturating_add(Duration::from_secs(24 * 3600));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Send it through the longest rung that is no longer than this, or else the shortest.
    Wait(Duration),
    /// As `Wait`, because this process's clock is ahead of the broker's.
    WaitForTheBroker(Duration),
    Sleep(Duration),
    Deliver,
    /// No publisher of ours asks for that, so the header or a clock is wrong.
    TooFarAhead,
}

/// When the message last left a delay queue, by the broker's clock.
#[derive(Clone, Copy, Debug)]
pub(super) struct Expiry {
    time: SystemTime,
    is_from_shortest_rung: bool,
}

impl Expiry {
    pub(super) fn of(headers: &Headers, side: &SideQueues) -> Option<Self> {
        let HeaderValue::Array(deaths) = headers.get("x-death")? else { return None };
        let HeaderValue::Table(latest) = deaths.first()? else { return None };
        let HeaderValue::Timestamp(seconds) = latest.get("time")? else { return None };
        let queue = latest.get("queue")?.as_str().filter(|it| it.starts_with(delay::QUEUE))?;
        Some(Self {
            time: UNIX_EPOCH.checked_add(Duration::from_secs(*seconds))?,
            is_from_shortest_rung: queue == side.rung(RUNGS[0]),
        })
    }

    /// Whether it shows that the clock which says `now` is behind the broker's.
    pub(super) fn is_well_after(&self, now: SystemTime) -> bool {
        until(self.time, now) > TOLERANCE
    }
}

impl Step {
    pub(super) fn next(due: SystemTime, now: SystemTime, expiry: Option<Expiry>) -> Self {
        let left = until(due, now);
        if left > FURTHEST_AHEAD {
            return Self::TooFarAhead;
        }
        if left > LONGEST_SLEEP {
            return Self::Wait(left);
        }
        let Some(expiry) = expiry else { return Self::Wait(Duration::ZERO) };
        let left_at_expiry = until(due, expiry.time);
        if left_at_expiry <= TOLERANCE {
            if left.is_zero() { Self::Deliver } else { Self::Sleep(left) }
        } else if expiry.is_from_shortest_rung {
            // A relay took it for about due before it sent it there, and the broker still does not.
            Self::WaitForTheBroker(left_at_expiry)
        } else {
            // It may only have waited long for a relay. The shortest rung will tell.
            Self::Wait(Duration::ZERO)
        }
    }
}

/// The rungs that a message with `left` to wait may take, best first.
pub(super) fn rungs_for(left: Duration) -> impl Iterator<Item = Duration> {
    RUNGS.into_iter().rev().filter(move |rung| *rung <= left.max(RUNGS[0]))
}

fn until(time: SystemTime, now: SystemTime) -> Duration {
    time.duration_since(now).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HOUR: u64 = 3_600_000;
    const YEAR: u64 = 366 * 24 * HOUR;
    const START: u64 = 50 * YEAR;

    struct Journey {
        delivered_at: u64,
        trips: usize,
        has_blamed_the_clock: bool,
    }

    fn at(millis: u64) -> SystemTime {
        UNIX_EPOCH + Duration::from_millis(millis)
    }

    /// The times are the broker's. `backlog` is how long each trip waits for a relay.
    fn journey(delay: u64, relay_ahead_by: u64, backlog: u64) -> Journey {
        let mut time = START;
        let mut expiry = None;
        let mut trips = 0;
        let mut has_blamed_the_clock = false;
        loop {
            let left = match Step::next(at(START + delay), at(time + relay_ahead_by), expiry) {
                Step::Deliver => {
                    return Journey { delivered_at: time, trips, has_blamed_the_clock };
                }
                Step::Sleep(left) => {
                    time += left.as_millis() as u64;
                    continue;
                }
                Step::Wait(left) => left,
                Step::WaitForTheBroker(left) => {
                    has_blamed_the_clock = true;
                    left
                }
                Step::TooFarAhead => panic!("a delay of {delay} ms is refused"),
            };
            let rung = rungs_for(left).next().unwrap();
            time += rung.as_millis() as u64;
            let is_from_shortest_rung = rung == RUNGS[0];
            expiry = Some(Expiry { time: at(time / 1000 * 1000), is_from_shortest_rung });
            time += backlog;
            trips += 1;
        }
    }

    fn up_to_a_year() -> impl Strategy<Value = u64> {
        prop_oneof![0..10_000_u64, 0..HOUR, 0..=YEAR]
    }

    proptest! {
        #[test]
        fn a_message_is_never_early_and_half_a_second_late_at_most(delay in up_to_a_year()) {
            let journey = journey(delay, 0, 0);
            prop_assert!((0..=500).contains(&(journey.delivered_at - START - delay)));
            prop_assert!(journey.trips <= 90);
        }

        #[test]
        fn a_backlog_counts_twice_at_most_and_is_not_taken_for_a_wrong_clock(
            delay in up_to_a_year(),
            backlog in up_to_a_year(),
        ) {
            let journey = journey(delay, 0, backlog);
            prop_assert!(journey.delivered_at - START - delay <= 2 * backlog + 550);
            prop_assert!(!journey.has_blamed_the_clock);
        }

        #[test]
        fn a_relay_whose_clock_is_ahead_stays_within_the_tolerance(
            delay in up_to_a_year(),
            ahead_by in up_to_a_year(),
        ) {
            let journey = journey(delay, ahead_by, 0);
            prop_assert!(journey.delivered_at.abs_diff(START + delay) <= 3000);
            prop_assert!(journey.trips <= 180);
        }
    }
}
