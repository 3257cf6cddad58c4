//! The running phase: subscribe, feed the service, and subscribe again whenever the channel is lost.

use std::{
    future::poll_fn,
    task::{self, Poll},
};

use tokio::time::{Instant, sleep};

use super::{Context, Stack, Worker, admission::Admission, session::Session};
use crate::{
    backoff::Backoff,
    broker::{check_queue_name, registry::Activity},
    link::{Event, declared::declare_available},
    topology::Topology,
    transport::Channel,
    wire::{Error, ErrorKind, Result},
};

impl Worker {
    /// Returns only when the consumer cannot go on. It is safe to drop at any await.
    pub(super) async fn serve(&mut self, mut service: impl Stack) -> Error {
        let (mut admission, mut backoff) = (Admission::new(self.context.clone()), Backoff::new());
        let mut has_subscribed = false;
        for number in 0.. {
            let (since, mut was_subscribed) = (Instant::now(), false);
            let cause = match self.context.open_channel(has_subscribed).await {
                Err(cause) => cause,
                Ok(channel) => {
                    self.session = Some(Session::new(self.context.clone(), number, channel));
                    let cause =
                        match poll_fn(|cx| self.poll_serve(&mut service, &mut admission, cx)).await
                        {
                            Ok(cause) => cause,
                            Err(failure) => return failure,
                        };
                    if let Some(session) = self.session.take() {
                        was_subscribed = session.has_subscribed;
                        session.close().await;
                    }
                    cause
                }
            };

            has_subscribed |= was_subscribed;
            // At start-up a missing queue is a mistake. Later it is being made again, or its node is down.
            let is_missing_at_start = !has_subscribed && cause.kind() == ErrorKind::NotFound;
            if is_missing_at_start || (cause.is_permanent() && !was_subscribed) {
                return cause
                    .context(format_args!("cannot consume {:?}", self.context.source.queue()));
            }
            self.note_lost(cause, has_subscribed);
            if was_subscribed {
                backoff.reset_if_stable(since.elapsed());
            }
            sleep(backoff.next()).await;
        }
        unreachable!("sessions are numbered without end")
    }

    /// Ready with why the session ended, or with the service's failure.
    fn poll_serve(
        &mut self,
        service: &mut impl Stack,
        admission: &mut Admission,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<Error>> {
        let Self { session: Some(session), handlers, context } = self else { return Poll::Pending };
        loop {
            while let Some(finished) = handlers.poll_finished(cx) {
                admission.note(&finished, session);
                session.conclude(finished.ticket, finished.outcome, finished.took);
            }
            session.poll(cx);
            if let Some(cause) = &session.lost {
                return Poll::Ready(Ok(cause.clone()));
            }
            let failed = |error| {
                Error::caused_by(
                    ErrorKind::Service,
                    format_args!("the service of {:?} failed", context.source.queue()),
                    error,
                )
            };
            if !admission.poll(service, session, handlers, cx).map_err(failed)? {
                session.flush();
                return Poll::Pending;
            }
        }
    }

    fn note_lost(&self, cause: Error, has_subscribed: bool) {
        let queue = self.context.source.queue().to_owned();
        if has_subscribed
            && !matches!(
                self.context.registry.set(Activity::Resubscribing(cause.clone())),
                Some(Activity::Resubscribing(_))
            )
        {
            self.context.broker.announcer().announce(Event::SubscriptionLost { queue, cause });
        } else {
            tracing::warn!(queue, %cause, "not subscribed yet");
        }
    }
}

impl Context {
    async fn open_channel(&self, again: bool) -> Result<Box<dyn Channel>> {
        let broker = &self.broker;
        let queue = self.source.queue();
        check_queue_name(queue)?;
        let mut side_queues = Topology::new();
        if self.options.declare {
            // At every subscribe: a source queue that was made again has lost its way home.
            side_queues =
                side_queues.with(self.side.declare_set_aside()).with(self.side.declare_way_home());
            if let Some(policy) = &self.options.rungs {
                side_queues = side_queues.with_rungs(&self.side, policy);
            }
        }
        let side_queues = side_queues.checked_steps()?;

        let connection = broker.consuming().connected().await?;
        match connection.queue_status(queue).await {
            Err(missing) if again && missing.kind() == ErrorKind::NotFound => {
                broker.declared().restore(&*connection).await?;
                connection.queue_status(queue).await
            }
            found => found,
        }?;
        declare_available(&*connection, side_queues).await?;
        connection.channel(queue).await
    }
}
