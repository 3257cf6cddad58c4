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
use tower_rabbitmq_layers::{
    Message, Outcome,
    driver::Driver,
    settle::{Plan, Settlement, Then},
};
use tracing::{Instrument, Span};

use super::{
    Context,
    handlers::Finished,
    settle::Ending,
    state::{
        intake::{Intake, Ticket},
        ledger::Ledger,
        suspects::hands_back_by_copy,
    },
};
use crate::{
    telemetry::process_span,
    transport::{Acknowledgement, Channel, ChannelEvent, RawDelivery},
    wire::Error,
};

pub(super) struct Starting {
    pub(super) ticket: Ticket,
    pub(super) message: Message,
    pub(super) span: Span,
}

struct Held {
    message: Message,
    span: Span,
    took: Option<Duration>,
    /// Kept until the delivery is settled, since a layer may have tied its key's turn to the outcome.
    carried_out: Option<Plan>,
    /// How it ends if it is still open when the channel closes.
    at_close: Settlement,
}

struct Deliveries(Ledger<Held>);

impl Drop for Deliveries {
    fn drop(&mut self) {
        // Newest first: a withdrawn message gives up its turn, and the next must not start with it.
        for held in self.0.iter().rev() {
            Driver::settle(&held.message, held.at_close);
        }
    }
}

