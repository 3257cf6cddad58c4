//! Checks a reader's stream, and waits for its lease.

use std::{error::Error as _, fmt, sync::Arc};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tower_rabbitmq_layers::format::limits::check_name;

use super::{options::ReaderOptions, subscription::StreamSubscription, term::Term};
use crate::{
    broker::registry::Activity,
    consumer::{
        Context,
        check::check_at_start,
        settle::Stopped,
        subscription::{Subscriber, Subscription},
    },
    telemetry::StreamMetrics,
    transport::memory::UnfinishedRead,
    wire::{Error, ErrorKind, Obstacle, Result},
};

pub(super) struct StreamSubscriber {
    settings: Arc<ReaderOptions>,
    metrics: Arc<StreamMetrics>,
    /// Until it reads, or finds that another replica does.
    starting: Mutex<Option<UnfinishedRead>>,
}

impl StreamSubscriber {
    pub(super) fn new(
        stream: &str,
        settings: ReaderOptions,
        starting: Option<UnfinishedRead>,
    ) -> Self {
        let metrics = Arc::new(StreamMetrics::new(stream, settings.name()));
        Self { settings: Arc::new(settings), metrics, starting: Mutex::new(starting) }
    }

    /// A replica that only stands by should find these mistakes too.
    async fn check(&self, context: &Context) -> Result<()> {
        match self.settings.name.as_deref().map(|name| (name, check_name(name))) {
            Some(("", _)) => return Err(Error::invalid("the reader's name is empty")),
            Some((_, Err(why))) => return Err(Error::invalid(why).context("the reader's name")),
            _ => {}
        }
        context.side.check_names()?;
        let stream = context.source().queue();
        let status = context.broker.queue_status(stream).await?;
        status.ok_or_else(|| Error::new(ErrorKind::NotFound, "there is no such stream"))?;
        match check_at_start(&context.broker, stream, &context.options).await {
            Err(fault) if fault.kind() != ErrorKind::Connection => Err(fault),
            _ => Ok(()),
        }
    }
}

impl Subscriber for StreamSubscriber {
    fn open<'a>(
        &'a self,
        context: &'a Arc<Context>,
        again: bool,
    ) -> BoxFuture<'a, Result<Box<dyn Subscription>>> {
        let Self { settings, metrics, starting } = self;
        let stand_by = move || {
            starting.lock().take();
            context.set_activity(Activity::Subscribed);
            let queue = context.source().queue();
            tracing::info!(queue, reader = settings.name(), "standing by for another replica");
        };
        Box::pin(async move {
            if !again {
                self.check(context).await?;
            }
            let term = Term::begin(settings, context.source(), metrics, stand_by).await;
            let subscription = StreamSubscription::new(context, settings, metrics, term);
            starting.lock().take();
            Ok(Box::new(subscription) as _)
        })
    }

    fn note_failure(&self, context: &Context, failure: &Error) -> bool {
        self.metrics.stopped.set(1);
        let would_come_again = failure.source().is_some_and(|source| source.is::<Stopped>())
            || failure.obstacle() == Some(Obstacle::Gap);
        if would_come_again {
            self.settings.stop_drains_others
        } else {
            context.options.drains_others
        }
    }
}

impl fmt::Debug for StreamSubscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamSubscriber")
            .field("name", &self.settings.name)
            .finish_non_exhaustive()
    }
}
