use std::fmt;

/// What a quorum queue allows from RabbitMQ 4.0 on, unless it is told otherwise.
const DEFAULT_DELIVERY_LIMIT: u64 = 20;

/// The broker's version, from the handshake. One that is not known is taken to be recent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(not(feature = "inspect"), allow(unreachable_pub))]
pub struct BrokerVersion(Option<(u32, u32)>);

#[cfg_attr(not(feature = "inspect"), allow(unreachable_pub))]
impl BrokerVersion {
    /// That of this release series.
    pub const fn new(major: u32, minor: u32) -> Self {
        Self(Some((major, minor)))
    }

    /// Reads the first two numbers of a text such as `4.1.0-beta.2`.
    #[cfg(feature = "amqp")]
    pub(crate) fn parse(text: &str) -> Self {
        let mut numbers = text.split('.').map_while(|part| part.parse().ok());
        Self(numbers.next().zip(numbers.next()))
    }

    /// Whether it is known to be older than this release series.
    pub fn is_before(self, major: u32, minor: u32) -> bool {
        self.0.is_some_and(|version| version < (major, minor))
    }

    /// Before 4.0, a delivery limit of -1 does not mean "none": every count is past it.
    pub fn takes_negative_limits_literally(self) -> bool {
        self.is_before(4, 0)
    }

    /// Whether a quorum queue expires only the message that it would deliver next, which those of a
    /// high priority can keep an older one from being.
    pub(crate) fn expires_by_priority(self) -> bool {
        !self.is_before(4, 0) && self.is_before(4, 3)
    }

    /// How often a message may return to a quorum queue with this setting; `None` for no limit.
    pub fn delivery_limit(self, setting: Option<i64>) -> Option<u64> {
        match setting {
            Some(..0) => self.takes_negative_limits_literally().then_some(0),
            Some(limit) => Some(limit.unsigned_abs()),
            None => (!self.is_before(4, 0)).then_some(DEFAULT_DELIVERY_LIMIT),
        }
    }
}

impl fmt::Display for BrokerVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some((major, minor)) => write!(f, "RabbitMQ {major}.{minor}"),
            None => f.write_str("a broker of unknown version"),
        }
    }
}

#[cfg(all(test, feature = "amqp"))]
mod tests {
    use super::BrokerVersion;

    #[test]
    fn versions_are_compared_as_numbers_and_an_odd_one_is_recent() {
        assert!(BrokerVersion::parse("3.9.29").is_before(3, 13));
        assert_eq!(BrokerVersion::parse("4.1.0-beta.2+3.g1f"), BrokerVersion::new(4, 1));
        for odd in ["", "3", "main", "3.x"] {
            assert!(!BrokerVersion::parse(odd).is_before(4, 0), "{odd}");
        }
    }
}
