//! The command: see why messages failed, replay them, and check that a queue cannot lose any.

mod args;
mod commands;
mod diagnosis;
// The command reads durations as the settings do.
#[path = "../../duration.rs"]
mod duration;
mod groups;
mod peek;
mod search;
mod selection;
mod terminal;

use std::{
    io::{self, Write},
    time::Duration,
};

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tower_rabbitmq::{__doctor::Doctor, Error, ErrorKind, Settings, Shutdown};

use self::{
    args::{Cli, Request},
    commands::Session,
    terminal::note,
};

#[derive(Clone, Copy)]
enum Exit {
    Done = 0,
    Failure = 1,
    BadInput = 2,
    NoSuchQueue = 3,
    NothingMatched = 4,
    Refused = 5,
    AtRisk = 6,
    Interrupted = 130,
}

struct Failed(Exit, String);

impl From<Error> for Failed {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self(Exit::BadInput, error.to_string()),
            ErrorKind::NotFound => Self(Exit::NoSuchQueue, error.to_string()),
            ErrorKind::Shutdown => Self(Exit::Interrupted, error.to_string()),
            ErrorKind::DeliveryLimit => Self(Exit::Refused, error.to_string()),
            _ => Self(Exit::Failure, error.to_string()),
        }
    }
}

impl From<io::Error> for Failed {
    fn from(error: io::Error) -> Self {
        Self(Exit::Failure, error.to_string())
    }
}

impl From<tokio::task::JoinError> for Failed {
    fn from(error: tokio::task::JoinError) -> Self {
        io::Error::from(error).into()
    }
}

#[tokio::main]
async fn main() {
    let exit = run(Cli::parse()).await.unwrap_or_else(|Failed(exit, why)| {
        note(&why);
        exit
    });
    // Returning would wait for a question that nobody is going to answer.
    std::process::exit(exit as i32);
}

async fn run(Cli { url, management, json, request }: Cli) -> Result<Exit, Failed> {
    let command = match request {
        Request::OfTheBroker(command) => *command,
        Request::Completions { shell } => {
            io::stdout().write_all(completions(shell).as_bytes())?;
            return Ok(Exit::Done);
        }
    };
    let settings = url.as_deref().into_iter().fold(Settings::from_env()?, Settings::with_url);
    let is_management_inherited = url.is_some() && management.is_none();
    let management = management.or_else(|| Doctor::management_url(&settings).map(str::to_owned));
    let management = management.filter(|url| !url.trim().is_empty());
    let broker = settings
        .broker()
        .name("tower-rabbitmq")
        .startup_wait(Duration::ZERO)
        .login_wait(Duration::ZERO)
        .connect(&Shutdown::on_signal()?)
        .await?;
    let session = Session { broker, settings, management, is_management_inherited, json };
    let result = session.run(command).await;
    let closed = session.broker.close().await;
    result.and_then(|exit| Ok(closed.map(|()| exit)?))
}

fn completions(shell: Shell) -> String {
    // The script for bash completes no subcommand's flags if the command's name has a hyphen. So it
    // is made for another name, and then registered for ours.
    let name = if shell == Shell::Bash { "tower_rabbitmq" } else { "tower-rabbitmq" };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), name, &mut script);
    String::from_utf8_lossy(&script).replace("default tower_rabbitmq", "default tower-rabbitmq")
}
