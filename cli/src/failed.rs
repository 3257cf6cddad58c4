//! How a command ends.

use std::{fmt::Display, io};

use tower_rabbitmq::{Error, ErrorKind};

pub(crate) type Result<T, E = Failed> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exit {
    Done = 0,
    Failure = 1,
    BadInput = 2,
    NoSuchQueue = 3,
    NothingMatched = 4,
    Refused = 5,
    AtRisk = 6,
    Interrupted = 130,
}

#[derive(Clone, Debug)]
pub(crate) struct Failed(pub(crate) Exit, pub(crate) String);

impl Failed {
    pub(crate) fn because(why: impl Display) -> Self {
        Self(Exit::Failure, why.to_string())
    }

    pub(crate) fn bad_input(why: impl Display) -> Self {
        Self(Exit::BadInput, why.to_string())
    }
}

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        let exit = match error.kind() {
            ErrorKind::InvalidInput => Exit::BadInput,
            ErrorKind::NotFound => Exit::NoSuchQueue,
            ErrorKind::Shutdown => Exit::Interrupted,
            ErrorKind::DeliveryLimit | ErrorKind::NoRoom => Exit::Refused,
            _ => Exit::Failure,
        };
        Self(exit, error.to_string())
    }
}

impl From<io::Error> for Failed {
    fn from(error: io::Error) -> Self {
        Self::because(error)
    }
}

impl From<tokio::task::JoinError> for Failed {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::because(error)
    }
}
