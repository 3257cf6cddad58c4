//! A queue that confirms nothing, and a broker with a low size limit, harm only their own messages.
//! Each scenario runs on the memory broker too.

use futures_util::future::join_all;
use tokio::time::timeout;
use tower::ServiceExt;
use tower_rabbitmq::{PublishErrorKind::*, *};

use crate::{
    support::{node::Node, results::publish_failure, *},
    turn,
};

const SIZE_LIMIT: usize = 100_000;

/// Runs each scenario on a memory broker of its own, and all of them on one node.
macro_rules! scenarios {
    ($($scenario:ident),* $(,)?) => {
        mod memory {$(
            #[tokio::test(start_paused = true)]
            async fn $scenario() {
                let world = crate::support::World::memory();
                world.memory.as_ref().unwrap().set_max_message_size(super::SIZE_LIMIT);
                world.run(async |world| super::$scenario(super::Setting { world, node: None }).await).await;
            }
        )*}

        #[tokio::test(flavor = "multi_thread")]
        #[ignore = "needs RabbitMQ: run scripts/test"]
        async fn on_a_node_one_queues_trouble_stays_its_own() {
            use futures_util::FutureExt;

            let (_turn, home) = turn().await;
            let mut node = Node::new(home.path(), &format!("max_message_size = {SIZE_LIMIT}\n"));
            node.start().await;
            let mut failed = Vec::new();
            $(
                let scenario = async |world: &World| $scenario(Setting { world, node: Some(&node) }).await;
                let run = std::panic::AssertUnwindSafe(node.world().await.run(scenario));
                if run.catch_unwind().await.is_err() {
                    failed.push(stringify!($scenario));
                }
            )*
            assert!(failed.is_empty(), "{failed:#?}");
        }
    };
}

scenarios!(
    a_stalled_forward_leaves_another_consumer_untouched,
    publishes_behind_a_stalled_one_are_confirmed,
    the_cap_holds_when_callers_give_up,
    a_flood_to_a_stalled_queue_starves_no_other,
    forwards_to_a_stalled_queue_do_not_pile_up,
    an_oversized_publish_is_too_large_and_its_neighbours_arrive_once,
    what_follows_a_publish_just_past_the_limit_arrives_once,
);

#[derive(Clone, Copy)]
struct Setting<'a> {
    world: &'a World,
    node: Option<&'a Node>,
}

impl Setting<'_> {
    /// Connects, and makes the quorum queues `stalled` and `healthy`.
    async fn connect(self, configure: impl FnOnce(BrokerBuilder) -> BrokerBuilder) -> Broker {
        let builder = configure(Broker::builder(&self.world.url));
        let broker = builder.connect(&Shutdown::new()).await.unwrap();
        // Deleting a queue that dead-letters at least once, just as it gets a leader, can leave RabbitMQ
        // 4.2 unable to start any such queue.
        let stalled = Queue::quorum("stalled").as_written();
        broker.declare(Topology::new().queue(stalled).queue("healthy")).await.unwrap();
        broker
    }

    /// Takes the leader of the queue `stalled` away. RabbitMQ keeps waiting for it on a channel
    /// that has published to the queue before, and nacks on any other.
    async fn stall(self) {
        self.set_stalled(true, "stop_server").await;
    }

    async fn recover(self) {
        self.set_stalled(false, "restart_server").await;
    }

    async fn set_stalled(self, stalled: bool, ra_function: &str) {
        let Some(node) = self.node else {
            return self.world.memory.as_ref().unwrap().stall_queue("stalled", stalled);
        };
        let server = format!("{{'{}_stalled', node()}}", self.world.name);
        node.ctl(&["eval", &format!("ok = ra:{ra_function}(quorum_queues, {server}).")]).await;
    }

    /// The depth of `stalled` once it has all that was sent to it.
    async fn depth_after_recovery(self, broker: &Broker) -> usize {
        self.recover().await;
        let publisher = broker.publisher();
        let mut markers = 0;
        eventually("the queue confirms again", async || {
            let failure = publish_failure(publisher.send(to("stalled")).await);
            markers += usize::from(matches!(failure, None | Some(Unknown)));
            failure.is_none()
        })
        .await;
        self.world.depth("stalled").await - markers
    }
}

