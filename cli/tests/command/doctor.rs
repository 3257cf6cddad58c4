//! What `doctor` reads and prints. `tests/nodes/doctor.rs` follows its remedies.

use reqwest::Method;
use serde_json::{Value, json};
use tower_rabbitmq::*;

use crate::{
    command,
    diagnosis::Diagnosis,
    finish, run,
    support::{process::Process, *},
};

on_rabbitmq!(
    the_topologies_that_we_declare_pass,
    it_changes_nothing,
    queues_of_the_wrong_kind_are_found,
    a_suggested_policy_keeps_what_a_full_queue_does,
    amqp_alone_finds_arguments_and_says_what_it_left_out,
    amqp_alone_finds_missing_permissions_and_says_what_they_hide,
    the_amqp_login_serves_for_the_management_api,
    dead_letters_are_followed_through_any_route,
    bad_input_is_named_and_no_password_is_printed,
    odd_names_are_found_and_printed_safely,
    replicated_dead_letters_are_read_with_no_flag_once_no_limit_is_shown,
);

fn one_rung() -> RetryPolicy {
    RetryPolicy::fixed(2, secs(60))
}

const ONE_RUNG: [(&str, &str); 2] =
    [("ACEMQ_CONSUMER__RETRY__ENABLED", "1"), ("ACEMQ_CONSUMER__RETRY__INITIAL_DELAY", "1m")];

async fn the_topologies_that_we_declare_pass(world: &World) {
    let topology = Topology::new()
        .replicated_work_queue("q", &one_rung())
        .replicated_work_queue("no-retries", &once())
        .work_queue("q.retry.shared", &one_rung());
    world.with(topology).await;
    for queue in ["q", "no-retries"] {
        let diagnosis = world.diagnose(queue).await;
        assert!(diagnosis.findings.is_empty() && diagnosis.not_checked.is_empty(), "{diagnosis:?}");
    }
    let shared = world.diagnose("q.retry.shared").await;
    assert!(shared.ok && matches!(&shared.findings[..], [it] if it.id == "unreplicated"));

    let (code, output) =
        run(world, &format!("doctor q --management {}", world.administrator_url())).await;
    assert!(
        code == 0 && output.ends_with("nothing can be lost or stuck while the broker runs."),
        "{output}"
    );
}

async fn definitions(world: &World) -> Value {
    world.manage(Method::GET, "definitions/$", json!({})).await
}

async fn it_changes_nothing(world: &World) {
    // One look would drop these messages, and one subscription would delete the other queue.
    world.make_queue("q", json!({"x-queue-type": "quorum", "x-delivery-limit": 0})).await;
    world.make_queue("q.dlq", json!({"x-queue-type": "quorum", "x-delivery-limit": 0})).await;
    world.with(Topology::new().queue(Queue::classic("fleeting").auto_delete())).await;
    let queues = ["q", "q.dlq", "fleeting"];
    for queue in queues {
        world.send_numbers(queue, 2).await;
    }
    let before = definitions(world).await;

    for queue in ["q", "fleeting"] {
        assert!(!world.diagnose(queue).await.ok);
        assert!(!Diagnosis::of(world.command(&["doctor", queue]).envs(ONE_RUNG)).await.ok);
    }
    assert_eq!(run(world, "doctor typo").await.0, 3);

    assert_eq!(definitions(world).await, before);
    for queue in queues {
        assert!(world.take(queue, 2).await.iter().all(|it| !it.redelivered()), "{queue}");
    }
}

async fn queues_of_the_wrong_kind_are_found(world: &World) {
    let _owner = world.with(Topology::new().queue(Queue::classic("q").exclusive())).await;
    world.make_queue("q.dlq", json!({"x-queue-type": "stream"})).await;
    world.manage(Method::PUT, "queues/$/q.parked", json!({"durable": false})).await;
    let expected =
        ["loss exclusive q", "stall unsupported-queue-type q.dlq", "advice transient q.parked"];
    assert_eq!(world.diagnose("q").await.summary(), expected);
    assert_eq!(world.diagnose_by_amqp("q").await.summary()[..3], expected);
}

