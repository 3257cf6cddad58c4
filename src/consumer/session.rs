//! One channel and the deliveries that came on it. This is the only place that settles them.
//!
//! A delivery is waiting, with a handler, or being forwarded. When the session is dropped the broker
//! has them all again, so a tag never outlives its channel.

use std::{
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;
use tower_rabbitmq_layers::{
    Message, Outcome, Verdict,
    driver::{Driver, LastRunTook},
    settle::{Plan, Settlement, Then},
};
use tracing::{Instrument, Span};

use super::{
    Context,
    deliveries::{Deliveries, Held},
    handlers::Finished,
    receive::Reception,
    settle::{Ending, Forward, Forwarded, Hold, Standing},
    state::{
        holdings::{CancelCost, Holdings},
        intake::{Intake, Ticket},
        ledger::Ledger,
        line::{Line, Selection, Waiter},
        replacements::Replacements,
        returns::Returns,
        suspects::{Blame, CULPRIT},
    },
};
use crate::{
    telemetry::{Disposition, process_span, record_foreign_envelope},
    transport::{Acknowledgement, Channel, ChannelEvent, LastAcks, RawDelivery},
    wire::Error,
};

/// How long a message whose properties could not be read shows in health.
const UNREADABLE_SHOWS_FOR: Duration = Duration::from_secs(5 * 60);

pub(super) struct Starting {
    pub(super) ticket: Ticket,
    pub(super) waiter: Waiter,
    pub(super) message: Message,
    pub(super) span: Span,
}

pub(super) struct Session {
    context: Arc<Context>,
    /// How many channels the consumer has had before this one.
    number: u64,
    reception: Reception,
    /// Dropped before `forwards`, whose plans may hold turns too.
    deliveries: Deliveries,
    line: Line,
    replacements: Replacements,
    forwards: FuturesUnordered<BoxFuture<'static, (u64, Forwarded)>>,
    pub(super) channel: Box<dyn Channel>,
    last_tag: u64,
    last_return_settled: Option<Instant>,
    /// The first tag of the latest subscription.
    window_start: u64,
    cancel_cost: CancelCost,
    queue_expires: bool,
    pub(super) has_subscribed: bool,
    /// Why the session must end, once it must.
    pub(super) lost: Option<Error>,
    pub(super) requeued: usize,
    /// Open tags of an ordered consumer, which go back together when the channel closes.
    kept_for_close: usize,
}

impl Session {
    pub(super) fn new(context: Arc<Context>, number: u64, channel: Box<dyn Channel>) -> Self {
        let facts = context.control.facts();
        let source = context.source().clone();
        Self {
            reception: Reception {
                source,
                returns: facts.returns(),
                version: facts.version,
                blame: Blame::default(),
            },
            cancel_cost: context.control.cancel_cost(),
            queue_expires: facts.expires_soon(),
            context,
            number,
            deliveries: Deliveries(Ledger::new()),
            line: Line::default(),
            replacements: Replacements::default(),
            forwards: FuturesUnordered::new(),
            channel,
            last_tag: 0,
            last_return_settled: None,
            window_start: 1,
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
        let now = Instant::now();
        while self.lost.is_none()
            && let Poll::Ready(event) = self.channel.poll_event(cx)
        {
            match event {
                ChannelEvent::Delivery(delivery) => self.receive(delivery, now),
                ChannelEvent::Subscribed => {
                    intake.subscribed();
                    self.window_start = self.last_tag + 1;
                    self.has_subscribed = true;
                    self.context.note_subscribed();
                }
                ChannelEvent::Cancelled => intake.cancelled(),
                ChannelEvent::Lost(cause) => self.lost = Some(cause),
            }
        }
        while let Poll::Ready(Some((tag, forwarded))) = self.forwards.poll_next_unpin(cx) {
            self.replacements.end(tag, now);
            match forwarded {
                Forwarded::Ended { ending, plan } => {
                    if let Some(held) = self.deliveries.0.get_mut(tag) {
                        held.carried_out = plan.map(Box::new);
                    }
                    self.settle(tag, ending);
                }
                Forwarded::Kept { rerun, counts_as, hold } => {
                    self.keep(tag, rerun, counts_as, hold)
                }
                Forwarded::Stopped { .. } => self.settle(tag, Ending::REQUEUED),
            }
        }
        // With no subscription, nothing else tells of a dead channel.
        if intake.is_stopped() && !self.channel.is_open() {
            self.lost.get_or_insert_with(|| Error::connection("the channel was closed"));
        }
    }

    fn receive(&mut self, delivery: RawDelivery, arrived: Instant) {
        let RawDelivery { tag, redelivered, content, defect } = delivery;
        let (message, returns) = self.reception.receive(content, redelivered, arrived);
        let held = Held {
            message,
            arrived,
            returns,
            span: Span::none(),
            took: None,
            carried_out: None,
            hold: None,
            at_close: Settlement::Lost,
        };
        let plan = match defect {
            Some(defect) => Some(park_unreadable(&held.message, defect)),
            None if held.message.delivery_count() >= CULPRIT
                && self.context.options.parks_culprits =>
            {
                Some(park_culprit(&held.message))
            }
            // One that has come back is not held for its wait, since only a copy stops its count.
            None if returns > 0 => Plan::if_early(&held.message, Duration::ZERO),
            None => Plan::if_early(&held.message, self.context.options.longest_wait),
        };
        let mut waiter = held.as_waiter(tag, self.number);
        if self.returns().are_used_up(returns) {
            waiter.body_size = 0;
        }
        self.last_tag = tag;
        self.context.member.counts.note_delivery();
        self.deliveries.0.open(tag, held);
        self.line_up(waiter, plan);
    }

    /// Puts a delivery whose queue has refused its copy back in line.
    fn keep(&mut self, tag: u64, rerun: Message, counts_as: Option<Disposition>, hold: Hold) {
        let Some(held) = self.deliveries.0.get_mut(tag) else { return };
        let mut waiter = Waiter { may_go_back: false, ..held.as_waiter(tag, self.number) };
        if let Some(disposition) = counts_as {
            self.context.metrics.settled(disposition, held.took.take(), &held.span);
            // It has had its run, and the process is still here.
            waiter = Waiter { has_returned: false, is_suspect: false, ..waiter };
        }
        let plan = Plan::if_early(&rerun, self.context.options.longest_wait);
        held.message = rerun;
        held.hold = Some(hold);
        self.line_up(waiter, plan);
    }

    /// A delivery that has a plan already does not go to the stack.
    fn line_up(&mut self, waiter: Waiter, plan: Option<Plan>) {
        let Some(plan) = plan else { return self.line.join(waiter) };
        if let Some(held) = self.deliveries.0.get_mut(waiter.tag) {
            held.span = process_span(&held.message, waiter.tag);
            record_foreign_envelope(&held.span, &held.message);
        }
        self.carry_out(waiter.tag, plan);
    }

    pub(super) fn returns(&self) -> Returns {
        self.reception.returns
    }

    fn keeps_order(&self) -> bool {
        self.context.source().is_ordered() || self.cancel_cost.hands_over()
    }

    /// The delivery that starts next. There is none on a dead channel, whatever it had buffered.
    fn first_waiter(&self) -> Option<Waiter> {
        let first = *self.line.first()?;
        (self.lost.is_none() && self.channel.is_open()).then_some(first)
    }

    pub(super) fn first(&self) -> Option<&Message> {
        Some(&self.deliveries.0.get(self.first_waiter()?.tag)?.message)
    }

    pub(super) fn holdings(&mut self, running: usize, cx: &mut task::Context<'_>) -> Holdings<'_> {
        let first = self.first_waiter();
        // Asking sends the acks that have gathered, so it is asked only where it matters.
        let has_unwritten_acks =
            first.is_some_and(|first| first.is_suspect) && self.poll_written(cx).is_pending();
        Holdings {
            line: &self.line,
            replacements: &self.replacements,
            returns: self.returns(),
            first,
            has_unwritten_acks,
            last_return_settled: self.last_return_settled,
            running,
            stuck: self.context.member.stuck.count_from(0),
            stuck_in_window: self.context.member.stuck.count_from(self.window_start),
            unsettled: self.unsettled(),
            is_ordered: self.context.source().is_ordered(),
            cancel_cost: self.cancel_cost,
            queue_expires: self.queue_expires,
        }
    }

    pub(super) fn start_first(&mut self) -> Option<Starting> {
        let waiter = self.line.take_first()?;
        let held = self.deliveries.0.get_mut(waiter.tag)?;
        held.span = process_span(&held.message, waiter.tag);
        Some(Starting {
            ticket: Ticket { session: self.number, tag: waiter.tag },
            waiter,
            message: held.message.clone(),
            span: held.span.clone(),
        })
    }

    /// Carries out a handler's outcome, unless its delivery came on an earlier channel.
    pub(super) fn conclude(&mut self, Finished { ticket, outcome, took }: Finished) {
        if ticket.session == self.number
            && let Some(held) = self.deliveries.0.get_mut(ticket.tag)
        {
            let source = self.context.source();
            let is_turned_back =
                outcome.verdict() == Verdict::Requeue && outcome.destination().is_none();
            if is_turned_back && source.is_paused() && !source.shutdown().is_draining() {
                // It keeps its place, and goes back to the queue only if the line does.
                held.message.mark_unstarted();
                return self.line.join(held.as_waiter(ticket.tag, self.number));
            }
            held.took = Some(outcome.extensions().get().map_or(took, |&LastRunTook(last)| last));
            let plan = Plan::of(outcome, &held.message);
            self.carry_out(ticket.tag, plan);
        }
    }

    fn carry_out(&mut self, tag: u64, plan: Plan) {
        // A stream takes a requeue for an ack.
        let may_requeue = || {
            self.deliveries.0.get(tag).is_some_and(|held| {
                !self.context.is_on_a_stream(&held.message)
                    && !self.hands_back_by_copy(held, self.keeps_order())
            })
        };
        match plan.then() {
            Then::Ack if !plan.outcome().may_fall_back() => self.settle(tag, Ending::ACKED),
            Then::HandBack if plan.wait().is_zero() && may_requeue() => {
                self.settle(tag, Ending::REQUEUED)
            }
            _ => self.settle_later(tag, |forward| forward.carry_out(plan)),
        }
    }

    fn hands_back_by_copy(&self, held: &Held, keeps_order: bool) -> bool {
        self.returns().hands_back_by_copy(held.message.delivery_count(), keeps_order)
    }

    /// A waiting message that an ordered consumer would hand back in another way than this one.
    pub(super) fn at_risk_of_losing_its_place(&self) -> Option<&Message> {
        let is_worn = |held: &Held, keeps_order| {
            self.returns()
                .replaced_from(keeps_order)
                .is_some_and(|from| u64::from(held.returns) >= from)
        };
        let way_back = |held, keeps_order| {
            (self.hands_back_by_copy(held, keeps_order), is_worn(held, keeps_order))
        };
        let mut waiting = self.line.iter().filter_map(|waiter| self.deliveries.0.get(waiter.tag));
        Some(&waiting.find(|held| way_back(held, false) != way_back(held, true))?.message)
    }

    /// Hands back waiting deliveries, unrun.
    pub(super) fn hand_back(&mut self, selection: Selection) {
        let keeps_order = self.keeps_order();
        for waiter @ Waiter { tag, .. } in self.line.take(selection) {
            let Some(held) = self.deliveries.0.get(tag) else { continue };
            if matches!(selection, Selection::Worn(_)) {
                self.replacements.begin(waiter, Instant::now());
                self.settle_later(tag, Forward::replace);
            } else if self.hands_back_by_copy(held, keeps_order) {
                self.settle_later(tag, Forward::hand_back_unrun);
            } else {
                self.settle(tag, Ending::REQUEUED);
            }
        }
    }

    fn settle_later<F>(&mut self, tag: u64, work: impl FnOnce(Forward) -> F)
    where
        F: Future<Output = Forwarded> + Send + 'static,
    {
        let (returns, keeps_order) = (self.returns(), self.keeps_order());
        if let Some(held) = self.deliveries.0.get_mut(tag) {
            let hold = held.hold.take().unwrap_or_else(|| Hold::new(self.context.clone(), tag));
            let standing = Standing { arrived: held.arrived, returns, keeps_order };
            let forward =
                Forward::new(self.context.clone(), held.message.clone(), hold, Some(standing));
            let work = Box::pin(work(forward)).instrument(held.span.clone());
            self.forwards.push(work.map(move |forwarded| (tag, forwarded)).boxed());
        }
    }

    fn settle(&mut self, tag: u64, ending: Ending) {
        let Some(held) = self.deliveries.0.get_mut(tag) else { return };
        held.hold = None;
        if held.message.delivery_count() > 0 {
            self.last_return_settled = Some(Instant::now());
        }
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

    /// As [`flush`](Self::flush), for when a close may soon follow.
    pub(super) fn flush_together(&mut self) {
        let mut frames = Vec::new();
        self.deliveries.0.flush(|frame| frames.push(frame));
        self.channel.settle_together(&frames);
    }

    fn poll_written(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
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
        self.line.len()
    }

    pub(super) fn forwarding(&self) -> usize {
        self.forwards.len()
    }

    /// Sends what has finished and closes the channel, which hands back the rest.
    pub(super) fn close(mut self) -> BoxFuture<'static, LastAcks> {
        self.flush_together();
        drop(self.deliveries);
        self.channel.close()
    }
}

pub(super) fn park_unreadable(message: &Message, defect: String) -> Plan {
    message.source().degrade_for(format!("parked a message with {defect}"), UNREADABLE_SHOWS_FOR);
    let reason = format!("could not be decoded: {defect}");
    Plan::of(Outcome::park(defect).with_reason(reason), message)
}

fn park_culprit(message: &Message) -> Plan {
    let count = message.delivery_count();
    let reason =
        format!("delivered {count} times and never settled; it may be crashing the process");
    Plan::of(Outcome::park(reason.clone()).with_reason(reason), message)
}
