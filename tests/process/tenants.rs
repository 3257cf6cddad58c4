use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::support::{process::*, *};

on_rabbitmq!(tenants_are_steered_under_load_and_each_job_runs_once);

const TENANTS: [&str; 3] = ["acme", "globex", "initech"];

struct Service {
    process: Process,
    base: String,
    client: reqwest::Client,
}

impl Service {
    async fn start(world: &World) -> Self {
        let process =
            Process::spawn(example("tenants").env("ACEMQ_URL", &world.url).arg("127.0.0.1:0"));
        let base = process.wait_for(1, "listening on ").await.replace("listening on ", "http://");
        let service = Self { process, base, client: http() };
        for tenant in TENANTS {
            assert_eq!(service.call(Method::PUT, tenant, Value::Null).await, Some(200));
        }
        service
    }

    /// `None` once the server has gone.
    async fn call(&self, method: Method, path: &str, body: Value) -> Option<u16> {
        let request = self.client.request(method, format!("{}/tenants/{path}", self.base));
        Some(request.json(&body).send().await.ok()?.status().as_u16())
    }

    async fn get(&self, path: &str) -> Value {
        let response = self.client.get(format!("{}/{path}", self.base)).send().await.unwrap();
        response.error_for_status().unwrap().json().await.unwrap_or_default()
    }

    fn done(&self) -> Vec<u64> {
        let lines = self.process.out.all().into_iter();
        lines
            .filter_map(|line| line.strip_prefix("done ")?.split(' ').nth(1)?.parse().ok())
            .collect()
    }

    async fn let_work_pass(&self) {
        self.process.wait_for(self.done().len() + 30, "done ").await;
    }
}

async fn tenants_are_steered_under_load_and_each_job_runs_once(world: &World) {
    let mut first = Service::start(world).await;
    let next_job = AtomicU64::new(0);
    let post_jobs = async |tenant: &str| {
        let mut accepted = Vec::new();
        loop {
            let job = next_job.fetch_add(1, Relaxed);
            match first.call(Method::POST, &format!("{tenant}/jobs"), json!(job)).await {
                Some(status) => assert_eq!(status, 202),
                None => return accepted,
            }
            accepted.push(job);
        }
    };
    let steer = async {
        let call = async |method, path, body| first.call(method, path, body).await.unwrap();
        assert_eq!(call(Method::PUT, "acme", Value::Null).await, 409);
        assert_eq!(call(Method::PUT, "acme.dlq", Value::Null).await, 400);
        assert_eq!(call(Method::POST, "nobody/pause", Value::Null).await, 404);
        for round in 0..size(4, 30) {
            let prefetch = [2, 40][round % 2];
            first.let_work_pass().await;
            assert_eq!(call(Method::POST, "acme/pause", Value::Null).await, 200);
            assert_eq!(call(Method::PUT, "globex/prefetch", json!(prefetch)).await, 200);
            assert_eq!(call(Method::DELETE, "initech", Value::Null).await, 200);
            first.let_work_pass().await;

            let list = first.get("tenants").await;
            assert_eq!(list["jobs.acme"]["state"], "paused");
            assert_eq!(list["jobs.globex"]["prefetch"], prefetch);
            assert_eq!(list["jobs.initech"], Value::Null);
            first.get("readyz").await;
            assert_eq!(call(Method::PUT, "initech", Value::Null).await, 200);
            assert_eq!(call(Method::POST, "acme/resume", Value::Null).await, 200);
        }
        first.let_work_pass().await;
        assert_eq!(call(Method::POST, "acme/pause", Value::Null).await, 200);
        first.process.signal(Signal::SIGTERM);
    };
    let clients = TENANTS.into_iter().cycle().take(9).map(&post_jobs);
    let (accepted, ()) = tokio::join!(join_all(clients), steer);
    assert!(first.process.exit().await.success(), "{}", first.process.err.text());
    let mut accepted = accepted.concat();
    accepted.sort_unstable();

    let mut second = Service::start(world).await;
    let done = |second: &Service| [first.done(), second.done()].concat();
    eventually("all are done", async || done(&second).len() >= accepted.len()).await;
    second.process.terminate().await;
    let mut done = done(&second);
    done.sort_unstable();
    assert_eq!(done, accepted);
    for tenant in TENANTS {
        assert_eq!(world.resting_depth(&format!("jobs.{tenant}")).await, 0);
    }
}
