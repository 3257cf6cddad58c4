//! Handles that steer a running service. The [guide](crate::guide::control) shows them in use.

pub use crate::{
    consumer::{ConsumerHandle, ConsumerState, Status},
    supervisor::SupervisorHandle,
};
