//! Export and import as JSON Lines.

use std::{
    collections::BTreeSet,
    io::{self, BufRead, Read, Seek, SeekFrom, Write},
};

use bytes::Bytes;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use tower_rabbitmq_layers::{Properties, format::binary};

use super::{
    Failures, Progress, State,
    account::{Account, reassign},
    failure::with_its_deaths,
    scan::{LARGEST_WINDOW, WINDOW_BYTES, weight},
};
use crate::{
    topology::Partitions,
    wire::{Content, Error, ErrorKind, Result},
};

const FORMAT: u32 = 1;
/// The largest body, at six characters for each escaped byte, with room for the headers.
const LINE_BYTES_PER_BODY_BYTE: usize = 7;
const SHORTEST_LINE_LIMIT: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    format: u32,
    state: State,
    #[serde(default)]
    properties: Properties,
    #[serde(with = "binary")]
    body: Bytes,
}

impl Failures {
    /// Writes each as a line of JSON, whole, and leaves them where they are. The writes block.
    /// Dropping the future leaves the output unfinished, and the queues as they were.
    ///
    /// # Errors
    /// As [`for_each`](Self::for_each).
    pub async fn export(&self, mut output: impl Write + Send) -> Result<Progress> {
        let progress = self
            .for_each(|failure| {
                let (properties, body) =
                    (failure.message.properties().clone(), failure.message.body().clone());
                serde_json::to_writer(
                    &mut output,
                    &Line { format: FORMAT, state: failure.state, properties, body },
                )?;
                output.write_all(b"\n")
            })
            .await?;
        output
            .flush()
            .map_err(|error| Error::caused_by(ErrorKind::Transfer, "cannot write", error))?;
        Ok(progress)
    }

    /// Publishes the lines of an [export](Self::export) to the dead-letter and parked queues, which
    /// must exist. It reads `input` twice, and the reads block: once to check it all, once to send.
    /// Blank lines, CRLF and a byte-order mark are allowed. The filter and the limit do not apply.
    /// If the future is dropped, some lines may have been sent.
    ///
    /// The export of one queue becomes this queue's, so a replay sends its messages here. If the
    /// lines name several queues that they failed on, each keeps its own.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidInput`], with the number of the first bad line, before anything is sent.
    /// [`ErrorKind::Transfer`] if the broker refuses a line; those before it have been sent.
    pub async fn import(&self, mut input: impl BufRead + Seek + Send) -> Result<Progress> {
        let frame_size = self.broker.outbound().link.connected().await?.frame_size();
        let start = input.stream_position().map_err(unreadable)?;
        check_encoding(input.fill_buf().map_err(unreadable)?)?;
        let mut progress = Progress::default();
        let mut queues = BTreeSet::new();
        let mut sources = BTreeSet::new();
        for line in self.read_lines(&mut input, frame_size) {
            let (number, content) = line?;
            if sources.len() < 2 {
                sources.extend(Account::of(&content.properties.headers).queue.map(str::to_owned));
            }
            let adopted = self.adopt(content);
            adopted.check(frame_size).map_err(|why| bad_line(number, why))?;
            queues.insert(adopted.routing_key);
            progress.total += 1;
        }
        for queue in &queues {
            self.require(queue).await?;
        }

        input.seek(SeekFrom::Start(start)).map_err(unreadable)?;
        let mut lines = self.read_lines(&mut input, frame_size);
        while progress.matched < progress.total {
            let (mut window, mut bytes) = (Vec::new(), 0);
            while window.len() < LARGEST_WINDOW
                && bytes < WINDOW_BYTES
                && let Some(line) = lines.next()
            {
                let (number, content) = line?;
                let content = if sources.len() == 1 { self.adopt(content) } else { content };
                bytes += weight(&content);
                window.push(async move {
                    self.publish(|_| content)
                        .await
                        .map_err(|error| error.context(format_args!("line {number}")))
                });
            }
            progress.interrupted = self.broker.shutdown().is_triggered();
            if window.is_empty() || progress.interrupted {
                break;
            }
            progress.seen += try_join_all(window).await?.len() as u64;
            progress.matched = progress.seen;
            self.report(progress);
        }
        Ok(progress)
    }

    fn adopt(&self, mut content: Content) -> Content {
        let headers = &mut content.properties.headers;
        if let Some(source) = self.places.source()
            && Account::of(headers)
                .queue
                .is_some_and(|stated| stated != source && !Partitions::may_include(source, stated))
        {
            reassign(headers, source);
        }
        content
    }

    fn read_lines(
        &self,
        mut input: impl BufRead + Send,
        frame_size: usize,
    ) -> impl Iterator<Item = Result<(usize, Content)>> + Send {
        let max_body = self.broker.outbound().max_message_size;
        let longest = max_body.saturating_mul(LINE_BYTES_PER_BODY_BYTE).max(SHORTEST_LINE_LIMIT);
        let read = move |number| {
            let mut text = String::new();
            let line = match input.by_ref().take(longest as u64).read_line(&mut text) {
                Ok(0) => return None,
                Ok(length) if length >= longest => {
                    Err(format!("it is longer than {longest} bytes"))
                }
                Ok(_) => {
                    self.parse(text.trim_start_matches('\u{feff}').trim(), frame_size, max_body)
                }
                Err(error) => Err(error.to_string()),
            };
            let line = line.map_err(|why| bad_line(number, why));
            Some(line.map(|content| content.map(|content| (number, content))).transpose())
        };
        (1..).map_while(read).flatten()
    }

    fn parse(
        &self,
        text: &str,
        frame_size: usize,
        max_body: usize,
    ) -> Result<Option<Content>, String> {
        if text.is_empty() {
            return Ok(None);
        }
        let line: Line = serde_json::from_str(text).map_err(|error| {
            let why = error.to_string().replace("at line 1 column", "at column");
            if error.is_data() {
                return why;
            }
            format!("{why}; each line must be one whole JSON object, as `jq -c` writes them")
        })?;
        if line.format != FORMAT {
            return Err(format!(
                "it is in format {}, and this release reads format {FORMAT}",
                line.format
            ));
        }
        if line.body.len() > max_body {
            return Err(format!(
                "the body has {} bytes, and the limit is {max_body}",
                line.body.len()
            ));
        }
        let properties = with_its_deaths(&line.properties);
        let queue = self.places.queue(line.state).ok_or("no queue is named for its state")?;
        let content = Content::to_queue(queue, properties, line.body);
        content.check(frame_size).map_err(|error| error.to_string())?;
        Ok(Some(content))
    }
}

fn bad_line(number: usize, why: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!("line {number}: {why}"))
}

fn unreadable(error: io::Error) -> Error {
    Error::caused_by(ErrorKind::Transfer, "cannot read the input", error)
}

/// It is not converted, because what wrote UTF-16 from a pipe may have changed the bodies too.
fn check_encoding(start: &[u8]) -> Result<()> {
    let encoding = match start {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "UTF-32",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..] => {
            "UTF-16, as Windows PowerShell's `>` writes it"
        }
        [0x1f, 0x8b, ..] => "compressed with gzip",
        _ => return Ok(()),
    };
    Err(Error::invalid(format_args!("the input is {encoding}; it must be plain UTF-8")))
}
