//! The metrics that a Prometheus page exports, and those that the manual lists.

use std::collections::{BTreeMap, BTreeSet};

/// Each label, with its values.
pub type Labels = BTreeMap<String, BTreeSet<String>>;

const MANUAL: &str = include_str!("../../docs/metrics.md");

pub struct Page<'a>(pub &'a str);

impl Page<'_> {
    /// The labels of all series of this name; `None` if there are none.
    pub fn labels(&self, series: &str) -> Option<Labels> {
        let mut labels = Labels::new();
        for line in self.0.lines() {
            let Some(rest) = line.strip_prefix(&format!("{series}{{")) else { continue };
            for pair in rest.rsplit_once("\"}").unwrap().0.split("\",") {
                let (label, value) = pair.split_once("=\"").unwrap();
                labels.entry(label.to_owned()).or_default().insert(value.to_owned());
            }
        }
        Some(labels).filter(|labels| !labels.is_empty())
    }

    /// Of the metrics whose names pass `is_meant`, the manual lists just those on this page, with
    /// their kinds and labels, and each has a help text.
    pub fn assert_matches_the_manual(&self, is_meant: impl Fn(&str) -> bool) {
        let types = self.0.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
        let exported: BTreeSet<_> = types.filter(|(name, _)| is_meant(name)).collect();
        let rows: Vec<_> = rows_of_the_manual().filter(|row| is_meant(&row.name)).collect();
        assert!(!rows.is_empty());
        assert_eq!(exported, rows.iter().map(|row| (row.name.as_str(), row.kind)).collect());

        for Row { name, kind, labels } in &rows {
            assert!(self.0.contains(&format!("# HELP {name} ")), "{name} has no help text");
            let suffix = if *kind == "histogram" { "_count" } else { "" };
            let found = self.labels(&format!("{name}{suffix}")).unwrap();
            assert!(found.keys().eq(labels.keys()), "{name} has {found:?}");
            for (label, values) in labels.iter().filter(|(_, values)| !values.is_empty()) {
                assert_eq!(&found[label], values, "{label} of {name}");
            }
        }
    }
}

/// A page with the series that the manual lists. A label whose values are not listed is empty.
pub fn page_of_the_manual() -> String {
    let mut page = String::new();
    for Row { name, kind, mut labels } in rows_of_the_manual() {
        let suffixes = if kind == "histogram" { &["_bucket", "_sum", "_count"][..] } else { &[""] };
        labels.extend((kind == "histogram").then(|| ("le".to_owned(), BTreeSet::new())));
        for (label, values) in labels {
            let values = if values.is_empty() { [String::new()].into() } else { values };
            for (suffix, value) in
                suffixes.iter().flat_map(|it| values.iter().map(move |value| (it, value)))
            {
                page += &format!("{name}{suffix}{{{label}=\"{value}\"}} 0\n");
            }
        }
    }
    page
}

struct Row {
    name: String,
    kind: &'static str,
    labels: Labels,
}

fn rows_of_the_manual() -> impl Iterator<Item = Row> {
    let table = MANUAL.lines().skip_while(|line| !line.starts_with("| `acemq_…` |")).skip(2);
    table.take_while(|line| line.starts_with('|')).map(|line| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let labels = cells[3].split(';').map(|label_and_values| {
            let mut quoted = label_and_values.split('`').skip(1).step_by(2).map(str::to_owned);
            (quoted.next().unwrap(), quoted.collect())
        });
        let name = format!("acemq_{}", cells[1].trim_matches('`'));
        Row { name, kind: cells[2], labels: labels.collect() }
    })
}
