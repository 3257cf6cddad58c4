//! One channel and the deliveries that came on it. This is the only place that settles them.
//!
//! A delivery is waiting, with a handler, or being forwarded. When the session is dropped the broker
//! has them all again, so a tag never outlives its channel.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;
use tower_rabbitmq_layers::{Message, Outcome, driver::mark_settled};
use tracing::{Instrument, Span};

use super::{
    Context,
    action::Action,
    delivery_count::hands_back_by_copy,
    forward::{Ending, REQUEUED},
    ledger::Ledger,
};
use crate::{
    telemetry::{Fate, process_span},
    transport::{Channel, Delivery, Event, Settlement},
    wire::Error,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Intake {
    Open { prefetch: u16 },
    Cancelling,
    Cancelled,
}

/// Names a delivery across channels, each of which counts its tags from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket {
    session: u64,
    tag: u64,
}

struct Held {
    message: Message,
    span: Span,
    took: Option<Duration>,
}

impl Drop for Held {
    fn drop(&mut self) {
        mark_settled(&self.message);
    }
}

pub(super) struct Session {
    context: Arc<Context>,
    number: u64,
    channel: Box<dyn Channel>,
    ledger: Ledger<Held>,
    waiting: VecDeque<u64>,
    forwards: FuturesUnordered<BoxFuture<'static, (u64, Ending)>>,
    pub(super) intake: Intake,
    pub(super) has_subscribed: bool,
    /// Why the session must end, once it must.
    pub(super) lost: Option<Error>,
    pub(super) requeued: usize,
    /// Open tags of an ordered consumer, which go back together when the channel closes.
    kept_for_close: usize,
}

impl Session {
    pub(super) fn new(context: Arc<Context>, number: u64, channel: Box<dyn Channel>) -> Self {
        Self {
            context,
            number,
            channel,
            ledger: Ledger::new(),
            waiting: VecDeque::new(),
            forwards: FuturesUnordered::new(),
            intake: Intake::Cancelled,
            has_subscribed: false,
            lost: None,
            requeued: 0,
            kept_for_close: 0,
        }
    }

    pub(super) fn subscribe(&mut self, prefetch: u16) {
        self.channel.consume(prefetch);
        self.intake = Intake::Open { prefetch };
    }

    pub(super) fn cancel(&mut self) {
        if let Intake::Open { .. } = self.intake {
            self.channel.cancel();
            self.intake = Intake::Cancelling;
        }
    }

    /// Takes in what the broker has sent, and the forwards that have ended.
    pub(super) fn poll(&mut self, cx: &mut task::Context<'_>) {
        while self.lost.is_none()
            && let Poll::Ready(event) = self.channel.poll_event(cx)
        {
            match event {
                Event::Delivery(delivery) => self.receive(delivery),
                Event::Subscribed => {
                    self.has_subscribed = true;
                    self.context.note_subscribed();
                }
                Event::Cancelled => self.intake = Intake::Cancelled,
                Event::Lost(cause) => self.lost = Some(cause),
            }
        }
        while let Poll::Ready(Some((tag, ending))) = self.forwards.poll_next_unpin(cx) {
            self.settle(tag, ending);
        }
        // With no subscription, nothing else tells of a dead channel.
        if self.intake == Intake::Cancelled && !self.channel.is_open() {
            self.lost.get_or_insert_with(|| Error::connection("the channel was closed"));
        }
    }

    fn receive(&mut self, Delivery { tag, redelivered, content, defect }: Delivery) {
        let message = content
            .into_message()
            .redelivered(redelivered)
            .source(self.context.source.clone())
            .build();
        let span = if defect.is_some() { process_span(&message) } else { Span::none() };
        self.ledger.open(tag, Held { message, span, took: None });
        match defect {
            None => self.waiting.push_back(tag),
            Some(defect) => {
                self.context
                    .registry
                    .update(|entry| entry.last_unreadable = Some((Instant::now(), defect.clone())));
                self.carry_out(
                    tag,
                    Outcome::park(defect.clone())
                        .with_reason(format!("could not be decoded: {defect}")),
                );
            }
        }
    }

