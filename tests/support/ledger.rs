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

pub struct Ledger {
    stop: CancellationToken,
    load: JoinHandle<Vec<String>>,
    outputs: Vec<Lines>,
    url: String,
}

#[derive(Debug)]
pub struct Account {
    pub confirmed: usize,
    pub duplicates: usize,
}

impl Ledger {
    /// Publishes to `q` until the account is drawn. With `retries`, every tenth message fails once.
    pub async fn open(url: &str, retries: bool) -> Self {
        Self::open_with(url, retries, |_, message| message).await
    }

    /// As `open`, with each message and its number put through `edit` first.
    pub async fn open_with(
        url: &str,
        retries: bool,
        edit: fn(usize, Outgoing) -> Outgoing,
    ) -> Self {
        let broker =
            Broker::builder(url).confirm_timeout(secs(5)).connect(&Shutdown::new()).await.unwrap();
        let stop = CancellationToken::new();
        let stopped = stop.clone();
        let load = tokio::spawn(async move {
            let (mut confirmed, mut pace) = (Vec::new(), tokio::time::interval(ms(40)));
            pace.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            for first in (0..).step_by(20).take_while(|_| !stopped.is_cancelled()) {
                pace.tick().await;
                let ok_from =
                    |number: usize| if retries && number.is_multiple_of(10) { 2 } else { 1 };
                let body = |number| json!({"id": format!("{number}"), "sleep_ms": number % 20, "then": "retry", "ok_from": ok_from(number)});
                let results = broker
                    .publisher()
                    .send_all(
                        (first..first + 20).map(|number| edit(number, order("q", body(number)))),
                    )
                    .await;
                let sent = (first..).zip(results).filter(|(_, result)| result.is_ok());
                confirmed.extend(sent.map(|(number, _)| format!("{number}/{}", ok_from(number))));
            }
            confirmed
        });
        Self { stop, load, outputs: Vec::new(), url: url.to_owned() }
    }

    /// Starts a replica whose one retry is on a rung of a second.
    pub async fn replica(&mut self, declare: bool) -> Process {
        let settings = [
            ("CONCURRENCY", "8"),
            ("PREFETCH", "50"),
            ("DECLARE", if declare { "true" } else { "false" }),
            ("RETRY__ENABLED", "true"),
            ("RETRY__MAX_ATTEMPTS", "2"),
            ("RETRY__WAIT_IN_BROKER_FROM", "1"),
        ];
        let replica = drill(&self.url, &settings, &["q"]).ready().await;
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