fn to(queue: &str) -> Outgoing {
    Outgoing::to_queue(queue, "body")
}

fn to_stalled() -> Outcome {
    Outcome::reject("no").with_destination(Destination::Queue("stalled".into()))
}

async fn a_stalled_forward_leaves_another_consumer_untouched(setting: Setting<'_>) {
    let world = setting.world;
    let broker = setting.connect(|builder| builder.confirm_timeout(secs(3))).await;
    let troubled = world.unique("a");
    broker.declare(Topology::new().queue(&troubled).work_queue("b", &once())).await.unwrap();
    let (service, mut troubled_calls) = scripted();
    start(&broker, Consumer::new(&broker, &troubled), service);
    let (service, mut calls) = scripted();
    start(&broker, Consumer::new(&broker, "b"), service);

    world.send_numbers(&troubled, 2).await;
    troubled_calls.next().await.answer(to_stalled());
    world.wait_for_depth("stalled", 1).await;
    setting.stall().await;
    troubled_calls.next().await.answer(to_stalled());
    let failures = |at_least: f64| {
        let troubled = &troubled;
        async move || metric("acemq_messages_set_aside_failed", &[troubled]) >= at_least
    };
    eventually("the forward fails", failures(1.0)).await;

    world.send_numbers("b", 1).await;
    calls.next().await.answer(Outcome::reject("no"));
    let again = timeout(secs(8), calls.next()).await;
    assert!(again.is_err(), "the healthy queue's message ran again");
    assert_eq!(world.depth("b.dlq").await, 1);
    setting.recover().await;
}

async fn publishes_behind_a_stalled_one_are_confirmed(setting: Setting<'_>) {
    let broker = setting.connect(|builder| builder.confirm_timeout(secs(20))).await;
    let topology = Topology::new()
        .exchange(Exchange::direct("shared"))
        .bind("stalled", "shared", "stalled")
        .bind("healthy", "shared", "healthy");
    broker.declare(topology).await.unwrap();
    let publisher = broker.publisher();
    let through_shared = |key| Outgoing::to_exchange("shared", key, "body");

    // Both in flight at once, so that each has the channel that it will have again.
    let to_both = [to("stalled"), through_shared("stalled")];
    assert!(publisher.send_all(to_both.clone()).await.iter().all(Result::is_ok));
    setting.stall().await;
    assert!(timeout(ms(500), publisher.send_all(to_both)).await.is_err());

    let healthy = (0..2500).flat_map(|_| [to("healthy"), through_shared("healthy")]);
    let failures = publisher.send_all(healthy).await.into_iter().filter_map(publish_failure);
    assert_eq!(failures.count(), 0);
    assert_eq!(setting.world.depth("healthy").await, 5000);
    setting.recover().await;
}

async fn the_cap_holds_when_callers_give_up(setting: Setting<'_>) {
    let broker = setting.connect(|builder| builder.max_outstanding_publishes(10)).await;
    let publisher = broker.publisher();
    publisher.send(to("stalled")).await.unwrap();
    setting.stall().await;

    for _ in 0..30 {
        assert!(timeout(ms(100), publisher.send(to("stalled"))).await.is_err());
    }
    assert_eq!(setting.depth_after_recovery(&broker).await, 1 + 10);
}

