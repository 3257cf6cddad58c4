//! Runs the messages of one term, and moves the checkpoint past those that are finished.
//!
//! A message in the window is in line, with a handler, being forwarded, or left unfinished. It is
//! finished when a consumer would have acked it.

use std::{
    collections::BTreeSet,
    sync::Arc,
    task::{self, Poll, ready},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::sync::mpsc;
use tower_rabbitmq_layers::{
    Message, Stack,
    driver::{Driver, LastRunTook},
    settle::{Plan, Settlement, Then},
};
use tracing::{Instrument, Span};

use super::{
    Checkpoint, Stopped,
    lag::Lag,
    term::{End, Term},
    transaction::Place,
    window::Window,
};
use crate::{
    consumer::{
        Context,
        admission::Admission,
        handlers::{Finished, Handlers},
        session::park_unreadable,
        settle::{Ending, Forward, Forwarded, Hold},
        state::intake::Ticket,
    },
    telemetry::{Disposition, process_span},
    transport::{Acknowledgement, memory::UnfinishedRead},
    wire::{Error, ErrorKind, Result},
};

pub(super) struct Arrival {
    pub(super) message: Message,
    pub(super) after: Checkpoint,
    /// What could not be read of it.
    pub(super) defect: Option<String>,
    pub(super) unfinished: Option<UnfinishedRead>,
}

struct Begun {
    message: Message,
    span: Span,
    took: Option<Duration>,
    hold: Option<Hold>,
    /// Kept while it is unfinished, since a layer may have tied its key's turn to the outcome.
    carried_out: Option<Plan>,
    _unfinished: Option<UnfinishedRead>,
}

pub(super) struct Work {
    context: Arc<Context>,
    pub(super) term: Arc<Term>,
    pub(super) lag: Arc<Lag>,
    window: Window<Begun>,
    /// The offsets that wait for the service to be ready.
    line: BTreeSet<u64>,
    pub(super) handlers: Handlers,
    forwards: FuturesUnordered<BoxFuture<'static, (u64, Forwarded)>>,
    stopped: Option<Stopped>,
}

impl Work {
    pub(super) fn new(context: Arc<Context>, term: Term, lag: Lag) -> Self {
        Self {
            handlers: Handlers::new(context.clone()),
            context,
            term: Arc::new(term),
            lag: Arc::new(lag),
            window: Window::new(),
            line: BTreeSet::new(),
            forwards: FuturesUnordered::new(),
            stopped: None,
        }
    }

    /// Ready only when the reader cannot go on. A renewal of the lease does not wake it, so poll it in
    /// the task that [keeps](Term::keep) the term, after that.
    pub(super) fn poll_run(
        &mut self,
        arrivals: &mut mpsc::Receiver<Arrival>,
        admission: &mut Admission<impl Stack>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<()>> {
        loop {
            let _ = self.poll_finish(cx);
            if let Some(stopped) = self.stopped.take() {
                let what = format_args!("cannot read on in {:?}", self.context.source().queue());
                return Poll::Ready(Err(Error::caused_by(ErrorKind::Service, what, stopped)));
            }
            if !self.term.is_valid() || self.context.source().shutdown().is_draining() {
                ready!(admission.poll_pass_on_permit(cx))?;
                return Poll::Pending;
            }
            if let Some(&offset) = self.line.first() {
                ready!(self.poll_start(offset, admission, cx))?;
            } else if self.window.len() < self.context.source().prefetch().into()
                && let Poll::Ready(Some(arrival)) = arrivals.poll_recv(cx)
            {
                self.admit(arrival);
            } else {
                return Poll::Pending;
            }
        }
    }

    /// Ready when no handler is running and no plan is being carried out.
    pub(super) fn poll_finish(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        while let Some(finished) = self.handlers.poll_finished(cx) {
            self.conclude(finished);
        }
        while let Poll::Ready(Some((offset, forwarded))) = self.forwards.poll_next_unpin(cx) {
            match forwarded {
                Forwarded::Ended { ending, plan } => self.end(offset, ending, plan),
                Forwarded::Kept { rerun, counts_as, hold } => {
                    self.keep(offset, rerun, counts_as, hold)
                }
                Forwarded::Stopped { reason, plan } => {
                    if let Some(begun) = self.window.get_mut(offset) {
                        begun.carried_out = Some(plan);
                    }
                    self.stopped.get_or_insert(Stopped { offset, reason });
                }
            }
        }
        let is_done = self.handlers.running() == 0 && self.forwards.is_empty();
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    }

    fn admit(&mut self, Arrival { mut message, after, defect, unfinished }: Arrival) {
        let offset = after.next_offset - 1;
        // A start that was a time or `first` might mean another offset after a restart.
        if self.term.finished().is_none() {
            self.term.finish(Checkpoint::new(offset, None));
        }
        message.insert_extension(Place { term: self.term.clone(), checkpoint: after });
        let unreadable = defect.map(|defect| park_unreadable(&message, defect));
        let span = unreadable.as_ref().map_or_else(Span::none, |_| process_span(&message, offset));
        let begun = Begun {
            message,
            span,
            took: None,
            hold: None,
            carried_out: None,
            _unfinished: unfinished,
        };
        self.window.open(after, begun);
        self.lag.note_oldest_unfinished(self.window.oldest_offset().unwrap_or(offset));
        match unreadable {
            Some(plan) => self.carry_out(offset, plan),
            None => drop(self.line.insert(offset)),
        }
    }

    fn poll_start(
        &mut self,
        offset: u64,
        admission: &mut Admission<impl Stack>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<()>> {
        if let Some(begun) = self.window.get_mut(offset) {
            let service = ready!(admission.poll_ready_for(&begun.message, cx))?;
            begun.span = process_span(&begun.message, offset);
            // A term waits for its handlers, so an offset alone names a run.
            let ticket = Ticket { session: 0, tag: offset };
            self.handlers.start(service, ticket, &begun.message, begun.span.clone());
        }
        self.line.remove(&offset);
        Poll::Ready(Ok(()))
    }

    fn conclude(&mut self, Finished { ticket, outcome, took }: Finished) {
        if !self.term.has_ended()
            && let Some(begun) = self.window.get_mut(ticket.tag)
        {
            begun.took = Some(outcome.extensions().get().map_or(took, |&LastRunTook(last)| last));
            let plan = Plan::of(outcome, &begun.message);
            self.carry_out(ticket.tag, plan);
        }
    }

    fn carry_out(&mut self, offset: u64, plan: Plan) {
        if *plan.then() == Then::Ack && !plan.outcome().may_fall_back() {
            return self.end(offset, Ending::ACKED, None);
        }
        let Some(begun) = self.window.get_mut(offset) else { return };
        let hold = begun.hold.take().unwrap_or_else(|| Hold::new(self.context.clone(), offset));
        let forward = Forward::new(self.context.clone(), begun.message.clone(), hold, None);
        let forwarding = forward.carry_out(plan).instrument(begun.span.clone());
        self.forwards.push(forwarding.map(move |forwarded| (offset, forwarded)).boxed());
    }

    fn keep(&mut self, offset: u64, rerun: Message, counts_as: Option<Disposition>, hold: Hold) {
        let Some(begun) = self.window.get_mut(offset) else { return };
        if let Some(disposition) = counts_as {
            self.context.metrics.settled(disposition, begun.took.take(), &begun.span);
        }
        begun.message = rerun;
        begun.hold = Some(hold);
        self.line.insert(offset);
    }

    fn end(&mut self, offset: u64, ending: Ending, plan: Option<Plan>) {
        let Some(begun) = self.window.get_mut(offset) else { return };
        self.context.metrics.settled(ending.disposition, begun.took, &begun.span);
        if ending.acknowledgement != Acknowledgement::Ack {
            begun.carried_out = plan;
            if !self.context.source().shutdown().is_draining() {
                self.term.end(End::StartOver("a message must run again before those behind it"));
            }
            return;
        }
        if ending.settlement == Settlement::Acked && self.term.owes_a_commit() {
            return self.term.end(End::Misuse(
                "a layer outside the `TransactionLayer` replaced its outcome, and with that its commit",
            ));
        }
        self.term.set_owes_a_commit(false);
        Driver::settle(&begun.message, ending.settlement);
        if let Some(checkpoint) = self.window.finish(offset) {
            self.term.finish(checkpoint);
            let oldest = self.window.oldest_offset().unwrap_or(checkpoint.next_offset);
            self.lag.note_oldest_unfinished(oldest);
        }
    }

    pub(super) fn unfinished(&self) -> usize {
        self.window.unfinished().count()
    }

    /// Whether a message is finished that the checkpoint cannot pass, because an older one is not.
    pub(super) fn has_run_ahead(&self) -> bool {
        self.window.len() > self.unfinished()
    }

    /// Gives up all that is unfinished. Running handlers go on, and their outcomes are dropped.
    pub(super) fn withdraw(&mut self) {
        // Newest first: a withdrawn message gives up its turn, and the next must not start with it.
        for begun in self.window.unfinished().rev() {
            Driver::settle(&begun.message, Settlement::Lost);
        }
        self.forwards.clear();
        self.line.clear();
        self.window = Window::new();
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.withdraw();
    }
}
