//! What is run, and the targets.

use crate::job::{Figures, Job, Peer, Work};

pub struct Target {
    pub work: String,
    pub against: &'static str,
    pub ours: Job,
    /// Ours is divided by this. With none, the figure is itself a ratio.
    pub baseline: Option<Job>,
    pub figure: Figure,
    pub bound: Bound,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Figure {
    Rate,
    Cpu,
    Memory,
    Median,
    P99,
    Drain,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Within(f64),
}

impl Figure {
    pub fn of(self, figures: &Figures) -> (f64, &'static str) {
        match self {
            Self::Rate => (figures.per_second, "/s"),
            Self::Cpu => (figures.cpu_micros, " µs CPU"),
            Self::Memory => (figures.peak_megabytes, " MB"),
            Self::Median => (figures.median_micros, " µs median"),
            Self::P99 => (figures.p99_micros, " µs p99"),
            Self::Drain => (figures.drain_ratio, " s"),
        }
    }
}

impl Bound {
    pub fn holds(self, ratio: f64) -> bool {
        match self {
            Self::AtLeast(least) => ratio >= least,
            Self::AtMost(most) => ratio <= most,
            Self::Within(share) => (ratio - 1.0).abs() <= share,
        }
    }
}

impl std::fmt::Display for Bound {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "≥ {least}"),
            Self::AtMost(most) => write!(f, "≤ {most}"),
            Self::Within(share) => write!(f, "1 ± {share}"),
        }
    }
}

pub fn describe(job: &Job) -> String {
    format!(
        "{}, {}",
        if job.quorum { "quorum" } else { "classic" },
        if job.body_size > 1000 { "64 KB" } else { "256 B" }
    )
}

pub fn targets() -> Vec<Target> {
    use {Bound::*, Figure::*, Peer::*};
    let mut all = Vec::new();
    let mut add = |work: &str, ours: Job, against, baseline, figure, bound| {
        all.push(Target {
            work: format!("{work} ({})", describe(&ours)),
            against,
            ours,
            baseline,
            figure,
            bound,
        });
    };
    let plain = Job {
        work: Work::Ack,
        peer: Ours,
        quorum: true,
        body_size: 256,
        messages: 30_000,
        prefetch: 100,
    };

    for (quorum, body_size, messages) in
        [(true, 256, 30_000), (false, 256, 30_000), (true, 65_536, 1500), (false, 65_536, 1500)]
    {
        let ack = Job { quorum, body_size, messages, ..plain };
        let by = |peer, job: Job| Some(Job { peer, ..job });
        add("consume", ack, "lapin, coalesced acks", by(LapinTuned, ack), Rate, AtLeast(0.97));
        add("consume", ack, "lapin, coalesced acks", by(LapinTuned, ack), Cpu, AtMost(1.15));
        add("consume", ack, "lapin, usual loop", by(LapinLoop, ack), Rate, AtLeast(2.5));
        add("consume", ack, "amqprs", by(Amqprs, ack), Rate, AtLeast(1.0));
        add("consume", ack, "apalis-amqp", by(Apalis, ack), Rate, AtLeast(1.0));
        if !quorum {
            add("consume", ack, "lapin, no acks", by(LapinNoAck, ack), Rate, AtLeast(0.85));
        }
        let stuck = Job { work: Work::AckBehindStuck, ..ack };
        add("stuck head", stuck, "lapin, task each", by(LapinTasks, stuck), Rate, AtLeast(0.97));
        for (name, work) in [("dead-letter", Work::DeadLetter), ("retry once", Work::RetryOnce)] {
            let forward = Job { work, messages: messages / 3, ..ack };
            add(name, forward, "lapin, side by side", by(LapinTasks, forward), Rate, AtLeast(1.25));
            add(
                name,
                forward,
                "lapin, one at a time",
                by(LapinLoop, Job { messages: 300, ..forward }),
                Rate,
                AtLeast(10.0),
            );
        }
        let publish = Job { work: Work::Publish, ..ack };
        add(
            "publish",
            publish,
            "lapin, 1,000 outstanding",
            by(LapinTuned, publish),
            Rate,
            AtLeast(0.95),
        );

        // The rate and the count are set once the full load is known.
        let latency = Job { work: Work::Latency { per_second: 0 }, ..ack };
        for figure in [Median, P99] {
            add(
                "latency",
                latency,
                "lapin, usual loop",
                by(LapinLoop, latency),
                figure,
                AtMost(1.1),
            );
        }
    }

    for (consumers, prefetch) in [(1, 10), (1, 1000), (100, 10), (100, 1000)] {
        let drain = Job {
            work: Work::Drain { consumers },
            prefetch,
            messages: consumers * usize::from(prefetch),
            ..plain
        };
        add(
            &format!("drain, {consumers} × prefetch {prefetch}"),
            drain,
            "the handler's second",
            None,
            Drain,
            AtMost(1.1),
        );
    }
    let classic = |work, messages| Job { work, messages, quorum: false, ..plain };
    add(
        "growth, 1,000,000 messages",
        classic(Work::Ack, 1_000_000),
        "ours, 100,000",
        Some(classic(Work::Ack, 100_000)),
        Memory,
        Within(0.1),
    );
    add(
        "growth, prefetch 1,000",
        Job { prefetch: 1000, ..plain },
        "ours, prefetch 100",
        Some(plain),
        Cpu,
        Within(0.2),
    );
    add(
        "growth, replay of 100,000",
        classic(Work::Replay, 100_000),
        "ours, 10,000",
        Some(classic(Work::Replay, 10_000)),
        Memory,
        Within(0.1),
    );
    all
}
