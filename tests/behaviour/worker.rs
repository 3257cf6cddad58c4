//! A worker is its queue, its topology and the usual stack.

use std::future::ready;

use tokio::{task::JoinHandle, time::Instant};
use tower::util::MapRequestLayer;
use tower_rabbitmq::{
    body::{BodyLayer, ClaimCheckLayer, FileStore},
    control::SupervisorHandle,
    memory::Access,
    reply::Requester,
    *,
};

use crate::{supervising::supervise, support::*};

on_both!(
    it_declares_binds_retries_and_sets_aside,
    it_takes_an_operators_queue_and_exchange_as_they_are,
    a_queue_that_it_was_given_arguments_for_must_match,
    a_queue_keeps_the_type_and_the_dead_letter_exchange_that_it_was_given,
    it_keeps_order_only_on_a_queue_with_a_single_active_consumer,
    what_would_leave_it_without_its_messages_is_refused,
    an_empty_key_makes_a_fanout_exchange,
    it_declares_nothing_if_its_consumer_may_not,
    replies_bodies_order_and_a_layer_work_together,
    its_batches_fill_with_no_concurrency_set,
    it_orders_and_routes_by_the_envelope_that_it_reads,
    it_joins_a_running_supervisor_with_its_queue_and_its_task,
    one_that_cannot_join_stops_nothing_else,
    it_does_not_join_without_one_of_its_partitions,
);

async fn launch(
    world: &World,
    worker: Worker<impl Stack + Clone>,
) -> (Broker, JoinHandle<Result<Report, Error>>) {
    let broker = world.connect(Shutdown::new()).await;
    let task = tokio::spawn(worker.run(&broker));
    broker.subscribed().await.unwrap();
    (broker, task)
}

async fn stop((broker, task): (Broker, JoinHandle<Result<Report, Error>>)) {
    broker.shutdown().trigger();
    assert!(task.await.unwrap().unwrap().finished());
}

async fn it_declares_binds_retries_and_sets_aside(world: &World) {
    let (service, mut calls) = scripted();
    let worker = Worker::new("q", service)
        .bind("shop", "order.*")
        .retry(RetryPolicy::fixed(2, ms(100)).rung_threshold(ms(100)))
        .dead_letter(DeadLetterLayer::new().redact(|reason| reason.replace("secret", "…")))
        .park(ParkLayer::new().max_body_size(10));
    let running = launch(world, worker).await;
    assert!(world.status("q.retry.100ms").await.is_some());
    world
        .send(
            ["short", "far too long"]
                .map(|body| Outgoing::to_exchange("shop", "order.placed", body)),
        )
        .await;
    for attempt in 1..=2 {
        assert_eq!(calls.next().await.fail("a secret").envelope().attempt(), attempt);
    }
    assert_eq!(world.take_one("q.dlq").await.envelope().error(), Some("exhausted 2 attempts: a …"));
    assert_eq!(text(&world.take_one("q.parked").await), "far too long");
    stop(running).await;
}

async fn it_takes_an_operators_queue_and_exchange_as_they_are(world: &World) {
    world.with(Topology::new().exchange(Exchange::direct("shop"))).await;
    let limited = Queue::quorum("limited").argument("x-delivery-limit", 3);
    for queue in [limited, Queue::classic("classic"), Queue::quorum("locked")] {
        world.with_foreign(queue.clone()).await;
        world.refuse_access(Access::Configure, "locked").await;
        let (service, mut calls) = scripted();
        let running =
            launch(world, Worker::new(queue.name(), service).bind("shop", queue.name())).await;
        world.send([Outgoing::to_exchange("shop", queue.name(), "body")]).await;
        calls.next().await.fail(fatal("no"));
        world.wait_for_depth(&format!("{}.dlq", queue.name()), 1).await;
        stop(running).await;
        if let Some(memory) = &world.memory {
            memory.refuse_access(Access::Configure, "locked", false);
        } else {
            world.permit_configuring(".*").await;
        }
    }
}

async fn a_queue_that_it_was_given_arguments_for_must_match(world: &World) {
    world.with_foreign(Queue::quorum("q")).await;
    let broker = world.connect(Shutdown::new()).await;
    let classic = Worker::new(Queue::classic("q"), handler(|| async {}));
    let supervisor = Supervisor::new(&broker).worker(Worker::new("other", handler(|| async {})));
    let refusal = supervisor.worker(classic).run().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Conflict, "{refusal}");
}

