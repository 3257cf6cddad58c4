//! The life of one batch, in a task of its own so that no one message's timeout ends it for all.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tower::BoxError;

use super::{BatchOutput, Filling};
use crate::{FromMessage, Message, Outcome, catch_panic};

pub(super) struct Item {
    pub(super) message: Message,
    pub(super) reply: oneshot::Sender<Outcome>,
}

impl Item {
    fn answer(self, result: Result<Outcome, BoxError>) {
        let _ = self.reply.send(Outcome::from_result(result, &self.message));
    }
}

pub(super) struct Run<F, S> {
    pub(super) function: Arc<F>,
    pub(super) state: Arc<S>,
    pub(super) filling: Weak<Mutex<Filling>>,
}

impl<F, S> Run<F, S> {
    pub(super) async fn gather_and_run<T, Fut>(
        self,
        first: Item,
        mut more: mpsc::UnboundedReceiver<Item>,
        max_wait: Duration,
    ) where
        F: Fn(Vec<T>) -> Fut,
        Fut: Future<Output: BatchOutput>,
        T: FromMessage<S>,
    {
        let due = tokio::time::timeout(max_wait, first.message.source().shutdown().draining());
        let mut items = vec![first];
        tokio::select! {
            biased;
            () = async { while more.recv_many(&mut items, usize::MAX).await > 0 {} } => {}
            _ = due => {}
        }
        more.close();
        while more.recv_many(&mut items, usize::MAX).await > 0 {}

        if items[0].reply.is_closed()
            && !items[0].message.is_withdrawn()
            && let Some(filling) = self.filling.upgrade()
        {
            tracing::warn!("a message timed out waiting for its batch to fill; lower `max_wait`");
            filling.lock().shortened_wait = Some(max_wait / 2);
        }

        let mut runs = FuturesUnordered::from_iter([self.run(items)]);
        while let Some(mut failed) = runs.next().await {
            if !failed.is_empty() {
                runs.push(self.run(failed.split_off(failed.len() / 2)));
                runs.push(self.run(failed));
            }
        }
    }

    /// Answers the items, or returns them if they are several and failed together.
    async fn run<T, Fut>(&self, candidates: Vec<Item>) -> Vec<Item>
    where
        F: Fn(Vec<T>) -> Fut,
        Fut: Future<Output: BatchOutput>,
        T: FromMessage<S>,
    {
        let (mut items, mut values) = (Vec::new(), Vec::new());
        for item in candidates.into_iter().filter(|item| !item.reply.is_closed()) {
            // It runs even in the drain, which is all that a refusal would say.
            let _ = item.message.try_start();
            match catch_panic(|| T::from_message(&item.message, &*self.state)).flatten() {
                Ok(value) => {
                    values.push(value);
                    items.push(item);
                }
                Err(error) => item.answer(Err(error)),
            }
        }
        if items.is_empty() {
            return items;
        }

        let count = items.len();
        let mut calling =
            std::pin::pin!(async { (self.function)(values).await.into_results(count) });
        let calling = std::future::poll_fn(|cx| catch_panic(|| calling.as_mut().poll(cx))?);
        let results = tokio::select! {
            biased;
            results = calling => results,
            // Every caller was aborted or timed out.
            _ = join_all(items.iter_mut().map(|item| item.reply.closed())) => return Vec::new(),
        };
        let results = match results {
            Ok(results) => results,
            Err(_) if count > 1 => return items,
            Err(error) => vec![Err(error)],
        };
        items.into_iter().zip(results).for_each(|(item, result)| item.answer(result));
        Vec::new()
    }
}
