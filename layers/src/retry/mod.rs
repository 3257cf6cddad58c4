//! Retries, with short waits in the consumer and long ones on rung queues.
//!
//! Put it outside concurrency limits and timeouts, so that it sees their errors.
//!
//! ```
//! # use std::time::Duration;
//! # use tower_rabbitmq_layers::*;
//! let retry = RetryRungLayer::new(RetryPolicy::exponential(6, Duration::from_secs(10)))
//!     .fatal_if(|outcome| outcome.find_error::<std::num::ParseIntError>().is_some());
//! ```

mod policy;

use std::{fmt, sync::Arc, time::Duration};

pub use self::policy::RetryPolicy;
use crate::{
    Destination, Message, Outcome, Verdict,
    decide::{Decide, deciding_service},
};

/// The longest that a handler's own wait holds a delivery: half of RabbitMQ's consumer timeout.
const LONGEST_HOLD: Duration = Duration::from_secs(15 * 60);

/// Gives a failed message its next attempt, or lets it fall to the dead-letter queue with the reason.
///
/// A wait that the handler asked for ([`retry_after`](crate::retry_after), or a long
/// [`Outcome::defer`]) is kept as it is under the policy's threshold. From there on it is rounded
/// up to one of the policy's rungs, or down to the longest, so that computed waits make no new
/// queues. With no rungs it is held in the consumer, for 15 minutes at most.
#[derive(Clone)]
pub struct RetryRungLayer(Arc<Config>);

type Predicate = dyn Fn(&Outcome) -> bool + Send + Sync;

#[derive(Clone)]
struct Config {
    policy: RetryPolicy,
    is_fatal: Option<Arc<Predicate>>,
}

impl RetryRungLayer {
    /// Retries as `policy` says.
    pub fn new(policy: RetryPolicy) -> Self {
        Self(Arc::new(Config { policy, is_fatal: None }))
    }

    /// Treats the failures that pass `test` as if they were marked [`fatal`](crate::fatal).
    #[must_use]
    pub fn fatal_if(mut self, test: impl Fn(&Outcome) -> bool + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).is_fatal = Some(Arc::new(test));
        self
    }

    fn retry(&self, outcome: Outcome, message: &Message) -> Outcome {
        let Config { policy, is_fatal } = &*self.0;
        let envelope = message.envelope();
        if is_fatal.as_ref().is_some_and(|is_fatal| is_fatal(&outcome)) {
            return outcome.into_fatal();
        }
        let Some(delay) = policy.delay_after(envelope.attempt()) else {
            let plural = if policy.max_attempts == 1 { "" } else { "s" };
            return give_up(
                outcome,
                format_args!("exhausted {} attempt{plural}", policy.max_attempts),
            );
        };
        if let Some(limit) = policy.max_age.filter(|&limit| envelope.age() >= limit) {
            return give_up(outcome, format_args!("exceeded the maximum message age of {limit:?}"));
        }
        match (outcome.delay(), policy.rung_for(delay)) {
            (Some(own), _) => self.own_wait(outcome, own),
            (None, Some(rung)) => outcome.on_rung(rung),
            (None, None) => outcome
                .with_delay(policy.jittered(delay, fastrand::f64()))
                .with_destination(Destination::Source),
        }
    }

    fn own_wait(&self, outcome: Outcome, delay: Duration) -> Outcome {
        match self.0.policy.rung_for(delay) {
            Some(rung) => outcome.on_rung(rung),
            None => {
                outcome.with_delay(delay.min(LONGEST_HOLD)).with_destination(Destination::Source)
            }
        }
    }
}

fn give_up(outcome: Outcome, why: fmt::Arguments<'_>) -> Outcome {
    let reason = format!("{why}: {}", outcome.error_text());
    outcome.with_reason(reason)
}

impl Decide for RetryRungLayer {
    fn before(&self, message: &mut Message) -> Option<Outcome> {
        message.source().has_retry_layer().set();
        message.inside_retry_layer = true;
        None
    }

    fn after(&self, outcome: Outcome, message: &Message) -> Outcome {
        match (outcome.verdict(), outcome.destination(), outcome.delay()) {
            (Verdict::Retry, None, _) => {
                let mut outcome = self.retry(outcome, message);
                match outcome.detail_mut().pending_dead_letter.take() {
                    Some(dead_letter) => dead_letter.after(outcome, message),
                    None => outcome,
                }
            }
            (Verdict::Defer, None, Some(delay)) => self.own_wait(outcome, delay),
            _ => outcome,
        }
    }
}

impl fmt::Debug for RetryRungLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RetryRungLayer").field("policy", &self.0.policy).finish_non_exhaustive()
    }
}

deciding_service!(RetryRungLayer, RetryRung);
