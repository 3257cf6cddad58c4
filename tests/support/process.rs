//! The examples, as processes.

use std::{
    path::PathBuf,
    process::{ExitStatus, Stdio},
};

pub use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, BufReader},
    process::{Child, Command},
    sync::watch,
};
use tower_rabbitmq::{Json, Outgoing};

pub fn example(name: &str) -> Command {
    Command::new(built(&format!("examples/{name}")))
}

/// A program of any package in the workspace.
pub fn built(name: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name);
    assert!(
        path.exists(),
        "{path:?} is missing: build it with `cargo build --workspace --bins --examples`"
    );
    path
}

/// `drill`, with `ACEMQ_CONSUMER__` settings.
pub fn drill(url: &str, settings: &[(&str, &str)], args: &[&str]) -> Process {
    let settings = settings.iter().map(|(name, value)| (format!("ACEMQ_CONSUMER__{name}"), value));
    Process::spawn(example("drill").env("ACEMQ_URL", url).envs(settings).args(args))
}

pub fn order(queue: &str, body: Value) -> Outgoing {
    Outgoing::to_queue(queue, Json(body))
}

/// Every line of a stream, and whether it has ended.
#[derive(Clone)]
pub struct Lines(watch::Receiver<Vec<String>>);

impl Lines {
    fn read(stream: impl AsyncRead + Unpin + Send + 'static) -> Self {
        let (sender, lines) = watch::channel(Vec::new());
        tokio::spawn(async move {
            let mut stream = BufReader::new(stream).lines();
            while let Ok(Some(line)) = stream.next_line().await {
                sender.send_modify(|lines| lines.push(line));
            }
        });
        Self(lines)
    }

    pub fn all(&self) -> Vec<String> {
        self.0.borrow().clone()
    }

    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn text(&self) -> String {
        self.0.borrow().join("\n")
    }

    /// Waits for the `count`th line that contains `part`; `None` if the stream ends first.
    pub async fn nth(&self, count: usize, part: &str) -> Option<String> {
        let (mut lines, mut read, mut found) = (self.0.clone(), 0, 0);
        loop {
            for line in &lines.borrow_and_update()[read..] {
                (read, found) = (read + 1, found + usize::from(line.contains(part)));
                if found == count {
                    return Some(line.clone());
                }
            }
            lines.changed().await.ok()?;
        }
    }

    async fn ended(&mut self) {
        while self.0.changed().await.is_ok() {}
    }
}

pub struct Process {
    child: Child,
    pub out: Lines,
    pub err: Lines,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::with_input(command, Stdio::null())
    }

    pub fn with_input(command: &mut Command, input: impl Into<Stdio>) -> Self {
        let mut child = command
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let (out, err) =
            (Lines::read(child.stdout.take().unwrap()), Lines::read(child.stderr.take().unwrap()));
        Self { child, out, err }
    }

    pub async fn wait_for(&self, count: usize, part: &str) -> String {
        self.out
            .nth(count, part)
            .await
            .unwrap_or_else(|| panic!("ended before {count} of {part}:\n{}", self.err.text()))
    }

    pub async fn ready(self) -> Self {
        self.wait_for(1, r#""ready""#).await;
        self
    }

    pub fn signal(&self, signal: Signal) {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.child.id().unwrap() as i32), signal)
            .unwrap();
    }

    pub async fn exit(&mut self) -> ExitStatus {
        let status = self.child.wait().await.unwrap();
        tokio::join!(self.out.ended(), self.err.ended());
        status
    }

    pub async fn terminate(&mut self) {
        self.signal(Signal::SIGTERM);
        assert!(self.exit().await.success(), "{}", self.err.text());
    }

    pub async fn kill(&mut self) {
        self.signal(Signal::SIGKILL);
        self.exit().await;
    }

    /// `drill`'s last event.
    pub fn report(&self) -> Value {
        serde_json::from_str(self.out.all().last().unwrap()).unwrap()
    }
}

pub fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

/// The address of an example that serves HTTP, once a load balancer would send it requests.
pub async fn address_when_ready(service: &Process) -> String {
    let base = service.wait_for(1, "listening on ").await.replace("listening on ", "http://");
    let status = async || http().get(format!("{base}/readyz")).send().await.unwrap().status();
    super::eventually("it is ready", async || status().await == 200).await;
    base
}
