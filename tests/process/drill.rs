use serde_json::json;
use tower_rabbitmq::*;

use crate::support::{node::free_port, process::*, *};

on_rabbitmq!(
    each_order_is_obeyed,
    handlers_that_block_every_thread_are_cut_off_and_the_process_exits,
    a_second_signal_ends_the_process,
    a_message_that_aborts_the_process_is_parked_and_its_neighbours_are_handled,
);

#[tokio::test]
async fn the_probes_answer_and_sigterm_ends_it_well() {
    let address = format!("127.0.0.1:{}", free_port());
    let mut drill =
        drill("memory://", &[], &["--declare", "--probes", &address, "q"]).ready().await;
    for (path, expected) in [
        ("livez", "OK"),
        ("readyz", "OK"),
        ("health/acemq", r#""up""#),
        ("acemq-metrics", "acemq_consume_in_flight"),
        ("metrics", r#"acemq_connection_up{role="consuming"} 1"#),
        ("metrics", "acemq_consume_duration_bucket"),
    ] {
        let body = http()
            .get(format!("http://{address}/{path}"))
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        assert!(body.contains(expected), "{path}: {body}");
    }
    drill.terminate().await;
    assert_eq!(
        drill.report(),
        json!({"event": "report", "finished": true, "requeued": 0, "stranded": 0})
    );
}

#[tokio::test]
async fn failures_exit_with_one_and_the_cause() {
    for (settings, cause) in
        [(&[("PREFETCH", "lots")][..], "ACEMQ_CONSUMER__PREFETCH"), (&[], "no queue 'q'")]
    {
        let mut drill = drill("memory://", settings, &["q"]);
        assert_eq!(drill.exit().await.code(), Some(1));
        assert!(
            drill.err.text().contains(cause) && !drill.out.text().contains("ready"),
            "{}",
            drill.err.text()
        );
    }
}

#[tokio::test]
async fn a_dot_env_file_from_windows_is_read_beneath_the_environment() {
    let folder = tempfile::tempdir().unwrap();
    let file = "\u{feff}ACEMQ_URL=\"memory://\"\r\n\r\n# a comment\r\nexport ACEMQ_CONSUMER__PREFETCH=lots\r\n";
    std::fs::write(folder.path().join(".env"), file).unwrap();
    let mut command = example("drill");
    command
        .current_dir(folder.path())
        .env_remove("ACEMQ_URL")
        .env("ACEMQ_CONSUMER__PREFETCH", "5")
        .args(["--declare", "q"]);
    Process::spawn(&mut command).ready().await.terminate().await;
}

async fn each_order_is_obeyed(world: &World) {
    let settings = [("RETRY__ENABLED", "True"), ("RETRY__INITIAL_DELAY", "10ms")];
    let mut drill = drill(&world.url, &settings, &["--declare", "q", "next"]).ready().await;
    let orders = [
        json!({"id": "a", "publish_to": "next"}),
        json!({"id": "b", "then": "panic", "ok_from": 2}),
        json!({"id": "c", "then": "reject", "error": "no stock"}),
        json!({"id": "d", "then": "park"}),
        json!(["e"]),
    ];
    world.send(orders.map(|body| order("q", body))).await;

    assert_eq!(
        world.take_one("q.dlq").await.envelope().error(),
        Some("the handler rejected it: no stock")
    );
    world.take("q.parked", 2).await;
    drill.wait_for(1, r#""routing_key":"next""#).await;
    drill.wait_for(1, r#""attempt":2"#).await;
    drill.terminate().await;
}

async fn handlers_that_block_every_thread_are_cut_off_and_the_process_exits(world: &World) {
    let mut command = example("drill");
    command.env("ACEMQ_URL", &world.url).env("TOKIO_WORKER_THREADS", "2").args(["--declare", "q"]);
    command.env("ACEMQ_CONSUMER__CONCURRENCY", "3").env("ACEMQ_CONSUMER__SHUTDOWN_TIMEOUT", "0.5");
    let mut drill = Process::spawn(&mut command).ready().await;
    for (started, body) in [
        json!({"id": "a", "sleep_ms": 9_000_000}),
        json!({"id": "b", "block_ms": 9_000_000}),
        json!({"id": "c", "block_ms": 9_000_000}),
    ]
    .into_iter()
    .enumerate()
    {
        world.send([order("q", body)]).await;
        drill.wait_for(started + 1, r#""start""#).await;
    }

    drill.signal(Signal::SIGTERM);
    assert_eq!(drill.exit().await.code(), Some(1));
    assert_eq!(
        drill.report(),
        json!({"event": "report", "finished": false, "requeued": 0, "stranded": 3})
    );
    assert!(
        drill.err.text().contains(r#""q" cut short, 0 requeued, 3 stranded"#),
        "{}",
        drill.err.text()
    );
    assert!(world.take("q", 3).await.iter().all(Message::redelivered));
}

async fn a_second_signal_ends_the_process(world: &World) {
    let mut drill =
        drill(&world.url, &[("SHUTDOWN_TIMEOUT", "0")], &["--declare", "q"]).ready().await;
    world.send([order("q", json!({"id": "a", "block_ms": 9_000_000}))]).await;
    drill.wait_for(1, r#""start""#).await;

    drill.signal(Signal::SIGTERM);
    drill.err.nth(1, "shutting down").await.unwrap();
    drill.signal(Signal::SIGINT);
    assert_eq!(drill.exit().await.code(), Some(130));
    world.wait_for_depth("q", 1).await;
}

async fn a_message_that_aborts_the_process_is_parked_and_its_neighbours_are_handled(world: &World) {
    // With no dead-letter exchange, whatever reaches the delivery limit is gone.
    world.with(Topology::new().queue("q").queue(Queue::classic("q.parked"))).await;
    let body = |number| json!({"id": format!("n{number}"), "sleep_ms": if number == 7 { 5 } else { 30 }, "then": if number == 7 { "abort" } else { "ack" }});
    world.send((0..20).map(|number| order("q", body(number)))).await;

    let (mut output, mut crashes) = (String::new(), 0);
    let mut survivor = loop {
        let mut drill = drill(&world.url, &[("CONCURRENCY", "20")], &["q"]);
        tokio::select! {
            _ = drill.exit() => {}
            () = world.wait_for_depth("q.parked", 1) => break drill,
        }
        (output, crashes) = (output + &drill.out.text(), crashes + 1);
        assert!(crashes < 20);
        world.resting_depth("q").await;
    };
    let has_ended = |number| {
        (output.clone() + &survivor.out.text()).contains(&format!(r#""end","id":"n{number}""#))
    };
    eventually("the neighbours are handled", async || {
        (0..20).filter(|&number| has_ended(number)).count() == 19
    })
    .await;
    survivor.terminate().await;

    let parked = world.take_one("q.parked").await;
    assert!(
        text(&parked).contains("n7")
            && parked.envelope().error().unwrap().contains("delivered 10 times")
    );
    assert_eq!((crashes, world.resting_depth("q").await, world.depth("q.dlq").await), (10, 0, 0));
}
