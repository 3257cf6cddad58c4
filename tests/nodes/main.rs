//! Faults of whole nodes, and TLS. Each test starts RabbitMQ nodes of its own.

#[path = "../support/diagnosis.rs"]
mod diagnosis;
#[path = "../support/mod.rs"]
mod support;

mod cluster;
mod deprecated;
mod disk;
mod doctor;
mod exceptions;
mod isolation;
mod keeping;
mod oauth2;
mod single;
mod tls;

/// Nodes are heavy, so these tests take turns.
async fn turn() -> (tokio::sync::MutexGuard<'static, ()>, tempfile::TempDir) {
    static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    (TURN.lock().await, tempfile::tempdir().unwrap())
}
