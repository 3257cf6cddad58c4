//! What the memory store has yet to publish to one virtual host, and the relay that does so.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::{
    sync::{Mutex as Turn, Notify},
    time::{sleep, timeout},
};
use tower_rabbitmq_layers::{Degradation, Outgoing, PublishError, Shutdown, format::now};

use crate::broker::Broker;

const RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_DRAIN: Duration = Duration::from_secs(5);

/// Why an instance has a message for later.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    Held(u128),
    Timer(String),
}

pub(super) struct Sealed {
    message: Outgoing,
    order_key: Option<String>,
    /// Its place among those that were scheduled for one time.
    number: u64,
}

#[derive(Default)]
pub(super) struct Outbox {
    waiting: Mutex<Waiting>,
    changed: Notify,
    /// With one relay at a time, a key's messages cannot pass one another.
    relaying: Turn<()>,
}

#[derive(Default)]
pub(super) struct Waiting {
    /// By their numbers, which rise.
    ready: BTreeMap<u64, Sealed>,
    next_number: u64,
    scheduled: BTreeMap<(u128, Purpose), (SystemTime, Sealed)>,
    by_time: BTreeSet<(SystemTime, u128, Purpose)>,
}

/// The message as a database would have it: encrypted if it is to be, and no longer tied to its handler.
pub(super) fn sealed(message: Outgoing) -> Result<Sealed, PublishError> {
    let (is_mandatory, order_key) =
        (message.is_mandatory(), message.order_key().map(str::to_owned));
    let (exchange, routing_key, properties, body) = message.into_parts()?;
    let message =
        Outgoing::raw(exchange, routing_key, properties, body).mandatory(is_mandatory).plaintext();
    Ok(Sealed { message, order_key, number: 0 })
}

impl Waiting {
    pub(super) fn send(&mut self, message: Sealed) {
        self.next_number += 1;
        self.ready.insert(self.next_number, message);
    }

    /// `None` cancels.
    pub(super) fn schedule(
        &mut self,
        instance: u128,
        purpose: Purpose,
        set: Option<(SystemTime, Sealed)>,
    ) {
        self.unschedule(instance, purpose.clone());
        if let Some((due, message)) = set {
            self.by_time.insert((due, instance, purpose.clone()));
            self.next_number += 1;
            self.scheduled
                .insert((instance, purpose), (due, Sealed { number: self.next_number, ..message }));
        }
    }

    pub(super) fn send_now(&mut self, instance: u128, purpose: Purpose) {
        if let Some(message) = self.unschedule(instance, purpose) {
            self.send(message);
        }
    }

    /// In the order in which they came.
    pub(super) fn held(&self, instance: u128) -> Vec<Purpose> {
        let all = (instance, Purpose::Held(0))..=(instance, Purpose::Held(u128::MAX));
        let mut held: Vec<_> = self
            .scheduled
            .range(all)
            .map(|((_, held), (due, it))| (due, it.number, held))
            .collect();
        held.sort();
        held.into_iter().map(|(.., held)| held.clone()).collect()
    }

    fn unschedule(&mut self, instance: u128, purpose: Purpose) -> Option<Sealed> {
        let (due, message) = self.scheduled.remove(&(instance, purpose.clone()))?;
        self.by_time.remove(&(due, instance, purpose));
        Some(message)
    }

    /// All that is due, but of each key only the oldest.
    fn round(&mut self) -> (Vec<u64>, Vec<Outgoing>) {
        while let Some((_, instance, purpose)) =
            self.by_time.first().filter(|it| it.0 <= now()).cloned()
        {
            self.send_now(instance, purpose);
        }
        let mut keys = BTreeSet::new();
        let firsts = self
            .ready
            .iter()
            .filter(|(_, it)| it.order_key.as_ref().is_none_or(|key| keys.insert(key)));
        firsts.map(|(&number, it)| (number, it.message.clone())).unzip()
    }
}

impl Outbox {
    pub(super) fn change<R>(&self, change: impl FnOnce(&mut Waiting) -> R) -> R {
        let result = change(&mut self.waiting.lock());
        self.changed.notify_one();
        result
    }

    pub(super) async fn relay(&self, broker: &Broker, stop: &Shutdown) {
        let relaying = async {
            let (_turn, mut failure) = (self.relaying.lock().await, None);
            loop {
                match self.send_a_round(broker, &mut failure).await {
                    Some(0) => sleep(RETRY_AFTER).await,
                    Some(_) => {}
                    None => self.wait_for_more().await,
                }
            }
        };
        tokio::select! {
            biased;
            () = stop.draining() => {}
            _ = relaying => {}
        }
        // What the last handlers have committed, unless another relay is there to send it.
        if let Ok(_turn) = self.relaying.try_lock() {
            let rest = async { while self.send_a_round(broker, &mut None).await > Some(0) {} };
            let _ = timeout(LONGEST_DRAIN, rest).await;
        }
    }

    /// Gives how many were confirmed, or `None` if none was due.
    async fn send_a_round(
        &self,
        broker: &Broker,
        failure: &mut Option<Degradation>,
    ) -> Option<usize> {
        let (numbers, messages) = self.waiting.lock().round();
        let results = broker.publisher().send_all(messages).await;
        let error = results.iter().find_map(|result| result.as_ref().err());
        *failure = error
            .map(|error| broker.degrade(format!("a saga's message cannot be published: {error}")));
        let mut waiting = self.waiting.lock();
        let confirmed = numbers.iter().zip(&results).filter(|(_, result)| result.is_ok());
        let count = confirmed.filter_map(|(number, _)| waiting.ready.remove(number)).count();
        (!numbers.is_empty()).then_some(count)
    }

    async fn wait_for_more(&self) {
        let next = self.waiting.lock().by_time.first().map(|it| it.0);
        match next {
            Some(due) => drop(
                timeout(due.duration_since(now()).unwrap_or_default(), self.changed.notified())
                    .await,
            ),
            None => self.changed.notified().await,
        }
    }
}
