use std::{collections::BTreeSet, io};

use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tower::ServiceBuilder;
use tower_rabbitmq::*;

use crate::support::*;

on_both!(
    a_batch_runs_on_size_and_on_the_drain_and_is_acked_only_after,
    a_batch_runs_on_time,
    one_bad_item_fails_alone,
    a_batch_that_prefetch_cannot_fill_runs_at_the_prefetch,
    a_batch_fills_from_the_whole_groups_prefetch,
    under_a_timeout_one_member_that_hangs_fails_alone,
    a_wait_and_a_run_that_together_outlast_a_timeout_fail_nothing,
    a_batchs_own_timeout_acks_the_rest_on_the_same_delivery,
    an_outage_takes_one_call_and_under_a_breaker_no_attempt,
);

type Batches = mpsc::UnboundedReceiver<(Vec<u32>, oneshot::Sender<()>)>;

fn recording(size: usize, wait: std::time::Duration) -> (impl Stack + Clone, Batches) {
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
        async |done: State<mpsc::UnboundedSender<u32>>, items: Vec<Json<u32>>| {
            assert!(items.iter().all(|item| item.0 != 3), "three");
            if items.iter().any(|item| item.0 == 7) {
                return Err("seven");
            }
            Ok(items
                .into_iter()
                .map(|Json(number)| {
                    if number == 9 {
                        Err(fatal("nine"))
                    } else {
                        done.0.send(number).map_err(fatal)
                    }
                })
                .collect::<Vec<_>>())
        };
    let consumer =
        consume(&broker, batch::batch_with_state(done, save).max_size(16).max_wait(secs(3600)));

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

async fn a_batch_fills_from_the_whole_groups_prefetch(world: &World) {
    let (broker, (service, mut batches)) =
        (world.with_queue(&once()).await, recording(6, secs(30 * 24 * 3600)));
    world.send_numbers("q", 6).await;
    let group =
        tokio::spawn(run_group(&broker, Consumer::new(&broker, "q").prefetch(3), 2, service));
    assert_eq!(batches.recv().await.unwrap().0.len(), 6);
    broker.close().await.unwrap();
    group.await.unwrap().unwrap();
}

/// Writes its batch after `takes`, unless 13 is in it: then it never returns.
async fn write(written: mpsc::UnboundedSender<u32>, takes: u64, items: Vec<Json<u32>>) {
    if items.contains(&Json(13)) {
        std::future::pending::<()>().await;
    }
    tokio::time::sleep(ms(takes)).await;
    items.into_iter().for_each(|Json(number)| written.send(number).unwrap());
}

async fn sorted(
    world: &World,
    mut written: mpsc::UnboundedReceiver<u32>,
    count: usize,
) -> Vec<u32> {
    let mut all = Vec::new();
    while BTreeSet::from_iter(&all).len() < count {
        written.recv_many(&mut all, usize::MAX).await;
    }
    all.sort();
    // On the real clock, a timeout can strike between a write and its answer.
    if !world.is_paused() {
        all.dedup();
    }
    all
}

async fn under_a_timeout_one_member_that_hangs_fails_alone(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 50).await;
    let (sender, written) = mpsc::unbounded_channel();
    let service = batch(move |items| write(sender.clone(), 0, items)).max_size(50);
    let consumer = consume(&broker, ServiceBuilder::new().timeout(secs(1)).service(service));

    assert_eq!(sorted(world, written, 49).await, Vec::from_iter((0..50).filter(|&it| it != 13)));
    assert_eq!(text(&world.take_one("q.dlq").await), "13");
    consumer.stop().await;
}

async fn a_wait_and_a_run_that_together_outlast_a_timeout_fail_nothing(world: &World) {
    let broker = world.with_queue(&once()).await;
    let (sender, written) = mpsc::unbounded_channel();
    let service = batch(move |items| write(sender.clone(), 600, items)).max_wait(ms(600));
    let consumer = consume(&broker, ServiceBuilder::new().timeout(secs(1)).service(service));

    let mut pace = tokio::time::interval(ms(100));
    for number in 100..130 {
        pace.tick().await;
        world.send([Outgoing::to_queue("q", Json(number))]).await;
    }
    assert_eq!(sorted(world, written, 30).await, Vec::from_iter(100..130));
    consumer.stop().await;
    assert_eq!((world.depth("q.dlq").await, world.resting_depth("q").await), (0, 0));
}

async fn a_batchs_own_timeout_acks_the_rest_on_the_same_delivery(world: &World) {
    let queue = world.unique("q");
    let broker = world.with(Topology::new().queue(&queue)).await;
    world.send_numbers(&queue, 50).await;
    let (sender, written) = mpsc::unbounded_channel();
    let service = batch(move |items| write(sender.clone(), 0, items)).max_size(50).timeout(ms(200));
    let consumer = start(&broker, Consumer::new(&broker, &queue), service);

    assert_eq!(sorted(world, written, 49).await, Vec::from_iter((0..50).filter(|&it| it != 13)));
    let dead = world.take_one(&format!("{queue}.dlq")).await;
    assert_eq!(
        (text(&dead), dead.envelope().error()),
        ("13", Some("exhausted 1 attempt: request timed out"))
    );
    consumer.stop().await;
    assert_eq!(metric("acemq_consume_total", &[&queue, "in_progress"]), 0.0);
}

async fn an_outage_takes_one_call_and_under_a_breaker_no_attempt(world: &World) {
    let broker = world.with_queue(&once()).await;
    world.send_numbers("q", 100).await;
    let (sender, mut sizes) = mpsc::unbounded_channel();
    let is_outage = |outcome: &Outcome| outcome.find_error::<io::Error>().is_some();
    let away = batch(move |items: Vec<Bytes>| {
        sender.send(items.len()).unwrap();
        async { Err::<(), _>(io::Error::other("the database is away")) }
    });
    let stack = ServiceBuilder::new()
        .layer(CircuitBreakerLayer::new(is_outage).open_for(secs(3600)))
        .service(away.max_wait(secs(3600)).outage_if(is_outage));
    let consumer = consume(&broker, stack);

    let health = Health::new(&broker);
    eventually("it opens", async || health.report().await.detail().contains("breaker is open"))
        .await;
    consumer.stop().await;
    assert_eq!((sizes.recv().await, sizes.len()), (Some(100), 0));
    assert_eq!((world.resting_depth("q").await, world.depth("q.dlq").await), (100, 0));
}
