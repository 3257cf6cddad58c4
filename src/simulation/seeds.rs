//! From a seed to one run of a user's simulation, and from that to smaller ones.

use std::{cell::LazyCell, iter, sync::Arc};

use fastrand::Rng;

use super::{
    case::{Case, Extent},
    fault::Fault,
    play::play,
    run::{Run, Scenario},
    setup::Setup,
};

/// Taking something out of a run shifts all that follows, so the failure may need other timing.
const TIMINGS_TO_TRY: u64 = 40;

impl Extent {
    pub(super) fn measure<T: Send + 'static>(setup: &Arc<Setup<T>>) -> Self {
        let case = Case { faults: Vec::new(), ..Case::generate(setup, Self::default(), 0) };
        play(&case).1
    }
}

impl<T: Send + 'static> Case<T> {
    pub(super) fn generate(setup: &Arc<Setup<T>>, extent: Extent, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed).fork();
        let how_many = rng.usize(setup.most_faults.min(1)..=setup.most_faults);
        let faults = (0..how_many).filter_map(|_| weighted(&setup.faults, &mut rng));
        let case = Self {
            setup: setup.clone(),
            seed,
            timing: None,
            messages: extent.messages,
            left_out: Vec::new(),
            replicas: setup.replicas,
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
        let mut chosen: Vec<_> = self.setup.faults.iter().map(|&(fault, _)| fault).collect();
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
