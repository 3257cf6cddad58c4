use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Write},
    path::Path,
};

use indicatif::{ProgressBar, ProgressFinish};
use serde_json::json;
use tower_rabbitmq::{
    __doctor::Doctor,
    Broker, Error, Settings,
    replay::{Failure, Failures, Progress},
};

use crate::{
    Exit, Failed,
    args::{Command, Selection},
    diagnosis::print_diagnosis,
    groups::Groups,
    terminal::{SafeJson, age, print_json, print_table, printable},
};

pub(crate) struct Session {
    pub(crate) broker: Broker,
    pub(crate) settings: Settings,
    pub(crate) management: Option<String>,
    pub(crate) json: bool,
}

impl Session {
    pub(crate) async fn run(&self, command: Command) -> Result<Exit, Failed> {
        match command {
            Command::Status { queue } => self.status(&queue).await,
            Command::Doctor { queue } => self.examine(&queue).await,
            Command::Failures(selection) => self.failures(&selection).await,
            Command::Peek(selection) => {
                let failures = self.select(&selection).await?.limit(selection.limit.unwrap_or(10));
                Ok(conclude(failures.for_each(|failure| self.show(failure)).await?))
            }
            Command::Replay { selection, dry_run: true, .. } => {
                self.summarize("would replay", self.count(&selection).await?)
            }
            Command::Replay { selection, rate, .. } => {
                let failures =
                    rate.into_iter().fold(with_bar(self.select(&selection).await?), Failures::rate);
                let progress = failures.replay().await;
                drop(failures);
                self.summarize("replayed", progress?)
            }
            Command::Export { selection, output: None } => Ok(conclude(
                self.select(&selection)
                    .await?
                    .export(SafeJson::new(BufWriter::new(io::stdout())))
                    .await?,
            )),
            Command::Export { selection, output: Some(path) } => {
                let file = File::create_new(&path).map_err(about(&path))?;
                let progress = with_bar(self.select(&selection).await?)
                    .export(SafeJson::new(BufWriter::new(&file)))
                    .await?;
                // The next command may well be `discard`.
                file.sync_all().map_err(about(&path))?;
                self.summarize("exported", progress)
            }
            Command::Import { queue, file } => {
                let input = BufReader::new(File::open(&file).map_err(about(&file))?);
                let progress = with_bar(Failures::of(&self.broker, queue)).import(input).await?;
                self.summarize("imported", progress)
            }
            Command::Discard { selection, yes } => self.discard(&selection, yes).await,
        }
    }

    async fn select(&self, selection: &Selection) -> Result<Failures, Failed> {
        let queue = &selection.queue;
        let failures = match &self.management {
            Some(_) => {
                self.unless_interrupted(self.doctor()?.failures(&self.broker, queue)).await?
            }
            None => Failures::of(&self.broker, queue),
        };
        Ok(failures
            .filter(selection.filter())
            .limit(selection.limit.unwrap_or(u64::MAX))
            .risk_delivery_limit(selection.risk_delivery_limit))
    }

    fn doctor(&self) -> Result<Doctor, Error> {
        Doctor::new(&self.settings, self.management.as_deref())
    }

    async fn examine(&self, queue: &str) -> Result<Exit, Failed> {
        let diagnosis =
            self.unless_interrupted(self.doctor()?.examine(&self.broker, queue)).await?;
        print_diagnosis(&diagnosis, self.json)?;
        Ok(if diagnosis.ok { Exit::Done } else { Exit::AtRisk })
    }

    async fn unless_interrupted<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Failed> {
        tokio::select! {
            result = work => Ok(result?),
            () = self.broker.shutdown().draining() => {
                Err(Failed(Exit::Interrupted, "interrupted".to_owned()))
            }
        }
    }

    async fn count(&self, selection: &Selection) -> Result<Progress, Failed> {
        Ok(with_bar(self.select(selection).await?).for_each(|_| Ok(())).await?)
    }

    async fn status(&self, queue: &str) -> Result<Exit, Failed> {
        let queues =
            Failures::of(&self.broker, queue).status(&self.settings.retry_policy()).await?;
        if self.json {
            let row = |(queue, status): &(String, Option<tower_rabbitmq::QueueStatus>)| json!({"queue": queue, "exists": status.is_some(), "messages": status.map(|it| it.messages), "consumers": status.map(|it| it.consumers)});
            print_json(&queues.iter().map(row).collect())?;
        } else {
            let rows = queues.iter().map(|(queue, status)| match status {
                Some(status) => {
                    [queue.clone(), status.messages.to_string(), status.consumers.to_string()]
                }
                None => [queue.clone(), "missing".to_owned(), String::new()],
            });
            print_table(["QUEUE", "MESSAGES", "CONSUMERS"], rows)?;
        }
        Ok(if queues[0].1.is_some() { Exit::Done } else { Exit::NoSuchQueue })
    }

