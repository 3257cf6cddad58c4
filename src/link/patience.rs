//! Which failures of a connect are waited through, and for how long.

use std::time::Duration;

use tokio::time::Instant;

use crate::wire::{Error, ErrorKind, Obstacle};

/// Replacing a certificate and its key takes a moment. A first connect that finds them unusable for
/// longer has been given the wrong files.
const TLS_FILE_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) struct Patience {
    /// For a broker or a provider that is away at the first connect.
    pub(crate) startup: Duration,
    /// For a login that is refused.
    pub(crate) login: Duration,
    /// For one answer of the provider.
    pub(crate) provider: Duration,
}

/// The failed attempts of one first connect, or of one reconnect.
pub(super) struct Attempts {
    patience: Patience,
    start: Instant,
    first_refusal: Option<Instant>,
}

impl Attempts {
    pub(super) fn begin(patience: Patience) -> Self {
        Self { patience, start: Instant::now(), first_refusal: None }
    }

    /// How much longer a first connect may go on after this failure.
    pub(super) fn time_left_at_startup(&mut self, cause: &Error) -> Duration {
        let login_left = self.login_time_left(cause);
        let left_of = |wait: Duration| wait.saturating_sub(self.start.elapsed()).max(login_left);
        match (cause.obstacle(), cause.kind()) {
            (Some(Obstacle::Login), _) => login_left,
            (Some(Obstacle::TlsFile), _) => left_of(self.patience.startup.min(TLS_FILE_WAIT)),
            (_, ErrorKind::Connection | ErrorKind::Credentials) => left_of(self.patience.startup),
            _ => Duration::ZERO,
        }
    }

    /// Whether consumers and publishes wait through this failure of a reconnect, or fail with it.
    pub(super) fn is_worth_waiting_for(&mut self, cause: &Error) -> bool {
        match cause.obstacle() {
            Some(Obstacle::Login) => !self.login_time_left(cause).is_zero(),
            Some(Obstacle::TlsFile) => true,
            _ => !cause.is_permanent(),
        }
    }

    /// The time counts from the first refusal, and is zero before it.
    fn login_time_left(&mut self, cause: &Error) -> Duration {
        if cause.obstacle() == Some(Obstacle::Login) {
            self.first_refusal.get_or_insert_with(Instant::now);
        }
        let left_since = |first: Instant| self.patience.login.saturating_sub(first.elapsed());
        self.first_refusal.map_or(Duration::ZERO, left_since)
    }
}
