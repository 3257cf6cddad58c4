//! Each alert fires under its fault, and is quiet under the others and under none.
//!
//! One service has every part, and steady traffic. It runs under paused time, so the rules keep their
//! real durations.

use std::{
    collections::BTreeSet,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;
use tower::Layer;
use tower_rabbitmq::{
    reply::{ReplyLayer, Requester},
    stream::*,
    *,
};

use crate::support::{alerts::*, *};

/// The PostgreSQL crate's tests have these.
const OF_THE_OUTBOX: [&str; 3] = ["OutboxRowsWaiting", "OutboxDatabaseFailing", "SchedulesOverdue"];

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    RejectsOne,
    RefusesDeadLetters,
    LacksItsRung,
    SlowHandler,
    HangingHandler,
    Outage,
    QueueDeleted,
    Unroutable,
    BrokerAway,
    Flapping,
    Alarm,
    ReaderFails,
    SlowReader,
    Retention,
    StoreAway,
    DelayTargetFull,
    NoRelay,
    NoResponder,
}

macro_rules! cases {
    ($($name:ident: $fault:ident => [$($alert:ident),*],)*) => {
        const TESTED: &[&str] = &[$($(stringify!($alert),)*)*];
        $(
            #[tokio::test(start_paused = true)]
            #[ignore = "needs promtool: run scripts/test"]
            async fn $name() {
                play(Fault::$fault).await.assert_fired(&[$(stringify!($alert)),*]);
            }
        )*
    };
}

cases! {
    a_healthy_service: None => [],
    a_dead_letter: RejectsOne => [MessagesSetAside, DeadLettersWaiting],
    a_full_dead_letter_queue: RefusesDeadLetters => [ForwardsFailing, MessagesStuck],
    a_missing_rung: LacksItsRung => [RungMissing],
    a_slow_handler: SlowHandler => [MessagesGrowingOld],
    a_handler_that_hangs: HangingHandler => [QueueNotMoving],
    a_dependency_that_is_away: Outage => [BreakerOpen, ConsumerUnready, QueueNotMoving],
    a_deleted_queue: QueueDeleted => [ConsumerDown, PublishesFailing],
    a_publish_with_no_route: Unroutable => [PublishesFailing],
    a_broker_that_is_away: BrokerAway => [ConnectionDown, ConsumerDown, PublishesFailing, RequestsFailing],
    a_link_that_keeps_breaking: Flapping => [ConnectionFlapping],
    a_memory_alarm: Alarm => [PublishingBlocked, PublishesFailing, RequestsFailing],
    a_reader_that_has_stopped: ReaderFails => [ReaderStopped, ConsumerDown],
    a_slow_reader: SlowReader => [ReaderFallingBehind, MessagesGrowingOld],
    a_reader_that_retention_overtakes: Retention => [OffsetsMissed],
    a_checkpoint_store_that_is_away: StoreAway => [CheckpointStoreFailing, QueueNotMoving],
    a_full_target_of_delayed_messages: DelayTargetFull => [DelaysOverdue],
    delays_with_no_relay: NoRelay => [DelaysNotRelayed],
    requests_with_no_responder: NoResponder => [RequestsFailing],
}

#[test]
fn every_alert_has_a_fault() {
    let shipped = RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: "));
    let tested = TESTED.iter().copied().chain(OF_THE_OUTBOX);
    assert_eq!(shipped.collect::<BTreeSet<_>>(), tested.collect());
}

/// The fault that has begun.
#[derive(Clone)]
struct Now(Arc<Mutex<Fault>>);

impl Now {
    fn fault(&self) -> Fault {
        *self.0.lock().unwrap()
    }
}

async fn ack_after(time: Duration) -> Outcome {
    sleep(time).await;
    Outcome::ack()
}

async fn work(State(now): State<Now>, body: String) -> Outcome {
    match now.fault() {
        _ if body == "bad" => Outcome::reject("bad"),
        Fault::LacksItsRung if body == "busy" => Outcome::retry("busy"),
        Fault::SlowHandler => ack_after(secs(100)).await,
        Fault::HangingHandler => pending().await,
        Fault::Outage => Outcome::retry(std::io::Error::other("away")),
        _ => Outcome::ack(),
    }
}

async fn read(State(now): State<Now>, body: String) -> Outcome {
    match now.fault() {
        Fault::ReaderFails => Outcome::reject("bad"),
        Fault::SlowReader => ack_after(secs(100)).await,
        _ if body == "slow" => ack_after(secs(240)).await,
        _ => Outcome::ack(),
    }
}

struct Checkpoints(MemoryCheckpoints, Now);

impl CheckpointStore for Checkpoints {
    async fn claim(&self, lease: &Lease) -> Result<Claim, BoxError> {
        self.0.claim(lease).await
    }

