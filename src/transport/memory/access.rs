//! Who may do what: the password, refused permissions, and queues that belong to one connection.

use super::state::VirtualHost;
use crate::{
    secret::Secret,
    topology::{Binding, Declaration, Removal},
    wire::{Error, ErrorKind, Result},
};

/// The name under which RabbitMQ grants access to the exchange with no name.
const DEFAULT_EXCHANGE: &str = "amq.default";

/// One of RabbitMQ's permissions. See [`MemoryBroker::refuse_access`](crate::MemoryBroker::refuse_access).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// To declare or delete a queue or an exchange.
    Configure,
    /// To publish to an exchange, or to bind a queue.
    Write,
    /// To consume or purge a queue, or to bind to an exchange.
    Read,
}

impl VirtualHost {
    pub(super) fn accepts_password(&self, given: Option<&Secret>) -> bool {
        let required = self.faults.password.as_ref();
        required.is_none_or(|required| given.map(Secret::expose) == Some(required.expose()))
    }

    pub(super) fn check_access(&self, access: Access, name: &str) -> Result<()> {
        let name = if name.is_empty() { DEFAULT_EXCHANGE } else { name };
        if !self.faults.refused.iter().any(|(it, resource)| *it == access && resource == name) {
            return Ok(());
        }
        let access = format!("{access:?}").to_lowercase();
        let name = name.escape_debug();
        let text = format_args!("ACCESS_REFUSED - {access} access to '{name}' refused");
        Err(Error::new(ErrorKind::AccessRefused, text))
    }

    pub(super) fn check_may_declare(&self, step: &Declaration, connection: u64) -> Result<()> {
        match step {
            Declaration::Exchange(exchange) => self.check_access(Access::Configure, &exchange.name),
            Declaration::Queue(queue) => {
                self.check_access(Access::Configure, &queue.name)?;
                let dead_letters = queue.arguments.get("x-dead-letter-exchange");
                if let Some(exchange) = dead_letters.and_then(|it| it.as_str())
                    && !self.queues.contains_key(&queue.name)
                {
                    self.check_access(Access::Read, &queue.name)?;
                    self.check_access(Access::Write, exchange)?;
                }
                self.check_lock(&queue.name, connection)
            }
            Declaration::Binding(binding) => self.check_may_bind(binding, connection),
        }
    }

    pub(super) fn check_may_remove(&self, removal: &Removal, connection: u64) -> Result<()> {
        match removal {
            Removal::Queue(name) => {
                self.check_access(Access::Configure, name).and(self.check_lock(name, connection))
            }
            Removal::Messages(name) => {
                self.check_access(Access::Read, name).and(self.check_lock(name, connection))
            }
            Removal::Exchange(name) => self.check_access(Access::Configure, name),
            Removal::Binding(binding) => self.check_may_bind(binding, connection),
        }
    }

    fn check_may_bind(&self, binding: &Binding, connection: u64) -> Result<()> {
        self.check_access(Access::Write, &binding.destination)?;
        self.check_access(Access::Read, &binding.exchange)?;
        if binding.is_to_exchange {
            Ok(())
        } else {
            self.check_lock(&binding.destination, connection)
        }
    }

    pub(super) fn check_lock(&self, queue: &str, connection: u64) -> Result<()> {
        match self.queues.get(queue).and_then(|queue| queue.owner) {
            Some(owner) if owner != connection => Err(Error::locked(format_args!(
                "RESOURCE_LOCKED - cannot obtain exclusive access to locked queue '{}'",
                queue.escape_debug()
            ))),
            _ => Ok(()),
        }
    }
}
