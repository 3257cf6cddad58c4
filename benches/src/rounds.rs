//! A table whose rows each compare two figures, round by round. Arguments choose rows by their names.

use tower_rabbitmq::BoxError;

use crate::verdict::{Bound, Estimate};

pub const HEADING: &str = "| Work | Ours | Against | Ratio | Target | |\n|---|---|---|---|---|---|";

/// The fewest that give an interval are six, and nine let one at each end be left out. The variable `ROUNDS`
/// asks for more, which narrows it.
const ROUNDS: usize = 9;

/// `round` gives our figure, and the one that it is compared with.
pub async fn row(
    name: &str,
    unit: &str,
    target: Bound,
    round: impl AsyncFn() -> Result<(f64, f64), BoxError>,
) -> Result<(), BoxError> {
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    if !wanted.is_empty() && !wanted.iter().any(|part| name.contains(part)) {
        return Ok(());
    }
    // The first also makes what the others find there, such as queues.
    eprintln!("{name}: warmed up with {:.2?}", round().await?);
    let mut figures = Vec::new();
    for _ in 0..std::env::var("ROUNDS").map_or(Ok(ROUNDS), |it| it.parse())? {
        figures.push(round().await?);
    }
    let estimate = |of: fn(&(f64, f64)) -> f64| {
        Estimate::of(figures.iter().map(of).collect()).ok_or("there was no round")
    };
    let (ours, against) = (estimate(|it| it.0)?.median, estimate(|it| it.1)?.median);
    let ratio = estimate(|(ours, against)| ours / against)?;
    let verdict = ratio.verdict(target);
    println!(
        "| {name} | {ours:.2} {unit} | {against:.2} {unit} | {ratio} | {target} | {verdict} |"
    );
    Ok(())
}
