//! The command acts on the messages that were meant, and says when it looked in the wrong place.

use std::{
    io::Write,
    time::{SystemTime, UNIX_EPOCH},
};

use serde_json::json;
use tower_rabbitmq::*;

use crate::{
    command, expect, finish, json_lines, run,
    support::{process::Process, *},
    take_bodies, with_headers,
};

on_rabbitmq!(
    an_age_is_right_in_any_unit_and_unknown_if_it_makes_no_sense,
    a_dead_letter_is_as_old_as_its_producer_says,
    a_parked_message_with_no_id_or_time_can_be_selected_by_both,
    looks_at_a_quorum_queue_do_not_change_an_id,
    a_side_queue_given_as_the_queue_is_pointed_out,
    dead_letters_that_go_elsewhere_are_pointed_out,
    what_is_printed_selects_its_messages,
    a_header_or_the_text_of_a_body_selects,
    discard_deletes_only_what_it_asked_about,
    a_dead_letter_that_was_moved_and_rejected_belongs_to_its_last_queue,
);

const THREE_DAYS: u64 = 3 * 86_400;

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

fn stamped(queue: &str, body: &str, timestamp: u64) -> Outgoing {
    let mut message = with_headers(queue, body, &[]);
    message.properties_mut().timestamp = Some(timestamp);
    message
}

async fn an_age_is_right_in_any_unit_and_unknown_if_it_makes_no_sense(world: &World) {
    world.with_queue(&once()).await;
    for (body, time) in [("old", now() - THREE_DAYS), ("new", now())] {
        for time in [1, 1_000, 1_000_000, 1_000_000_000].map(|unit| time * unit) {
            let by_header =
                with_headers("q.parked", body, &[("x-acemq-first-seen", &time.to_string())]);
            world.send([stamped("q.parked", body, time), by_header]).await;
        }
    }
    let dotnet_ticks = (now() + 62_135_596_800) * 10_000_000;
    let senseless = [0, 7, now() + THREE_DAYS, dotnet_ticks, u64::MAX];
    world.send(senseless.map(|time| stamped("q.parked", "unknown", time))).await;

    expect(world, "discard q --newer-than 1h --yes", 0, &["discarded 8 of 21"]).await;
    let old = json_lines(world, "peek q --older-than 1h").await;
    assert!(old.len() == 8 && old.iter().all(|it| it["body"] == "old"), "{old:?}");
    assert_eq!(take_bodies(world, "q.parked").await, [&["old"; 8][..], &["unknown"; 5]].concat());
}

async fn a_dead_letter_is_as_old_as_its_producer_says(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, handler(|| async { Outcome::reject("no") }));
    world.send([stamped("q", "old", now() - THREE_DAYS)]).await;
    world.wait_for_depth("q.dlq", 1).await;
    consumer.stop().await;

    expect(world, "discard q --newer-than 1h --yes", 4, &["discarded 0 of 1"]).await;
    expect(world, "peek q", 0, &["3d old"]).await;
}

async fn a_parked_message_with_no_id_or_time_can_be_selected_by_both(world: &World) {
    let broker = world.with_queue(&once()).await;
    let consumer = consume(&broker, handler(|| async { Outcome::park("what") }));
    world.send(["one", "two"].map(|body| with_headers("q", body, &[]))).await;
    world.wait_for_depth("q.parked", 2).await;
    consumer.stop().await;

    let seen = json_lines(world, "peek q").await;
    let second = seen.iter().find(|it| it["body"] == "two").unwrap()["id"].as_str().unwrap();
    expect(world, &format!("replay q --id {second}"), 0, &["replayed 1 of 2"]).await;
    let replayed = world.take_one("q").await;
    assert_eq!(text(&replayed), "two");
    assert!(!replayed.properties().headers.contains_key("tower-rabbitmq-failed-at"));
    expect(world, "discard q --newer-than 1h --yes", 0, &["discarded 1 of 1"]).await;
}

async fn looks_at_a_quorum_queue_do_not_change_an_id(world: &World) {
    world.with(Topology::new().replicated_work_queue("q", &once())).await;
    world.send([with_headers("q.parked", "one", &[])]).await;
    let mut ids = Vec::new();
    for _ in 0..3 {
        ids.push(json_lines(world, "peek q --risk-delivery-limit").await[0]["id"].clone());
    }
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
}

async fn a_side_queue_given_as_the_queue_is_pointed_out(world: &World) {
    world
        .with(Topology::new().work_queue("q", &once()).queue(Queue::quorum("q_error").as_written()))
        .await;
    for queue in ["q.dlq", "q.parked", "q_error"] {
        world.send_numbers(queue, 1).await;
    }
    for action in ["failures", "peek", "replay", "export", "discard"] {
        for queue in ["q.dlq", "q.parked"] {
            expect(world, &format!("{action} {queue}"), 3, &["they failed on, \"q\""]).await;
        }
        expect(world, &format!("{action} q_error"), 3, &["--dead-letter-queue"]).await;
    }
    expect(world, "failures q --dead-letter-queue typo", 3, &["no queue \"typo\""]).await;
    expect(world, "discard q --dead-letter-queue q --yes", 2, &["its own"]).await;
}

