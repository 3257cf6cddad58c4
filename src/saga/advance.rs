//! One message's way through a saga: lock its instance, run its handler, and commit the step.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::time::timeout;
use tower::ServiceExt;
use tower_rabbitmq_layers::{
    BoxError, Message, Observation, Outcome, Outgoing, Verdict,
    driver::as_arrived,
    fatal,
    format::{delay::start_age_at, describe, epoch_millis, hash_of, new_id, now},
    placement,
};

use super::{
    LONGEST_TIME, held,
    routes::{Address, Choice, Handler, Routes, When},
    state::{Loaded, SagaState, read},
    step::{Decision, Kind},
    store::{Armed, Change, Instance, JournalEntry, Locked, MOST_HELD, Record, SagaStore},
    timer::Timer,
    turns::Turns,
};
use crate::telemetry::count_late;

const LONGEST_CALL: Duration = Duration::from_secs(30);
/// The wait of a message whose store is away, or whose instance is locked or belongs to a newer release.
const PAUSE: Duration = Duration::from_secs(5);

const NO_ID: &str = "it has no id, so a saga cannot tell it from a duplicate";
const NOT_ALONE: &str = "a saga has its own transaction and runs each message once; leave out `database`, \
    or the deduplication or transaction layer around it";

pub(super) struct Runner<Store> {
    pub(super) store: Store,
    pub(super) routes: Routes,
    pub(super) hold_for: Duration,
    pub(super) keep_ended: Duration,
    /// The messages of one instance wait here, and not each on a connection of its own.
    pub(super) turns: Turns,
}

/// A message, and the instance that it is for.
struct Visit<'a, Store> {
    runner: &'a Runner<Store>,
    message: Message,
    instance: Instance,
    key: String,
    timer: Option<String>,
    entry: JournalEntry,
}

/// What ends a visit before its commit.
type Interrupted = Outcome;

impl<Store: SagaStore> Runner<Store> {
    pub(super) async fn handle<S: SagaState>(&self, mut message: Message) -> Outcome {
        // Deduplication would take a held message for done, and skip it when it is woken.
        if [placement::Kind::Dedup, placement::Kind::Transaction]
            .iter()
            .any(|&it| placement::has_passed(&message, it))
        {
            return placement::refuse(&message, NOT_ALONE);
        }
        drop(placement::enter(&mut message, placement::Kind::Transaction));
        if !message.envelope().has_id() {
            return Outcome::park(NO_ID).with_reason(NO_ID);
        }
        let visit = match self.routes.address(S::NAME, &message) {
            Ok(address) => Visit::new(self, S::NAME, address, message),
            Err(error) => return Outcome::from_result(Err::<(), _>(error), &message),
        };
        let Some(_turn) = visit.message.wait(self.turns.take(visit.instance.id)).await else {
            return Outcome::requeue();
        };
        visit.run::<S>().await.unwrap_or_else(|interrupted| interrupted)
    }
}

impl<'a, Store: SagaStore> Visit<'a, Store> {
    fn new(
        runner: &'a Runner<Store>,
        saga: &'static str,
        Address { key, timer }: Address,
        message: Message,
    ) -> Self {
        let virtual_host = message.source().virtual_host().to_owned();
        let id = hash_of(0, &[&virtual_host, saga, &key].map(str::as_bytes));
        let (message_id, kind) = (message.envelope().id(), message.envelope().message_type());
        let entry = JournalEntry {
            hash: hash_of(0, &[message_id, kind].map(str::as_bytes)),
            id: message_id.to_owned(),
            message_type: timer.as_deref().unwrap_or(kind).to_owned(),
            is_late: false,
        };
        // Only a body layer changes a body, and what it unpacked may have been encrypted.
        let is_public = as_arrived(&message).body() == message.body();
        let instance =
            Instance { id, virtual_host, saga, public_key: is_public.then(|| key.clone()) };
        Self { runner, message, instance, key, timer, entry }
    }

