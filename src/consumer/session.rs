//! One subscription and the deliveries that came by it. This is the only place that settles them.
//!
//! A delivery is waiting, with a handler, or being forwarded. When the session is dropped they will all
//! be delivered again, so a tag never outlives its subscription.

use std::{
    sync::Arc,
    task::{self, Poll},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;
use tower_rabbitmq_layers::{
    Message, Observation, Verdict,
    driver::{Driver, Plan, Then},
    settle::Settlement,
};
use tracing::{Instrument, Span};

use super::{
    Context,
    clean_returns::{Counts, note_clean_close},
    control::Tally,
    deliveries::{Deliveries, OpenDelivery},
    handlers::Finished,
    screening::plan_to_park,
    settle::{Ending, Forward, Forwarded, Standing, StuckTracker, is_on_a_stream},
    state::{
        holdings::{CancelCost, Holdings},
        intake::{Intake, Ticket},
        ledger::Ledger,
        line::{Line, Selection, Waiter},
        replacements::Replacements,
        returns::Returns,
    },
    subscription::{Arrival, Event, Subscription, SubscriptionState},
};
use crate::{
    telemetry::{Disposition, process_span, record_foreign_envelope},
    transport::{Acknowledgement, LastAcks},
    wire::Error,
};

const OUT_OF_ORDER: &str = "moved messages to the back of the queue, out of their order, since they were at its delivery limit";

pub(super) struct Starting {
    pub(super) ticket: Ticket,
    pub(super) waiter: Waiter,
    pub(super) message: Message,
    pub(super) span: Span,
}

pub(super) struct Session {
    context: Arc<Context>,
    /// How many sessions the consumer has had before this one.
    number: u64,
    deliveries: Deliveries,
    line: Line,
    replacements: Replacements,
    forwards: FuturesUnordered<BoxFuture<'static, (u64, Forwarded)>>,
    subscription: Box<dyn Subscription>,
    /// No later delivery has a lower tag.
    next_tag: u64,
    last_return_settled: Option<Instant>,
    /// The first tag that came under the latest prefetch.
    window_start: u64,
    cancel_cost: CancelCost,
    queue_expires: bool,
    has_subscribed: bool,
    /// Why the session must end, once it must.
    loss: Option<Error>,
    /// Why the consumer must.
    failure: Option<Error>,
    handed_back_in_the_drain: usize,
    /// Open tags of a consumer that keeps order, which go back together when the channel closes.
    kept_for_close: usize,
}

/// Taking deliveries in.
impl Session {
    pub(super) fn new(
        context: Arc<Context>,
        number: u64,
        subscription: Box<dyn Subscription>,
    ) -> Self {
        Self {
            cancel_cost: subscription.cancel_cost(),
            queue_expires: context.control.facts().expires_soon(),
            context,
            number,
            deliveries: Deliveries(Ledger::new()),
            line: Line::default(),
            replacements: Replacements::default(),
            forwards: FuturesUnordered::new(),
            subscription,
            next_tag: 0,
            last_return_settled: None,
            window_start: 0,
            has_subscribed: false,
            loss: None,
            failure: None,
            handed_back_in_the_drain: 0,
            kept_for_close: 0,
        }
    }

    pub(super) fn subscribe(&mut self, prefetch: u16) {
        self.subscription.consume(prefetch);
    }

    pub(super) fn cancel(&mut self) {
        self.subscription.cancel();
    }

    /// Takes in what the broker has sent, and the forwards that have ended.
    pub(super) fn poll(&mut self, intake: &mut Intake, cx: &mut task::Context<'_>) {
        let now = Instant::now();
        while self.loss.is_none()
            && let Poll::Ready(event) = self.subscription.poll_event(cx)
        {
            match event {
                Event::Delivery(arrival) => self.receive(arrival, now),
                Event::Subscribed => {
                    intake.subscribed();
                    self.window_start = self.next_tag;
                    self.has_subscribed = true;
                }
                Event::Cancelled => intake.cancelled(),
                Event::Lost(cause) => self.end(cause),
                Event::Failed(failure) => drop(self.failure.get_or_insert(failure)),
            }
        }
        while let Poll::Ready(Some((tag, forwarded))) = self.forwards.poll_next_unpin(cx) {
            self.replacements.end(tag, now);
            match forwarded {
                Forwarded::Ended(ending) => self.settle(tag, ending),
                Forwarded::Kept { rerun, counts_as, hold } => {
                    self.keep(tag, rerun, counts_as, hold)
                }
                // It stays unsettled, so the messages that wait for its turn never start.
                Forwarded::Stopped(failure) => drop(self.failure.get_or_insert(failure)),
            }
        }
        // One that comes up paused has done all that it was asked to.
        self.has_subscribed |= self.context.source().is_paused();
        // With no subscription, nothing else tells of a dead channel.
        if intake.is_stopped() && !self.is_open() {
            self.end(Error::connection("the channel was closed"));
        }
    }

    fn receive(&mut self, arrival: Arrival, arrived: Instant) {
        let Arrival { tag, message, returns, clean_returns, defect } = arrival;
        let held = OpenDelivery::new(message, returns, clean_returns, arrived);
        // Held for its wait, a redelivery could come back again and reach the delivery limit.
        let longest_hold =
            if returns > 0 { Duration::ZERO } else { self.context.options.longest_wait };
        let plan = plan_to_park(&self.context, &held.message, defect)
            .or_else(|| self.plan_if_early(&held.message, longest_hold));
        let mut waiter = held.as_waiter(tag, self.number);
        // Large suspects are thinned out by closing the channel, and this one has no return left for that.
        if self.returns().are_used_up(returns) {
            waiter.body_size = 0;
        }
        self.next_tag = tag + 1;
        self.context.member.counts.note_delivery();
        self.deliveries.0.open(tag, held);
        self.line_up(waiter, plan);
    }

    /// No copy of ours goes to a stream, so there the headers that ask for a wait are a publisher's.
    fn plan_if_early(&self, message: &Message, longest_hold: Duration) -> Option<Plan> {
        let is_a_reader = self.context.options.on_stream_failure.is_some();
        if is_a_reader { None } else { Plan::if_early(message, longest_hold) }
    }

    /// Puts a delivery back in line, to run again in place.
    fn keep(
        &mut self,
        tag: u64,
        rerun: Message,
        counts_as: Option<Disposition>,
        hold: StuckTracker,
    ) {
        let plan = self.plan_if_early(&rerun, self.context.options.longest_wait);
        let Some(held) = self.deliveries.0.get_mut(tag) else { return };
        let mut waiter = Waiter { may_go_back: false, ..held.as_waiter(tag, self.number) };
        if let Some(disposition) = counts_as {
            self.context.metrics.settled(disposition, held.took.take(), &held.span);
            // It has had its run, and the process is still here.
            waiter = Waiter { has_returned: false, is_suspect: false, ..waiter };
        }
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
}

/// Starting them.
impl Session {
    pub(super) fn returns(&self) -> Returns {
        self.subscription.returns()
    }

    pub(super) fn keeps_order(&self) -> bool {
        self.context.source().is_ordered() || self.cancel_cost.hands_over()
    }

    /// The delivery that starts next. There is none on a dead channel, whatever it had buffered.
    fn first_waiter(&self) -> Option<Waiter> {
        let first = *self.line.first()?;
        if self.loss.is_some() || self.subscription.state() != SubscriptionState::Open {
            return None;
        }
        let orphans = &self.context.control.orphans;
        if orphans.is_empty() {
            return Some(first);
        }
        let is_free = |waiter: &&Waiter| {
            let held = self.deliveries.0.get(waiter.tag);
            held.is_some_and(|it| !orphans.run_the_same(it.likeness(), it.message.redelivered()))
        };
        let candidates = if self.keeps_order() { 1 } else { usize::MAX };
        self.line.iter().take(candidates).find(is_free).copied()
    }

    pub(super) fn first_message(&self) -> Option<&Message> {
        self.message_of(&self.first_waiter()?)
    }

    pub(super) fn message_of(&self, waiter: &Waiter) -> Option<&Message> {
        Some(&self.deliveries.0.get(waiter.tag)?.message)
    }

    /// `running` are the handlers that are not at rest.
    pub(super) fn holdings(
        &mut self,
        running: usize,
        orphans: usize,
        cx: &mut task::Context<'_>,
    ) -> Holdings<'_> {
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
            orphans,
            stuck: self.context.member.stuck.count_from(0),
            stuck_in_window: self.context.member.stuck.count_from(self.window_start),
            unsettled: self.unsettled(),
            is_ordered: self.context.source().is_ordered(),
            cancel_cost: self.cancel_cost,
            queue_expires: self.queue_expires,
        }
    }

    pub(super) fn start(&mut self, tag: u64) -> Option<Starting> {
        let waiter = self.line.take_one(tag)?;
        let held = self.deliveries.0.get_mut(tag)?;
        held.is_running = true;
        held.span = process_span(&held.message, waiter.tag);
        Some(Starting {
            ticket: Ticket { session: self.number, tag: waiter.tag },
            waiter,
            message: held.message.clone(),
            span: held.span.clone(),
        })
    }

    /// The deliveries that the stack has.
    pub(super) fn running(&self) -> impl Iterator<Item = (Ticket, &Message)> {
        let running = self.deliveries.0.iter().filter(|(_, held)| held.is_running);
        running.map(|(tag, held)| (Ticket { session: self.number, tag }, &held.message))
    }
}

