//! The command: see why messages failed, replay them, and check that no queue can lose any.

mod args;
mod bodies;
mod commands;
mod console;
mod database;
mod diagnosis;
mod doctor;
mod failed;
mod groups;
mod overview;
mod peek;
mod precautions;
mod search;
mod selection;
mod session;
mod status;
mod terminal;
mod virtual_host;

use std::io::{self, Write};

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use tower_rabbitmq::Shutdown;

use self::{
    args::{Cli, Request},
    failed::{Exit, Failed, Result},
    session::Site,
    terminal::note,
};

#[tokio::main]
async fn main() {
    let exit = run(Cli::parse()).await.unwrap_or_else(|Failed(exit, why)| {
        note(&why);
        exit
    });
    // Returning would wait for a question that nobody is going to answer.
    std::process::exit(exit as i32);
}

async fn run(Cli { places, json, request }: Cli) -> Result<Exit> {
    match request {
        Request::OfTheBroker(command) => {
            let site = Site::named_by(places)?;
            let session = site.connect(&Shutdown::on_signal()?, note).await?;
            let result = session.run(*command, json).await;
            let closed = session.broker.close().await;
            result.and_then(|exit| Ok(closed.map(|()| exit)?))
        }
        Request::OfTheDatabase(command) => command.run(&Site::named_by(places)?, json).await,
        Request::Console(options) => console::run(places, options).await,
        Request::Completions { shell } => {
            io::stdout().write_all(completions(shell).as_bytes())?;
            Ok(Exit::Done)
        }
    }
}

fn completions(shell: Shell) -> String {
    // The script for bash completes no subcommand's flags if the command's name has a hyphen. So it
    // is made for another name, and then registered for ours.
    let name = if shell == Shell::Bash { "tower_rabbitmq" } else { "tower-rabbitmq" };
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), name, &mut script);
    String::from_utf8_lossy(&script).replace("default tower_rabbitmq", "default tower-rabbitmq")
}
