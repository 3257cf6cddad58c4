//! A reader's life: it waits for its lease, reads while it has that, and in the end drains.

use std::{convert::Infallible, error::Error as _, future::poll_fn, sync::Arc};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tower_rabbitmq_layers::{
    Stack,
    driver::{Stage, reached},
    format::limits::check_name,
    settle::Plan,
};

use super::{
    OnFailure, Reader, Settings, Stopped,
    feed::Feed,
    lag::Lag,
    term::{End, Term},
    work::Work,
};
use crate::{
    broker::registry::Activity,
    consumer::{
        Consumer, Context, admission::Admission, check::check_at_start, serve::between_sessions,
    },
    telemetry::StreamMetrics,
    transport::memory::UnfinishedRead,
    wire::{Error, ErrorKind, QueueReport, Report, Reports, Result},
};

/// What the parts of a running reader share.
pub(super) struct Reading {
    pub(super) context: Arc<Context>,
    pub(super) settings: Settings,
    pub(super) metrics: Arc<StreamMetrics>,
}

/// A term's work, which counts as an active reader for as long as it lives.
struct Active {
    work: Work,
    metrics: Arc<StreamMetrics>,
}

impl Drop for Active {
    fn drop(&mut self) {
        self.metrics.active.decrement(1);
    }
}

pub(super) async fn run(reader: Reader, stack: impl Stack) -> Result<Report> {
    let Reader { consumer, settings, starting } = reader;
    let Consumer { broker, mut options, registration, mut membership, .. } = consumer;
    options.on_stream_failure = Some(settings.on_failure);
    // That check is about making copies.
    options.check_at_start = settings.on_failure == OnFailure::SetAside;
    let context = Context::begin(broker, options, registration, &mut membership);
    let _hold = context.source().shutdown().hold();
    context.member.driver.set_stops_on_failure(settings.on_failure == OnFailure::Stop);

    let stream = context.source().queue();
    if let Some(name) = &settings.name {
        let scope = format!("{stream}/{name}");
        context.broker.registry().forget_failures(&scope);
        context.member.driver.set_scope(&scope);
        context.member.registration.update(|entry| entry.queue = scope);
    }
    let metrics = StreamMetrics::new(stream, settings.name.as_deref().unwrap_or_default());
    let reading = Reading { context, settings, metrics: Arc::new(metrics) };
    reading.serve_and_drain(stack, starting).await
}

impl Reading {
    pub(super) fn name(&self) -> &str {
        self.settings.name.as_deref().unwrap_or_default()
    }

    async fn serve_and_drain(
        &self,
        stack: impl Stack,
        starting: Option<UnfinishedRead>,
    ) -> Result<Report> {
        let context = &self.context;
        let mut admission = Admission::new(context.clone(), stack);
        let mut active = None;
        let failure = tokio::select! {
            biased;
            () = context.source().shutdown().draining() => None,
            Err(failure) = self.serve(&mut admission, &mut active, starting) => Some(failure),
        };
        // Dropping the service gives up its place in line at any shared limit.
        drop(admission);

        let mut reports = Reports::default();
        if let Some(failure) = &failure {
            self.note_failure(failure);
            reports.add(Err(failure.clone()));
        }
        reports.add(Ok(self.drain(active).await.into()));
        if failure.is_none() {
            self.metrics.lag.set(0);
        }
        reports.into_result()
    }

    /// Returns only when the reader cannot go on. It is safe to drop at any await.
    async fn serve(
        &self,
        admission: &mut Admission<impl Stack>,
        active: &mut Option<Active>,
        mut starting: Option<UnfinishedRead>,
    ) -> Result<Infallible> {
        let Self { context, settings, metrics } = self;
        let queue = context.source().queue();
        self.check().await.map_err(|cause| self.cannot_read(cause))?;
        loop {
            let stand_by = || {
                starting = None;
                context.set_activity(Activity::Subscribed);
                tracing::info!(queue, reader = self.name(), "standing by for another replica");
            };
            let beginning = Term::begin(settings, context.source(), metrics, stand_by);
            let term = between_sessions(admission, beginning).await?;
            let work = Work::new(context.clone(), term, Lag::new(metrics.clone()));
            metrics.active.increment(1);
            let work = &mut active.insert(Active { work, metrics: metrics.clone() }).work;

            match self.read(work, admission, starting.take()).await? {
                End::Misuse(why) => return Err(self.cannot_read(Error::invalid(why))),
                End::StartOver(why) => {
                    tracing::warn!(
                        queue,
                        reader = self.name(),
                        why,
                        "starting over from the checkpoint"
                    );
                }
            }
            work.withdraw();
            let ending = async {
                poll_fn(|cx| work.poll_finish(cx)).await;
                work.term.close().await;
            };
            between_sessions(admission, ending).await?;
            *active = None;
            metrics.lag.set(0);
            between_sessions(admission, sleep(Plan::REQUEUE_PAUSE)).await?;
        }
    }

