//! Handles that steer a running service. The [reference](crate::reference::control) shows them in use.

pub use crate::{
    consumer::{ConsumerHandle, ConsumerState, Status},
    supervisor::SupervisorHandle,
};
