//! The README's worker. It connects to the broker that `AMQP_URL` names.

use tower_rabbitmq::{BoxError, Json, prelude::*};

async fn place_order(Json(quantity): Json<i64>) -> Result<(), BoxError> {
    let quantity = u32::try_from(quantity).map_err(fatal)?; // This error is dead-lettered at once.
    tokio::fs::write("last-order", quantity.to_string()).await?; // Any other is retried.
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::var("AMQP_URL")?;
    let broker = Broker::connect(&url, &Shutdown::on_signal()?).await?;
    Worker::new("orders", handler(place_order)).run(&broker).await?;
    Ok(())
}