    /// A replica that only stands by should find these mistakes too.
    async fn check(&self) -> Result<()> {
        match self.settings.name.as_deref().map(|name| (name, check_name(name))) {
            Some(("", _)) => return Err(Error::invalid("the reader's name is empty")),
            Some((_, Err(why))) => return Err(Error::invalid(why).context("the reader's name")),
            _ => {}
        }
        self.context.side.check_names()?;
        let status = self.context.broker.queue_status(self.context.source().queue()).await?;
        status.ok_or_else(|| Error::new(ErrorKind::NotFound, "there is no such stream"))?;
        let Context { broker, options, .. } = &*self.context;
        match check_at_start(broker, self.context.source().queue(), options).await {
            Err(fault) if fault.kind() != ErrorKind::Connection => Err(fault),
            _ => Ok(()),
        }
    }

    async fn read(
        &self,
        work: &mut Work,
        admission: &mut Admission<impl Stack>,
        starting: Option<UnfinishedRead>,
    ) -> Result<End> {
        let term = work.term.clone();
        let lag = work.lag.clone();
        let (sender, mut arrivals) = mpsc::channel(1);
        let feed = Feed::new(self, &term, &lag, sender);
        drop(starting);
        tokio::select! {
            biased;
            end = term.keep() => Ok(end),
            Err(failure) = poll_fn(|cx| work.poll_run(&mut arrivals, admission, cx)) => Err(failure),
            cause = feed.run() => Err(self.cannot_read(cause)),
            never = lag.measure(&self.context) => match never {},
        }
    }

    fn cannot_read(&self, cause: Error) -> Error {
        cause.context(format_args!("cannot read {:?}", self.context.source().queue()))
    }

    fn note_failure(&self, failure: &Error) {
        let queue = self.context.source().queue();
        tracing::error!(queue, reader = self.name(), %failure, "the reader failed");
        self.context.set_activity(Activity::Failed(failure.clone()));
        self.metrics.stopped.set(1);
        let drains_others = match failure.source() {
            Some(source) if source.is::<Stopped>() => self.settings.stop_drains_others,
            _ => self.context.options.drains_others,
        };
        if drains_others {
            self.context.broker.shutdown().trigger();
        }
    }

    /// The channel is closed by now, and nothing more starts.
    async fn drain(&self, active: Option<Active>) -> QueueReport {
        let start = Instant::now();
        let shutdown = self.context.source().shutdown();
        // This reader's own bound, if it has one, starts to count here.
        shutdown.trigger();
        let queue = self.context.source().queue().to_owned();
        let mut report =
            QueueReport { queue, finished: true, requeued: 0, stranded: 0, in_doubt: false };

        if let Some(mut active) = active {
            let work = &mut active.work;
            // 1. Let handlers finish, and carry out their outcomes. Abort those that outlast the grace.
            self.finish_before(Stage::GraceOver, work).await;
            report.stranded = work.handlers.abandon();

            // 2. What was decided in time is still filed.
            report.finished =
                self.finish_before(Stage::Closing, work).await && report.stranded == 0;
            report.requeued = work.unfinished().saturating_sub(report.stranded);
            report.in_doubt = work.has_run_ahead() || work.term.has_ended();
            work.withdraw();

            // 3. Save the checkpoint, and let the next replica have the lease.
            tokio::select! {
                biased;
                () = work.term.close() => {}
                () = reached(shutdown, Stage::Closed) => {}
            }
            report.in_doubt |= work.term.has_unsaved();
        }

        let QueueReport { ref queue, finished, requeued, stranded, in_doubt } = report;
        self.context.metrics.drained(start.elapsed(), stranded);
        tracing::info!(queue, finished, requeued, stranded, in_doubt, "drained");
        report
    }

    async fn finish_before(&self, deadline: Stage, work: &mut Work) -> bool {
        let term = work.term.clone();
        let finishing = async {
            tokio::select! {
                biased;
                _ = term.keep() => work.withdraw(),
                () = poll_fn(|cx| work.poll_finish(cx)) => {}
            }
            poll_fn(|cx| work.poll_finish(cx)).await;
        };
        tokio::select! {
            biased;
            () = finishing => true,
            () = reached(self.context.source().shutdown(), deadline) => false,
        }
    }
}
