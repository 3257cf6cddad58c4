//! The addresses that RabbitMQ gives to callers that use direct reply-to.

use base64::{Engine, prelude::BASE64_STANDARD};
use tower_rabbitmq_layers::{PublishError, PublishErrorKind};

use super::{BrokerVersion, Content};

const PREFIX: &str = "amq.rabbitmq.reply-to.";

/// An older broker decodes such an address unchecked, and closes the connection if it cannot. A
/// caller chooses its reply address, so one request could cut off every publish of the process.
///
/// What a later broker puts in an address is its own business.
pub(crate) fn check(content: &Content, version: BrokerVersion) -> Result<(), PublishError> {
    if !version.is_before(4, 2) || !content.exchange.is_empty() {
        return Ok(());
    }
    let Some(key) = content.routing_keys().find(|key| is_made_up(key)) else { return Ok(()) };
    let why = format!("{key:?} is no direct reply-to address that {version} could have given");
    Err(PublishError::new(PublishErrorKind::Invalid, why))
}

/// A real address goes on with the process id of the caller's channel in base64, a dot and a key.
fn is_made_up(key: &str) -> bool {
    let Some(rest) = key.strip_prefix(PREFIX) else { return false };
    let term = rest.split_once('.').and_then(|(process, _)| BASE64_STANDARD.decode(process).ok());
    !term.is_some_and(|term| is_process_id(&term))
}

/// In Erlang's external term format: the node's name as an atom, and then three numbers.
fn is_process_id(term: &[u8]) -> bool {
    const VERSION: u8 = 131;
    const NEW_PID: u8 = 88;
    const NUMBERS: usize = 3 * size_of::<u32>();
    const ATOM: u8 = 100;
    const UTF8_ATOM: u8 = 118;
    const SMALL_UTF8_ATOM: u8 = 119;
    let (&length, rest) = match term {
        [VERSION, NEW_PID, ATOM | UTF8_ATOM, 0, length, rest @ ..]
        | [VERSION, NEW_PID, SMALL_UTF8_ATOM, length, rest @ ..] => (length, rest),
        _ => return false,
    };
    rest.split_at_checked(length.into())
        .is_some_and(|(node, numbers)| str::from_utf8(node).is_ok() && numbers.len() == NUMBERS)
}

#[cfg(test)]
mod tests {
    use tower_rabbitmq_layers::{HeaderValue, Outgoing};

    use super::*;

    const OLD: BrokerVersion = BrokerVersion::new(3, 13);

    fn address(term: &[u8]) -> String {
        format!("{PREFIX}{}.a2V5", BASE64_STANDARD.encode(term))
    }

    fn to(queue: &str) -> Outgoing {
        Outgoing::to_queue(queue, "body")
    }

    #[test]
    fn only_a_whole_process_id_goes_to_an_older_broker() {
        let whole = [&[131, 88, 118, 0, 7][..], b"reply@1", &[0; 12]].concat();
        assert!(check(&to(&address(&whole)).into(), OLD).is_ok());
        for length in 0..whole.len() {
            let content = to(&address(&whole[..length])).into();
            assert!(check(&content, OLD).is_err(), "{length}");
            assert!(check(&content, BrokerVersion::new(4, 2)).is_ok());
        }
    }

    #[test]
    fn the_keys_of_copies_count_too() {
        for name in ["CC", "BCC"] {
            let keys = HeaderValue::Array(vec![format!("{PREFIX}x.y").into()]);
            assert!(check(&to("q").header(name, keys).into(), OLD).is_err());
        }
    }
}