    /// The delivery that starts next. There is none on a dead channel, whatever it had buffered.
    pub(super) fn head(&self) -> Option<&Message> {
        let held = self.ledger.get(*self.waiting.front()?)?;
        (self.lost.is_none() && self.channel.is_open()).then_some(&held.message)
    }

    pub(super) fn start_head(&mut self) -> Option<(Ticket, Message, Span)> {
        let tag = self.waiting.pop_front()?;
        let held = self.ledger.get_mut(tag)?;
        held.span = process_span(&held.message);
        Some((Ticket { session: self.number, tag }, held.message.clone(), held.span.clone()))
    }

    /// Carries out a handler's outcome, unless its delivery came on an earlier channel.
    pub(super) fn conclude(&mut self, ticket: Ticket, outcome: Outcome, took: Duration) {
        if ticket.session == self.number
            && let Some(held) = self.ledger.get_mut(ticket.tag)
        {
            held.took = Some(took);
            self.carry_out(ticket.tag, outcome);
        }
    }

    fn carry_out(&mut self, tag: u64, outcome: Outcome) {
        match Action::of(outcome) {
            Action::Ack => self.settle(tag, (Settlement::Ack, Fate::Acked)),
            Action::Forward(forward) => {
                self.settle_later(tag, |context, message| async move {
                    context.forward(&message, forward).await
                });
            }
            Action::HandBack
                if self.ledger.get(tag).is_some_and(|held| held.message.redelivered()) =>
            {
                self.settle_later(tag, |context, message| async move {
                    context.hand_back_unhurried(&message).await
                });
            }
            Action::HandBack => self.settle(tag, REQUEUED),
        }
    }

    /// Hands back, unrun, every waiting delivery after the first `keep`. Returns whether there was any.
    pub(super) fn hand_back_waiting(&mut self, keep: usize) -> bool {
        let tags = self.waiting.split_off(keep.min(self.waiting.len()));
        // An ordered consumer's requeue closes the channel, which would count against those it keeps.
        let must_copy =
            self.context.source.is_ordered() && !self.context.source.shutdown().is_draining();
        for &tag in &tags {
            if must_copy
                || self.ledger.get(tag).is_some_and(|held| hands_back_by_copy(&held.message))
            {
                self.settle_later(tag, |context, message| async move {
                    context.hand_back_by_copy(&message).await
                });
            } else {
                self.settle(tag, REQUEUED);
            }
        }
        !tags.is_empty()
    }

    fn settle_later<F>(&mut self, tag: u64, work: impl FnOnce(Arc<Context>, Message) -> F)
    where
        F: Future<Output = Ending> + Send + 'static,
    {
        if let Some(held) = self.ledger.get(tag) {
            let work =
                work(self.context.clone(), held.message.clone()).instrument(held.span.clone());
            self.forwards.push(work.map(move |ending| (tag, ending)).boxed());
        }
    }

    fn settle(&mut self, tag: u64, (settlement, fate): Ending) {
        let Some(held) = self.ledger.get(tag) else { return };
        self.context.metrics.settled(fate, held.took, &held.span);
        self.requeued += usize::from(fate == Fate::Requeued);

        if settlement == Settlement::Requeue && self.context.source.is_ordered() {
            // Alone it would come back behind its successors, so they all go back with it.
            mark_settled(&held.message);
            self.kept_for_close += 1;
            if !self.context.source.shutdown().is_draining() {
                self.lost.get_or_insert_with(|| {
                    Error::connection("starting over, to hand a message back in order")
                });
            }
        } else {
            self.ledger.finish(tag, settlement);
        }
    }

    /// Sends the acks and requeues that have gathered.
    pub(super) fn flush(&mut self) {
        self.ledger.flush(|frame| self.channel.settle(frame));
    }

    pub(super) fn poll_written(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        self.flush();
        self.channel.poll_flushed(cx)
    }

    pub(super) fn unflushed(&self) -> usize {
        self.ledger.finished_count()
    }

    pub(super) fn unsettled(&self) -> usize {
        self.ledger.open_count() - self.kept_for_close
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub(super) fn forwarding(&self) -> usize {
        self.forwards.len()
    }

    /// Sends what has finished and closes the channel, which hands back the rest.
    pub(super) fn close(mut self) -> BoxFuture<'static, ()> {
        self.flush();
        self.channel.close()
    }
}
