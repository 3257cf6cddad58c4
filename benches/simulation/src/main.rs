//! Seeds a second of the simulation, for the workers of the `mistakes` example.

#[path = "../../../examples/mistakes/addresses.rs"]
mod addresses;
#[path = "../../../examples/mistakes/payments.rs"]
mod payments;
#[path = "../../../examples/mistakes/shipping.rs"]
mod shipping;

use std::time::Instant;

use tower_rabbitmq::{BoxError, simulation::Simulation};

const SEEDS: u32 = 10_000;

fn main() -> Result<(), BoxError> {
    println!("| Worker | Seeds a second | Its mistake is found at | and shrunk after |");
    println!("|---|---|---|---|");
    measure("payments", payments::mistaken(), payments::corrected())?;
    measure("shipping", shipping::mistaken(), shipping::corrected())?;
    measure("addresses", addresses::mistaken(), addresses::corrected())
}

fn measure<T: Send + 'static>(
    name: &str,
    mistaken: Simulation<T>,
    corrected: Simulation<T>,
) -> Result<(), BoxError> {
    let began = Instant::now();
    let seed = mistaken.try_run().err().ok_or("the mistake was not found")?.seed();
    let millis = began.elapsed().as_millis();

    let began = Instant::now();
    corrected.seeds(0..SEEDS.into()).try_run()?;
    let rate = f64::from(SEEDS) / began.elapsed().as_secs_f64();
    println!("| {name} | {rate:.0} | seed {seed} | {millis} ms |");
    Ok(())
}
