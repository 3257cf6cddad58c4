//! Numbered messages under steady load, and an account of what `drill` did with each.

use std::{collections::HashMap, fmt};

use serde_json::{Value, json};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tower_rabbitmq::*;

use super::{
    eventually, ms,
    process::{Lines, Process, drill, order},
    secs,
};

/// The shortest programs, as `drill`'s option and a queue. An operator has made those named `theirs`.
pub const SHORT_PROGRAMS: [(&str, &str); 4] = [
    ("--bare", "bare"),
    ("--bare", "bare-theirs"),
    ("--worker", "worker"),
    ("--worker", "worker-theirs"),
];

/// What must exist before [`SHORT_PROGRAMS`] start. A worker makes a queue of ours by itself.
pub fn queues_of_short_programs() -> Topology {
    let theirs = |name| Queue::quorum(name).argument("x-delivery-limit", 3).as_written();
    Topology::new().queue("bare").queue(theirs("bare-theirs")).queue(theirs("worker-theirs"))
}

pub struct Ledger {
    stop: CancellationToken,
    load: JoinHandle<Vec<String>>,
    outputs: Vec<Lines>,
    url: String,
    short_programs: &'static [(&'static str, &'static str)],
}

#[derive(Debug)]
pub struct Account {
    pub confirmed: usize,
    pub duplicates: usize,
}

impl Ledger {
    /// Publishes to `q` and the queues of [`SHORT_PROGRAMS`] in turn, until the account is drawn.
    /// Every tenth message fails once, where the program has retries.
    pub async fn open(url: &str) -> Self {
        Self::start(url, &SHORT_PROGRAMS, 10, |_, message| message).await
    }

    /// Publishes to `q` alone, with each message and its number put through `edit` first. None fails.
    pub async fn open_with(url: &str, edit: fn(usize, Outgoing) -> Outgoing) -> Self {
        Self::start(url, &[], usize::MAX, edit).await
    }

    async fn start(
        url: &str,
        short_programs: &'static [(&str, &str)],
        failing_one_in: usize,
        edit: fn(usize, Outgoing) -> Outgoing,
    ) -> Self {
        let broker =
            Broker::builder(url).confirm_timeout(secs(5)).connect(&Shutdown::new()).await.unwrap();
        if !short_programs.is_empty() {
            broker.declare(queues_of_short_programs()).await.unwrap();
        }
        let queues = queues(short_programs);
        let order_and_run = move |number: usize| {
            let (queue, turn) = (queues[number % queues.len()], number / queues.len());
            let fails = (turn + 1).is_multiple_of(failing_one_in) && !queue.starts_with("bare");
            let (id, ok_from) = (format!("{queue}:{number}"), if fails { 2 } else { 1 });
            let body =
                json!({"id": id, "sleep_ms": turn % 20, "then": "retry", "ok_from": ok_from});
            (edit(number, order(queue, body)), format!("{id}/{ok_from}"))
        };
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let load = tokio::spawn(async move {
            let (mut confirmed, mut pace) = (Vec::new(), tokio::time::interval(ms(40)));
            pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            for first in (0..).step_by(20).take_while(|_| !stopped.is_cancelled()) {
                pace.tick().await;
                let (orders, runs): (Vec<_>, Vec<_>) =
                    (first..first + 20).map(&order_and_run).unzip();
                let results = broker.publisher().send_all(orders).await;
                let sent = runs.into_iter().zip(results).filter(|(_, result)| result.is_ok());
                confirmed.extend(sent.map(|(run, _)| run));
            }
            confirmed
        });
        Self { stop, load, outputs: Vec::new(), url: url.to_owned(), short_programs }
    }

    /// Starts a replica whose one retry for `q` is on a rung of a second.
    pub async fn replica(&mut self, declare: bool) -> Process {
        let settings = [
            ("CONCURRENCY", "8"),
            ("PREFETCH", "50"),
            ("DECLARE", if declare { "true" } else { "false" }),
            ("RETRY__ENABLED", "true"),
            ("RETRY__MAX_ATTEMPTS", "2"),
            ("RETRY__WAIT_IN_BROKER_FROM", "1"),
        ];
        let options = self.short_programs.iter().flat_map(|&(option, queue)| [option, queue]);
        let args: Vec<_> = options.chain(["q"]).collect();
        let replica = drill(&self.url, &settings, &args).ready().await;
        self.outputs.push(replica.out.clone());
        replica
    }

    pub fn policy() -> RetryPolicy {
        RetryPolicy::fixed(2, secs(1)).rung_threshold(secs(1))
    }

    /// Waits until the replicas have handled some more, which shows that they are back at work.
    pub async fn progress(&self) {
        let lines = || self.outputs.iter().map(Lines::count).sum::<usize>();
        let before = lines();
        eventually("the replicas handle more", async || lines() > before + 600).await;
    }

    /// Stops the load, and waits until every confirmed message has had its successful run.
    pub async fn close(
        self,
        replicas: impl IntoIterator<Item = Process>,
        scenario: &str,
    ) -> Account {
        self.stop.cancel();
        let confirmed = self.load.await.unwrap();
        for queue in queues(self.short_programs) {
            let prefix = format!("{queue}:");
            assert!(confirmed.iter().any(|run| run.starts_with(&prefix)), "none went to {queue}");
        }
        eventually("every confirmed message is handled", async || {
            let runs = finished_runs(&self.outputs);
            confirmed.iter().all(|run| runs.contains_key(run))
        })
        .await;
        for mut replica in replicas {
            replica.terminate().await;
        }
        let duplicates = finished_runs(&self.outputs).values().map(|runs| runs - 1).sum();
        let account = Account { confirmed: confirmed.len(), duplicates };
        println!("{scenario}: {account}");
        account
    }
}

fn queues(short_programs: &[(&str, &'static str)]) -> Vec<&'static str> {
    short_programs.iter().map(|&(_, queue)| queue).chain(["q"]).collect()
}

/// For a ledger that was made by [`Ledger::open`].
pub async fn assert_none_set_aside(broker: &Broker) {
    for queue in queues(&SHORT_PROGRAMS) {
        for side in [format!("{queue}.dlq"), format!("{queue}.parked")] {
            assert_eq!(broker.queue_status(&side).await.unwrap().unwrap().messages, 0, "{side}");
        }
    }
}

/// How often each `id/attempt` ran to its end.
fn finished_runs(outputs: &[Lines]) -> HashMap<String, usize> {
    let mut runs = HashMap::new();
    for output in outputs {
        let mut attempts = HashMap::new();
        for event in output.all().iter().filter_map(|line| serde_json::from_str::<Value>(line).ok())
        {
            let id = event["id"].as_str().unwrap_or_default().to_owned();
            match event["event"].as_str().unwrap() {
                "start" => drop(attempts.insert(id, event["attempt"].clone())),
                "end" => *runs.entry(format!("{id}/{}", attempts[&id])).or_default() += 1,
                _ => {}
            }
        }
    }
    runs
}

impl fmt::Display for Account {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} confirmed, all handled, {} run twice", self.confirmed, self.duplicates)
    }
}
