//! The `tower-rabbitmq` command, as a process.

#[path = "../../../tests/support/diagnosis.rs"]
mod diagnosis;
#[path = "../../../tests/support/mod.rs"]
mod support;

mod browser;
mod console;
mod database;
mod doctor;
mod exceptions;
mod files;
mod foreign;
mod names;
mod partitions;
mod precedence;
mod selecting;
mod takeover;
mod truth;
mod virtual_host;

use std::{collections::BTreeSet, io::Write};

use serde_json::{Value, json};
use support::{process::*, *};
use tokio::process::Command;
use tower_rabbitmq::*;

on_rabbitmq!(
    a_hundred_thousand_failures_are_explained_and_survive_a_killed_replay,
    status_and_exit_codes,
    control_characters_never_reach_the_terminal,
    export_discard_and_import_come_full_circle,
    ctrl_c_stops_a_replay_in_good_order,
);

fn command(world: &World, args: &str) -> Command {
    world.command(&args.split(' ').collect::<Vec<_>>())
}

async fn finish(mut process: Process) -> (i32, String) {
    (process.exit().await.code().unwrap(), process.out.text() + &process.err.text())
}

async fn run(world: &World, args: &str) -> (i32, String) {
    finish(Process::spawn(&mut command(world, args))).await
}

async fn run_json(world: &World, args: &str) -> Value {
    let (code, output) = run(world, &format!("{args} --json")).await;
    assert_eq!(code, 0, "{output}");
    serde_json::from_str(&output).unwrap()
}

/// Runs a command, and holds it to this exit code and to these parts of its output.
async fn expect(world: &World, args: &str, code: i32, parts: &[&str]) {
    let (actual, output) = run(world, args).await;
    let has_parts = parts.iter().all(|part| output.contains(part));
    assert!(actual == code && has_parts, "{args}: {actual} {output}");
}

/// All that a command says which has changed a queue.
fn changed(world: &World, summary: &str) -> (i32, String) {
    (0, format!("{summary}tower-rabbitmq: using the virtual host {:?} on 127.0.0.1", world.name))
}

/// The lines of JSON on a command's standard output.
async fn json_lines(world: &World, args: &str) -> Vec<Value> {
    let mut process = Process::spawn(command(world, args).arg("--json"));
    assert!(process.exit().await.success(), "{args}: {}", process.err.text());
    process.out.all().iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A message for `queue` that has these headers, and nothing else of ours.
fn with_headers(queue: &str, body: &str, headers: &[(&str, &str)]) -> Outgoing {
    let mut properties = Properties::default();
    properties.headers = headers.iter().copied().collect();
    Outgoing::raw("", queue, properties, body.to_owned())
}

/// Fills the dead-letter queue of `q` with numbered messages that have this reason.
async fn kill(world: &World, numbers: std::ops::Range<usize>, reason: &str) {
    let headers = [("x-acemq-error", reason), ("x-acemq-type", "order")];
    world.send(numbers.map(|number| with_headers("q.dlq", &number.to_string(), &headers))).await;
}

fn managed(world: &World, args: &str) -> String {
    format!("{args} --management {}", world.administrator_url())
}

async fn take_bodies(world: &World, queue: &str) -> Vec<String> {
    let messages = world.take(queue, world.depth(queue).await).await;
    messages.iter().map(|message| text(message).to_owned()).collect()
}

async fn a_hundred_thousand_failures_are_explained_and_survive_a_killed_replay(world: &World) {
    let broker = world.with(Topology::new().work_queue(Queue::classic("q"), &once())).await;
    let fails = handler(|Json(number): Json<usize>| async move {
        match number % 4 {
            0 => Outcome::reject(format!("no customer {number}")),
            1 => Outcome::park("unknown currency"),
            _ => Outcome::retry("the ledger timed out"),
        }
    });
    let consumer = start(&broker, Consumer::new(&broker, "q").prefetch(1000), fails);
    world.send_numbers("q", 100_000).await;
    world.wait_for_depth("q.dlq", 75_000).await;
    world.wait_for_depth("q.parked", 25_000).await;
    consumer.stop().await;

    let groups = run_json(world, "failures q").await;
    let groups: Vec<_> = groups
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["count"], it["state"], it["reason"]]))
        .collect();
    let expected = [
        json!([50_000, "dead", "exhausted 1 attempt: the ledger timed out"]),
        json!([25_000, "dead", "the handler rejected it: no customer #"]),
        json!([25_000, "parked", "the handler parked it: unknown currency"]),
    ];
    assert_eq!(groups, expected);

    let mut replay = Process::spawn(&mut command(world, "replay q --reason ledger --rate 4000"));
    eventually("it is half way", async || world.depth("q").await >= 22_000).await;
    replay.kill().await;
    eventually("what it held is back", async || {
        world.depth("q").await + world.depth("q.dlq").await >= 75_000
    })
    .await;
    assert!(world.depth("q").await < 50_000);
    assert_eq!(run(world, "replay q --reason ledger --dead").await.0, 0);

    for (queue, remainders) in [("q", &[2, 3][..]), ("q.dlq", &[0]), ("q.parked", &[1])] {
        let messages = world.take(queue, world.depth(queue).await).await;
        let found: BTreeSet<usize> =
            messages.iter().map(|message| text(message).parse().unwrap()).collect();
        assert!(
            found
                .iter()
                .copied()
                .eq((0..100_000).filter(|number| remainders.contains(&(number % 4)))),
            "{queue}"
        );
        println!(
            "{queue}: {} messages, {} of them twice",
            found.len(),
            messages.len() - found.len()
        );
    }
}

