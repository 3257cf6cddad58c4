use std::{num::NonZeroU32, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, builder::NonEmptyStringValueParser};
use tower_rabbitmq::{
    __parse_duration as parse_duration,
    replay::{Filter, State},
};

const EXIT_CODES: &str = "\
Exit codes:
  0    done
  1    the broker or a file failed
  2    bad arguments, settings or input
  3    no such queue
  4    no message matched
  5    not confirmed, or looking could drop messages
  6    doctor found that messages can be lost or stuck
  130  interrupted

The other ACEMQ_ variables (login, TLS, retry policy) are read too.";

/// See why RabbitMQ messages failed, replay them, and check that a queue cannot lose any.
///
/// QUEUE is always the queue that they failed on, not its .dlq or .parked. However a command ends,
/// each message is in one queue or both.
#[derive(Parser)]
#[command(name = "tower-rabbitmq", version, after_help = EXIT_CODES)]
pub(crate) struct Cli {
    /// The broker [default: amqp://localhost]
    #[arg(long, global = true, env = "ACEMQ_URL", hide_env_values = true)]
    pub(crate) url: Option<String>,
    /// The management API, such as http://localhost:15672, with the broker's login unless it has one
    #[arg(
        long,
        global = true,
        env = "RABBITMQ_MANAGEMENT_URL",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub(crate) management: Option<String>,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Depth and consumers of the queue, its dead-letter and parked queues, and its rungs
    Status { queue: String },
    /// What could lose or stall the queue's messages, and how to mend it; changes nothing
    Doctor { queue: String },
    /// Dead and parked messages, grouped by reason and type
    Failures(Selection),
    /// Single messages; the first 10 unless --limit says otherwise
    Peek(Selection),
    /// Send messages back to the queue, with a fresh retry budget
    Replay {
        #[command(flatten)]
        selection: Selection,
        /// At most this many a second
        #[arg(long)]
        rate: Option<NonZeroU32>,
        /// Only count them
        #[arg(long)]
        dry_run: bool,
    },
    /// Write messages as JSON Lines, and leave them where they are
    Export {
        #[command(flatten)]
        selection: Selection,
        /// A new file to write, in place of standard output
        #[arg(long, short)]
        output: Option<PathBuf>,
    },
    /// Put an export's messages into the queue's .dlq and .parked
    Import { queue: String, file: PathBuf },
    /// Delete messages for good, after asking
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
pub(crate) struct Selection {
    pub(crate) queue: String,
    /// Only this id; may be repeated
    #[arg(long)]
    id: Vec<String>,
    /// Only this type; may be repeated
    #[arg(long = "type", value_name = "TYPE")]
    types: Vec<String>,
    /// Only reasons that contain this text, in any case
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    reason: Option<String>,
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
    parked: bool,
    /// At most this many
    #[arg(long)]
    pub(crate) limit: Option<u64>,
    /// Read a queue that may be a quorum queue, where each look counts towards its delivery limit
    #[arg(long)]
    pub(crate) risk_delivery_limit: bool,
}

impl Selection {
    pub(crate) fn filter(&self) -> Filter {
        let filter = self.id.iter().fold(Filter::new(), |filter, id| filter.id(id.trim()));
        let filter =
            self.types.iter().fold(filter, |filter, name| filter.message_type(name.trim()));
        let filter = self.reason.as_deref().into_iter().fold(filter, Filter::reason);
        let filter = self.older_than.into_iter().fold(filter, Filter::older_than);
        let filter = self.newer_than.into_iter().fold(filter, Filter::newer_than);
        let only = [(self.dead, State::Dead), (self.parked, State::Parked)];
        only.into_iter()
            .filter_map(|(asked, state)| asked.then_some(state))
            .fold(filter, Filter::state)
    }
}
