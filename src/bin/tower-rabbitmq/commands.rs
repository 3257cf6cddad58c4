use std::{
    collections::HashSet,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, BufReader, BufWriter, Seek, Write},
    path::Path,
};

use indicatif::{ProgressBar, ProgressFinish};
use serde_json::json;
use tower_rabbitmq::{
    __doctor::Doctor,
    Broker, Error, Settings,
    replay::{Failure, Failures, Progress},
    topology::SideNames,
};

use crate::{
    Exit, Failed,
    args::{Command, Workers},
    diagnosis::print_diagnosis,
    groups::Groups,
    peek::print_failure,
    selection::Selection,
    terminal::{SafeJson, note, print_json, print_table},
};

/// In place of a file, standard input or output.
const STANDARD_STREAM: &str = "-";

pub(crate) struct Session {
    pub(crate) broker: Broker,
    pub(crate) settings: Settings,
    pub(crate) management: Option<String>,
    /// Whether the broker was named by a flag, and its management API was not.
    pub(crate) is_management_inherited: bool,
    pub(crate) json: bool,
}

impl Session {
    pub(crate) async fn run(&self, command: Command) -> Result<Exit, Failed> {
        // A program reads the same from the summary.
        if command.changes_queues() && !self.json {
            let (host, virtual_host) = self.place()?;
            note(&format!("using the virtual host {virtual_host:?} on {host}"));
        }
        match command {
            Command::Status { queue, holders, rung_prefix } => {
                let names = rung_prefix.into_iter().fold(holders.names(), SideNames::rung_prefix);
                self.status(&queue, names).await
            }
            Command::Doctor { queue, workers } => self.examine(&queue, &workers).await,
            Command::Failures(selection) => self.failures(&selection).await,
            Command::Peek(selection) => {
                let failures = self.select(&selection).await?.assume_queue(true);
                let failures = failures.limit(selection.limit.unwrap_or(10));
                let result = failures.for_each(|failure| print_failure(failure, self.json)).await;
                Ok(conclude(self.review(&selection, result).await?))
            }
            Command::Replay { selection, dry_run: true, .. } => {
                let result = with_bar(self.select(&selection).await?).dry_run().await;
                self.summarize("would replay", self.review(&selection, result).await?)
            }
            Command::Replay { selection, rate, .. } => {
                let failures =
                    rate.into_iter().fold(self.select(&selection).await?, Failures::rate);
                let result = with_bar(failures).replay().await;
                self.summarize("replayed", self.review(&selection, result).await?)
            }
            Command::Export { selection, output } => {
                let path = output.filter(|path| path != Path::new(STANDARD_STREAM));
                self.export(&selection, path.as_deref()).await
            }
            Command::Import { queue, file, holders } => {
                let opening =
                    tokio::task::spawn_blocking(move || open_seekable(&file).map_err(about(&file)));
                let input = self.unless_interrupted(opening).await??;
                let failures = holders.failures(&self.broker, Some(&queue));
                let progress = with_bar(failures).import(BufReader::new(input)).await?;
                self.summarize("imported", progress)
            }
            Command::Discard { selection, yes } => self.discard(&selection, yes).await,
        }
    }

    pub(crate) fn doctor(&self) -> Result<Doctor, Failed> {
        let doctor = Doctor::new(&self.settings, self.management.as_deref())?;
        if self.is_management_inherited && doctor.manages_another_host() {
            let why = "RABBITMQ_MANAGEMENT_URL names another host than --url does; pass --management too, or --management '' for none";
            return Err(Failed(Exit::BadInput, why.to_owned()));
        }
        Ok(doctor)
    }

    /// The broker's hosts, and the virtual host.
    fn place(&self) -> Result<(String, String), Error> {
        let doctor = Doctor::new(&self.settings, None)?;
        Ok((doctor.hosts().join(", "), doctor.virtual_host().to_owned()))
    }

    async fn examine(&self, queue: &str, workers: &Workers) -> Result<Exit, Failed> {
        let doctor = self.doctor()?;
        let examining =
            doctor.examine(&self.broker, queue, workers.names(), workers.reject_failures);
        let diagnosis = self.unless_interrupted(examining).await?;
        print_diagnosis(&diagnosis, self.json)?;
        Ok(if diagnosis.ok { Exit::Done } else { Exit::AtRisk })
    }

