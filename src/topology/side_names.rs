/// Names for a queue's side queues and their exchanges, in place of the usual ones.
///
/// Give them to [`Queue::side_names`](crate::Queue::side_names) if this process declares the queue,
/// and to [`Consumer::side_names`](crate::Consumer::side_names) if it does not.
///
/// ```
/// # use tower_rabbitmq::topology::SideNames;
/// let names = SideNames::new().dead_letter_queue("orders_error").parked_queue("orders_skipped");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct SideNames {
    pub(crate) dead_letter_queue: Option<String>,
    pub(crate) parked_queue: Option<String>,
    pub(crate) rung_prefix: Option<String>,
    pub(crate) dead_letter_exchange: Option<String>,
    pub(crate) retry_exchange: Option<String>,
}

impl SideNames {
    /// The usual names, which are also AceMQ's.
    pub fn new() -> Self {
        Self::default()
    }

    /// In place of `{queue}.dlq`. Several queues may share one.
    pub fn dead_letter_queue(mut self, name: impl Into<String>) -> Self {
        self.dead_letter_queue = Some(name.into());
        self
    }

    /// In place of `{queue}.parked`. It may be the dead-letter queue.
    pub fn parked_queue(mut self, name: impl Into<String>) -> Self {
        self.parked_queue = Some(name.into());
        self
    }

    /// In place of `{queue}.retry.`, which a rung's wait follows, as in `40s` or `5m`. A rung leads
    /// back to one queue, so no two queues can have the same prefix.
    pub fn rung_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.rung_prefix = Some(prefix.into());
        self
    }

    /// In place of `acemq.dlx`, the direct exchange through which the broker itself dead-letters. The
    /// empty name is the default exchange, which needs no binding.
    pub fn dead_letter_exchange(mut self, name: impl Into<String>) -> Self {
        self.dead_letter_exchange = Some(name.into());
        self
    }

    /// In place of `acemq.retry`, the direct exchange through which rungs lead back. The empty name is
    /// the default exchange, which needs no binding.
    pub fn retry_exchange(mut self, name: impl Into<String>) -> Self {
        self.retry_exchange = Some(name.into());
        self
    }
}
