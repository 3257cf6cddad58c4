//! Declares the application's topology on each new connection, and what goes missing from it later. A
//! step that the broker refuses stops nothing: it shows in health, and is tried again.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    declared::Declared,
    declaring::{Refusal, declare_together, side_by_side},
};
use crate::{
    backoff::Backoff,
    topology::{Declaration, Subject},
    transport::Connection,
    watched::Watched,
    wire::{Error, ErrorKind, Result},
};

/// Queues that are deleted one after another share a search.
const SEARCH_AGAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Restorer {
    pub(crate) declared: Declared,
    refused: Watched<Vec<Refusal>>,
    /// The queues that their consumers have found missing.
    reported: Mutex<BTreeSet<Subject>>,
    /// When the last search began. It is locked for as long as one lasts.
    last_search: tokio::sync::Mutex<Option<Instant>>,
}

impl Restorer {
    pub(super) async fn restore_all(&self, connection: &dyn Connection) -> Result<()> {
        self.restore(connection, |_| true).await
    }

    /// Declares `queue` again, with its bindings. Whoever deleted it may have deleted more, so all
    /// other queues and exchanges are looked for too.
    pub(crate) async fn restore_missing(
        &self,
        connection: &dyn Connection,
        queue: &str,
    ) -> Result<()> {
        let queue = Subject::Queue(queue.to_owned());
        self.reported.lock().insert(queue.clone());
        let mut last_search = self.last_search.lock().await;
        // The search that had the lock may have made it.
        if !self.reported.lock().contains(&queue) {
            return Ok(());
        }
        let all: BTreeSet<_> =
            self.declared.steps()?.iter().flat_map(Declaration::subjects).collect();
        if !all.contains(&queue) {
            self.reported.lock().remove(&queue);
            return Ok(());
        }
        if let Some(began) = *last_search {
            sleep_until(began + SEARCH_AGAIN_AFTER).await;
        }
        *last_search = Some(Instant::now());

        // A reported one is not looked for, since another replica may have made it without our bindings.
        let mut missing = self.reported.lock().clone();
        let searches = all.difference(&missing).map(|it| unless_found(connection, it.clone()));
        missing.extend(side_by_side(searches.collect()).await);
        self.restore(connection, |step| involves_any(step, &missing)).await?;
        self.reported.lock().retain(|subject| !missing.contains(subject));
        Ok(())
    }

    async fn restore(
        &self,
        connection: &dyn Connection,
        is_meant: impl Fn(&Declaration) -> bool,
    ) -> Result<()> {
        let mut steps = self.declared.steps()?;
        steps.retain(&is_meant);
        let refused = self.declare(connection, steps).await?;
        self.note_refusals(refused, is_meant);
        Ok(())
    }

    async fn declare(
        &self,
        connection: &dyn Connection,
        steps: Vec<Declaration>,
    ) -> Result<Vec<Refusal>> {
        // A step that has been forgotten meanwhile would undo the application's delete.
        let is_wanted = |step: &Declaration| self.declared.has(step);
        // Some refusals close the connection.
        let is_bearable = |cause: &Error| {
            cause.kind() != ErrorKind::Connection
                && connection.status().read(|it| it.lost.is_none())
        };
        declare_together(connection, steps, is_wanted, is_bearable).await
    }

    /// `refused` take the place of the refusals of all steps that `were_tried`.
    pub(crate) fn note_refusals(
        &self,
        refused: Vec<Refusal>,
        were_tried: impl Fn(&Declaration) -> bool,
    ) {
        refused.iter().for_each(|(_, cause)| tracing::warn!(%cause, "going on without it"));
        self.refused.update(|all| {
            all.retain(|(step, _)| !were_tried(step));
            all.extend(refused);
        });
    }

    pub(super) async fn mend(&self, connection: &dyn Connection) -> Infallible {
        loop {
            self.refused.wait_for(|it| (!it.is_empty()).then_some(())).await;
            let mut backoff = Backoff::new();
            while !self.refusals().is_empty() {
                sleep(backoff.next()).await;
                if let Err(cause) = self.try_the_refused(connection).await {
                    tracing::warn!(%cause, "trying again");
                }
            }
            self.refused.update(|it| it.retain(|(step, _)| self.declared.has(step)));
        }
    }

    async fn try_the_refused(&self, connection: &dyn Connection) -> Result<()> {
        let mut steps: Vec<_> = self.refusals().into_iter().map(|(step, _)| step).collect();
        let still_refused = self.declare(connection, steps.clone()).await?;
        steps.retain(|step| still_refused.iter().all(|(refused, _)| refused != step));
        if steps.is_empty() {
            return Ok(());
        }
        // What was in the way may have been deleted, and its bindings went with it.
        let made = steps.iter().filter(|step| !matches!(step, Declaration::Binding(_)));
        let made = made.flat_map(Declaration::subjects).collect();
        self.restore(connection, |step| steps.contains(step) || involves_any(step, &made)).await
    }

    /// The refused steps that the application still wants, each with the broker's answer.
    pub(crate) fn refusals(&self) -> Vec<Refusal> {
        self.refused
            .read(|it| it.iter().filter(|(step, _)| self.declared.has(step)).cloned().collect())
    }

    pub(crate) fn refusal_of(&self, queue: &str) -> Option<Error> {
        let is_its = |(step, _): &&Refusal| {
            matches!(step, Declaration::Queue(it) if it.name == queue) && self.declared.has(step)
        };
        self.refused.read(|all| Some(all.iter().find(is_its)?.1.clone()))
    }
}

fn involves_any(step: &Declaration, subjects: &BTreeSet<Subject>) -> bool {
    step.subjects().iter().any(|subject| subjects.contains(subject))
}

/// What cannot be looked for counts as missing, since declaring it does no harm.
async fn unless_found(connection: &dyn Connection, subject: Subject) -> Option<Subject> {
    let is_found = match &subject {
        Subject::Exchange(name) | Subject::Queue(name) if !connection.can_refuse(name) => false,
        Subject::Exchange(name) => connection.find_exchange(name).await.is_ok(),
        Subject::Queue(name) => connection.find_queue(name).await.is_ok(),
    };
    (!is_found).then_some(subject)
}
