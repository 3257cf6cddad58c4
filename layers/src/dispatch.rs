//! For layers that are always ready, and ready the inner service in the message's own future.

use std::time::Duration;

use tower::{BoxError, ServiceExt};

use crate::{Message, Outcome, Stack, format::describe, handler::box_error};

/// Longer than the usual time between two health probes.
const FAILURE_SHOWS_FOR: Duration = Duration::from_secs(60);

/// Waits for `service` and calls it, unless the message is withdrawn first.
pub(crate) async fn dispatch(mut service: impl Stack, message: &Message) -> Outcome {
    message.mark_waiting();
    let ready: Result<(), BoxError> = tokio::select! {
        biased;
        () = message.withdrawn() => return Outcome::requeue(),
        ready = service.ready() => ready.map(drop).map_err(Into::into),
    };
    if let Err(error) = ready {
        let cause = message.redacted(describe(&*error));
        tracing::error!(
            queue = message.source().queue(),
            error = cause,
            "a service failed, so its message is handed back"
        );
        let reason = format!("a service failed, so its messages are handed back: {cause:.200}");
        message.source().degrade_for(reason, FAILURE_SHOWS_FOR);
        return Outcome::requeue().with_error(error);
    }
    message.mark_unstarted();
    let response = service.call(message.clone());
    drop(service);
    Outcome::from_result(response.await.map_err(box_error), message)
}

/// Implements `Service` for a type with `fn respond(&mut self, Message) -> impl Future<Output = Outcome>`.
macro_rules! always_ready {
    ([$($generics:tt)*] $service:ty) => {
        impl<$($generics)*> tower::Service<crate::Message> for $service {
            type Response = crate::Outcome;
            type Error = tower::BoxError;
            type Future = futures_util::future::BoxFuture<'static, Result<crate::Outcome, tower::BoxError>>;

            fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Self::Error>> {
                std::task::Poll::Ready(Ok(()))
            }

            fn call(&mut self, message: crate::Message) -> Self::Future {
                Box::pin(futures_util::FutureExt::map(self.respond(message), Ok))
            }
        }
    };
}

pub(crate) use always_ready;
