//! Holds the dashboard and the alert rules to the manual, and that to what the `service` example exports.

use fancy_regex::Regex;
use serde_json::{Value, json};

use crate::support::{
    metric_names::{Page, page_of_the_manual},
    process::*,
};

const DASHBOARD: &str = include_str!("../../docs/monitoring/dashboard.json");
const RULES: &str = include_str!("../../docs/monitoring/alerts.yml");
/// Prometheus adds these to every series that it scrapes.
const TARGET_LABELS: [&str; 2] = ["job", "instance"];
/// The example does not use these parts. Their own tests hold their metrics to the manual.
const OF_OTHER_PARTS: &[&str] = &[
    "acemq_delay",
    "acemq_outbox",
    "acemq_request",
    "acemq_pipeline",
    "acemq_saga",
    "acemq_stream",
];

/// The metrics page of the example, after one order.
async fn scrape() -> String {
    let mut service =
        Process::spawn(example("service").env("ACEMQ_URL", "memory://").arg("127.0.0.1:0"));
    let base = crate::support::process::address_when_ready(&service).await;
    http().post(format!("{base}/orders")).json(&json!({"id": 1})).send().await.unwrap();
    service.wait_for(1, "invoiced").await;
    let page = http().get(format!("{base}/metrics")).send().await.unwrap().text().await.unwrap();
    service.terminate().await;
    page
}

/// The groups of each match.
fn find<'a>(pattern: &str, text: &'a str) -> Vec<Vec<&'a str>> {
    let regex = Regex::new(pattern).unwrap();
    let matches = regex.captures_iter(text).map(Result::unwrap);
    matches
        .map(|it| it.iter().skip(1).map(|it| it.map_or("", |it| it.as_str())).collect())
        .collect()
}

/// The names in `query`, and in the `caption` of its results, that the page does not have.
fn unknown_names(page: &Page<'_>, query: &str, caption: &str) -> Vec<String> {
    let selectors = find(r"(acemq\w*)(?:\{(.*?)\})?", query);
    assert!(!selectors.is_empty(), "{query} names no metric");
    let grouped = find(r"\b(?:by|without|on|ignoring) ?\((.*?)\)|, (\w+)\)$", query).concat();
    let shown = find(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", caption).concat();
    let used = grouped.iter().flat_map(|list| list.split(',')).map(str::trim).chain(shown);
    let used: Vec<_> = used.filter(|label| !label.is_empty()).collect();

    let mut unknown = Vec::new();
    for selector in selectors {
        let Some(labels) = page.labels(selector[0]) else {
            unknown.push(selector[0].to_owned());
            continue;
        };
        let matchers = find(r#"(\w+) ?(?:=|!=|=~|!~) ?"(.*?)""#, selector[1]);
        for label in matchers.iter().map(|matcher| matcher[0]).chain(used.iter().copied()) {
            if !labels.contains_key(label) && !TARGET_LABELS.contains(&label) {
                unknown.push(label.to_owned());
            }
        }
        for matcher in matchers.iter().filter(|matcher| !matcher[1].starts_with('$')) {
            if let Some(listed) = labels.get(matcher[0]).filter(|values| !values.contains("")) {
                let values = matcher[1].split('|');
                unknown.extend(values.filter(|it| !listed.contains(*it)).map(str::to_owned));
            }
        }
    }
    unknown
}

/// Each query, with its caption.
fn queries() -> Vec<(String, String)> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let variables = dashboard["templating"]["list"].as_array().unwrap().iter();
    let variables = variables.filter(|variable| variable["type"] == "query");
    let rules = RULES.split("- alert:").skip(1);
    targets
        .map(|target| (text(&target["expr"]), text(&target["legendFormat"])))
        .chain(variables.map(|variable| (text(&variable["query"]), String::new())))
        .chain(rules.map(|rule| (find("expr: (.*)", rule)[0][0].to_owned(), rule.to_owned())))
        .collect()
}

#[test]
fn the_dashboard_and_the_rules_name_only_what_the_manual_lists() {
    let page = page_of_the_manual();
    let mut checked = 0;
    for (query, caption) in queries() {
        assert_eq!(unknown_names(&Page(&page), &query, &caption), [""; 0], "{query}");
        checked += query.matches("acemq").count();
    }
    let named = DASHBOARD.matches("acemq").count() + RULES.matches("acemq").count();
    assert_eq!(checked, named, "a metric is named where no query was found");
}

#[tokio::test]
async fn the_manual_lists_just_what_is_exported() {
    // The PostgreSQL crate's tests see to the outbox.
    let is_tested_elsewhere = |name: &str| OF_OTHER_PARTS.iter().any(|it| name.starts_with(it));
    Page(&scrape().await).assert_matches_the_manual(|name| !is_tested_elsewhere(name));
}

#[tokio::test]
async fn the_counters_of_failures_are_there_before_the_first() {
    let page = scrape().await;
    for series in [
        r#"messages_dead_lettered_total{queue="orders",outcome="parked"}"#,
        r#"messages_set_aside_failed{queue="orders",target="orders.dlq"}"#,
        r#"messages_set_aside_failed{queue="orders",target="orders.retry.80s"}"#,
        r#"messages_set_aside_failed{queue="orders",target="other"}"#,
        r#"retry_rung_missing{queue="orders",rung="orders.retry.80s"}"#,
        r#"messages_stranded_total{queue="orders"}"#,
        r#"publish_total{exchange="",routing_key="orders",outcome="failed"}"#,
        r#"connection_lost_total{role="consuming"}"#,
    ] {
        assert!(page.contains(&format!("acemq_{series} 0\n")), "no {series} at 0");
    }
}

#[test]
fn a_wrong_name_of_any_kind_is_found() {
    let page = Page(r#"acemq_total{queue="q",outcome="acked"} 1"#);
    for (query, caption) in [
        ("rate(acemq_wrong[5m])", ""),
        (r#"acemq_total{queue="q", wrong="x"}"#, ""),
        (r#"acemq_total{outcome!="wrong"}"#, ""),
        ("sum by (queue, wrong) (acemq_total)", ""),
        ("label_values(acemq_total, wrong)", ""),
        ("acemq_total", "{{queue}} {{wrong}}"),
        ("acemq_total", "{{ $labels.wrong }}"),
    ] {
        let unknown = unknown_names(&page, query, caption);
        assert!(matches!(&unknown[..], [name] if name.ends_with("wrong")), "{query}: {unknown:?}");
    }
}
