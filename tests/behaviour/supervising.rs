//! Consumers join and leave a supervisor, and parts of a process stop alone or in stages.

use reqwest::Method;
use serde_json::json;
use tokio::{runtime::Handle, sync::oneshot, time::Instant};
use tower_rabbitmq::{control::SupervisorHandle, *};

use crate::support::*;

on_both!(
    a_consumer_joins_and_leaves_a_running_supervisor,
    a_consumer_that_cannot_start_is_left_out_and_stops_nothing,
    a_thousand_that_come_and_go_leave_nothing_behind,
    what_handlers_depend_on_drains_after_them,
    one_of_two_brokers_closes_alone,
    a_handler_stops_the_whole_process_through_the_root,
);

mod real {
    use super::*;

    on_rabbitmq!(a_consumer_past_the_limit_on_channels_is_refused);

    async fn a_consumer_past_the_limit_on_channels_is_refused(world: &World) {
        let url = format!("{}?channel_max=3", world.url);
        let broker = Broker::connect(&url, &Shutdown::new()).await.unwrap();
        let (supervisor, _running) = supervise(&broker);
        let add = async |queue| {
            broker.declare(Topology::new().queue(Queue::classic(queue))).await?;
            supervisor.add(Consumer::new(&broker, queue), handler(|| async {})).await
        };
        add("first").await.unwrap();
        add("second").await.unwrap();
        assert!(add("third").await.unwrap_err().to_string().contains("channel_max"));
        broker.close().await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_removal_of_a_consumer_that_failed_leaves_the_next_one_in_health() {
    let world = World::memory();
    let broker = world.with(Topology::new().queue("failing").queue("next")).await;
    let (supervisor, _running) = supervise(&broker);
    let (service, mut calls) = scripted();
    let failing = Consumer::new(&broker, "failing").shutdown_on_failure(false);
    supervisor.add(failing, service).await.unwrap();
    world.send_numbers("failing", 1).await;
    let running = calls.next().await;
    world.refuse_access(tower_rabbitmq::memory::Access::Read, "failing").await;
    world.cut_connections().await;
    running.source().shutdown().draining().await;

    let add_meanwhile = async {
        let next = supervisor.add(Consumer::new(&broker, "next"), handler(|| async {})).await;
        running.ack();
        next.unwrap()
    };
    let (removed, next) = tokio::join!(biased; supervisor.remove("failing"), add_meanwhile);
    assert_eq!(removed.unwrap_err().kind(), ErrorKind::AccessRefused);
    next.pause();
    degraded_with(&Health::new(&broker), &[r#""next": paused"#]).await;
}

pub(crate) fn supervise(
    broker: &Broker,
) -> (SupervisorHandle, tokio::task::JoinHandle<Result<Report, Error>>) {
    let supervisor = Supervisor::new(broker);
    (supervisor.handle(), tokio::spawn(supervisor.run()))
}

async fn a_consumer_joins_and_leaves_a_running_supervisor(world: &World) {
    let broker = world.with(Topology::new().queue("stays").queue("leaves")).await;
    let (supervisor, running) = supervise(&broker);
    let (service, mut calls) = scripted();
    let add = async |queue| supervisor.add(Consumer::new(&broker, queue), service.clone()).await;
    add("stays").await.unwrap();
    supervisor.add_group(Consumer::new(&broker, "leaves"), 2, service.clone()).await.unwrap();
    assert_eq!(add("stays").await.unwrap_err().kind(), ErrorKind::Conflict);

    world.send_numbers("leaves", 1).await;
    let call = calls.next().await;
    let finish = async {
        call.source().shutdown().draining().await;
        assert_eq!(add("leaves").await.unwrap_err().kind(), ErrorKind::Conflict);
        call.ack();
    };
    let (report, ()) = tokio::join!(supervisor.remove("leaves"), finish);
    assert!(report.unwrap().finished());
    assert_eq!(world.resting_depth("leaves").await, 0);
    assert_eq!(supervisor.remove("leaves").await.unwrap_err().kind(), ErrorKind::NotFound);

    supervisor.consumer("stays").unwrap().stop().await.unwrap();
    add("stays").await.unwrap();
    assert_eq!(supervisor.consumers().len(), 1);

    broker.shutdown().trigger();
    assert_eq!(add("leaves").await.unwrap_err().kind(), ErrorKind::Shutdown);
    assert_eq!(
        running.await.unwrap().unwrap().to_string(),
        r#""stays" finished, 0 requeued, 0 stranded"#
    );
}

async fn a_consumer_that_cannot_start_is_left_out_and_stops_nothing(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let supervisor = Supervisor::new(&broker);
    let handle = supervisor.handle();
    let health = Health::new(&broker);
    let adding = handle.add(Consumer::new(&broker, "missing"), handler(|| async {}));
    let run_once_ready = async {
        assert!(health.is_ready().await);
        Some(tokio::spawn(supervisor.run()))
    };
    let (added, running) = tokio::join!(biased; adding, run_once_ready);

    assert_eq!(added.unwrap_err().kind(), ErrorKind::NotFound);
    assert!(handle.consumers().is_empty() && !broker.shutdown().is_triggered());
    assert_eq!(health.report().await.status(), HealthStatus::Up);
    drop(handle);
    assert_eq!(running.unwrap().await.unwrap().unwrap(), Report::default());
}

async fn a_thousand_that_come_and_go_leave_nothing_behind(world: &World) {
    let broker = world.with(Topology::new().exchange(Exchange::topic("shared"))).await;
    let (supervisor, running) = supervise(&broker);
    let come_and_go = async |number: usize| {
        // A real broker takes long to make queues, so there the names repeat.
        let queue = format!("tenant{}", if world.is_paused() { number } else { number % 5 });
        let topology = Topology::new()
            .exchange(Exchange::direct(&queue))
            .work_queue(Queue::classic(&queue), &RetryPolicy::fixed(2, secs(60)))
            .bind(&queue, "shared", &queue);
        broker.declare(topology).await.unwrap();
        supervisor.add(Consumer::new(&broker, &queue), handler(|| async {})).await.unwrap();
        supervisor.remove(&queue).await.unwrap();
        // The memory broker looks at every queue at every step.
        if let Some(memory) = &world.memory {
            memory.queues().iter().for_each(|queue| memory.delete_queue(queue));
        }
    };
    let tasks = || Handle::current().metrics().num_alive_tasks();
    world.observer().await;
    let tasks_before = tasks();
    for number in 0..if world.is_paused() { 1000 } else { size(100, 1000) } {
        come_and_go(number).await;
    }

    tokio::task::yield_now().await;
    let last_removal = Instant::now();
    eventually("their tasks end", async || tasks() <= tasks_before).await;
    assert!(!world.is_paused() || last_removal.elapsed() < secs(1));
    let health = serde_json::to_value(Health::new(&broker).report().await).unwrap();
    assert_eq!(
        (&health["status"], &health["parts"]["broker"]["parts"]["consumers"]),
        (&json!("up"), &json!(0)),
        "{health}"
    );
    if !world.is_paused() {
        let channels = async || world.manage(Method::GET, "vhosts/$/channels", json!({})).await;
        eventually("their channels close", async || {
            channels().await.as_array().unwrap().len() <= 4
        })
        .await;
    }

    // A missing source queue has the broker declare again all that it remembers.
    broker.declare(Topology::new().queue(Queue::classic("last"))).await.unwrap();
    supervisor.add(Consumer::new(&broker, "last"), handler(|| async {})).await.unwrap();
    let forgotten = ["tenant0", "tenant0.dlq", "tenant0.parked", "tenant0.retry.1m"];
    world.delete_exchange("tenant0").await;
    world.delete_exchange("shared").await;
    let mut events = broker.events();
    for queue in forgotten.into_iter().chain(["last"]) {
        world.delete_queue(queue).await;
    }
    next_event(&mut events, |event| matches!(event, Event::Resubscribed { .. })).await;
    for queue in forgotten {
        assert_eq!(world.status(queue).await, None);
    }
    let exists = async |exchange| {
        broker
            .publisher()
            .send(Outgoing::to_exchange(exchange, "", "").mandatory(false))
            .await
            .is_ok()
    };
    assert!(exists("shared").await && !exists("tenant0").await);

    broker.shutdown().trigger();
    assert_eq!(running.await.unwrap().unwrap().queues().len(), 1);
}

async fn what_handlers_depend_on_drains_after_them(world: &World) {
    let broker = world.with(Topology::new().queue("orders").queue("prices")).await;
    let second = broker.shutdown().next_stage();
    let third = second.next_stage();
    let (service, mut calls) = scripted();
    let (flushed, mut is_flushed) = oneshot::channel();
    let time_to_flush = third.draining();
    let supervisor = Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "orders"), service.clone())
        .stage(&second)
        .consumer(Consumer::new(&broker, "prices"), service)
        .stage(&third)
        .task("flush", async move {
            time_to_flush.await;
            flushed.send(()).map_err(|()| "the test is over")
        });
    let running = tokio::spawn(supervisor.run());
    world.send_numbers("orders", 1).await;
    let order = calls.next().await;

    broker.shutdown().trigger();
    order.source().shutdown().draining().await;
    world.send_numbers("prices", 1).await;
    let price = calls.next().await;
    order.ack();
    second.draining().await;
    tokio::task::yield_now().await;
    assert!(is_flushed.try_recv().is_err());

    price.ack();
    assert!(running.await.unwrap().unwrap().finished());
    is_flushed.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn one_bound_covers_every_stage() {
    let world = World::memory();
    let broker = world.with(Topology::new().queue("first").queue("second")).await;
    let (service, mut calls) = scripted();
    let supervisor = Supervisor::new(&broker)
        .consumer(Consumer::new(&broker, "first"), service.clone())
        .stage(&broker.shutdown().next_stage())
        .consumer(Consumer::new(&broker, "second"), service);
    let running = tokio::spawn(supervisor.run());
    world.send(["first", "second"].map(|queue| Outgoing::to_queue(queue, "hangs"))).await;
    calls.take(2).await;

    let triggered = Instant::now();
    broker.shutdown().trigger();
    assert_eq!(running.await.unwrap().unwrap_err().report().unwrap().stranded(), 2);
    assert_eq!(triggered.elapsed(), ms(20_500));
}

async fn one_of_two_brokers_closes_alone(world: &World) {
    let shutdown = Shutdown::new();
    let stays = world.connect(shutdown.clone()).await;
    let leaves = world.connect(shutdown.child()).await;
    stays.declare(Topology::new().queue("q").queue("other")).await.unwrap();
    let (service, mut calls) = scripted();
    let staying = consume(&stays, service.clone());
    let leaving = start(&leaves, Consumer::new(&leaves, "other"), service);
    world.send_numbers("q", 1).await;
    let running = calls.next().await;

    let began = Instant::now();
    assert!(leaving.stop().await.finished());
    assert!(!world.is_paused() || began.elapsed() < secs(1));
    assert!(!running.is_withdrawn() && Health::new(&stays).is_ready().await);
    running.ack();
    staying.stop().await;
}

async fn a_handler_stops_the_whole_process_through_the_root(world: &World) {
    let shutdown = Shutdown::new();
    let broker = world.connect(shutdown.child()).await;
    broker.declare(Topology::new().queue("q")).await.unwrap();
    world.send_numbers("q", 1).await;
    let stop = handler(|own: Shutdown| async move { own.root().trigger() });
    assert!(Consumer::new(&broker, "q").run(stop).await.unwrap().finished());
    assert!(shutdown.is_draining());
    assert_eq!(world.resting_depth("q").await, 0);
}
