use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use pin_project::pin_project;
use tower::BoxError;

use super::{Handler, HandlerOutput};
use crate::{Message, Outcome, catch_panic, extract::FromMessage};

/// The future of a [`HandlerService`](super::HandlerService).
///
/// Nothing happens before the first poll, so that decoding runs in the message's own task.
#[pin_project]
pub struct ResponseFuture<F: Handler<Args>, Args, S> {
    unstarted: Option<(F, Message, S)>,
    #[pin]
    running: Option<F::Future>,
}

impl<F: Handler<Args>, Args, S> ResponseFuture<F, Args, S> {
    pub(super) fn new(function: F, message: Message, state: S) -> Self {
        Self { unstarted: Some((function, message, state)), running: None }
    }
}

impl<F: Handler<Args>, Args: FromMessage<S>, S> Future for ResponseFuture<F, Args, S> {
    type Output = Result<Outcome, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        catch_panic(move || {
            if let Some((function, message, state)) = this.unstarted.take() {
                if !message.try_start() {
                    return Poll::Ready(Ok(Outcome::requeue()));
                }
                this.running.set(Some(function.call(Args::from_message(&message, &state)?)));
            }
            let running = this.running.as_pin_mut().expect("polled after completion");
            running.poll(cx).map(HandlerOutput::into_result)
        })?
    }
}

impl<F: Handler<Args>, Args, S> fmt::Debug for ResponseFuture<F, Args, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").field("started", &self.running.is_some()).finish()
    }
}
