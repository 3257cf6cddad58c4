//! Every span and log line of the process. The subscriber is global, so only the test binaries
//! that are about them include this file.
#![allow(dead_code, unreachable_pub)]

use std::sync::LazyLock;

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tracing_subscriber::{filter::LevelFilter, prelude::*};

use crate::support::logs::Buffer;

#[derive(Default)]
pub struct Recording {
    spans: InMemorySpanExporter,
    log: Buffer,
}

/// The first call starts it.
pub fn recording() -> &'static Recording {
    static RECORDING: LazyLock<Recording> = LazyLock::new(Recording::start);
    &RECORDING
}

impl Recording {
    fn start() -> Self {
        let this = Self::default();
        let tracer = SdkTracerProvider::builder()
            .with_simple_exporter(this.spans.clone())
            .build()
            .tracer("org.acemq.amqp");
        let log = this.log.clone();
        tracing_subscriber::registry()
            .with(LevelFilter::INFO)
            .with(tracing_opentelemetry::layer().with_tracer(tracer))
            .with(
                tracing_subscriber::fmt::layer().with_ansi(false).with_writer(move || log.clone()),
            )
            .init();
        this
    }

    pub fn spans(&self) -> Vec<SpanData> {
        self.spans.get_finished_spans().unwrap()
    }

    pub fn span(&self, name: &str) -> SpanData {
        let found = self.spans().into_iter().find(|span| span.name == name);
        found.unwrap_or_else(|| panic!("no span {name:?} has ended"))
    }

    pub fn log(&self) -> String {
        self.log.text()
    }

    /// The log lines that hold all of `parts`.
    pub fn lines(&self, parts: &[&str]) -> Vec<String> {
        let has_all = |line: &&str| parts.iter().all(|part| line.contains(part));
        self.log().lines().filter(has_all).map(str::to_owned).collect()
    }
}
