//! Three workers with real mistakes, which the simulation finds, and their corrected twins.
//!
//! `cargo run --release --features simulation --example mistakes` needs no broker.
//! Each twin gets 10,000 seeds, or as many
//! as an argument says.

mod addresses;
mod payments;
mod shipping;

use tower_rabbitmq::{BoxError, simulation::Simulation};

fn main() -> Result<(), BoxError> {
    let seeds = match std::env::args().nth(1) {
        Some(text) => {
            text.parse().ok().filter(|&seeds| seeds > 0).ok_or("usage: mistakes [SEEDS]")?
        }
        None => 10_000,
    };
    show("It charges a card twice", payments::mistaken(), payments::corrected(), seeds)?;
    show("It publishes before it saves", shipping::mistaken(), shipping::corrected(), seeds)?;
    show("It depends on order", addresses::mistaken(), addresses::corrected(), seeds)
}

fn show<T: Send + 'static>(
    title: &str,
    mistaken: Simulation<T>,
    corrected: Simulation<T>,
    seeds: u64,
) -> Result<(), BoxError> {
    let failure = mistaken.seeds(0..200).try_run().err().ok_or("the mistake was not found")?;
    println!("# {title}\n\n{failure}\n");
    corrected.seeds(0..seeds).try_run()?;
    println!("The corrected worker passes {seeds} seeds.\n");
    Ok(())
}
