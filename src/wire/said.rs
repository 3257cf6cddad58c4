//! What RabbitMQ says in a refusal, where its code does not tell enough. Only this file reads those words.
//!
//! They quote names, which may hold anything. So a phrase counts only at the start, or after the last quote.

/// A refusal that we act on.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Said {
    /// This subscription, or another, is exclusive. It has the code of a missing permission.
    InExclusiveUse,
    /// The queue exists, and its node is away. It has the code of a missing queue.
    NodeIsDown,
    /// Over AMQP a stream is read from the copy on the connection's own node, which may be starting.
    NoLocalReplica,
    /// There are too many connections for now. It has the code of a forbidden virtual host.
    LimitIsReached,
    /// The login, or the node, may have only this many channels, over all its connections.
    ChannelLimit(usize),
    Deprecated {
        feature: String,
    },
    InvalidArgument {
        name: String,
        is_of_a_classic_queue: bool,
    },
    Differs(Difference),
    /// The largest body that it takes, in bytes.
    SizeLimit(usize),
}

/// An argument, or `durable` or `auto_delete`, in which a declaration differs from what exists.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Difference {
    pub(crate) argument: String,
    pub(crate) current: Current,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Current {
    Absent,
    Value(String),
    /// The broker cuts its words at 255 bytes.
    CutOff,
}

impl Said {
    pub(crate) fn parse(words: &str) -> Option<Self> {
        let (code, text) = words.split_once(" - ")?;
        let end = text.rsplit('\'').next().filter(|_| !text.ends_with("...")).unwrap_or_default();
        let argument = |opening| text.strip_prefix(opening)?.split_once('\'');
        if let Some((argument, rest)) = argument("inequivalent arg '") {
            return Some(Self::Differs(Difference {
                argument: argument.to_owned(),
                current: current(rest),
            }));
        }
        if let Some((name, _)) = argument("invalid arg '") {
            let is_of_a_classic_queue = end.ends_with("of queue type rabbit_classic_queue");
            return Some(Self::InvalidArgument { name: name.to_owned(), is_of_a_classic_queue });
        }
        if let Some((feature, _)) =
            text.strip_prefix("Feature `").and_then(|rest| rest.split_once('`'))
        {
            return Some(Self::Deprecated { feature: feature.to_owned() });
        }
        if let Some(sizes) = text.strip_prefix("message size ") {
            return size_limit(sizes).map(Self::SizeLimit);
        }
        match code {
            // The name of a missing virtual host is the one that has no quotes.
            "NOT_ALLOWED" if text.starts_with("vhost ") => None,
            "NOT_ALLOWED" if text.starts_with("number of channels opened ") => {
                Some(channel_limit(end).map_or(Self::LimitIsReached, Self::ChannelLimit))
            }
            "NOT_ALLOWED" if end.contains("limit") => Some(Self::LimitIsReached),
            "ACCESS_REFUSED" if end.ends_with("in exclusive use") => Some(Self::InExclusiveUse),
            "NOT_FOUND" if end.ends_with("is down or inaccessible") => Some(Self::NodeIsDown),
            _ => end.contains("does not have a running replica").then_some(Self::NoLocalReplica),
        }
    }
}

/// Reads `… but current is VALUE`, where VALUE is `none`, `'5'` or `the value '5' of type 'long'`.
fn current(text: &str) -> Current {
    let value = match text.rsplit_once(" but current is ") {
        Some((_, "none")) => return Current::Absent,
        Some((_, value)) => match value.strip_prefix("the value '") {
            Some(rest) => rest.rsplit_once("' of type").map(|(value, _)| value),
            None => value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')),
        },
        None => None,
    };
    value.map_or(Current::CutOff, |value| Current::Value(value.to_owned()))
}

/// Reads `9 is larger than configured max size 8`. Some versions leave out `configured`.
fn size_limit(text: &str) -> Option<usize> {
    let (_, limit) = text.split_once("max size ")?;
    limit.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// Reads `… has reached the maximum allowed user limit of (20)`.
fn channel_limit(text: &str) -> Option<usize> {
    text.rsplit_once('(')?.1.strip_suffix(')')?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_phrase_counts_in_the_brokers_words_and_not_in_a_name() {
        for (code, phrase, said) in [
            ("NOT_ALLOWED", "connection limit (3) is reached", Said::LimitIsReached),
            ("ACCESS_REFUSED", "in exclusive use", Said::InExclusiveUse),
            ("NOT_FOUND", "is down or inaccessible", Said::NodeIsDown),
            ("PRECONDITION_FAILED", "does not have a running replica", Said::NoLocalReplica),
        ] {
            assert_eq!(Said::parse(&format!("{code} - queue 'q' {phrase}")), Some(said));
            assert_eq!(
                Said::parse(&format!("{code} - queue 'it's {phrase}' in vhost '{phrase}'")),
                None
            );
            assert_eq!(Said::parse(&format!("{code} - queue '{phrase} and so on...")), None);
        }
    }
}
