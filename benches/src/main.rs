//! tower-rabbitmq beside its peers, in one run. `docs/performance.md` has the method.

mod job;
mod jobs;
mod measure;
mod plan;
mod results;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;
use tower_rabbitmq::BoxError;

use self::{
    job::{Job, Work},
    plan::{Figure, Target},
    results::Results,
};

#[derive(Parser)]
struct Args {
    /// Fail if a target is missed
    #[arg(long)]
    check: bool,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Only the rows whose work contains this; may be repeated
    #[arg(long)]
    only: Vec<String>,
    /// Write the chart to this SVG file
    #[arg(long)]
    chart: Option<PathBuf>,
    #[arg(long, hide = true)]
    job: Option<String>,
}

#[tokio::main]
async fn main() -> Result<ExitCode, BoxError> {
    let (args, url) = (
        Args::parse(),
        &*std::env::var("TEST_AMQP_URL").map_err(|_| "start this with benches/run")?.leak(),
    );
    if let Some(job) = args.job {
        return jobs::run(serde_json::from_str(&job)?, url).await.map(|()| ExitCode::SUCCESS);
    }

    let is_wanted =
        |work: &str| args.only.is_empty() || args.only.iter().any(|part| work.contains(part));
    let targets: Vec<_> =
        plan::targets().into_iter().filter(|target| is_wanted(&target.work)).collect();
    let mut results = Results::default();
    for round in 0..args.rounds {
        let mut jobs = distinct_jobs(&targets);
        // No peer is always first.
        if round % 2 == 1 {
            jobs.reverse();
        }
        // A million messages take a minute, and peak memory hardly varies.
        for job in jobs.into_iter().filter(|job| round == 0 || job.messages < 1_000_000) {
            let result = measure::measure(with_load(job, &mut results, url).await?, url).await;
            results.add(job, result.map_err(|error| error.to_string()));
        }
        eprintln!("round {} of {} done", round + 1, args.rounds);
    }

    let (table, mut all_met) = results.table(&targets);
    println!("{table}");
    if is_wanted("layers") {
        all_met &= std::process::Command::new(std::env::current_exe()?.with_file_name("layers"))
            .status()?
            .success();
    }
    if let Some(path) = args.chart {
        std::fs::write(path, results.chart(&targets))?;
    }
    Ok(ExitCode::from(u8::from(args.check && !all_met)))
}

fn distinct_jobs(targets: &[Target]) -> Vec<Job> {
    let mut jobs = Vec::new();
    for job in targets.iter().flat_map(|target| [Some(target.ours), target.baseline]).flatten() {
        if !jobs.contains(&job) {
            jobs.push(job);
        }
    }
    jobs
}

/// A latency run has a second and a half of a tenth of what we consume at full load.
async fn with_load(job: Job, results: &mut Results, url: &str) -> Result<Job, BoxError> {
    let Work::Latency { .. } = job.work else { return Ok(job) };
    let full_load = Job { work: Work::Ack, peer: job::Peer::Ours, ..job };
    if results.first(full_load, Figure::Rate).is_none() {
        results.add(full_load, Ok(measure::measure(full_load, url).await?));
    }
    let per_second =
        results.first(full_load, Figure::Rate).ok_or("the full load is not known")? as usize / 10;
    Ok(Job { work: Work::Latency { per_second }, messages: per_second * 3 / 2, ..job })
}
