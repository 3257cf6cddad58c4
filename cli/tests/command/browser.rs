//! Chromium, through WebDriver.

use serde_json::{Value, json};
use tokio::process::Command;

use crate::support::{
    eventually,
    process::{Process, http},
    server,
};

pub(crate) struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    /// Runs `test`, and closes the browser even if that panics.
    pub(crate) async fn run(test: impl AsyncFnOnce(&Self)) {
        let driver = Process::spawn(Command::new(server("TEST_CHROMEDRIVER")).arg("--port=0"));
        let started = driver.out.nth(1, "started successfully").await.unwrap();
        let url = format!(
            "http://127.0.0.1:{}/session",
            started.trim_end_matches('.').rsplit(' ').next().unwrap()
        );
        // The sandbox does not run as root. Nothing but the console is to be reached.
        let args = [
            "--headless",
            "--no-sandbox",
            "--disable-dev-shm-usage",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        let made = post(
            &url,
            json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": args}}}}),
        )
        .await;
        let browser = Self {
            session: format!(
                "{url}/{}",
                made["sessionId"].as_str().unwrap_or_else(|| panic!("{made}"))
            ),
            _driver: driver,
        };
        let result =
            futures_util::FutureExt::catch_unwind(std::panic::AssertUnwindSafe(test(&browser)))
                .await;
        http().delete(&browser.session).send().await.unwrap();
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }

    async fn call(&self, path: &str, body: Value) -> Value {
        post(&format!("{}/{path}", self.session), body).await
    }

    pub(crate) async fn open(&self, url: &str) {
        assert_eq!(self.call("url", json!({"url": url})).await, Value::Null);
    }

    /// WebDriver's scripts run whatever the page's policy says.
    pub(crate) async fn evaluate(&self, expression: &str) -> Value {
        self.call("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    /// Waits for a page that has all of `parts`, whatever the space between their words.
    pub(crate) async fn sees(&self, parts: &[&str]) {
        let has_all = async || {
            let text = self.evaluate("document.body.innerText").await;
            let text =
                text.as_str().unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ");
            parts.iter().all(|part| text.contains(part))
        };
        eventually(&format!("the page has {parts:?}"), has_all).await;
    }

    /// Clicks the first link, button or summary that is shown and has these words. A page may load again meanwhile.
    pub(crate) async fn click(&self, words: &str) {
        let path = format!(
            "//*[self::a or self::summary or self::button[not(ancestor::details[not(@open)])]][contains(., {words:?})]"
        );
        eventually(&format!("{words:?} can be clicked"), async || {
            self.act_on(&path, "click", json!({})).await
        })
        .await;
    }

    pub(crate) async fn click_the_first_row(&self) {
        assert!(self.act_on("//tbody//a", "click", json!({})).await);
    }

    /// Replaces what a field has, and presses Enter.
    pub(crate) async fn enter(&self, name: &str, text: &str) {
        let path = format!("//input[@name={name:?}]");
        assert!(
            self.act_on(&path, "clear", json!({})).await
                && self.act_on(&path, "value", json!({"text": format!("{text}\u{e007}")})).await
        );
    }

    pub(crate) async fn choose(&self, value: &str) {
        assert!(self.act_on(&format!("//option[@value={value:?}]"), "click", json!({})).await);
    }

    async fn act_on(&self, path: &str, action: &str, body: Value) -> bool {
        let found = self.call("element", json!({"using": "xpath", "value": path})).await;
        let Some(id) = found["element-6066-11e4-a52e-4f735466cecf"].as_str() else { return false };
        self.call(&format!("element/{id}/{action}"), body).await.is_null()
    }

    pub(crate) async fn use_a_phone(&self) {
        let metrics = json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": true});
        self.call(
            "goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": metrics}),
        )
        .await;
    }
}

async fn post(url: &str, body: Value) -> Value {
    http().post(url).json(&body).send().await.unwrap().json::<Value>().await.unwrap()["value"]
        .take()
}
