//! What an outcome has the consumer do before the ack.

use std::{
    cell::LazyCell, collections::HashMap, error::Error, fmt, panic::AssertUnwindSafe, sync::Arc,
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio_util::task::AbortOnDropHandle;
use tower::BoxError;
use tracing::Instrument;

use crate::{Message, Outgoing, error::Panicked, outgoing::seal::with_the_ambient_seal};

/// The stack has answered by then, so none of its timeouts covers such work.
const LONGEST_WORK: Duration = Duration::from_secs(60);

/// Clones of an outcome, such as those of a batch's members, share the work and its result.
type Work = Shared<BoxFuture<'static, Result<(), SharedError>>>;

#[derive(Clone, Debug)]
struct SharedError(Arc<dyn Error + Send + Sync>);

/// They are done in this order, and each list in that of the layers, innermost first.
#[derive(Clone, Default)]
pub(super) struct Effects {
    pub(super) publishes: Vec<Outgoing>,
    work: Vec<Work>,
}

/// Awaits a layer's work for a delivery that the stack has answered, and fails if that panics or hangs.
pub(crate) async fn bounded<T>(
    work: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    match tokio::time::timeout(LONGEST_WORK, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(result)) => result,
        Ok(Err(payload)) => Err(Panicked::new(payload).into()),
        Err(_) => Err(format!("the work before its ack took over {LONGEST_WORK:?}").into()),
    }
}

impl Effects {
    pub(super) fn add_work(
        &mut self,
        work: impl Future<Output = Result<(), BoxError>> + Send + 'static,
    ) {
        let work = with_the_ambient_seal(bounded(work));
        // Whoever awaits it settles other messages too, and they must go on if it blocks its thread.
        let work = async { AbortOnDropHandle::new(tokio::spawn(work.in_current_span())).await? };
        let work = work.map(|result| result.map_err(|error: BoxError| SharedError(error.into())));
        self.work.push(work.boxed().shared());
    }

    pub(super) fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    pub(super) async fn do_work(&self) -> Result<(), BoxError> {
        for work in &self.work {
            work.clone().await?;
        }
        Ok(())
    }

    /// Seals each publish, and gives it the id that it has in every run of `message` that comes to this `end`.
    pub(super) fn derive_ids(&mut self, end: &str, message: &Message) {
        // Counted by route, so that a run which also publishes elsewhere gives the same ids.
        let mut counts: HashMap<(String, String), usize> = HashMap::new();
        let fingerprint = LazyCell::new(|| message.fingerprint());
        let derive = |mut outgoing: Outgoing| {
            outgoing.seal_like(message);
            outgoing.seal();
            // A store gives back what it kept as raw messages, which must not shift the others' ids.
            if outgoing.is_raw() {
                return outgoing;
            }
            let route = (outgoing.exchange().to_owned(), outgoing.routing_key().to_owned());
            let count = counts.entry(route).or_default();
            let place = format!("{count} {end}");
            *count += 1;
            outgoing.derived_from(message, *fingerprint, &place)
        };
        self.publishes = std::mem::take(&mut self.publishes).into_iter().map(derive).collect();
    }
}

impl fmt::Display for SharedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for SharedError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}
