//! The breaker's state, which all clones of its service share.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use crate::{Degradation, Observation, Source};

#[derive(Default)]
pub(super) struct Circuit {
    state: Mutex<Tally>,
    changed: Notify,
}

#[derive(Default)]
struct Tally {
    failures: u32,
    open: Option<Open>,
}

struct Open {
    since: Instant,
    is_probing: bool,
    _shown: Shown,
}

/// Shows the open breaker in a consumer's health and metrics, until it is dropped.
struct Shown {
    source: Source,
    _in_health: Degradation,
}

impl Shown {
    fn new(source: &Source, again: bool) -> Self {
        source.report(Observation::BreakerOpened { again });
        Self { source: source.clone(), _in_health: source.degrade("the circuit breaker is open") }
    }
}

impl Drop for Shown {
    fn drop(&mut self) {
        self.source.report(Observation::BreakerClosed);
    }
}

/// Leave to make one call. A probe that is dropped unreported leaves its turn to another.
pub(super) struct Pass {
    circuit: Arc<Circuit>,
    is_probe: bool,
}

impl Circuit {
    /// A pass, or how long until there may be one.
    pub(super) fn try_pass(self: &Arc<Self>, open_for: Duration) -> Result<Pass, Duration> {
        let mut state = self.state.lock();
        match &mut state.open {
            Some(open) if open.is_probing => return Err(Duration::MAX),
            Some(open) if open.since.elapsed() < open_for => {
                return Err(open_for.saturating_sub(open.since.elapsed()));
            }
            Some(open) => open.is_probing = true,
            None => {}
        }
        Ok(Pass { circuit: self.clone(), is_probe: state.open.is_some() })
    }

    pub(super) async fn pass(self: Arc<Self>, open_for: Duration) -> Pass {
        loop {
            let changed = self.changed.notified();
            match self.try_pass(open_for) {
                Ok(pass) => return pass,
                Err(wait) => drop(tokio::time::timeout(wait, changed).await),
            }
        }
    }
}

impl Pass {
    pub(super) fn succeeded(self, source: &Source) {
        let mut state = self.circuit.state.lock();
        state.failures = 0;
        // A call from before the outage says nothing of now.
        if self.is_probe && state.open.take().is_some() {
            tracing::info!(queue = source.queue(), "the circuit breaker has closed");
        }
    }

    pub(super) fn failed(self, source: &Source, threshold: u32, cause: impl FnOnce() -> String) {
        let mut state = self.circuit.state.lock();
        state.failures = state.failures.saturating_add(1);
        if self.is_probe || (state.open.is_none() && state.failures >= threshold) {
            let cause = format!("{:.200}", cause());
            tracing::warn!(queue = source.queue(), cause, "the circuit breaker is open");
            let _shown = Shown::new(source, state.open.is_some());
            state.open = Some(Open { since: Instant::now(), is_probing: self.is_probe, _shown });
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if self.is_probe {
            self.circuit.state.lock().open.iter_mut().for_each(|open| open.is_probing = false);
            self.circuit.changed.notify_waiters();
        }
    }
}
