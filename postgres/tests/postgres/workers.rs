//! `Worker::database`.

use tower_rabbitmq_postgres::WorkerExt;

use crate::*;

on_rabbitmq!(
    a_worker_runs_each_id_once_and_relays_what_its_drain_records,
    a_worker_whose_tables_are_missing_says_to_migrate,
    an_ordered_worker_gives_each_attempt_a_transaction_of_its_own,
    a_worker_goes_on_relaying_when_the_one_that_did_has_ended,
);

async fn announce(transaction: Transaction, body: String) -> Result<(), sqlx::Error> {
    outbox::record(&mut *transaction.connection().await?, Outgoing::to_queue("events", body)).await
}

async fn a_worker_runs_each_id_once_and_relays_what_its_drain_records(world: &World) {
    let pool = database(world).await;
    let broker = world.with(Topology::new().queue("q").queue("events")).await;
    let during_the_drain =
        handler(async |message: Message, transaction: Transaction, body: String| {
            if body == "last" {
                message.source().shutdown().root().trigger();
                message.source().shutdown().draining().await;
            }
            announce(transaction, body).await
        });
    world.send(["first", "first", "last"].map(|body| Outgoing::to_queue("q", body).id(body))).await;
    Worker::new("q", during_the_drain).concurrency(1).database(&pool).run(&broker).await.unwrap();

    assert_eq!((rows(&pool, "true").await, rows(&pool, "published_at IS NULL").await), (2, 0));
    assert!(world.take("events", 2).await.iter().map(text).eq(["first", "last"]));
}

async fn a_worker_whose_tables_are_missing_says_to_migrate(world: &World) {
    let ((pool, _), broker) = (empty_database(world).await, world.connect(Shutdown::new()).await);
    let error = Worker::new("q", handler(announce)).database(&pool).run(&broker).await.unwrap_err();
    assert!(format!("{error:?}").contains("migrate"), "{error:?}");
}

async fn an_ordered_worker_gives_each_attempt_a_transaction_of_its_own(world: &World) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("events")).await);
    let fails_once = handler(async |message: Message, transaction: Transaction, body: String| {
        let event = Outgoing::to_queue("events", body).ordered_by("key");
        outbox::record(&mut *transaction.connection().await?, event).await?;
        if message.envelope().attempt() == 1 { Err(BoxError::from("not yet")) } else { Ok(()) }
    });
    let worker = Worker::new("q", fails_once).order_by(|_| String::new()).database(&pool);
    let running = tokio::spawn(worker.retry(RetryPolicy::fixed(2, ms(1))).run(&broker));
    eventually("it has its queue", async || world.status("q").await.is_some()).await;
    world.send_numbers("q", 20).await;

    let arrived = world.take("events", 20).await;
    assert!(arrived.iter().map(text).eq((0..20).map(|number| number.to_string())));
    broker.shutdown().trigger();
    running.await.unwrap().unwrap();
    assert_eq!(rows(&pool, "true").await, 20);
}

async fn a_worker_goes_on_relaying_when_the_one_that_did_has_ended(world: &World) {
    let pool = database(world).await;
    let broker = world.with(Topology::new().queue("a").queue("b").queue("events")).await;
    let worker = |queue| Worker::new(queue, handler(announce)).database(&pool);
    let supervisor =
        Supervisor::new(&broker).worker(worker("a")).worker(worker("b")).worker(worker("c"));
    let (handle, running) = (supervisor.handle(), tokio::spawn(supervisor.run()));
    for ending in ["a", "c"] {
        handle.remove(ending).await.unwrap();
        world.send([Outgoing::to_queue("b", ending)]).await;
        assert_eq!(text(&world.take_one("events").await), ending);
    }
    broker.shutdown().trigger();
    running.await.unwrap().unwrap();
}
