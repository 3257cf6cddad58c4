//! Failures, grouped by reason and type.

use std::{cmp::Reverse, collections::BTreeMap, io, time::Duration};

use serde_json::{Value, json};
use tower_rabbitmq::replay::{Failure, State};
use tower_rabbitmq_layers::format::hash_of;

use crate::terminal::{age, print_json, print_table};

/// Past this many, further reasons are counted together, so that memory stays bounded.
const MOST_GROUPS: usize = 1000;
const LONGEST_TEXT: usize = 200;

/// The state, the type and the shape of the reason.
type Key = (State, String, String);

#[derive(Default)]
pub(crate) struct Groups(BTreeMap<Key, Group>);

#[derive(Clone)]
pub(crate) struct Group {
    /// `None` for those that are counted together.
    pub(crate) id: Option<String>,
    pub(crate) state: State,
    pub(crate) kind: String,
    /// The one that all have, or else their shape.
    pub(crate) reason: String,
    /// The first message's reason.
    example: String,
    pub(crate) count: u64,
    /// Those that had been replayed, and failed again.
    pub(crate) replayed: u64,
    pub(crate) oldest: Option<Duration>,
    pub(crate) newest: Option<Duration>,
}

fn cut(text: &str) -> String {
    text.chars().take(LONGEST_TEXT).collect()
}

fn key_of(failure: &Failure) -> Key {
    (failure.state(), cut(failure.message_type()), cut(&shape(&failure.reason())))
}

fn id_of((state, kind, shape): &Key) -> String {
    let hash = hash_of(0, &[state_name(*state), kind, shape].map(str::as_bytes));
    format!("{:012x}", hash >> 80)
}

/// The id of its group, which is the same at every look.
pub(crate) fn group_of(failure: &Failure) -> String {
    id_of(&key_of(failure))
}

pub(crate) fn state_name(state: State) -> &'static str {
    if state == State::Dead { "dead" } else { "parked" }
}

impl Groups {
    /// Gives the group that it has joined.
    pub(crate) fn add(&mut self, failure: &Failure) -> &Group {
        let (mut key, mut reason, age) = (key_of(failure), cut(&failure.reason()), failure.age());
        let has_room = self.0.len() < MOST_GROUPS || self.0.contains_key(&key);
        if !has_room {
            reason = "(other reasons)".to_owned();
            key = (failure.state(), "(others)".to_owned(), reason.clone());
        }

        let shape = key.2.clone();
        let group = self.0.entry(key).or_insert_with_key(|key| Group {
            id: has_room.then(|| id_of(key)),
            state: key.0,
            kind: key.1.clone(),
            reason: reason.clone(),
            example: reason.clone(),
            count: 0,
            replayed: 0,
            oldest: age,
            newest: age,
        });
        group.count += 1;
        group.replayed += u64::from(failure.message().envelope().replay_count() > 0);
        if group.example != reason {
            group.reason = shape;
        }
        group.oldest = group.oldest.max(age);
        group.newest = group.newest.into_iter().chain(age).min();
        group
    }

    pub(crate) fn largest_first(self) -> Vec<Group> {
        let mut groups: Vec<_> = self.0.into_values().collect();
        groups.sort_by_key(|group| Reverse(group.count));
        groups
    }
}

impl Group {
    fn as_json(&self) -> Value {
        let seconds = |age: Option<Duration>| age.map(|age| age.as_secs());
        json!({
            "state": self.state, "type": self.kind, "reason": self.reason, "example": self.example, "count": self.count,
            "oldest_seconds": seconds(self.oldest), "newest_seconds": seconds(self.newest),
            "group": self.id, "replayed": self.replayed,
        })
    }

    fn cells(&self) -> [String; 6] {
        let state = state_name(self.state).to_owned();
        [
            self.count.to_string(),
            state,
            self.kind.clone(),
            age(self.oldest),
            age(self.newest),
            self.reason.clone(),
        ]
    }
}

pub(crate) fn print_groups(groups: &[Group], as_json: bool) -> io::Result<()> {
    if as_json {
        return print_json(&groups.iter().map(Group::as_json).collect());
    }
    print_table(
        ["COUNT", "STATE", "TYPE", "OLDEST", "NEWEST", "REASON"],
        groups.iter().map(Group::cells),
    )
}

pub(crate) fn print_groups_by_queue(groups: &[(String, Group)], as_json: bool) -> io::Result<()> {
    if as_json {
        let row = |(queue, group): &(String, Group)| {
            let mut row = group.as_json();
            row["queue"] = json!(queue);
            row
        };
        return print_json(&groups.iter().map(row).collect());
    }
    let row = |(queue, group): &(String, Group)| {
        let [count, state, kind, oldest, newest, reason] = group.cells();
        [count, queue.clone(), state, kind, oldest, newest, reason]
    };
    print_table(
        ["COUNT", "QUEUE", "STATE", "TYPE", "OLDEST", "NEWEST", "REASON"],
        groups.iter().map(row),
    )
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