async fn a_queue_keeps_the_type_and_the_dead_letter_exchange_that_it_was_given(world: &World) {
    let own_route = Queue::quorum("own").argument("x-dead-letter-exchange", "amq.fanout");
    let limited = Queue::quorum("limited").argument("x-delivery-limit", 3);
    for queue in [own_route, limited, Queue::classic("classic")] {
        world.with_foreign(queue.clone()).await;
        let rejects = handler(|| async { Outcome::reject("no") });
        let running = launch(world, Worker::new(queue.clone(), rejects)).await;
        world.send_numbers(queue.name(), 1).await;
        world.wait_for_depth(&format!("{}.dlq", queue.name()), 1).await;
        stop(running).await;
    }
}

async fn it_keeps_order_only_on_a_queue_with_a_single_active_consumer(world: &World) {
    let ordered = |queue| Worker::new(queue, handler(|| async {})).order_by(|_| String::new());
    world.with_foreign(Queue::quorum("single").single_active_consumer()).await;
    stop(launch(world, ordered("single")).await).await;

    world.with(Topology::new().work_queue("shared", &once())).await;
    for declare in [true, false] {
        let broker = world.connect(Shutdown::new()).await;
        let worker = ordered("shared").consumer(move |it| it.declare(declare));
        let refusal = worker.run(&broker).await.unwrap_err().to_string();
        assert!(refusal.contains("no single active consumer"), "{refusal}");
    }
}

