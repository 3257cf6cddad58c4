//! Gives each finding the commands that mend it. None of them deletes or moves a message.

mod change;
mod curl;
mod rabbitmqctl;

use std::collections::BTreeMap;

use serde_json::{Map, Value};
use tower_rabbitmq::inspect::Declaration;

use self::change::Change;
use super::{
    Finding, Severity,
    facts::{Facts, LENGTH_LIMITS, OVERFLOW, Permission, Policy, QueueFacts},
};

const REPLACE: &str = "A queue's type and arguments are fixed, so follow \"Replacing a queue\" in the manual's brokers.md.";
const USE_A_POLICY: &str = "A policy can do that. With --management, this command gives one that keeps the queue's other settings.";

/// A finding, and the changes that would mend it.
pub(super) struct Draft {
    finding: Finding,
    declarations: Vec<Declaration>,
    /// To the settings of the finding's queue. `None` removes one.
    settings: Vec<(&'static str, Option<Value>)>,
    grants: Vec<Permission>,
    needs_new_queue: bool,
}

/// The definitions of a queue's two policies.
#[derive(Clone)]
struct Definitions {
    ordinary: Map<String, Value>,
    operator: Map<String, Value>,
}

impl Draft {
    pub(super) fn new(id: &'static str, severity: Severity, queue: &str) -> Self {
        let finding = Finding {
            id,
            severity,
            queue: queue.to_owned(),
            problem: String::new(),
            remedy: String::new(),
            commands: Vec::new(),
            api_commands: Vec::new(),
        };
        Self {
            finding,
            declarations: Vec::new(),
            settings: Vec::new(),
            grants: Vec::new(),
            needs_new_queue: false,
        }
    }

    pub(super) fn problem(mut self, text: impl Into<String>) -> Self {
        self.finding.problem = text.into();
        self
    }

    pub(super) fn remedy(mut self, text: impl Into<String>) -> Self {
        self.finding.remedy = text.into();
        self
    }

    pub(super) fn declare(mut self, steps: impl IntoIterator<Item = Declaration>) -> Self {
        for step in steps {
            if !self.declarations.contains(&step) {
                self.declarations.push(step);
            }
        }
        self
    }

    pub(super) fn set(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.settings.push((key, Some(value.into())));
        self
    }

    pub(super) fn remove(mut self, keys: impl IntoIterator<Item = &'static str>) -> Self {
        self.settings.extend(keys.into_iter().map(|key| (key, None)));
        self
    }

    pub(super) fn grant(self, permissions: &[Permission]) -> Self {
        Self { grants: permissions.to_vec(), ..self }
    }

    pub(super) fn replace_queue(self) -> Self {
        Self { needs_new_queue: true, ..self }
    }

    /// Makes in `definitions` those changes that an argument of the queue does not overrule.
    fn edit(&mut self, queue: &QueueFacts, definitions: &mut Definitions) {
        for (key, wanted) in &self.settings {
            let argument = queue.argument(key);
            let is_overruled =
                argument.is_some() && argument != wanted.as_ref() && !queue.prefers_policy(key);
            self.needs_new_queue |= is_overruled;
            if definitions.operator.get(*key) != wanted.as_ref() {
                definitions.operator.remove(*key);
            }
            match wanted {
                Some(value) if !is_overruled => {
                    definitions.ordinary.insert((*key).to_owned(), value.clone())
                }
                _ => definitions.ordinary.remove(*key),
            };
        }
    }
}

/// The findings, gravest first.
///
/// A queue has one policy, and a login one set of permissions. So each command also holds the
/// changes of the findings before it, and running them all in order undoes none.
pub(super) fn complete(
    facts: &Facts,
    mut drafts: Vec<Draft>,
    granted: &mut Vec<Permission>,
) -> Vec<Finding> {
    drafts.sort_by_key(|draft| draft.finding.severity);
    let mut edited = BTreeMap::new();
    let mut findings = Vec::new();
    for mut draft in drafts {
        let mut changes = Vec::new();
        if !draft.declarations.is_empty() {
            changes.push(Change::Declare(std::mem::take(&mut draft.declarations)));
        }
        if let Some(patterns) = facts.access.patterns.as_ref().filter(|_| !draft.grants.is_empty())
        {
            granted.append(&mut draft.grants);
            changes.push(Change::grant(patterns, granted));
        }
        if let Some(queue) = facts.queue(&draft.finding.queue) {
            let definitions = edited.entry(&queue.name).or_insert_with(|| Definitions::of(queue));
            let before = definitions.clone();
            draft.edit(queue, definitions);
            changes.extend(policy_changes(facts, queue, &before, definitions, &mut draft.finding));
        }
        if draft.needs_new_queue {
            draft.finding.remedy += &format!(" {REPLACE}");
        }
        let commands = changes.iter().map(|change| rabbitmqctl::command(facts, change)).collect();
        let api_commands =
            changes.iter().flat_map(|change| curl::commands(facts, change)).collect();
        findings.push(Finding { commands, api_commands, ..draft.finding });
    }
    findings
}

fn policy_changes(
    facts: &Facts,
    queue: &QueueFacts,
    before: &Definitions,
    after: &Definitions,
    finding: &mut Finding,
) -> Vec<Change> {
    let both =
        [(false, &before.ordinary, &after.ordinary), (true, &before.operator, &after.operator)];
    let mut changes = Vec::new();
    for (is_operators, _, definition) in
        both.into_iter().filter(|(_, before, after)| before != after)
    {
        match facts.highest_priority {
            Some(highest) => {
                let definition = if definition.is_empty() {
                    after.without_effect(queue)
                } else {
                    definition.clone()
                };
                changes.push(Change::policy(
                    is_operators,
                    &queue.name,
                    highest.saturating_add(1),
                    definition,
                ));
            }
            // A new policy could displace one that we cannot see.
            None => finding.remedy += &format!(" {USE_A_POLICY}"),
        }
    }
    changes
}

impl Definitions {
    /// A policy cannot be empty, so this stands in for one: the overflow that the queue has anyway.
    fn without_effect(&self, queue: &QueueFacts) -> Map<String, Value> {
        let is_set = |key: &&str| {
            queue.argument(key).is_some()
                || self.ordinary.contains_key(*key)
                || self.operator.contains_key(*key)
        };
        // With no length limit either value would do, and this is the safer if one is added.
        let default = if LENGTH_LIMITS.iter().any(is_set) { "drop-head" } else { "reject-publish" };
        let edited = self.ordinary.get(OVERFLOW).and_then(Value::as_str);
        let overflow = edited.or(queue.text(OVERFLOW)).unwrap_or(default);
        Map::from_iter([(OVERFLOW.to_owned(), overflow.into())])
    }

    fn of(queue: &QueueFacts) -> Self {
        let definition = |policy: &Option<Policy>| {
            policy.as_ref().map(|it| it.definition.clone()).unwrap_or_default()
        };
        Self { ordinary: definition(&queue.policy), operator: definition(&queue.operator_policy) }
    }
}
