//! From a seed to a scenario. Any change here gives every seed another meaning.

use fastrand::Rng;

use crate::scenario::{
    Fault, FaultKind, Layer, LengthLimit, Life, Millis, Policy, QueueKind, Scenario, Script, Setup,
    Steer, Step, Then,
};

/// The longest wait that a handler asks for.
pub(crate) const LONGEST_WAIT: Millis = 3_600_000;
/// Longer than any timeout.
const HANG: Millis = 600_000;
/// Long enough for a publish with no confirm to be given up, and to show in health.
const LONG_FAULT: Millis = 100_000;

pub(crate) fn scenario(seed: u64) -> Scenario {
    Generator(Rng::with_seed(seed)).scenario()
}

struct Generator(Rng);

impl Generator {
    fn scenario(&mut self) -> Scenario {
        use QueueKind::*;
        let policy = self.policy();
        // A careless program has few of the layers or none, and meets a harsher broker.
        let is_careless = self.one_in(3);
        let mut layers = self.layers(policy);
        if is_careless {
            let keeps_one_in = self.choose([2, 4, u32::MAX]);
            layers.retain(|_| self.one_in(keeps_one_in));
        }
        let has_faults = is_careless || self.one_in(2);
        let queue = if self.one_in(10) {
            self.choose([Exclusive, AutoDelete])
        } else {
            self.choose([
                WorkQueue,
                ReplicatedWorkQueue,
                Plain,
                QuorumWithNoDeadLetterExchange,
                QuorumWithNoDeadLetterExchange,
                Classic,
                Classic,
            ])
        };
        let most_restarts = match self.one_in(10) {
            _ if queue.is_temporary() => 0,
            true => 12,
            false => 4,
        };
        let mut lives = self.up_to(most_restarts, |this| Life {
            is_killed: has_faults && this.one_in(3),
            ..this.life(has_faults)
        });
        lives.push(self.life(has_faults));
        if layers.contains(&Layer::Order) {
            // The conditions of order: one subscription, and a prefetch that is never lowered.
            let mut prefetches: Vec<_> = lives.iter().map(|life| life.prefetch).collect();
            prefetches.sort_unstable();
            for (life, prefetch) in lives.iter_mut().zip(prefetches) {
                life.prefetch = prefetch;
                life.subscriptions = 1;
                life.steering.retain(|(_, steer)| !matches!(steer, Steer::Resize(_)));
            }
        }
        if queue == AutoDelete {
            // It would go with the consumer that is stopped.
            lives[0].steering.retain(|(_, steer)| !matches!(steer, Steer::Restart));
        }
        let has_neighbours =
            layers.iter().any(|it| matches!(it, Layer::SharedLimit(_))) || self.one_in(6);
        let is_ordered = layers.contains(&Layer::Order);
        let mut messages = self.up_to(16, |this| this.script(&layers));
        let batch_size = self.one_in(5).then(|| self.small());
        // A classic queue cannot count a message's returns without moving it. And a timeout that is
        // shorter than a batch's wait defers each delivery, which starts its count over.
        let always_defers =
            batch_size.is_some() && layers.iter().any(|it| matches!(it, Layer::Timeout(_)));
        let can_be_parked =
            !queue.is_temporary() && (queue.is_quorum() || !is_ordered) && !always_defers;
        if is_careless && can_be_parked && !messages.is_empty() && self.one_in(3) {
            let index = self.0.usize(0..messages.len());
            messages[index].crashes = true;
        }
        Scenario {
            jitter_seed: self.0.u64(..),
            queue,
            setup: self.setup(queue, is_careless, is_ordered),
            policy,
            batch_size,
            uses_anyhow: self.one_in(3),
            messages,
            neighbours: self.up_to(if has_neighbours { 6 } else { 0 }, |this| this.script(&[])),
            layers,
            lives,
        }
    }

    fn setup(&mut self, queue: QueueKind, is_careless: bool, is_ordered: bool) -> Setup {
        // A consumer refuses a limit of 0 on a queue that would drop the message.
        let least = u8::from(queue == QueueKind::QuorumWithNoDeadLetterExchange);
        let any_limit = self.0.u8(least..=20);
        let delivery_limit = (queue.is_quorum() && self.one_in(if is_careless { 2 } else { 4 }))
            .then(|| self.choose([least, 1, 1, 2, 3, 5, any_limit]));
        // It cannot know of that limit unless it may read it, nor keep order under any low one.
        let may_hide =
            !queue.is_temporary() && delivery_limit.is_none_or(|limit| limit > 0 && !is_ordered);
        let length_limit =
            LengthLimit { messages: self.choose([1, 2, 5]), drops_head: self.one_in(4) };
        Setup {
            counts_as_4_3: self.one_in(3),
            consumer_timeout: self.one_in(4).then(|| self.choose([30_000, 120_000, 1_800_000])),
            hides_arguments: may_hide && self.one_in(5),
            delivery_limit,
            length_limit: self.one_in(5).then_some(length_limit),
        }
    }

