//! Output that is safe on a terminal, whatever a message holds.

use std::{
    fmt::Write as _,
    io::{self, Write},
    time::Duration,
};

use comfy_table::{Table, presets::NOTHING};
use serde_json::{Value, json};
use tower_rabbitmq::HeaderValue;

use crate::failed::{Exit, Failed};

/// Control characters, and those that reorder or break lines unseen.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The first `most` characters, with the unsafe ones spelt out.
pub(crate) fn printable(text: &str, most: usize) -> String {
    let mut shown = String::new();
    for (index, character) in text.chars().enumerate() {
        match character {
            _ if index == most => return shown + "…",
            _ if is_unsafe(character) => shown.extend(character.escape_default()),
            _ => shown.push(character),
        }
    }
    shown
}

/// A text, a number or a flag as itself, and any other value as the export format has it.
pub(crate) fn header_text(value: &HeaderValue) -> String {
    match (value, value.as_str(), value.as_i64()) {
        (_, Some(text), _) => text.to_owned(),
        (_, _, Some(number)) => number.to_string(),
        (HeaderValue::Bool(flag), ..) => flag.to_string(),
        (HeaderValue::F32(number), ..) => number.to_string(),
        (HeaderValue::F64(number), ..) => number.to_string(),
        _ => json!(value).to_string(),
    }
}

/// Says something to the person, apart from the output that a program may be reading.
pub(crate) fn note(text: &str) {
    eprintln!("tower-rabbitmq: {}", printable(text, 2000));
}

/// JSON escapes only the first 32 control characters. This escapes the rest, in whole lines of JSON.
pub(crate) struct SafeJson<W: Write> {
    output: W,
    line: Vec<u8>,
}

impl<W: Write> SafeJson<W> {
    pub(crate) fn new(output: W) -> Self {
        Self { output, line: Vec::new() }
    }
}

impl<W: Write> Write for SafeJson<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.line.extend_from_slice(bytes);
        if self.line.ends_with(b"\n") {
            let mut escaped = String::with_capacity(self.line.len());
            for character in String::from_utf8_lossy(&self.line).chars() {
                if character != '\n' && is_unsafe(character) {
                    let _ = write!(escaped, "\\u{:04x}", u32::from(character));
                } else {
                    escaped.push(character);
                }
            }
            self.line.clear();
            self.output.write_all(escaped.as_bytes())?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

pub(crate) fn print_json(value: &Value) -> io::Result<()> {
    writeln!(SafeJson::new(io::stdout()), "{value}")
}

pub(crate) fn print_table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut table = Table::new();
    table
        .load_style(NOTHING)
        .set_header(head)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell, 200))));
    writeln!(io::stdout(), "{}", table.trim_fmt())
}

/// In its largest whole unit.
pub(crate) fn age(age: Option<Duration>) -> String {
    match age.map(|age| age.as_secs()) {
        None => "?".to_owned(),
        Some(seconds @ ..120) => format!("{seconds}s"),
        Some(seconds @ ..7200) => format!("{}m", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}

/// For a POSIX shell.
pub(crate) fn flag(name: &str, value: &str) -> String {
    format!(
        "--{name}{}{}",
        if value.starts_with('-') { '=' } else { ' ' },
        shell_words::quote(value)
    )
}

/// For a POSIX shell. `verb` and `flags` are quoted already.
pub(crate) fn command_line(verb: &str, subject: Option<&str>, flags: &[String]) -> String {
    let mut words = [&["tower-rabbitmq".to_owned(), verb.to_owned()], flags].concat();
    match subject.map(|it| (it.starts_with('-'), shell_words::quote(it).into_owned())) {
        Some((true, subject)) => words.extend(["--".to_owned(), subject]),
        Some((false, subject)) => words.insert(2, subject),
        None => {}
    }
    words.join(" ")
}

/// Asks on the terminal. Any answer but yes is a refusal.
pub(crate) async fn confirm(question: &str) -> Result<(), Failed> {
    eprint!("{} [y/N] ", printable(question, 2000));
    let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
    match answer.transpose()?.unwrap_or_default().trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => {
            Err(Failed(Exit::Refused, "nothing was discarded; --yes skips the question".to_owned()))
        }
    }
}

/// A figure that may not be known.
pub(crate) fn figure(number: Option<u64>) -> String {
    number.map_or_else(|| "?".to_owned(), |it| it.to_string())
}

/// A moment that is given in seconds since the Unix epoch.
pub(crate) fn time(seconds: i64) -> String {
    jiff::Timestamp::from_second(seconds).map_or_else(|_| "?".to_owned(), |it| it.to_string())
}

/// A moment that is so many seconds from now.
pub(crate) fn due(seconds: i64) -> String {
    let span = age(Some(Duration::from_secs(seconds.unsigned_abs())));
    if seconds < 0 { format!("{span} late") } else { format!("in {span}") }
}

pub(crate) fn route(exchange: &str, key: &str) -> String {
    if exchange.is_empty() {
        format!("to the queue {key:?}")
    } else {
        format!("to {exchange:?} as {key:?}")
    }
}
