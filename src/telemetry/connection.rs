//! The metrics of one connection, through all its reconnects.

use std::fmt::Display;

use metrics::{Counter, Gauge, counter, gauge};

use super::{Raised, names};

pub(crate) struct ConnectionMetrics {
    up: Gauge,
    down: Gauge,
    blocked: Gauge,
    lost: Counter,
    blocks: Counter,
}

impl ConnectionMetrics {
    pub(crate) fn new(role: impl Display) -> Self {
        names::describe();
        let by_role = [("role", role.to_string())];
        Self {
            up: gauge!(names::CONNECTION_UP, &by_role),
            down: gauge!(names::CONNECTION_DOWN, &by_role),
            blocked: gauge!(names::CONNECTION_BLOCKED, &by_role),
            lost: counter!(names::CONNECTION_LOST, &by_role),
            blocks: counter!(names::CONNECTION_BLOCKS, &by_role),
        }
    }

    pub(crate) fn connecting(&self) -> Raised {
        Raised::new(&self.down)
    }

    pub(crate) fn up(&self) -> Raised {
        Raised::new(&self.up)
    }

    pub(crate) fn lost(&self) -> Raised {
        self.lost.increment(1);
        self.connecting()
    }

    pub(crate) fn blocked(&self) -> Raised {
        self.blocks.increment(1);
        Raised::new(&self.blocked)
    }
}
