//! Hands each message of the stream to the subscription once and in order, whatever becomes of the channel.

use std::{
    collections::VecDeque,
    future::{pending, poll_fn},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use tower_rabbitmq_layers::{
    Message,
    format::{names, now},
};
use uuid::Uuid;

use super::{
    cursor::{Accepted, Cursor, checkpoint_after, made_again, undelivered},
    lag::{Gaps, Lag},
    options::{ReaderOptions, Start},
    probe,
    store::Checkpoint,
    term::Term,
};
use crate::{
    backoff::Backoff,
    broker::registry::Activity,
    consumer::{Context, settle::OnFailure},
    link::declaring::declare_available,
    transport::{
        Acknowledgement, Channel, ChannelEvent, RawDelivery, SettleFrame,
        memory::{MemoryBroker, UnfinishedRead},
    },
    wire::{Error, ErrorKind, Result, forget_foreign_record, said::Said},
};

const ANCHOR_OVERDUE_AFTER: Duration = Duration::from_secs(5);
/// The copy of the stream on a node that has just come back may still be catching up.
const ANCHOR_GONE_AFTER: Duration = Duration::from_secs(60);

pub(super) struct Fetched {
    pub(super) message: Message,
    pub(super) after: Checkpoint,
    /// What could not be read of it.
    pub(super) defect: Option<String>,
    pub(super) unfinished: Option<UnfinishedRead>,
}

pub(super) struct Feed {
    context: Arc<Context>,
    settings: Arc<ReaderOptions>,
    term: Arc<Term>,
    lag: Arc<Lag>,
    arrivals: mpsc::Sender<Result<Fetched>>,
    /// `None` until the end of the stream has been found, for a reader that starts there.
    cursor: Option<Cursor>,
    gaps: Gaps,
    /// On the present channel.
    has_had_a_delivery: bool,
    subscribing: Option<UnfinishedRead>,
}

impl Feed {
    pub(super) fn new(
        context: Arc<Context>,
        settings: Arc<ReaderOptions>,
        term: Arc<Term>,
        lag: Arc<Lag>,
        arrivals: mpsc::Sender<Result<Fetched>>,
    ) -> Self {
        let cursor = term.finished().map(Cursor::At).or(match settings.start {
            Start::First => Some(Cursor::First),
            Start::Offset(offset) => Some(Cursor::At(Checkpoint::new(offset, None))),
            Start::Time(time) if time <= now() => Some(Cursor::Time(time)),
            Start::Time(_) | Start::Next => None,
        });
        let subscribing = context.broker.memory().map(MemoryBroker::unfinished_read);
        Self {
            context,
            settings,
            term,
            lag,
            arrivals,
            cursor,
            gaps: Gaps::new(),
            has_had_a_delivery: false,
            subscribing,
        }
    }

    /// Returns only when the reader cannot go on.
    pub(super) async fn run(self) -> Error {
        let (context, lag) = (self.context.clone(), self.lag.clone());
        tokio::select! {
            biased;
            cause = self.read_through_losses(&context) => cause,
            never = lag.measure(&context) => match never {},
        }
    }

    async fn read_through_losses(mut self, context: &Context) -> Error {
        let mut backoff = Backoff::new();
        loop {
            let since = Instant::now();
            let cause = match self.subscribe().await {
                Ok((channel, cursor)) => match self.read(channel, cursor).await {
                    Ok(lost) => lost,
                    Err(failure) => return failure,
                },
                Err(cause) if cause.is_of_no_stream() => {
                    return cause.context("it is not a stream");
                }
                Err(cause)
                    if cause.is_permanent() && cause.said() != Some(&Said::NoLocalReplica) =>
                {
                    return cause;
                }
                Err(cause) => cause,
            };
            let activity = context.member.registration.activity();
            context.note_lost(cause, !matches!(activity, Some(Activity::Starting)));
            self.subscribing = context.broker.memory().map(MemoryBroker::unfinished_read);
            backoff.reset_if_stable(since.elapsed());
            sleep(backoff.next()).await;
        }
    }

    async fn subscribe(&mut self) -> Result<(Box<dyn Channel>, Cursor)> {
        let (context, settings) = (&self.context.clone(), self.settings.clone());
        let stream = context.source().queue();
        let connection = context.broker.consuming().connected().await?;
        match connection.queue_status(stream).await {
            Err(missing) if missing.kind() == ErrorKind::NotFound => {
                context.broker.restorer().restore_missing(&*connection, stream).await?;
            }
            found => drop(found?),
        }
        if settings.on_failure == OnFailure::SetAside && context.options.declare {
            declare_available(&*connection, &context.side.declare_set_aside()).await?;
        }

        let cursor = match self.cursor {
            Some(cursor) => cursor,
            None => probe::end_of(&*connection, stream, settings.prefetch).await?,
        };
        // It is saved before the reader is ready, so that a restart misses nothing that follows.
        if let (None, Cursor::At(end)) = (self.cursor.replace(cursor), cursor) {
            self.term.finish(end);
            let _logged = self.term.save().await;
        }

        let from = cursor.argument();
        let mut channel = probe::subscribe(&*connection, stream, from, settings.prefetch).await?;
        if let ChannelEvent::Lost(cause) = poll_fn(|cx| channel.poll_event(cx)).await {
            return Err(cause);
        }
        context.note_subscribed();
        Ok((channel, cursor))
    }

    /// Gives why the channel was lost. What had not been handed over by then is fetched again.
    async fn read(&mut self, mut channel: Box<dyn Channel>, mut cursor: Cursor) -> Result<Error> {
        let (context, settings) = (&self.context.clone(), self.settings.clone());
        self.subscribing = None;
        self.has_had_a_delivery = false;
        let arrivals = self.arrivals.clone();
        let mut waiting = VecDeque::new();
        let mut unacked = 0;
        let mut is_anchor_due = true;
        let mut anchor_gone = pin!(find_gone(context, Some(cursor)));
        loop {
            let gaps_due = self.gaps.due();
            tokio::select! {
                biased;
                event = poll_fn(|cx| channel.poll_event(cx)) => match event {
                    ChannelEvent::Delivery(delivery) => {
                        let after = checkpoint_after(&delivery.content)?;
                        if cursor.is_new(after) {
                            self.lag.note_exists(after.next_offset - 1);
                        }
                        waiting.push_back((delivery, after));
                        if std::mem::take(&mut is_anchor_due) {
                            anchor_gone.set(find_gone(context, None));
                        }
                    }
                    ChannelEvent::Lost(cause) => return Ok(cause),
                    ChannelEvent::Subscribed | ChannelEvent::Cancelled => {}
                },
                Ok(permit) = arrivals.reserve(), if !waiting.is_empty() => {
                    let Some((delivery, after)) = waiting.pop_front() else { continue };
                    let tag = delivery.tag;
                    if let Some(gap) = cursor.gap_before(after).filter(|_| !settings.allows_gaps) {
                        match probe::oldest_offset(context).await {
                            None => return Ok(Error::connection("cannot tell why offsets are missing")),
                            // The stream still has older messages, so retention did not remove these.
                            Some(oldest) if oldest < gap.end => {
                                permit.send(Err(undelivered(&gap)));
                                drop(channel);
                                return pending().await;
                            }
                            Some(_) => {}
                        }
                    }
                    if let Some(arrival) = self.accept(&mut cursor, delivery, after).await? {
                        permit.send(Ok(arrival));
                    }
                    // A reader that is idle holds nothing, so the consumer timeout leaves it alone.
                    unacked += 1;
                    if waiting.is_empty() || unacked >= settings.prefetch.div_ceil(2) {
                        unacked = 0;
                        let acknowledgement = Acknowledgement::Ack;
                        channel.settle(SettleFrame { tag, multiple: true, acknowledgement });
                    }
                }
                () = async { sleep_until(gaps_due.unwrap_or_else(Instant::now)).await }, if gaps_due.is_some() => {
                    self.check_gaps().await;
                }
                failure = &mut anchor_gone => return Err(failure),
            }
        }
    }

    async fn accept(
        &mut self,
        cursor: &mut Cursor,
        delivery: RawDelivery,
        after: Checkpoint,
    ) -> Result<Option<Fetched>> {
        let follows_a_delivery = std::mem::replace(&mut self.has_had_a_delivery, true);
        let Accepted::New { skipped } = cursor.accept(after)? else { return Ok(None) };
        self.cursor = Some(*cursor);
        // Each new segment uses up one offset, and retention may remove the one before it at once.
        if !follows_a_delivery || skipped.end - skipped.start > 1 {
            self.gaps.add(skipped);
        }
        // If it can be, a miss is reported before a checkpoint passes it.
        if self.gaps.due().is_some_and(|due| due <= Instant::now()) {
            self.check_gaps().await;
        }

        let context = &self.context;
        let RawDelivery { mut content, defect, .. } = delivery;
        let properties = &mut content.properties;
        forget_foreign_record(&mut properties.headers, context.source().queue());
        let header = properties.headers.text(names::ID);
        if header.into_iter().chain(properties.message_id.as_deref()).all(str::is_empty) {
            properties.message_id = Some(id_at(context.source().queue(), after));
        }
        let message = content.into_message().source(context.source().clone()).build();
        let unfinished = context.broker.memory().map(MemoryBroker::unfinished_read);
        Ok(Some(Fetched { message, after, defect, unfinished }))
    }

    async fn check_gaps(&mut self) {
        self.gaps.check(&self.context, self.settings.name(), &self.lag).await;
    }
}

/// Resolves if the stream ends before a message that the reader has seen. RabbitMQ takes a
/// subscription past the end, and passes over everything until the stream has grown that far.
async fn find_gone(context: &Context, awaited: Option<Cursor>) -> Error {
    let Some(anchor) = awaited.and_then(Cursor::anchor) else { return pending().await };
    sleep(ANCHOR_OVERDUE_AFTER).await;
    let reason = format!("the stream does not have offset {anchor}, which the reader has come to");
    tracing::warn!(queue = context.source().queue(), "{reason}");
    let _overdue = context.source().degrade(reason);
    // A place that a person chose may be yet to come.
    if !awaited.is_some_and(Cursor::has_seen_anchor) {
        return pending().await;
    }
    loop {
        sleep(ANCHOR_GONE_AFTER).await;
        if probe::newest_chunk(context).await.is_some_and(|newest| newest < anchor) {
            return made_again(anchor, "ends before that");
        }
    }
}

/// An id for a message that has none, which is the same at every read.
fn id_at(stream: &str, after: Checkpoint) -> String {
    let place = Uuid::from_u64_pair(after.next_offset, after.fingerprint.unwrap_or_default());
    Uuid::new_v5(&place, stream.as_bytes()).to_string()
}
