//! A scan or a replay. It has connections of its own, so that it can be stopped as the command is by Ctrl-C.

use std::{num::NonZeroU32, sync::Arc};

use tokio::sync::watch;
use tower_rabbitmq::{
    Shutdown,
    replay::{Failure, Failures, Progress},
};

use super::{Console, log, snapshot::Collector, wanted::Wanted};
use crate::{
    doctor::Family,
    failed::{Exit, Failed, Result},
    selection::Selection,
    session::Session,
    terminal::flag,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Work {
    Scan,
    Replay { rate: Option<NonZeroU32> },
}

pub(super) struct Job {
    pub(super) number: u64,
    pub(super) work: Work,
    pub(super) wanted: Wanted,
    pub(super) family: Family,
    /// The one that does the same.
    pub(super) command: String,
    pub(super) state: watch::Sender<State>,
    shutdown: Shutdown,
}

#[derive(Clone, Default)]
pub(super) struct State {
    pub(super) progress: Progress,
    /// How many failures the queue had when it began.
    pub(super) failures_before: Option<u64>,
    pub(super) notes: Vec<String>,
    pub(super) end: Option<Result<()>>,
}

impl Work {
    pub(super) fn command(self, selection: &Selection) -> String {
        match self {
            Self::Scan => selection.command_line("failures", []),
            Self::Replay { rate } => {
                selection.command_line("replay", rate.map(|it| flag("rate", &it.to_string())))
            }
        }
    }
}

impl Console {
    pub(super) async fn start(self: &Arc<Self>, work: Work, wanted: Wanted) -> Result<()> {
        let family = self.family(&self.session(), &wanted.queue).await?;
        let selection = wanted.narrow(family.selection())?;
        let job = {
            let mut latest = self.job.lock();
            if latest.as_ref().is_some_and(|it| it.is_running()) {
                return Err(Failed(
                    Exit::Refused,
                    "a scan or a replay is running; wait for it, or stop it".to_owned(),
                ));
            }
            let (number, command) =
                (latest.as_ref().map_or(1, |it| it.number + 1), work.command(&selection));
            let (state, shutdown) = (watch::Sender::default(), Shutdown::new());
            latest
                .insert(Arc::new(Job { number, work, wanted, family, command, state, shutdown }))
                .clone()
        };
        log(&format!("began: {}", job.command));
        let (console, running) = (self.clone(), job.clone());
        let running = tokio::spawn(async move { running.run(&console, selection).await });
        tokio::spawn(async move {
            let end = running.await.unwrap_or_else(|panic| Err(panic.into()));
            let Progress { matched, total, interrupted, .. } = job.state.borrow().progress;
            let how = match &end {
                Err(Failed(_, why)) => format!("failed ({why})"),
                Ok(()) => if interrupted { "stopped" } else { "ended" }.to_owned(),
            };
            log(&format!("{how} at {matched} of {total}: {}", job.command));
            job.state.send_modify(|state| state.end = Some(end));
        });
        Ok(())
    }
}

impl Job {
    pub(super) fn is_running(&self) -> bool {
        self.state.borrow().end.is_none()
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.shutdown.is_triggered()
    }

    pub(super) fn stop(&self) {
        self.shutdown.trigger();
    }

    pub(super) async fn ended(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.end.is_some()).await;
    }

    /// How many have joined the queue's failures since it began. New ones cannot be told from those that were replayed.
    pub(super) async fn failed_since(&self, session: &Session) -> Option<u64> {
        let out_of_the_queue = |state: &State| state.progress.matched + state.progress.held;
        // It may move on while the broker is asked, so this takes the lower figure.
        let (before, taken) =
            (self.state.borrow().failures_before?, out_of_the_queue(&self.state.borrow()));
        Some((self.failures(session).await? + taken).saturating_sub(before))
    }

    async fn failures(&self, session: &Session) -> Option<u64> {
        let mut all = 0;
        for queue in self.family.holders() {
            all += session.count(queue, None).await.0?;
        }
        Some(all)
    }

    async fn run(&self, console: &Console, selection: Selection) -> Result<()> {
        let state = self.state.clone();
        let note = move |text: &str| state.send_modify(|state| state.notes.push(text.to_owned()));
        let session = console.site.connect(&self.shutdown, note).await?;
        let result = self.work_in(&session, console, selection).await;
        let closed = session.broker.close().await;
        let progress = result?;
        self.state.send_modify(|state| state.progress = progress);
        Ok(closed.map(drop)?)
    }

    async fn work_in(
        &self,
        session: &Session,
        console: &Console,
        mut selection: Selection,
    ) -> Result<Progress> {
        let state = self.state.clone();
        let watched = |failures: Failures| {
            failures.on_progress(move |progress| state.send_modify(|it| it.progress = progress))
        };
        let Work::Replay { rate } = self.work else {
            // Two would take twice the memory.
            *console.snapshot.lock() = None;
            let mut collector = Collector::default();
            let add = |failure: &Failure| {
                collector.add(failure);
                Ok(())
            };
            let result =
                watched(session.select(&selection).await?.assume_queue(true)).for_each(add).await;
            let progress = session.review(&selection, result).await?;
            let snapshot = collector.finish(
                self.number,
                self.wanted.clone(),
                self.family.selection(),
                !progress.interrupted,
            );
            *console.snapshot.lock() = Some(Arc::new(snapshot));
            return Ok(progress);
        };
        let before = self.failures(session).await;
        self.state.send_modify(|state| state.failures_before = before);
        let failures = session.prepare_a_replay(&mut selection).await?;
        let failures = rate.into_iter().fold(failures, Failures::rate);
        session.review(&selection, watched(failures).replay().await).await
    }
}