/// Settling them.
impl Session {
    /// Carries out a handler's outcome, unless its delivery came on an earlier channel.
    pub(super) fn conclude(&mut self, Finished { ticket, outcome, took }: Finished) {
        if ticket.session == self.number
            && let Some(held) = self.deliveries.0.get_mut(ticket.tag)
        {
            held.is_running = false;
            let source = self.context.source();
            let is_turned_back =
                outcome.verdict() == Verdict::Requeue && outcome.destination().is_none();
            if is_turned_back && source.is_paused() && !source.shutdown().is_draining() {
                // It keeps its place, and goes back to the queue only if the line does.
                held.message.mark_unstarted();
                return self.line.join(held.as_waiter(ticket.tag, self.number));
            }
            held.took = Some(took);
            let plan = Plan::of(outcome, &held.message);
            self.carry_out(ticket.tag, plan);
        }
    }

    fn carry_out(&mut self, tag: u64, plan: Plan) {
        // A stream treats a requeue as an ack, so it is never sent one.
        let may_requeue = || {
            self.deliveries.0.get(tag).is_some_and(|held| {
                !is_on_a_stream(&self.context, &held.message)
                    && !self.hands_back_by_copy(held, self.keeps_order())
            })
        };
        match plan.then() {
            _ if plan.is_plain_ack() => self.settle(tag, Ending::ACKED),
            Then::HandBack if plan.wait().is_zero() && may_requeue() => {
                self.settle(tag, Ending::REQUEUED)
            }
            _ => self.settle_later(tag, |forward| forward.carry_out(plan)),
        }
    }