    async fn save(&self, lease: &Lease, at: Option<Checkpoint>) -> Result<Saved, BoxError> {
        if self.1.fault() == Fault::StoreAway {
            pending().await
        } else {
            self.0.save(lease, at).await
        }
    }

    async fn release(&self, lease: &Lease) -> Result<(), BoxError> {
        self.0.release(lease).await
    }
}

/// Gives the handle of its responder.
async fn start_service(
    world: &World,
    fault: Fault,
    now: &Now,
) -> (Broker, control::ConsumerHandle) {
    let stream = match fault {
        Fault::Retention => Queue::stream("log").max_age(secs(60)).segment_bytes(1),
        _ => Queue::stream("log"),
    };
    let queues = Topology::new().queue(stream).queue("later").queue("asked").delay_queues();
    world.with(queues.work_queue("q", &once())).await.close().await.unwrap();
    let broker = world.connect(Shutdown::new()).await;

    let is_outage = |outcome: &Outcome| outcome.find_error::<std::io::Error>().is_some();
    let working = CircuitBreakerLayer::new(is_outage).layer(handler(work).with_state(now.clone()));
    let policy = RetryPolicy::fixed(2, secs(2)).rung_threshold(secs(1));
    let store = Checkpoints(MemoryCheckpoints::new(), now.clone());
    let reader = Reader::new(&broker, "log", Start::First).checkpoint("r", store).prefetch(1);
    let responder = Consumer::new(&broker, "asked");
    let handle = responder.handle();
    let mut supervisor = Supervisor::new(&broker)
        .consumer(unchecked(&broker, "q").prefetch(10), full_stack(policy, 1, working))
        .consumer(Consumer::new(&broker, "later"), handler(|| async {}))
        .consumer(responder, ReplyLayer::new().layer(handler(|| async { Json("answer") })))
        .reader(reader, handler(read).with_state(now.clone()));
    if fault != Fault::NoRelay {
        let relay = delay::Relay::new(&broker);
        supervisor = supervisor.consumer(relay.consumer(), relay);
    }
    tokio::spawn(supervisor.run());
    (broker, handle)
}

async fn send_traffic(broker: Broker, now: Now) {
    let requester = Requester::start(&broker).await.unwrap();
    loop {
        let stray = (now.fault() == Fault::Unroutable).then(|| Outgoing::to_queue("missing", ""));
        let usual = ["q", "log"].map(|queue| Outgoing::to_queue(queue, ""));
        let delayed = Outgoing::to_queue("later", "").delay(secs(1));
        let (broker, requester) = (broker.clone(), requester.clone());
        tokio::spawn(async move {
            let publisher = broker.publisher();
            let sending = publisher.send_all(usual.into_iter().chain([delayed]).chain(stray));
            tokio::join!(sending, requester.ask::<String>(Outgoing::to_queue("asked", "")))
        });
        sleep(secs(10)).await;
    }
}

async fn play(fault: Fault) -> Scrapes {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let (world, now) = (World::memory(), Now(Arc::new(Mutex::new(Fault::None))));
    let memory = world.memory.as_ref().unwrap();
    let (broker, responder) = start_service(&world, fault, &now).await;
    tokio::spawn(send_traffic(broker, now.clone()));
    let mut scrapes = Scrapes::default();
    let mut watch = async |time: Duration| {
        for _ in 0..time.as_secs() / SCRAPE_INTERVAL.as_secs() {
            sleep(SCRAPE_INTERVAL).await;
            scrapes.scrape(&recorder);
        }
    };
    watch(secs(120)).await;

    *now.0.lock().unwrap() = fault;
    let send = async |queue, body| world.send([Outgoing::to_queue(queue, body)]).await;
    match fault {
        Fault::RejectsOne => send("q", "bad").await,
        Fault::RefusesDeadLetters => {
            memory.refuse_publishes("q.dlq", Some(PublishFault::Nack));
            send("q", "bad").await;
        }
        Fault::LacksItsRung => {
            send("q", "busy").await;
            sleep(secs(1)).await;
            *now.0.lock().unwrap() = Fault::None;
        }
        Fault::QueueDeleted => memory.delete_queue("q"),
        Fault::BrokerAway => memory.stop(),
        Fault::Alarm => memory.block("low on memory"),
        Fault::Retention => send("log", "slow").await,
        Fault::DelayTargetFull => memory.refuse_publishes("later", Some(PublishFault::Nack)),
        Fault::NoResponder => drop(responder.stop().await),
        _ => {}
    }
    for _ in 0..if matches!(fault, Fault::SlowHandler | Fault::SlowReader) { 20 } else { 12 } {
        if fault == Fault::Flapping {
            memory.cut_connections();
        }
        watch(secs(120)).await;
    }
    scrapes
}
