//! The outbox, the schedules and the sagas of one virtual host, in the tables of `tower-rabbitmq-postgres`.
//! None of it needs the broker, which may be the very thing that is down.

mod commands;
mod outbox;
mod sagas;
mod schedules;

use std::time::Duration;

use sqlx::{ConnectOptions, PgConnection, postgres::PgConnectOptions};
use tokio::time::timeout;

pub(crate) use self::{commands::Command, sagas::Saga};
use crate::{
    failed::{Failed, Result},
    session::Site,
};

const LONGEST_CALL: Duration = Duration::from_secs(30);
const UNDEFINED_TABLE_OR_COLUMN: [&str; 2] = ["42P01", "42703"];

pub(crate) struct Database {
    connection: PgConnection,
    virtual_host: String,
    /// Its name and its host, in words.
    pub(crate) place: String,
}

/// The first rows of a list, and how many it has.
pub(crate) struct Excerpt<T> {
    pub(crate) rows: Vec<T>,
    pub(crate) total: i64,
}

impl Database {
    pub(crate) async fn of(site: &Site) -> Result<Self> {
        let url = site.database.as_deref().ok_or_else(|| {
            Failed::bad_input("name the database with --database or DATABASE_URL")
        })?;
        // sqlx reads any other scheme as its own, and its errors may quote a part of the URL.
        let is_postgres =
            ["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme));
        // Read as written, part of such a password would become the host or the name, and be printed.
        let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
        let has_a_stray_login =
            rest.find(['/', '?', '#']).is_some_and(|end| rest[end..].contains('@'));
        let options = url.parse::<PgConnectOptions>().ok().filter(|_| is_postgres && !has_a_stray_login).ok_or_else(|| {
            Failed::bad_input("the database URL must be like postgres://user:password@host/name, with / ? # and @ in a password written as %2F %3F %23 and %40")
        })?;
        let place = format!(
            "the database {:?} on {}",
            options.get_database().unwrap_or(options.get_username()),
            options.get_host()
        );
        let connection = bounded(options.connect())
            .await
            .map_err(|Failed(exit, why)| Failed(exit, format!("cannot use {place}: {why}")))?;
        Ok(Self { connection, virtual_host: site.place()?.1, place })
    }
}

async fn bounded<T>(call: impl Future<Output = Result<T, sqlx::Error>>) -> Result<T> {
    let answer = timeout(LONGEST_CALL, call).await;
    let answer = answer.map_err(|_| {
        Failed::because(format_args!("the database did not answer within {LONGEST_CALL:?}"))
    })?;
    answer.map_err(|error| match error.as_database_error() {
        Some(said)
            if said.code().is_some_and(|code| UNDEFINED_TABLE_OR_COLUMN.contains(&&*code)) =>
        {
            Failed::because(format_args!(
                "{}; is this the service's database, and has it run this release's `migrate`?",
                said.message()
            ))
        }
        Some(said) => Failed::because(said.message()),
        None => Failed::because(error),
    })
}

/// A query gives each row as one JSON object, with the count of all its rows beside it.
fn excerpt<T: serde::de::DeserializeOwned>(rows: Vec<(String, i64)>) -> Result<Excerpt<T>> {
    let total = rows.first().map_or(0, |row| row.1);
    let rows = rows
        .iter()
        .map(|(json, _)| serde_json::from_str(json).map_err(Failed::because))
        .collect::<Result<_>>()?;
    Ok(Excerpt { rows, total })
}