async fn what_would_leave_it_without_its_messages_is_refused(world: &World) {
    world.with(Topology::new().exchange(Exchange::direct("shop"))).await;
    let worker = || Worker::new("q", handler(|| async {}));
    for (workers, why) in [
        (vec![worker().bind("shop", "order.*")], "letter by letter"),
        (vec![worker().bind("shop", "paid").consumer(|it| it.declare(false))], "cannot bind"),
        (vec![worker(), worker()], "a queue each"),
    ] {
        let supervisor = Supervisor::new(&world.connect(Shutdown::new()).await);
        let refusal = workers.into_iter().fold(supervisor, Supervisor::worker).run().await;
        let refusal = refusal.unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
}

async fn an_empty_key_makes_a_fanout_exchange(world: &World) {
    let (service, mut calls) = scripted();
    let running =
        launch(world, Worker::new(Queue::temporary("cache"), service).bind("changes", "")).await;
    world.with(Topology::new().exchange(Exchange::fanout("changes"))).await;
    world.send([Outgoing::to_exchange("changes", "any", "body")]).await;
    calls.next().await.ack();
    stop(running).await;
}

async fn it_declares_nothing_if_its_consumer_may_not(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let worker = Worker::new("q", handler(|| async {})).consumer(|it| it.declare(false));
    assert_eq!(worker.run(&broker).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(world.status("q").await, None);
}

async fn replies_bodies_order_and_a_layer_work_together(world: &World) {
    let folder = tempfile::tempdir().unwrap();
    let store = FileStore::open(folder.path()).unwrap();
    let bodies = BodyLayer::new().claim_check(ClaimCheckLayer::new(store));
    let measure =
        handler(|Extension(extra): Extension<usize>, envelope: Envelope, body: Bytes| async move {
            if envelope.attempt() == 1 { Err("not yet") } else { Ok(Json(body.len() + extra)) }
        });
    let worker = Worker::new("q", measure)
        .layer(MapRequestLayer::new(|mut message: Message| {
            message.insert_extension(1_usize);
            message
        }))
        .retry(RetryPolicy::fixed(2, ms(1)))
        .order_by(|_| String::new())
        .bodies(bodies.clone())
        .replies();
    let running = launch(world, worker).await;

    let requester = Requester::start(world.observer().await).await.unwrap();
    let request = bodies.encode(Outgoing::to_queue("q", vec![0; 100_000])).await.unwrap();
    let reply: Message = requester.ask(request).await.unwrap();
    assert_eq!(text(&bodies.decode(reply).await.unwrap()), "100001");
    stop(running).await;
}

#[tokio::test(start_paused = true)]
async fn by_default_eight_run_at_once_and_no_failure_holds_up_another_message() {
    let world = World::memory();
    let memory = world.memory.clone().unwrap();
    let (service, mut calls) = scripted();
    let _running = launch(&world, Worker::new("q", service)).await;
    world.send_numbers("q", 200).await;
    let first = calls.take(8).await;
    assert_eq!(memory.unacked("q"), 64);
    tokio::time::timeout(secs(1), calls.next()).await.err().expect("a ninth runs");

    let began = Instant::now();
    first.into_iter().for_each(|call| drop(call.fail("no")));
    for (count, at) in [(192, 0), (200, 5), (200, 25), (200, 105), (200, 425)] {
        for _ in 0..count {
            calls.next().await.fail("no");
        }
        assert_eq!(began.elapsed().as_secs(), at);
    }
    memory.settled().await;
    assert_eq!(memory.messages("q.dlq").len(), 200);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_may_take_half_the_consumer_timeout_unless_it_is_told_otherwise() {
    let hanging = || Worker::new("q", handler(std::future::pending::<()>)).retry(once());
    for (worker, allowed) in [
        (hanging(), 900),
        (hanging().consumer(|it| it.consumer_timeout(secs(60))), 30),
        (hanging().timeout(secs(7)), 7),
    ] {
        let world = World::memory();
        let _running = launch(&world, worker).await;
        world.send_numbers("q", 1).await;
        let began = Instant::now();
        world.memory.as_ref().unwrap().settled().await;
        assert_eq!((began.elapsed().as_secs(), world.depth("q.dlq").await), (allowed, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn in_order_a_hanging_handler_is_dead_lettered_before_the_consumer_timeout() {
    let world = World::memory();
    let worker = Worker::new("q", handler(std::future::pending::<()>)).order_by(|_| String::new());
    let _running = launch(&world, worker).await;
    world.send_numbers("q", 1).await;
    world.wait_for_depth_within(secs(20 * 60), "q.dlq", 1).await;
}

async fn its_batches_fill_with_no_concurrency_set(world: &World) {
    let (sizes, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let note_size = batch(move |all: Vec<Message>| ready(sizes.send(all.len())));
    let running = launch(world, Worker::new("q", note_size.max_wait(secs(600)))).await;
    world.send_numbers("q", 200).await;
    assert_eq!([seen.recv().await, seen.recv().await], [Some(100); 2]);
    stop(running).await;
}

async fn it_orders_and_routes_by_the_envelope_that_it_reads(world: &World) {
    let (service, mut calls) = scripted();
    let worker = Worker::new("q", Router::new().by_type("charge", service))
        .order_by(|message| message.envelope().id().to_owned())
        .envelope(EnvelopeLayer::new().id_header("account").type_header("task"));
    let running = launch(world, worker).await;
    let task = |(account, body)| {
        Outgoing::to_queue("q", body).header("account", account).header("task", "charge")
    };
    world.send([("a", "a1"), ("a", "a2"), ("b", "b1")].map(task)).await;
    let mut bodies =
        Vec::from_iter(calls.take(2).await.into_iter().map(|it| text(&it.ack()).to_owned()));
    bodies.sort();
    assert_eq!(bodies, ["a1", "b1"]);
    assert_eq!(text(&calls.next().await.ack()), "a2");
    stop(running).await;
}

async fn supervising(
    world: &World,
) -> (SupervisorHandle, (Broker, JoinHandle<Result<Report, Error>>)) {
    let broker = world.connect(Shutdown::new()).await;
    let (handle, task) = supervise(&broker);
    (handle, (broker, task))
}

async fn it_joins_a_running_supervisor_with_its_queue_and_its_task(world: &World) {
    let (tenants, running) = supervising(world).await;
    let (service, mut calls) = scripted();
    let parted = || Worker::new("parted", service.clone()).partitions(2);
    let whole = || Worker::new("whole", service.clone());
    for _ in 0..2 {
        for (queue, worker) in [("whole", whole()), ("parted", parted())] {
            let (ended, mut end) = tokio::sync::oneshot::channel();
            let worker = worker.bind("shop", queue).task(
                "helper",
                async |broker: Broker, stop: Shutdown| {
                    stop.draining().await;
                    ended
                        .send(broker.queue_status("whole").await.is_ok())
                        .map_err(|_| "nobody waits")
                },
            );
            tenants.add_worker(worker).await.unwrap();
            let second = tenants.add_worker(Worker::new(queue, service.clone())).await;
            assert_eq!(second.unwrap_err().kind(), ErrorKind::Conflict);

            world.send([Outgoing::to_exchange("shop", queue, queue).ordered_by(7)]).await;
            assert_eq!(text(&calls.next().await.ack()), queue);
            assert!(tenants.remove(queue).await.unwrap().finished());
            assert_eq!(end.try_recv(), Ok(true));
        }
    }

    let queues = ["whole", "parted.partition-0", "parted.partition-1", "parted.dlq"];
    running.0.declare(Topology::new().queue("stays")).await.unwrap();
    for queue in queues.into_iter().chain(["stays"]) {
        world.delete_queue(queue).await;
    }
    world.delete_exchange("shop").await;
    let mut events = running.0.events();
    world.cut_connections().await;
    for _ in 0..2 {
        next_event(&mut events, |it| matches!(it, Event::Reconnected { .. })).await;
    }
    assert!(world.status("stays").await.is_some());
    for queue in queues {
        assert!(world.status(queue).await.is_none(), "{queue}");
    }
    running.0.verify(Topology::new().exchange(Exchange::topic("shop"))).await.unwrap_err();
    stop(running).await;
}

async fn one_that_cannot_join_stops_nothing_else(world: &World) {
    world.with_foreign(Queue::quorum("q")).await;
    let (tenants, running) = supervising(world).await;
    let worker = |queue| Worker::new(queue, handler(|| async {}));
    for unfit in [worker(Queue::classic("q")), worker("q".into()).partitions(2)] {
        let unfit = unfit.task("helper", async |_, _| Err("no database"));
        assert_eq!(tenants.add_worker(unfit).await.unwrap_err().kind(), ErrorKind::Conflict);
    }
    tenants.add_worker(worker("q".into())).await.unwrap();
    assert!(Health::new(&running.0).is_ready().await);
    stop(running).await;
}

async fn it_does_not_join_without_one_of_its_partitions(world: &World) {
    world.with(Topology::new().partitioned_queue("q", 4)).await;
    let (tenants, running) = supervising(world).await;
    let parted =
        Worker::new("q", handler(|| async {})).partitions(4).consumer(|it| it.declare(false));
    world.delete_queue("q.partition-1").await;
    let refusal = tenants.add_worker(parted).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NotFound, "{refusal}");
    world.resting_depth("q.partition-0").await;
    stop(running).await;
}

#[tokio::test(start_paused = true)]
async fn the_failure_of_its_task_is_its_own() {
    let world = World::memory();
    let (tenants, running) = supervising(&world).await;
    let worker =
        || Worker::new("q", handler(|| async {})).consumer(|it| it.shutdown_on_failure(false));

    let failing = tenants.add_worker(worker().task("helper", async |_, _| Err("no database")));
    let failure = failing.await.unwrap().stopped().await.unwrap_err();
    assert_eq!(failure.kind(), ErrorKind::Service);
    let health = Health::new(&running.0).report().await;
    assert!(health.detail().contains(r#"the task "helper" failed"#), "{health:?}");

    let deaf = worker().task("helper", |_, _| std::future::pending::<Result<(), BoxError>>());
    tenants.add_worker(deaf).await.unwrap();
    assert_eq!(tenants.remove("q").await.unwrap_err().kind(), ErrorKind::DrainCutShort);
    assert!(!running.0.shutdown().is_triggered());
    stop(running).await;
}

#[tokio::test(start_paused = true)]
async fn one_that_is_still_declaring_can_be_removed() {
    let world = World::memory();
    let (tenants, running) = supervising(&world).await;
    world.memory.as_ref().unwrap().stall_metadata(true);
    let adding = tenants.add_worker(Worker::new("q", handler(|| async {})));
    tokio::time::timeout(secs(1), adding).await.unwrap_err();
    tokio::time::timeout(secs(1), tenants.remove("q")).await.unwrap().unwrap();
    stop(running).await;
}

#[tokio::test(start_paused = true)]
async fn it_takes_the_settings_that_are_set_and_keeps_its_other_defaults() {
    for (variable, value, at_once, prefetch, waits) in [
        ("AUTO_START", "true", 8, 64, &[5, 20, 80, 320][..]),
        ("CONCURRENCY", "3", 3, 24, &[5, 20, 80, 320]),
        ("PREFETCH", "10", 8, 10, &[5, 20, 80, 320]),
        ("RETRY__ENABLED", "true", 8, 64, &[5, 20, 80, 320]),
        ("RETRY__ENABLED", "false", 8, 64, &[]),
        ("RETRY__MAX_ATTEMPTS", "6", 8, 64, &[5, 20, 80, 320, 320]),
        ("RETRY__INITIAL_DELAY", "10", 8, 64, &[10, 40, 160, 640]),
        ("RETRY__MAX_DELAY", "30", 8, 64, &[5, 20, 30, 30]),
        ("RETRY__KIND", "fixed", 8, 64, &[5, 5, 5, 5]),
    ] {
        let settings =
            Settings::from_vars([(format!("ACEMQ_CONSUMER__{variable}"), value)]).unwrap();
        let world = World::memory();
        let slow = handler(async |message: Message| {
            tokio::time::sleep(secs(1)).await;
            if text(&message) == "0" { Outcome::retry("no") } else { Outcome::ack() }
        });
        let _running = launch(&world, settings.worker("q", slow)).await;
        world.send_numbers("q", 100).await;
        tokio::time::sleep(ms(1500)).await;
        let memory = world.memory.as_ref().unwrap();
        assert_eq!(memory.unacked("q"), prefetch, "{variable}");
        let done = 100 - prefetch - memory.messages("q").len();
        assert!((at_once - 1..=at_once).contains(&done), "{variable}: {done}");
        memory.settled().await;
        assert_eq!(world.take_one("q.dlq").await.envelope().attempt() as usize, waits.len() + 1);
        for wait in waits {
            assert!(memory.queues().contains(&format!("q.retry.{wait}s")), "{variable}: {wait}");
        }
    }

    let settings = Settings::from_vars([("ACEMQ_CONSUMER__DECLARE", "false")]).unwrap();
    let broker = World::memory().connect(Shutdown::new()).await;
    let refusal = settings.worker("q", handler(|| async {})).run(&broker).await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NotFound);
}

#[tokio::test(start_paused = true)]
async fn adding_one_before_the_supervisor_runs_is_refused() {
    let world = World::memory();
    let supervisor = Supervisor::new(&world.connect(Shutdown::new()).await);
    let refusal = supervisor.handle().add_worker(Worker::new("q", handler(|| async {}))).await;
    assert!(refusal.unwrap_err().to_string().contains("`Supervisor::worker`"));
    supervisor.run().await.unwrap();
    assert!(world.status("q").await.is_none());
}

#[tokio::test(start_paused = true)]
async fn the_end_of_one_partition_ends_them_all() {
    let world = World::memory();
    let stops = handler(async |own: Shutdown| own.trigger());
    let (_broker, task) = launch(&world, Worker::new("q", stops).partitions(3)).await;
    world.send([Outgoing::to_exchange("q", "", "stop").ordered_by(7)]).await;
    assert!(tokio::time::timeout(secs(10), task).await.unwrap().unwrap().unwrap().finished());
}

#[tokio::test(start_paused = true)]
async fn its_tasks_run_as_soon_as_one_partition_does() {
    let world = World::memory();
    world.with(Topology::new().partitioned_queue("q", 3)).await;
    world.memory.as_ref().unwrap().set_node_down("q.partition-1", true);
    let (tenants, running) = supervising(&world).await;
    let (began, beginning) = tokio::sync::oneshot::channel();
    let worker = Worker::new("q", handler(|| async {}))
        .partitions(3)
        .task("helper", async |_, _| began.send(()).map_err(|()| "nobody waits"));
    tokio::time::timeout(secs(60), tenants.add_worker(worker)).await.unwrap_err();
    assert_eq!({ beginning }.try_recv(), Ok(()));
    stop(running).await;
}
