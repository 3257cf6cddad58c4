use std::{
    collections::HashSet,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, BufReader, BufWriter, Seek, Write},
    path::Path,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish};
use serde_json::json;
use tokio::sync::watch;
use tower_rabbitmq::{
    Shutdown,
    replay::{Failure, Failures, Progress},
    topology::SideNames,
};

use crate::{
    args::{Command, Holders, Workers},
    diagnosis::print_diagnosis,
    failed::{Exit, Failed},
    groups::{Groups, print_groups},
    peek::print_failure,
    selection::Selection,
    session::Session,
    terminal::{SafeJson, confirm, note, print_json},
};

/// In place of a file, standard input or output.
const STANDARD_STREAM: &str = "-";

impl Session {
    pub(crate) async fn run(&self, command: Command, json: bool) -> Result<Exit, Failed> {
        // A program reads the same from the summary.
        if command.changes_queues() && !json {
            let (host, virtual_host) = self.site.place()?;
            note(&format!("using the virtual host {virtual_host:?} on {host}"));
        }
        if matches!(command, Command::Peek(_) | Command::Export { output: None, .. }) {
            tokio::spawn(exit_if_it_hangs_after(self.broker.shutdown().clone()));
        }
        match command {
            Command::Status { queue: Some(queue), holders, rung_prefix } => {
                let names = rung_prefix.into_iter().fold(holders.names(), SideNames::rung_prefix);
                self.unless_interrupted(self.status(&queue, names, json)).await
            }
            Command::Status { holders, rung_prefix: None, .. } if holders == Holders::default() => {
                self.unless_interrupted(self.status_of_all(json)).await
            }
            Command::Doctor { queue: Some(queue), workers } => {
                self.examine(&queue, &workers, json).await
            }
            Command::Doctor { workers, .. } if workers == Workers::default() => {
                self.unless_interrupted(self.examine_all(json)).await
            }
            Command::Status { .. } | Command::Doctor { .. } => {
                Err(Failed::bad_input("these flags describe one queue, so name its QUEUE"))
            }
            Command::Failures(selection) if selection.names_a_queue() => {
                self.failures(&selection, json).await
            }
            Command::Failures(selection) => self.failures_of_all(&selection, json).await,
            Command::Peek(selection) => {
                let failures = self.select(&selection).await?.assume_queue(true);
                let failures = failures.limit(selection.limit.unwrap_or(10));
                let result = failures.for_each(|failure| print_failure(failure, json)).await;
                let progress = self.review(&selection, result).await?;
                if progress.matched == 0 && progress.seen > 0 {
                    (self.note)(&format!("none of {} failed messages matches", progress.seen));
                }
                Ok(conclude(progress))
            }
            Command::Replay { mut selection, rate, dry_run } => {
                let failures = self.prepare_a_replay(&mut selection).await?;
                let failures = rate.into_iter().fold(failures, Failures::rate);
                let (action, result) = match dry_run {
                    true => ("would replay", with_bar(failures).dry_run().await),
                    false => ("replayed", replay(failures).await),
                };
                self.summarize(action, self.review(&selection, result).await?, json)
            }
            Command::Export { selection, output } => {
                let path = output.filter(|path| path != Path::new(STANDARD_STREAM));
                self.export(&selection, path.as_deref(), json).await
            }
            Command::Import { queue, file, holders } => {
                let opening =
                    tokio::task::spawn_blocking(move || open_seekable(&file).map_err(about(&file)));
                let input = self.unless_interrupted(opening).await??;
                let failures = holders.failures(&self.broker, Some(&queue));
                let progress = with_bar(failures).import(BufReader::new(input)).await?;
                self.summarize("imported", progress, json)
            }
            Command::Discard { selection, yes } => self.discard(&selection, yes, json).await,
        }
    }

    async fn examine(&self, queue: &str, workers: &Workers, json: bool) -> Result<Exit, Failed> {
        let examining =
            self.doctor()?.examine(&self.broker, queue, workers.names(), workers.reject_failures);
        let diagnosis = self.unless_interrupted(examining).await?;
        print_diagnosis(&diagnosis, json)?;
        Ok(if diagnosis.ok { Exit::Done } else { Exit::AtRisk })
    }

