//! What the command says is whole and true, and it does nothing risky unasked.

use axum::{Router, http::Uri};
use serde_json::{Value, json};
use tower_rabbitmq::{
    body::{BodyLayer, CompressionLayer, EncryptionLayer},
    *,
};

use crate::{diagnosis::Diagnosis, support::*, *};

on_rabbitmq!(
    an_operator_policy_with_a_key_for_another_type_is_seen,
    a_healthy_stream_passes,
    a_replay_that_its_queue_would_drop_is_refused,
    a_replay_of_unknown_size_stops_when_its_queue_is_full,
    messages_of_high_priority_are_each_seen_once,
    two_readers_that_move_messages_never_report_a_wrong_whole,
    ctrl_c_ends_a_command_whose_output_nobody_reads,
    a_hosts_ample_length_limit_is_advice_and_has_a_remedy_by_http,
    parked_messages_are_replayed_only_when_asked_for,
    a_body_is_searched_decompressed_and_the_unreadable_are_counted,
    status_has_the_rungs_the_delays_and_what_consumers_hold,
    a_workers_rungs_are_found_by_amqp_alone,
    a_delayed_retry_policy_is_named,
    a_workers_dead_letters_are_read_by_amqp_alone_under_any_policy,
    messages_that_are_moved_to_the_back_keep_their_order_reasons_and_ids,
);

fn replicated() -> Topology {
    Topology::new().replicated_work_queue("q", &RetryPolicy::fixed(2, secs(60)))
}

fn classic() -> Topology {
    Topology::new().work_queue(Queue::classic("q"), &once())
}

async fn an_operator_policy_with_a_key_for_another_type_is_seen(world: &World) {
    world.with(replicated()).await;
    world
        .set_operator_policy("short", "dlq$", json!({"message-ttl": 200, "queue-version": 2}))
        .await;
    kill(world, 0..1, "no").await;
    // RabbitMQ 3 passes over such a policy.
    let (left, findings) =
        if world.is_before_4().await { (1, &[][..]) } else { (0, &["loss message-ttl q.dlq"][..]) };
    world.wait_for_depth("q.dlq", left).await;
    assert_eq!(world.diagnose("q").await.summary(), findings);
}

async fn a_healthy_stream_passes(world: &World) {
    world.make_queue("s", json!({"x-queue-type": "stream"})).await;
    world.make_queue("short", json!({"x-queue-type": "stream", "x-max-age": "1h"})).await;
    assert_eq!(world.diagnose("s").await.summary(), [""; 0]);
    assert!(world.diagnose_by_amqp("s").await.ok);
    assert_eq!(world.diagnose("short").await.summary(), ["advice stream-retention short"]);
}

async fn a_hosts_ample_length_limit_is_advice_and_has_a_remedy_by_http(world: &World) {
    world.with(replicated()).await;
    world
        .set_policy("hosted", "", json!({"max-length": 8_000_000, "overflow": "reject-publish"}))
        .await;
    let diagnosis = world.diagnose("q").await;
    assert!(diagnosis.ok && diagnosis.summary().len() == 3, "{diagnosis:#?}");

    world.set_operator_policy("tight", "parked$", json!({"max-length": 10})).await;
    world.delete_queue("q.dlq").await;
    world.delete_exchange("acemq.retry").await;
    for round in 0..2 {
        let diagnosis = world.diagnose("q").await;
        assert_eq!(diagnosis.ok, round > 0, "{diagnosis:#?}");
        for line in diagnosis.findings.iter().flat_map(|it| &it.api_commands) {
            let mut shell = Command::new("sh");
            let output = shell
                .args(["-ec", line])
                .env("API_LOGIN", "guest:guest")
                .env("no_proxy", "*")
                .output()
                .await
                .unwrap();
            assert!(output.status.success() && !line.contains("guest"), "{line}: {output:?}");
        }
    }
    assert_eq!(world.diagnose("q").await.summary(), [""; 0]);
}

