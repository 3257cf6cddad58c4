//! Messages that are sent by the calendar.

mod calendar;
mod table;

use std::{error::Error, fmt};

use jiff::Timestamp;
use tower_rabbitmq::Outgoing;
use tower_rabbitmq_layers::format::names::FIRST_SEEN;

use self::calendar::Calendar;
pub use self::calendar::Missed;
pub(crate) use self::table::send_ticks;

/// With its tick, it has to fit a message's id.
const LONGEST_NAME: usize = 200;

/// A message that a [relay](crate::outbox::Relay::recurring) sends at each tick of a cron expression. However
/// many replicas run, one message goes to the outbox for each tick, by the database's clock.
///
/// Its id is `{name}/{tick}`, such as `report/2027-03-28T01:00:00Z`, and its
/// [`first_seen`](tower_rabbitmq::Envelope::first_seen) is the tick.
///
/// ```
/// # use tower_rabbitmq::Outgoing;
/// # use tower_rabbitmq_postgres::Recurring;
/// let message = Outgoing::to_queue("reports", "daily");
/// let nightly = Recurring::new("report", "30 2 * * *", "Europe/Berlin", message)?;
/// # Ok::<_, tower_rabbitmq::BoxError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "it is not sent until it is given to a relay"]
pub struct Recurring {
    name: String,
    calendar: Calendar,
    missed: Missed,
    message: Outgoing,
}

impl Recurring {
    /// `name` stands for it in the database, and has from 1 to 200 bytes. `cron` has five fields, or six with
    /// the seconds first, or is a nickname such as `@daily`. `zone` is an IANA name, or `UTC`.
    ///
    /// # Errors
    /// If any of those cannot be read, if the expression has no tick to come, or if `message` is delayed, is
    /// ordered by a key or could never be published.
    pub fn new(
        name: impl Into<String>,
        cron: &str,
        zone: &str,
        mut message: Outgoing,
    ) -> Result<Self, InvalidRecurring> {
        let name = name.into();
        let invalid = |why: String| InvalidRecurring { name: name.clone(), why };
        if name.is_empty() || name.len() > LONGEST_NAME || name.contains(char::is_control) {
            let why =
                format!("its name needs from 1 to {LONGEST_NAME} bytes, and no control character");
            return Err(invalid(why));
        }
        let calendar = Calendar::new(cron, zone).map_err(invalid)?;
        // Waiting for the lock on a key would hold up every other tick and schedule.
        if message.due().is_some() || message.order_key().is_some() {
            return Err(invalid("its message must not be delayed, or ordered by a key".to_owned()));
        }
        // Here it is still known whose message it is, and so whether it is to be encrypted.
        message.seal();
        let recurring = Self {
            name: name.clone(),
            calendar,
            missed: Missed::default(),
            message: message.plaintext(),
        };
        match recurring.message_for(Timestamp::UNIX_EPOCH).into_parts() {
            Ok(_) => Ok(recurring),
            Err(mistake) => Err(invalid(mistake.to_string())),
        }
    }

    /// What becomes of the ticks that an outage made over a minute late.
    pub fn missed(mut self, missed: Missed) -> Self {
        self.missed = missed;
        self
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    fn message_for(&self, tick: Timestamp) -> Outgoing {
        let mut message = self.message.clone().id(format_args!("{}/{tick}", self.name));
        let properties = message.properties_mut();
        properties.headers.insert(FIRST_SEEN, tick.as_millisecond());
        properties.timestamp = Some(tick.as_second().unsigned_abs());
        message
    }
}

/// Why a [`Recurring`] could not be made.
pub struct InvalidRecurring {
    name: String,
    why: String,
}

impl fmt::Display for InvalidRecurring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the recurring message {:?} is invalid: {}", self.name, self.why)
    }
}

/// It is what a `main` that returns this prints.
impl fmt::Debug for InvalidRecurring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for InvalidRecurring {}
