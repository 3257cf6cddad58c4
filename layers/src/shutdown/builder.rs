use std::{io, sync::Arc, time::Duration};

use tokio::runtime::Handle;

use super::{Family, Shutdown, ShutdownInner, background, signal::Signals};

/// Sets a [`Shutdown`]'s timing. See [`Shutdown::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ShutdownBuilder {
    bound: Option<Duration>,
    lead_time: Duration,
}

impl Default for ShutdownBuilder {
    fn default() -> Self {
        Self { bound: Some(Duration::from_secs(20)), lead_time: Duration::ZERO }
    }
}

impl ShutdownBuilder {
    /// How long after the trigger handlers are cancelled: 20 s by default, never with `None`.
    pub fn bound(mut self, bound: impl Into<Option<Duration>>) -> Self {
        self.bound = bound.into();
        self
    }

    /// How long readiness is false before the drain begins, so that load balancers notice. It is
    /// part of the bound. None by default.
    pub fn lead_time(mut self, lead_time: Duration) -> Self {
        self.lead_time = lead_time;
        self
    }

    /// A token that only [`Shutdown::trigger`] starts. Its deadlines run on the runtime that
    /// triggers it, and so follow paused time.
    pub fn build(self) -> Shutdown {
        self.with_clock(None)
    }

    /// A token that SIGTERM or Ctrl-C starts. A second signal ends the process with status 128
    /// plus its number. Signals and deadlines have a thread of their own, which no handler can block.
    ///
    /// # Errors
    /// If the signal handlers cannot be installed.
    pub fn on_signal(self) -> io::Result<Shutdown> {
        let runtime = background()?;
        let _inside = runtime.enter();
        let mut signals = Signals::install()?;
        let shutdown = self.with_clock(Some(runtime.clone()));
        let token = shutdown.clone();
        runtime.spawn(async move {
            signals.next().await;
            tracing::info!("shutting down; a second signal ends the process at once");
            token.trigger();
            std::process::exit(128 + signals.next().await);
        });
        Ok(shutdown)
    }

    fn with_clock(self, clock: Option<Handle>) -> Shutdown {
        Shutdown(Arc::new(ShutdownInner {
            stages: Default::default(),
            bound: self.bound,
            lead_time: self.lead_time,
            family: Family::default(),
            clock,
            timetable: Default::default(),
        }))
    }
}
