//! tower-rabbitmq beside its peers, in one run. `docs/performance.md` has the method.

mod chart;
mod cores;
mod job;
mod jobs;
mod measure;
mod meter;
mod plan;
mod results;
mod slow_link;
mod stand_in;
mod verdict;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use tower_rabbitmq::BoxError;

use self::{
    job::{Client, Job, Work},
    measure::measure,
    plan::{Figure, Row},
    results::Results,
    verdict::Verdict,
};

#[derive(Parser)]
struct Args {
    /// Fail if a target is missed; an undecided one does not count
    #[arg(long)]
    check: bool,
    /// Six are the fewest that give an interval
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// Only the rows whose work contains this; may be repeated
    #[arg(long)]
    only: Vec<String>,
    /// Divide the messages of each job by this, for a slow profiler
    #[arg(long, default_value_t = 1)]
    shrink: usize,
    /// Write the chart to this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    job: Option<String>,
    /// A command, such as `perf record`, to run our own jobs under
    #[arg(last = true)]
    profiler: Vec<String>,
}

impl Args {
    fn wants(&self, work: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| work.contains(part))
    }
}

fn main() -> Result<ExitCode, BoxError> {
    let args = Args::parse();
    if let Some(job) = &args.job {
        jobs::run(serde_json::from_str(job)?, measure::broker_url()?.leak())?;
        return Ok(ExitCode::SUCCESS);
    }
    if args.check && args.rounds < 6 {
        return Err("--check needs six rounds or more, or every target is undecided".into());
    }

    let rows: Vec<_> = plan::rows().into_iter().filter(|row| args.wants(row.work)).collect();
    if rows.is_empty() && !args.wants("layers") {
        return Err("--only matches no row".into());
    }
    let results = tokio::runtime::Runtime::new()?.block_on(run_rounds(&args, &rows))?;
    let (table, worst) = results.table(&rows);
    println!("{table}");
    let mut has_missed = worst == Verdict::Missed;
    if args.wants("layers") {
        let layers = std::env::current_exe()?.with_file_name("layers");
        has_missed |= !std::process::Command::new(layers).status()?.success();
    }
    if let Some(path) = args.chart {
        std::fs::write(path, chart::svg(&results, &rows))?;
    }
    Ok(ExitCode::from(u8::from(args.check && has_missed)))
}

async fn run_rounds(args: &Args, rows: &[Row]) -> Result<Results, BoxError> {
    let mut results = Results::default();
    let mut full_loads = Results::default();
    let mut jobs = distinct_jobs(rows);
    for round in 1..=args.rounds {
        for &job in &jobs {
            let profiler = if job.client == Client::Ours { &*args.profiler } else { &[] };
            let loaded = with_load(job, &mut full_loads).await?;
            let figures =
                measure(Job { messages: loaded.messages / args.shrink, ..loaded }, profiler).await;
            results.add(job, figures.map_err(|error| format!("{job:?}: {error}"))?);
        }
        // No client is always first.
        jobs.reverse();
        eprintln!("round {round} of {} done", args.rounds);
    }
    Ok(results)
}

fn distinct_jobs(rows: &[Row]) -> Vec<Job> {
    let mut jobs = Vec::new();
    for comparison in rows.iter().flat_map(|row| &row.comparisons) {
        for job in [&[comparison.ours], &*comparison.baselines].concat() {
            if !jobs.contains(&job) {
                jobs.push(job);
            }
        }
    }
    jobs
}

/// A latency run has a second and a half of a tenth of what we consume at full load.
async fn with_load(job: Job, full_loads: &mut Results) -> Result<Job, BoxError> {
    let Work::Latency { .. } = job.work else { return Ok(job) };
    let full_load = Job { work: Work::Consume, client: Client::Ours, ..job };
    if full_loads.median(full_load, Figure::Rate).is_none() {
        full_loads.add(full_load, measure(full_load, &[]).await?);
    }
    let rate = full_loads.median(full_load, Figure::Rate).ok_or("the full load is not known")?;
    let per_second = rate as usize / 10;
    Ok(Job { work: Work::Latency { per_second }, messages: per_second * 3 / 2, ..job })
}
