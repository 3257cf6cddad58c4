//! One measured run. Each is a process of its own, so that its CPU and memory are its alone.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use serde::{Deserialize, Serialize};

pub const QUEUE: &str = "bench";
pub const DEAD_LETTERS: &str = "bench.dlq";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub work: Work,
    pub peer: Peer,
    pub quorum: bool,
    pub body_size: usize,
    pub messages: usize,
    pub prefetch: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    Ack,
    /// The first delivery is never settled.
    AckBehindStuck,
    DeadLetter,
    RetryOnce,
    Publish,
    Latency {
        per_second: usize,
    },
    Drain {
        consumers: usize,
    },
    Replay,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Peer {
    Ours,
    /// Handle, await the ack or the confirm, take the next.
    LapinLoop,
    /// Coalesced acks; for publishing, 1,000 outstanding.
    LapinTuned,
    /// A task and an ack for each message, so forwards go side by side.
    LapinTasks,
    LapinNoAck,
    Amqprs,
    Apalis,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub per_second: f64,
    pub cpu_micros: f64,
    pub peak_megabytes: f64,
    pub median_micros: f64,
    pub p99_micros: f64,
    pub drain_ratio: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub id: usize,
    pub sent_micros: u64,
    pub note: String,
}

impl Order {
    pub fn new(id: usize, body_size: usize) -> Self {
        Self { id, sent_micros: now_micros(), note: "x".repeat(body_size - 55) }
    }
}

fn now_micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64
}

fn cpu_micros() -> i64 {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    (usage.user_time() + usage.system_time()).num_microseconds()
}

/// Counts from the first message to the last, then reports and ends the process.
pub struct Meter {
    pub job: Job,
    count: AtomicUsize,
    start: OnceLock<(Instant, i64)>,
    latencies: std::sync::Mutex<Vec<u64>>,
}

impl Meter {
    pub fn new(job: Job) -> Self {
        Self {
            job,
            count: AtomicUsize::new(0),
            start: OnceLock::new(),
            latencies: Default::default(),
        }
    }

    pub fn begin(&self) -> (Instant, i64) {
        *self.start.get_or_init(|| (Instant::now(), cpu_micros()))
    }

    /// Every peer's handler.
    pub fn handle(&self, order: Order) {
        if let Work::Latency { .. } = self.job.work {
            self.latencies.lock().unwrap().push(now_micros() - order.sent_micros);
        }
        std::hint::black_box(order);
        self.tick();
    }

    pub fn tick(&self) {
        let (start, cpu_at_start) = self.begin();
        let runs = self.job.messages * if self.job.work == Work::RetryOnce { 2 } else { 1 };
        if self.count.fetch_add(1, Relaxed) + 1 < runs {
            return;
        }
        let (messages, mut latencies) = (self.job.messages as f64, self.latencies.lock().unwrap());
        latencies.sort_unstable();
        let percentile = |percent: usize| {
            latencies.get(latencies.len() * percent / 100).map_or(0.0, |&micros| micros as f64)
        };
        finish(Figures {
            per_second: messages / start.elapsed().as_secs_f64(),
            cpu_micros: (cpu_micros() - cpu_at_start) as f64 / messages,
            median_micros: percentile(50),
            p99_micros: percentile(99),
            ..Figures::default()
        })
    }
}

pub fn finish(figures: Figures) -> ! {
    // Not `ru_maxrss`, which starts at the parent's size.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok()
    });
    let figures = Figures { peak_megabytes: peak.unwrap_or_default() / 1024.0, ..figures };
    println!("{}", serde_json::to_string(&figures).unwrap());
    std::process::exit(0)
}
