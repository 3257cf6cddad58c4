//! Reads a RabbitMQ stream with the stacks that consume queues. The [reference](crate::reference::streams)
//! says what is promised.
//!
//! ```
//! use tower_rabbitmq::{Error, Json, Report, prelude::*, stream::{Offset, Reader, Start}};
//!
//! async fn show(Offset(offset): Offset, Json(price): Json<f64>) {
//!     println!("{offset}: {price}");
//! }
//!
//! async fn run(broker: Broker) -> Result<Report, Error> {
//!     broker.declare(Topology::new().queue(Queue::stream("prices").max_bytes(1 << 30))).await?;
//!     let reader = Reader::new(&broker, "prices", Start::First);
//!     Supervisor::new(&broker).reader(reader, handler(show)).run().await
//! }
//! ```

pub use crate::consumer::stream::{
    Checkpoint, CheckpointStore, Claim, Commit, Lease, MemoryCheckpoints, Offset, OnFailure,
    Reader, Saved, Start, Stopped, TransactionLayer, Transactional,
};
