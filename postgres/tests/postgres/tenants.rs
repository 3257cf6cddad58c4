//! Virtual hosts, and releases, that share the tables.

use tower::Layer;
use tower_rabbitmq::{body::*, reply::*, stream::*};
use tower_rabbitmq_postgres::PgCheckpoints;

use crate::*;

on_rabbitmq!(
    each_virtual_host_and_type_has_its_own_ids_and_rows,
    a_row_that_names_no_virtual_host_is_refused_or_waits_while_several_have_relays,
    an_earlier_release_and_this_one_see_what_the_other_has_done,
    each_virtual_host_has_its_own_checkpoint_and_the_first_takes_over_an_earlier_one,
    an_event_that_is_twice_in_a_stream_is_booked_once,
    a_request_that_is_sent_again_gets_its_first_answer,
    a_row_that_is_recorded_behind_encryption_is_encrypted,
);

async fn announce(transaction: Transaction, body: String) -> Result<(), BoxError> {
    Ok(outbox::record(&mut *transaction.connection().await?, Outgoing::to_queue("events", body))
        .await?)
}

fn announcing(pool: &PgPool) -> impl Stack + Clone + use<> {
    ServiceBuilder::new()
        .concurrency_limit(1)
        .layer(DedupLayer::new(PgStore::new(pool.clone())))
        .service(handler(announce))
}

async fn work_off(broker: &Broker, stack: impl Stack) {
    Consumer::new(broker, "q").stop_when_empty().run(stack).await.unwrap();
}

async fn each_virtual_host_and_type_has_its_own_ids_and_rows(first: &World) {
    let pool = database(first).await;
    let both = async |second: &World| {
        let mut brokers = Vec::new();
        for world in [first, second] {
            let broker = world.with(Topology::new().queue("q").queue("events")).await;
            let payment = |kind| Outgoing::to_queue("q", &*world.name).id(7).message_type(kind);
            world.send(["charge", "refund", "charge", "refund"].map(payment)).await;
            work_off(&broker, announcing(&pool)).await;
            brokers.push(broker);
        }
        assert_eq!(count(&pool, "tower_rabbitmq_outbox").await, 4);
        for (world, broker) in [first, second].into_iter().zip(brokers) {
            tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
            assert!(world.take("events", 2).await.iter().all(|event| text(event) == world.name));
        }
    };
    World::rabbitmq().await.run(both).await;
}

async fn a_row_that_names_no_virtual_host_is_refused_or_waits_while_several_have_relays(
    world: &World,
) {
    let (pool, broker) = (database(world).await, world.with(Topology::new().queue("events")).await);
    execute(&pool, "INSERT INTO tower_rabbitmq_relays VALUES ('another')").await;
    record(&pool, [Outgoing::to_queue("events", "for whom?")]).await;
    let mut transaction = pool.begin().await.unwrap();
    let ours = Outgoing::to_queue("events", "ours");
    outbox::record_for(&broker, &mut transaction, ours).await.unwrap();
    transaction.commit().await.unwrap();
    tokio::spawn(outbox::Relay::new(pool.clone(), &broker).run());
    assert_eq!(text(&world.take_one("events").await), "ours");
    let mut transaction = pool.begin().await.unwrap();
    let refused = outbox::record(&mut transaction, Outgoing::to_queue("events", "for whom?")).await;
    assert!(refused.unwrap_err().to_string().contains("record_for"));
    transaction.commit().await.unwrap();
    assert_eq!(count(&pool, "tower_rabbitmq_outbox").await, 2);

    execute(&pool, "DELETE FROM tower_rabbitmq_relays WHERE virtual_host = 'another'").await;
    assert_eq!(text(&world.take_one("events").await), "for whom?");
}

async fn an_earlier_release_and_this_one_see_what_the_other_has_done(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let mut old = pool.acquire().await.unwrap();
    sqlx::raw_sql(include_str!("../fixtures/v2-statements.sql")).execute(&mut *old).await.unwrap();
    let mut old_claim = async |id: &str| {
        let claiming = sqlx::raw_sql(AssertSqlSafe(format!("EXECUTE old_claim('test', '{id}')")));
        let row = claiming.fetch_one(&mut *old).await.unwrap();
        let (claim, is_handled): (Option<String>, bool) = sqlx::FromRow::from_row(&row).unwrap();
        (claim.is_some(), is_handled)
    };
    let stack = effectful(PgStore::new(pool.clone()), service);

    let (delivery, call) = (deliver(&stack, "new"), calls.next().await);
    let acking = async {
        faults::wait_until_one_waits_for_a_lock(&pool).await;
        call.ack();
    };
    assert_eq!(tokio::join!(old_claim("new"), acking).0, (false, false));
    delivery.await.unwrap();
    assert_eq!(old_claim("new").await, (false, true));

    assert_eq!(old_claim("old").await, (true, false));
    assert_eq!(deliver(&stack, "old").await.unwrap(), Verdict::Defer);
    sqlx::raw_sql("EXECUTE old_record('test', 'old'); EXECUTE old_publish('events')")
        .execute(&mut *old)
        .await
        .unwrap();
    assert_eq!(deliver(&stack, "old").await.unwrap(), Verdict::Ack);
    calls.assert_none();

    tokio::spawn(
        outbox::Relay::new(pool.clone(), &world.with(Topology::new().queue("events")).await).run(),
    );
    assert_eq!(text(&world.take_one("events").await), "old");
}

