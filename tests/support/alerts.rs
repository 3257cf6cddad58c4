//! Scrapes what the library exports, and has Prometheus's own `promtool` evaluate our alert rules on it.

use std::{collections::BTreeMap, process::Command, time::Duration};

use metrics_exporter_prometheus::PrometheusRecorder;
use serde_json::json;

use super::server;

pub const RULES: &str = include_str!("../../docs/monitoring/alerts.yml");
pub const SCRAPE_INTERVAL: Duration = Duration::from_secs(30);

/// The values of each series, one for each scrape.
#[derive(Default)]
pub struct Scrapes {
    series: BTreeMap<String, Vec<String>>,
    count: usize,
}

impl Scrapes {
    /// Prometheus takes each to come one interval after the last.
    pub fn scrape(&mut self, recorder: &PrometheusRecorder) {
        let page = recorder.handle().render();
        let samples =
            page.lines().filter(|line| line.starts_with("acemq") && !line.contains("quantile="));
        for (series, value) in samples.map(|line| line.rsplit_once(' ').unwrap()) {
            let values = self.series.entry(series.to_owned()).or_default();
            values.resize(self.count, "_".to_owned());
            values.push(value.to_owned());
        }
        self.count += 1;
    }

    /// These alerts have fired at some time, and no other has.
    #[track_caller]
    pub fn assert_fired(&self, alerts: &[&str]) {
        let input =
            |(series, values): (_, &Vec<_>)| json!({"series": series, "values": values.join(" ")});
        let sample = |name| json!({"labels": format!("{{alertname=\"{name}\"}}"), "value": 1});
        let interval = format!("{SCRAPE_INTERVAL:?}");
        let test = json!({
            "interval": interval,
            "input_series": self.series.iter().map(input).collect::<Vec<_>>(),
            "promql_expr_test": [{
                "expr": r#"max by (alertname) (max_over_time(ALERTS{alertstate="firing"}[1d]))"#,
                "eval_time": format!("{:?}", SCRAPE_INTERVAL * (self.count as u32 - 1)),
                "exp_samples": alerts.iter().map(sample).collect::<Vec<_>>(),
            }],
        });
        let file =
            json!({"rule_files": ["alerts.yml"], "evaluation_interval": interval, "tests": [test]});

        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("alerts.yml"), RULES).unwrap();
        std::fs::write(folder.path().join("test.yml"), file.to_string()).unwrap();
        let mut promtool = Command::new(server("TEST_PROMTOOL"));
        let output =
            promtool.args(["test", "rules", "test.yml"]).current_dir(&folder).output().unwrap();
        let said = [output.stdout, output.stderr].concat();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&said));
    }
}
