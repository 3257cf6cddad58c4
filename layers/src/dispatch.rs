//! For layers that are always ready, and ready the inner service in the message's own future.

use tower::ServiceExt;

use crate::{Message, Observation, Outcome, Stack, format::describe, hooks};

/// Waits for `service` and calls it, unless the message is withdrawn first.
pub(crate) async fn dispatch(mut service: impl Stack, message: &Message) -> Outcome {
    let readying = async { service.ready().await.map(drop).map_err(Into::into) };
    let Some(ready): Option<Result<(), tower::BoxError>> = message.wait(readying).await else {
        return Outcome::requeue();
    };
    if let Err(error) = ready {
        let cause = message.redacted(describe(&*error));
        tracing::error!(
            queue = message.source().queue(),
            error = cause,
            "a service failed, so its message is handed back"
        );
        let reason = "a service failed, so its messages are handed back; the cause is in the log";
        message.source().report(Observation::Trouble(reason));
        return Outcome::requeue().with_error(error);
    }
    let response = service.call(message.clone());
    drop(service);
    hooks::outcome_of(Box::pin(response), message).await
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