    async fn run<S: SagaState>(&self) -> Result<Outcome, Interrupted> {
        // The instance as it was when the handler last said that it is not ready for this message.
        let mut unready = None;
        loop {
            let mut message = self.message.clone();
            let Locked { lock, record, is_duplicate } = self.lock(&mut message).await?;
            if is_duplicate {
                message.source().report(Observation::Duplicate);
                return Ok(Outcome::ack());
            }
            let handler = match self.choose::<S>(&record)? {
                Choice::Early => return self.hold(lock, &record).await,
                _ if unready.as_ref() == Some(&record) => return self.hold(lock, &record).await,
                Choice::Late => {
                    self.commit(lock, self.change(&record, Decision::default(), Vec::new(), true)?)
                        .await?;
                    count_late(self.instance.saga);
                    return Ok(Outcome::ack());
                }
                Choice::Run(handler) => handler,
            };
            let mut outcome = self.call::<S>(handler, &record, message).await?;
            let decision = outcome.extensions_mut().remove::<Decision>().unwrap_or_default();
            if decision.kind != Kind::NotYet {
                // What has no address is a reply, which a layer further out sends.
                let publishes =
                    outcome.publishes_mut().extract_if(.., |it| it.is_addressed()).collect();
                self.commit(lock, self.change(&record, decision, publishes, false)?).await?;
                return Ok(outcome);
            }
            // Only dropping the lock undoes what the handler wrote, and another replica may come between.
            unready = Some(record);
        }
    }

    async fn lock(&self, message: &mut Message) -> Result<Locked<Store::Lock>, Interrupted> {
        let locking = self.ask(self.runner.store.lock(&self.instance, self.entry.hash, message));
        match self.message.wait(locking).await {
            Some(Ok(Some(locked))) => Ok(locked),
            Some(Ok(None)) => {
                Err(self.wait_because("an instance of a saga stays locked, so its messages wait"))
            }
            Some(Err(error)) => {
                tracing::warn!(
                    saga = self.instance.saga,
                    error = describe(&*error),
                    "the store of sagas is away"
                );
                Err(self
                    .wait_because("the store of sagas is away, so messages wait")
                    .with_error(error))
            }
            None => Err(Outcome::requeue()),
        }
    }

    fn choose<S: SagaState>(&self, record: &Record) -> Result<Choice, Interrupted> {
        let is_armed =
            |name| record.timers.get(name).is_some_and(|armed| armed.token == self.entry.id);
        if self.timer.as_ref().is_some_and(|name| !is_armed(name)) {
            return Err(Outcome::ack());
        }
        if record.state.as_ref().is_some_and(|state| state.version > S::VERSION) {
            return Err(self.wait_because(
                "a newer release has written a saga's state, so its messages wait for that release",
            ));
        }
        let Some(name) = &self.timer else {
            return Ok(self.runner.routes.choose(&self.message, When::of(record)));
        };
        let unknown = || {
            self.wait_because(
                "another release has set a timer that this one does not know, so that waits",
            )
        };
        self.runner.routes.timer(name).map(Choice::Run).ok_or_else(unknown)
    }

    /// Gives the handler's ack.
    async fn call<S: SagaState>(
        &self,
        handler: Handler,
        record: &Record,
        mut message: Message,
    ) -> Result<Outcome, Interrupted> {
        if let Some(state) = &record.state {
            // serde's own text would quote the state.
            if read::<S>(state).is_err() {
                let why = format!(
                    "the state of its instance of {:?}, of version {}, cannot be read",
                    S::NAME,
                    state.version
                );
                return Err(Outcome::park(why.clone()).with_reason(why));
            }
            message.insert_extension(Loaded { saga: S::NAME, state: Arc::new(state.clone()) });
        }
        let outcome = Outcome::from_result(handler.oneshot(message).await, &self.message);
        if outcome.verdict() == Verdict::Ack { Ok(outcome) } else { Err(outcome) }
    }