async fn parked_messages_are_replayed_only_when_asked_for(world: &World) {
    world.with(classic()).await;
    let park =
        async |id: &str| world.send([with_headers("q.parked", id, &[("x-acemq-id", id)])]).await;
    kill(world, 0..2, "no").await;
    park("a").await;
    expect(world, "replay q --dry-run", 0, &["would replay 2 of 2"]).await;
    expect(world, "replay q", 0, &["replayed 2 of 2", r#""q.parked" has 1"#, "--parked"]).await;
    expect(world, "replay q --body a", 4, &["--parked"]).await;
    expect(
        world,
        "replay q --dead-letter-queue q.parked --parked-queue q.parked",
        2,
        &["--dead --parked"],
    )
    .await;
    assert_eq!(take_bodies(world, "q").await, ["0", "1"]);

    for asking in ["--parked", "--dead --parked", "--id a"] {
        expect(world, &format!("replay q {asking}"), 0, &["replayed 1 of 1"]).await;
        park("a").await;
    }
}

async fn a_body_is_searched_decompressed_and_the_unreadable_are_counted(world: &World) {
    world.with(classic()).await;
    let compressing = BodyLayer::new().compression(CompressionLayer::zstd());
    let keys = "k=AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=".parse().unwrap();
    let encrypting = BodyLayer::new().encryption(EncryptionLayer::new(keys));
    let padded = |size| Outgoing::to_queue("q.dlq", "ac".repeat(size) + "me");
    let encoded = [
        compressing.encode(padded(1000)),
        compressing.encode(padded(1_000_000)),
        encrypting.encode(padded(1)),
    ];
    let encoded = futures_util::future::try_join_all(encoded).await.unwrap();
    world.send(encoded.into_iter().chain([padded(1), Outgoing::to_queue("q.dlq", "other")])).await;

    let shown = json_lines(world, "peek q --limit 1").await;
    assert!(shown[0]["body"].as_str().unwrap().ends_with("acacme"));
    expect(
        world,
        "replay q --body acme",
        0,
        &["replayed 3 of 5", "left out 1 whose bodies cannot be searched"],
    )
    .await;
}

async fn status_has_the_rungs_the_delays_and_what_consumers_hold(world: &World) {
    let (service, mut calls) = scripted();
    let broker = world
        .with(Topology::new().replicated_work_queue("q", &RetryPolicy::fixed(2, secs(4000))))
        .await;
    world.make_queue("tower-rabbitmq.delay.1h", json!({})).await;
    world.make_queue("tower-rabbitmq.delay.7d", json!({})).await;
    world.send_numbers("tower-rabbitmq.delay.1h", 3).await;
    world.send_numbers("q.retry.4000s", 221).await;
    world.send_numbers("q", 17).await;
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(15), service);
    let mut held = Vec::new();
    for _ in 0..15 {
        held.push(calls.next().await);
    }
    let expected = json!([
        ["q", 2, 15],
        ["q.dlq", 0, 0],
        ["q.parked", 0, 0],
        ["q.retry.4000s", 221, 0],
        ["tower-rabbitmq.delay.1h", 3, 0]
    ]);
    let figures = async || -> Value {
        let rows = run_json(world, &managed(world, "status q")).await;
        rows.as_array()
            .unwrap()
            .iter()
            .map(|it| json!([it["queue"], it["messages"], it["unacked"]]))
            .collect()
    };
    eventually("the broker has counted them", async || figures().await == expected).await;
    broker.shutdown().trigger();
    held.into_iter().for_each(|call| drop(call.ack()));
    consumer.stop().await;
}

async fn a_workers_rungs_are_found_by_amqp_alone(world: &World) {
    let slower = [
        ("ACEMQ_CONSUMER__RETRY__INITIAL_DELAY", "20"),
        ("ACEMQ_CONSUMER__RETRY__MAX_ATTEMPTS", "3"),
    ];
    // An unsafe rung that someone else has made, beside which the worker makes a twin.
    let arguments = json!({"x-message-ttl": 20_000, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q"});
    world.make_queue("q.retry.20s", arguments).await;
    let (broker, idle) = (world.connect(Shutdown::new()).await, handler(async || {}));
    let workers = Supervisor::new(&broker)
        .worker(Worker::new("q", idle.clone()))
        .worker(Settings::from_vars(slower).unwrap().worker("slow", idle));
    let workers = tokio::spawn(workers.run());
    broker.subscribed().await.unwrap();
    broker.shutdown().trigger();
    workers.await.unwrap().unwrap();
    world.send_numbers("q.retry.320s", 3).await;

    let rungs_of = async |queue: &str, vars: &[(&str, &str)]| -> Value {
        let mut status = world.command(&["status", queue, "--json"]);
        let output = status.envs(vars.iter().copied()).output().await.unwrap();
        let rows: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        rows[3..].iter().map(|it| json!([it["queue"], it["messages"]])).collect()
    };
    let usual = json!([
        ["q.retry.5s", 0],
        ["q.retry.20s", 0],
        ["q.retry.20s.safe", 0],
        ["q.retry.80s", 0],
        ["q.retry.320s", 3]
    ]);
    assert_eq!(rungs_of("q", &[]).await, usual);
    assert_eq!(
        rungs_of("slow", &slower).await,
        json!([["slow.retry.20s", 0], ["slow.retry.80s", 0]])
    );

    // With these, a stack of one's own would also have a rung of 40 s.
    let capped = [
        slower[0],
        ("ACEMQ_CONSUMER__RETRY__MAX_ATTEMPTS", "4"),
        ("ACEMQ_CONSUMER__RETRY__MAX_DELAY", "80"),
        ("ACEMQ_CONSUMER__RETRY__WAIT_IN_BROKER_FROM", "20"),
    ];
    assert_eq!(rungs_of("slow", &capped).await, rungs_of("slow", &slower).await);

    world.delete_queue("q.retry.20s.safe").await;
    let found = world.diagnose_by_amqp("q").await.summary();
    assert!(found.contains(&"loss rung-at-most-once q.retry.20s".to_owned()), "{found:?}");
}

/// These keys are RabbitMQ 4.3's, and an older one refuses them. So this adds them to its answers.
async fn api_that_adds_a_delayed_retry(world: &World) -> String {
    let real = world.management.clone();
    let pass_on = move |uri: Uri| async move {
        let request = http().get(format!("{real}{uri}")).basic_auth("guest", Some("guest"));
        let answer = request.send().await.unwrap();
        let (status, text) = (answer.status(), answer.text().await.unwrap());
        (
            status,
            text.replace(
                r#""consumer-timeout":7200000"#,
                r#""delayed-retry-type":"all","delayed-retry-min":60000"#,
            ),
        )
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().fallback(pass_on)).into_future());
    url
}

async fn a_delayed_retry_policy_is_named(world: &World) {
    world.with(replicated()).await;
    world.set_policy("later", "dlq$", json!({"consumer-timeout": 7_200_000})).await;
    let api = api_that_adds_a_delayed_retry(world).await;
    let diagnosis = Diagnosis::of(&mut world.command(&["doctor", "q", "--management", &api])).await;
    assert_eq!(diagnosis.summary(), ["advice delayed-retry q.dlq"]);
    let where_they_are = [
        r#""q.dlq" hides a message for a while after a look"#,
        r#"delayed-retry-min 60000 in the policy "later""#,
    ];
    expect(world, &format!("peek q --management {api}"), 4, &where_they_are).await;
}

async fn a_workers_dead_letters_are_read_by_amqp_alone_under_any_policy(world: &World) {
    let broker = world.connect(Shutdown::new()).await;
    let worker = tokio::spawn(
        Worker::new("q", handler(async || Outcome::reject("no"))).concurrency(1).run(&broker),
    );
    broker.subscribed().await.unwrap();
    world.send_numbers("q", 20).await;
    world.wait_for_depth("q.dlq", 20).await;
    broker.shutdown().trigger();
    worker.await.unwrap().unwrap();
    if world.is_before_4().await {
        return expect(world, "failures q", 5, &["--risk-delivery-limit"]).await;
    }

    world.set_policy("unseen", "dlq$", json!({"delivery-limit": 1})).await;
    for look in
        ["failures q", "peek q --limit 3", "export q", "replay q --dry-run", "failures q --body 7"]
    {
        expect(world, look, 0, &[]).await;
        expect(world, look, 0, &[]).await;
    }
    expect(world, "replay q --body 7", 0, &["replayed 2 of 20"]).await;
    expect(world, "discard q --limit 1 --yes", 0, &["discarded 1 of 18"]).await;
    assert_eq!((world.depth("q").await, world.resting_depth("q.dlq").await), (2, 17));

    world.permit(".*", "^$", ".*").await;
    expect(world, "failures q", 5, &["--management"]).await;
}

async fn messages_that_are_moved_to_the_back_keep_their_order_reasons_and_ids(world: &World) {
    world.with(replicated()).await;
    let expiring = json!({"x-message-ttl": 0, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "q.dlq"});
    world.make_queue("brief", expiring).await;
    world.send([with_headers("brief", "first", &[])]).await;
    world.wait_for_depth("q.dlq", 1).await;
    kill(world, 0..600, "no").await;
    if world.is_before_4().await {
        return expect(world, "peek q", 5, &[]).await;
    }
    let look = async || {
        let lines = json_lines(world, "peek --dead-letter-queue q.dlq --limit 2").await;
        lines
            .iter()
            .map(|it| json!([it["id"], it["reason"], it["queue"], it["body"]]))
            .collect::<Value>()
    };
    let at_first = look().await;
    assert_eq!(at_first[0][1], "the broker dead-lettered it: expired");
    assert_eq!(look().await, at_first);
    let numbers = (0..600).map(|it| it.to_string());
    assert!(
        take_bodies(world, "q.dlq")
            .await
            .into_iter()
            .eq(["first".to_owned()].into_iter().chain(numbers))
    );
}

#[tokio::test(start_paused = true)]
async fn a_replay_needs_no_permission_on_its_queue_where_asking_takes_one() {
    let world = World::memory();
    let (broker, memory) = (world.with(classic()).await, world.memory.as_ref().unwrap());
    kill(&world, 0..3, "no").await;
    memory.behave_as(memory::Version::V4_3);
    for access in [memory::Access::Configure, memory::Access::Write, memory::Access::Read] {
        memory.refuse_access(access, "q", true);
    }
    assert_eq!(broker.queue_status("q").await.unwrap_err().kind(), ErrorKind::AccessRefused);

    let failures = replay::Failures::of(&broker, "q");
    let seen: Vec<_> =
        failures.status(&once()).await.unwrap().into_iter().map(|(name, _)| name).collect();
    assert_eq!(seen, ["q.dlq", "q.parked"]);
    assert_eq!(failures.replay().await.unwrap().matched, 3);
    assert_eq!(memory.messages("q").len(), 3);
}

async fn a_replay_that_its_queue_would_drop_is_refused(world: &World) {
    world.make_queue("q", json!({"x-max-length": 3})).await;
    world.make_queue("q.dlq", json!({})).await;
    let failed_on = [("tower-rabbitmq-failed-on", "q")];
    world.send((0..10).map(|_| with_headers("q.dlq", "", &failed_on))).await;
    for args in [
        "replay q".to_owned(),
        "replay q --dry-run".to_owned(),
        managed(world, "replay q --limit 4"),
    ] {
        expect(world, &args, 5, &["room for 3"]).await;
    }
    let refusal = replay::Failures::of(world.observer().await, "q").replay().await.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::NoRoom);
    expect(world, "replay q --limit 2", 0, &["replayed 2 of 10"]).await;
    world.set_policy("brief", "^q$", json!({"message-ttl": 600_000})).await;
    for args in ["replay q --limit 1", "replay --dead-letter-queue q.dlq --limit 1"] {
        expect(world, &managed(world, args), 5, &["no consumer"]).await;
    }
    assert_eq!((world.depth("q").await, world.depth("q.dlq").await), (2, 8));
}

async fn a_replay_of_unknown_size_stops_when_its_queue_is_full(world: &World) {
    let quorum =
        json!({"x-queue-type": "quorum", "x-max-length": 3, "x-overflow": "reject-publish-dlx"});
    world.make_queue("q", quorum).await;
    world.make_queue("q.dlq", json!({})).await;
    let failed = |id: String| {
        with_headers("q.dlq", &id, &[("tower-rabbitmq-failed-on", "q"), ("x-acemq-id", &id)])
    };
    world.send((0..10).map(|id| failed(id.to_string()))).await;

    expect(world, "peek q --id 10", 4, &["none of 10 failed messages matches"]).await;
    expect(world, "replay q --id 9", 0, &["replayed 1 of 10"]).await;
    expect(world, "replay --dead-letter-queue q.dlq", 5, &["stopped after 2", "room for 2"]).await;
    expect(world, &managed(world, "replay --dead-letter-queue q.dlq"), 5, &["room for 0"]).await;
    assert_eq!(take_bodies(world, "q").await, ["9", "0", "1"]);
    assert_eq!(world.depth("q.dlq").await, 7);
}

async fn messages_of_high_priority_are_each_seen_once(world: &World) {
    world.with(replicated()).await;
    world
        .send((0..300).map(|number| {
            Outgoing::to_queue("q.dlq", Json(number)).priority(if number < 5 { 9 } else { 4 })
        }))
        .await;
    if world.is_before_4().await {
        return expect(world, "export q", 5, &[]).await;
    }
    for _ in 0..2 {
        let lines = json_lines(world, "export q").await;
        let seen: BTreeSet<_> = lines.iter().map(|it| it["body"].to_string()).collect();
        assert_eq!(
            (
                lines.len(),
                seen.len(),
                lines.iter().filter(|it| it["properties"]["priority"] == 9).count()
            ),
            (300, 300, 5)
        );
    }
    expect(world, "replay q --limit 1", 0, &[]).await;
    let replayed = world.take_one("q").await;
    assert!(
        replayed.properties().priority == Some(9)
            && replayed.properties().headers.get("tower-rabbitmq-moved").is_none()
    );
}

async fn two_readers_that_move_messages_never_report_a_wrong_whole(world: &World) {
    world.with(replicated()).await;
    kill(world, 0..2000, "no").await;
    let refusal = if world.is_before_4().await { "--risk-delivery-limit" } else { "run it again" };
    let export = async || {
        let mut process = Process::spawn(&mut command(world, "export q"));
        let is_done = process.exit().await.success();
        let (lines, said) = (process.out.all(), process.err.text());
        assert_eq!(BTreeSet::from_iter(&lines).len(), lines.len());
        assert!(
            if is_done {
                lines.len() == 2000 || said.contains("another reader")
            } else {
                said.contains(refusal)
            },
            "{said}"
        );
    };
    tokio::join!(export(), export());
    world.wait_for_depth("q.dlq", 2000).await;
}

async fn ctrl_c_ends_a_command_whose_output_nobody_reads(world: &World) {
    world.with(classic()).await;
    kill(world, 0..2000, &"no".repeat(1000)).await;
    let mut unread = command(world, "export q")
        .stdout(std::process::Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    eventually("it holds some", async || world.depth("q.dlq").await < 1800).await;
    let process = nix::unistd::Pid::from_raw(unread.id().unwrap() as i32);
    nix::sys::signal::kill(process, nix::sys::signal::Signal::SIGINT).unwrap();
    assert_eq!(unread.wait().await.unwrap().code(), Some(130));
    world.wait_for_depth("q.dlq", 2000).await;
}
