//! Which messages a command takes. Whatever the command prints of a message also selects it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use clap::{Args, builder::NonEmptyStringValueParser};
use tower_rabbitmq::{
    inspect::parse_duration,
    replay::{Failure, Filter, State},
};

use crate::{
    args::Holders,
    bodies::{body_hash, readable_body},
    groups::{group_of, shape},
    terminal::{command_line, flag, header_text, printable},
};

#[derive(Args, Clone, Default)]
pub(crate) struct Selection {
    /// The queue that they failed on; without it, all that is in --dead-letter-queue or --parked-queue
    pub(crate) queue: Option<String>,
    #[command(flatten)]
    pub(crate) holders: Holders,
    /// Take a message that does not say where it failed to be QUEUE's
    #[arg(long, requires = "queue")]
    pub(crate) assume_queue: bool,
    /// Only this id; may be repeated
    #[arg(long)]
    pub(crate) id: Vec<String>,
    /// Only this group, as `failures --json` or the console names it
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) group: Option<String>,
    /// Only bodies that have this hash, by which the console tells apart messages that have one id
    #[arg(long, value_name = "HASH", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) body_hash: Option<String>,
    /// Only this type; may be repeated
    #[arg(long = "type", value_name = "TYPE")]
    pub(crate) types: Vec<String>,
    /// Only reasons that contain this text, in any case; # stands for a word with a digit
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub(crate) reason: Option<String>,
    /// Only messages that have this header, with exactly this value; if repeated, all must hold
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = HeaderTest::parse)]
    pub(crate) header: Vec<HeaderTest>,
    /// Only bodies that contain exactly this text, once they are decompressed
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) body: Option<String>,
    /// Only messages first published at least this long ago, such as 2h
    #[arg(long, value_parser = parse_duration, value_name = "AGE")]
    pub(crate) older_than: Option<Duration>,
    /// Only messages first published less than this long ago
    #[arg(long, value_parser = parse_duration, value_name = "AGE")]
    pub(crate) newer_than: Option<Duration>,
    /// Only dead letters; with --parked, both
    #[arg(long)]
    pub(crate) dead: bool,
    /// Only parked messages
    #[arg(long)]
    pub(crate) parked: bool,
    /// At most this many
    #[arg(long)]
    pub(crate) limit: Option<u64>,
    /// Read a queue that may be a quorum queue, where each look counts towards its delivery limit
    #[arg(long)]
    pub(crate) risk_delivery_limit: bool,
    /// How many would have matched, but for a body that could not be searched.
    #[arg(skip)]
    pub(crate) unreadable: Arc<AtomicU64>,
}

#[derive(Clone)]
pub(crate) struct HeaderTest {
    name: String,
    value: Option<String>,
}

impl Selection {
    pub(crate) fn names_a_queue(&self) -> bool {
        self.queue.is_some() || self.holders != Holders::default()
    }

    /// The one state that it takes, if not both.
    pub(crate) fn state(&self) -> Option<State> {
        (self.dead != self.parked).then_some(if self.dead { State::Dead } else { State::Parked })
    }

    /// A message may have been parked for killing its process, so a replay leaves those unless they are asked for.
    pub(crate) fn spares_parked(&self) -> bool {
        let has_only_parked = self.queue.is_none() && self.holders.dead_letter_queue.is_none();
        !(self.dead || self.parked || has_only_parked) && self.id.is_empty() && self.group.is_none()
    }

    pub(crate) fn filter(&self) -> Filter {
        let mut filter = self.state().into_iter().fold(Filter::new(), Filter::state);
        // With no test at all, a limit spares the rest of the queue from being read.
        let texts = [&self.group, &self.reason, &self.body, &self.body_hash].map(Option::is_some);
        let ages = [self.older_than, self.newer_than].map(|age| age.is_some());
        if texts.contains(&true)
            || ages.contains(&true)
            || self.id.len() + self.types.len() + self.header.len() > 0
        {
            let selection = self.clone();
            filter = filter.matching(move |failure| selection.takes(failure));
        }
        filter
    }

    pub(crate) fn takes(&self, failure: &Failure) -> bool {
        let is_aged = |bound: Option<Duration>, holds: fn(&Duration, &Duration) -> bool| {
            bound.is_none_or(|bound| failure.age().is_some_and(|age| holds(&age, &bound)))
        };
        self.state().is_none_or(|state| state == failure.state())
            && (self.id.is_empty() || is_among(&self.id, &failure.id()))
            && (self.types.is_empty() || is_among(&self.types, failure.message_type()))
            && self.group.as_ref().is_none_or(|group| group.trim() == group_of(failure))
            && self
                .reason
                .as_ref()
                .is_none_or(|text| is_in_reason(&text.to_lowercase(), &failure.reason()))
            && self
                .body_hash
                .as_ref()
                .is_none_or(|hash| hash.trim() == body_hash(failure.message()))
            && self.header.iter().all(|test| test.passes(failure))
            && is_aged(self.older_than, Duration::ge)
            && is_aged(self.newer_than, Duration::lt)
            && self.body.as_ref().is_none_or(|text| self.is_in_body(text, failure))
    }

    fn is_in_body(&self, text: &str, failure: &Failure) -> bool {
        let body = readable_body(failure.message());
        self.unreadable.fetch_add(body.is_none().into(), Relaxed);
        body.is_some_and(|body| String::from_utf8_lossy(&body).contains(text))
    }

    /// The command that takes the same, for a POSIX shell. It knows only what the console can choose.
    pub(crate) fn command_line(
        &self,
        verb: &str,
        more: impl IntoIterator<Item = String>,
    ) -> String {
        let header = |it: &HeaderTest| {
            it.value.iter().fold(it.name.clone(), |name, value| format!("{name}={value}"))
        };
        let valued = [
            ("dead-letter-queue", self.holders.dead_letter_queue.clone()),
            ("parked-queue", self.holders.parked_queue.clone()),
            ("group", self.group.clone()),
            ("id", self.id.first().cloned()),
            ("type", self.types.first().cloned()),
            ("reason", self.reason.clone()),
            ("header", self.header.first().map(header)),
            ("body", self.body.clone()),
            ("body-hash", self.body_hash.clone()),
            ("limit", self.limit.map(|limit| limit.to_string())),
        ];
        let mut flags: Vec<_> =
            valued.into_iter().filter_map(|(name, value)| Some(flag(name, &value?))).collect();
        flags.extend(
            [("--dead", self.dead), ("--parked", self.parked)]
                .into_iter()
                .filter(|it| it.1)
                .map(|it| it.0.to_owned()),
        );
        flags.extend(more);
        command_line(verb, self.queue.as_deref(), &flags)
    }
}

impl HeaderTest {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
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
