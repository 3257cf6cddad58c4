//! Follows the remedies of `doctor` and of the manual, with `rabbitmqctl`.

use rcgen::{CertificateParams, KeyPair};
use reqwest::Method;
use serde_json::{Value, json};
use tower_rabbitmq::{replay::Failures, *};

use crate::{
    diagnosis::Diagnosis,
    support::{
        logs::with_warnings,
        node::{Node, free_port},
        process::Process,
        *,
    },
    tls::authority,
    turn,
};

const MANUAL: &str = include_str!("../../docs/brokers.md");

fn one_rung() -> RetryPolicy {
    RetryPolicy::fixed(2, secs(60))
}

fn replicated() -> Topology {
    Topology::new().replicated_work_queue("q", &one_rung())
}

/// A node listens a moment before it counts as running, and until then its API shows no queue's policy.
async fn start_whole(node: &mut Node) {
    node.start().await;
    node.ctl(&["await_startup"]).await;
}

/// Checks the findings, runs all their commands in order, and checks that none is left.
async fn follow(node: &Node, world: &World, queue: &str, expected: &[&str]) {
    let diagnosis = world.diagnose(queue).await;
    assert_eq!(diagnosis.summary(), expected);
    for command in diagnosis.findings.iter().flat_map(|finding| &finding.commands) {
        node.shell(command).await;
    }
    // An import goes on after its command has returned.
    let what = format!("the remedies clear {diagnosis:#?}");
    eventually(&what, async || world.diagnose(queue).await.summary().is_empty()).await;
}

async fn look(world: &World) -> Result<u64, Error> {
    let failures = Failures::of(world.observer().await, "q").risk_delivery_limit(true);
    Ok(failures.for_each(|_| Ok(())).await?.matched)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn each_suggested_command_clears_its_finding() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "");
    start_whole(&mut node).await;
    node.world().await.run(async |world| policies(&node, world).await).await;
    node.world().await.run(async |world| delivery_limits(&node, world).await).await;
    node.world().await.run(async |world| dead_letter_routes(&node, world).await).await;
    node.world().await.run(async |world| rungs(&node, world).await).await;
    node.world().await.run(async |world| permissions(&node, world).await).await;
    node.world().await.run(async |world| quorum_by_default(&node, world).await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn it_answers_under_a_memory_alarm() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "");
    start_whole(&mut node).await;
    let test = async |world: &World| {
        world.with(replicated()).await;
        node.set_memory_alarm(true).await;
        eventually("it says what the alarm hides", async || {
            world
                .diagnose("q")
                .await
                .not_checked
                .iter()
                .any(|it| it.contains("blocking publishers"))
        })
        .await;
    };
    node.world().await.run(test).await;
}

async fn policies(node: &Node, world: &World) {
    // A shell, a pattern and a URL would each take this for something else.
    let name = "o'r \"$(false)\" a+b/é\t";
    world.with(Topology::new().work_queue(name, &one_rung())).await;
    let definition =
        json!({"message-ttl": 30_000, "expires": 3_600_000, "consumer-timeout": 7_200_000});
    world.set_policy("broad", "", definition).await;
    world.set_operator_policy("cap", "dlq$", json!({"max-length-bytes": 1000})).await;
    let expected = [
        "loss queue-expires #",
        "loss queue-expires #.dlq",
        "loss message-ttl #.dlq",
        "loss drop-head #.dlq",
        "loss queue-expires #.parked",
        "loss message-ttl #.parked",
        "loss queue-expires #.retry.1m",
        "loss queue-expires #.retry.1m.safe",
        "advice message-ttl #",
        "advice rung-shortened #.retry.1m.safe",
    ];
    let expected = expected.map(|finding| finding.replace('#', name));
    follow(node, world, name, &expected.each_ref().map(String::as_str)).await;

    let policies = world.manage(Method::GET, "policies/$", json!({})).await;
    let keeps_the_rest = |policy: &Value| policy["definition"]["consumer-timeout"] == 7_200_000;
    assert!(policies.as_array().unwrap().iter().all(keeps_the_rest), "{policies}");
    let dead_letters = format!("{name}.dlq");
    world.send([0; 3].map(|_| Outgoing::to_queue(&dead_letters, vec![0; 1000]))).await;
    assert_eq!(world.depth(&dead_letters).await, 3);
}

async fn delivery_limits(node: &Node, world: &World) {
    world
        .with(Topology::new().queue(Queue::quorum("q").single_active_consumer().as_written()))
        .await;
    world.set_policy("strict", "^q$", json!({"delivery-limit": 0})).await;
    let expected = [
        "loss no-dead-letter-exchange q",
        "loss delivery-limit-zero q",
        "stall side-queue-missing q.dlq",
        "stall side-queue-missing q.parked",
        "advice consumer-timeout q",
    ];
    follow(node, world, "q", &expected).await;

    world.set_operator_policy("strict", "dlq$", json!({"delivery-limit": 5})).await;
    world
        .set_policy("small", "parked$", json!({"max-length": 5, "overflow": "reject-publish"}))
        .await;
    follow(node, world, "q", &["loss looks-count q.dlq", "stall side-queue-fills q.parked"]).await;
}

