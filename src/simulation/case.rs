//! From a seed to one run of a user's simulation, and from that to smaller ones.

use std::{cell::LazyCell, fmt, iter, sync::Arc};

use fastrand::Rng;

use super::{Fault, Simulation, play::play, run::Run, search::Scenario, text::count};

/// Taking something out of a run shifts all that follows, so the failure may need other timing.
const TIMINGS_TO_TRY: u64 = 40;

/// How much there is to a run with no faults.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    pub(super) messages: usize,
    /// Up to the broker's last event before the final shutdown.
    pub(super) awaits: usize,
    /// Nobody published anything. Only a run with no faults can tell, since one may stop a publish.
    pub(super) is_silent: bool,
}

impl Extent {
    pub(super) fn measure<T: Send + 'static>(simulation: &Arc<Simulation<T>>) -> Self {
        let case = Case { faults: Vec::new(), ..Case::generate(simulation, Self::default(), 0) };
        play(&case).1
    }
}

pub(super) struct Case<T> {
    pub(super) simulation: Arc<Simulation<T>>,
    /// For ids, jitter, and the user's own use of `fastrand`.
    pub(super) seed: u64,
    /// The seed of the latencies. With none they are all the same.
    pub(super) timing: Option<u64>,
    messages: usize,
    /// The places of the messages that are not sent.
    pub(super) left_out: Vec<usize>,
    pub(super) replicas: usize,
    /// Each strikes at the await of that number.
    pub(super) faults: Vec<(usize, Fault)>,
    awaits: usize,
    pub(super) is_silent: bool,
    /// If so, its failure counts only where it passes with no fault and no latency.
    must_pass_when_calm: bool,
}

impl<T: Send + 'static> Case<T> {
    pub(super) fn generate(simulation: &Arc<Simulation<T>>, extent: Extent, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed).fork();
        let how_many = rng.usize(simulation.most_faults.min(1)..=simulation.most_faults);
        let faults = (0..how_many).filter_map(|_| weighted(&simulation.faults, &mut rng));
        let case = Self {
            simulation: simulation.clone(),
            seed,
            timing: None,
            messages: extent.messages,
            left_out: Vec::new(),
            replicas: simulation.replicas,
            faults: faults.map(|fault| (0, fault)).collect(),
            awaits: extent.awaits,
            is_silent: extent.is_silent,
            must_pass_when_calm: false,
        };
        case.with_timing(&mut rng)
    }

    fn with_timing(&self, rng: &mut Rng) -> Self {
        let mut case = Self { timing: Some(rng.u64(..)), ..self.clone() };
        let awaits = (self.awaits * self.sent().count().max(1)).div_ceil(self.messages.max(1));
        // A process's start takes awaits however few the messages, and each fault adds work to strike.
        let last = awaits + awaits * self.faults.len().saturating_sub(1) / 4 + 4;
        case.faults.iter_mut().for_each(|(at, _)| *at = rng.usize(1..=last));
        case
    }

    fn sent(&self) -> impl Iterator<Item = usize> {
        (0..self.messages).filter(|place| !self.left_out.contains(place))
    }

    fn without_messages(&self, places: &[usize]) -> Self {
        Self { left_out: [&self.left_out, places].concat(), ..self.clone() }
    }

    fn passes_when_calm(&self) -> bool {
        play(&Self { timing: None, faults: Vec::new(), ..self.clone() }).0.violations().is_empty()
    }

    fn with_fewer_faults(&self) -> impl Iterator<Item = Self> {
        let without_any =
            (self.faults.len() > 1).then(|| Self { faults: Vec::new(), ..self.clone() });
        let without_one = (0..self.faults.len()).map(|index| {
            let mut case = self.clone();
            case.faults.remove(index);
            case
        });
        without_any.into_iter().chain(without_one)
    }

    /// Without each half, then each quarter, and so on.
    ///
    /// A check may count on a message being there, and then fails without it for quite another reason.
    /// So what is left must pass when nothing goes wrong. If the whole does not either, it is enough
    /// that the check can do with no messages at all.
    fn with_fewer_messages(&self) -> impl Iterator<Item = Self> {
        let sent: Vec<_> = self.sent().collect();
        let sizes =
            iter::successors(Some(sent.len().div_ceil(2)), |&it| (it > 1).then(|| it.div_ceil(2)));
        let parts: Vec<_> =
            sizes.flat_map(|size| sent.chunks(size.max(1))).map(<[usize]>::to_vec).collect();
        let fails_anyway = LazyCell::new(move || {
            !self.passes_when_calm() && self.without_messages(&sent).passes_when_calm()
        });
        parts.into_iter().map(move |part| Self {
            must_pass_when_calm: !*fails_anyway,
            ..self.without_messages(&part)
        })
    }

    fn with_a_milder_fault(&self) -> impl Iterator<Item = Self> {
        let mut chosen: Vec<_> = self.simulation.faults.iter().map(|&(fault, _)| fault).collect();
        chosen.sort();
        let swaps =
            chosen.into_iter().flat_map(|it| (0..self.faults.len()).map(move |at| (at, it)));
        swaps.filter(|&(index, milder)| milder < self.faults[index].1).map(|(index, milder)| {
            let mut case = self.clone();
            case.faults[index].1 = milder;
            case
        })
    }

    fn with_one_thing_less(&self) -> impl Iterator<Item = Self> {
        let fewer_replicas = (1..self.replicas).map(|replicas| Self { replicas, ..self.clone() });
        self.with_fewer_faults().chain(self.with_fewer_messages()).chain(fewer_replicas)
    }
}

fn weighted(faults: &[(Fault, u32)], rng: &mut Rng) -> Option<Fault> {
    let total: u64 = faults.iter().map(|&(_, weight)| u64::from(weight)).sum();
    let drawn = rng.u64(0..total.max(1));
    let mut so_far = 0;
    let found = faults.iter().find(|&&(_, weight)| {
        so_far += u64::from(weight);
        drawn < so_far
    });
    found.map(|&(fault, _)| fault)
}

impl<T: Send + 'static> Scenario for Case<T> {
    fn play(&self) -> Run {
        let mut run = play(self).0;
        if self.must_pass_when_calm {
            let violations = run.violations();
            if !violations.is_empty() && !self.passes_when_calm() {
                run.allowed.extend(violations.iter().map(|violation| violation.breach));
            }
        }
        run
    }

    fn smaller(&self) -> impl Iterator<Item = Self> {
        let with_other_timing = |case: Self| {
            let mut rng = Rng::with_seed(case.timing.unwrap_or_default()).fork();
            (0..TIMINGS_TO_TRY).map(move |_| case.with_timing(&mut rng))
        };
        let retimed = self.with_one_thing_less().chain(self.with_a_milder_fault());
        self.with_one_thing_less().chain(retimed.flat_map(with_other_timing))
    }
}

impl<T> Clone for Case<T> {
    fn clone(&self) -> Self {
        Self {
            simulation: self.simulation.clone(),
            left_out: self.left_out.clone(),
            faults: self.faults.clone(),
            ..*self
        }
    }
}

impl<T> fmt::Display for Case<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages = count(self.messages - self.left_out.len(), "message");
        let replicas = count(self.replicas, "replica");
        let mut faults = self.faults.clone();
        faults.sort();
        let names: Vec<_> = faults.iter().map(|(_, fault)| format!("{fault:?}")).collect();
        match names.len() {
            0 => write!(f, "{messages}, {replicas} and no fault."),
            some => {
                write!(
                    f,
                    "{messages}, {replicas} and {} ({}).",
                    count(some, "fault"),
                    names.join(", ")
                )
            }
        }
    }
}
