//! W3C trace context between spans and headers. Without the `opentelemetry` feature spans have no
//! context, and the headers are only passed along.

use tracing::Span;

use crate::Headers;

pub(crate) const HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// Writes the context of `span` into `headers`.
pub fn inject(span: &Span, headers: &mut Headers) {
    if !span.is_disabled() {
        context::inject(span, headers);
    }
}

/// Makes `span` a child of the context in `headers`, if there is one.
pub fn continue_from(span: &Span, headers: &Headers) {
    if !span.is_disabled() {
        context::continue_from(span, headers);
    }
}

#[cfg(feature = "opentelemetry")]
mod context {
    use opentelemetry::{
        Context,
        propagation::{Extractor, Injector, TextMapPropagator},
        trace::TraceContextExt,
    };
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::Headers;

    struct Carrier<H>(H);

    impl Extractor for Carrier<&Headers> {
        fn get(&self, name: &str) -> Option<&str> {
            self.0.get(name)?.as_str()
        }

        fn keys(&self) -> Vec<&str> {
            super::HEADERS.to_vec()
        }
    }

    impl Injector for Carrier<&mut Headers> {
        fn set(&mut self, name: &str, value: String) {
            if value.is_empty() {
                self.0.remove(name);
            } else {
                self.0.insert(name, value);
            }
        }
    }

    pub(super) fn inject(span: &Span, headers: &mut Headers) {
        TraceContextPropagator::new().inject_context(&span.context(), &mut Carrier(headers));
    }

    pub(super) fn continue_from(span: &Span, headers: &Headers) {
        let parent =
            TraceContextPropagator::new().extract_with_context(&Context::new(), &Carrier(headers));
        if parent.span().span_context().is_valid() {
            // It fails only where no OpenTelemetry layer is installed.
            let _ = span.set_parent(parent);
        }
    }
}

#[cfg(not(feature = "opentelemetry"))]
mod context {
    pub(super) fn inject(_: &tracing::Span, _: &mut crate::Headers) {}

    pub(super) fn continue_from(_: &tracing::Span, _: &crate::Headers) {}
}
