use std::{
    io::{self, Write},
    time::Duration,
};

use clap::Subcommand;
use serde_json::json;

use super::{Database, Excerpt, Saga};
use crate::{
    failed::{Exit, Failed, Result},
    session::Site,
    terminal::{age, confirm, due, note, print_json, print_table, printable, route, time},
};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Rows of the outbox that have failed, or are over a minute old
    Outbox {
        #[command(subcommand)]
        change: Option<OutboxChange>,
        /// List at most this many
        #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
    },
    /// Scheduled and recurring messages, the soonest first
    Schedules {
        #[command(subcommand)]
        change: Option<SchedulesChange>,
        /// List only those whose key contains this text
        #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
        key: String,
        /// List at most this many
        #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
    },
    /// The instance of a saga that has this key, and its journal
    Saga {
        key: String,
        /// Only that of the saga with this name
        #[arg(long)]
        name: Option<String>,
    },
}

#[derive(Subcommand)]
pub(crate) enum OutboxChange {
    /// End the backoff of rows that have failed; with no id, of all
    Retry { ids: Vec<i64> },
    /// Delete rows for good, after asking
    Discard {
        #[arg(required = true)]
        ids: Vec<i64>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub(crate) enum SchedulesChange {
    /// Delete scheduled messages for good, after asking
    Cancel {
        #[arg(required = true)]
        keys: Vec<String>,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

impl Command {
    pub(crate) async fn run(self, site: &Site, json: bool) -> Result<Exit> {
        let mut database = Database::of(site).await?;
        if !json {
            note(&format!(
                "using the virtual host {:?} in {}",
                database.virtual_host, database.place
            ));
        }
        let named = match &self {
            Self::Outbox {
                change: Some(OutboxChange::Retry { ids } | OutboxChange::Discard { ids, .. }),
                ..
            } => ids.len(),
            Self::Schedules { change: Some(SchedulesChange::Cancel { keys, .. }), .. } => {
                keys.len()
            }
            _ => 0,
        };
        let (action, changed) = match self {
            Self::Outbox { change: None, limit } => {
                return list_outbox(&mut database, limit, json).await;
            }
            Self::Schedules { change: None, key, limit } => {
                return list_schedules(&mut database, &key, limit, json).await;
            }
            Self::Saga { key, name } => {
                return print_sagas(&database.sagas(&key, name.as_deref()).await?, json);
            }
            Self::Outbox { change: Some(OutboxChange::Retry { ids }), .. } => {
                ("retried", database.retry_rows(&ids).await?)
            }
            Self::Outbox { change: Some(OutboxChange::Discard { ids, yes }), .. } => {
                if !yes {
                    confirm(&format!("Discard the unsent rows {ids:?} for good?")).await?;
                }
                ("discarded", database.discard_rows(&ids).await?)
            }
            Self::Schedules {
                change: Some(SchedulesChange::Cancel { keys, yes }), key, ..
            } => {
                if !key.is_empty() {
                    return Err(Failed::bad_input("--key only lists; give whole keys to `cancel`"));
                }
                if !yes {
                    confirm(&format!("Discard the scheduled messages {keys:?} for good?")).await?;
                }
                ("cancelled", database.cancel_schedules(&keys).await?)
            }
        };
        match json {
            true => print_json(
                &json!({"action": action, "matched": changed, "virtual_host": database.virtual_host}),
            )?,
            false => writeln!(io::stdout(), "{action} {changed}")?,
        }
        if changed < named as u64 {
            let why = if action == "retried" { "in a long backoff" } else { "waiting" };
            note(&format!(
                "{} of those are not {why} in this virtual host",
                named as u64 - changed
            ));
        }
        Ok(if changed == 0 { Exit::NothingMatched } else { Exit::Done })
    }
}

async fn list_outbox(database: &mut Database, limit: u32, json: bool) -> Result<Exit> {
    let stuck = database.stuck_rows(limit).await?;
    print_excerpt(
        &stuck,
        "row that has failed or is over a minute old",
        json,
        ["ID", "AGE", "ATTEMPTS", "ROUTE", "WHY"],
        |row| {
            let age = age(Some(Duration::from_secs(row.age_seconds)));
            [
                row.id.to_string(),
                age,
                row.attempts.to_string(),
                route(&row.exchange, &row.routing_key),
                row.why(),
            ]
        },
    )
}

async fn list_schedules(
    database: &mut Database,
    part: &str,
    limit: u32,
    json: bool,
) -> Result<Exit> {
    let schedules = database.schedules(part, limit).await?;
    print_excerpt(&schedules, "such schedule", json, ["KEY", "DUE", "", "MESSAGE"], |it| {
        [it.key.clone(), time(it.due), due(it.due_in_seconds), it.what()]
    })
}

fn print_excerpt<T: serde::Serialize, const N: usize>(
    Excerpt { rows, total }: &Excerpt<T>,
    what: &str,
    json: bool,
    head: [&str; N],
    cells: impl Fn(&T) -> [String; N],
) -> Result<Exit> {
    match json {
        true => print_json(&json!(rows))?,
        false if rows.is_empty() => note(&format!("there is no {what}")),
        false => print_table(head, rows.iter().map(cells))?,
    }
    if *total > rows.len() as i64 {
        note(&format!("these are the first {} of {total}; --limit shows more", rows.len()));
    }
    Ok(Exit::Done)
}

fn print_sagas(sagas: &[Saga], json: bool) -> Result<Exit> {
    if json {
        print_json(&json!(sagas))?;
    }
    for saga in sagas.iter().filter(|_| !json) {
        let print = |line: String| writeln!(io::stdout(), "{}", printable(&line, 2000));
        print(format!(
            "{:?} of the saga {:?} is {}, and holds {} early messages",
            saga.key, saga.name, saga.status, saga.held
        ))?;
        saga.timers.iter().try_for_each(|(name, due)| {
            print(format!("its timer {name:?} is due at {}", time(*due)))
        })?;
        if saga.earlier > 0 {
            print(format!("{} earlier entries are left out", saga.earlier))?;
        }
        let rows = saga.journal.iter().map(|it| {
            let state =
                if it.is_late { "(late)".to_owned() } else { it.state.clone().unwrap_or_default() };
            [time(it.handled), it.message_type.clone(), it.message_id.clone(), state]
        });
        print_table(["TIME", "TYPE", "ID", "STATE AFTERWARDS"], rows)?;
    }
    if sagas.is_empty() {
        return Err(Failed(
            Exit::NothingMatched,
            "no saga has an instance with this key".to_owned(),
        ));
    }
    Ok(Exit::Done)
}
