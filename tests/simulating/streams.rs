//! Readers of a stream that share a checkpoint skip no offset.

use std::collections::BTreeSet;

use tower_rabbitmq::stream::{MemoryCheckpoints, Offset, Reader, Start};

use crate::*;

#[derive(Default)]
struct Index {
    checkpoints: MemoryCheckpoints,
    offsets: BTreeSet<u64>,
}

async fn add(State(index): State<Remote<Index>>, Offset(offset): Offset) {
    index.call(format!("add {offset}"), |index| index.offsets.insert(offset)).await;
}

#[test]
fn no_offset_is_skipped_under_any_fault() {
    Simulation::new(Topology::new().queue(Queue::stream(QUEUE)), Index::default)
        .messages(|| (1..=5).map(|number| Outgoing::to_queue(QUEUE, Json(number))))
        .process(|broker, index| {
            let store = index.with(|it| it.checkpoints.clone());
            let reader = Reader::new(&broker, QUEUE, Start::First).checkpoint("index", store);
            Supervisor::new(&broker).reader(reader.window(3), handler(add).with_state(index)).run()
        })
        .replicas(2)
        .check(|index, queues| assert_eq!(index.offsets.len(), queues.sent().len()))
        .seeds(0..100)
        .run();
}