async fn a_flood_to_a_stalled_queue_starves_no_other(setting: Setting<'_>) {
    let broker = setting.connect(|builder| builder.confirm_timeout(secs(10))).await;
    let publisher = broker.publisher();
    publisher.send(to("stalled")).await.unwrap();
    setting.stall().await;

    let flood = join_all((0..1500).map(|_| publisher.send(to("stalled"))));
    let healthy = async {
        tokio::time::sleep(secs(1)).await;
        let results = publisher.send_all((0..500).map(|_| to("healthy"))).await;
        assert_eq!(results.into_iter().filter_map(publish_failure).count(), 0);
        publisher.clone().oneshot(to("healthy")).await.unwrap();
        assert_eq!(Health::new(&broker).report().await.status(), HealthStatus::Up);
    };
    let healthy = async { timeout(secs(8), healthy).await.expect("the healthy queue starves") };
    let (flood, ()) = tokio::join!(flood, healthy);

    // What was said not to be sent does not arrive later.
    let failures: Vec<_> = flood.into_iter().map(publish_failure).collect();
    let count = |kind| failures.iter().filter(|failure| **failure == Some(kind)).count();
    assert_eq!(count(Unknown) + count(NotSent), 1500);
    assert_eq!(setting.depth_after_recovery(&broker).await, 1 + count(Unknown));
}

async fn forwards_to_a_stalled_queue_do_not_pile_up(setting: Setting<'_>) {
    let world = setting.world;
    let broker = setting.connect(|builder| builder.confirm_timeout(secs(1))).await;
    let source = world.unique("source");
    broker.declare(Topology::new().queue(Queue::classic(&source))).await.unwrap();
    let consumer = Consumer::new(&broker, &source).prefetch(600);
    let consumer = start(&broker, consumer, handler(|| async { to_stalled() }));
    world.send_numbers(&source, 1).await;
    world.wait_for_depth("stalled", 1).await;
    setting.stall().await;

    world.send_numbers(&source, 600).await;
    eventually("each forward has failed three times", async || {
        metric("acemq_messages_set_aside_failed", &[&source]) >= 1800.0
    })
    .await;
    broker.shutdown().trigger();
    consumer.task.await.unwrap().unwrap();

    // The connection is still open, so every copy that was sent arrives.
    setting.recover().await;
    eventually("the copies arrive", async || world.depth("stalled").await > 100).await;
    world.send([to("stalled")]).await;
    let copies = world.depth("stalled").await - 2;
    assert!(copies <= 1000, "{copies} copies were outstanding");
}

async fn an_oversized_publish_is_too_large_and_its_neighbours_arrive_once(setting: Setting<'_>) {
    let publisher = setting.connect(|builder| builder).await.publisher();
    let sizes = [1, 2, 3, 2 * SIZE_LIMIT, 4, 5, 6, SIZE_LIMIT + 1, SIZE_LIMIT, 7];
    let messages = sizes.map(|size| Outgoing::to_queue("healthy", vec![0; size]));
    let expected = sizes.map(|size| (size > SIZE_LIMIT).then_some(TooLarge));

    for _ in 0..2 {
        let results = publisher.send_all(messages.clone()).await;
        let refusal = results[3].clone().unwrap_err().to_string();
        assert_eq!(results.into_iter().map(publish_failure).collect::<Vec<_>>(), expected);
        assert!(refusal.contains(&SIZE_LIMIT.to_string()), "{refusal}");
    }
    let arrived = setting.world.take("healthy", 16).await;
    let fitting = sizes.into_iter().filter(|&size| size <= SIZE_LIMIT);
    assert!(arrived.iter().map(|message| message.body().len()).eq(fitting.clone().chain(fitting)));
}

/// It is too like the one before to be sent alone, so others are on the wire behind it.
async fn what_follows_a_publish_just_past_the_limit_arrives_once(setting: Setting<'_>) {
    let publisher = setting.connect(|builder| builder).await.publisher();
    let sized = |size| Outgoing::to_queue("healthy", vec![0; size]);
    publisher.send(sized(SIZE_LIMIT)).await.unwrap();

    let mut results =
        publisher.send_all([SIZE_LIMIT + 1].into_iter().chain(0..50).map(sized)).await;
    assert_eq!(publish_failure(results.remove(0)), Some(TooLarge));
    results.into_iter().for_each(Result::unwrap);
    let arrived = setting.world.take("healthy", 51).await;
    assert!(arrived[1..].iter().map(|message| message.body().len()).eq(0..50));
}