async fn dead_letters_that_go_elsewhere_are_pointed_out(world: &World) {
    let by_argument = Queue::classic("a").argument("x-dead-letter-exchange", "amq.fanout");
    let topology = ["a.dlq", "p", "p.dlq", "graveyard"]
        .map(Queue::classic)
        .into_iter()
        .fold(Topology::new().queue(by_argument), Topology::queue);
    world.with(topology.bind("graveyard", "amq.fanout", "").work_queue("q", &once())).await;
    world.set_policy("dead", "^p$", json!({"dead-letter-exchange": "amq.fanout"})).await;
    let management = format!("--management {}", world.administrator_url());

    expect(world, "failures a", 3, &["\"amq.fanout\"", "--dead-letter-queue"]).await;
    for queue in ["a", "p"] {
        expect(world, &format!("failures {queue} {management}"), 3, &["\"graveyard\""]).await;
    }
    expect(world, "failures p", 0, &["\"p.dlq\"", "a policy", "--management"]).await;
    expect(world, &format!("failures q {management}"), 0, &["\"q.dlq\" or \"q.parked\""]).await;

    world.send_numbers("p.dlq", 1).await;
    expect(world, &format!("failures p {management}"), 0, &["no reason", "\"graveyard\""]).await;
}

async fn what_is_printed_selects_its_messages(world: &World) {
    world.with_queue(&once()).await;
    let long = format!("{} abcdefgh", "x".repeat(195));
    let reasons = ["No customer N-{} here", "line {}\n\tat Main", "one\nof a kind", &(long + "{}")];
    for reason in reasons {
        let failed = |number: usize| {
            let reason = reason.replace("{}", &number.to_string());
            let headers = [("x-acemq-error", &*reason), ("x-acemq-type", "a\tb")];
            with_headers("q.dlq", "", &headers)
        };
        world.send((1..=3).map(failed)).await;
    }

    let table = run(world, "failures q").await.1;
    let column = table.find("REASON").unwrap();
    let rows: Vec<_> = table.lines().skip(1).collect();
    assert_eq!(rows.len(), reasons.len(), "{table}");
    for row in rows {
        let mut replay = command(world, r"replay q --dry-run --type a\tb --reason");
        let result = finish(Process::spawn(replay.arg(&row[column..]))).await;
        assert_eq!(result, (0, "would replay 3 of 12".to_owned()), "{row}");
    }
    expect(world, "replay q --dry-run --reason N-2", 0, &["would replay 1 of 12"]).await;
}

async fn a_header_or_the_text_of_a_body_selects(world: &World) {
    world.with_queue(&once()).await;
    let mut counted = with_headers("q.dlq", "Gamma", &[("tenant", "northern")]);
    counted.properties_mut().headers.insert("retries", 3);
    let north = with_headers("q.dlq", "alpha", &[("tenant", "north"), ("query", "a=b")]);
    let binary = Outgoing::raw("", "q.dlq", Properties::default(), &b"\xffalpha\xff"[..]);
    world
        .send([north, with_headers("q.dlq", "beta", &[("tenant", "south")]), counted, binary])
        .await;

    for (selection, count) in [
        ("--header tenant=north", 1),
        ("--header tenant", 3),
        ("--header query=a=b", 1),
        ("--header retries=3", 1),
        ("--header tenant=north --header retries=3", 0),
        ("--body alpha", 2),
        ("--body gamma", 0),
        ("--body alpha --header tenant", 1),
    ] {
        let output = run(world, &format!("replay q --dry-run {selection}")).await.1;
        assert_eq!(output, format!("would replay {count} of 4"), "{selection}");
    }
    expect(world, "discard q --yes --body=", 2, &["--body"]).await;
    expect(world, "discard q --yes --header =north", 2, &["--header"]).await;
}

async fn discard_deletes_only_what_it_asked_about(world: &World) {
    world.with_queue(&once()).await;
    world.send([with_headers("q.parked", "counted", &[])]).await;
    let (input, mut keyboard) = std::io::pipe().unwrap();
    let (screen, question) = std::io::pipe().unwrap();
    let mut discard = command(world, "discard q").stdin(input).stderr(question).spawn().unwrap();
    let mut screen = std::io::BufReader::new(screen);
    let asked = move || (std::io::BufRead::skip_until(&mut screen, b'?').unwrap(), screen);
    let _screen = tokio::task::spawn_blocking(asked).await.unwrap();

    world.send([with_headers("q.dlq", "later", &[])]).await;
    keyboard.write_all(b"y\n").unwrap();
    assert!(discard.wait().await.unwrap().success());
    assert_eq!((world.depth("q.dlq").await, world.depth("q.parked").await), (1, 0));
}

async fn a_dead_letter_that_was_moved_and_rejected_belongs_to_its_last_queue(world: &World) {
    world.with_queue(&once()).await;
    let outdated = [("x-acemq-error", "long ago"), ("tower-rabbitmq-failed-on", "first")];
    world.send([with_headers("q", "moved", &outdated)]).await;
    crate::foreign::reject_one(world, "q").await;
    world.wait_for_depth("q.dlq", 1).await;

    expect(world, "failures q", 0, &["the broker dead-lettered it: rejected"]).await;
    expect(world, "replay q", 0, &["replayed 1 of 1"]).await;
}
