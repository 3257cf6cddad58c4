//! The time for which a reader holds its lease, and all that it says to its store.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::SetOnce,
    time::{Instant, sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;
use tower_rabbitmq_layers::{
    BoxError, Degradation, Message, Source,
    dedup::Unpublished,
    format::{describe, new_id},
};

use super::{
    options::ReaderOptions,
    store::{AnyStore, Call, Checkpoint, Claim, Commit, Lease, Saved},
};
use crate::telemetry::StreamMetrics;

const CALL_BOUND: Duration = Duration::from_secs(5);
/// A commit may have the handler's deferred constraints and triggers to run.
const COMMIT_BOUND: Duration = Duration::from_secs(30);
/// How often a checkpoint is saved, and a replica that stands by asks for the lease.
const INTERVAL: Duration = Duration::from_secs(1);
const RENEWALS_IN_A_LEASE: u32 = 3;
const FENCED: &str = "the lease has passed to another replica";
const IN_DOUBT: &str = "a commit is in doubt";

pub(super) struct Term {
    store: Arc<dyn AnyStore>,
    lease: Lease,
    source: Source,
    metrics: Arc<StreamMetrics>,
    state: Mutex<Bookmarks>,
    /// Why it has ended before the drain. The store then says where and when to go on.
    end: SetOnce<&'static str>,
}

#[derive(Default)]
struct Bookmarks {
    finished: Option<Checkpoint>,
    saved: Option<Checkpoint>,
    /// The store is known to keep no publishes for this `next_offset`, or any later one.
    unkept_from: Option<u64>,
    /// When the last call that renewed the lease began, which is before the store started to count.
    renewed: Option<Instant>,
    outage: Option<Degradation>,
}

impl Bookmarks {
    fn unsaved(&self) -> Option<Checkpoint> {
        self.finished.filter(|finished| finished.is_past(self.saved))
    }

    fn note_saved(&mut self, checkpoint: Option<Checkpoint>) {
        self.saved = checkpoint.filter(|it| it.is_past(self.saved)).or(self.saved);
    }
}

impl Term {
    /// Waits for the lease, and calls `stand_by` once if another replica has it.
    pub(super) async fn begin(
        settings: &ReaderOptions,
        source: &Source,
        metrics: &Arc<StreamMetrics>,
        stand_by: impl FnOnce(),
    ) -> Self {
        let term = Self {
            store: settings.store.clone(),
            lease: Lease {
                virtual_host: source.virtual_host().to_owned(),
                stream: source.queue().to_owned(),
                reader: settings.name().to_owned(),
                holder: new_id().to_string(),
                duration: settings.lease,
            },
            source: source.clone(),
            metrics: metrics.clone(),
            state: Mutex::default(),
            end: SetOnce::new(),
        };
        let mut stand_by = Some(stand_by);
        loop {
            let start = Instant::now();
            match term.call(term.store.clone().claim(term.lease.clone())).await {
                Ok(Claim::Granted(saved)) => {
                    *term.state.lock() = Bookmarks {
                        finished: saved,
                        saved,
                        renewed: Some(start),
                        ..Bookmarks::default()
                    };
                    return term;
                }
                Ok(Claim::Held) => stand_by.take().into_iter().for_each(|stand_by| stand_by()),
                Err(_logged) => {}
            }
            sleep(term.interval()).await;
        }
    }

    /// Saves and renews until the term ends. It is safe to drop at any await.
    pub(super) async fn keep(&self) -> &'static str {
        let keeping = async {
            loop {
                sleep(self.interval()).await;
                if self.has_unsaved() || !self.was_renewed_within(self.renewal_interval()) {
                    let _logged = self.save().await;
                }
            }
        };
        tokio::select! {
            biased;
            &end = self.end.wait() => end,
            never = keeping => never,
        }
    }

    fn renewal_interval(&self) -> Duration {
        self.lease.duration / RENEWALS_IN_A_LEASE
    }

    fn interval(&self) -> Duration {
        INTERVAL.min(self.renewal_interval())
    }

    fn was_renewed_within(&self, duration: Duration) -> bool {
        self.state.lock().renewed.is_some_and(|renewed| renewed.elapsed() < duration)
    }

    /// Whether no other replica can be reading.
    pub(super) fn is_valid(&self) -> bool {
        !self.has_ended() && self.was_renewed_within(self.lease.duration)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.end.initialized()
    }

    /// Only the first call counts.
    pub(super) fn end(&self, end: &'static str) {
        let _ = self.end.set(end);
    }

    pub(super) fn finished(&self) -> Option<Checkpoint> {
        self.state.lock().finished
    }

    pub(super) fn finish(&self, checkpoint: Checkpoint) {
        self.state.lock().finished = Some(checkpoint);
    }

    pub(super) fn has_unsaved(&self) -> bool {
        self.state.lock().unsaved().is_some()
    }

    /// Renews the lease, and saves what has finished. If it is fenced, that ends the term.
    pub(super) async fn save(&self) -> Result<(), BoxError> {
        let start = Instant::now();
        let unsaved = self.state.lock().unsaved();
        if self.call(self.store.clone().save(self.lease.clone(), unsaved)).await? == Saved::Fenced {
            self.end(FENCED);
            return Err(FENCED.into());
        }
        let mut state = self.state.lock();
        state.note_saved(unsaved);
        state.renewed = state.renewed.max(Some(start));
        Ok(())
    }

    /// Saves what has finished, and lets the next replica begin at once.
    pub(super) async fn close(&self) {
        if !self.has_unsaved() || self.save().await.is_ok() || self.state.lock().outage.is_none() {
            let _logged = self.call(self.store.clone().release(self.lease.clone())).await;
        }
    }

    async fn call<T: Send + 'static>(&self, call: Call<T>) -> Result<T, BoxError> {
        let answer = within(CALL_BOUND, call).await;
        let mut state = self.state.lock();
        let Err(error) = &answer else {
            state.outage = None;
            return answer;
        };
        let error = describe(&**error);
        if state.outage.is_none() {
            let Lease { stream, reader, .. } = &self.lease;
            tracing::warn!(queue = stream, reader, error, "the checkpoint store is away");
        }
        state.outage =
            Some(self.source.degrade("the checkpoint store is away; the cause is in the log"));
        self.metrics.store_failures.increment(1);
        answer
    }
}