    fn layers(&mut self, policy: Policy) -> Vec<Layer> {
        use Layer::*;
        let limit =
            if self.one_in(4) { SharedLimit(self.choose([1, 1, 2])) } else { Limit(self.small()) };
        let mut layers = vec![DeadLetter, Park, Retry(policy), DrainGuard, limit];
        layers.retain(|_| !self.one_in(5));
        if self.one_in(4) {
            layers.push(Timeout(1 + self.time()));
        }
        let rarer = [
            InterruptingDrainGuard,
            Retry(self.policy()),
            Buffer(self.small()),
            LoadShed,
            RateLimit,
            Router,
            Breaker,
            LimitByKey(self.small()),
            RateByKey,
            Dedup,
            FromFn,
        ];
        layers.extend(rarer.into_iter().filter(|_| self.one_in(6)));
        self.0.shuffle(&mut layers);
        // These of tower's layers keep a shared permit that is inside them, as the guarantees say.
        let queueing = layers.iter().position(|it| matches!(it, Buffer(_) | LoadShed | RateLimit));
        let shared = layers.iter().position(|it| matches!(it, SharedLimit(_)));
        if let Some((queueing, shared)) = queueing.zip(shared).filter(|(one, other)| one < other) {
            layers.swap(queueing, shared);
        }
        if self.one_in(5) {
            layers.insert(0, Order);
        }
        layers
    }

    fn policy(&mut self) -> Policy {
        Policy {
            max_attempts: self.0.u32(1..5),
            first_wait: self.time(),
            rung_threshold: self.choose([0, 1000, 30_000]),
        }
    }

    fn script(&mut self, layers: &[Layer]) -> Script {
        // What hangs with no timeout around it never ends, and that is no fault of the library.
        let timeout = layers.iter().position(|layer| matches!(layer, Layer::Timeout(_)));
        let from_fn = layers.iter().position(|layer| *layer == Layer::FromFn);
        let layer_may_hang =
            timeout.zip(from_fn).is_some_and(|(timeout, from_fn)| timeout < from_fn);
        let layer_steps = if from_fn.is_some() { 2 } else { 0 };
        Script {
            steps: self.up_to(3, |this| Step(this.work_time(timeout.is_some()), this.then())),
            layer_takes: self.up_to(layer_steps, |this| this.work_time(layer_may_hang)),
            crashes: false,
        }
    }

    fn then(&mut self) -> Then {
        use Then::*;
        let wait = match self.0.u32(0..100) {
            0 => LONGEST_WAIT,
            1..20 => self.choose([30_000, 45_000, 200_000]),
            _ => self.time(),
        };
        self.choose([
            Ack,
            Ack,
            Ack,
            AckAndForward,
            AckAndPublish,
            Fail,
            Fail,
            Fail,
            Outage,
            Fatal,
            Park,
            Panic,
            Defer,
            DeferFor(wait),
            Requeue,
            RetryAfter(wait),
        ])
    }

    fn life(&mut self, has_faults: bool) -> Life {
        let most_steers = if self.one_in(3) { 3 } else { 0 };
        Life {
            prefetch: self.choose([1, 2, 5, 20]),
            subscriptions: self.choose([1, 1, 2]),
            wait_out_backoff: self.one_in(4),
            confirm_delay: self.choose([0, 1, 30]),
            ack_delay: self.choose([0, 0, 1, 30]),
            is_killed: false,
            shutdown_at: self.time() + self.time(),
            bound: self.choose([0, 1000, 20_000]),
            faults: self.up_to(if has_faults { 4 } else { 0 }, Self::fault),
            steering: self.up_to(most_steers, |this| (this.time(), this.steer())),
        }
    }

    fn steer(&mut self) -> Steer {
        let pause = if self.one_in(8) { LONG_FAULT } else { self.time() };
        let prefetch = self.choose([1, 2, 5, 20]);
        self.choose([Steer::PauseFor(pause), Steer::Resize(prefetch), Steer::Restart])
    }

    fn fault(&mut self) -> Fault {
        use FaultKind::*;
        let queue = self.0.usize(0..6);
        let kind = self.choose([
            Cut,
            Outage,
            Restart,
            Nack(queue),
            Nack(queue),
            Return(queue),
            Stall(queue),
            Stall(queue),
            Block,
            CancelConsumer,
            SlowConfirms,
            RefuseWriting,
            LowerSizeLimit,
            SilentStore,
        ]);
        let lasts = if self.one_in(8) { LONG_FAULT } else { self.time() };
        Fault { begins: self.time(), lasts, kind }
    }

    fn work_time(&mut self, may_hang: bool) -> Millis {
        if may_hang && self.one_in(10) { HANG } else { self.time() }
    }

    /// Spread over several orders of magnitude, with many equal, so that events often coincide.
    fn time(&mut self) -> Millis {
        self.0.u64(0..5) * self.choose([0, 1, 50, 50, 500, 500, 10_000])
    }

    fn small(&mut self) -> usize {
        self.0.usize(1..5)
    }

    fn one_in(&mut self, chances: u32) -> bool {
        self.0.u32(0..chances) == 0
    }

    fn choose<T: Copy, const N: usize>(&mut self, options: [T; N]) -> T {
        options[self.0.usize(0..N)]
    }

    fn up_to<T>(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.0.usize(0..=most)).map(|_| make(self)).collect()
    }
}