async fn reader_of(world: &World, pool: &PgPool, stack: impl Stack) -> Running {
    let broker = world.connect(Shutdown::new()).await;
    let reader =
        Reader::new(&broker, "s", Start::First).checkpoint("r", PgCheckpoints::new(pool.clone()));
    Running { broker, task: tokio::spawn(reader.run(stack)) }
}

async fn each_virtual_host_has_its_own_checkpoint_and_the_first_takes_over_an_earlier_one(
    first: &World,
) {
    let pool = database(first).await;
    execute(
        &pool,
        "INSERT INTO tower_rabbitmq_checkpoints (stream, reader, next_offset) VALUES ('s', 'r', 2)",
    )
    .await;
    let both = async |second: &World| {
        for world in [first, second] {
            world.with(Topology::new().queue(Queue::stream("s"))).await;
            world.send_numbers("s", 5).await;
        }
        for (world, expected) in [(first, "2"), (second, "0"), (first, "3"), (second, "1")] {
            let (service, mut calls) = scripted();
            let running = reader_of(world, &pool, service).await;
            let call = calls.next().await;
            running.broker.shutdown().trigger();
            assert_eq!(text(&call.ack()), expected);
            running.stop().await;
        }
    };
    World::rabbitmq().await.run(both).await;
}

async fn an_event_that_is_twice_in_a_stream_is_booked_once(world: &World) {
    let pool = database(world).await;
    world.with(Topology::new().queue(Queue::stream("s"))).await;
    let event = |body| Outgoing::to_queue("s", body).id(7);
    world.send([event("paid"), event("paid"), event("shipped")]).await;
    let book = handler(async |transaction: Transaction, body: Bytes| {
        let insert = sqlx::query("INSERT INTO effects VALUES ($1)").bind(&body[..]);
        insert.execute(&mut *transaction.connection().await?).await.map(drop)
    });
    let running = reader_of(world, &pool, TransactionLayer::new().layer(book)).await;

    // A reader that an operator has rewound books it all again.
    for round in 1..=2 {
        eventually("all is read", async || {
            count(&pool, "effects WHERE id = 'shipped'").await == round
        })
        .await;
        assert_eq!(count(&pool, "effects WHERE id = 'paid'").await, round);
        if round == 1 {
            execute(&pool, "DELETE FROM tower_rabbitmq_checkpoints").await;
        }
    }
    running.stop().await;
}

async fn a_request_that_is_sent_again_gets_its_first_answer(world: &World) {
    let (pool, (service, mut calls)) = (database(world).await, scripted());
    let broker = world.with_queue(&once()).await;
    let responder =
        consume(&broker, ReplyLayer::new().layer(effectful(PgStore::new(pool.clone()), service)));
    let request = Outgoing::to_queue("q", "reserve");
    let ask = async || {
        let requester = Requester::start(&broker).await.unwrap().timeout(secs(20));
        requester.ask::<String>(request.clone()).await.unwrap()
    };
    let answer = async {
        calls.next().await.answer(Outcome::ack().and_publish(Outgoing::unaddressed("first")))
    };
    let (told, run) = tokio::join!(ask(), answer);
    run.settlement().await;
    assert_eq!([told, ask().await], ["first", "first"]);
    assert_eq!(count(&pool, "effects").await, 1);
    responder.stop().await;
}

async fn a_row_that_is_recorded_behind_encryption_is_encrypted(world: &World) {
    let (pool, broker) = (database(world).await, world.with_queue(&once()).await);
    let encryption = EncryptionLayer::new(format!("k={}", "ab".repeat(32)).parse().unwrap());
    encryption.layer(broker.publisher()).oneshot(Outgoing::to_queue("q", "s3cr3t")).await.unwrap();
    work_off(&broker, encryption.layer(announcing(&pool))).await;
    assert_eq!(count(&pool, "tower_rabbitmq_outbox WHERE position('s3cr3t' IN body) = 0").await, 1);
}