async fn a_suggested_policy_keeps_what_a_full_queue_does(world: &World) {
    let source = Queue::classic("q").argument("x-max-length", 5).as_written();
    world.with(Topology::new().work_queue(source, &one_rung())).await;
    world.set_policy("tidy", "^q$", json!({"expires": 3_600_000})).await;
    let diagnosis = world.diagnose("q").await;
    assert_eq!(diagnosis.summary(), ["loss queue-expires q", "advice drop-head q"]);
    assert!(diagnosis.findings[0].commands[0].ends_with(r#"'{"overflow":"drop-head"}'"#));
}

async fn amqp_alone_finds_arguments_and_says_what_it_left_out(world: &World) {
    let source = Queue::quorum("q").argument("x-delivery-limit", 3).single_active_consumer();
    let dead_letters = Queue::classic("q.dlq").argument("x-message-ttl", 5000).auto_delete();
    let rung = Queue::classic("q.retry.1m")
        .argument("x-message-ttl", 60_000)
        .argument("x-dead-letter-exchange", "acemq.retry")
        .argument("x-dead-letter-routing-key", "q");
    world.with(Topology::new().queue(source.as_written()).queue(dead_letters).queue(rung)).await;

    let diagnosis = Diagnosis::of(world.command(&["doctor", "q"]).envs(ONE_RUNG)).await;
    let expected = [
        "loss no-dead-letter-exchange q",
        "loss auto-delete q.dlq",
        "loss message-ttl q.dlq",
        "loss return-binding-missing q",
        "loss rung-at-most-once q.retry.1m",
        "stall side-queue-missing q.parked",
        "advice consumer-timeout q",
    ];
    assert_eq!(diagnosis.summary(), expected);
    assert_eq!(world.diagnose("q").await.summary(), expected);
    // It could displace a policy that AMQP does not show.
    assert!(
        diagnosis.findings.iter().flat_map(|it| &it.commands).all(|it| !it.contains("set_policy"))
    );

    let (code, output) = run(world, "doctor q").await;
    let left_out = output.split_once("Not checked:").unwrap().1;
    assert!(
        code == 6 && ["policies", "bindings", "rungs"].iter().all(|it| left_out.contains(it)),
        "{output}"
    );
}

async fn amqp_alone_finds_missing_permissions_and_says_what_they_hide(world: &World) {
    world.with_queue(&one_rung()).await;
    world.permit("^$", "^shop$", "^other$").await;
    let diagnosis = world.diagnose_by_amqp("q").await;
    assert_eq!(diagnosis.summary(), ["stall permission-missing q"]);
    assert!(diagnosis.findings[0].problem.contains(r#"read on "q", write on "amq.default""#));
    assert!(
        diagnosis.not_checked.iter().any(|it| it.contains("q.dlq") && it.contains("configure"))
    );
}

async fn the_amqp_login_serves_for_the_management_api(world: &World) {
    world.with_queue(&one_rung()).await;
    world.set_policy("short", "dlq$", json!({"message-ttl": 1000})).await;
    let (code, output) = run(world, &format!("doctor q --management {}", world.management)).await;
    assert!(code == 1 && output.contains("a tag such as `management`"), "{output}");

    world.allow_management().await;
    world.permit("^$", r"^amq\.default$", "^q$").await;
    for pasted in ["", "/", "/api/", "/#/queues", "\n"] {
        let mut doctor = world.command(&["doctor", "q"]);
        doctor.env("RABBITMQ_MANAGEMENT_URL", format!("{}{pasted}", world.management));
        let diagnosis = Diagnosis::of(&mut doctor).await;
        assert_eq!(diagnosis.summary(), ["loss message-ttl q.dlq"]);
        assert!(matches!(&diagnosis.not_checked[..], [it] if it.contains("administrator")));
    }
}

async fn dead_letters_are_followed_through_any_route(world: &World) {
    let with_alternate =
        Exchange::direct("alternating").argument("alternate-exchange", "amq.fanout");
    let topology = Topology::new()
        .queue("graveyard")
        .exchange(with_alternate)
        .exchange(Exchange::direct("chained"))
        .exchange(Exchange::direct("circular"))
        .bind("graveyard", "amq.topic", "dead.#")
        .bind("graveyard", "amq.fanout", "");
    world.with(topology).await;
    for (from, to) in [("chained", "amq.fanout"), ("circular", "circular")] {
        let path = format!("bindings/$/e/{from}/e/{to}");
        world.manage(Method::POST, &path, json!({"routing_key": "key"})).await;
    }

    let routes = [
        ("", "graveyard", true),
        ("", "absent", false),
        ("amq.topic", "dead.letter", true),
        ("amq.topic", "other", false),
        ("alternating", "key", true),
        ("chained", "key", true),
        ("circular", "key", false),
        ("absent", "key", false),
    ];
    for (number, (exchange, key, arrives)) in routes.into_iter().enumerate() {
        let queue = format!("q{number}");
        let arguments = json!({"x-message-ttl": 0, "x-dead-letter-exchange": exchange, "x-dead-letter-routing-key": key});
        world.make_queue(&queue, arguments).await;
        let findings = world.diagnose(&queue).await.summary();
        let is_unroutable = findings.contains(&format!("loss dead-letters-unroutable {queue}"));
        assert_eq!(is_unroutable, !arrives, "{exchange} {key}: {findings:?}");
        world.send([Outgoing::to_queue(&queue, arrives.to_string())]).await;
    }
    assert!(world.take("graveyard", 4).await.iter().all(|message| text(message) == "true"));
}

async fn bad_input_is_named_and_no_password_is_printed(world: &World) {
    world.with_queue(&once()).await;
    let host = world.management.trim_start_matches("http://");
    let closed = format!("127.0.0.1:{}", node::free_port());
    for (url, code, part) in [
        (format!("guest:hunter2@{host}"), 2, "must start with http"),
        (format!("http://guest:1/hunter2@{host}"), 2, "%2F"),
        (format!("http://guest:hunter2@{host}:x"), 2, "not valid"),
        (format!("http://guest:hunter2@{host}"), 1, "the login was refused"),
        (format!("http://guest:hunter2@{closed}"), 1, "refused"),
        (format!("https://guest:hunter2@{host}"), 1, "cannot read https://"),
        (format!("http://guest:guest@{host}/elsewhere"), 1, "is that the management API"),
    ] {
        let (actual, output) = run(world, &format!("doctor q --management {url}")).await;
        assert!(actual == code && output.contains(part), "{url}: {actual} {output}");
        assert!(!output.contains("hunter2") && !output.contains(PASSWORD), "{output}");
    }

    let mut help = command(world, "doctor --help");
    help.env("RABBITMQ_MANAGEMENT_URL", "http://guest:hunter2@localhost");
    assert!(!finish(Process::spawn(&mut help)).await.1.contains("hunter2"));
    let typo = format!("doctor typo --management {}", world.administrator_url());
    assert_eq!(run(world, &typo).await.0, 3);
}

async fn odd_names_are_found_and_printed_safely(world: &World) {
    world.set_policy("short", "dlq$", json!({"message-ttl": 1000})).await;
    for name in ["a/b?c#d&page=2 %2F+É", "..", "a\u{1b}[2J\u{7}\u{9b}\u{202e}z"] {
        world.with(Topology::new().work_queue(name, &one_rung())).await;
        assert_eq!(world.diagnose(name).await.summary(), [format!("loss message-ttl {name}.dlq")]);

        let mut doctor =
            world.command(&["doctor", name, "--management", &world.administrator_url()]);
        let output = finish(Process::spawn(&mut doctor)).await.1;
        let is_safe = |it: char| it == '\n' || it == 'É' || (' '..='~').contains(&it);
        assert!(output.contains("set_policy") && output.chars().all(is_safe), "{output:?}");
    }
}

async fn replicated_dead_letters_are_read_with_no_flag_once_no_limit_is_shown(world: &World) {
    world.with(Topology::new().replicated_work_queue("q", &once())).await;
    world.send_numbers("q.dlq", 2).await;
    world.allow_management().await;
    world.permit("^$", "^$", ".*").await;
    let look = async |flags: &str| {
        run(world, &format!("failures q --management {}{flags}", world.management)).await.0
    };
    assert_eq!(run(world, "failures q").await.0, 5);
    for _ in 0..22 {
        if world.is_before_4().await {
            assert_eq!((look("").await, look(" --risk-delivery-limit").await), (5, 0));
        } else {
            assert_eq!(look("").await, 0);
        }
    }

    // Each is seen at once, though the management API's statistics lag.
    world.set_operator_policy("cap", "dlq$", json!({"delivery-limit": 100})).await;
    assert_eq!(look("").await, 5);
    world.manage(Method::DELETE, "operator-policies/$/cap", json!({})).await;
    world.set_policy("cap", "dlq$", json!({"delivery-limit": 100})).await;
    assert_eq!((look("").await, look(" --risk-delivery-limit").await), (5, 0));
    world.set_policy("cap", "dlq$", json!({"delivery-limit": 0})).await;
    assert_eq!(look(" --risk-delivery-limit").await, 5);
    assert_eq!(world.depth("q.dlq").await, 2);
}
