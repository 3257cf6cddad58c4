//! What a seed stands for.

use std::time::Duration;

use fastrand::{bool as coin, choice, u32 as number, u64 as long};
use tower_rabbitmq::{PublishFault, RetryPolicy};

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) queue: QueueKind,
    pub(crate) policy: RetryPolicy,
    /// Outermost first.
    pub(crate) layers: Vec<Layer>,
    pub(crate) batch_size: Option<usize>,
    /// For each message, what its handler does on each run. After the last step it acks.
    pub(crate) scripts: Vec<Vec<Step>>,
    /// Processes, one after another. A last one, with no faults, then finishes the work.
    pub(crate) lives: Vec<Life>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QueueKind {
    WorkQueue,
    QuorumWithNoDeadLetterExchange,
    Classic,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Layer {
    DeadLetter,
    Park,
    Retry,
    DrainGuard,
    InterruptingDrainGuard,
    Limit(usize),
    Timeout(Duration),
    Buffer(usize),
    LoadShed,
    RateLimit,
    Router,
    Order,
    Breaker,
    LimitByKey(usize),
    RateByKey,
    Dedup,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub(crate) takes: Duration,
    pub(crate) then: Then,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Then {
    Ack,
    Fail,
    Outage,
    Fatal,
    Park,
    Panic,
    Defer,
    Requeue,
    RetryAfter,
}

#[derive(Clone, Debug)]
pub(crate) struct Life {
    pub(crate) prefetch: u16,
    pub(crate) subscriptions: usize,
    pub(crate) wait_out_backoff: bool,
    pub(crate) confirm_delay: Duration,
    pub(crate) shutdown_at: Duration,
    pub(crate) bound: Duration,
    /// When each begins, and how long it lasts.
    pub(crate) faults: Vec<(Duration, Duration, Fault)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Cut,
    Outage,
    Refuse(PublishFault, usize),
    Block,
    CancelConsumer,
    SlowConfirms,
}

/// Spread over several orders of magnitude, with many equal, so that events often coincide.
fn duration() -> Duration {
    Duration::from_millis(long(0..5) * choice([0, 1, 50, 50, 500, 500, 10_000]).unwrap())
}

fn some<T>(most: u32, make: impl FnMut() -> T) -> Vec<T> {
    std::iter::repeat_with(make).take(number(0..=most) as usize).collect()
}

impl Scenario {
    pub(crate) fn generate() -> Self {
        use {Layer::*, QueueKind::*};
        let small = || number(1..5) as usize;
        let mut layers = vec![DeadLetter, Park, Retry, DrainGuard, Limit(small())];
        layers.retain(|_| number(0..5) > 0);
        let timeout = Timeout(Duration::from_millis(1) + duration());
        let rarer = [
            InterruptingDrainGuard,
            timeout,
            Buffer(small()),
            LoadShed,
            RateLimit,
            Router,
            Breaker,
            LimitByKey(small()),
            RateByKey,
            Dedup,
        ];
        layers.extend(rarer.into_iter().filter(|_| number(0..6) == 0));
        fastrand::shuffle(&mut layers);
        if number(0..6) == 0 {
            layers.insert(0, Order);
        }

        let policy = RetryPolicy::exponential(number(1..5), duration())
            .rung_threshold(choice([0, 1, 30]).map(Duration::from_secs).unwrap());
        let has_faults = coin();
        let mut lives = some(4, || Life::generate(has_faults));
        if layers.contains(&Order) {
            // The conditions of order: one subscription, and a prefetch that is never lowered.
            lives.sort_by_key(|life| life.prefetch);
            lives.iter_mut().for_each(|life| life.subscriptions = 1);
        }
        Self {
            queue: choice([WorkQueue, QuorumWithNoDeadLetterExchange, Classic]).unwrap(),
            policy,
            layers,
            batch_size: (number(0..6) == 0).then(small),
            scripts: some(16, || some(3, Step::generate)),
            lives,
        }
    }

    /// The stated exception: until a consumer has started a message it cannot tell queueing from a slow
    /// handler. Its first message fails to start only if the channel is lost at once.
    pub(crate) fn may_time_out_before_any_start(&self) -> bool {
        let mut faults = self.lives.iter().flat_map(|life| &life.faults);
        self.layers.iter().any(|layer| matches!(layer, Layer::Timeout(_)))
            && faults.any(|fault| {
                matches!(
                    fault,
                    (Duration::ZERO, _, Fault::Cut | Fault::Outage | Fault::CancelConsumer)
                )
            })
    }

    pub(crate) fn has_faults(&self) -> bool {
        self.lives.iter().any(|life| !life.faults.is_empty())
    }
}

impl Step {
    fn generate() -> Self {
        use Then::*;
        Self {
            takes: duration(),
            then: choice([
                Ack, Ack, Ack, Fail, Fail, Fail, Outage, Fatal, Park, Panic, Defer, Requeue,
                RetryAfter,
            ])
            .unwrap(),
        }
    }
}

impl Life {
    fn generate(has_faults: bool) -> Self {
        use Fault::*;
        let refuse = || {
            Refuse(
                choice([PublishFault::Nack, PublishFault::Return]).unwrap(),
                fastrand::usize(0..6),
            )
        };
        let fault = || {
            choice([Cut, Outage, refuse(), refuse(), refuse(), Block, CancelConsumer, SlowConfirms])
                .unwrap()
        };
        Self {
            prefetch: choice([1, 2, 5, 20]).unwrap(),
            subscriptions: choice([1, 1, 2]).unwrap(),
            wait_out_backoff: number(0..4) == 0,
            confirm_delay: Duration::from_millis(choice([0, 1, 30]).unwrap()),
            shutdown_at: duration() + duration(),
            bound: choice([0, 1, 20]).map(Duration::from_secs).unwrap(),
            faults: some(if has_faults { 4 } else { 0 }, || (duration(), duration(), fault())),
        }
    }
}