async fn status_and_exit_codes(world: &World) {
    world
        .with(Topology::new().work_queue("q", &once()).replicated_work_queue("safe", &once()))
        .await;
    world.send_numbers("q.dlq", 3).await;

    let mut status = command(world, "status q");
    status
        .env("ACEMQ_CONSUMER__RETRY__ENABLED", "1")
        .env("ACEMQ_CONSUMER__RETRY__INITIAL_DELAY", "1m");
    let table = finish(Process::spawn(&mut status)).await.1;
    let words: Vec<_> = table.split_whitespace().collect();
    assert_eq!(
        words.join(" "),
        "QUEUE MESSAGES CONSUMERS q 0 0 q.dlq 3 0 q.parked 0 0 q.retry.1m missing"
    );
    assert_eq!(
        run_json(world, "status q").await[1],
        json!({"queue": "q.dlq", "exists": true, "messages": 3, "consumers": 0})
    );

    world.send_numbers("safe", 1).await;
    for (args, code, part) in [
        ("replay q --dry-run --limit 2 --newer-than 1h", 0, "would replay 2 of 3"),
        (
            &format!("status q --url {}", world.url.replace(PASSWORD, "hunter2")),
            1,
            "ACCESS_REFUSED",
        ),
        ("peek q --older-than soon", 2, "not a duration"),
        ("failures typo", 3, "no queue \"typo\""),
        ("replay q --type other", 4, "replayed 0 of 3"),
        ("peek --dead-letter-queue safe", 5, "--risk-delivery-limit"),
        ("peek --dead-letter-queue safe --risk-delivery-limit", 0, "no reason given"),
        ("--help", 0, "ACEMQ_URL"),
    ] {
        let (actual, output) = run(world, args).await;
        assert!(actual == code && output.contains(part), "{args}: {actual} {output}");
        assert!(!output.contains(PASSWORD) && !output.contains("hunter2"));
    }
    assert_eq!((world.depth("q").await, world.depth("q.dlq").await), (0, 3));
}

async fn control_characters_never_reach_the_terminal(world: &World) {
    world.with_queue(&once()).await;
    let nasty = "a\u{1b}[2J\u{7}\r\u{7f}\u{9b}\u{202e}z";
    let mut properties = Properties::default();
    properties.headers = ["x-acemq-id", "x-acemq-type", "x-acemq-error", nasty]
        .into_iter()
        .map(|name| (name, nasty))
        .collect();
    world.send([Outgoing::raw("", "q.dlq", properties, nasty)]).await;

    for args in ["failures q", "peek q", "failures q --json", "peek q --json", "export q"] {
        let output = run(world, args).await.1;
        assert!(
            output.contains("[2J")
                && output.chars().all(|it| it == '\n' || (' '..='~').contains(&it)),
            "{args}: {output:?}"
        );
    }
    assert_eq!(run_json(world, "peek q").await["body"], nasty);
}

async fn export_discard_and_import_come_full_circle(world: &World) {
    world.with_queue(&once()).await;
    let (fixture, folder) = ("../tests/fixtures/v1/export.jsonl", tempfile::tempdir().unwrap());
    let file = folder.path().join("saved.jsonl");
    assert_eq!(run(world, &format!("import q {fixture}")).await, changed(world, "imported 3 of 3"));
    assert_eq!(run(world, &format!("export q -o {}", file.display())).await.0, 0);
    assert_eq!(std::fs::read(&file).unwrap(), std::fs::read(fixture).unwrap());
    assert!(run(world, &format!("export q -o {}", file.display())).await.1.contains("exists"));

    for (answer, code, left) in [("", 5, 2), ("no\n", 5, 2), (" Y\r\n", 0, 0)] {
        let (input, mut keyboard) = std::io::pipe().unwrap();
        keyboard.write_all(answer.as_bytes()).unwrap();
        drop(keyboard);
        let (actual, output) =
            finish(Process::with_input(&mut command(world, "discard q --dead"), input)).await;
        assert!(actual == code && output.contains("Discard 2 failed messages"), "{output}");
        assert_eq!((world.depth("q.dlq").await, world.depth("q.parked").await), (left, 1));
    }
}

async fn ctrl_c_stops_a_replay_in_good_order(world: &World) {
    world.with_queue(&once()).await;
    world.send_numbers("q.dlq", 5000).await;
    let replay = Process::spawn(&mut command(world, "replay q --rate 50"));
    eventually("it begins", async || world.depth("q").await > 10).await;
    replay.signal(Signal::SIGINT);

    let (code, output) = finish(replay).await;
    let replayed = world.depth("q").await;
    let (_, expected) = changed(world, &format!("replayed {replayed} of 5000, then interrupted"));
    assert_eq!((code, output), (130, expected));
    assert_eq!(world.depth("q.dlq").await, 5000 - replayed);
}