pub(super) struct Session {
    context: Arc<Context>,
    number: u64,
    /// Dropped before `forwards`, whose plans may hold turns too.
    deliveries: Deliveries,
    waiting: VecDeque<u64>,
    forwards: FuturesUnordered<BoxFuture<'static, (u64, Ending, Option<Plan>)>>,
    channel: Box<dyn Channel>,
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
            deliveries: Deliveries(Ledger::new()),
            waiting: VecDeque::new(),
            forwards: FuturesUnordered::new(),
            channel,
            has_subscribed: false,
            lost: None,
            requeued: 0,
            kept_for_close: 0,
        }
    }

    pub(super) fn subscribe(&mut self, prefetch: u16) {
        self.channel.consume(prefetch);
    }

    pub(super) fn cancel(&mut self) {
        self.channel.cancel();
    }

    /// Takes in what the broker has sent, and the forwards that have ended.
    pub(super) fn poll(&mut self, intake: &mut Intake, cx: &mut task::Context<'_>) {
        while self.lost.is_none()
            && let Poll::Ready(event) = self.channel.poll_event(cx)
        {
            match event {
                ChannelEvent::Delivery(delivery) => self.receive(delivery),
                ChannelEvent::Subscribed => {
                    intake.subscribed();
                    self.has_subscribed = true;
                    self.context.note_subscribed();
                }
                ChannelEvent::Cancelled => intake.cancelled(),
                ChannelEvent::Lost(cause) => self.lost = Some(cause),
            }
        }
        while let Poll::Ready(Some((tag, ending, plan))) = self.forwards.poll_next_unpin(cx) {
            if let Some(held) = self.deliveries.0.get_mut(tag) {
                held.carried_out = plan;
            }
            self.settle(tag, ending);
        }
        // With no subscription, nothing else tells of a dead channel.
        if intake.is_stopped() && !self.channel.is_open() {
            self.lost.get_or_insert_with(|| Error::connection("the channel was closed"));
        }
    }

    fn receive(&mut self, RawDelivery { tag, redelivered, content, defect }: RawDelivery) {
        let source = self.context.source().clone();
        let message = content.into_message().redelivered(redelivered).source(source).build();
        let plan = match defect {
            Some(defect) => Some(self.park_unreadable(&message, defect)),
            None => Plan::if_early(&message),
        };
        let span = if plan.is_some() { process_span(&message) } else { Span::none() };
        self.deliveries.0.open(
            tag,
            Held { message, span, took: None, carried_out: None, at_close: Settlement::Lost },
        );
        match plan {
            Some(plan) => self.carry_out(tag, plan),
            None => self.waiting.push_back(tag),
        }
    }

    fn park_unreadable(&self, message: &Message, defect: String) -> Plan {
        let noted = Some((Instant::now(), defect.clone()));
        self.context.registration.update(|entry| entry.last_unreadable = noted);
        let reason = format!("could not be decoded: {defect}");
        Plan::of(Outcome::park(defect).with_reason(reason), message)
    }

    /// The delivery that starts next. There is none on a dead channel, whatever it had buffered.
    pub(super) fn first(&self) -> Option<&Message> {
        let held = self.deliveries.0.get(*self.waiting.front()?)?;
        (self.lost.is_none() && self.channel.is_open()).then_some(&held.message)
    }

    pub(super) fn start_first(&mut self) -> Option<Starting> {
        let tag = self.waiting.pop_front()?;
        let held = self.deliveries.0.get_mut(tag)?;
        held.span = process_span(&held.message);
        Some(Starting {
            ticket: Ticket { session: self.number, tag },
            message: held.message.clone(),
            span: held.span.clone(),
        })
    }

    /// Carries out a handler's outcome, unless its delivery came on an earlier channel.
    pub(super) fn conclude(&mut self, Finished { ticket, outcome, took }: Finished) {
        if ticket.session == self.number
            && let Some(held) = self.deliveries.0.get_mut(ticket.tag)
        {
            held.took = Some(took);
            let plan = Plan::of(outcome, &held.message);
            self.carry_out(ticket.tag, plan);
        }
    }

    fn carry_out(&mut self, tag: u64, mut plan: Plan) {
        match plan.then() {
            Then::Ack if !plan.outcome().may_fall_back() => self.settle(tag, Ending::ACKED),
            Then::HandBack if plan.wait().is_zero() => self.settle(tag, Ending::REQUEUED),
            _ => self.settle_later(tag, |context, message| async move {
                (context.carry_out(&message, &mut plan).await, Some(plan))
            }),
        }
    }

    /// Hands back, unrun, every waiting delivery after the first `keep`.
    pub(super) fn hand_back_waiting(&mut self, keep: usize) {
        let source = self.context.source();
        // An ordered consumer's requeue closes the channel, which would count against those it keeps.
        let must_copy = source.is_ordered() && !source.shutdown().is_draining();
        for tag in self.waiting.split_off(keep.min(self.waiting.len())) {
            let held = self.deliveries.0.get(tag);
            if must_copy || held.is_some_and(|held| hands_back_by_copy(&held.message)) {
                self.settle_later(tag, |context, message| async move {
                    (context.hand_back_by_copy(&message).await, None)
                });
            } else {
                self.settle(tag, Ending::REQUEUED);
            }
        }
    }

    fn settle_later<F>(&mut self, tag: u64, work: impl FnOnce(Arc<Context>, Message) -> F)
    where
        F: Future<Output = (Ending, Option<Plan>)> + Send + 'static,
    {
        if let Some(held) = self.deliveries.0.get(tag) {
            let work =
                work(self.context.clone(), held.message.clone()).instrument(held.span.clone());
            self.forwards.push(work.map(move |(ending, plan)| (tag, ending, plan)).boxed());
        }
    }

    fn settle(&mut self, tag: u64, ending: Ending) {
        let Some(held) = self.deliveries.0.get_mut(tag) else { return };
        self.context.metrics.settled(ending.disposition, held.took, &held.span);
        self.requeued += usize::from(ending.settlement == Settlement::HandedBack);

        let source = self.context.source();
        if ending.acknowledgement == Acknowledgement::Requeue && source.is_ordered() {
            // Alone it would come back behind its successors, so they all go back with it.
            held.at_close = ending.settlement;
            self.kept_for_close += 1;
            if !source.shutdown().is_draining() {
                self.lost.get_or_insert_with(|| {
                    Error::connection("starting over, to hand a message back in order")
                });
            }
        } else {
            Driver::settle(&held.message, ending.settlement);
            self.deliveries.0.finish(tag, ending.acknowledgement);
        }
    }

    /// Sends the acks and requeues that have gathered.
    pub(super) fn flush(&mut self) {
        self.deliveries.0.flush(|frame| self.channel.settle(frame));
    }

    pub(super) fn poll_written(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        self.flush();
        self.channel.poll_flushed(cx)
    }

    pub(super) fn unflushed(&self) -> usize {
        self.deliveries.0.finished_count()
    }

    pub(super) fn unsettled(&self) -> usize {
        self.deliveries.0.open_count() - self.kept_for_close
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
        drop(self.deliveries);
        self.channel.close()
    }
}