    fn hands_back_by_copy(&self, held: &OpenDelivery, keeps_order: bool) -> bool {
        self.returns().hands_back_by_copy(held.message.delivery_count(), held.returns, keeps_order)
    }

    /// A waiting message that an ordered consumer would hand back in another way than this one.
    pub(super) fn at_risk_of_losing_its_place(&self) -> Option<&Message> {
        let is_near_the_limit = |held: &OpenDelivery, keeps_order| {
            self.returns()
                .replaced_from(keeps_order)
                .is_some_and(|from| u64::from(held.returns) >= from)
        };
        let way_back = |held, keeps_order| {
            (self.hands_back_by_copy(held, keeps_order), is_near_the_limit(held, keeps_order))
        };
        let mut waiting = self.line.iter().filter_map(|waiter| self.deliveries.0.get(waiter.tag));
        Some(&waiting.find(|held| way_back(held, false) != way_back(held, true))?.message)
    }

    /// Hands back waiting deliveries, unrun.
    pub(super) fn hand_back(&mut self, selection: Selection) {
        let keeps_order = self.keeps_order();
        for waiter @ Waiter { tag, .. } in self.line.take(selection) {
            let Some(held) = self.deliveries.0.get(tag) else { continue };
            if matches!(selection, Selection::NearTheLimit(_)) {
                if keeps_order {
                    self.context.source().report(Observation::Damage(OUT_OF_ORDER));
                }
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
            let hold =
                held.hold.take().unwrap_or_else(|| StuckTracker::new(self.context.clone(), tag));
            let standing = Standing {
                arrived: held.arrived,
                returns,
                returns_so_far: held.returns,
                keeps_order,
            };
            let forward = Forward::new(self.context.clone(), held.message.clone(), hold, standing);
            let work = Box::pin(work(forward)).instrument(held.span.clone());
            self.forwards.push(work.map(move |forwarded| (tag, forwarded)).boxed());
        }
    }

    fn settle(&mut self, tag: u64, ending: Ending) {
        let source = self.context.source();
        let is_draining = source.shutdown().is_draining();
        // Outside the drain, only an ordered stack is worth the close of a channel.
        let goes_back_in_order = source.is_ordered() || (is_draining && self.keeps_order());
        let Some(held) = self.deliveries.0.get_mut(tag) else { return };
        held.hold = None;
        if held.message.delivery_count() > 0 {
            self.last_return_settled = Some(Instant::now());
        }
        self.context.metrics.settled(ending.disposition, held.took, &held.span);
        self.handed_back_in_the_drain +=
            usize::from(is_draining && ending.settlement == Settlement::HandedBack);

        if ending.acknowledgement == Acknowledgement::Requeue && goes_back_in_order {
            // Alone it would come back behind its successors, so they all go back with it.
            held.at_close = ending.settlement;
            self.kept_for_close += 1;
            if !is_draining {
                self.end(Error::connection("starting over, to hand a message back in order"));
            }
        } else {
            Driver::settle(&held.message, ending.settlement);
            self.deliveries.0.finish(tag, ending.acknowledgement);
        }
    }

    /// Sends the acks and requeues that have gathered.
    pub(super) fn flush(&mut self) {
        self.deliveries.0.flush(|frame| self.subscription.settle(frame));
    }

    /// As [`flush`](Self::flush), for when a close may soon follow.
    pub(super) fn flush_together(&mut self) {
        let mut frames = Vec::new();
        self.deliveries.0.flush(|frame| frames.push(frame));
        self.subscription.settle_together(&frames);
    }

    fn poll_written(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        self.flush();
        self.subscription.poll_flushed(cx)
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

    pub(super) fn tally(&self) -> Tally {
        Tally { waiting: self.waiting(), settling: self.forwarding(), unsettled: self.unsettled() }
    }

    pub(super) fn handed_back_in_the_drain(&self) -> usize {
        self.handed_back_in_the_drain
    }

    pub(super) fn gathering_time(&self) -> Duration {
        self.subscription.gathering_time()
    }
}

/// Ending.
impl Session {
    pub(super) fn has_subscribed(&self) -> bool {
        self.has_subscribed
    }

    pub(super) fn is_open(&self) -> bool {
        self.subscription.state() != SubscriptionState::Closed
    }

    /// Whether it has been asked to make way, and has settled all that it started.
    pub(super) fn has_retired(&self, running: usize) -> bool {
        running == 0
            && self.forwards.is_empty()
            && self.subscription.state() == SubscriptionState::Retiring
    }

    /// Only the first cause counts.
    pub(super) fn end(&mut self, cause: Error) {
        self.loss.get_or_insert(cause);
    }

    pub(super) fn loss(&self) -> Option<&Error> {
        self.loss.as_ref()
    }

    /// Gives whether there was one.
    pub(super) fn forget_loss(&mut self) -> bool {
        self.loss.take().is_some()
    }

    pub(super) fn take_failure(&mut self) -> Option<Error> {
        self.failure.take()
    }

    /// Keeps a withdrawn subscription alive, and so a reader's lease, and drops what it has to tell.
    pub(super) fn poll_linger(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        while self.subscription.poll_event(cx).is_ready() {}
        Poll::Pending
    }

    pub(super) fn closes_after_its_handlers(&self) -> bool {
        self.subscription.closes_after_its_handlers()
    }

    /// Sends what has finished, and gives up the rest. Running handlers go on, and their outcomes are dropped.
    pub(super) fn withdraw(&mut self) {
        self.flush_together();
        self.deliveries = Deliveries(Ledger::new());
        self.line = Line::default();
        self.forwards.clear();
        self.kept_for_close = 0;
    }

    /// Tells the layers that the deliveries which they have are lost, newest first as in a withdrawal.
    pub(super) fn withdraw_running(&mut self) {
        for (_, held) in self.deliveries.0.iter().rev().filter(|(_, held)| held.is_running) {
            Driver::settle(&held.message, Settlement::Lost);
        }
    }

    /// Sends what has finished and closes the subscription, which hands back the rest.
    pub(super) fn close(mut self) -> BoxFuture<'static, LastAcks> {
        let clean =
            if self.keeps_order() { self.deliveries.clean_returns() } else { Counts::new() };
        self.withdraw();
        let Self { context, subscription, .. } = self;
        if clean.is_empty() {
            return subscription.close();
        }
        Box::pin(async move {
            note_clean_close(&context, clean).await;
            subscription.close().await
        })
    }
}
