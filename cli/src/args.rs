use std::{num::NonZeroU32, path::PathBuf};

use clap::{Args, Parser, Subcommand, builder::NonEmptyStringValueParser};
use clap_complete::Shell;
use tower_rabbitmq::{Broker, replay::Failures, topology::SideNames};

use crate::{console, database, selection::Selection};

const EXIT_CODES: &str = "\
Exit codes:
  0    done
  1    the broker, the database or a file failed
  2    bad arguments, settings or input
  3    no such queue, or its dead letters go elsewhere
  4    nothing matched
  5    not confirmed, or it could drop messages
  6    doctor found that messages can be lost or stuck
  130  interrupted

The other ACEMQ_ variables (login, TLS, retry policy) are read too, but --url takes no login or
virtual host from them.";

/// See why RabbitMQ messages failed, replay them, and check that no queue can lose any.
///
/// QUEUE is always the queue that they failed on, not its .dlq or .parked. However a command ends,
/// each message is in one queue or both.
#[derive(Parser)]
#[command(name = "tower-rabbitmq", version, after_help = EXIT_CODES)]
pub(crate) struct Cli {
    #[command(flatten)]
    pub(crate) places: Places,
    /// Print JSON, for programs
    #[arg(long, global = true)]
    pub(crate) json: bool,
    #[command(subcommand)]
    pub(crate) request: Request,
}

#[derive(Args)]
pub(crate) struct Places {
    /// The broker, with its login and virtual host [default: ACEMQ_URL, or amqp://localhost]
    #[arg(long, global = true)]
    pub(crate) url: Option<String>,
    /// The management API, such as http://localhost:15672, with the broker's login unless it has one
    /// [default: RABBITMQ_MANAGEMENT_URL]
    #[arg(long, global = true, value_name = "URL")]
    pub(crate) management: Option<String>,
    /// The PostgreSQL database that has the outbox, the schedules and the sagas
    #[arg(long, global = true, value_name = "URL", env = "DATABASE_URL", hide_env_values = true)]
    pub(crate) database: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Request {
    #[command(flatten)]
    OfTheBroker(Box<Command>),
    #[command(flatten)]
    OfTheDatabase(database::Command),
    /// Serve all this as pages, on this machine only
    Console(console::Options),
    /// Print the script that completes this command in a shell
    Completions { shell: Shell },
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Depth and consumers of the queue, its dead-letter and parked queues, and its rungs
    Status {
        /// Without it, every queue of the virtual host, worst first
        queue: Option<String>,
        #[command(flatten)]
        holders: Holders,
        /// What the names of the rungs start with [default: QUEUE.retry.]
        #[arg(long, value_name = "PREFIX")]
        rung_prefix: Option<String>,
    },
    /// What could lose or stall the queue's messages, and how to mend it; changes nothing
    Doctor {
        /// Without it, every queue of the virtual host, worst first
        queue: Option<String>,
        #[command(flatten)]
        workers: Workers,
    },
    /// Dead and parked messages, grouped by reason and type; with no queue named, those of every queue
    Failures(Selection),
    /// Single messages; the first 10 unless --limit says otherwise
    Peek(Selection),
    /// Send dead letters back to the queue, with a fresh retry budget; parked messages only if asked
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
        /// A new file to write [default: -, standard output]
        #[arg(long, short)]
        output: Option<PathBuf>,
    },
    /// Put an export's messages into the queue's dead-letter and parked queues
    Import {
        queue: String,
        /// The export, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        holders: Holders,
    },
    /// Delete messages for good, after asking
    Discard {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

/// The queues that hold failed messages.
#[derive(Args, Clone, Default, PartialEq)]
pub(crate) struct Holders {
    /// The queue that holds the dead letters [default: QUEUE.dlq]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) dead_letter_queue: Option<String>,
    /// The queue that holds the parked messages [default: QUEUE.parked]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub(crate) parked_queue: Option<String>,
}

/// How the workers were told to use the queue.
#[derive(Args, Default, PartialEq)]
pub(crate) struct Workers {
    #[command(flatten)]
    holders: Holders,
    /// What the names of the rungs start with [default: QUEUE.retry.]
    #[arg(long, value_name = "PREFIX")]
    rung_prefix: Option<String>,
    /// The exchange through which rungs lead back; '' is the default exchange [default: acemq.retry]
    #[arg(long, value_name = "NAME")]
    retry_exchange: Option<String>,
    /// The exchange through which the broker dead-letters [default: acemq.dlx]
    #[arg(long, value_name = "NAME")]
    dead_letter_exchange: Option<String>,
    /// The workers reject failures, and leave them to the queue's own dead-letter exchange
    #[arg(long)]
    pub(crate) reject_failures: bool,
}

impl Command {
    pub(crate) fn changes_queues(&self) -> bool {
        matches!(
            self,
            Self::Replay { dry_run: false, .. } | Self::Import { .. } | Self::Discard { .. }
        )
    }
}

impl Holders {
    pub(crate) fn names(&self) -> SideNames {
        let names = SideNames::new();
        let names = self.dead_letter_queue.iter().fold(names, SideNames::dead_letter_queue);
        self.parked_queue.iter().fold(names, SideNames::parked_queue)
    }

    pub(crate) fn failures(&self, broker: &Broker, queue: Option<&str>) -> Failures {
        match queue {
            Some(queue) => Failures::of(broker, queue).side_names(self.names()),
            None => Failures::of_any_queue(broker, self.names()),
        }
    }
}

impl Workers {
    pub(crate) fn names(&self) -> SideNames {
        let names = self.rung_prefix.iter().fold(self.holders.names(), SideNames::rung_prefix);
        let names = self.retry_exchange.iter().fold(names, SideNames::retry_exchange);
        self.dead_letter_exchange.iter().fold(names, SideNames::dead_letter_exchange)
    }
}
