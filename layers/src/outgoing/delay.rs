//! A message that is published now, and delivered later.

use std::time::{Duration, SystemTime};

use super::Outgoing;
use crate::format::{delay, epoch_millis, limits, now};

/// RabbitMQ's default frame, less room for what the delay queues and the relay add.
const LARGEST_PROPERTIES: usize = (128 << 10) - 4096;
const DAY: Duration = Duration::from_secs(24 * 3600);

/// Delays. They need the delay queues and a running relay; see `tower_rabbitmq::delay`.
impl Outgoing {
    /// Has the message delivered once `delay` has passed, counted from this call. A delay of over
    /// 366 days is a [mistake](Self::mistake). A later call replaces an earlier one.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use tower_rabbitmq_layers::{Json, Outgoing};
    /// let reminder = Outgoing::to_queue("reminders", Json(7)).delay(Duration::from_secs(3600));
    /// ```
    ///
    /// A confirm then means that the delay queues have it. Its [time to live](Self::time_to_live)
    /// begins when it is delivered.
    pub fn delay(self, delay: Duration) -> Self {
        self.due_after(now(), delay)
    }

    /// As [`delay`](Self::delay), until `time`. A time in the past means now.
    pub fn deliver_at(self, time: impl Into<SystemTime>) -> Self {
        let now = now();
        self.due_after(now, time.into().duration_since(now).unwrap_or_default())
    }

    /// When it is to be delivered, if it is [delayed](Self::delay).
    pub fn due(&self) -> Option<SystemTime> {
        self.due
    }

    /// Takes the delay off the message, and returns when it was due.
    pub fn take_due(&mut self) -> Option<SystemTime> {
        self.due.take()
    }

    fn due_after(mut self, now: SystemTime, delay: Duration) -> Self {
        if delay > delay::LONGEST {
            // Rounded up, so that it never reads as the limit itself.
            let days = delay.as_nanos().div_ceil(DAY.as_nanos());
            let why = format!("the delay is about {days} days, and must not be over 366 days");
            return self.invalid(why);
        }
        self.due = Some(now + delay);
        self
    }

    /// This is put off until the message is sent or stored, so that it does not matter in which order
    /// it was built, and so that layers and derived ids go by its target.
    pub(crate) fn addressed_to_the_relay(mut self) -> Self {
        let Some(due) = self.due.take().filter(|_| self.is_addressed) else { return self };
        // Once the target and the expiration are headers, no later check would look at them.
        let mistake =
            limits::check(&self.exchange, &self.routing_key, &self.properties, usize::MAX).err();

        if !self.is_for_the_relay() {
            let headers = &mut self.properties.headers;
            headers.retain(|name, _| !name.starts_with(delay::PREFIX));
            headers.insert(delay::EXCHANGE, self.exchange.as_str());
            headers.insert(delay::ROUTING_KEY, self.routing_key.as_str());
            headers.extend((!self.is_mandatory).then_some((delay::MANDATORY, false)));
            self.set_address("", delay::QUEUE);
        }
        // Rounded up, so that it is never early.
        let due = epoch_millis(due + Duration::from_nanos(999_999));
        self.properties.headers.insert(delay::DUE, due);
        delay::hold_back(&mut self.properties);
        delay::start_age_at(due, &mut self.properties);
        self.is_mandatory = true;

        let too_large = limits::check("", delay::QUEUE, &self.properties, LARGEST_PROPERTIES).err();
        self.mistake = self.mistake.or(mistake).or(too_large);
        self
    }

    /// Whether it was made of the [parts](Self::into_parts) of a delayed message, and so has its target.
    fn is_for_the_relay(&self) -> bool {
        self.exchange.is_empty()
            && self.routing_key == delay::QUEUE
            && self.properties.headers.contains_key(delay::ROUTING_KEY)
    }
}
