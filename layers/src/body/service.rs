//! The service, in a stack and around a publisher.

use std::{
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use tower::{BoxError, Service};

use super::{
    BodyError, BodyErrorKind, BodyLayer,
    publishes::{Scope, encode_publishes, report, report_outage},
};
use crate::{
    Message, Outcome, Outgoing, Stack, accessors::layer_and_accessors, hooks, quotes_no_body,
    unreadable,
};

const OUTAGE_PAUSE: Duration = Duration::from_secs(1);

/// The service of [`BodyLayer`], and of each step that is used as a layer by itself.
#[derive(Clone, Debug)]
pub struct Body<S> {
    inner: S,
    layer: BodyLayer,
}

layer_and_accessors!(BodyLayer, Body);

impl<S: Clone> Body<S> {
    fn take_ready(&mut self) -> S {
        let unready = self.inner.clone();
        std::mem::replace(&mut self.inner, unready)
    }
}

impl<S: Stack + Clone> Service<Message> for Body<S> {
    type Response = Outcome;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Outcome, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, message: Message) -> Self::Future {
        handle(self.layer.clone(), self.take_ready(), message).map(Ok).boxed()
    }
}

async fn handle(layer: BodyLayer, mut ready: impl Stack, mut message: Message) -> Outcome {
    let scope = match Scope::enter(layer.clone(), &mut message) {
        Ok(scope) => scope,
        Err(refusal) => return refusal,
    };
    let mut unfinished = Unfinished(Some(&message));
    let decoded = message.wait(layer.decode(message.clone())).await;
    unfinished.0.take();
    let response = match decoded {
        Some(Ok(decoded)) => ready.call(decoded),
        Some(Err(error)) => return undecoded(error, &message),
        None => return Outcome::requeue(),
    };
    drop(ready);
    let outcome = hooks::outcome_of(Box::pin(response), &message).await;
    encode_publishes(outcome, &scope, &message).await
}

/// Its sources are a decompressor's fixed words, or come from a store, which sees no plaintext.
fn undecoded(error: BodyError, message: &Message) -> Outcome {
    if error.kind() != BodyErrorKind::StoreUnavailable {
        return Outcome::from_result(Err::<(), _>(unreadable(quotes_no_body(error))), message);
    }
    report_outage(&error, message);
    Outcome::defer().with_delay(message.backed_off(OUTAGE_PAUSE)).with_error(quotes_no_body(error))
}

/// A timeout further out defers the message at no cost. If its body always takes too long, it
/// would go round for ever with nothing to show why.
struct Unfinished<'a>(Option<&'a Message>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(message) = self.0.filter(|message| !message.is_withdrawn()) {
            let cause = "a timeout outside the body layer, most likely";
            report("a message was interrupted while its body was read", cause, message);
        }
    }
}

/// What a service that publishes answers with: `()`, or the [`Message`] that is a request's reply.
pub trait Response: sealed::Decode {}

impl Response for () {}
impl Response for Message {}

mod sealed {
    use super::{BodyError, BodyLayer, Message};

    pub trait Decode: Sized + Send {
        fn decode(self, layer: &BodyLayer) -> impl Future<Output = Result<Self, BodyError>> + Send;
    }

    impl Decode for () {
        async fn decode(self, _: &BodyLayer) -> Result<Self, BodyError> {
            Ok(())
        }
    }

    impl Decode for Message {
        async fn decode(self, layer: &BodyLayer) -> Result<Self, BodyError> {
            layer.decode(self).await
        }
    }
}

/// The error is a [`BodyError`], or else the inner service's own.
impl<S> Service<Outgoing> for Body<S>
where
    S: Service<Outgoing, Response: Response, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<S::Response, BoxError>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.inner.poll_ready(cx).map_err(Into::into)
    }

    fn call(&mut self, outgoing: Outgoing) -> Self::Future {
        let layer = self.layer.clone();
        let mut ready = self.take_ready();
        async move {
            let encoded = layer.encode(outgoing).await?;
            let response = ready.call(encoded).await.map_err(Into::into)?;
            Ok(sealed::Decode::decode(response, &layer).await?)
        }
        .boxed()
    }
}
