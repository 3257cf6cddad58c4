//! Which messages a command takes. Whatever the command prints of a message also selects it.

use std::time::Duration;

use clap::{Args, builder::NonEmptyStringValueParser};
use tower_rabbitmq::replay::{Failure, Filter, State};

use crate::{
    args::Holders,
    duration::parse_duration,
    groups::shape,
    terminal::{header_text, printable},
};

#[derive(Args)]
pub(crate) struct Selection {
    /// The queue that they failed on; without it, all that is in --dead-letter-queue or --parked-queue
    #[arg(required_unless_present_any = ["dead_letter_queue", "parked_queue"])]
    pub(crate) queue: Option<String>,
    #[command(flatten)]
    pub(crate) holders: Holders,
    /// Take a message that does not say where it failed to be QUEUE's
    #[arg(long, requires = "queue")]
    pub(crate) assume_queue: bool,
    /// Only this id; may be repeated
    #[arg(long)]
    id: Vec<String>,
    /// Only this type; may be repeated
    #[arg(long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Only reasons that contain this text, in any case; # stands for a word with a digit
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    reason: Option<String>,
    /// Only messages that have this header, with exactly this value; if repeated, all must hold
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = HeaderTest::parse)]
    header: Vec<HeaderTest>,
    /// Only bodies that contain exactly this text
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    body: Option<String>,
    /// Only messages first published at least this long ago, such as 2h
    #[arg(long, value_parser = parse_duration, value_name = "AGE")]
    older_than: Option<Duration>,
    /// Only messages first published less than this long ago
    #[arg(long, value_parser = parse_duration, value_name = "AGE")]
    newer_than: Option<Duration>,
    /// Only dead letters
    #[arg(long, conflicts_with = "parked")]
    dead: bool,
    /// Only parked messages
    #[arg(long)]
    pub(crate) parked: bool,
    /// At most this many
    #[arg(long)]
    pub(crate) limit: Option<u64>,
    /// Read a queue that may be a quorum queue, where each look counts towards its delivery limit
    #[arg(long)]
    pub(crate) risk_delivery_limit: bool,
}

#[derive(Clone)]
struct HeaderTest {
    name: String,
    value: Option<String>,
}

impl Selection {
    pub(crate) fn filter(&self) -> Filter {
        let mut filter = Filter::new();
        if !self.id.is_empty() {
            let ids = self.id.clone();
            filter = filter.matching(move |failure| is_among(&ids, &failure.id()));
        }
        if !self.types.is_empty() {
            let types = self.types.clone();
            filter = filter.matching(move |failure| is_among(&types, failure.message_type()));
        }
        if let Some(text) = self.reason.as_deref().map(str::to_lowercase) {
            filter = filter.matching(move |failure| is_in_reason(&text, &failure.reason()));
        }
        for test in self.header.clone() {
            filter = filter.matching(move |failure| test.passes(failure));
        }
        if let Some(text) = self.body.clone() {
            filter = filter.matching(move |failure| {
                String::from_utf8_lossy(failure.message().body()).contains(&text)
            });
        }
        let filter = self.older_than.into_iter().fold(filter, Filter::older_than);
        let filter = self.newer_than.into_iter().fold(filter, Filter::newer_than);
        let only = [(self.dead, State::Dead), (self.parked, State::Parked)];
        only.into_iter()
            .filter_map(|(asked, state)| asked.then_some(state))
            .fold(filter, Filter::state)
    }
}

impl HeaderTest {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (name, value) = match text.split_once('=') {
            Some((name, value)) => (name, Some(value.to_owned())),
            None => (text, None),
        };
        // `peek` prints a header as `name = value`.
        let value = match value {
            Some(value) if name.ends_with(' ') => Some(value.trim_start().to_owned()),
            other => other,
        };
        match name.trim() {
            "" => Err("it needs the header's name"),
            name => Ok(Self { name: name.to_owned(), value }),
        }
    }

    fn passes(&self, failure: &Failure) -> bool {
        let Some(header) = failure.message().properties().headers.get(&self.name) else {
            return false;
        };
        self.value.as_ref().is_none_or(|wanted| spellings(&header_text(header)).contains(wanted))
    }
}

/// A text as it is, and as it is printed.
fn spellings(text: &str) -> [String; 2] {
    [text.to_owned(), printable(text, usize::MAX)]
}

fn is_among(wanted: &[String], value: &str) -> bool {
    spellings(value).iter().any(|value| wanted.iter().any(|it| it == value || it.trim() == value))
}

/// `text` is in lower case.
fn is_in_reason(text: &str, reason: &str) -> bool {
    // `peek` marks where it cut a long reason.
    let text = text.strip_suffix('…').filter(|rest| !rest.is_empty()).unwrap_or(text);
    let contains = |form: &str| spellings(form).iter().any(|it| it.to_lowercase().contains(text));
    contains(reason) || (text.contains('#') && contains(&shape(reason)))
}