async fn dead_letter_routes(node: &Node, world: &World) {
    let routes =
        [("absent", None), ("amq.topic", Some("dead")), ("", Some("graveyard")), ("", None)];
    for (number, (exchange, key)) in routes.into_iter().enumerate() {
        let name = format!("q{number}");
        let source = Queue::quorum(&name)
            .argument("x-delivery-limit", 5)
            .argument("x-dead-letter-exchange", exchange);
        let source =
            key.into_iter().fold(source, |it, key| it.argument("x-dead-letter-routing-key", key));
        let side_queues =
            [".dlq", ".parked"].map(|suffix| Queue::classic(format!("{name}{suffix}")));
        world
            .with(side_queues.into_iter().fold(Topology::new().queue(source), Topology::queue))
            .await;
        follow(node, world, &name, &[&format!("loss dead-letters-unroutable {name}")]).await;
    }
}

async fn rungs(node: &Node, world: &World) {
    world.with(replicated().work_queue(Queue::classic("c"), &one_rung())).await;
    world.delete_exchange("acemq.retry").await;
    follow(node, world, "q", &["stall return-binding-missing q"]).await;
    follow(node, world, "c", &["stall return-binding-missing c"]).await;
    world.observer().await.delete_queue("c.retry.1m.safe").await.unwrap();
    follow(node, world, "c", &["loss rung-at-most-once c.retry.1m"]).await;
    world.set_policy("lossy", r"^q\.retry", json!({"overflow": "drop-head"})).await;
    follow(node, world, "q", &["loss rung-at-most-once q.retry.1m"]).await;

    let diagnose = async || {
        let mut doctor = world.command(&["doctor", "q"]);
        doctor
            .env("ACEMQ_CONSUMER__RETRY__ENABLED", "1")
            .env("ACEMQ_CONSUMER__RETRY__INITIAL_DELAY", "30s");
        Diagnosis::of(&mut doctor).await
    };
    let diagnosis = diagnose().await;
    assert_eq!(diagnosis.summary(), ["advice rung-missing q.retry.30s"]);
    node.shell(&diagnosis.findings[0].commands[0]).await;
    eventually("the rung is made", async || diagnose().await.findings.is_empty()).await;
}

async fn permissions(node: &Node, world: &World) {
    world.with(replicated()).await;
    world.permit("", "^shop$", "^(?!q)").await;
    follow(node, world, "q", &["stall permission-missing q", "stall cannot-declare q"]).await;

    let broker = world.connect(Shutdown::new()).await;
    world.send_numbers("q", 1).await;
    let consumer = consume(&broker, handler(|| async { Outcome::reject("no") }));
    world.wait_for_depth("q.dlq", 1).await;
    consumer.stop().await;
    let patterns = world.manage(Method::GET, "permissions/$/$", json!({})).await;
    assert!(patterns["write"].as_str().unwrap().starts_with("^shop$|"), "{patterns}");
}

/// Version 0.1.0 declares classic side queues with no type.
async fn quorum_by_default(node: &Node, world: &World) {
    world.set_default_queue_type("quorum").await;
    for queue in ["q.dlq", "q.parked"] {
        world.make_queue(queue, json!({})).await;
    }
    world.with_queue(&once()).await;
    world.send_numbers("q.dlq", 1).await;
    let has_a_default_limit = !world.is_before_4().await;
    let expected = ["loss looks-count q.dlq", "loss looks-count q.parked"];
    follow(node, world, "q", if has_a_default_limit { &expected } else { &[] }).await;
    for _ in 0..25 {
        assert_eq!(look(world).await.unwrap(), 1);
    }
}