    pub(crate) async fn unless_interrupted<T, E: Into<Failed>>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failed> {
        tokio::select! {
            result = work => result.map_err(Into::into),
            () = self.broker.shutdown().draining() => {
                Err(Failed(Exit::Interrupted, "interrupted".to_owned()))
            }
        }
    }

    async fn status(&self, queue: &str, names: SideNames) -> Result<Exit, Failed> {
        let failures = Failures::of(&self.broker, queue).side_names(names);
        let queues = failures.status(&self.settings.retry_policy()).await?;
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
        let result = with_bar(self.select(selection).await?.assume_queue(true)).for_each(add).await;
        let progress = self.review(selection, result).await?;
        groups.print(self.json)?;
        // No failures is good news, not an error.
        Ok(if progress.interrupted { Exit::Interrupted } else { Exit::Done })
    }

    async fn export(&self, selection: &Selection, path: Option<&Path>) -> Result<Exit, Failed> {
        let failures = self.select(selection).await?;
        let Some(path) = path else {
            let result = failures.export(SafeJson::new(BufWriter::new(io::stdout()))).await;
            return Ok(conclude(self.review(selection, result).await?));
        };
        let file = create_private(path).map_err(about(path))?;
        let result = with_bar(failures).export(SafeJson::new(BufWriter::new(&file))).await;
        // The next command may well be `discard`.
        file.sync_all().map_err(about(path))?;
        self.summarize("exported", self.review(selection, result).await?)
    }

    async fn discard(&self, selection: &Selection, yes: bool) -> Result<Exit, Failed> {
        let failures = self.select(selection).await?;
        if yes {
            let result = with_bar(failures).discard().await;
            return self.summarize("discarded", self.review(selection, result).await?);
        }
        let mut counted = HashSet::new();
        let count = |failure: &Failure| {
            counted.insert(fingerprint(failure));
            Ok(())
        };
        let result = with_bar(failures.clone()).for_each(count).await;
        let found = self.review(selection, result).await?;
        if found.matched == 0 || found.interrupted {
            return self.summarize("would discard", found);
        }

        let whose = match &selection.queue {
            Some(queue) => format!("of {queue:?}"),
            None => format!("in {:?}", failures.queues()),
        };
        eprint!("Discard {} failed messages {whose} for good? [y/N] ", found.matched);
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next());
        let answer = self.unless_interrupted(answer).await?.transpose()?.unwrap_or_default();
        if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
            let why = "nothing was discarded; --yes skips the question";
            return Err(Failed(Exit::Refused, why.to_owned()));
        }

        // More may have failed, or grown old enough, while the question stood.
        let filter = selection.filter().matching(move |it| counted.contains(&fingerprint(it)));
        let progress = with_bar(failures.filter(filter).limit(found.matched)).discard().await?;
        self.summarize("discarded", progress)
    }

    fn summarize(&self, action: &str, progress: Progress) -> Result<Exit, Failed> {
        let Progress { matched, total, interrupted, .. } = progress;
        if self.json {
            let (host, virtual_host) = self.place()?;
            print_json(&json!({
                "action": action, "matched": matched, "total": total, "interrupted": interrupted,
                "host": host, "virtual_host": virtual_host,
            }))?;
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

fn fingerprint(failure: &Failure) -> u64 {
    let mut hasher = DefaultHasher::new();
    (failure.state(), failure.id()).hash(&mut hasher);
    hasher.finish()
}

/// An export holds bodies, so only its owner may read it.
fn create_private(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create_new(true).open(path)
}

/// An import reads its input twice, so a pipe is first copied to a file that has no name.
fn open_seekable(path: &Path) -> io::Result<File> {
    let mut pipe: Box<dyn io::Read> = match path {
        _ if path == Path::new(STANDARD_STREAM) => Box::new(io::stdin()),
        _ if path.is_file() => return File::open(path),
        _ => Box::new(File::open(path)?),
    };
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut pipe, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}

fn about(path: &Path) -> impl Fn(io::Error) -> Failed {
    move |error| Failed(Exit::Failure, format!("{}: {error}", path.display()))
}
