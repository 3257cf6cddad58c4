use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_batch_runs_on_size_and_on_the_drain_and_is_acked_only_after,
    a_batch_runs_on_time,
    one_bad_item_fails_alone,
    a_batch_that_prefetch_cannot_fill_runs_at_the_prefetch,
);

type Batches = mpsc::UnboundedReceiver<(Vec<u32>, oneshot::Sender<()>)>;

fn recording(size: usize, wait: std::time::Duration) -> (impl Stack, Batches) {
    let (sender, batches) = mpsc::unbounded_channel();
    let record = move |items: Vec<Json<u32>>| {
        let (finish, finished) = oneshot::channel();
        sender.send((items.iter().map(|item| item.0).collect(), finish)).unwrap();
        async { drop(finished.await) }
    };
    (batch(record).max_size(size).max_wait(wait), batches)
}

async fn a_batch_runs_on_size_and_on_the_drain_and_is_acked_only_after(world: &World) {
    let (broker, (service, mut batches)) =
        (world.with_queue(&once()).await, recording(4, secs(3600)));
    world.send_numbers("q", 7).await;
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(6), service);
    let (full, finish) = batches.recv().await.unwrap();
    world.wait_for_depth("q", 1).await;
    assert!(full.len() == 4 && batches.is_empty());

    drop(finish);
    world.wait_for_depth("q", 0).await;
    broker.shutdown().trigger();
    let rest = batches.recv().await.unwrap().0.len();
    consumer.stop().await;
    // The last may not have joined before the drain, and is then back on the queue.
    assert!(rest >= 2 && rest + world.resting_depth("q").await == 3);
}

async fn a_batch_runs_on_time(world: &World) {
    let (broker, (service, mut batches)) =
        (world.with_queue(&once()).await, recording(100, ms(300)));
    world.send_numbers("q", 1).await;
    let (start, consumer) = (Instant::now(), consume(&broker, service));
    assert_eq!(batches.recv().await.unwrap().0, [0]);
    assert!(!world.is_paused() || start.elapsed() == ms(300));
    consumer.stop().await;
}

async fn one_bad_item_fails_alone(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send([Outgoing::to_queue("q", "not JSON")]).await;
    world.send_numbers("q", 15).await;
    let (done, mut saved) = mpsc::unbounded_channel();
    let save =
        async |items: Vec<(State<mpsc::UnboundedSender<u32>>, Json<u32>)>| {
            assert!(items.iter().all(|(_, item)| item.0 != 3), "three");
            if items.iter().any(|(_, item)| item.0 == 7) {
                return Err("seven");
            }
            Ok(items
                .into_iter()
                .map(|(done, Json(number))| {
                    if number == 9 {
                        Err(fatal("nine"))
                    } else {
                        done.0.send(number).map_err(fatal)
                    }
                })
                .collect::<Vec<_>>())
        };
    let consumer = consume(&broker, batch(save).max_size(16).max_wait(secs(3600)).with_state(done));

    let mut dead: Vec<_> = world
        .take("q.dlq", 3)
        .await
        .iter()
        .map(|it| format!("{} {}", text(it), it.envelope().error().unwrap()))
        .collect();
    dead.sort();
    assert_eq!(
        dead,
        [
            "3 exhausted 1 attempt: panicked: three",
            "7 exhausted 1 attempt: seven",
            "9 the handler reported an unprocessable message: nine"
        ]
    );
    world.take_one("q.parked").await;
    consumer.stop().await;
    assert_eq!(
        (saved.recv_many(&mut Vec::new(), 100).await, world.resting_depth("q").await),
        (12, 0)
    );
}

async fn a_batch_that_prefetch_cannot_fill_runs_at_the_prefetch(world: &World) {
    let (broker, (service, mut batches)) =
        (world.with_queue(&once()).await, recording(100, secs(30 * 24 * 3600)));
    world.send_numbers("q", 3).await;
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(3), service);
    assert_eq!(batches.recv().await.unwrap().0.len(), 3);
    consumer.stop().await;
}