/// Runs the manual's steps for `queue`, with `declare` in place of starting the workers.
async fn replace(node: &Node, world: &World, queue: &str, declare: &Topology) {
    let section = MANUAL.split_once("### Replacing a queue").unwrap().1;
    let mut blocks = section.split("```sh\n").skip(1).map(|it| it.split_once("```").unwrap().0);
    let [names, function, out, back] = std::array::from_fn(|_| blocks.next().unwrap());
    let names = names.replace("shop", &world.name).replace("orders.dlq", queue);
    node.shell(&[&names, function, out].concat()).await;
    world.with(declare.clone()).await;
    node.shell(&[&names, function, back].concat()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn replacing_a_queue_as_the_manual_says_keeps_its_messages_and_clears_its_finding() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "").with_shovel();
    start_whole(&mut node).await;

    // As version 0.1.0 declares it, which is unsafe before 4.0. From then on, 0 does the same.
    node.world()
        .await
        .run(async |world| {
            let (limit, id) = if world.is_before_4().await {
                (-1, "negative-delivery-limit")
            } else {
                (0, "looks-count")
            };
            world
                .make_queue("q.dlq", json!({"x-queue-type": "quorum", "x-delivery-limit": limit}))
                .await;
            world.with(replicated()).await;
            world.send_numbers("q.dlq", 1500).await;
            let diagnosis = world.diagnose("q").await;
            assert_eq!(diagnosis.summary(), [format!("loss {id} q.dlq")]);
            assert_eq!(world.diagnose_by_amqp("q").await.summary(), diagnosis.summary());
            assert!(diagnosis.findings[0].remedy.contains("Replacing a queue"));
            assert_eq!(look(world).await.unwrap_err().kind(), ErrorKind::DeliveryLimit);

            replace(&node, world, "q.dlq", &replicated()).await;
            assert!(world.diagnose("q").await.findings.is_empty());
            let (declared, warnings) =
                with_warnings(world.observer().await.declare(replicated())).await;
            assert!(declared.is_ok() && warnings.is_empty(), "{warnings}");
            let messages = world.take("q.dlq", 1500).await;
            assert!(messages.iter().map(|it| text(it).parse::<usize>().unwrap()).eq(0..1500));
        })
        .await;

    node.world()
        .await
        .run(async |world| {
            let topology = Topology::new()
                .work_queue(Queue::classic("q").auto_delete(), &once())
                .queue(Queue::classic("q.retry.1m"));
            world.with(topology).await;
            let expected = ["loss auto-delete q", "stall rung-misrouted q.retry.1m"];
            assert_eq!(world.diagnose("q").await.summary(), expected);

            world.delete_queue("q.retry.1m").await;
            world.send_numbers("q", 3).await;
            world.take("q", 3).await;
            eventually("it goes with its consumer", async || world.status("q").await.is_none())
                .await;
            world.with(replicated()).await;
            assert_eq!(world.diagnose("q").await.summary(), [""; 0]);

            // These two are classic, and empty.
            for queue in ["q.dlq", "q.parked"] {
                replace(&node, world, queue, &replicated()).await;
            }
            assert!(world.diagnose("q").await.findings.is_empty());
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn a_source_queue_is_replaced_with_its_backlog() {
    let (_turn, home) = turn().await;
    let mut node = Node::new(home.path(), "").with_shovel();
    start_whole(&mut node).await;
    let test = async |world: &World| {
        let source = Queue::quorum("q").argument("x-delivery-limit", 0);
        world.with(Topology::new().replicated_work_queue(source, &one_rung())).await;
        world.send_numbers("q", 100).await;
        assert_eq!(world.diagnose("q").await.summary(), ["stall delivery-limit-zero q"]);

        replace(&node, world, "q", &replicated()).await;
        assert!(world.diagnose("q").await.findings.is_empty());
        assert_eq!((world.depth("q").await, world.depth("q.dlq").await), (100, 0));
    };
    node.world().await.run(test).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs RabbitMQ: run scripts/test"]
async fn the_management_api_is_reached_with_the_tls_settings() {
    let (_turn, home) = turn().await;
    let file = |name: &str| home.path().join(name).to_str().unwrap().to_owned();
    let issuer = authority("ours");
    std::fs::write(file("ca"), issuer.pem()).unwrap();
    for (role, name) in [("server", "broker.test"), ("client", "worker")] {
        let key = KeyPair::generate().unwrap();
        let certificate =
            CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &issuer);
        std::fs::write(file(role), certificate.unwrap().pem()).unwrap();
        std::fs::write(file(&format!("{role}.key")), key.serialize_pem()).unwrap();
    }
    let amqps = free_port();
    let https = free_port();
    let mut configuration = format!(
        "listeners.ssl.1 = 127.0.0.1:{amqps}\nmanagement.ssl.ip = 127.0.0.1\nmanagement.ssl.port = {https}\n"
    );
    for group in ["ssl_options", "management.ssl"] {
        for (key, name) in [("cacertfile", "ca"), ("certfile", "server"), ("keyfile", "server.key")]
        {
            configuration += &format!("{group}.{key} = {}\n", file(name));
        }
        configuration +=
            &format!("{group}.verify = verify_peer\n{group}.fail_if_no_peer_cert = true\n");
    }
    let mut node = Node::new(home.path(), &configuration);
    start_whole(&mut node).await;
    let world = node.world().await;
    world.with(replicated()).await;
    world.allow_management().await;

    let doctor = async |management: String| {
        let mut command = world.command(&["doctor", "q", "--management", &management]);
        command.envs([
            ("ACEMQ_URL", world.url_at(&format!("127.0.0.1:{amqps}")).replace("amqp:", "amqps:")),
            ("ACEMQ_TLS__CERTIFICATE_AUTHORITY", file("ca")),
            ("ACEMQ_TLS__CLIENT_CERTIFICATE", file("client")),
            ("ACEMQ_TLS__CLIENT_KEY", file("client.key")),
            ("ACEMQ_TLS__SERVER_NAME", "broker.test".to_owned()),
        ]);
        let mut process = Process::spawn(&mut command);
        (process.exit().await.code().unwrap(), process.err.text())
    };
    assert_eq!(doctor(format!("https://127.0.0.1:{https}")).await, (0, String::new()));
    // To the command this is another host, whose certificate must have its own name.
    let (code, error) = doctor(format!("https://localhost:{https}")).await;
    assert!(code == 1 && error.contains("not valid for name"), "{error}");
    let (code, error) = doctor(world.management.clone()).await;
    assert!(code == 2 && error.contains("must start with https://"), "{error}");
}
