//! Failures, grouped by reason and type.

use std::{collections::BTreeMap, io, time::Duration};

use serde_json::json;
use tower_rabbitmq::replay::{Failure, State};

use crate::terminal::{age, print_json, print_table};

/// Past this many, further reasons are counted together, so that memory stays bounded.
const MOST_GROUPS: usize = 1000;
const LONGEST_TEXT: usize = 200;

#[derive(Default)]
pub(crate) struct Groups(BTreeMap<(State, String, String), Group>);

struct Group {
    count: u64,
    /// The first message's.
    reason: String,
    reasons_differ: bool,
    oldest: Option<Duration>,
    newest: Option<Duration>,
}

impl Groups {
    pub(crate) fn add(&mut self, failure: &Failure) {
        let cut = |text: &str| text.chars().take(LONGEST_TEXT).collect::<String>();
        let whole_reason = failure.reason();
        let mut reason = cut(&whole_reason);
        let age = failure.age();
        let mut key = (failure.state(), cut(failure.message_type()), cut(&shape(&whole_reason)));
        if self.0.len() >= MOST_GROUPS && !self.0.contains_key(&key) {
            reason = "(other reasons)".to_owned();
            key = (failure.state(), "(others)".to_owned(), reason.clone());
        }

        let new = || Group {
            count: 0,
            reason: reason.clone(),
            reasons_differ: false,
            oldest: age,
            newest: age,
        };
        let group = self.0.entry(key).or_insert_with(new);
        group.count += 1;
        group.reasons_differ |= group.reason != reason;
        group.oldest = group.oldest.max(age);
        group.newest = group.newest.into_iter().chain(age).min();
    }

    pub(crate) fn print(&self, as_json: bool) -> io::Result<()> {
        let mut groups: Vec<_> = self.0.iter().collect();
        groups.sort_by_key(|(_, group)| std::cmp::Reverse(group.count));
        let rows = groups.into_iter().map(|((state, kind, shape), group)| {
            (json!(state), kind, if group.reasons_differ { shape } else { &group.reason }, group)
        });
        if as_json {
            let seconds = |age: Option<Duration>| age.map(|age| age.as_secs());
            let row = |(state, kind, reason, group): (_, _, _, &Group)| {
                json!({
                    "state": state, "type": kind, "reason": reason, "example": group.reason, "count": group.count,
                    "oldest_seconds": seconds(group.oldest), "newest_seconds": seconds(group.newest),
                })
            };
            return print_json(&rows.map(row).collect());
        }
        let rows = rows.map(|(state, kind, reason, group)| {
            let state = state.as_str().unwrap_or_default().to_owned();
            [
                group.count.to_string(),
                state,
                kind.clone(),
                age(group.oldest),
                age(group.newest),
                reason.clone(),
            ]
        });
        print_table(["COUNT", "STATE", "TYPE", "OLDEST", "NEWEST", "REASON"], rows)
    }
}

/// The reason with `#` for each word that has a digit, so that ids do not make every reason its own.
pub(crate) fn shape(reason: &str) -> String {
    let is_separator = |character: char| !character.is_alphanumeric() && character != '-';
    let mask = |piece: &str| match piece.contains(|character: char| character.is_ascii_digit()) {
        true => format!("#{}", piece.trim_start_matches(|character| !is_separator(character))),
        false => piece.to_owned(),
    };
    reason.split_inclusive(is_separator).map(mask).collect()
}
