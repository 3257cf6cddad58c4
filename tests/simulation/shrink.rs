//! What can be taken out of a failing scenario.

use crate::scenario::{Scenario, Setup};

/// Each scenario that has one thing less.
pub(crate) fn smaller_than(scenario: &Scenario) -> Vec<Scenario> {
    let mut smaller = Vec::new();
    if scenario.lives.len() > 1 {
        smaller.extend(without_each(scenario, |it| &mut it.lives));
    }
    smaller.extend(without_each(scenario, |it| &mut it.messages));
    smaller.extend(without_each(scenario, |it| &mut it.neighbours));
    smaller.extend(without_each(scenario, |it| &mut it.layers));
    for life in 0..scenario.lives.len() {
        smaller.extend(without_each(scenario, |it| &mut it.lives[life].faults));
        smaller.extend(without_each(scenario, |it| &mut it.lives[life].steering));
    }
    for message in 0..scenario.messages.len() {
        smaller.extend(without_each(scenario, |it| &mut it.messages[message].steps));
        smaller.extend(without_each(scenario, |it| &mut it.messages[message].layer_takes));
    }
    for message in 0..scenario.neighbours.len() {
        smaller.extend(without_each(scenario, |it| &mut it.neighbours[message].steps));
    }
    let setup = scenario.setup;
    let plainer = [
        Setup { counts_as_4_3: false, ..setup },
        Setup { consumer_timeout: None, ..setup },
        Setup { hides_arguments: false, ..setup },
        Setup { delivery_limit: None, ..setup },
        Setup { length_limit: None, ..setup },
    ];
    let plainer = plainer.into_iter().filter(|plainer| *plainer != setup);
    smaller.extend(plainer.map(|setup| Scenario { setup, ..scenario.clone() }));
    if scenario.batch_size.is_some() {
        smaller.push(Scenario { batch_size: None, ..scenario.clone() });
    }
    if scenario.uses_anyhow {
        smaller.push(Scenario { uses_anyhow: false, ..scenario.clone() });
    }
    smaller
}

fn without_each<T>(
    scenario: &Scenario,
    list: impl Fn(&mut Scenario) -> &mut Vec<T>,
) -> Vec<Scenario> {
    let without = |index| {
        let mut smaller = scenario.clone();
        list(&mut smaller).remove(index);
        smaller
    };
    (0..list(&mut scenario.clone()).len()).map(without).collect()
}
