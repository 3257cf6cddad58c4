//! Runs `tower-rabbitmq doctor`, and reads what it found. The tests that need this include it by its path.
#![allow(dead_code, unreachable_pub)]

use serde::Deserialize;
use tokio::process::Command;

use crate::support::{
    PASSWORD, World,
    process::{Process, built},
};

#[derive(Debug, Deserialize)]
pub struct Diagnosis {
    pub ok: bool,
    pub findings: Vec<Finding>,
    pub not_checked: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Finding {
    pub id: String,
    pub severity: String,
    pub queue: String,
    pub problem: String,
    pub remedy: String,
    pub commands: Vec<String>,
    #[serde(default)]
    pub api_commands: Vec<String>,
}

impl Diagnosis {
    /// Runs a `doctor` command, and holds its exit code to its findings.
    pub async fn of(command: &mut Command) -> Self {
        let mut process = Process::spawn(command.arg("--json"));
        let code = process.exit().await.code();
        let output = process.out.text() + &process.err.text();
        assert!(!output.contains(PASSWORD), "{output}");
        let this: Self = serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}"));
        assert_eq!(this.ok, this.findings.iter().all(|it| it.severity == "advice"));
        assert_eq!(code, Some(if this.ok { 0 } else { 6 }), "{output}");
        this
    }

    /// Each finding as `severity id queue`, but for the advice that every classic queue gets.
    pub fn summary(&self) -> Vec<String> {
        let findings = self.findings.iter().filter(|it| it.id != "unreplicated");
        findings.map(|it| format!("{} {} {}", it.severity, it.id, it.queue)).collect()
    }
}

impl World {
    /// The command, with this world's login and no management API.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(built("tower-rabbitmq"));
        command
            .env("ACEMQ_URL", &self.url)
            .env_remove("RABBITMQ_MANAGEMENT_URL")
            .env_remove("DATABASE_URL")
            .args(args);
        command
    }

    pub async fn diagnose(&self, queue: &str) -> Diagnosis {
        let management = self.administrator_url();
        Diagnosis::of(&mut self.command(&["doctor", queue, "--management", &management])).await
    }

    pub async fn diagnose_by_amqp(&self, queue: &str) -> Diagnosis {
        Diagnosis::of(&mut self.command(&["doctor", queue])).await
    }
}
