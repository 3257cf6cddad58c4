//! What is run, and the targets.

use crate::{
    job::{Against, Client, DEFAULT_CONCURRENCY, Job, WAITING_AT_ONCE, Work, prefetch_for},
    meter::Figures,
    verdict::Bound,
};

/// A line of the table.
pub struct Row {
    pub work: &'static str,
    pub figure: Figure,
    pub bound: Bound,
    pub comparisons: Vec<Comparison>,
}

/// Our figure is divided by the best of the baselines'. With none, it is itself a ratio.
pub struct Comparison {
    pub ours: Job,
    pub baselines: Vec<Job>,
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

impl Figure {
    pub fn of(self, figures: &Figures) -> f64 {
        match self {
            Self::Rate => figures.per_second,
            Self::Cpu => figures.cpu_micros,
            Self::Memory => figures.peak_megabytes,
            Self::Median => figures.median_micros,
            Self::P99 => figures.p99_micros,
            Self::Drain => figures.drain_seconds,
        }
    }

    pub fn show(self, value: f64) -> String {
        match self {
            Self::Rate => format!("{:.1}k/s", value / 1000.0),
            Self::Cpu => format!("{value:.1} µs"),
            Self::Memory => format!("{value:.1} MB"),
            Self::Median | Self::P99 => format!("{:.2} ms", value / 1000.0),
            Self::Drain => format!("{value:.2} s"),
        }
    }
}

const SMALL: Job = Job {
    work: Work::Consume,
    client: Client::Ours,
    broker: Against::StandIn,
    body_size: 256,
    messages: 100_000,
    prefetch: prefetch_for(DEFAULT_CONCURRENCY),
    consumers: 1,
};
const LARGE: Job = Job { body_size: 65_536, messages: 10_000, ..SMALL };

fn against_the_best_peer(ours: Job) -> Comparison {
    let peers: &[_] = match ours.work {
        Work::Consume => {
            &[Client::Lapin, Client::Amqprs, Client::AmqprsOnOneThread, Client::Apalis]
        }
        Work::Latency { .. } => &[Client::PlainLapin],
        _ => &[Client::Lapin, Client::Amqprs, Client::AmqprsOnOneThread],
    };
    Comparison { ours, baselines: peers.iter().map(|&client| Job { client, ..ours }).collect() }
}

fn on_rabbitmq(broker: Against, work: Work) -> Comparison {
    let messages = if work == Work::DeadLetter { 10_000 } else { 20_000 };
    against_the_best_peer(Job { work, broker, messages, ..SMALL })
}

fn growth(larger: Job, smaller: Job) -> Comparison {
    Comparison { ours: larger, baselines: vec![smaller] }
}

pub fn rows() -> Vec<Row> {
    use {Bound::*, Figure::*, Work::*};
    let row = |work, figure, bound, comparisons| Row { work, figure, bound, comparisons };
    let stand_in = |name, share, job, work| {
        row(name, Cpu, AtMost(share), vec![against_the_best_peer(Job { work, ..job })])
    };
    let on_both =
        |work| vec![on_rabbitmq(Against::Quorum, work), on_rabbitmq(Against::Classic, work)];
    let waiting = Job {
        work: ConsumeAndWait,
        prefetch: prefetch_for(WAITING_AT_ONCE),
        messages: 30_000,
        ..SMALL
    };
    let waiting = || {
        [Against::StandIn, Against::Quorum]
            .map(|broker| against_the_best_peer(Job { broker, ..waiting }))
            .into()
    };
    let far = [Consume, Publish, DeadLetter].map(|work| on_rabbitmq(Against::FarQuorum, work));
    // The rate and the count are set once the full load is known.
    let latency = Latency { per_second: 0 };
    let drain =
        Job { work: Work::Drain, broker: Against::Quorum, prefetch: 1000, consumers: 100, ..SMALL };
    let more_messages = || growth(Job { messages: 1_000_000, ..SMALL }, SMALL);
    // Only the keys of prefetched messages cost anything.
    let keys = |keys| Job { work: ConsumeInOrder { keys }, prefetch: 1000, ..SMALL };
    let consumers = |consumers: u16| Job {
        consumers: consumers.into(),
        prefetch: 1000 / consumers,
        messages: 300_000,
        ..SMALL
    };
    let delays = |pending| Job {
        work: Delay { pending },
        broker: Against::Classic,
        messages: 3000,
        ..SMALL
    };
    vec![
        stand_in("Stand-in: consume and ack", 0.6, SMALL, Consume),
        stand_in("Stand-in: publish", 0.5, SMALL, Publish),
        stand_in("Stand-in: dead-letter", 0.5, SMALL, DeadLetter),
        stand_in(
            "Stand-in: request and reply",
            0.75,
            Job { messages: 50_000, ..SMALL },
            RequestReply,
        ),
        stand_in("Stand-in, 64 KB: consume and ack", 1.0, LARGE, Consume),
        stand_in("Stand-in, 64 KB: publish", 1.0, LARGE, Publish),
        row("RabbitMQ: consume (quorum; classic)", Rate, AtLeast(0.97), on_both(Consume)),
        row("RabbitMQ: consume, CPU", Cpu, AtMost(1.1), on_both(Consume)),
        row("RabbitMQ: publish (quorum; classic)", Rate, AtLeast(0.97), on_both(Publish)),
        row("RabbitMQ: publish, CPU", Cpu, AtMost(1.1), on_both(Publish)),
        row("RabbitMQ: dead-letter (quorum; classic)", Rate, AtLeast(0.97), on_both(DeadLetter)),
        row("RabbitMQ: dead-letter, CPU", Cpu, AtMost(1.1), on_both(DeadLetter)),
        row(
            "A handler that waits 5 ms, 256 at once (stand-in; quorum)",
            Rate,
            AtLeast(0.97),
            waiting(),
        ),
        row("A handler that waits 5 ms, CPU", Cpu, AtMost(1.1), waiting()),
        row("RabbitMQ, 1 ms away (consume; publish; dead-letter)", Rate, AtLeast(0.97), far.into()),
        row("RabbitMQ: median latency (quorum; classic)", Median, AtMost(1.1), on_both(latency)),
        row(
            "RabbitMQ: 99th percentile latency (quorum; classic)",
            P99,
            AtMost(1.1),
            on_both(latency),
        ),
        row(
            "RabbitMQ: drain of 100 consumers at prefetch 1,000, with 1 s of work left",
            Figure::Drain,
            AtMost(1.1),
            vec![Comparison { ours: drain, baselines: Vec::new() }],
        ),
        row(
            "Growth: ten times the messages; keys; consumers; pending delays",
            Cpu,
            AtMost(1.2),
            vec![
                more_messages(),
                growth(keys(1000), keys(100)),
                growth(consumers(100), consumers(10)),
                growth(delays(10_000), delays(1000)),
            ],
        ),
        row(
            "Growth: memory for ten times the messages",
            Memory,
            AtMost(1.1),
            vec![more_messages()],
        ),
    ]
}
