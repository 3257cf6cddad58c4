//! A job's own account of its time, CPU and memory.

use std::{
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use serde::{Deserialize, Serialize};

use crate::job::{Job, Order, Work, now_micros};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub per_second: f64,
    pub cpu_micros: f64,
    pub peak_megabytes: f64,
    pub median_micros: f64,
    pub p99_micros: f64,
    pub drain_seconds: f64,
}

/// Counts from the first message to the last, and then reports.
pub struct Meter {
    pub job: Job,
    count: AtomicUsize,
    start: OnceLock<(Instant, i64)>,
    latencies: Mutex<Vec<u64>>,
}

impl Meter {
    pub fn new(job: Job) -> Self {
        Self { job, count: 0.into(), start: OnceLock::new(), latencies: Mutex::default() }
    }

    pub fn begin(&self) -> (Instant, i64) {
        *self.start.get_or_init(|| (Instant::now(), cpu_micros()))
    }

    /// Every client's handler.
    pub fn handle(&self, order: Order) {
        if let Work::Latency { .. } = self.job.work {
            self.latencies.lock().unwrap().push(now_micros() - order.sent_micros);
        }
        std::hint::black_box(order);
        self.tick();
    }

    pub fn tick(&self) {
        let (start, cpu_at_start) = self.begin();
        if self.count.fetch_add(1, Relaxed) + 1 != self.job.messages {
            return;
        }
        let messages = self.job.messages as f64;
        let per_second = messages / start.elapsed().as_secs_f64();
        let cpu_micros = (cpu_micros() - cpu_at_start) as f64 / messages;
        let mut latencies = self.latencies.lock().unwrap();
        latencies.sort_unstable();
        let percentile = |percent: usize| {
            latencies.get(latencies.len() * percent / 100).map_or(0.0, |&micros| micros as f64)
        };
        report(Figures {
            per_second,
            cpu_micros,
            median_micros: percentile(50),
            p99_micros: percentile(99),
            ..Figures::default()
        });
    }
}

fn cpu_micros() -> i64 {
    let usage = getrusage(UsageWho::RUSAGE_SELF).expect("a process can read its own usage");
    (usage.user_time() + usage.system_time()).num_microseconds()
}

/// The process goes on, to send its last acks, until its input is closed.
pub fn report(figures: Figures) {
    // Not `ru_maxrss`, which starts at the parent's size.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok()
    });
    let figures = Figures { peak_megabytes: peak.unwrap_or_default() / 1024.0, ..figures };
    println!("{}", serde_json::to_string(&figures).expect("figures are JSON"));
}