    async fn failures(&self, selection: &Selection, json: bool) -> Result<Exit, Failed> {
        let (groups, result) = self.group(selection).await?;
        let progress = self.review(selection, result).await?;
        print_groups(&groups.largest_first(), json)?;
        // No failures is good news, not an error.
        Ok(if progress.interrupted { Exit::Interrupted } else { Exit::Done })
    }

    pub(crate) async fn group(
        &self,
        selection: &Selection,
    ) -> Result<(Groups, Result<Progress, tower_rabbitmq::Error>), Failed> {
        let mut groups = Groups::default();
        let add = |failure: &Failure| {
            groups.add(failure);
            Ok(())
        };
        let result = with_bar(self.select(selection).await?.assume_queue(true)).for_each(add).await;
        Ok((groups, result))
    }

    async fn export(
        &self,
        selection: &Selection,
        path: Option<&Path>,
        json: bool,
    ) -> Result<Exit, Failed> {
        let failures = self.select(selection).await?;
        let Some(path) = path else {
            let result = failures.export(SafeJson::new(BufWriter::new(io::stdout()))).await;
            return Ok(conclude(self.review(selection, result).await?));
        };
        let file = create_private(path).map_err(about(path))?;
        let result = with_bar(failures).export(SafeJson::new(BufWriter::new(&file))).await;
        // The next command may well be `discard`.
        file.sync_all().map_err(about(path))?;
        self.summarize("exported", self.review(selection, result).await?, json)
    }

    async fn discard(&self, selection: &Selection, yes: bool, json: bool) -> Result<Exit, Failed> {
        let failures = self.select(selection).await?;
        if yes {
            let result = with_bar(failures).discard().await;
            return self.summarize("discarded", self.review(selection, result).await?, json);
        }
        let mut counted = HashSet::new();
        let count = |failure: &Failure| {
            counted.insert(fingerprint(failure));
            Ok(())
        };
        let result = with_bar(failures.clone()).for_each(count).await;
        let found = self.review(selection, result).await?;
        if found.matched == 0 || found.interrupted {
            return self.summarize("would discard", found, json);
        }

        let whose = match &selection.queue {
            Some(queue) => format!("of {queue:?}"),
            None => format!("in {:?}", failures.queues()),
        };
        self.unless_interrupted(confirm(&format!(
            "Discard {} failed messages {whose} for good?",
            found.matched
        )))
        .await?;

        // More may have failed, or grown old enough, while the question stood.
        let filter = selection.filter().matching(move |it| counted.contains(&fingerprint(it)));
        let progress = with_bar(failures.filter(filter).limit(found.matched)).discard().await?;
        self.summarize("discarded", progress, json)
    }

    fn summarize(&self, action: &str, progress: Progress, json: bool) -> Result<Exit, Failed> {
        let Progress { matched, total, interrupted, .. } = progress;
        if json {
            let (host, virtual_host) = self.site.place()?;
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

fn with_bar(failures: Failures) -> Failures {
    failures.on_progress(bar())
}

/// It shows only on a terminal, and goes when the value is dropped.
fn bar() -> impl Fn(Progress) {
    let bar = ProgressBar::new(0).with_finish(ProgressFinish::AndClear);
    move |progress| {
        bar.set_length(progress.total);
        bar.set_position(progress.seen);
    }
}

async fn replay(failures: Failures) -> Result<Progress, tower_rabbitmq::Error> {
    let (bar, (count, counted)) = (bar(), watch::channel(0));
    let watched = failures.on_progress(move |progress| {
        bar(progress);
        count.send_replace(progress.matched);
    });
    let result = watched.replay().await;
    drop(watched);
    if result.is_err() && *counted.borrow() > 0 {
        note(&format!("replayed at least {} before it failed", *counted.borrow()));
    }
    result
}

/// A write to a pager blocks, and the command could then not look at its shutdown. It holds nothing that an exit would lose.
async fn exit_if_it_hangs_after(shutdown: Shutdown) {
    shutdown.draining().await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    std::process::exit(Exit::Interrupted as i32);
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