    fn change(
        &self,
        before: &Record,
        decision: Decision,
        publishes: Vec<Outgoing>,
        is_late: bool,
    ) -> Result<Change, Interrupted> {
        let Decision { saga, state, kind, timers: asked } = decision;
        if saga.is_some_and(|saga| saga != self.instance.saga) {
            return Err(self.mistake("has returned the step of another saga"));
        }
        let is_unknown = |name: &&String| {
            self.runner.routes.timer(name).is_none() && !before.timers.contains_key(*name)
        };
        if let Some(name) = asked.keys().find(is_unknown) {
            return Err(
                self.mistake(&format!("has named the timer {name:?}, which has no `on_timer`"))
            );
        }
        let mut record = Record {
            state: state.or_else(|| before.state.clone()),
            is_ended: before.is_ended || kind == Kind::End,
            timers: before.timers.clone(),
        };
        let is_running = When::of(&record) == When::Running;
        record.timers.retain(|name, _| {
            is_running && self.timer.as_ref() != Some(name) && !asked.contains_key(name)
        });
        let mut timers: BTreeMap<_, _> = before
            .timers
            .keys()
            .filter(|name| !record.timers.contains_key(*name))
            .map(|name| (name.clone(), None))
            .collect();
        for (name, after) in asked.into_iter().filter_map(|(name, after)| Some((name, after?))) {
            if !is_running {
                return Err(self.mistake("has set a timer for an instance that is not running"));
            }
            let (token, due) = (new_id().to_string(), now() + after.min(LONGEST_TIME));
            timers.insert(name.clone(), Some((due, self.timer_message(&name, due).id(&token))));
            record.timers.insert(name, Armed { token, due: epoch_millis(due) });
        }
        Ok(Change {
            entry: JournalEntry { is_late, ..self.entry.clone() },
            publishes: publishes.into_iter().map(|it| self.in_order(it)).collect(),
            timers,
            wakes_held: (&record.state, record.is_ended) != (&before.state, before.is_ended),
            forget_after: (!is_running).then_some(self.runner.keep_ended),
            record,
        })
    }

    fn timer_message(&self, name: &str, due: SystemTime) -> Outgoing {
        let timer = Timer {
            saga: self.instance.saga.to_owned(),
            key: self.key.clone(),
            name: name.to_owned(),
        };
        let mut message =
            Outgoing::to_queue(self.message.source().queue(), timer).caused_by(&self.message);
        start_age_at(epoch_millis(due), message.properties_mut());
        held::back_to_the_source(message, &self.message)
    }

    fn in_order(&self, message: Outgoing) -> Outgoing {
        match message.order_key() {
            Some(_) => message,
            None => message.ordered_by(self.instance.id),
        }
    }

    async fn commit(&self, lock: Store::Lock, change: Change) -> Result<(), Interrupted> {
        let timers = change.timers.values().flatten().map(|(_, message)| message);
        if let Some(mistake) = change.publishes.iter().chain(timers).find_map(Outgoing::mistake) {
            return Err(self.failure(fatal(mistake.clone())));
        }
        // It could never be sent, and would hold up the instance's later messages.
        let limit = self.message.source().max_message_size();
        if change.publishes.iter().any(|message| message.body().len() > limit) {
            return Err(self.mistake(&format!("has published a body of over {limit} bytes")));
        }
        self.ask(self.runner.store.commit(lock, change)).await.map_err(|error| self.failure(error))
    }

    async fn hold(&self, lock: Store::Lock, record: &Record) -> Result<Outcome, Interrupted> {
        let (saga, hold_for) = (self.instance.saga, self.runner.hold_for);
        let until = held::deadline(&self.message, hold_for);
        if until <= now() {
            let what = if record.state.is_none() { "start" } else { "be ready for it" };
            let why =
                format!("it was held for {hold_for:?}, for its instance of {saga:?} to {what}");
            return Err(Outcome::reject(why.clone()).with_reason(why));
        }
        let holding =
            self.runner.store.hold(lock, self.entry.hash, held::copy(&self.message, until), until);
        match self.ask(holding).await.map_err(|error| self.failure(error))? {
            true => Ok(Outcome::ack()),
            false => Err(self.failure(format!("its instance of {saga:?} is not ready for it, and holds {MOST_HELD} messages already"))),
        }
    }

    async fn ask<T>(&self, call: impl Future<Output = Result<T, BoxError>>) -> Result<T, BoxError> {
        let watched =
            self.message.source().watch("the store of sagas", timeout(LONGEST_CALL, call));
        watched
            .await
            .map_err(|_| format!("the store of sagas gave no answer in {LONGEST_CALL:?}"))?
    }

    fn wait_because(&self, trouble: &str) -> Outcome {
        self.message.source().report(Observation::Trouble(trouble));
        Outcome::defer().with_delay(PAUSE)
    }

    fn mistake(&self, what: &str) -> Outcome {
        self.failure(fatal(format!("a handler of {:?} {what}", self.instance.saga)))
    }

    fn failure(&self, error: impl Into<BoxError>) -> Outcome {
        Outcome::from_result(Err::<(), BoxError>(error.into()), &self.message)
    }
}
