//! What many queues cost. `docs/performance.md` has the method. Arguments choose rows by their names.

mod growth;
mod reconnect;
#[path = "../../src/slow_link.rs"]
mod slow_link;
#[path = "../../src/verdict.rs"]
#[allow(dead_code, reason = "the other benchmark uses the rest")]
mod verdict;

use tower_rabbitmq::BoxError;

use self::verdict::{Bound, Estimate};

/// The fewest that give an interval.
const ROUNDS: usize = 6;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let rabbitmq =
        std::env::var("TEST_AMQP_URL").map_err(|_| "run it under scripts/with-servers")?;
    println!("| Work | Ours | Against | Ratio | Target | |\n|---|---|---|---|---|---|");
    let reconnecting = async || reconnect::round(&rabbitmq).await;
    row("Reconnect of 50 work queues", "s", 0.2, reconnecting).await?;
    for (name, url) in [("memory", "memory://"), ("RabbitMQ", &rabbitmq)] {
        let cpu = async |queues| growth::cpu_millis_for_each(queues, url).await;
        let both = async || Ok((cpu(1500).await?, cpu(150).await?));
        row(&format!("CPU for each of 1,500 queues, on {name}"), "ms", 1.5, both).await?;
    }
    Ok(())
}

/// `round` gives our figure, and the one that it is compared with.
async fn row(
    name: &str,
    unit: &str,
    most: f64,
    round: impl AsyncFn() -> Result<(f64, f64), BoxError>,
) -> Result<(), BoxError> {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if !wanted.is_empty() && !wanted.iter().any(|part| name.contains(part)) {
        return Ok(());
    }
    // The first makes the queues.
    eprintln!("{name}: warmed up with {:.2?}", round().await?);
    let mut figures = Vec::new();
    for _ in 0..ROUNDS {
        figures.push(round().await?);
    }
    let estimate = |of: fn(&(f64, f64)) -> f64| {
        Estimate::of(figures.iter().map(of).collect()).ok_or("there was no round")
    };
    let (ours, against) = (estimate(|it| it.0)?.median, estimate(|it| it.1)?.median);
    let ratio = estimate(|(ours, against)| ours / against)?;
    let verdict = ratio.verdict(Bound::AtMost(most));
    println!(
        "| {name} | {ours:.2} {unit} | {against:.2} {unit} | {ratio} | ≤ {most:.2} | {verdict} |"
    );
    Ok(())
}
