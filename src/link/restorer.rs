//! Declares the application's topology on each new connection. A step that the broker refuses stops
//! nothing: it shows in health, and is tried again while the connection lasts.

use std::convert::Infallible;

use tokio::time::sleep;

use super::declared::{Declared, declare};
use crate::{
    backoff::Backoff,
    topology::Declaration,
    transport::Connection,
    watched::Watched,
    wire::{Error, ErrorKind, Obstacle, Result},
};

#[derive(Default)]
pub(crate) struct Restorer {
    pub(crate) declared: Declared,
    refused: Watched<Vec<(Declaration, Error)>>,
}

impl Restorer {
    pub(crate) async fn restore(&self, connection: &dyn Connection) -> Result<()> {
        let mut refused = Vec::new();
        for step in self.declared.steps()? {
            match declare(connection, &step).await {
                Ok(()) => {}
                Err(cause) if spoils_the_connect(connection, &cause) => return Err(cause),
                Err(cause) => {
                    tracing::warn!(%cause, "going on without it");
                    refused.push((step, cause));
                }
            }
        }
        self.refused.update(|it| *it = refused);
        Ok(())
    }

    pub(super) async fn mend(&self, connection: &dyn Connection) -> Infallible {
        loop {
            self.refused.wait_for(|it| (!it.is_empty()).then_some(())).await;
            let mut backoff = Backoff::new();
            while !self.refusals().is_empty() {
                sleep(backoff.next()).await;
                // What was in the way may have been deleted, and bindings went with it. So all is declared.
                if self.is_any_accepted_now(connection).await
                    && let Err(cause) = self.restore(connection).await
                {
                    tracing::warn!(%cause, "trying again");
                }
            }
            self.refused.update(|it| it.retain(|(step, _)| self.declared.has(step)));
        }
    }

    async fn is_any_accepted_now(&self, connection: &dyn Connection) -> bool {
        for (step, _) in self.refusals() {
            if self.declared.has(&step) && declare(connection, &step).await.is_ok() {
                return true;
            }
        }
        false
    }

    /// The refused steps that the application still wants, each with the broker's answer.
    pub(crate) fn refusals(&self) -> Vec<(Declaration, Error)> {
        self.refused
            .read(|it| it.iter().filter(|(step, _)| self.declared.has(step)).cloned().collect())
    }

    pub(crate) fn refusal_of(&self, queue: &str) -> Option<Error> {
        let is_its =
            |step: &Declaration| matches!(step, Declaration::Queue(it) if it.name == queue);
        self.refusals().into_iter().find_map(|(step, cause)| is_its(&step).then_some(cause))
    }
}

/// Some refusals close the connection. A lock is usually the lost connection's, and soon goes.
fn spoils_the_connect(connection: &dyn Connection, cause: &Error) -> bool {
    cause.kind() == ErrorKind::Connection
        || cause.obstacle() == Some(Obstacle::Lock)
        || connection.status().read(|it| it.lost.is_some())
}