    async fn failures(&self, selection: &Selection) -> Result<Exit, Failed> {
        let mut groups = Groups::default();
        let add = |failure: &Failure| {
            groups.add(failure);
            Ok(())
        };
        let progress = with_bar(self.select(selection).await?).for_each(add).await?;
        groups.print(self.json)?;
        // No failures is good news, not an error.
        Ok(if progress.interrupted { Exit::Interrupted } else { Exit::Done })
    }

    fn show(&self, failure: &Failure) -> io::Result<()> {
        let (message, envelope) = (failure.message(), failure.message().envelope());
        let body = String::from_utf8_lossy(message.body());
        if self.json {
            return print_json(&json!({
                "state": failure.state(), "id": envelope.id(), "type": failure.message_type(), "reason": failure.reason(),
                "attempt": envelope.attempt(), "age_seconds": failure.age().map(|age| age.as_secs()),
                "properties": message.properties(), "body": body, "body_bytes": message.body().len(),
            }));
        }
        let about = format!(
            "{:?}, at attempt {}, {} old",
            failure.state(),
            envelope.attempt(),
            age(failure.age())
        )
        .to_lowercase();
        let fields = [
            ("id", envelope.id().to_owned()),
            ("type", failure.message_type().to_owned()),
            ("state", about),
            ("reason", failure.reason()),
        ];
        let headers = message.headers().map(|(name, value)| {
            (
                "header",
                format!(
                    "{name} = {}",
                    value.as_str().map_or_else(|| json!(value).to_string(), str::to_owned)
                ),
            )
        });
        let mut output = io::stdout().lock();
        for (label, text) in fields.into_iter().chain(headers).chain([("body", body.into_owned())])
        {
            writeln!(output, "{label:>6}  {}", printable(&text, 1000))?;
        }
        writeln!(output)
    }

    async fn discard(&self, selection: &Selection, yes: bool) -> Result<Exit, Failed> {
        let mut failures = self.select(selection).await?;
        if !yes {
            let found = self.count(selection).await?;
            if found.matched == 0 || found.interrupted {
                return self.summarize("would discard", found);
            }
            eprint!(
                "Discard {} failed messages of {:?} for good? [y/N] ",
                found.matched, selection.queue
            );
            let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next());
            let answer = tokio::select! {
                answer = answer => answer.map_err(io::Error::from)?.transpose()?.unwrap_or_default(),
                () = self.broker.shutdown().draining() => return Ok(Exit::Interrupted),
            };
            if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
                return Err(Failed(
                    Exit::Refused,
                    "nothing was discarded; --yes skips the question".to_owned(),
                ));
            }
            // More may have failed while the question stood.
            failures = failures.limit(found.matched);
        }
        let progress = with_bar(failures).discard().await?;
        self.summarize("discarded", progress)
    }

    fn summarize(&self, action: &str, progress: Progress) -> Result<Exit, Failed> {
        let Progress { matched, total, interrupted, .. } = progress;
        if self.json {
            print_json(
                &json!({"action": action, "matched": matched, "total": total, "interrupted": interrupted}),
            )?;
        } else {
            writeln!(
                io::stdout(),
                "{action} {matched} of {total}{}",
                if interrupted { ", then interrupted" } else { "" }
            )?;
        }
        Ok(conclude(progress))
    }
}

fn conclude(progress: Progress) -> Exit {
    match progress {
        Progress { interrupted: true, .. } => Exit::Interrupted,
        Progress { matched: 0, .. } => Exit::NothingMatched,
        _ => Exit::Done,
    }
}

/// The bar shows only on a terminal, and goes when the value is dropped.
fn with_bar(failures: Failures) -> Failures {
    let bar = ProgressBar::new(0).with_finish(ProgressFinish::AndClear);
    failures.on_progress(move |progress| {
        bar.set_length(progress.total);
        bar.set_position(progress.seen);
    })
}

fn about(path: &Path) -> impl Fn(io::Error) -> Failed {
    move |error| Failed(Exit::Failure, format!("{}: {error}", path.display()))
}
