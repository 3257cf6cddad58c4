//! A RabbitMQ node of the test's own, for faults that would disturb other tests.

use std::{
    net::TcpListener,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::atomic::{AtomicU16, Ordering},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::net::TcpStream;

use super::{World, eventually, server};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/rabbitmq-node");

/// Below the range of outgoing connections, so that a port stays free while its node restarts.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let first = 20_000 + (std::process::id() % 100) as u16 * 100;
    let mut candidates = std::iter::repeat_with(|| first + NEXT.fetch_add(1, Ordering::Relaxed));
    candidates.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

pub struct Node {
    pub name: String,
    dir: PathBuf,
    ports: [u16; 3],
    process: Option<Child>,
}

impl Node {
    /// Nodes under one `home` share a cookie.
    pub fn new(home: &Path, configuration: &str) -> Self {
        server("ERL_EPMD_PORT");
        let ports = [free_port(), free_port(), free_port()];
        let dir = home.join(format!("node{}", ports[0]));
        std::fs::create_dir_all(&dir).unwrap();
        let node = Self { name: format!("node{}@localhost", ports[0]), dir, ports, process: None };
        std::fs::write(node.dir.join("extra.conf"), configuration).unwrap();
        // A quorum rung whose target was away offers the message again after this long: 3 minutes by default.
        let advanced = "[{rabbit, [{dead_letter_worker_publisher_confirm_timeout, 5000}]}].";
        std::fs::write(node.dir.join("advanced.config"), advanced).unwrap();
        node
    }

    pub fn with_shovel(self) -> Self {
        std::fs::write(self.dir.join("plugins"), "[rabbitmq_management, rabbitmq_shovel].")
            .unwrap();
        self
    }

    /// Also takes tokens for the audience `rabbitmq` that are signed with this HS256 key.
    pub fn with_oauth2(self, base64url_key: &str) -> Self {
        let plugins = "[rabbitmq_management, rabbitmq_auth_backend_oauth2].";
        std::fs::write(self.dir.join("plugins"), plugins).unwrap();
        // A channel remembers what it was allowed until its next tick: a minute by default.
        let advanced = format!(
            r#"[{{rabbit, [
                {{auth_backends, [rabbit_auth_backend_internal, rabbit_auth_backend_oauth2]}},
                {{channel_tick_interval, 200}}]}},
              {{rabbitmq_auth_backend_oauth2, [
                {{resource_server_id, <<"rabbitmq">>}},
                {{key_config, [{{signing_keys, #{{<<"test">> => {{map,
                  #{{<<"kty">> => <<"oct">>, <<"alg">> => <<"HS256">>, <<"k">> => <<"{base64url_key}">>}}}}}}}}]}}]}}]."#
        );
        std::fs::write(self.dir.join("advanced.config"), advanced).unwrap();
        self
    }

    pub async fn start(&mut self) {
        let ports = self.ports.map(|port| port.to_string());
        let process = self
            .process
            .insert(Command::new(SCRIPT).arg("run").arg(&self.dir).args(ports).spawn().unwrap());
        for port in &self.ports[..2] {
            eventually("the node listens", async || {
                assert!(
                    process.try_wait().unwrap().is_none(),
                    "{}",
                    std::fs::read_to_string(self.dir.join("out")).unwrap()
                );
                TcpStream::connect(("127.0.0.1", *port)).await.is_ok()
            })
            .await;
        }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.ports[0])
    }

    pub async fn world(&self) -> World {
        World::on_node(&self.address(), &format!("http://127.0.0.1:{}", self.ports[1])).await
    }

    pub async fn ctl(&self, args: &[&str]) -> String {
        let output = tokio::process::Command::new(SCRIPT)
            .arg("ctl")
            .arg(&self.dir)
            .args(args)
            .output()
            .await
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs shell commands in which `rabbitmqctl` is this node's.
    pub async fn shell(&self, commands: &str) {
        let script =
            format!("rabbitmqctl() {{ \"$SCRIPT\" ctl \"$NODE_DIR\" \"$@\"; }}\n{commands}");
        let mut shell = tokio::process::Command::new("sh");
        shell.args(["-ec", &script]).env("SCRIPT", SCRIPT).env("NODE_DIR", &self.dir);
        let output = shell.kill_on_drop(true).output().await.unwrap();
        assert!(output.status.success(), "{commands}\n{output:?}");
    }

    pub async fn set_memory_alarm(&self, on: bool) {
        self.ctl(&["set_vm_memory_high_watermark", if on { "0.0000001" } else { "0.6" }]).await;
    }

    pub fn stop(&mut self) {
        tokio::task::block_in_place(|| self.end(Signal::SIGTERM));
    }

    pub async fn restart(&mut self) {
        self.stop();
        self.start().await;
    }

    pub fn kill(&mut self) {
        self.end(Signal::SIGKILL);
    }

    fn end(&mut self, signal: Signal) {
        let Some(mut script) = self.process.take() else { return };
        let pid = std::fs::read_to_string(self.dir.join("pid"))
            .ok()
            .and_then(|pid| pid.trim().parse().ok());
        match pid {
            Some(pid) => drop(kill(Pid::from_raw(pid), signal)),
            None => drop(kill(Pid::from_raw(script.id() as i32), Signal::SIGTERM)),
        }
        script.wait().unwrap();
        let _ = std::fs::remove_file(self.dir.join("pid"));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}
