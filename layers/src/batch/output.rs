use tower::BoxError;

use crate::{
    Outcome, Outgoing,
    handler::{HandlerOutput, box_error},
};

type Results = Result<Vec<Result<Outcome, BoxError>>, BoxError>;

/// What a batch function may return: whatever a handler may, or a `Vec` of that, or a `Result` of such a `Vec`.
#[diagnostic::on_unimplemented(
    message = "a batch function cannot return `{Self}`",
    note = "return `()`, `Outcome`, a `Vec` with a result for each message, or a `Result` of any of these"
)]
pub trait BatchOutput: 'static {
    /// The result of each of `count` messages.
    ///
    /// # Errors
    /// If the batch failed as a whole.
    fn into_results(self, count: usize) -> Results;
}

impl BatchOutput for () {
    fn into_results(self, count: usize) -> Results {
        Outcome::ack().into_results(count)
    }
}

impl BatchOutput for Outcome {
    fn into_results(mut self, count: usize) -> Results {
        if count > 1 && !self.publishes().is_empty() {
            // A value has no address yet, since it goes to each message's own caller or next step.
            let once = |it: Outgoing| if it.is_addressed() { it.shared() } else { it };
            let publishes = std::mem::take(self.publishes_mut());
            *self.publishes_mut() = publishes.into_iter().map(once).collect();
        }
        Ok(std::iter::repeat_n(self, count).map(Ok).collect())
    }
}

impl<R: HandlerOutput> BatchOutput for Vec<R> {
    fn into_results(self, count: usize) -> Results {
        one_each(self.into_iter().map(HandlerOutput::into_result).collect(), count)
    }
}

impl<T: BatchOutput, E: Into<BoxError> + 'static> BatchOutput for Result<T, E> {
    fn into_results(self, count: usize) -> Results {
        self.map_err(box_error)?.into_results(count)
    }
}

fn one_each(results: Vec<Result<Outcome, BoxError>>, count: usize) -> Results {
    match results.len() {
        given if given == count => Ok(results),
        given => {
            Err(format!("the batch function gave {given} results for {count} messages").into())
        }
    }
}