/// Transactions.
impl Term {
    pub(super) fn has_saved(&self, checkpoint: Checkpoint) -> bool {
        !checkpoint.is_past(self.state.lock().saved)
    }

    pub(super) fn transaction(
        &self,
        checkpoint: Checkpoint,
        message: &mut Message,
    ) -> Option<Commit> {
        self.store.begin(&self.lease, checkpoint, message)
    }

    /// An error means that nothing was committed, unless the term has ended.
    pub(super) async fn commit(
        &self,
        commit: Commit,
        checkpoint: Checkpoint,
    ) -> Result<(), BoxError> {
        match within(COMMIT_BOUND, commit).await {
            Ok(Saved::Done | Saved::Duplicate) => {}
            Ok(Saved::Fenced) => {
                self.end(FENCED);
                return Err(FENCED.into());
            }
            // Only its answer may have been lost, and the checkpoint tells.
            Err(error) => match self.call(self.store.clone().claim(self.lease.clone())).await {
                Ok(Claim::Granted(stored)) if stored == Some(checkpoint) => {}
                Ok(Claim::Granted(stored)) if stored == self.state.lock().saved => {
                    return Err(error);
                }
                _ => {
                    self.end(IN_DOUBT);
                    return Err(error);
                }
            },
        }
        self.state.lock().note_saved(Some(checkpoint));
        Ok(())
    }

    /// What an earlier run committed with its effects, and may not have published.
    pub(super) async fn kept(
        &self,
        checkpoint: Checkpoint,
    ) -> Result<Option<Unpublished>, BoxError> {
        if self.state.lock().unkept_from.is_some_and(|from| checkpoint.next_offset >= from) {
            return Ok(None);
        }
        let kept = self.call(self.store.clone().kept(self.lease.clone(), checkpoint)).await?;
        self.state.lock().unkept_from = Some(checkpoint.next_offset + u64::from(kept.is_some()));
        Ok(kept)
    }

    pub(super) fn keep_with(&self, message: &Message, unpublished: &Unpublished) -> bool {
        self.store.keep(message, unpublished)
    }

    /// As [`commit`](Self::commit), for one that keeps publishes. Answers whether they are to be sent.
    pub(super) async fn commit_keeping(
        &self,
        commit: Commit,
        checkpoint: Checkpoint,
    ) -> Result<bool, BoxError> {
        self.state.lock().unkept_from = Some(checkpoint.next_offset + 1);
        match within(COMMIT_BOUND, commit).await {
            Ok(Saved::Done) => Ok(true),
            Ok(Saved::Duplicate) => {
                self.state.lock().note_saved(Some(checkpoint));
                Ok(false)
            }
            Ok(Saved::Fenced) => {
                self.end(FENCED);
                Err(FENCED.into())
            }
            // Only its answer may have been lost.
            Err(error) => {
                let kept = self.kept(checkpoint).await.inspect_err(|_| self.end(IN_DOUBT));
                kept.ok().flatten().map(|_| true).ok_or(error)
            }
        }
    }
}

async fn within<T: Send + 'static>(bound: Duration, call: Call<T>) -> Result<T, BoxError> {
    // A supervisor's consumers share one task, and must go on if the store blocks its thread.
    let call = AbortOnDropHandle::new(tokio::spawn(call));
    timeout(bound, call)
        .await
        .map_err(|_| format!("the store did not answer within {bound:?}"))??
}
