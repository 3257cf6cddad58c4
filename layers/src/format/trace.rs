//! Context between spans and headers: W3C trace context, and whatever the global propagator adds.
//! Without the `opentelemetry` feature spans have no context, and the W3C headers are only passed along.

use tracing::Span;

use crate::Headers;

const W3C_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// Writes the context of `span` into `headers`.
pub fn inject(span: &Span, headers: &mut Headers) {
    if !span.is_disabled() {
        context::inject(span, headers);
    }
}

/// Makes `span` a child of the context in `headers`, if that has a trace.
pub fn continue_from(span: &Span, headers: &Headers) {
    if !span.is_disabled() {
        context::continue_from(span, headers);
    }
}

/// Gives `span`, which has no parent, the context in `headers`. That may be baggage with no trace.
pub fn start_from(span: &Span, headers: &Headers) {
    if !span.is_disabled() {
        context::start_from(span, headers);
    }
}

/// Writes the context of the current span into `headers`, with any baggage attached inside it.
pub(crate) fn inject_current(headers: &mut Headers) {
    let span = Span::current();
    if !span.is_disabled() {
        context::inject_with_attached_baggage(&span, headers);
    }
}

/// Copies the headers that hold context.
pub(crate) fn copy(from: &Headers, to: &mut Headers) {
    let mut copy_one = |name: &str| {
        if let Some(value) = from.get(name) {
            to.insert(name, value.clone());
        }
    };
    W3C_HEADERS.into_iter().for_each(&mut copy_one);
    context::for_each_global_header(copy_one);
}

#[cfg(feature = "opentelemetry")]
mod context {
    use opentelemetry::{
        Context,
        baggage::{Baggage, BaggageExt},
        global::get_text_map_propagator,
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
            self.0.keys().collect()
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

    /// W3C trace context is part of the wire format, so it travels whatever else the user has chosen.
    fn for_each_propagator(mut apply: impl FnMut(&dyn TextMapPropagator)) {
        get_text_map_propagator(|global| {
            if !global.fields().any(|name| name == "traceparent") {
                apply(&TraceContextPropagator::new());
            }
            // The default one has no fields, and would replace what was read with the current context.
            if global.fields().next().is_some() {
                apply(global);
            }
        });
    }

    fn write(context: &Context, headers: &mut Headers) {
        for_each_propagator(|it| it.inject_context(context, &mut Carrier(&mut *headers)));
    }

    fn read(headers: &Headers) -> Context {
        let mut context = Context::new();
        for_each_propagator(|it| context = it.extract_with_context(&context, &Carrier(headers)));
        context
    }

    pub(super) fn inject(span: &Span, headers: &mut Headers) {
        write(&span.context(), headers);
    }

    pub(super) fn inject_with_attached_baggage(span: &Span, headers: &mut Headers) {
        let of_span = span.context();
        let attached = Context::current();
        if attached.baggage().is_empty() {
            return write(&of_span, headers);
        }
        let entries = attached.baggage().iter().map(|(key, entry)| (key.clone(), entry.clone()));
        write(&of_span.with_baggage(entries.collect::<Baggage>()), headers);
    }

    pub(super) fn continue_from(span: &Span, headers: &Headers) {
        let parent = read(headers);
        if parent.span().span_context().is_valid() {
            set_parent(span, parent);
        }
    }

    pub(super) fn start_from(span: &Span, headers: &Headers) {
        set_parent(span, read(headers));
    }

    fn set_parent(span: &Span, parent: Context) {
        // It fails only where no OpenTelemetry layer is installed.
        let _ = span.set_parent(parent);
    }

    pub(super) fn for_each_global_header(mut visit: impl FnMut(&str)) {
        get_text_map_propagator(|global| global.fields().for_each(&mut visit));
    }
}

#[cfg(not(feature = "opentelemetry"))]
mod context {
    use tracing::Span;

    use crate::Headers;

    pub(super) fn inject(_: &Span, _: &mut Headers) {}

    pub(super) fn inject_with_attached_baggage(_: &Span, _: &mut Headers) {}

    pub(super) fn continue_from(_: &Span, _: &Headers) {}

    pub(super) fn start_from(_: &Span, _: &Headers) {}

    pub(super) fn for_each_global_header(_: impl FnMut(&str)) {}
}
