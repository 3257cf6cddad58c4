//! One term of a reader, as the engine sees it. A tag is an offset, and an ack moves the checkpoint.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    task::{self, Poll, Waker, ready},
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Fuse},
};
use tokio::sync::mpsc;
use tower_rabbitmq_layers::driver::{Stage, reached};

use super::{
    feed::{Feed, Fetched},
    lag::Lag,
    options::ReaderOptions,
    store::Checkpoint,
    term::Term,
    transaction::Position,
    window::Window,
};
use crate::{
    broker::registry::Activity,
    consumer::{
        Context,
        state::{holdings::CancelCost, returns::Returns},
        subscription::{Arrival, Event, Subscription, SubscriptionState},
    },
    telemetry::StreamMetrics,
    transport::{Acknowledgement, LastAcks, SettleFrame, memory::UnfinishedRead},
    wire::Error,
};

pub(super) struct StreamSubscription {
    context: Arc<Context>,
    metrics: Arc<StreamMetrics>,
    term: Arc<Term>,
    lag: Arc<Lag>,
    /// Saves the checkpoint and renews the lease, and gives why the term has ended.
    keeping: Fuse<BoxFuture<'static, &'static str>>,
    /// Fills `fetched`, and gives why it cannot go on.
    feeding: Fuse<BoxFuture<'static, Error>>,
    fetched: mpsc::Receiver<Result<Fetched, Error>>,
    /// What stops the reader once it has finished all that came before.
    ahead: Option<Error>,
    window: Window<Option<UnfinishedRead>>,
    /// The offsets that the engine has not settled in any way.
    unsettled: BTreeSet<u64>,
    answers: VecDeque<Event>,
    is_consuming: bool,
    waker: Option<Waker>,
}

impl StreamSubscription {
    pub(super) fn new(
        context: &Arc<Context>,
        settings: &Arc<ReaderOptions>,
        metrics: &Arc<StreamMetrics>,
        term: Term,
    ) -> Self {
        let (term, lag) = (Arc::new(term), Arc::new(Lag::new(metrics.clone())));
        let (sender, fetched) = mpsc::channel(1);
        let feed = Feed::new(context.clone(), settings.clone(), term.clone(), lag.clone(), sender);
        let keeping = term.clone();
        metrics.active.increment(1);
        Self {
            context: context.clone(),
            metrics: metrics.clone(),
            keeping: async move { keeping.keep().await }.boxed().fuse(),
            feeding: feed.run().boxed().fuse(),
            term,
            lag,
            fetched,
            ahead: None,
            window: Window::new(),
            unsettled: BTreeSet::new(),
            answers: VecDeque::new(),
            is_consuming: false,
            waker: None,
        }
    }

    fn admit(&mut self, Fetched { mut message, after, defect, unfinished }: Fetched) -> Arrival {
        let offset = after.next_offset - 1;
        // A start that was a time or `first` might mean another offset after a restart.
        if self.term.finished().is_none() {
            self.term.finish(Checkpoint::new(offset, None));
        }
        message.insert_extension(Position { term: self.term.clone(), checkpoint: after });
        self.window.open(after, unfinished);
        self.unsettled.insert(offset);
        self.lag.note_oldest_unfinished(self.window.oldest_offset().unwrap_or(offset));
        Arrival { tag: offset, message, returns: 0, clean_returns: 0, defect }
    }

    fn finish(&mut self, offset: u64) {
        if let Some(checkpoint) = self.window.finish(offset) {
            self.term.finish(checkpoint);
            let oldest = self.window.oldest_offset().unwrap_or(checkpoint.next_offset);
            self.lag.note_oldest_unfinished(oldest);
        }
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl Subscription for StreamSubscription {
    fn returns(&self) -> Returns {
        Returns::Harmless
    }

    /// A stream takes nothing back, so the engine must keep what it has, as for the worst of queues.
    fn cancel_cost(&self) -> CancelCost {
        CancelCost::Both
    }

    /// The window follows the source's prefetch by itself.
    fn consume(&mut self, _: u16) {
        self.is_consuming = true;
        self.answers.push_back(Event::Subscribed);
        self.wake();
    }

    fn cancel(&mut self) {
        self.is_consuming = false;
        self.answers.push_back(Event::Cancelled);
        self.wake();
    }

    fn poll_event(&mut self, cx: &mut task::Context<'_>) -> Poll<Event> {
        self.waker = Some(cx.waker().clone());
        if let Some(answer) = self.answers.pop_front() {
            return Poll::Ready(answer);
        }
        if let Poll::Ready(why) = self.keeping.poll_unpin(cx) {
            let cause = format_args!("starting over from the checkpoint, since {why}");
            return Poll::Ready(Event::Lost(Error::connection(cause)));
        }
        let source = self.context.source();
        if source.shutdown().is_draining() {
            self.feeding = Fuse::terminated();
            return Poll::Pending;
        }
        let failure = match self.feeding.poll_unpin(cx) {
            Poll::Ready(cause) => Some(cause),
            Poll::Pending => self.ahead.take_if(|_| self.window.len() == 0),
        };
        if let Some(cause) = failure {
            let failure = cause.context(format_args!("cannot read {:?}", source.queue()));
            return Poll::Ready(Event::Failed(failure));
        }
        if !self.is_consuming || self.window.len() >= source.prefetch().into() {
            return Poll::Pending;
        }
        match ready!(self.fetched.poll_recv(cx)) {
            Some(Ok(fetched)) => Poll::Ready(Event::Delivery(self.admit(fetched))),
            Some(Err(gap)) => {
                self.ahead = Some(gap);
                self.poll_event(cx)
            }
            None => Poll::Pending,
        }
    }

    fn state(&self) -> SubscriptionState {
        match (self.term.has_ended(), self.term.is_valid()) {
            (true, _) => SubscriptionState::Closed,
            (false, true) => SubscriptionState::Open,
            (false, false) => SubscriptionState::Suspended,
        }
    }

    fn settle(&mut self, SettleFrame { tag, multiple, acknowledgement }: SettleFrame) {
        let first = if multiple { 0 } else { tag };
        let offsets: Vec<_> = self.unsettled.extract_if(first..=tag, |_| true).collect();
        if acknowledgement == Acknowledgement::Ack {
            offsets.into_iter().for_each(|offset| self.finish(offset));
        } else if !self.context.source().shutdown().is_draining() {
            self.term.end("a message must run again before those behind it");
        }
        self.wake();
    }

    fn closes_after_its_handlers(&self) -> bool {
        true
    }

    /// Saves the checkpoint, and lets the next replica have the lease.
    fn close(mut self: Box<Self>) -> BoxFuture<'static, LastAcks> {
        (self.keeping, self.feeding) = (Fuse::terminated(), Fuse::terminated());
        // A finished message that the checkpoint cannot pass will run again.
        let will_repeat = self.window.has_run_ahead() || self.term.has_ended();
        let (term, shutdown) = (self.term.clone(), self.context.source().shutdown().clone());
        Box::pin(async move {
            tokio::select! {
                biased;
                () = term.close() => {}
                () = reached(&shutdown, Stage::Closed) => {}
            }
            // A reader that has failed stays as far behind as it was.
            if !matches!(self.context.member.registration.activity(), Some(Activity::Failed(_))) {
                self.metrics.lag.set(0);
            }
            if will_repeat || term.has_unsaved() { LastAcks::InDoubt } else { LastAcks::PassedOn }
        })
    }
}

impl Drop for StreamSubscription {
    fn drop(&mut self) {
        self.metrics.active.decrement(1);
    }
}
